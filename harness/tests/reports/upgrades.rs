//! A change in pmucheck is no change in the host, and what a user has accepted stays accepted.

use pmucheck::gate::{Baseline, Exit, Verdict};
use pmucheck::load::parse;
use pmucheck::result::*;
use rstest::rstest;

use crate::folder::Folder;
use crate::sample::*;
use crate::verdicts::{baseline_of, ended, gate, known};

const ID: &str = "events.branches.native";

fn by_next_build(report: Report) -> Report {
    Report { build: Some("2".into()), ..report }
}

fn keyed(key: &str, signature: &str) -> Miss {
    Miss { key: Some(key.into()), signature: signature.into(), ..miss(&format!("new words for {key}"), None) }
}

fn with_more_checks(result: CaseResult) -> CaseResult {
    CaseResult { checks: 9, ..result }
}

#[rstest]
#[case::reworded(fail(ID, [keyed("gp0#1", "12")]), Exit::Pass, Exit::Pass)]
#[case::moved(fail(ID, [keyed("gp0#2", "12")]), Exit::Failure, Exit::Pass)]
#[case::other_counter(fail(ID, [keyed("gp1#1", "12")]), Exit::Failure, Exit::Failure)]
#[case::other_value(fail(ID, [keyed("gp0#1", "13")]), Exit::Failure, Exit::Failure)]
#[case::rewritten(with_more_checks(fail(ID, [keyed("#5", "13")])), Exit::Failure, Exit::Pass)]
#[case::more(with_more_checks(fail(ID, [keyed("gp0#1", "12"), keyed("#2", "1")])), Exit::Failure, Exit::Failure)]
#[case::crash(ended(ID, Status::Fail, "triple fault"), Exit::Failure, Exit::Failure)]
fn a_miss_is_known_by_its_key(#[case] now: CaseResult, #[case] same_build: Exit, #[case] next_build: Exit) {
    let (baseline, now) = (baseline_of(&[run([fail(ID, [miss("gp0", None)])])]), run([now]));
    assert_eq!(gate(&baseline, &now).exit(), same_build);
    assert_eq!(gate(&baseline, &by_next_build(now)).exit(), next_build);
}

#[test]
fn an_accepted_failure_that_shrinks_is_reported() {
    let baseline = baseline_of(&[run([fail(ID, [miss("gp0", None), miss("gp1", None)])])]);
    let now = run([fail(ID, [miss("gp0", None)])]);
    let verdict = gate(&baseline, &now);
    assert!(verdict.exit() == Exit::Pass && verdict.results().all(|(_, change)| change.is_stale()));
}

#[rstest]
#[case::new_case(run([pass(ID), fail("a.new.c", [miss("gp0", None)])]), Exit::Failure)]
#[case::new_check(run([with_more_checks(known(ID, "open"))]), Exit::Failure)]
#[case::new_gap(Report { gaps: vec![Gap::new(GapKind::NotOffered, "events.a", "a")], ..run([pass(ID)]) }, Exit::NothingChecked)]
fn what_pmucheck_has_learnt_is_no_regression(#[case] now: Report, #[case] same_build: Exit) {
    let baseline = baseline_of(&[run([pass(ID)])]);
    assert_eq!(gate(&baseline, &now).exit(), same_build);
    assert_eq!(gate(&baseline_of(std::slice::from_ref(&now)), &now).exit(), Exit::Pass);
    let now = by_next_build(now);
    let verdict = gate(&baseline, &now);
    assert_eq!(verdict.exit(), Exit::Pass);
    assert!(verdict.notes[0].contains("(build 1) on Linux 6.12.0"), "{:?}", verdict.notes);
}

fn broken(id: &str) -> CaseResult {
    fail(id, [miss("gp0", None)])
}

