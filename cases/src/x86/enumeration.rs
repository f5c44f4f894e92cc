//! What CPUID enumerates is there, and nothing else is.

use pmucheck_profiles::Vendor;

use super::events::expect_plausible;
use super::support::*;

const TEST_VALUE: u64 = 0xffff;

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

/// Whatever the version, the write mode and EBX say, every event of the CPU counts on a general counter and on its
/// fixed one, natively and mixed with emulated instructions; and a stopped counter stays still and takes a value.
#[case(needs = [needs::GENERAL], sweep = sweep::event_masks, blind_to_event_mask, in_selftest)]
fn every_event(pmu: &Pmu, g: &mut Guest) {
    // Events that the CPU lacks are programmed too: they must do no harm.
    let events = Event::all().filter(|&event| pmu.encoding(event).is_some());
    let rotation = 2 * usize::from(pmu.version) + usize::from(pmu.has_full_width_writes());
    let general = events.zip(pmu.general_counters().cycle().skip(rotation));
    let countings = general.map(|(event, counter)| Counting::new(pmu, counter, event)).chain(Counting::fixed(pmu));
    // KVM reprograms an exact counter at each exit, and perf then reschedules all that run beside it.
    let (exact, inexact): (Vec<_>, Vec<_>) = countings.partition(Counting::is_exact);
    for round in [rounds(g, exact), rounds(g, inexact)].concat() {
        let mut meter = Meter::program_by_selects(pmu, g, round);
        for emulated_passes in 0..=u32::from(g.platform().forced_emulation) {
            g.context(if emulated_passes == 0 { "natively" } else { "with one emulated pass" });
            let counts = meter.measure(g, |g| {
                workload::mixed(g, 10);
                (0..emulated_passes).for_each(|_| g.with_emulation(true, |g| workload::mixed(g, 1)));
            });
            let is_real =
                |count: &&Count| count.counting.counter.is_fixed() || pmu.events().contains(count.counting.event);
            counts.iter().filter(is_real).for_each(|count| expect_plausible(g, count, emulated_passes));
            meter.expect_stopped(g);
        }
        meter.release(g);
    }
}

/// Exactly the enumerated general counters exist, for WRMSR, RDMSR and RDPMC, and all are enabled after reset.
#[case(sweep = sweep::general_counts, in_selftest)]
fn general_counters(pmu: &Pmu, g: &mut Guest) {
    if pmu.has_global_registers() && g.platform().services.fresh_cpu {
        let enabled = g.rdmsr(pmu.global_control_msr()).expect_eq(pmu.general_bits().into(), basis::RESET);
        enabled.bug(&bugs::GLOBAL_CONTROL_RESETS_TO_ZERO, 0);
    }
    let room = match pmu.vendor {
        Vendor::Intel => 8,
        Vendor::Amd => pmu.amd.implied_core_counters(),
    };
    // Without a PMU the effective view has no write mode, so both aliases are tried.
    for counter in (0..room.max(pmu.general_bits().count_ones() as u8)).map(Counter::General) {
        exists_if_enumerated(pmu, g, counter);
        if pmu.is_intel() && !pmu.exists() {
            expect_absent(g, msr::A_PMC.at(counter.index()), TEST_VALUE);
        }
    }
}

/// Exactly the fixed counters of EDX's count, and from version 5 of ECX's mask, exist, can be enabled, and count.
#[case(needs = [needs::INTEL], sweep = sweep::fixed_counts_and_masks, in_selftest)]
fn fixed_counters(pmu: &Pmu, g: &mut Guest) {
    let last = 32 - g.platform().offer.fixed_bits().leading_zeros() as u8;
    for counter in (0..last.max(3)).map(Counter::Fixed) {
        exists_if_enumerated(pmu, g, counter);
        if !pmu.has(counter) && (pmu.has_global_registers() || !g.platform().ignores_absent_msrs) {
            g.try_wrmsr(msr::FIXED_CTR_CTRL, FixedControl::new().with_os(true).at(counter.index()))
                .expect_gp(basis::RESERVED_BITS);
            g.try_wrmsr(msr::GLOBAL_CTRL, counter.global_bit()).expect_gp(basis::RESERVED_BITS);
        }
    }
    for round in rounds(g, Counting::fixed(pmu)) {
        let mut meter = Meter::program(pmu, g, round);
        let is_wasteful = meter.countings.iter().any(|counting| counting.event == Event::TopdownBadSpeculation);
        let counts =
            meter.window(g, |g| if is_wasteful { workload::decisions(g, 64, true) } else { workload::spin(g, 10) });
        counts.iter().for_each(|count| drop(count.value.expect_at_least(1, basis::EVENTS)));
    }
}

