//! What a CPU enumerates and no case checks.

use pmucheck_profiles::registers::PerfCapabilities;
use pmucheck_profiles::{Pmu, Profile, cpuid};
use rstest::rstest;

fn built_in(name: &str) -> Pmu {
    Profile::load(name).unwrap().x86().unwrap().clone()
}

#[rstest]
#[case("version = 6", "version = 7", "what PMU version 7 adds to version 6")]
#[case("event_length = 13", "event_length = 14", "event 13, which no profile defines")]
#[case("\"lbr_inserts\"]", "\"lbr_inserts\", 20]", "event 20, which no profile defines")]
#[case("fixed_mask = 0x7f", "fixed_mask = 0xff", "what fixed counter 7 counts")]
#[case("[pmu]", "[uninterpreted]\nperf_capabilities = 0x80000\n[pmu]", "bits 0x80000 of IA32_PERF_CAPABILITIES")]
#[case("[pmu]", "[uninterpreted]\n\"0x1c\" = [0, 8, 0, 0]\n[pmu]", "bits 0x8 of CPUID.0x1c:EBX")]
#[case("pebs_format = 0", "pebs_format = 15", "PEBS format 15")]
#[case("smm_freeze = false", "smm_freeze = true", "the freeze in SMM")]
#[case("logging_counter_mask = 0x0", "logging_counter_mask = 3", "the LBR's event logging")]
fn each_addition_to_all_events_is_named(#[case] from: &str, #[case] to: &str, #[case] what: &str) {
    let text = Profile::load("all-events").unwrap().to_toml().replace(from, to);
    let profile = Profile::from_toml("mine", &text).unwrap();
    let pmu = profile.x86().unwrap();
    let all = [pmu.unknown(), profile.unknown_bits(), pmu.features_without_a_case()].concat();
    assert_eq!(Vec::from_iter(all.iter().map(|unchecked| unchecked.what.as_str())), [what]);
}

#[rstest]
#[case("all-events", cpuid::PERFMON, [0, 0, 0, 0x1_0000], "cpuid_0xa_edx_0x10000")]
#[case("all-events", cpuid::ARCH_LBR, [0, 0, 0, 1], "cpuid_0x1c_edx_0x1")]
#[case("all-events", cpuid::EXTENDED, [0x40, 0, 0, 0], "cpuid_0x23.0_eax_0x40")]
#[case("zen4", cpuid::AMD_PERFMON, [4, 0, 0, 0], "cpuid_0x80000022_eax_0x4")]
#[case("zen4", cpuid::AMD_FEATURES, [0, 0, 4, 0], "")]
fn a_bit_without_a_field_is_named(
    #[case] name: &str,
    #[case] id: cpuid::LeafId,
    #[case] added: [u32; 4],
    #[case] key: &str,
) {
    let leaves = built_in(name).leaves();
    let read = |leaf, subleaf| {
        let added = if cpuid::LeafId::new(leaf, subleaf) == id { added } else { [0; 4] };
        std::array::from_fn(|at| leaves.read(leaf, subleaf)[at] | added[at])
    };
    let unknown = Pmu::from_cpuid(read, PerfCapabilities::new()).unknown_bits_in(read);
    assert_eq!(String::from_iter(unknown.into_iter().map(|unchecked| unchecked.key)), key);
}
