//! What the VMM puts in CPUID reaches the guest, and a PMU that CPUID denies has no registers.

use pmucheck_profiles::cpuid;

use super::support::*;
use super::sweep::Grid;

/// The guest reads each bit of the mask of unavailable events as the VMM set it.
#[case(group = "enumeration", needs = [needs::INTEL], only_on = sweep::hidden_events, sees_claimed_cpuid)]
fn event_mask_reads_back(pmu: &Pmu, g: &mut Guest) {
    g.cpuid(cpuid::PERFMON.leaf, 0)[cpuid::EBX].expect_eq(pmu.unavailable_events.0.into(), basis::ENUMERATION);
}

/// PDCM is set just where the VMM gave IA32_PERF_CAPABILITIES, with a PMU or without one.
#[case(
    group = "enumeration",
    needs = [needs::INTEL],
    sweep = |base, tier| sweep::version_zero(base, tier).by(sweep::PDCM, 0..=u8::from(base.capabilities.is_some())),
    sees_claimed_cpuid
)]
fn pdcm_reads_back(pmu: &Pmu, g: &mut Guest) {
    let mask = cpuid::PDCM.mask.into();
    let flag = g.cpuid(cpuid::PDCM.id.leaf, 0)[cpuid::PDCM.register].masked(mask).named("CPUID's PDCM bit");
    flag.expect_eq(if pmu.capabilities.is_some() { mask } else { 0 }, basis::FEATURE_MSRS);
}

/// At version 0 the global registers and the fixed counters' control fault.
#[case(group = "enumeration", needs = [needs::INTEL], only_on = sweep::version_zero)]
fn version_zero_has_no_controls(_: &Pmu, g: &mut Guest) {
    for register in [msr::FIXED_CTR_CTRL, msr::GLOBAL_STATUS, msr::GLOBAL_CTRL, msr::GLOBAL_OVF_CTRL] {
        expect_absent(g, register, 0);
    }
}