#[rstest]
#[case::new_variant(vec![pass("a.b.c"), broken("a.b.d")], Exit::Pass)]
#[case::new_case(vec![pass("a.b.c"), broken("a.new.c")], Exit::Pass)]
#[case::new_case_beside_a_renamed_variant(vec![pass("a.b.d"), broken("a.new.c")], Exit::Pass)]
#[case::renamed_variant_passes(vec![pass("a.b.d")], Exit::Pass)]
#[case::renamed_variant(vec![broken("a.b.d")], Exit::Failure)]
#[case::replaced_variant(vec![ended("a.b.c", Status::Skip, "not here"), broken("a.b.d")], Exit::Failure)]
#[case::renamed_case(vec![broken("a.new.c")], Exit::Failure)]
#[case::event_file(vec![pass("a.b.c"), broken("events.file.a")], Exit::Failure)]
fn a_new_name_hides_no_regression(#[case] results: Vec<CaseResult>, #[case] exit: Exit) {
    let before = with_offer(run([pass(ID), pass("a.b.c")]));
    let now = by_next_build(with_offer(run([pass(ID)].into_iter().chain(results))));
    assert_eq!(gate(&baseline_of(std::slice::from_ref(&before)), &now).exit(), exit);
    assert_eq!(Verdict::against_run(&now, &before).exit(), exit);
}

fn with_offer(report: Report) -> Report {
    Report { offered: Offer::from([("version".to_owned(), Amount::AtLeast(2))]), ..report }
}

#[test]
fn a_run_of_nothing_but_new_failures_is_red() {
    let mut now = by_next_build(run([broken("a.new.c")]));
    now.selection.filters = vec!["a.new".into()];
    assert_eq!(gate(&baseline_of(&[run([pass(ID)])]), &now).exit(), Exit::Failure);
}

#[test]
fn an_upgrade_does_not_explain_a_missing_event_file() {
    let baseline = baseline_of(&[with_offer(run([pass(ID), pass("events.file.a")]))]);
    assert_eq!(gate(&baseline, &by_next_build(with_offer(run([pass(ID)])))).exit(), Exit::Failure);
}

/// The stored run of format 1, as this release would report it.
fn stored_run_today() -> Report {
    let mut report = by_next_build(parse(include_str!("schema-1/report.json")).unwrap().remove(0));
    for miss in report.results.iter_mut().flat_map(|result| &mut result.misses) {
        (miss.key, miss.subject) = (Some("#1".into()), "other words".into());
    }
    report.gaps.push(Gap::new(GapKind::NotOffered, "events.a", "a"));
    report
}

fn failing(report: &mut Report) -> &mut CaseResult {
    report.results.iter_mut().find(|result| result.case() == "enumeration.select" && !result.misses.is_empty()).unwrap()
}

#[rstest]
#[case::reworded(|_: &mut Report| {}, Exit::Pass)]
#[case::new_case(|now: &mut Report| now.results.push(fail("a.new.c", [miss("gp0", None)])), Exit::Pass)]
#[case::unrecorded_case(|now: &mut Report| now.results.push(fail("events.instructions.c", [miss("gp0", None)])), Exit::Failure)]
#[case::one_more_miss(|now: &mut Report| failing(now).misses.push(miss("gp0", None)), Exit::Failure)]
#[case::crash(|now: &mut Report| *failing(now) = ended(&failing(now).id, Status::Fail, "crashed"), Exit::Failure)]
#[case::vanished(|now: &mut Report| now.results.retain(|result| result.id != ID), Exit::Failure)]
fn a_baseline_of_format_1_gates_by_case_and_count(#[case] alter: fn(&mut Report), #[case] exit: Exit) {
    let (mut baseline, mut now) =
        (Baseline::parse(include_str!("schema-1/baseline.toml")).unwrap(), stored_run_today());
    // Recording another host rewrites the file in format 2.
    baseline.record(&[run([pass(ID)])]).unwrap();
    let baseline = Baseline::parse(&baseline.to_string()).unwrap();
    alter(&mut now);
    let verdict = gate(&baseline, &now);
    assert_eq!(verdict.exit(), exit);
    assert!(verdict.notes.iter().any(|note| note.contains("record it again")));
}

