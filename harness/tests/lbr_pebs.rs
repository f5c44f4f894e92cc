//! Every format of LBR entries and of PEBS goes through its cases on the model, and is told from the others.

use pmucheck::backend::model;
use pmucheck::plan::Choice;
use pmucheck::result::Status;
use pmucheck::run::{Backend, Request};
use pmucheck_cases::{Group, Tier};
use pmucheck_model::Options;
use pmucheck_profiles::{Lbr, LegacyLbr, Pmu, Profile, Signature};
use rstest::rstest;

fn built_in(name: &str) -> Pmu {
    Profile::load(name).unwrap().x86().unwrap().clone()
}

/// The legacy LBRs of Intel's `model`, in `format`.
fn legacy(model: u32, format: u8) -> Pmu {
    let (base, signature) = (built_in("skylake-sp"), Signature::new(6, model, 0));
    let capabilities = base.capabilities.map(|all| all.with_lbr_format(format));
    Pmu { signature, capabilities, lbr: LegacyLbr::of(signature).map(Lbr::Legacy), ..base }
}

fn architectural(leaf: [u32; 3]) -> Pmu {
    Pmu { lbr: Some(Lbr::Architectural(leaf)), ..built_in("all-events") }
}

fn pebs(profile: &str, format: u8) -> Pmu {
    let base = built_in(profile);
    Pmu { capabilities: base.capabilities.map(|all| all.with_pebs_format(format)), ..base }
}

#[derive(Debug, Default)]
struct Verdicts {
    passed: Vec<String>,
    failed: Vec<String>,
}

/// Runs `group` on the CPU `real`, with cases that take it for `described`.
fn run(group: Group, real: &Pmu, described: &Pmu, noise: Option<u64>) -> Verdicts {
    let options = Options { noise, ..Options::default() };
    let backend = Backend { plan: model::open(described, None, options).plan, ..model::open(real, None, options) };
    let results = backend.run("test", &Request::quiet(&Choice::new([group.name()], Tier::Quick))).unwrap().results;
    let cases = |is_wanted: fn(Status) -> bool| {
        results.iter().filter(|result| is_wanted(result.status)).map(|result| result.case().to_owned()).collect()
    };
    Verdicts { passed: cases(|status| status == Status::Pass), failed: cases(|status| status > Status::Pass) }
}

fn expect_sound(group: Group, cpu: &Pmu, must_run: &[&str]) {
    for noise in [None, Some(0), Some(1)] {
        let Verdicts { passed, failed } = run(group, cpu, cpu, noise);
        assert_eq!(failed, [""; 0], "with noise {noise:?}");
        must_run.iter().for_each(|case| assert!(passed.iter().any(|it| it == case), "{case} was skipped"));
    }
}

#[rstest]
#[case::format_0(legacy(0x0f, 0), false)]
#[case::format_1(legacy(0x17, 1), false)]
#[case::format_1_with_the_quirk(built_in("knights-landing"), true)]
#[case::format_2(built_in("penryn"), false)]
#[case::format_3(built_in("nehalem"), true)]
#[case::format_4(built_in("haswell"), true)]
#[case::format_5(built_in("tiger-lake"), true)]
#[case::format_6(legacy(0x5c, 6), true)]
#[case::format_7(legacy(0x86, 7), true)]
#[case::architectural(built_in("all-events"), true)]
#[case::architectural_without_options(architectural([0x84, 0, 0]), false)]
fn each_kind_of_lbr_passes(#[case] cpu: Pmu, #[case] has_flag: bool) {
    let always = ["lbr.sources_and_targets", "lbr.order_and_wrap", "lbr.mispredicted_addresses_are_clean"];
    let must_run: Vec<_> = always.into_iter().chain(has_flag.then_some("lbr.mispredict_flag")).collect();
    expect_sound(Group::Lbr, &cpu, &must_run);
}

#[rstest]
#[case::format_1(built_in("nehalem"))]
#[case::format_2(built_in("haswell"))]
#[case::format_2_on_one_counter(built_in("knights-landing"))]
#[case::format_3(built_in("skylake-sp"))]
#[case::format_4(built_in("ice-lake-sp"))]
#[case::format_5(built_in("granite-rapids"))]
#[case::format_6(pebs("granite-rapids", 6))]
fn each_format_of_pebs_passes(#[case] cpu: Pmu) {
    expect_sound(Group::Pebs, &cpu, &["pebs.one_record_each_period", "pebs.instruction_pointer", "pebs.reload_value"]);
}

#[rstest]
#[case::packed_for_separate(legacy(0x0f, 0), legacy(0x0f, 1), "lbr.sources_and_targets")]
#[case::flag_for_none(legacy(0x1a, 3), legacy(0x1a, 2), "lbr.mispredicted_addresses_are_clean")]
#[case::none_for_flag(legacy(0x1a, 2), legacy(0x1a, 3), "lbr.mispredict_flag")]
#[case::flag_in_source_for_info(legacy(0x55, 4), legacy(0x55, 5), "lbr.mispredict_flag")]
#[case::cycles_in_target_for_none(legacy(0x5c, 6), legacy(0x5c, 3), "lbr.sources_and_targets")]
fn entries_in_another_format_fail(#[case] real: Pmu, #[case] described: Pmu, #[case] case: &str) {
    let failed = run(Group::Lbr, &real, &described, None).failed;
    assert!(failed.iter().any(|it| it == case), "{failed:?}");
}

#[test]
fn knights_landing_fails_without_its_quirk() {
    let real = built_in("knights-landing");
    let Some(Lbr::Legacy(lbr)) = real.lbr else { panic!("its LBRs are legacy ones") };
    let described = Pmu { lbr: Some(Lbr::Legacy(LegacyLbr { mispredict_in_source: false, ..lbr })), ..real.clone() };
    let failed = run(Group::Lbr, &real, &described, None).failed;
    assert!(failed.iter().any(|it| it == "lbr.mispredicted_addresses_are_clean"), "{failed:?}");
}
