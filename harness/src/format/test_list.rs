//! A run as the flat list of tests that KTAP and JUnit both give.

use std::collections::BTreeSet;

use super::words;
use crate::gate::{Change, Exit, Verdict};
use crate::result::{CaseResult, Status};
use crate::text::one_line;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TestStatus {
    Pass,
    Skip,
    ExpectedFailure,
    Failure,
    Error,
}

pub(super) struct Test<'a> {
    pub id: String,
    pub status: TestStatus,
    /// Why it is no pass.
    pub reason: String,
    /// `None` for what is wrong with the run as a whole.
    pub result: Option<&'a CaseResult>,
}

impl Test<'_> {
    pub fn headline(&self) -> String {
        one_line(self.reason.lines().next().unwrap_or_default())
    }
}

/// What sets the names of one run's tests apart from those of the others.
pub(super) fn run_prefix(index: usize, runs: usize) -> String {
    if runs > 1 { format!("run{}.", index + 1) } else { String::new() }
}

/// A test for each result, and for whatever else makes the run red, so that no reader sees green where the exit code
/// is not. The reason for an expected failure is the same from run to run.
pub(super) fn tests_of<'a>(verdict: &Verdict<'a>) -> Vec<Test<'a>> {
    let of_results = verdict.results().map(|(result, change)| {
        let (status, reason) = match result.status {
            Status::Error => (TestStatus::Error, words::headline(result, change)),
            _ if change.is_red() => (TestStatus::Failure, words::headline(result, change)),
            Status::Pass if result.absent.is_none() => (TestStatus::Pass, String::new()),
            // Neither format has a status for an absent feature, and a pass would read as one that works.
            Status::Pass | Status::Skip => (TestStatus::Skip, words::headline(result, change)),
            Status::Fail if *change == Change::Unrecorded => {
                (TestStatus::ExpectedFailure, "new in pmucheck since the baseline".to_owned())
            }
            Status::Fail => (TestStatus::ExpectedFailure, "recorded in the baseline".to_owned()),
            Status::Known => {
                let bugs = BTreeSet::from_iter(result.misses.iter().flat_map(|miss| &miss.bug).map(|bug| &*bug.id));
                (TestStatus::ExpectedFailure, one_line(&format!("known: {}", Vec::from_iter(bugs).join(", "))))
            }
        };
        Test { id: result.id.clone(), status, reason, result: Some(result) }
    });
    let mut tests = Vec::from_iter(of_results);
    let mut add = |id: &str, status, reason| tests.push(Test { id: id.to_owned(), status, reason, result: None });
    if !verdict.lost.is_empty() {
        let losses = Vec::from_iter(verdict.lost.iter().map(|(part, how)| format!("{part}: {how}")));
        add("run.offered", TestStatus::Failure, losses.join("; "));
    }
    if let Some(reason) = verdict.stored_failure() {
        add("run.baseline", TestStatus::Failure, reason.to_owned());
    }
    for (id, what) in &verdict.vanished {
        add(id, TestStatus::Failure, format!("vanished: {what}"));
    }
    if !verdict.report.kernel_warnings.is_empty() {
        add("run.kernel_log", TestStatus::Failure, verdict.report.kernel_warnings.join("\n"));
    }
    let gaps: Vec<_> = verdict.strict_gaps().map(|gap| gap.what.as_str()).collect();
    if !gaps.is_empty() {
        add("run.nothing_withheld", TestStatus::Failure, format!("not checked: {}", gaps.join("; ")));
    }
    if verdict.exit() == Exit::NothingChecked {
        add("run.checked", TestStatus::Error, verdict.conclusion().1);
    }
    if verdict.report.interrupted {
        add("run.completed", TestStatus::Error, "interrupted".to_owned());
    }
    tests
}
