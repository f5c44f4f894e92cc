//! The x86 cases on one platform with one profile.

use std::collections::HashMap;
use std::path::Path;

use anyhow::ensure;
use pmucheck_cases::x86::{EventList, Variant, cases};
use pmucheck_cases::{Tier, Title};
use pmucheck_guest::Observations;
use pmucheck_guest::x86::protocol::{Ending, Run};
use pmucheck_guest::x86::{Exception, Payload, Platform, protocol};
use pmucheck_profiles::{EventFile, ExtendedLeaf, Pmu, Profile};

use crate::backend::Explanation;
use crate::choice::Choice;
use crate::result::{AskedAndOffered, CaseResult, Status};
use crate::verdict::Recognition;

#[derive(Clone)]
pub struct Plan {
    pub platform: Platform,
    /// What the profile asks for.
    asked: Pmu,
    /// What a guest gets when nothing is crafted.
    pub base: Pmu,
    /// Why no case at all can run.
    pub obstacle: Option<String>,
    events: Option<EventList>,
}

#[derive(Clone)]
pub struct Item {
    pub id: String,
    pub variant: Variant,
}

/// Variants that run the same payload, each with its position in the report.
pub struct Batch {
    pub view: Pmu,
    pub items: Vec<(usize, Item)>,
}

impl Plan {
    /// Without a profile, a guest gets all that the platform offers.
    pub fn new(platform: Platform, profile: Option<&Profile>) -> Self {
        let offer = &platform.offer;
        let asked = profile.map_or(Some(offer.clone()), |profile| profile.pmu_for(offer.vendor));
        let obstacle = asked.is_none().then(|| "needs a CPU of the profile's vendor".to_owned());
        let asked = asked.unwrap_or_else(|| offer.clone());
        Self { base: asked.within(offer), asked, obstacle, platform, events: None }
    }

    /// Adds a variant for each core event of the file or folder at `path`.
    pub fn add_events(&mut self, path: &Path) -> anyhow::Result<()> {
        // With the second unit mask, so that an event that needs it is reported as that and not as malformed.
        let extended = self.asked.is_intel().then(|| ExtendedLeaf { umask2: true, ..ExtendedLeaf::default() });
        let events = EventList::new(EventFile::load(path, &Pmu { extended, ..self.platform.offer.clone() })?);
        let reasons = || events.not_verified(&self.base).join("; ");
        ensure!(events.has_core_event(), "{} has no core event to run, only {}", path.display(), reasons());
        self.events = Some(events);
        Ok(())
    }

    /// The events of the file that no guest here can check, by the reason.
    pub fn events_not_verified(&self) -> Vec<String> {
        self.events.iter().flat_map(|events| events.not_verified(&self.base)).collect()
    }

    pub fn blocked_by(self, obstacle: &str) -> Self {
        Self { obstacle: Some(obstacle.to_owned()), ..self }
    }

    pub fn profile_fields(&self) -> Vec<AskedAndOffered> {
        self.asked.compare(&self.base).into_iter().filter(|_| self.obstacle.is_none()).map(Into::into).collect()
    }

    /// What the profile asked for and did not get.
    pub fn withheld(&self) -> Option<String> {
        let withheld = self.asked.withheld(&self.base);
        let how = "the boot image can check these on the CPU itself";
        (!withheld.is_empty())
            .then(|| format!("what the backend withholds from this profile: {} ({how})", withheld.join("; ")))
    }

    pub fn items(&self, choice: &Choice) -> Vec<Item> {
        let mut items = Vec::new();
        let item = |variant: Variant| Item { id: format!("{}.{}", variant.case.title, variant.name()), variant };
        for case in cases() {
            let title = case.title.to_string();
            let mut variants =
                if choice.has_whole(&title) { case.variants(&self.base, choice.tier) } else { Vec::new() };
            for name in choice.variants_named(&title) {
                if variants.iter().all(|variant| variant.name() != name) {
                    let in_tier =
                        |&tier| case.variants(&self.base, tier).into_iter().find(|variant| variant.name() == name);
                    variants.extend(Tier::ALL.iter().find_map(in_tier));
                }
            }
            items.extend(variants.into_iter().map(item));
        }
        // An event may be named as its file spells it.
        let named: Vec<_> = choice.variants_named(EventList::TITLE).map(EventList::variant_name).collect();
        let is_chosen = |variant: &Variant| choice.has_whole(EventList::TITLE) || named.contains(&variant.name());
        items.extend(self.events.iter().flat_map(EventList::variants).filter(is_chosen).map(item));
        items.sort_by_key(|item| item.variant.case.title.group);
        items.retain(|item| choice.is_in_shard(&item.id));
        items
    }

