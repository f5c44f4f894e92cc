//! One self-contained page: the answer, the findings, each run's details, and the grid. It is complete without its
//! script, which only filters.

mod answer;
mod cell;
mod cpu;
mod features;
mod grids;
mod markup;
mod rows;
mod run;

use self::markup::{fold, list, section, text};
use self::run::Run;
use super::findings::MOST_IN_FULL;
use super::totals::{Badge, Totals};
use super::{diff, findings, pretty, words};
use crate::gate::Verdict;
use crate::result::{CaseResult, Report, group_by};
use crate::text::counted;

fn cards(verdict: &Verdict) -> String {
    let red = findings::red(verdict);
    let card = |finding: &findings::Finding| {
        let row = |(label, content): &words::Row| format!("<dt>{label}</dt><dd class={label}>{}</dd>", text(content));
        let rows: String = finding.rows(verdict).iter().map(row).collect();
        let example = finding.example();
        format!(
            "<article data-filter><h4 class=id>{} {}</h4><dl>{rows}</dl></article>\n",
            badge(Badge::of(example)),
            text(&example.id)
        )
    };
    let more = (red.len() > MOST_IN_FULL)
        .then(|| format!("<p>{} are among the results.</p>", counted(red.len() - MOST_IN_FULL, "further finding")));
    red.iter().take(MOST_IN_FULL).map(card).chain(more).collect()
}

fn badge(badge: Badge) -> String {
    format!("<span class='badge {badge}'>{badge}</span>")
}

/// A case's variants are one text node in a closed element, so tens of thousands of them cost no layout.
fn cases(run: &Run) -> String {
    let verdict = run.verdict;
    let case = |(case, mut results): (&str, Vec<(&CaseResult, _)>)| {
        let totals = Totals::of(results.iter().map(|(result, _)| *result));
        results.sort_by_key(|(result, _)| std::cmp::Reverse(Badge::of(result)));
        let line = |&(result, change): &(&CaseResult, _)| {
            format!("{:<6}  {}  {}", Badge::of(result), result.id, words::headline(result, change))
                .trim_end()
                .to_owned()
        };
        format!(
            "<details class=case><summary>{} <code>{}</code> <small>{totals}</small></summary><p>{}</p><pre>{}</pre></details>\n",
            badge(totals.worst()),
            text(case),
            text(verdict.report.claims.get(case).map_or("", String::as_str)),
            text(&results.iter().map(line).collect::<Vec<_>>().join("\n")),
        )
    };
    let shown = verdict.results().filter(|(result, _)| run.cases.contains_key(result.case()));
    group_by(shown, |(result, _)| result.case()).into_iter().map(case).collect()
}

fn findings_of(run: &Run) -> String {
    let verdict = run.verdict;
    let (status, conclusion) = words::conclusion(verdict);
    let [known, _, _, not_verified] = pretty::gaps(verdict);
    let lists: String = pretty::changes(verdict).iter().chain([&known, &not_verified]).map(list).collect();
    let body = format!(
        "<p class='banner {status}' id=run{}><b>{}</b><br>{}</p>\n{}{lists}",
        run.number,
        text(&conclusion),
        text(&pretty::totals(verdict)),
        cards(verdict)
    );
    section(3, &run.name, &body)
}

fn details_of(run: &Run) -> String {
    let report = run.report;
    let folds = [
        fold("Events by counter", &grids::events_by_counter(run)),
        fold(&format!("Profile {}: asked and offered", report.profile.name), &grids::asked_and_offered(report)),
        fold("Host", &grids::host_facts(report)),
        fold("Every variant, and why any was skipped", &cases(run)),
    ];
    section(3, &run.name, &format!("<p>{}</p>\n{}", text(&words::heading(report)), folds.concat()))
}

/// `old` is the run that the one verdict compares with, for a diff.
pub(super) fn render(old: Option<&Report>, verdicts: &[Verdict]) -> String {
    let earlier = old.map(|old| Verdict::new(old, false, None));
    let mut runs = Run::all(&Vec::from_iter(earlier.iter().chain(verdicts)));
    let mut findings = String::new();
    if let [before, after] = &mut runs[..]
        && old.is_some()
    {
        findings = list(&diff::host_differences(before.report, after.report));
        for (run, age) in [(before, "Old"), (after, "New")] {
            run.name = run.report.label.as_ref().map_or(format!("{age} run"), |label| format!("{age}: {label}"));
        }
    }
    findings.extend(runs.iter().map(findings_of));
    let parts = [
        section(2, "Findings", &findings),
        section(2, "Details of each run", &runs.iter().map(details_of).collect::<String>()),
        section(2, "Cases by run", &grids::cases_by_run(&runs)),
    ];
    let (style, script) = (include_str!("page.css"), include_str!("filter.js"));
    format!(
        "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n\
         <meta name=viewport content='width=device-width, initial-scale=1'>\n\
         <title>{}: pmucheck</title>\n<style>\n{style}</style>\n<main>\n{}\
         <search hidden><input type=search id=filter aria-label=Filter \
         placeholder='Filter what follows by id, status or text'><output id=matches></output></search>\n\
         {}</main>\n<script>\n{script}</script>\n</html>\n",
        text(&answer::title(&runs)),
        answer::render(&runs),
        parts.concat()
    )
}
