//! Wording that all formats share.

use crate::gate::rule::value_in_words;
use crate::gate::{Change, Exit, Setup, Verdict};
use crate::result::{BackendKind, CaseResult, Miss, Report, Status};
use crate::text::{one_line, printable};

/// How many misses of one variant are spelled out. The JSON report has all.
const MISSES_SHOWN: usize = 3;

/// A label and its text.
pub(super) type Row = (&'static str, String);

pub(super) fn heading(report: &Report) -> String {
    let kernel = report.kernel().map(|kernel| format!(", kernel {kernel}")).unwrap_or_default();
    let shard = report.selection.shard.map(|shard| format!(", shard {}/{}", shard.index, shard.count));
    format!("{}{}{kernel}", Setup::of(report), shard.unwrap_or_default())
}

/// Says so where a run is no evidence about hardware.
pub(super) fn caveat(report: &Report) -> Option<&'static str> {
    if report.backend == BackendKind::Model {
        Some(
            "This run used the built-in model. It shows that the cases are sound, and says nothing about this host or any hardware.",
        )
    } else if report.host.lab {
        Some(
            "This run used the lab: a real kernel on an emulated CPU. It is evidence about that kernel, and none about hardware.",
        )
    } else {
        None
    }
}

/// The verdict in a word, and its reason.
pub(crate) fn conclusion(verdict: &Verdict) -> (Status, String) {
    let (exit, reason) = verdict.conclusion();
    let (status, word) = match exit {
        Exit::Pass => (Status::Pass, "PASS"),
        Exit::NothingChecked => (Status::Known, "NOT CHECKED"),
        Exit::Error | Exit::Usage => (Status::Error, "ERROR"),
        Exit::Failure | Exit::RegressionToError => (Status::Fail, "FAIL"),
    };
    (status, format!("{word}: {reason}"))
}

pub(super) fn miss_in_words(miss: &Miss) -> String {
    format!("{}: wanted {}, saw {}", miss.subject, miss.wanted, miss.seen)
}

/// Why a result is not a plain pass, in one line.
pub(super) fn headline(result: &CaseResult, change: &Change) -> String {
    let miss = result.misses.iter().enumerate().min_by_key(|(index, miss)| {
        (matches!(change, Change::Different { fresh } if !fresh.contains(index)), miss.is_known())
    });
    let cause = result.reason.clone().or(miss.map(|(_, miss)| miss_in_words(miss)));
    let parts = [change.in_words(result.status).filter(|_| change.is_red()), cause];
    one_line(&parts.into_iter().flatten().collect::<Vec<_>>().join(": "))
}

/// Why a result that did not pass is neither red nor a skip. It is the same from run to run.
pub(super) fn excuse(result: &CaseResult) -> String {
    let mut bugs: Vec<_> = result.misses.iter().filter_map(|miss| Some(miss.bug.as_ref()?.id.as_str())).collect();
    bugs.sort_unstable();
    bugs.dedup();
    match result.status {
        Status::Known => one_line(&format!("known: {}", bugs.join(", "))),
        _ => "recorded in the baseline".to_owned(),
    }
}

/// All that is needed to understand `misses` of `result`, and to see them again.
pub(super) fn detail(report: &Report, result: &CaseResult, misses: &[&Miss]) -> Vec<Row> {
    let mut rows = Vec::new();
    rows.extend(report.claims.get(result.case()).map(|claim| ("claim", claim.clone())));
    if !result.configuration.is_empty() {
        let fields =
            result.configuration.iter().map(|(field, value)| format!("{field}={}", value_in_words(field, *value)));
        rows.push(("with", fields.collect::<Vec<_>>().join(" ")));
    }
    rows.extend(result.reason.clone().map(|reason| ("reason", reason)));
    let shown = &misses[..misses.len().min(MISSES_SHOWN)];
    for alike in shown.chunk_by(|a, b| (&a.basis, &a.bug) == (&b.basis, &b.bug)) {
        for miss in alike {
            let fields = miss
                .fields
                .iter()
                .map(|field| format!("\n  {}: wanted {}, saw {}", field.field, field.wanted, field.seen));
            rows.push(("miss", miss_in_words(miss) + &fields.collect::<String>()));
        }
        let Miss { basis, bug, .. } = alike[0];
        rows.push(("basis", format!("{}: {}", basis.kind, basis.citation)));
        rows.extend(bug.iter().map(|bug| ("bug", format!("{}: {}\n{}", bug.id, bug.summary, bug.standing))));
    }
    if misses.len() > shown.len() {
        rows.push(("more", format!("{} more missed; the JSON report has all", misses.len() - shown.len())));
    }
    rows.extend(result.cpuid.clone().map(|cpuid| ("cpuid", cpuid)));
    rows.push(("rerun", format!("{} {} {}", report.rerun, result.id, report.rerun_tail).trim_end().to_owned()));
    rows
}

/// `rows` as text, with the labels in a column.
pub(super) fn rows_as_text(rows: &[Row]) -> String {
    let line = |(label, text): &Row| format!("{label:<7}{}\n", printable(text.trim_end()).replace('\n', "\n       "));
    rows.iter().map(line).collect()
}

/// What makes a run red apart from its results, as a test's name, a status and a reason. Formats that list tests
/// list these too, so that their readers see no green run where the exit code is red.
pub(super) fn run_level_failures(verdict: &Verdict) -> Vec<(String, Status, String)> {
    let vanished = verdict.vanished.iter().map(|(id, what)| (id.clone(), Status::Fail, format!("vanished: {what}")));
    let warnings = &verdict.report.kernel_warnings;
    let log = (!warnings.is_empty()).then(|| ("run.kernel_log".to_owned(), Status::Fail, warnings.join("\n")));
    let stopped =
        verdict.report.interrupted.then(|| ("run.completed".to_owned(), Status::Error, "interrupted".to_owned()));
    vanished.chain(log).chain(stopped).collect()
}
