//! Two runs side by side: what differs between their hosts, and what came out differently.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anstyle::Style;
use pmucheck_guest::PmuMode;

use super::pretty::{self, Layout, Page};
use super::words;
use crate::gate::{Setup, Verdict};
use crate::result::Report;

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

fn host_differences(old: &Report, new: &Report) -> Vec<String> {
    let (old, new) = (facts_of(old), facts_of(new));
    let names: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let differing = names.into_iter().filter(|name| old.get(*name) != new.get(*name));
    let line = |name: &String| {
        let [old, new] = [&old, &new].map(|facts| facts.get(name).map_or("(absent)", String::as_str));
        format!("{name}: {}", difference(old, new))
    };
    differing.map(line).collect()
}

/// `verdict` is on the new run, against `old`.
pub(crate) fn render(old: &Report, verdict: &Verdict, layout: Layout) -> String {
    let new = verdict.report;
    let mut page = Page::new(layout);
    page.line(Style::new().bold(), &format!("old: {}\nnew: {}", words::heading(old), words::heading(new)));
    for caveat in BTreeSet::from_iter([old, new].into_iter().filter_map(words::caveat)) {
        page.line(Style::new(), caveat);
    }
    match &host_differences(old, new)[..] {
        [] => page.line(Style::new(), "\nThe hosts' facts are the same."),
        differences => page.lists([("Host facts, old -> new".to_owned(), differences.to_vec())]),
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
