//! The report for people: short when green, and self-contained when not.

use anstyle::{AnsiColor, Style};

use super::findings::{self, Finding};
use super::totals::Totals;
use super::words;
use crate::gate::{Change, Verdict};
use crate::result::{CaseResult, Status, group_by};
use crate::text::{counted, printable};

/// How many findings are shown in full.
pub(super) const FULL_FINDINGS: usize = 10;
const FULL_FINDINGS_IN_BRIEF: usize = 3;
/// How many items a list shows.
const LIST_ITEMS: usize = 50;
const BOLD: Style = Style::new().bold();

fn style_of(status: Status) -> Style {
    match status {
        Status::Pass => AnsiColor::Green.on_default(),
        Status::Known => AnsiColor::Yellow.on_default(),
        Status::Fail | Status::Error => AnsiColor::Red.on_default().bold(),
        Status::Skip => Style::new().dimmed(),
    }
}

/// A title and its items.
pub(super) type List = (String, Vec<String>);

fn in_brief(findings: &[Finding]) -> Vec<String> {
    findings.iter().map(|finding| format!("{}\nin {}", finding.title(), finding.extent())).collect()
}

/// What is new or gone, apart from the findings.
pub(super) fn changes(verdict: &Verdict) -> [List; 5] {
    let against = verdict.against.unwrap_or_default();
    let advice = if against == Verdict::BASELINE { ", so these entries are stale: record it again" } else { "" };
    let vanished = verdict.vanished.iter().map(|(id, what)| format!("{id}: {what}"));
    let better = verdict.results().filter(|(_, change)| matches!(change, Change::Better(_)));
    let better = group_by(better, |(result, change)| (result.case(), change.in_words(result.status)));
    let better = better.into_iter().map(|((_, words), results)| {
        format!("{}: {}", findings::extent(results.iter().map(|(result, _)| *result)), words.unwrap_or_default())
    });
    let new = verdict.results().filter(|(_, change)| verdict.against.is_some() && **change == Change::Unrecorded);
    let new: Vec<_> = new.map(|(result, _)| result).collect();
    [
        (format!("Vanished since {against}"), vanished.collect()),
        ("New in the host's kernel log".to_owned(), verdict.report.kernel_warnings.clone()),
        (format!("Failing as in {against}"), in_brief(&findings::accepted(verdict))),
        (format!("Better than {against}{advice}"), better.collect()),
        (format!("Not in {against}"), Vec::from_iter((!new.is_empty()).then(|| findings::extent(new.into_iter())))),
    ]
}

/// What a green run does not vouch for.
pub(super) fn gaps(verdict: &Verdict) -> [List; 3] {
    let skipped = verdict.results().filter(|(result, change)| result.status == Status::Skip && !change.is_red());
    let skipped = group_by(skipped.map(|(result, _)| result), |result| result.reason.as_deref().unwrap_or_default());
    let skipped =
        skipped.into_iter().map(|(reason, results)| format!("{reason}: {}", findings::extent(results.into_iter())));
    [
        ("Known in the newest KVM".to_owned(), in_brief(&findings::known(verdict))),
        ("Skipped".to_owned(), skipped.collect()),
        ("Not verified".to_owned(), verdict.report.not_verified.iter().chain(&verdict.notes).cloned().collect()),
    ]
}

pub(super) fn totals(verdict: &Verdict) -> String {
    let results = &verdict.report.results;
    let totals: Totals = results.iter().map(|result| result.status).collect();
    let checks = results.iter().map(|result| result.checks as usize).sum();
    let partial = if verdict.report.interrupted { ", interrupted" } else { "" };
    format!("{totals}; {} in {:.1} s{partial}", counted(checks, "check"), verdict.report.seconds)
}

/// Text with terminal styles, which [`Page::finish`] can take out again.
#[derive(Default)]
pub(super) struct Page(String);

impl Page {
    pub fn finish(self, colour: bool) -> String {
        if colour { self.0 } else { anstream::adapter::strip_str(&self.0).to_string() }
    }

