//! The checks that came closest to missing a bound that is a judgement.

use crate::result::{CaseResult, Margin, Report, group_by};

/// The closest margin of each case that used some of its room, closest first.
fn closest(report: &Report) -> Vec<(u8, &CaseResult, &Margin)> {
    let all = report
        .results
        .iter()
        .flat_map(|result| result.margins.iter().filter_map(move |margin| Some((margin.room?, result, margin))));
    let by_case = group_by(all.filter(|&(room, ..)| room < 100), |(_, result, _)| result.case());
    let mut closest: Vec<_> =
        by_case.into_values().filter_map(|margins| margins.into_iter().min_by_key(|&(room, ..)| room)).collect();
    closest.sort_by_key(|&(room, ..)| room);
    closest
}

/// The three closest, in one line.
pub(super) fn in_brief(report: &Report) -> Option<String> {
    let cases: Vec<_> =
        closest(report).iter().take(3).map(|(room, result, _)| format!("{} {room}%", result.case())).collect();
    (!cases.is_empty()).then(|| format!("Closest margins, by room left: {}", cases.join(", ")))
}

/// A title and the ten closest.
pub(super) fn in_full(report: &Report) -> (String, Vec<String>) {
    let item = |(room, result, margin): (u8, &CaseResult, &Margin)| {
        format!("{room}% in {}\n{}: wanted {}, saw {}", result.id, margin.subject, margin.wanted, margin.seen)
    };
    ("Closest margins, by room left".to_owned(), closest(report).into_iter().take(10).map(item).collect())
}
