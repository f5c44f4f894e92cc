//! The baseline file: which variants each setup ran, and those that did not pass.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::change::Fingerprint;
use super::rule::Condition;
use super::setup::Setup;
use crate::result::{CaseResult, Report, Status};
use crate::text::counted;

const SCHEMA: u32 = 1;
const MAX_BYTES: u64 = 16 << 20;
/// Up to this many variants are named. More are described.
pub(super) const NAMED_VARIANTS: usize = 8;

const HEADER: &str = "\
# Written by `pmucheck baseline`. Every variant of every case under [section.cases] must run
# and pass, unless a [[section.expect]] entry says otherwise.
";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Baseline {
    schema: u32,
    #[serde(rename = "section", default)]
    pub(super) sections: Vec<Section>,
}

/// What is expected of one setup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    pub setup: Setup,
    #[serde(rename = "expect", default, skip_serializing_if = "Vec::is_empty")]
    pub(super) entries: Vec<Entry>,
    pub(super) cases: BTreeMap<String, Variants>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub misses_at_most: Option<usize>,
    pub cases: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub variants: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub when: Vec<Condition>,
}

/// The variants of a case: enough to notice that one has vanished.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub(super) enum Variants {
    Named(BTreeSet<String>),
    Many { count: usize, digest: u32 },
}

impl Variants {
    pub fn of(results: &[&CaseResult]) -> Self {
        match results.len() {
            ..=NAMED_VARIANTS => Self::Named(results.iter().map(|result| result.variant().to_owned()).collect()),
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

impl From<String> for Variants {
    fn from(text: String) -> Self {
        let many = text.split_once(" variants, digest ").and_then(|(count, digest)| {
            Some(Self::Many { count: count.parse().ok()?, digest: u32::from_str_radix(digest, 16).ok()? })
        });
        many.unwrap_or_else(|| Self::Named(text.split_whitespace().map(str::to_owned).collect()))
    }
}

impl From<Variants> for String {
    fn from(variants: Variants) -> Self {
        match variants {
            Variants::Named(names) => Vec::from_iter(names).join(" "),
            Variants::Many { count, digest } => format!("{count} variants, digest {digest:08x}"),
        }
    }
}

impl Default for Baseline {
    fn default() -> Self {
        Self { schema: SCHEMA, sections: Vec::new() }
    }
}

impl fmt::Display for Baseline {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{HEADER}{}", toml::to_string_pretty(self).map_err(|_| fmt::Error)?)
    }
}

impl Baseline {
    pub fn load(path: &Path) -> Result<Self> {
        let read = || Self::parse(&pmucheck_profiles::read_text(path, MAX_BYTES)?);
        read().with_context(|| format!("cannot use {} as a baseline", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            schema: u32,
        }
        ensure!(!text.trim_start().starts_with('{'), "it is JSON; `pmucheck baseline` makes a baseline from a report");
        let Versioned { schema } = toml::from_str(text)?;
        ensure!(schema == SCHEMA, "it has schema {schema}, and this pmucheck reads schema {SCHEMA}");
        let baseline: Self = toml::from_str(text)?;
        ensure!(!baseline.sections.is_empty(), "it has no section");
        let mut setups = HashSet::new();
        for section in &baseline.sections {
            ensure!(setups.insert(&section.setup), "it has two sections for {}", section.setup);
            section.validate().with_context(|| format!("in the section for {}", section.setup))?;
        }
        Ok(baseline)
    }

    /// The section that gates a run on `setup`.
    pub fn section(&self, setup: &Setup) -> Result<&Section> {
        let exact = self.sections.iter().find(|section| section.setup == *setup);
        let with_pmu = || self.sections.iter().find(|section| setup.has_lost_pmu_of(&section.setup));
        exact.or_else(with_pmu).with_context(|| {
            let others: String = self.sections.iter().map(|section| format!("\n  {}", section.setup)).collect();
            format!(
                "the baseline has no section for\n  {setup}\nIt has sections for{others}\n\
                 To add one, save a run with `--output run.json`, then `pmucheck baseline run.json --output BASELINE`."
            )
        })
    }
}

impl Section {
    fn validate(&self) -> Result<()> {
        ensure!(!self.cases.is_empty(), "no case is listed");
        for entry in &self.entries {
            ensure!(entry.status != Status::Error, "an error cannot be expected");
            if let Some(case) = entry.cases.iter().find(|case| !self.cases.contains_key(*case)) {
                bail!("{case:?} has an entry, but is not under [section.cases]");
            }
        }
        Ok(())
    }

    pub(super) fn expected_of(&self, case: &str) -> CaseBaseline<'_> {
        let fingerprint = |entry: &Entry| Fingerprint {
            status: entry.status,
            bugs: entry.bugs.clone(),
            misses: entry.misses.clone(),
            misses_at_most: entry.misses_at_most.unwrap_or(usize::MAX),
        };
        let entries = self.entries.iter().filter(|entry| entry.cases.contains(case));
        let mut entries: Vec<_> = entries.map(|entry| (entry, fingerprint(entry))).collect();
        entries.sort_by_key(|(entry, _)| (entry.variants.is_empty(), entry.when.is_empty()));
        CaseBaseline { variants: self.cases.get(case), entries }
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
            match *recorded {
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
    variants: Option<&'a Variants>,
    entries: Vec<(&'a Entry, Fingerprint)>,
}

impl CaseBaseline<'_> {
    pub fn of(&self, result: &CaseResult) -> Option<&Fingerprint> {
        static PASS: Fingerprint = Fingerprint::PASS;
        if matches!(self.variants?, Variants::Named(names) if !names.contains(result.variant())) {
            return None;
        }
        let applies = |entry: &Entry| {
            (entry.variants.is_empty() || entry.variants.contains(result.variant()))
                && entry.when.iter().all(|condition| condition.holds_for(result))
        };
        Some(self.entries.iter().find(|(entry, _)| applies(entry)).map_or(&PASS, |(_, fingerprint)| fingerprint))
    }
}
