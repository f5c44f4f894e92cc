//! What a baseline holds: for each setup, what the host offered, which variants ran, and those that did not pass.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::change::Fingerprint;
use super::origin::Origin;
use super::rule::Condition;
use super::setup::Setup;
use crate::result::{CaseResult, Offer, Report, Status};
use crate::text::counted;

pub(super) const SCHEMA: u32 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Baseline {
    pub(super) schema: u32,
    #[serde(rename = "section", default)]
    pub(super) sections: Vec<Section>,
}

/// What is expected of one setup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    /// The keys of the gaps that are accepted.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) gaps: BTreeSet<String>,
    pub setup: Setup,
    #[serde(default = "Origin::of_format_1")]
    pub(super) recorded: Origin,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) offered: Offer,
    /// Why an id, a bug, a gap or a loss was accepted. Recording never removes one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) reasons: BTreeMap<String, String>,
    #[serde(rename = "expect", default, skip_serializing_if = "Vec::is_empty")]
    pub(super) entries: Vec<Entry>,
    pub(super) cases: BTreeMap<String, RecordedCase>,
}

/// A fingerprint that some variants of some cases have. Named variants come before `when`, and `when` before an entry
/// with neither.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Entry {
    pub status: Status,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub bugs: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub misses: BTreeSet<String>,
    /// One of the misses in words, for whoever reviews the file.
    pub example: Option<String>,
    pub misses_at_most: Option<usize>,
    pub cases: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub variants: BTreeSet<String>,
    /// Only format 1 chose variants in this way. It stays until their case is recorded again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub when: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub(super) struct RecordedCase {
    pub variants: Variants,
    /// The numbers of expectations that its variants had: enough to notice that pmucheck has changed the case.
    pub checks: BTreeSet<u32>,
}

/// The variants of a case: enough to notice that one has vanished.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Variants {
    Named(BTreeSet<String>),
    Many { count: usize, digest: u32 },
}

impl Variants {
    /// Up to this many variants are named. More are described.
    pub const MOST_NAMED: usize = 8;

    pub fn of(results: &[&CaseResult]) -> Self {
        match results.len() {
            ..=Self::MOST_NAMED => Self::Named(results.iter().map(|result| result.variant().to_owned()).collect()),
            count => Self::Many { count, digest: digest(results) },
        }
    }
}

/// The CRC-32 of the sorted names, joined by spaces. It is part of the format.
fn digest(results: &[&CaseResult]) -> u32 {
    let mut names: Vec<_> = results.iter().map(|result| result.variant()).collect();
    names.sort_unstable();
    crc32fast::hash(names.join(" ").as_bytes())
}

impl From<String> for RecordedCase {
    fn from(text: String) -> Self {
        let (variants, checks) = text.split_once("; checks ").unwrap_or((&text, ""));
        let many = variants.split_once(" variants, digest ").and_then(|(count, digest)| {
            Some(Variants::Many { count: count.parse().ok()?, digest: u32::from_str_radix(digest, 16).ok()? })
        });
        Self {
            variants: many.unwrap_or_else(|| Variants::Named(variants.split_whitespace().map(str::to_owned).collect())),
            checks: checks.split_whitespace().flat_map(str::parse).collect(),
        }
    }
}

impl From<RecordedCase> for String {
    fn from(RecordedCase { variants, checks }: RecordedCase) -> Self {
        let variants = match variants {
            Variants::Named(names) => Vec::from_iter(names).join(" "),
            Variants::Many { count, digest } => format!("{count} variants, digest {digest:08x}"),
        };
        let checks = Vec::from_iter(checks.iter().map(u32::to_string)).join(" ");
        if checks.is_empty() { variants } else { format!("{variants}; checks {checks}") }
    }
}

impl Default for RecordedCase {
    fn default() -> Self {
        Self { variants: Variants::Named(BTreeSet::new()), checks: BTreeSet::new() }
    }
}

impl Default for Baseline {
    fn default() -> Self {
        Self { schema: SCHEMA, sections: Vec::new() }
    }
}

impl Baseline {
    /// Where the section of exactly this setup is.
    pub(super) fn position(&self, setup: &Setup) -> Option<usize> {
        let setups = || self.sections.iter().map(|section| &section.setup);
        let as_it_ran = || setups().position(|other| other.as_it_ran() == setup.as_it_ran());
        setups().position(|other| other == setup).or_else(as_it_ran)
    }

