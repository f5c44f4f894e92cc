//! What AMD's CPUID says of the core counters, and the registers of those that it leaves out.

use pmucheck_profiles::cpuid::{self, Flag};

use super::{AMD, EXTENSION};
use crate::x86::support::*;

const FEATURE_FLAGS: Basis =
    Basis::Architecture("AMD APM vol. 3, appendix E, CPUID functions 8000_0001h and 8000_0022h");

fn read_flag(g: &mut Guest, flag: Flag, name: &str) -> Value {
    g.cpuid(flag.id.leaf, 0)[flag.register].masked(flag.mask.into()).named(name)
}

/// Intel's leaf 0xA is zero as the hypervisor offers it, and PerfMonV2 comes only with the counters that it controls.
#[case(group = "enumeration", needs = [AMD], sweep = sweep::shapes)]
fn amd_cpuid_is_consistent(pmu: &Pmu, g: &mut Guest) {
    const RESERVED_LEAF: Basis = Basis::Architecture("AMD APM vol. 3, appendix E: CPUID function 0Ah is reserved");
    for (position, register) in g.cpuid(cpuid::PERFMON.leaf, 0).iter().enumerate() {
        register.expect_eq(0, RESERVED_LEAF).bug_if(position == cpuid::EDX, &bugs::AMD_LEAF_0XA_NOT_ZERO, 0x8000);
    }
    // A crafted CPUID may have one without the other. What a backend offers may not.
    let needs_extension = pmu.has_global_registers() && !g.platform().offer.amd.core_extension;
    let flags = [
        (cpuid::AMD_CORE_EXTENSION, "PerfCtrExtCore", pmu.amd.core_extension || needs_extension),
        (cpuid::AMD_PERFMON_V2, "PerfMonV2", pmu.has_global_registers()),
    ];
    let is_vmm = !g.platform().services.host_steps;
    for (flag, name, is_set) in flags {
        let bit = read_flag(g, flag, name).expect_eq(if is_set { flag.mask.into() } else { 0 }, FEATURE_FLAGS);
        bit.bug_if(is_vmm && needs_extension, &bugs::QEMU_PERFMON_V2_ALONE, 0);
    }
}

/// The extended registers need PerfCtrExtCore and end with the last counter. A legacy one beyond it holds nothing.
#[case(group = "enumeration", needs = [AMD], sweep = sweep::shapes)]
fn amd_absent_counters(pmu: &Pmu, g: &mut Guest) {
    for index in 0..8 {
        let is_absent = !pmu.has(Counter::General(index));
        if is_absent || !pmu.amd.core_extension {
            expect_absent(g, msr::AMD_CTL.at(index), 0xc0);
            expect_absent(g, msr::AMD_CTR.at(index), 0xffff);
        }
        if is_absent && index < msr::AMD_LEGACY_CTL.length {
            expect_absent(g, msr::AMD_LEGACY_CTL.at(index), 0xc0);
            expect_absent(g, msr::AMD_LEGACY_CTR.at(index), 0xffff);
        }
    }
}

/// Expects the host to read each of AMD's registers that KVM lists, and to write zero to it.
/// `is_misjudged` says for which ranges and counters KVM claims an access that it then cannot carry out.
fn expect_restorable(g: &mut Guest, is_misjudged: impl Fn(bool, Counter) -> bool) {
    let offer = &g.platform().offer;
    let mut registers = Vec::new();
    for counter in offer.general_counters() {
        let legacy = [msr::AMD_LEGACY_CTL, msr::AMD_LEGACY_CTR].map(|range| (range, false));
        let extended = [msr::AMD_CTL, msr::AMD_CTR].map(|range| (range, true));
        let ranges = legacy.into_iter().chain(extended.into_iter().filter(|_| offer.amd.core_extension));
        let ranges = ranges.filter(|(range, _)| counter.index() < range.length);
        registers.extend(ranges.map(|(range, extended)| (range.at(counter.index()), is_misjudged(extended, counter))));
    }
    if offer.has_global_registers() {
        registers.extend([msr::AMD_GLOBAL_CTL, msr::AMD_GLOBAL_STATUS].map(|register| (register, false)));
    }
    for (register, is_misjudged) in registers {
        let listed = g.host_before_run().is_msr_listed(register).expect_eq(1, basis::SAVE_AND_RESTORE);
        listed.bug_if(register >= msr::AMD_LEGACY_CTL.at(0), &bugs::AMD_MSRS_NOT_LISTED, 0);
        for access in [g.host_before_run().get_msr(register).0, g.host_before_run().set_msr(register, 0u64)] {
            let accepted = access.expect_eq(ACCEPTED, basis::SAVE_AND_RESTORE);
            accepted.bug_if(is_misjudged, &bugs::AMD_ABSENT_COUNTER_FAILS, REFUSED);
        }
    }
}

/// The host can read every counter register that KVM lists and write zero to it, however few counters the guest has.
#[case(group = "state", needs = [AMD], sweep = sweep::shapes)]
fn amd_listed_msrs_can_be_restored(pmu: &Pmu, g: &mut Guest) {
    expect_restorable(g, |extended, counter| !pmu.has(counter) && (!extended || pmu.amd.core_extension));
}

/// So it can where the PMU is disabled and CPUID still has PerfCtrExtCore, or such a VM could not be migrated.
#[case(group = "disabled", without_pmu, needs = [AMD, EXTENSION], sweep = sweep::generations)]
fn amd_listed_msrs_can_be_restored_without_pmu(_: &Pmu, g: &mut Guest) {
    g.with_pmu_disabled();
    expect_restorable(g, |extended, _| extended);
}
