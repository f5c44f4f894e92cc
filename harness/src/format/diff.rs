//! Two runs side by side: what differs between their hosts, and what came out differently.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anstyle::Style;
use pmucheck_guest::PmuMode;
use serde::Serialize;

use super::pretty::{self, Layout, List, Page};
use super::words;
use crate::gate::{Setup, Verdict};
use crate::result::{Report, Status};

/// A value with more words than this is a list, such as that of the MSR indices.
const WORDS_OF_A_VALUE: usize = 12;

fn facts_of(report: &Report) -> BTreeMap<String, String> {
    let setup = Setup::of(report);
    let own = [
        ("pmucheck", report.pmucheck.as_str()),
        ("backend", setup.backend.into()),
        ("CPU", &setup.cpu),
        ("PMU mode", setup.pmu_mode.map_or("none", PmuMode::name)),
        ("lab", if setup.lab { "yes" } else { "no" }),
        ("profile", &setup.profile),
        ("tier", &setup.tier),
    ];
    let offered = report.profile.fields.iter().map(|field| (format!("offered {}", field.field), field.offered.clone()));
    let own = own.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned()));
    own.chain(report.host.facts.clone()).chain(offered).collect()
}

fn difference(old: &str, new: &str) -> String {
    let [before, after] =
        [old, new].map(|value| value.split([' ', ',']).filter(|word| !word.is_empty()).collect::<BTreeSet<_>>());
    if before.len().min(after.len()) <= WORDS_OF_A_VALUE || before == after {
        return format!("{old} -> {new}");
    }
    let changes = [("lost", &before - &after), ("gained", &after - &before)];
    let changes = changes.into_iter().filter(|(_, words)| !words.is_empty());
    changes.map(|(verb, words)| format!("{verb} {}", Vec::from_iter(words).join(" "))).collect::<Vec<_>>().join("; ")
}

#[derive(Serialize)]
struct OldAndNew<T> {
    old: Option<T>,
    new: Option<T>,
}

fn differing_facts(old: &Report, new: &Report) -> BTreeMap<String, OldAndNew<String>> {
    let (old, new) = (facts_of(old), facts_of(new));
    let differing = old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name));
    differing
        .map(|name| (name.clone(), OldAndNew { old: old.get(name).cloned(), new: new.get(name).cloned() }))
        .collect()
}

pub(super) fn host_differences(old: &Report, new: &Report) -> List {
    let line = |(name, values): (String, OldAndNew<String>)| {
        let [old, new] = [&values.old, &values.new].map(|value| value.as_deref().unwrap_or("(absent)"));
        format!("{name}: {}", difference(old, new))
    };
    ("Host facts, old -> new".to_owned(), differing_facts(old, new).into_iter().map(line).collect())
}

/// The key `diff` of the JSON report.
#[derive(Serialize)]
pub(super) struct Differences {
    facts: BTreeMap<String, OldAndNew<String>>,
    statuses: BTreeMap<String, OldAndNew<Status>>,
    /// What makes the comparison red: variants, vanished ids, and parts of the offer.
    regressions: Vec<String>,
}

impl Differences {
    pub fn between(old: &Report, verdict: &Verdict) -> Self {
        let mut statuses = BTreeMap::new();
        for result in &old.results {
            statuses.insert(result.id.clone(), OldAndNew { old: Some(result.status), new: None });
        }
        for result in &verdict.report.results {
            statuses.entry(result.id.clone()).or_insert(OldAndNew { old: None, new: None }).new = Some(result.status);
        }
        statuses.retain(|_, status| status.old != status.new);
        let red = verdict.results().filter(|(_, change)| change.is_red()).map(|(result, _)| &result.id);
        let gone = verdict.vanished.iter().chain(&verdict.lost).map(|(name, _)| name);
        Self { facts: differing_facts(old, verdict.report), statuses, regressions: red.chain(gone).cloned().collect() }
    }
}

/// `verdict` is on the new run, against `old`.
pub(super) fn render(old: &Report, verdict: &Verdict, layout: Layout) -> String {
    let new = verdict.report;
    let mut page = Page::new(layout);
    page.line(Style::new().bold(), &format!("old: {}\nnew: {}", words::heading(old), words::heading(new)));
    for caveat in BTreeSet::from_iter([old, new].into_iter().filter_map(words::caveat)) {
        page.line(Style::new(), caveat);
    }
    match host_differences(old, new) {
        (_, facts) if facts.is_empty() => page.line(Style::new(), "\nThe hosts' facts are the same."),
        differences => page.lists([differences]),
    }
    page.findings(verdict);
    page.lists(pretty::changes(verdict));
    let earlier: HashSet<_> = old.not_verified.iter().collect();
    let lost: Vec<_> =
        new.not_verified.iter().filter(|note| !earlier.contains(note)).chain(&verdict.notes).cloned().collect();
    page.lists([("Not verified any more".to_owned(), lost)]);
    page.conclusion(verdict);
    page.finish()
}
