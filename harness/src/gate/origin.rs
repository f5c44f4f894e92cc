//! Which pmucheck recorded something and on which kernel, so that a change in the one is not taken for the other's.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::change::{Matching, is_known_to_format_1};
use crate::result::{CaseResult, Report, Selection};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Origin {
    pub pmucheck: String,
    /// Release 0.1.0 has none, and its misses have no keys.
    pub build: Option<String>,
    pub kernel: Option<String>,
    /// None stands for the whole suite.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub filters: Vec<String>,
}

impl Origin {
    pub fn of_format_1() -> Self {
        Self { pmucheck: "0.1.0".to_owned(), build: None, kernel: None, filters: Vec::new() }
    }

    pub fn of(report: &Report) -> Self {
        let (pmucheck, build, kernel) = (report.pmucheck.clone(), report.build.clone(), report.kernel());
        Self { pmucheck, build, kernel: kernel.map(str::to_owned), filters: report.selection.filters.clone() }
    }

    pub fn has_made(&self, report: &Report) -> bool {
        self.build == report.build
    }

    /// Whether `now`, which was not recorded, is missing because the pmucheck of that time did not have it.
    pub fn did_not_know(&self, now: &CaseResult, is_case_recorded: bool) -> bool {
        let was_asked = Selection { filters: self.filters.clone(), ..Selection::default() }.selects(&now.id);
        was_asked && (self.build.is_some() || is_case_recorded || !is_known_to_format_1(now.case()))
    }

    /// The numbers of expectations in these `results` of `report`, if its misses have keys.
    pub fn checks_in(report: &Report, results: &[&CaseResult]) -> BTreeSet<u32> {
        results.iter().map(|result| result.checks).filter(|&checks| checks > 0 && report.build.is_some()).collect()
    }

    /// How to compare `now`, of `report`, with a record of variants that had these numbers of `checks`.
    pub fn matching(&self, checks: &BTreeSet<u32>, report: &Report, now: &CaseResult) -> Matching {
        let has_keys = !checks.is_empty() || self.build.is_some();
        let has_same_checks = checks.is_empty() || now.checks == 0 || checks.contains(&now.checks);
        match (self.has_made(report), has_same_checks) {
            _ if has_keys != report.build.is_some() => Matching::WithoutKeys,
            (true, true) => Matching::ByKey,
            (true, false) | (false, true) => Matching::ByCounter,
            (false, false) => Matching::ByCount,
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "pmucheck {}", self.pmucheck)?;
        self.build.iter().try_for_each(|build| write!(f, " (build {build})"))?;
        self.kernel.iter().try_for_each(|kernel| write!(f, " on Linux {kernel}"))
    }
}