    /// The section that gates a run on `setup`.
    pub fn section(&self, setup: &Setup) -> Result<&Section> {
        let has_had_pmu = |section: &&Section| setup.as_it_ran().has_lost_pmu_of(&section.setup.as_it_ran());
        let exact = self.position(setup).map(|index| &self.sections[index]);
        exact.or_else(|| self.sections.iter().find(has_had_pmu)).with_context(|| self.lacks(setup))
    }

    pub(super) fn lacks(&self, setup: &Setup) -> String {
        let others: String = self.sections.iter().map(|section| format!("\n  {}", section.setup)).collect();
        format!(
            "the baseline has no section for\n  {setup}\nIt has sections for{others}\n\
             To add one, save a run with `--output run.json`, then `pmucheck baseline run.json --output BASELINE`."
        )
    }
}

impl Section {
    pub(super) fn empty(setup: Setup, recorded: Origin) -> Self {
        let (gaps, offered, reasons, entries, cases) = Default::default();
        Self { gaps, setup, recorded, offered, reasons, entries, cases }
    }

    /// A baseline of this section alone.
    pub fn to_baseline(&self) -> Baseline {
        Baseline { schema: SCHEMA, sections: vec![self.clone()] }
    }

    pub(super) fn expected_of(&self, case: &str) -> CaseBaseline<'_> {
        let fingerprint = |entry: &Entry| Fingerprint {
            status: entry.status,
            bugs: entry.bugs.clone(),
            misses: entry.misses.clone(),
            misses_at_most: entry.misses_at_most,
        };
        let entries = self.entries.iter().filter(|entry| entry.cases.contains(case));
        let mut entries: Vec<_> = entries.map(|entry| (entry, fingerprint(entry))).collect();
        entries.sort_by_key(|(entry, _)| (entry.variants.is_empty(), entry.when.is_empty()));
        CaseBaseline { case: self.cases.get(case), entries }
    }

    /// The ids that were recorded and selected but have no result, each with what is known of it; and the cases that
    /// have grown, among whose many variants a vanished one cannot be seen.
    pub(super) fn vanished_and_grown(&self, report: &Report) -> (Vec<(String, String)>, Vec<String>) {
        let (mut vanished, mut grown) = (Vec::new(), Vec::new());
        let by_case = report.by_case();
        for (case, recorded) in &self.cases {
            let results = by_case.get(case.as_str()).map_or(&[][..], Vec::as_slice);
            let whole = report.selection.selects(case);
            let mut lose = |id: &str, what: String| vanished.push((id.to_owned(), what));
            match recorded.variants {
                _ if whole && results.is_empty() => lose(case, "the whole case".to_owned()),
                Variants::Named(ref names) => {
                    let present: HashSet<_> = results.iter().map(|result| result.variant()).collect();
                    let ids = names
                        .iter()
                        .filter(|name| !present.contains(name.as_str()))
                        .map(|name| format!("{case}.{name}"));
                    ids.filter(|id| report.selection.selects(id)).for_each(|id| lose(&id, "this variant".to_owned()));
                }
                Variants::Many { .. } if !whole => {}
                Variants::Many { count, .. } if results.len() > count => grown.push(case.clone()),
                Variants::Many { count, .. } if results.len() < count => {
                    lose(case, format!("{} of {}", count - results.len(), counted(count, "variant")));
                }
                Variants::Many { digest: recorded, .. } if digest(results) != recorded => {
                    lose(case, "some variants, whose place others have taken".to_owned());
                }
                Variants::Many { .. } => {}
            }
        }
        (vanished, grown)
    }
}

/// What a section expects of one case.
pub(super) struct CaseBaseline<'a> {
    case: Option<&'a RecordedCase>,
    entries: Vec<(&'a Entry, Fingerprint)>,
}

impl CaseBaseline<'_> {
    pub fn checks(&self) -> &BTreeSet<u32> {
        static NONE: BTreeSet<u32> = BTreeSet::new();
        self.case.map_or(&NONE, |case| &case.checks)
    }

    pub fn of(&self, result: &CaseResult) -> Option<&Fingerprint> {
        static PASS: Fingerprint = Fingerprint::PASS;
        if matches!(&self.case?.variants, Variants::Named(names) if !names.contains(result.variant())) {
            return None;
        }
        let applies = |entry: &Entry| {
            (entry.variants.is_empty() || entry.variants.contains(result.variant()))
                && entry.when.iter().all(|condition| condition.holds_for(result))
        };
        Some(self.entries.iter().find(|(entry, _)| applies(entry)).map_or(&PASS, |(_, fingerprint)| fingerprint))
    }
}
