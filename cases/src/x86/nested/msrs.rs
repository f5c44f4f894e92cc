//! The PMU's registers in the inner guest, and its hypervisor's MSR bitmap.

use super::*;
use crate::Tier;
use crate::x86::sweep::{CraftedCpuid, Grid, grid};

const BITMAP: Basis =
    Basis::Architecture("Intel SDM vol. 3C, \"MSR-Bitmap Address\"; AMD APM vol. 2, \"MSR Intercepts\"");

/// Where nothing is intercepted, the inner guest reads what its hypervisor wrote to each register, and the reverse.
#[case(
    sweep = sweep::generations,
    seen_to_fail = "Linux 7.3 in the lab on skylake-sp, mediated, unchanged, under --strict"
)]
fn msrs_are_shared(pmu: &Pmu, g: &mut Guest) {
    let inner = Hypervisor::start(g);
    let registers = state_registers(pmu);
    let write =
        |g: &mut Guest, zero| registers.iter().for_each(|&(msr, value)| g.wrmsr(msr, if zero { 0 } else { value }));
    let expect = |g: &mut Guest, zero| {
        for &(msr, value) in &registers {
            let (wanted, earlier) = if zero { (0, value) } else { (value, 0) };
            let check = g.rdmsr(msr).expect_eq(wanted, COUNTS);
            check.bug_if(msr == msr::GLOBAL_CTRL, &bugs::NESTED_GLOBAL_CONTROL_STALE, earlier);
        }
    };
    for zero in [false, true] {
        g.context("in the inner guest, after its hypervisor's write");
        write(g, zero);
        inner.run(g, |g| {
            expect(g, zero);
            write(g, !zero);
        });
        g.context("in the hypervisor, after the inner guest's write");
        expect(g, !zero);
    }
}

/// Each register's bit in the MSR bitmap makes just that read or that write exit, and a write that exits has no effect.
#[case(
    sweep = sweep::generations,
    also_emulated,
    seen_to_fail = "Linux 7.3 in the lab on zen4, mediated, \
        with nested_svm_merge_msrpm changed to ignore the inner hypervisor's map"
)]
fn msr_bitmap(pmu: &Pmu, g: &mut Guest) {
    let mut inner = Hypervisor::start(g);
    let mut expect_exit = |g: &mut Guest, access, msr, first: &dyn Fn(&mut Guest)| {
        inner.configure(g, Controls { msr_exit: Some((access, msr)), ..Controls::default() });
        let trip = inner.attempt(g, "the intercepted access", |g| {
            first(g);
            g.in_variant_form(|g| if access == Access::Read { drop(g.rdmsr(msr)) } else { g.wrmsr(msr, 0u64) });
        });
        trip.expect_unless(Outcome::MsrExit(access), BITMAP, emulation_refused(g));
    };
    // KVM's emulator treats all registers alike.
    let registers = if g.is_emulated_variant() { 2 } else { usize::MAX };
    for (msr, value) in state_registers(pmu).into_iter().take(registers) {
        g.context(format_args!("with reads of {msr} intercepted"));
        expect_exit(g, Access::Read, msr, &|g| g.wrmsr(msr, value));
        g.context(format_args!("with writes to {msr} intercepted"));
        expect_exit(g, Access::Write, msr, &|g| drop(g.rdmsr(msr).expect_eq(value, BITMAP)));
        let check = g.rdmsr(msr).named("the register afterwards").expect_eq(value, BITMAP);
        check.bug_if(msr == msr::GLOBAL_CTRL, &bugs::NESTED_GLOBAL_CONTROL_STALE, pmu.general_bits().into());
    }
    if pmu.has_global_registers() {
        for (access, msr) in [(Access::Read, pmu.global_status_msr()), (Access::Write, pmu.status_clear_msr())] {
            g.context(format_args!("with {msr} intercepted"));
            expect_exit(g, access, msr, &|_| ());
        }
    }
}

/// Two general counters and one fixed on Intel, and the four legacy ones on AMD.
fn fewer_counters(base: &Pmu, _: Tier) -> Vec<CraftedCpuid> {
    match base.is_intel() {
        true if base.fixed.count > 1 => grid().by(sweep::GENERAL_COUNTERS, [2u8]).by(sweep::FIXED_COUNTERS, [1u8]),
        false if base.amd.core_extension => grid().by(sweep::VERSION, [1u8]).by(sweep::CORE_EXTENSION, [0u8]),
        _ => Vec::new(),
    }
}

/// A hypervisor that passes every register through gives its guest none of the host's counters that it lacks itself.
#[case(
    only_on = fewer_counters,
    seen_to_fail = "Linux 7.3 in the lab on zen4, mediated, \
        with nested_svm_merge_msrpm changed to ignore KVM's own map"
)]
fn hidden_counters_stay_hidden(pmu: &Pmu, g: &mut Guest) {
    let host = &g.platform().offer;
    let mut inner = Hypervisor::start(g);
    // SVM heeds its map only while it intercepts something.
    inner.configure(g, Controls { msr_exit: Some((Access::Write, msr::EFER)), ..Controls::default() });
    inner.run(g, |g| {
        for counter in host.counters().filter(|&counter| !pmu.has(counter)) {
            expect_absent(g, host.counter_msr(counter), 1);
            g.try_rdpmc(counter).fault.expect_gp(basis::RDPMC);
        }
    });
}
