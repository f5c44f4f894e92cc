//! What the VMM puts in CPUID reaches the guest, and is consistent.

use pmucheck_profiles::cpuid::{self, EAX, EBX, Flag};

use crate::x86::support::*;

/// The guest reads the PMU's CPUID leaf as the VMM set it.
#[case(sweep = sweep::shapes, sees_claimed_cpuid)]
fn cpuid_reads_back(pmu: &Pmu, g: &mut Guest) {
    g.needs_fresh_cpu();
    let leaves = pmu.leaves();
    let leaf = if pmu.is_intel() || !pmu.has_global_registers() { 0xa } else { 0x8000_0022 };
    for (register, wanted) in g.cpuid(leaf, 0).iter().zip(leaves.read(leaf, 0)) {
        register.expect_eq(wanted.into(), basis::ENUMERATION);
    }
}

/// The guest reads each bit of the mask of unavailable events as the VMM set it.
#[case(needs = [needs::INTEL], only_on = sweep::hidden_events, sees_claimed_cpuid)]
fn event_mask_reads_back(pmu: &Pmu, g: &mut Guest) {
    g.cpuid(cpuid::PERFMON.leaf, 0)[cpuid::EBX].expect_eq(pmu.unavailable_events.0.into(), basis::ENUMERATION);
}

/// PDCM is set just where the VMM gave IA32_PERF_CAPABILITIES, with a PMU or without one.
#[case(needs = [needs::INTEL], sweep = sweep::version_zero_and_pdcm, sees_claimed_cpuid)]
fn pdcm_reads_back(pmu: &Pmu, g: &mut Guest) {
    expect_flag(g, cpuid::PDCM, "CPUID's PDCM bit", pmu.capabilities.is_some(), basis::FEATURE_MSRS);
}

/// Leaf 0x23 exists only where leaf 7 says so. Its bitmaps set a bit for what is there, and hold every counter and
/// event of leaf 0xA.
#[case(needs = [needs::INTEL], sweep = sweep::versions)]
fn extended_leaf_includes_leaf_0xa(pmu: &Pmu, g: &mut Guest) {
    expect_flag(g, cpuid::HAS_EXTENDED, "leaf 7's flag for leaf 0x23", pmu.extended.is_some(), basis::EXTENDED_LEAF);
    let Some(leaf) = pmu.extended else { return g.absent("CPUID leaf 0x23") };
    let basic = Pmu { extended: None, ..pmu.clone() };
    let [counters, events] = [cpuid::EXTENDED_COUNTERS, cpuid::EXTENDED_EVENTS].map(|id| g.cpuid(id.leaf, id.subleaf));
    let bitmaps = [
        (&counters[EAX], "general counters", leaf.general_mask, basic.general_bits()),
        (&counters[EBX], "fixed counters", leaf.fixed_mask, basic.fixed_bits()),
        (&events[EAX], "events", leaf.events.0, basic.events().set.0),
    ];
    for (bitmap, kind, all, in_leaf_0xa) in bitmaps {
        bitmap.named(format_args!("the {kind} of leaf 0x23")).expect_eq(all.into(), basis::EXTENDED_LEAF);
        let shared = bitmap.masked(in_leaf_0xa.into()).named(format_args!("the {kind} of leaf 0xA that leaf 0x23 has"));
        shared.expect_eq(in_leaf_0xa.into(), basis::EXTENDED_LEAF);
    }
}

const FEATURE_FLAGS: Basis =
    Basis::Architecture("AMD APM vol. 3, appendix E, CPUID functions 8000_0001h and 8000_0022h");

fn expect_flag(g: &mut Guest, flag: Flag, name: &str, is_set: bool, basis: Basis) -> Check {
    let bit = g.cpuid(flag.id.leaf, flag.id.subleaf)[flag.register].masked(flag.mask.into()).named(name);
    bit.expect_eq(if is_set { flag.mask.into() } else { 0 }, basis)
}

/// Intel's leaf 0xA is zero as the hypervisor offers it, and PerfMonV2 comes only with the counters that it controls.
#[case(needs = [needs::AMD], sweep = sweep::shapes)]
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
    let is_vmm = g.platform().foreign_vmm;
    for (flag, name, is_set) in flags {
        let bit = expect_flag(g, flag, name, is_set, FEATURE_FLAGS);
        bit.bug_if(is_vmm && needs_extension, &bugs::QEMU_PERFMON_V2_ALONE, 0);
    }
}
