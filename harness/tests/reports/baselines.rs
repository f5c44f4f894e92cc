//! Recording baselines, and what they notice.

use pmucheck::gate::{Baseline, Exit, Setup};
use pmucheck::result::*;
use pmucheck_guest::PmuMode;
use rstest::rstest;

use crate::sample::*;
use crate::verdicts::{baseline_of, ended, gate, known};

fn big_run() -> Report {
    let failing =
        matrix("events.branches", 128, &miss("gp0", Some("enter")), |version, mask, _| version > 1 && mask & 4 != 0);
    run(failing.into_iter().chain([pass("rdpmc.width.native"), pass("rdpmc.width.emulated")]))
}

fn only(whole: &Report, filter: &str) -> Report {
    let mut part = whole.clone();
    part.selection.filters = vec![filter.to_owned()];
    part.results.retain(|result| part.selection.selects(&result.id));
    part
}

#[test]
fn a_case_that_fails_in_hundreds_of_variants_takes_a_few_lines() {
    let text = baseline_of(&[run(matrix("a.b", 128, &miss("gp0", Some("enter")), |_, _, _| true))]).to_string();
    assert!(text.len() < 700, "{text}");
}

#[test]
fn any_pattern_of_outcomes_is_recorded_exactly() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut results = matrix("a.b", random.u64(1..8), &miss("gp0", None), |_, _, _| false);
        let (noise, bits, from) = (random.u8(..3) * 40, random.u64(..8), random.u64(1..5));
        for result in &mut results {
            if random.u8(..4) == 0 && noise > 0 {
                result.configuration.remove("version");
            }
            let by_rule = result.configuration["unavailable_events"] & bits == 0
                && result.configuration.get("version") >= Some(&from);
            let outcome = match if random.u8(..) < noise { random.u8(..4) } else { by_rule.into() } {
                0 => continue,
                1 => fail(&result.id, [miss(&format!("gp{}", random.u8(..=noise / 5)), None)]),
                2 => known(&result.id, "open"),
                _ => ended(&result.id, Status::Skip, "absent"),
            };
            *result = CaseResult { configuration: result.configuration.clone(), ..outcome };
        }
        let report = run(results);
        let baseline = baseline_of(std::slice::from_ref(&report));
        assert!(
            gate(&baseline, &report).results().all(|(_, change)| *change == pmucheck::gate::Change::Same),
            "{baseline}"
        );
        let mut worse = report.clone();
        for result in &mut worse.results {
            (result.status, result.reason, result.misses) = (Status::Fail, None, vec![miss("gp0", None)]);
        }
        for (was, (_, change)) in report.results.iter().zip(gate(&baseline, &worse).results()) {
            assert!(was.misses == [miss("gp0", None)] || change.is_red(), "{} may fail under\n{baseline}", was.id);
        }
    }
}

#[rstest]
#[case::case(|results: &mut Vec<CaseResult>| results.retain(|result| result.group() != "rdpmc"), "rdpmc.width")]
#[case::named_variant(|results: &mut Vec<CaseResult>| drop(results.pop()), "rdpmc.width.emulated")]
#[case::one_of_many(|results: &mut Vec<CaseResult>| drop(results.remove(0)), "events.branches")]
#[case::replaced(|results: &mut Vec<CaseResult>| results[0].id.push('x'), "events.branches")]
fn what_has_vanished_is_a_regression(#[case] spoil: fn(&mut Vec<CaseResult>), #[case] id: &str) {
    let (baseline, mut now) = (baseline_of(&[big_run()]), big_run());
    spoil(&mut now.results);
    let verdict = gate(&baseline, &now);
    assert_eq!((verdict.exit(), verdict.vanished.len(), verdict.vanished[0].0.as_str()), (Exit::Failure, 1, id));
}

