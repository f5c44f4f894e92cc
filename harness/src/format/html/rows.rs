//! The rows of the table of features.

use std::collections::BTreeSet;

use indexmap::{IndexMap, IndexSet};
use pmucheck_profiles::{Counter, set_bits};

use super::cell::{Answer, Cell, Evidence};
use super::cpu;
use super::features::{FEATURES, Feature, NO_WITNESSES, OPTIONAL_EVENT, is_event};
use super::run::Run;
use crate::backend::capacity::CROWDED;
use crate::result::{AskedAndOffered, CaseResult, Gap, GapKind, Report, Status};
use crate::text::counted;

const GENERAL_GAPS: [&str; 2] = ["general_counters", CROWDED];
const FIXED_GAP: &str = "fixed_counters";
const VERSION_GAP: &str = "version";
/// Its variants program their events, and most of them expect no count.
const EVENT_FILE: &str = "events.file";

/// A name, and a cell for each run. A run has none for what its CPU's vendor or its profile does not have.
pub(super) type Row = (String, Vec<Option<Cell>>);

fn row(name: impl Into<String>, runs: &[Run], cell: impl Fn(&Run) -> Option<Cell>) -> Option<Row> {
    let cells: Vec<_> = runs.iter().map(cell).collect();
    if cells.iter().any(Option::is_some) { Some((name.into(), cells)) } else { None }
}

/// The rows, under their headings.
pub(super) fn all(runs: &[Run]) -> [(&'static str, Vec<Row>); 4] {
    let general = row("General counters", runs, general_counters);
    let fixed = (0..32).filter_map(|at| row(format!("Fixed counter {at}"), runs, |run| fixed_counter(run, at)));
    let features = FEATURES.iter().filter_map(|it| row(it.name, runs, |run| feature(run, it)));
    [
        ("Events", events(runs)),
        ("Counters", general.into_iter().chain(fixed).collect()),
        ("Features", features.collect()),
        ("Also asked for or enumerated", other_gaps(runs)),
    ]
}

fn withheld(report: &Report, keys: &[&str]) -> Option<String> {
    let is_about_it = |gap: &&Gap| gap.kind == GapKind::Withheld && keys.contains(&gap.key.as_str());
    report.gaps.iter().find(is_about_it).map(|gap| gap.what.clone())
}

fn not_offered(report: &Report) -> impl Iterator<Item = &str> {
    report.gaps.iter().filter(|gap| gap.kind == GapKind::NotOffered).map(|gap| gap.key.as_str())
}

fn whole<'a>(results: impl IntoIterator<Item = &'a CaseResult>) -> Vec<(&'a CaseResult, Status)> {
    results.into_iter().map(|result| (result, result.status)).collect()
}

fn fixed_index(counter: &str) -> Option<u8> {
    (0..32).find(|&index| Counter::Fixed(index).to_string() == counter)
}

/// How many general counters, and which fixed ones, `results` saw count.
fn counters_in<'a>(results: impl Iterator<Item = &'a CaseResult>) -> (usize, Vec<u8>) {
    let names: BTreeSet<_> = results.filter(|it| it.saw_the_pmu()).flat_map(|it| it.counters.keys()).collect();
    let fixed: Vec<_> = names.iter().filter_map(|name| fixed_index(name)).collect();
    (names.len() - fixed.len(), fixed)
}

fn events(runs: &[Run]) -> Vec<Row> {
    let named = runs.iter().flat_map(|run| run.cases.keys().copied().chain(not_offered(run.report)));
    let cases: IndexSet<_> = named.filter(|case| is_event(case)).collect();
    if cases.is_empty() {
        return Vec::from_iter(row("All events", runs, |_| Some(Cell::new(Answer::NotChecked, "no case saw them"))));
    }
    let name = |case: &str| match case {
        EVENT_FILE => "Programming the events of a file".to_owned(),
        _ => case.split_once('.').map_or(case, |(_, event)| event).to_owned(),
    };
    cases.into_iter().filter_map(|case| row(name(case), runs, |run| event(run, case))).collect()
}

fn event(run: &Run, case: &str) -> Option<Cell> {
    let results = run.cases.get(case).map_or(&[][..], Vec::as_slice);
    let withheld = not_offered(run.report).find(|key| *key == case).map(|_| String::new());
    if results.is_empty() && withheld.is_none() && !run.catalogue.contains(case) {
        return None;
    }
    let extent = if case == EVENT_FILE {
        let seen = results.iter().filter(|result| result.saw_the_pmu()).count();
        format!("{seen} of {}", counted(results.len(), "event"))
    } else {
        let (general, fixed) = counters_in(results.iter().copied());
        let general = if general > 0 { Some(counted(general, "general counter")) } else { None };
        Vec::from_iter(general.into_iter().chain(fixed.iter().map(|index| format!("fixed counter {index}")))).join(", ")
    };
    let evidence = Evidence { results: whole(results.iter().copied()), withheld, is_optional: case == OPTIONAL_EVENT };
    Some(evidence.weigh(run.report, extent))
}

