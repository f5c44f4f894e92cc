//! A case, its requirements, and the variants in which it runs.

use std::sync::Arc;

use pmucheck_guest::x86::{Guest, Payload, Platform};
use pmucheck_profiles::Pmu;

use super::event_file::ListedEvent;
use super::sweep::{CraftedCpuid, Sweep};
use crate::{Tier, Title};

/// A requirement on the guest's PMU, and what to say when it is not met.
#[derive(Clone, Copy)]
pub struct Need(pub &'static str, pub fn(&Pmu) -> bool);

/// What a case is told about the PMU. Variants that look the same to it share one payload.
#[derive(Clone, Copy, PartialEq, Eq)]
enum View {
    /// The smaller of what CPUID claims and what the backend offers.
    Effective,
    /// The same, but with the events of the profile whatever the crafted EBX hides.
    BlindToEventMask,
    /// What CPUID claims.
    Claimed,
}

#[derive(Clone, Copy)]
pub struct Case {
    pub title: Title,
    /// Whether the case can only run where the backend has a PMU to offer.
    pub needs_pmu: bool,
    /// For a case that the model cannot run: a run in which it fails, which shows that it can.
    pub failing_run: Option<&'static str>,
    build: fn(&Pmu, &mut Guest),
    needs: &'static [Need],
    sweep: Option<Sweep>,
    only_crafted: bool,
    in_selftest: bool,
    has_emulated_variant: bool,
    view: View,
}

impl Case {
    pub(super) const fn new(title: Title, build: fn(&Pmu, &mut Guest)) -> Self {
        Self {
            title,
            needs_pmu: true,
            failing_run: None,
            build,
            needs: &[],
            sweep: None,
            only_crafted: false,
            in_selftest: false,
            has_emulated_variant: false,
            view: View::Effective,
        }
    }

    pub(super) const fn needs(self, needs: &'static [Need]) -> Self {
        Self { needs, ..self }
    }

    pub(super) const fn without_pmu(self) -> Self {
        Self { needs_pmu: false, ..self }
    }

    /// Also runs on the crafted CPUIDs of `sweep`, in the default and exhaustive tiers.
    pub(super) const fn sweep(self, sweep: Sweep) -> Self {
        Self { sweep: Some(sweep), ..self }
    }

    /// Says nothing about the profile as it is, so the quick tier runs the first of its crafted CPUIDs.
    pub(super) const fn only_on(self, sweep: Sweep) -> Self {
        Self { only_crafted: true, ..self.sweep(sweep) }
    }

    /// Cites a run that fails the case, in one line that is enough to repeat it.
    pub(super) const fn seen_to_fail(self, run: &'static str) -> Self {
        Self { failing_run: Some(run), ..self }
    }

    pub(super) const fn in_selftest(self) -> Self {
        Self { in_selftest: true, ..self }
    }

    /// Runs once natively and once with its [`Guest::in_variant_form`] parts under forced emulation.
    pub(super) const fn also_emulated(self) -> Self {
        Self { has_emulated_variant: true, ..self }
    }

    pub(super) const fn blind_to_event_mask(self) -> Self {
        Self { view: View::BlindToEventMask, ..self }
    }

    pub(super) const fn sees_claimed_cpuid(self) -> Self {
        Self { view: View::Claimed, ..self }
    }

    /// The variants of a tier, for a guest that gets `base` when nothing is crafted.
    pub fn variants(&'static self, base: &Pmu, tier: Tier) -> Vec<Variant> {
        let crafts = |tier| self.sweep.map_or_else(Vec::new, |sweep| sweep(base, tier));
        let mut chosen = match tier {
            Tier::Selftest if !self.in_selftest => return Vec::new(),
            _ if self.needs_pmu && !base.exists() => Vec::new(),
            Tier::Quick if self.only_crafted => crafts(Tier::Default).into_iter().take(1).collect(),
            Tier::Quick => Vec::new(),
            _ => crafts(tier),
        };
        // A crafted CPUID that the case does not apply to is no variant of it.
        chosen.retain(|craft| self.needs.is_empty() || self.unmet_need(&craft.apply(base)).is_none());
        if chosen.is_empty() || !self.only_crafted && tier != Tier::Selftest {
            chosen.insert(0, CraftedCpuid::default());
        }
        let forms: &[bool] = if self.has_emulated_variant { &[false, true] } else { &[false] };
        let in_form = |&emulated| {
            chosen.iter().map(move |craft| Variant { case: self, emulated, craft: craft.clone(), event: None })
        };
        forms.iter().flat_map(in_form).collect()
    }

    fn unmet_need(&self, pmu: &Pmu) -> Option<&'static str> {
        self.needs.iter().find(|Need(_, is_met)| !is_met(pmu)).map(|Need(reason, _)| *reason)
    }
}

