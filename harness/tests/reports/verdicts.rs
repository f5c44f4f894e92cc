//! Exit codes, with and without a baseline.

use pmucheck::gate::{Baseline, Setup, Verdict};
use pmucheck::result::*;
use rstest::rstest;

use crate::sample::*;

const ID: &str = "events.branches.native";

pub fn ended(id: &str, status: Status, reason: &str) -> CaseResult {
    CaseResult { status, checks: 0, reason: Some(reason.into()), ..pass(id) }
}

pub fn known(id: &str, bug: &str) -> CaseResult {
    let mut result = CaseResult { status: Status::Known, ..fail(id, [miss("status", Some(bug))]) };
    result.misses[0].bug.as_mut().unwrap().known = true;
    result
}

/// The baseline of `runs`, after a trip through its file format.
pub fn baseline_of(runs: &[Report]) -> Baseline {
    let mut baseline = Baseline::default();
    baseline.record(runs).unwrap();
    let read = Baseline::parse(&baseline.to_string()).unwrap();
    assert_eq!(read, baseline);
    read
}

pub fn gate<'a>(baseline: &Baseline, now: &'a Report) -> Verdict<'a> {
    Verdict::new(now, false, Some(baseline.section(&Setup::of(now)).unwrap()))
}

fn codes(verdict: &Verdict) -> (u8, u8) {
    (verdict.exit().number(false), verdict.exit().number(true))
}

fn skip(id: &str) -> CaseResult {
    ended(id, Status::Skip, "no PMU")
}

fn error(id: &str) -> CaseResult {
    ended(id, Status::Error, "the host took a counter away")
}

fn without_pmu() -> CaseResult {
    CaseResult { needs_pmu: false, ..pass("disabled.counters.native") }
}

fn inexact(seen: &str, signature: &str) -> CaseResult {
    fail(ID, [Miss { seen: seen.into(), signature: signature.into(), ..miss("gp0", None) }])
}

#[rstest]
#[case::pass(vec![pass(ID), skip("a.b.c")], (0, 0))]
#[case::known(vec![known(ID, "open")], (0, 0))]
#[case::failure_before_error(vec![error("a.b.c"), inexact("1", "too low")], (1, 1))]
#[case::error_before_nothing_checked(vec![error(ID), skip("a.b.c")], (70, 125))]
#[case::empty(vec![], (4, 125))]
#[case::all_skipped(vec![skip(ID)], (4, 125))]
#[case::pass_without_a_check(vec![CaseResult { checks: 0, ..pass(ID) }], (4, 125))]
#[case::no_case_with_a_pmu_ran(vec![without_pmu(), skip(ID)], (4, 125))]
#[case::none_was_selected(vec![without_pmu()], (0, 0))]
fn exit_code(#[case] results: Vec<CaseResult>, #[case] wanted: (u8, u8)) {
    assert_eq!(codes(&Verdict::new(&run(results), false, None)), wanted);
}

#[test]
fn strict_fails_a_known_bug_unless_the_baseline_has_it() {
    let now = run([known(ID, "open")]);
    assert_eq!(codes(&Verdict::new(&now, true, None)), (1, 1));
    let baseline = baseline_of(std::slice::from_ref(&now));
    assert_eq!(codes(&Verdict::new(&now, true, baseline.section(&Setup::of(&now)).ok())), (0, 0));
}

#[test]
fn an_interrupted_run_or_a_kernel_warning_never_passes() {
    let whole = run([pass(ID), pass("a.b.c")]);
    let baseline = baseline_of(std::slice::from_ref(&whole));
    let interrupted = Report { interrupted: true, ..run([pass(ID)]) };
    let warned = Report { kernel_warnings: vec!["WARNING: at pmu.c".into()], ..whole };
    for (report, wanted) in [(interrupted, (70, 125)), (warned, (1, 1))] {
        assert_eq!(codes(&Verdict::new(&report, false, None)), wanted);
        assert_eq!(codes(&gate(&baseline, &report)), wanted);
    }
}

#[rstest]
#[case::still_passes(pass(ID), pass(ID), (0, 0))]
#[case::now_fails(pass(ID), inexact("1", "too low"), (1, 1))]
#[case::now_skips(pass(ID), skip(ID), (1, 1))]
#[case::now_known(pass(ID), known(ID, "open"), (1, 1))]
#[case::now_breaks(pass(ID), error(ID), (1, 125))]
#[case::jitter(inexact("17", "too low"), inexact("23", "too low"), (0, 0))]
#[case::source_moved(fail(ID, [Miss { source: None, ..miss("gp0", None) }]), fail(ID, [miss("gp0", None)]), (0, 0))]
#[case::other_direction(inexact("17", "too low"), inexact("9999", "too high"), (1, 1))]
#[case::other_exact_value(inexact("12", "12"), inexact("13", "13"), (1, 1))]
#[case::one_more_miss(fail(ID, [miss("gp0", None)]), fail(ID, [miss("gp0", None), miss("gp1", None)]), (1, 1))]
#[case::bug_spreads(fail(ID, [miss("gp0", Some("a"))]), fail(ID, [miss("gp0", Some("a")), miss("gp1", Some("a"))]), (1, 1))]
#[case::other_bug(known(ID, "open"), known(ID, "other"), (1, 1))]
#[case::crashes_elsewhere(ended(ID, Status::Fail, "crashed at 0x30010a"), ended(ID, Status::Fail, "crashed at 0x30010f"), (0, 0))]
#[case::crashes_instead(ended(ID, Status::Fail, "hung"), ended(ID, Status::Fail, "triple fault"), (1, 1))]
#[case::failure_hidden_by_a_skip(inexact("1", "too low"), skip(ID), (1, 1))]
#[case::fixed(inexact("1", "too low"), pass(ID), (0, 0))]
#[case::runs_at_last(skip(ID), pass(ID), (0, 0))]
#[case::runs_and_fails(skip(ID), inexact("1", "too low"), (1, 1))]
#[case::skip_breaks(skip(ID), error(ID), (70, 125))]
fn a_change_is_judged_alike_by_baseline_and_diff(
    #[case] was: CaseResult,
    #[case] now: CaseResult,
    #[case] wanted: (u8, u8),
) {
    let [old, new] = [was, now].map(|result| run([result, pass("a.b.c")]));
    let baseline = baseline_of(std::slice::from_ref(&old));
    assert_eq!(codes(&gate(&baseline, &new)), wanted);
    assert_eq!(codes(&Verdict::against_run(&new, &old)), wanted);
}

#[test]
fn a_pmu_that_disappears_is_a_regression() {
    let baseline = baseline_of(&[run([pass(ID), without_pmu()])]);
    for results in [vec![skip(ID), without_pmu()], vec![without_pmu()], vec![]] {
        let mut now = run(results);
        now.host.pmu_mode = None;
        assert_eq!(codes(&gate(&baseline, &now)), (1, 1));
    }
}

#[test]
fn a_baseline_of_skips_does_not_make_a_run_green() {
    let (whole, mut now) = (run([skip(ID), pass("a.b.c")]), run([skip(ID)]));
    now.selection.filters.push("events".into());
    assert_eq!(codes(&gate(&baseline_of(&[whole]), &now)), (4, 125));
}