/// How each event did on the counters that `is_meant` picks.
fn on_counters<'a>(run: &Run<'a>, is_meant: impl Fn(&str) -> bool) -> Vec<(&'a CaseResult, Status)> {
    let worst = |result: &'a CaseResult| {
        let status = result.counters.iter().filter(|(name, _)| is_meant(name)).map(|(_, status)| *status).max()?;
        // An error takes back whatever the variant saw.
        Some((result, if result.status == Status::Error { Status::Error } else { status }))
    };
    run.results().filter(|result| result.case() != EVENT_FILE).filter_map(worst).collect()
}

fn general_counters(run: &Run) -> Option<Cell> {
    let fixed: BTreeSet<_> = (0..32).map(|index| Counter::Fixed(index).to_string()).collect();
    let results = on_counters(run, |name| !fixed.contains(name));
    let (count, _) = counters_in(results.iter().map(|(result, _)| *result));
    let evidence = Evidence { results, withheld: withheld(run.report, &GENERAL_GAPS), is_optional: false };
    Some(evidence.weigh(run.report, counted(count, "counter")))
}

/// The fixed counters on one side of the profile's fields. Leaf 0x23 overrides leaf 0xA.
fn fixed_counters(report: &Report, side: fn(&AskedAndOffered) -> &str) -> BTreeSet<u8> {
    let field = |name| cpu::field(report, name, side);
    let Some(mask) = field("extended_leaf.fixed_mask") else {
        let contiguous = 0..field("fixed_counters").unwrap_or(0).min(32) as u8;
        return contiguous.chain(set_bits(field("fixed_mask").unwrap_or(0).into())).collect();
    };
    set_bits(mask.into()).collect()
}

fn fixed_counter(run: &Run, index: u8) -> Option<Cell> {
    let name = Counter::Fixed(index).to_string();
    let results = on_counters(run, |counter| counter == name);
    let is_asked = fixed_counters(run.report, |field| &field.asked).contains(&index);
    let is_offered = fixed_counters(run.report, |field| &field.offered).contains(&index);
    if results.is_empty() && !is_asked {
        return None;
    }
    let events: IndexSet<_> = results.iter().filter_map(|(result, _)| result.case().split('.').nth(1)).collect();
    let extent = Vec::from_iter(events).join(", ");
    let withheld = if is_asked && !is_offered { Some(String::new()) } else { None };
    Some(Evidence { results, withheld, is_optional: false }.weigh(run.report, extent))
}

/// The version that the guest got, if that is too low for `feature` and the profile's is not.
fn lacking_version(report: &Report, feature: &Feature) -> Option<u32> {
    let asked = cpu::field(report, "version", |field| &field.asked)?;
    let offered = cpu::field(report, "version", |field| &field.offered)?;
    if (offered + 1..=asked).contains(&feature.version?) { Some(offered) } else { None }
}

fn feature(run: &Run, feature: &Feature) -> Option<Cell> {
    let cases = run.cases.keys().copied().chain(run.catalogue.iter().map(String::as_str));
    let cases: IndexSet<_> = cases.filter(|case| feature.has(case)).collect();
    let by_version = || lacking_version(run.report, feature).map(|version| format!("the guest gets version {version}"));
    let withheld = withheld(run.report, feature.gaps).map(|_| String::new()).or_else(by_version);
    if cases.is_empty() && withheld.is_none() {
        return None;
    }
    let present = cases.iter().filter_map(|case| run.cases.get(case));
    let ran = present.clone().filter(|results| results.iter().any(|result| result.was_checked())).count();
    let extent = if cases.len() > 1 { format!("{ran} of {} cases ran", cases.len()) } else { String::new() };
    let mut results = whole(present.flatten().copied());
    results.retain(|(result, status)| *status != Status::Pass || !NO_WITNESSES.contains(&result.case()));
    let evidence = Evidence { results, withheld, is_optional: feature.is_optional };
    Some(evidence.weigh(run.report, extent))
}

/// Whether another row says what `gap` says.
fn has_a_row(report: &Report, gap: &Gap) -> bool {
    match (gap.kind, gap.key.as_str()) {
        (GapKind::NotOffered, key) => is_event(key),
        (GapKind::Withheld, FIXED_GAP) => true,
        (GapKind::Withheld, VERSION_GAP) => FEATURES.iter().any(|it| lacking_version(report, it).is_some()),
        (GapKind::Withheld, key) => GENERAL_GAPS.contains(&key) || FEATURES.iter().any(|it| it.gaps.contains(&key)),
        (GapKind::Unknown, _) => false,
        // These are about no one feature. The verdict names them.
        (GapKind::NoAccess | GapKind::NoCounting | GapKind::SecondRun, _) => true,
    }
}

fn other_gaps(runs: &[Run]) -> Vec<Row> {
    let mut rows = IndexMap::<_, Row>::new();
    for (column, run) in runs.iter().enumerate() {
        for gap in run.report.gaps.iter().filter(|gap| !has_a_row(run.report, gap)) {
            let blank = || (gap.what.clone(), runs.iter().map(|_| None).collect());
            let (name, cells) = rows.entry(&gap.key).or_insert_with(blank);
            let cell = Cell::of_gap(gap);
            cells[column] = Some(if cell.note == *name { Cell::new(cell.answer, "") } else { cell });
        }
    }
    rows.into_values().collect()
}