#[derive(Clone)]
pub struct Variant {
    pub case: &'static Case,
    pub emulated: bool,
    craft: CraftedCpuid,
    /// The event of a file that it checks.
    event: Option<Arc<ListedEvent>>,
}

impl Variant {
    pub(super) fn of_event(case: &'static Case, event: Arc<ListedEvent>) -> Self {
        Self { case, emulated: false, craft: CraftedCpuid::default(), event: Some(event) }
    }

    /// The name of the event of a file that it checks. Each such variant has a payload of its own.
    pub fn event_name(&self) -> Option<&str> {
        self.event.as_ref().map(|event| event.variant.as_str())
    }

    /// The last part of its id.
    pub fn name(&self) -> String {
        if let Some(name) = self.event_name() {
            return name.to_owned();
        }
        let form = self.case.has_emulated_variant.then_some(if self.emulated { "emulated" } else { "native" });
        match (form, self.is_crafted()) {
            (None, false) => "base".to_owned(),
            (Some(form), false) => form.to_owned(),
            (None, true) => self.craft.to_string(),
            (Some(form), true) => format!("{form}_{}", self.craft),
        }
    }

    pub fn is_crafted(&self) -> bool {
        !self.craft.is_empty()
    }

    /// What sets the variant apart, as names and values.
    pub fn configuration(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let form = self.case.has_emulated_variant.then_some(("emulated", self.emulated.into()));
        form.into_iter().chain(self.craft.settings())
    }

    /// What the guest's CPUID claims.
    pub fn claimed(&self, base: &Pmu) -> Pmu {
        self.craft.apply(base)
    }

    /// What the case is told. With [`Self::emulated`], it decides the payload.
    pub fn view(&self, base: &Pmu, platform: &Platform) -> Pmu {
        let claimed = self.claimed(base);
        match self.case.view {
            View::Claimed => claimed,
            View::BlindToEventMask if self.is_crafted() => {
                let (event_length, unavailable_events) = (base.event_length, base.unavailable_events);
                Pmu { event_length, unavailable_events, ..claimed }.within(&platform.offer)
            }
            _ => claimed.within(&platform.offer),
        }
    }

    /// The payload for `view`, or the requirement that is not met.
    pub fn payload(&self, view: &Pmu, platform: &Platform) -> Result<Payload, String> {
        let case = self.case;
        if case.needs_pmu && !platform.offer.exists() {
            return Err("needs a PMU, and the backend offers none".to_owned());
        }
        if case.needs_pmu && !view.exists() && !self.is_crafted() {
            return Err("needs a PMU, and the profile has none".to_owned());
        }
        if let Some(reason) = case.unmet_need(view) {
            return Err(reason.to_owned());
        }
        if case.only_crafted && !self.is_crafted() {
            return Err("has no crafted CPUID to run on with this PMU".to_owned());
        }
        let mut guest = Guest::new(platform, self.emulated);
        if self.is_crafted() {
            guest.needs_fresh_cpu();
        }
        // Skips before building where there is no forced emulation.
        guest.in_variant_form(|_| ());
        match &self.event {
            Some(event) => event.build(view, &mut guest),
            None => (case.build)(view, &mut guest),
        }
        guest.finish()
    }
}