    pub fn line(&mut self, style: Style, text: &str) {
        self.0 += &format!("{style}{}{style:#}\n", printable(text));
    }

    pub fn gap(&mut self) {
        self.0.push('\n');
    }

    pub fn list(&mut self, title: &str, items: &[String], shown: usize) {
        self.gap();
        self.line(BOLD, title);
        for item in items.iter().take(shown) {
            self.line(Style::new(), &format!("  - {}", item.trim_end().replace('\n', "\n    ")));
        }
        if items.len() > shown {
            self.line(Style::new(), &format!("  - and {} more", items.len() - shown));
        }
    }

    pub fn heading(&mut self, verdict: &Verdict) {
        self.line(BOLD, &format!("pmucheck {}: {}", verdict.report.pmucheck, words::heading(verdict.report)));
        if let Some(caveat) = words::caveat(verdict.report) {
            self.line(style_of(Status::Known), caveat);
        }
    }

    /// A line for each event, and for each other group.
    fn table(&mut self, results: &[CaseResult]) {
        let rows = group_by(results, |result| if result.group() == "events" { result.case() } else { result.group() });
        let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or_default();
        self.gap();
        for (name, results) in rows {
            let totals: Totals = results.iter().map(|result| result.status).collect();
            let (status, style) = (totals.worst(), style_of(totals.worst()));
            self.0 += &format!("  {style}{status:<5}{style:#}  {name:<width$}  {totals}\n");
        }
    }

    pub fn findings(&mut self, verdict: &Verdict, in_full: usize) {
        let red = findings::red(verdict);
        for finding in red.iter().take(in_full) {
            let example = finding.example();
            let label = match example.status {
                Status::Error => "ERROR",
                _ if verdict.against.is_some() => "REGRESSION",
                _ => "FAIL",
            };
            self.gap();
            self.line(style_of(Status::Fail), &format!("{label} {}", example.id));
            words::rows_as_text(&finding.rows(verdict))
                .lines()
                .for_each(|line| self.line(Style::new(), &format!("  {line}")));
        }
        let rest: Vec<_> =
            red.iter().skip(in_full).map(|finding| format!("{}: {}", finding.extent(), finding.title())).collect();
        if !rest.is_empty() {
            self.list(&counted(rest.len(), "further finding"), &rest, LIST_ITEMS);
        }
    }

    /// Those of `lists` that have items.
    pub fn lists(&mut self, lists: impl IntoIterator<Item = List>) {
        for (title, items) in lists.into_iter().filter(|(_, items)| !items.is_empty()) {
            self.list(&title, &items, LIST_ITEMS);
        }
    }

    pub fn conclusion(&mut self, verdict: &Verdict) {
        let (status, conclusion) = words::conclusion(verdict);
        self.gap();
        self.line(Style::new(), &totals(verdict));
        self.line(style_of(status).bold(), &conclusion);
    }
}

/// With `brief`, for a run whose whole report goes elsewhere, there is no table and fewer findings are in full.
pub(crate) fn render(verdicts: &[Verdict], brief: bool, colour: bool) -> String {
    let mut page = Page::default();
    for (index, verdict) in verdicts.iter().enumerate() {
        if index > 0 {
            page.gap();
        }
        page.heading(verdict);
        if !brief && !verdict.report.results.is_empty() {
            page.table(&verdict.report.results);
        }
        page.findings(verdict, if brief { FULL_FINDINGS_IN_BRIEF } else { FULL_FINDINGS });
        page.lists(changes(verdict));
        page.lists(gaps(verdict));
        page.conclusion(verdict);
    }
    if verdicts.len() > 1 {
        let run = |verdict| format!("{}\n{}", words::conclusion(verdict).1, words::heading(verdict.report));
        page.list(&counted(verdicts.len(), "run"), &verdicts.iter().map(run).collect::<Vec<_>>(), usize::MAX);
    }
    page.finish(colour)
}
