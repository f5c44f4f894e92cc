//! The verdict on a whole run.

use std::collections::{BTreeSet, HashMap, HashSet};

use pmucheck_cases::selects;
use pmucheck_cases::x86::EventList;

use super::baseline::Section;
use super::change::{Change, Fingerprint};
use super::origin::Origin;
use super::setup::Setup;
use crate::offer;
use crate::result::{CaseResult, Gap, Offer, Report, Status, group_by};
use crate::text::{counted, one_line};

/// What a run is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Reference {
    #[strum(to_string = "the baseline")]
    Baseline,
    #[strum(to_string = "the old run")]
    OldRun,
}

pub struct Verdict<'a> {
    pub report: &'a Report,
    pub strict: bool,
    pub against: Option<Reference>,
    /// One for each result.
    changes: Vec<Change>,
    /// The ids that should have a result and have none, each with what is known of it.
    pub vanished: Vec<(String, String)>,
    /// The parts of the offer that the host has less of than it had, each with how.
    pub lost: Vec<(String, String)>,
    /// The report's gaps that the baseline or the old run does not have too.
    pub new_gaps: Vec<&'a Gap>,
    /// The ids that the baseline gives a reason for, each with that reason.
    pub reasons: Vec<(String, String)>,
    /// Whether another build of pmucheck made what the run is compared with.
    pub is_of_other_build: bool,
    /// Limits of the comparison.
    pub notes: Vec<String>,
}

/// A few of `ids`, for a note.
fn some_of(ids: impl Iterator<Item = impl AsRef<str>>) -> Option<String> {
    const MOST: usize = 5;
    let ids = BTreeSet::from_iter(ids.map(|id| id.as_ref().to_owned()));
    let more = if ids.len() > MOST { format!(" and {} more", ids.len() - MOST) } else { String::new() };
    (!ids.is_empty()).then(|| Vec::from_iter(ids.into_iter().take(MOST)).join(", ") + &more)
}

impl<'a> Verdict<'a> {
    fn with(report: &'a Report, strict: bool, against: Option<Reference>, changes: Vec<Change>) -> Self {
        let (vanished, lost, reasons, notes) = Default::default();
        let new_gaps = report.gaps.iter().collect();
        Self { report, strict, against, changes, vanished, lost, new_gaps, reasons, is_of_other_build: false, notes }
    }

    /// `strict` adds to what the run itself asked for.
    pub fn new(report: &'a Report, strict: bool, baseline: Option<&Section>) -> Self {
        let strict = strict || report.selection.strict;
        let Some(section) = baseline else {
            let changes = report.results.iter().map(|result| Change::alone(result, strict));
            return Self::with(report, strict, None, changes.collect());
        };
        let mut expected = HashMap::new();
        let changes = report.results.iter().map(|result| {
            let expected = expected.entry(result.case()).or_insert_with(|| section.expected_of(result.case()));
            let matching = section.recorded.matching(expected.checks(), report, result);
            Change::between(expected.of(result), result, matching, strict)
        });
        let mut verdict = Self::with(report, strict, Some(Reference::Baseline), changes.collect());
        if report.selection.shard.is_some_and(|shard| shard.count > 1) {
            verdict.note(
                "One shard cannot show that a case has vanished: give all shards to `pmucheck report --baseline`.",
            );
        } else if !report.interrupted {
            let grown;
            (verdict.vanished, grown) = section.vanished_and_grown(report);
            for case in grown {
                verdict.note(format!("{case} has gained variants, which could hide a vanished one: record it again."));
            }
        }
        verdict.weigh_origin(&section.recorded, &section.offered, |case| section.cases.contains_key(case));
        // Another build may name gaps that the host has always had. One that the host has caused is also a loss.
        let is_accepted = |gap: &Gap| !section.recorded.has_made(report) || section.gaps.contains(&gap.key);
        verdict.new_gaps.retain(|gap| !(gap.kind.can_be_accepted() && is_accepted(gap)));
        verdict.reasons = section.reasons.iter().map(|(id, why)| (one_line(id), one_line(why))).collect();
        if section.recorded.build.is_none() {
            verdict.note(
                "The baseline is from release 0.1.0, so failures are accepted by case and count, and a loss may show \
                 only as a vanished or skipped case: record it again.",
            );
        }
        verdict
    }

    /// Compares `report` with an earlier run, id by id.
    pub fn against_run(report: &'a Report, old: &Report) -> Self {
        let (strict, origin) = (report.selection.strict, Origin::of(old));
        let before: HashMap<_, _> = old.results.iter().map(|result| (result.id.as_str(), result)).collect();
        let changes = report.results.iter().map(|result| {
            let Some(was) = before.get(result.id.as_str()) else { return Change::alone(result, strict) };
            let matching = origin.matching(&Origin::checks_in(old, &[was]), report, result);
            Change::between(Some(&Fingerprint::of(was)), result, matching, strict)
        });
        let mut verdict = Self::with(report, strict, Some(Reference::OldRun), changes.collect());
        let tier = |run| Setup::of(run).as_it_ran().tier;
        if report.interrupted || report.selection.shard != old.selection.shard || tier(report) != tier(old) {
            verdict.note("The runs do not cover the same variants, so none counts as vanished.");
        } else {
            let present: HashSet<_> = report.results.iter().map(|result| result.id.as_str()).collect();
            let is_gone = |was: &&CaseResult| !present.contains(was.id.as_str()) && report.selection.selects(&was.id);
            let gone = group_by(old.results.iter().filter(is_gone), CaseResult::case);
            verdict.vanished.extend(gone.into_iter().map(|(case, gone)| match gone[..] {
                [only] => (only.id.clone(), "this variant".to_owned()),
                _ => (case.to_owned(), format!("{}, such as {}", counted(gone.len(), "variant"), gone[0].variant())),
            }));
        }
        if old.interrupted {
            verdict.note("The old run was interrupted, so it says nothing of some variants.");
        }
        let cases = old.by_case();
        verdict.weigh_origin(&origin, &offer::floor(&offer::of_report(old)), |case| cases.contains_key(case));
        // What the host has lost shows as a regression, and the old run may be from a release that knew no gaps.
        verdict.new_gaps.retain(|gap| !gap.kind.can_be_accepted());
        verdict
    }

