//! One self-contained page. It is complete without its script, which only filters.

mod grids;

use self::grids::text;
use super::findings::MOST_IN_FULL;
use super::totals::{Badge, Totals};
use super::{findings, pretty, words};
use crate::gate::Verdict;
use crate::result::{CaseResult, group_by};
use crate::text::counted;

/// A part of the page, or nothing if `body` is empty.
fn section(title: &str, body: &str) -> String {
    if body.is_empty() { String::new() } else { format!("<section><h3>{}</h3>\n{body}</section>\n", text(title)) }
}

fn banner(verdict: &Verdict) -> String {
    let (status, conclusion) = words::conclusion(verdict);
    let caveat = words::caveat(verdict.report).map(|caveat| format!("<p class=caveat>{}</p>", text(caveat)));
    format!(
        "<h2>{}</h2>\n<p class='banner {status}'><b>{}</b><br>{}</p>{}\n",
        text(&words::heading(verdict.report)),
        text(&conclusion),
        text(&pretty::totals(verdict)),
        caveat.unwrap_or_default()
    )
}

fn cards(verdict: &Verdict) -> String {
    let red = findings::red(verdict);
    let card = |finding: &findings::Finding| {
        let row = |(label, content): &words::Row| format!("<dt>{label}</dt><dd class={label}>{}</dd>", text(content));
        let rows: String = finding.rows(verdict).iter().map(row).collect();
        let example = finding.example();
        format!(
            "<article data-filter><h4>{} {}</h4><dl>{rows}</dl></article>\n",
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

fn list((title, items): &pretty::List) -> String {
    let items: String = items.iter().map(|item| format!("<li data-filter>{}</li>\n", text(item))).collect();
    if items.is_empty() { items } else { section(title, &format!("<ul>{items}</ul>")) }
}

/// A case's variants are one text node in a closed element, so tens of thousands of them cost no layout.
fn cases(verdict: &Verdict) -> String {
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
    group_by(verdict.results(), |(result, _)| result.case()).into_iter().map(case).collect()
}

fn run(verdict: &Verdict) -> String {
    let report = verdict.report;
    [
        banner(verdict),
        section("Findings", &cards(verdict)),
        pretty::changes(verdict).iter().map(list).collect(),
        section("Events by counter", &grids::events_by_counter(report)),
        pretty::gaps(verdict).iter().map(list).collect(),
        section(&format!("Profile {}: asked and offered", report.profile.name), &grids::asked_and_offered(report)),
        section("Host", &grids::host_facts(report)),
        section("Results", &cases(verdict)),
    ]
    .concat()
}

pub(super) fn render(verdicts: &[Verdict]) -> String {
    let worst = verdicts.iter().max_by_key(|verdict| verdict.exit());
    let title = text(&worst.map(|verdict| words::conclusion(verdict).1).unwrap_or_default());
    let overview =
        if verdicts.len() > 1 { section("Hosts by case", &grids::hosts_by_case(verdicts)) } else { String::new() };
    let numbered = verdicts.iter().zip(1..);
    let runs: String =
        numbered.map(|(verdict, number)| format!("<div id=run{number}>{}</div>\n", run(verdict))).collect();
    let (style, script) = (include_str!("page.css"), include_str!("filter.js"));
    format!(
        "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n\
         <meta name=viewport content='width=device-width, initial-scale=1'>\n\
         <title>pmucheck: {title}</title>\n<style>\n{style}</style>\n\
         <header><h1>pmucheck</h1><input type=search id=filter aria-label=Filter \
         placeholder='Filter by id, status or text' hidden><output id=matches></output></header>\n\
         <main>\n{overview}{runs}</main>\n<script>\n{script}</script>\n</html>\n"
    )
}
