//! Turning runs into a baseline's sections.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::{Result, bail, ensure};

use super::baseline::{Baseline, Entry, NAMED_VARIANTS, Section, Variants};
use super::change::Fingerprint;
use super::rule::Rule;
use super::setup::Setup;
use crate::result::{CaseResult, Report, Status};

/// A case with more different fingerprints than this has those with the same status and bugs pooled in one entry.
const SEPARATE_FINGERPRINTS: usize = 8;

impl Baseline {
    /// Records whole runs. The cases that they selected are replaced; other cases and other sections stay.
    pub fn record(&mut self, runs: &[Report]) -> Result<()> {
        let mut recorded = HashMap::new();
        for run in runs {
            let setup = Setup::of(run);
            ensure!(!run.interrupted, "the run on {setup} was interrupted, so it cannot be a baseline");
            ensure!(run.results.iter().any(CaseResult::was_checked), "the run on {setup} checked nothing");
            if let Some(broken) = run.results.iter().find(|result| result.status == Status::Error) {
                let reason = broken.reason.as_deref().unwrap_or_default();
                bail!("{} ended in an error, which cannot be expected of later runs: {reason}", broken.id);
            }
            let section = self.section_to_write(&setup);
            let earlier = std::mem::take(&mut section.cases);
            section.cases = earlier.into_iter().filter(|(case, _)| !run.selection.selects(case)).collect();
            let mut entries = Vec::new();
            for (case, results) in run.by_case() {
                let record = (Variants::of(&results), entries_for(&results));
                ensure!(
                    section.cases.insert(case.to_owned(), record.0.clone()).is_none_or(|whole| whole == record.0),
                    "the run has only some variants of {case}, and would drop the others: run the whole case"
                );
                ensure!(
                    recorded.insert((setup.clone(), case), record.clone()).is_none_or(|other| other == record),
                    "two runs on {setup} disagree about {case}; `pmucheck diff` shows how"
                );
                entries.extend(record.1.into_iter().map(|entry| (entry, case.to_owned())));
            }
            section.replace_entries(&run.by_case().into_keys().collect(), entries);
        }
        self.sections.sort_by_cached_key(|section| section.setup.to_string());
        Ok(())
    }

    fn section_to_write(&mut self, setup: &Setup) -> &mut Section {
        let index = self.sections.iter().position(|section| section.setup == *setup).unwrap_or_else(|| {
            self.sections.push(Section { setup: setup.clone(), entries: Vec::new(), cases: BTreeMap::new() });
            self.sections.len() - 1
        });
        &mut self.sections[index]
    }
}

impl Section {
    /// Cases that came out alike share an entry.
    fn replace_entries(&mut self, replaced: &HashSet<&str>, mut entries: Vec<(Entry, String)>) {
        for mut entry in self.entries.drain(..) {
            let cases = std::mem::take(&mut entry.cases).into_iter();
            let kept = cases.filter(|case| self.cases.contains_key(case) && !replaced.contains(case.as_str()));
            entries.extend(kept.map(|case| (entry.clone(), case)));
        }
        let mut shared: BTreeMap<Entry, BTreeSet<String>> = BTreeMap::new();
        for (entry, case) in entries {
            shared.entry(entry).or_default().insert(case);
        }
        self.entries = shared.into_iter().map(|(entry, cases)| Entry { cases, ..entry }).collect();
        self.entries.sort_by_key(|entry| std::cmp::Reverse(entry.status));
    }
}

fn grouped<'a>(results: &[&'a CaseResult], pooled: bool) -> Vec<(Fingerprint, Vec<&'a CaseResult>)> {
    let mut groups = BTreeMap::new();
    for &result in results {
        let fingerprint = Fingerprint::of(result);
        let misses = if pooled { BTreeSet::new() } else { fingerprint.misses.clone() };
        let key = Fingerprint { misses, misses_at_most: 0, ..fingerprint.clone() };
        let (all, members) = groups.entry(key.clone()).or_insert((key, Vec::new()));
        all.misses.extend(fingerprint.misses);
        all.misses_at_most = all.misses_at_most.max(fingerprint.misses_at_most);
        members.push(result);
    }
    groups.into_values().collect()
}

/// The shortest entries that give each result of one case its fingerprint. They name no case yet.
fn entries_for(results: &[&CaseResult]) -> Vec<Entry> {
    let mut groups = grouped(results, false);
    if groups.len() > SEPARATE_FINGERPRINTS {
        groups = grouped(results, true);
    }
    let mut entries: Vec<_> =
        groups.iter().map(|(fingerprint, members)| entry_for(fingerprint, members, results)).collect();
    // One fingerprint need not say where it applies: a pass, unless that spares a long list of names.
    let cost = |entry: &Entry| {
        if entry.status == Status::Pass { entry.variants.len().max(NAMED_VARIANTS) } else { entry.variants.len() }
    };
    let rest = (0..entries.len()).max_by_key(|&index| (cost(&entries[index]), entries[index].status == Status::Pass));
    if let Some(rest) = rest {
        entries[rest].variants.clear();
        entries[rest].when.clear();
        if entries[rest].status == Status::Pass {
            entries.remove(rest);
        }
    }
    entries
}

fn entry_for(fingerprint: &Fingerprint, members: &[&CaseResult], all: &[&CaseResult]) -> Entry {
    let names: BTreeSet<_> = members.iter().map(|result| result.variant().to_owned()).collect();
    let others = all.iter().copied().filter(|result| !names.contains(result.variant()));
    let rule = (names.len() > NAMED_VARIANTS).then(|| Rule::separating(members, others.collect()));
    let (variants, when) = match rule {
        Some(Rule { conditions, exact: true }) => (BTreeSet::new(), conditions),
        _ => (names, Vec::new()),
    };
    let Fingerprint { status, bugs, misses, misses_at_most } = fingerprint.clone();
    // Where each miss is spelled out, a further one is noticed without a count.
    let misses_at_most = (status == Status::Fail && !bugs.is_empty()).then_some(misses_at_most);
    Entry { status, bugs, misses, misses_at_most, cases: BTreeSet::new(), variants, when }
}
