//! The verdict on a whole run.

use std::collections::{HashMap, HashSet};

use super::baseline::Section;
use super::change::{Change, Fingerprint};
use crate::result::{CaseResult, Gap, Report, group_by};
use crate::text::counted;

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
    /// The report's gaps that the baseline or the old run does not have too.
    pub new_gaps: Vec<&'a Gap>,
    /// Limits of the comparison.
    pub notes: Vec<String>,
}

impl<'a> Verdict<'a> {
    /// `strict` adds to what the run itself asked for.
    pub fn new(report: &'a Report, strict: bool, baseline: Option<&Section>) -> Self {
        let strict = strict || report.selection.strict;
        let mut expected = HashMap::new();
        let changes = report.results.iter().map(|result| {
            let case = result.case();
            let expected = baseline.map(|section| &*expected.entry(case).or_insert_with(|| section.expected_of(case)));
            Change::between(expected.and_then(|expected| expected.of(result)), result, strict)
        });
        let (changes, against) = (changes.collect(), baseline.map(|_| Reference::Baseline));
        let mut verdict = Self {
            report,
            strict,
            against,
            changes,
            vanished: Vec::new(),
            new_gaps: report.gaps.iter().collect(),
            notes: Vec::new(),
        };
        match baseline {
            Some(_) if report.selection.shard.is_some_and(|shard| shard.count > 1) => verdict.notes.push(
                "One shard cannot show that a case has vanished: give all shards to `pmucheck report --baseline`."
                    .into(),
            ),
            Some(section) if !report.interrupted => {
                let grown;
                (verdict.vanished, grown) = section.vanished_and_grown(report);
                let note =
                    |case| format!("{case} has gained variants, which could hide a vanished one: record it again.");
                verdict.notes.extend(grown.into_iter().map(note));
            }
            _ => {}
        }
        verdict
    }

    /// Compares `report` with an earlier run, id by id.
    pub fn against_run(report: &'a Report, old: &Report) -> Self {
        let strict = report.selection.strict;
        let before: HashMap<_, _> = old.results.iter().map(|result| (result.id.as_str(), result)).collect();
        let changes = report.results.iter().map(|result| {
            Change::between(before.get(result.id.as_str()).map(|was| Fingerprint::of(was)).as_ref(), result, strict)
        });
        let (mut vanished, mut notes) = (Vec::new(), Vec::new());
        if report.interrupted
            || report.selection.shard != old.selection.shard
            || report.selection.tier != old.selection.tier
        {
            notes.push("The runs do not cover the same variants, so none counts as vanished.".to_owned());
        } else {
            let present: HashSet<_> = report.results.iter().map(|result| result.id.as_str()).collect();
            let gone = old
                .results
                .iter()
                .filter(|was| !present.contains(was.id.as_str()) && report.selection.selects(&was.id));
            vanished.extend(group_by(gone, CaseResult::case).into_iter().map(|(case, gone)| match gone[..] {
                [only] => (only.id.clone(), "this variant".to_owned()),
                _ => (case.to_owned(), format!("{}, such as {}", counted(gone.len(), "variant"), gone[0].variant())),
            }));
        }
        if old.interrupted {
            notes.push("The old run was interrupted, so it says nothing of some variants.".to_owned());
        }
        // What the host has lost shows as a regression, and the old run may be from a release that knew no gaps.
        let new_gaps = report.gaps.iter().filter(|gap| !gap.kind.can_be_accepted()).collect();
        Self { report, strict, against: Some(Reference::OldRun), changes: changes.collect(), vanished, new_gaps, notes }
    }

    pub fn results(&self) -> impl Iterator<Item = (&'a CaseResult, &Change)> + Clone {
        self.report.results.iter().zip(&self.changes)
    }
}