#[test]
fn a_baseline_of_format_1_for_a_vmm_is_found_under_the_tier_that_ran() {
    let text = include_str!("schema-1/baseline.toml").replace("\"kvm\"", "\"command\"");
    let mut now = Report { backend: BackendKind::Command, ..stored_run_today() };
    now.selection.tier = "quick".into();
    assert_eq!(gate(&Baseline::parse(&text).unwrap(), &now).exit(), Exit::Pass);
}

fn folder_with(runs: &[(&str, Report)]) -> Folder {
    runs.iter().fold(Folder::new(), |folder, (name, run)| folder.with(name, serde_json::to_string(run).unwrap()))
}

#[test]
fn a_red_report_of_format_1_stays_red_without_its_baseline() {
    let text = serde_json::to_string(&Report { build: None, ..run([pass(ID)]) }).unwrap();
    let verdict = r#"{"verdict":{"exit_code":1,"reason":"1 regression against the baseline"},"#;
    let folder = Folder::new().with("old.json", text.replacen('{', verdict, 1));
    folder.expect_words("pmucheck report old.json --format ktap", 1, "not ok 2 run.baseline");
}

#[test]
fn one_failure_or_bug_is_accepted_with_a_reason_that_outlasts_recording() {
    let bad = run([fail("a.b.c", [miss("gp0", None)]), fail("a.b.d", [miss("gp0", Some("enter"))]), pass("a.b.e")]);
    let good = run(["a.b.c", "a.b.d", "a.b.e"].map(pass));
    let folder = folder_with(&[("good.json", good), ("bad.json", bad)]);
    let (record, gate) = ("pmucheck baseline bad.json -o base.toml", "pmucheck report bad.json --baseline base.toml");
    folder.expect("pmucheck baseline good.json -o base.toml", 0);
    folder.expect_words(&format!("{record} --accept a.b.e --reason why"), 64, "no failure");
    folder.expect_words(&format!("{record} --accept a.b.c --reason 'ticket 7' && {gate}"), 1, "1 regression");
    folder.expect(&format!("{record} --accept enter --reason 'ticket 8' && {gate}"), 0);
    folder.expect_words(&format!("{record} && {gate}"), 0, "a.b.c: ticket 7");
}

#[test]
fn recordings_at_once_lose_nothing() {
    let on = |cpu: &'static str| (cpu, Report { host: Host { cpu: cpu.into(), ..Host::default() }, ..run([pass(ID)]) });
    let folder = folder_with(&["a", "b", "c", "d", "e", "f"].map(on));
    folder.expect("for run in ?; do pmucheck baseline $run -o base.toml & done; wait", 0);
    folder.expect("pmucheck report ? --baseline base.toml", 0);
}

#[test]
fn the_rerun_line_keeps_the_options_that_made_it_fail() {
    let quick =
        |result| Report { selection: Selection { tier: "quick".into(), ..Selection::default() }, ..run([result]) };
    let folder = folder_with(&[("good.json", quick(pass(ID))), ("bad.json", quick(known(ID, "open")))]);
    folder.expect("pmucheck baseline good.json -o a.toml && cp a.toml 'b c.toml'", 0);
    folder.expect("pmucheck report bad.json --strict --baseline a.toml -o again.json", 1);
    let rerun = format!("pmucheck run --strict --tier quick --baseline 'b c.toml' {ID}");
    folder.expect_words("pmucheck report again.json --baseline 'b c.toml'", 1, &rerun);
}

#[test]
fn a_file_that_would_take_much_memory_is_refused_before_it_is_parsed() {
    let error = Baseline::parse(&format!("schema = 2\na = [{}]", "{},".repeat(300_000))).unwrap_err();
    assert!(error.to_string().contains("limit of 200000 tables"), "{error}");
}