    /// Finds the losses against `floor`, and takes back the regressions that a gain or another pmucheck explains.
    fn weigh_origin(&mut self, origin: &Origin, floor: &Offer, has_case: impl Fn(&str) -> bool) {
        let (report, offered) = (self.report, offer::of_report(self.report));
        self.lost = offer::losses(floor, &offered);
        self.is_of_other_build = !origin.has_made(report);
        if self.is_of_other_build {
            let (against, now) = (self.against.unwrap_or(Reference::Baseline), Origin::of(report));
            self.note(one_line(&format!("This run is by {now}, and {against} by {origin}.")));
            if !self.strict {
                self.set_aside_new_failures(origin, has_case);
            }
        }
        // Which variants exist and can run follows from the offer, from pmucheck and from `--events`.
        let has_whole_offers = origin.build.is_some() && !floor.is_empty() && !report.offered.is_empty();
        let mut retired = Vec::new();
        if has_whole_offers && self.lost.is_empty() && (self.is_of_other_build || offer::has_gained(floor, &offered)) {
            retired = self.take_back(|result, change| result.status == Status::Skip && change.is_red());
            let has_events = report.results.iter().any(|result| result.case() == EventList::TITLE);
            let gone = self.vanished.extract_if(.., |(id, _)| has_events || !selects(EventList::TITLE, id));
            retired.extend(gone.map(|(id, _)| id));
        } else if self.is_of_other_build && report.build.as_deref() == Some(env!("PMUCHECK_BUILD")) {
            let exists = |id: &str| pmucheck_cases::cases().any(|case| selects(&case.to_string(), id));
            retired.extend(self.vanished.extract_if(.., |(id, _)| !exists(id)).map(|(id, _)| id));
        }
        if let Some(ids) = some_of(retired.into_iter()) {
            self.note(format!("These no longer run as they did, and not through a loss in the host: {ids}."));
        }
    }

    /// Takes back the failures in what the pmucheck of `origin` did not have, where they cannot stand for a regression.
    fn set_aside_new_failures(&mut self, origin: &Origin, has_case: impl Fn(&str) -> bool) {
        let is_recorded = |change: &Change| !matches!(change, Change::Unrecorded | Change::Failure | Change::Broke);
        // Otherwise the run would be green with nothing to show for it.
        if !self.results().any(|(result, change)| result.was_checked() && is_recorded(change)) {
            return;
        }
        // What no longer runs may live on under a new name, and fail there.
        let skipped = self.results().filter(|(result, change)| result.status == Status::Skip && change.is_red());
        let gone = self.vanished.iter().map(|(id, _)| id).chain(skipped.map(|(result, _)| &result.id));
        let (gone, cases) = (Vec::from_iter(gone.cloned()), self.report.by_case());
        let has_lost_case = gone.iter().any(|id| !cases.keys().any(|case| selects(case, id)));
        let may_be_renamed =
            |case: &str| if has_case(case) { gone.iter().any(|id| selects(case, id)) } else { has_lost_case };
        let is_new = |result: &CaseResult, change: &Change| {
            // The variants of an event file come from the user, and not from pmucheck.
            *change == Change::Failure
                && result.case() != EventList::TITLE
                && origin.did_not_know(result, has_case(result.case()))
                && !may_be_renamed(result.case())
        };
        if let Some(cases) = some_of(self.take_back(is_new).into_iter()) {
            self.note(format!(
                "These fail, but are new in pmucheck, so they show no change in the host: {cases}. \
                 `--strict` shows their misses."
            ));
        }
    }

    /// Treats the results that `applies` to as not recorded, and returns their cases.
    fn take_back(&mut self, applies: impl Fn(&CaseResult, &Change) -> bool) -> Vec<String> {
        let mut cases = Vec::new();
        for (result, change) in self.report.results.iter().zip(&mut self.changes) {
            if applies(result, change) {
                *change = Change::Unrecorded;
                cases.push(result.case().to_owned());
            }
        }
        cases
    }

    fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    /// The failure that a stored run ended in, if the run does not hold what it was compared with.
    pub fn stored_failure(&self) -> Option<&str> {
        let stored = self.report.verdict.as_ref()?;
        let is_unexplained = self.against.is_none() && self.report.build.is_none();
        let shows_anyway = self.changes.iter().any(Change::is_red) || !self.report.kernel_warnings.is_empty();
        (stored.exit_code == 1 && is_unexplained && !shows_anyway).then_some(stored.reason.as_str())
    }

    pub fn results(&self) -> impl Iterator<Item = (&'a CaseResult, &Change)> + Clone {
        self.report.results.iter().zip(&self.changes)
    }
}