    pub fn list(&self, choice: &Choice) -> Vec<(Title, String)> {
        self.items(choice).into_iter().map(|item| (item.variant.case.title, item.id)).collect()
    }

    pub fn batches(&self, items: Vec<Item>) -> Vec<Batch> {
        let (mut batches, mut positions) = (Vec::new(), HashMap::new());
        for (position, item) in items.into_iter().enumerate() {
            let Item { variant, .. } = &item;
            let view = variant.view(&self.base, &self.platform);
            let event = variant.event_name().map(str::to_owned);
            let key = (variant.case.title, variant.emulated, variant.is_crafted(), event, view.clone());
            let index = *positions.entry(key).or_insert(batches.len());
            if index == batches.len() {
                batches.push(Batch { view, items: Vec::new() });
            }
            batches[index].items.push((position, item));
        }
        batches
    }

    /// The payload of a variant, or the requirement that it does not meet.
    pub fn payload(&self, variant: &Variant) -> Result<Payload, String> {
        match &self.obstacle {
            Some(obstacle) => Err(obstacle.clone()),
            None => variant.payload(&variant.view(&self.base, &self.platform), &self.platform),
        }
    }

    pub fn explain(&self, id: &str) -> Result<Explanation, String> {
        let items = self.items(&Choice::new([id], Tier::Quick));
        let payload = self.payload(&items.first().ok_or("is no variant on this backend")?.variant)?;
        Ok(Explanation { listing: payload.listing(), expectations: payload.expectations })
    }

    /// The result of `item`, before anything is known of how it went.
    pub fn blank_result(&self, item: &Item) -> CaseResult {
        let configuration = item.variant.configuration().map(|(name, value)| (name.to_owned(), value)).collect();
        CaseResult { configuration, ..CaseResult::new(item.id.clone(), item.variant.case.needs_pmu) }
    }

    pub fn judge(&self, item: &Item, payload: &Payload, run: &Run) -> CaseResult {
        let result = self.blank_result(item);
        let Run { ending, observations } = run;
        let mut result = match ending {
            Ending::Finished { evaluated, misses } => {
                let result = result.judged(&payload.expectations, observations, self.recognition());
                if (*evaluated, misses.len()) == (result.checks, result.misses.len()) {
                    result
                } else {
                    result.cut_short(Status::Error, "the guest's own verdicts disagree with its observations")
                }
            }
            Ending::Exception { vector, address } => {
                let (instruction, exception) = (payload.describe(*address), Exception::SHOWN.value((*vector).into()));
                result
                    .cut_short(Status::Fail, format!("{instruction} must not fault, and raised exception {exception}"))
            }
            Ending::Crashed(how) => result.cut_short(Status::Fail, format!("the guest crashed: {how}")),
            Ending::TimedOut => result.cut_short(Status::Error, "the guest did not finish in time and was stopped"),
        };
        if result.status != Status::Pass {
            result.cpuid = Some(self.cpuid_as_read(observations));
        }
        result
    }

    fn recognition(&self) -> Recognition {
        match self.platform.kvm_mode {
            Some(mode) => Recognition::Kvm(self.base.vendor, mode),
            None if self.platform.kvm_rules => Recognition::Named,
            None => Recognition::None,
        }
    }

    fn cpuid_as_read(&self, observations: &Observations) -> String {
        let [first, second, third, fourth] = protocol::CPUID.map(|slot| observations.get(slot));
        if self.base.is_intel() {
            format!("0xa: eax={first:#010x} ebx={second:#x} ecx={third:#x} edx={fourth:#x}")
        } else {
            format!("0x80000001: ecx={first:#010x}; 0x80000022: eax={second:#x} ebx={third:#x} ecx={fourth:#x}")
        }
    }
}
