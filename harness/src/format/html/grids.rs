//! The page's tables.

use std::collections::{BTreeMap, BTreeSet};

use pmucheck_guest::PmuMode;
use quick_xml::escape::escape;

use crate::format::totals::{Badge, Totals};
use crate::format::words;
use crate::gate::{Setup, Verdict};
use crate::result::{CaseResult, Report, group_by};
use crate::text::printable;

const EMPTY_CELL: &str = "<td></td>";

/// `content` as text, in an element or an attribute.
pub(super) fn text(content: &str) -> String {
    escape(printable(content)).into_owned()
}

fn table(class: &str, headings: &str, rows: impl Iterator<Item = (String, String)>) -> String {
    let rows: String =
        rows.map(|(name, cells)| format!("<tr data-filter><th scope=row>{}</th>{cells}</tr>\n", text(&name))).collect();
    if rows.is_empty() {
        return rows;
    }
    format!(
        "<div class=scroll><table class={class}><thead><tr>{headings}</tr></thead>\n<tbody>{rows}</tbody></table></div>\n"
    )
}

fn status_cell(totals: Totals) -> String {
    format!("<td class={0} title='{totals}'>{0}</td>", totals.worst())
}

/// A cell shows the worst that any variant found on that counter.
pub(super) fn events_by_counter(report: &Report) -> String {
    let events = report.results.iter().filter(|result| words::is_about_an_event(result));
    // Shorter names come first: `gp2`, `gp10`, `fixed0`.
    let counters: BTreeSet<_> =
        events.clone().flat_map(|result| result.counters.keys()).map(|name| (name.len(), name.as_str())).collect();
    let headings: String = counters.iter().map(|(_, name)| format!("<th>{}</th>", text(name))).collect();
    let row = |(case, results): (&str, Vec<&CaseResult>)| {
        let cell = |&(_, counter): &(_, &str)| {
            let badge = |result: &&CaseResult| Some(Badge::within(result, *result.counters.get(counter)?));
            let mut badges = results.iter().filter_map(badge).peekable();
            if badges.peek().is_some() { status_cell(badges.collect()) } else { EMPTY_CELL.to_owned() }
        };
        let cells = match &results[0].reason {
            Some(reason) if results.iter().all(|result| result.counters.is_empty()) => {
                format!("<td class=reason colspan={}>{}</td>", counters.len().max(1), text(reason))
            }
            _ => counters.iter().map(cell).collect(),
        };
        let all = status_cell(Totals::of(results));
        (case.split_once('.').map_or(case, |(_, event)| event).to_owned(), all + &cells)
    };
    table(
        "grid",
        &format!("<th>event</th><th>all</th>{headings}"),
        group_by(events, CaseResult::case).into_iter().map(row),
    )
}

pub(super) fn asked_and_offered(report: &Report) -> String {
    let rows = report.profile.fields.iter().map(|field| {
        let class = if field.asked == field.offered { "" } else { " class=known" };
        (field.field.clone(), format!("<td>{}</td><td{class}>{}</td>", text(&field.asked), text(&field.offered)))
    });
    table("facts", "<th>field</th><th>asked</th><th>offered</th>", rows)
}

pub(super) fn host_facts(report: &Report) -> String {
    let version = [("pmucheck", &report.pmucheck)].into_iter();
    let facts = version.chain(report.host.facts.iter().map(|(name, value)| (name.as_str(), value)));
    table(
        "facts",
        "<th>fact</th><th>value</th>",
        facts.map(|(name, value)| (name.to_owned(), format!("<td>{}</td>", text(value)))),
    )
}

pub(super) fn hosts_by_case(verdicts: &[Verdict]) -> String {
    let heading = |(verdict, number): (&Verdict, usize)| {
        let (report, setup) = (verdict.report, Setup::of(verdict.report));
        let backend = format!("{}{}", setup.backend, if setup.lab { " in the lab" } else { "" });
        let lines = [Some(backend.as_str()), report.kernel(), setup.pmu_mode.map(PmuMode::name), Some(&setup.profile)];
        let lines: String =
            lines.into_iter().flatten().map(|line| format!("<br><small>{}</small>", text(line))).collect();
        format!("<th><a href='#run{number}'>{}</a>{lines}</th>", text(&setup.cpu))
    };
    let headings: String = verdicts.iter().zip(1..).map(heading).collect();
    let conclusion = |verdict: &Verdict| {
        let ((status, word), (_, conclusion)) = (words::verdict_word(verdict.exit()), words::conclusion(verdict));
        format!("<td class={status} title='{}'><b>{word}</b></td>", text(&conclusion))
    };
    let runs: Vec<BTreeMap<_, _>> = verdicts.iter().map(|verdict| verdict.report.by_case()).collect();
    let cases = group_by(verdicts.iter().flat_map(|verdict| &verdict.report.results), CaseResult::case);
    let rows = cases.into_iter().map(|(case, _)| {
        let totals = |results: &Vec<&CaseResult>| Totals::of(results.iter().copied());
        let cells =
            runs.iter().map(|run| run.get(case).map_or(EMPTY_CELL.to_owned(), |results| status_cell(totals(results))));
        (case.to_owned(), cells.collect())
    });
    let whole = ("verdict".to_owned(), verdicts.iter().map(conclusion).collect());
    table("grid", &format!("<th>case</th>{headings}"), [whole].into_iter().chain(rows))
}