pub(super) fn exists_if_enumerated(pmu: &Pmu, g: &mut Guest, counter: Counter) {
    let (register, present) = (pmu.counter_msr(counter), pmu.has(counter));
    if present {
        g.try_wrmsr(register, TEST_VALUE).expect_none(basis::ENUMERATION);
        let read = g.try_rdmsr(register);
        read.fault.expect_none(basis::ENUMERATION);
        read.value.expect_eq(TEST_VALUE, basis::COUNTER_WRITES);
    } else {
        expect_absent(g, register, TEST_VALUE);
    }
    for emulated in [false, true].into_iter().take(1 + usize::from(g.platform().forced_emulation)) {
        g.context(if emulated { "under forced emulation" } else { "" });
        let read = g.with_emulation(emulated, |g| g.try_rdpmc(counter));
        read.fault.expect_gp_if(!present, basis::RDPMC);
        if present {
            read.value.expect_eq(TEST_VALUE, basis::RDPMC);
        }
        let fast = RdpmcSelector::from_bits(RdpmcSelector::from(counter).into_bits() | 1 << 31);
        let bug = if pmu.is_intel() { &bugs::FAST_RDPMC } else { &bugs::AMD_RDPMC_IGNORES_FLAGS };
        g.with_emulation(emulated, |g| g.try_rdpmc(fast)).fault.expect_gp(basis::RDPMC).bug(bug, Exception::NONE);
    }
    g.context("");
    if present {
        g.try_wrmsr(register, 0u64).expect_none(basis::COUNTER_WRITES);
    } else {
        let again = g.try_wrmsr(register, 0u64);
        if !g.platform().ignores_absent_msrs && !is_legacy_stub(register) {
            again.expect_gp(basis::ABSENT_MSR);
        } else {
            again.expect_none(basis::LEGACY_MSRS_READ_ZERO);
        }
    }
}

/// The selects and aliases of absent counters fault, as do the other vendor's registers, and the global ones before version 2.
#[case(sweep = sweep::shapes)]
fn other_registers_are_absent(pmu: &Pmu, g: &mut Guest) {
    let is_absent = |index: &u8| !pmu.is_intel() || !pmu.has(Counter::General(*index));
    for index in (0..8).filter(is_absent) {
        expect_absent(g, msr::PERFEVTSEL.at(index), 0xc0);
        expect_absent(g, msr::PMC.at(index), TEST_VALUE);
    }
    for index in (0..8).filter(|index| is_absent(index) || !pmu.has_full_width_writes()) {
        expect_absent(g, msr::A_PMC.at(index), TEST_VALUE);
    }
    if !pmu.is_intel() || !pmu.has_global_registers() {
        expect_absent(g, msr::FIXED_CTR_CTRL, 0);
        expect_absent(g, msr::FIXED_CTR.at(0), TEST_VALUE);
    }
    // The SDM is of two minds about the global registers at version 1.
    if !pmu.is_intel() {
        [msr::GLOBAL_STATUS, msr::GLOBAL_CTRL, msr::GLOBAL_OVF_CTRL]
            .into_iter()
            .for_each(|register| expect_absent(g, register, 0));
    }
    if pmu.is_intel() || !pmu.has_global_registers() {
        let global =
            [msr::AMD_GLOBAL_STATUS, msr::AMD_GLOBAL_CTL, msr::AMD_GLOBAL_STATUS_CLR, msr::AMD_GLOBAL_STATUS_SET];
        global.into_iter().for_each(|register| expect_absent(g, register, 0));
    }
    if pmu.is_intel() {
        let amd = [msr::AMD_LEGACY_CTL, msr::AMD_LEGACY_CTR, msr::AMD_CTL, msr::AMD_CTR];
        amd.into_iter().for_each(|range| expect_absent(g, range.at(0), 0xc0));
    }
}

/// An event that EBX hides still counts on a general counter, if the CPU has it.
#[case(needs = [needs::INTEL, needs::GENERAL], only_on = sweep::hidden_events)]
fn hidden_event_still_counts(pmu: &Pmu, g: &mut Guest) {
    let hidden = g.platform().offer.events().iter().filter(|&event| !pmu.events().contains(event));
    // Nothing records branches here, so that event is zero either way.
    let countings = hidden.filter(|&event| event != Event::LbrInserts).map(|event| Counting::first(pmu, event));
    Meter::each(pmu, g, countings, |g, meter, _| {
        moves(g, meter).expect_at_least(2, basis::HIDDEN_EVENTS_COUNT).bug(&bugs::HIDDEN_EVENT_BLOCKED, 0);
    });
}

/// EBX speaks of the general counters: a fixed counter counts whatever it says.
#[case(needs = [needs::FIXED], only_on = sweep::hidden_events)]
fn fixed_counter_ignores_event_mask(pmu: &Pmu, g: &mut Guest) {
    Meter::each(pmu, g, Counting::fixed(pmu), |g, meter, _| {
        moves(g, meter).expect_at_least(2, basis::ENUMERATION).bug(&bugs::FIXED_COUNTER_GATED_BY_EBX, 0);
    });
}

/// The count over cache misses and mispredicts, which move every event further than the one WRMSR that KVM adds.
fn moves(g: &mut Guest, meter: &mut Meter) -> Value {
    meter.window(g, workload::everything).remove(0).value
}