#[test]
fn a_filter_an_id_or_a_shard_is_gated_on_what_it_selects() {
    let whole = big_run();
    let baseline = baseline_of(std::slice::from_ref(&whole));
    let filters = ["rdpmc", "events.branches", "events.branches.v2_mask4_e0", "rdpmc.width.native"];
    for mut part in filters.map(|filter| only(&whole, filter)).into_iter().chain([shard(&whole, 2, 3)]) {
        assert_eq!(gate(&baseline, &part).exit(), Exit::Pass);
        part.results[0] =
            CaseResult { status: Status::Fail, misses: vec![miss("new", None)], ..part.results[0].clone() };
        assert_eq!(gate(&baseline, &part).exit(), Exit::Failure);
    }
}

#[rstest]
#[case(|report: &mut Report| report.backend = BackendKind::Model)]
#[case(|report: &mut Report| report.host.cpu = "amd-19-11".into())]
#[case(|report: &mut Report| report.host.pmu_mode = Some(PmuMode::Mediated))]
#[case(|report: &mut Report| report.host.lab = true)]
#[case(|report: &mut Report| report.profile.name = "haswell".into())]
#[case(|report: &mut Report| report.selection.tier = "quick".into())]
fn another_setup_needs_its_own_section(#[case] alter: fn(&mut Report)) {
    let (failing, mut other) = (run([fail("a.b.c", [miss("gp0", None)])]), run([pass("a.b.c")]));
    alter(&mut other);
    let mut baseline = baseline_of(std::slice::from_ref(&failing));
    assert!(baseline.section(&Setup::of(&other)).unwrap_err().to_string().contains("no section"));
    baseline.record(std::slice::from_ref(&other)).unwrap();
    other.results.clone_from(&failing.results);
    assert_eq!((gate(&baseline, &failing).exit(), gate(&baseline, &other).exit()), (Exit::Pass, Exit::Failure));
}

#[test]
fn recording_part_of_the_suite_replaces_only_that_part() {
    let (mut baseline, mut later) = (baseline_of(&[big_run()]), big_run());
    later.results.pop();
    later.results.push(known("rdpmc.faults.native", "open"));
    baseline.record(&[only(&later, "rdpmc")]).unwrap();
    assert_eq!(baseline, baseline_of(&[later]));
}

#[rstest]
#[case::interrupted(vec![Report { interrupted: true, ..big_run() }], "interrupted")]
#[case::error(vec![run([pass("a.b.c"), ended("a.b.d", Status::Error, "broke")])], "a.b.d ended in an error")]
#[case::nothing_checked(vec![run([ended("a.b.c", Status::Skip, "no PMU")])], "checked nothing")]
#[case::dead(vec![Report { gaps: vec![Gap::new(GapKind::NoCounting, "counting", "")], ..big_run() }], "no counting")]
#[case::no_pmu(vec![run([ended("a.b.c", Status::Skip, "no PMU"), CaseResult { needs_pmu: false, ..pass("a.c.d") }])], "no counting")]
#[case::part_of_a_case(vec![only(&big_run(), "rdpmc.width.native")], "only some variants")]
#[case::disagreement(vec![run([pass("a.b.c")]), run([known("a.b.c", "open")])], "disagree about a.b")]
fn unfit_runs_are_refused(#[case] runs: Vec<Report>, #[case] message: &str) {
    let error = baseline_of(&[big_run()]).record(&runs).unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
}

#[rstest]
#[case("schema = 2", "schema = 3", "schema 3")]
#[case("status =", "stauts =", "stauts")]
#[case("status =", "when = [\"version had 4\"]\nstatus =", "not a condition")]
#[case("\"events.branches\" =", "\"events.other\" =", "not under [section.cases]")]
#[case("status = \"fail\"", "status = \"error\"", "cannot be expected")]
fn a_mistake_in_a_baseline_is_named(#[case] right: &str, #[case] wrong: &str, #[case] message: &str) {
    let error = Baseline::parse(&baseline_of(&[big_run()]).to_string().replace(right, wrong)).unwrap_err();
    assert!(format!("{error:#}").contains(message), "{error:#}");
}
