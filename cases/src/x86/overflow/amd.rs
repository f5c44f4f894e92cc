//! AMD's events with 12-bit numbers, and its PMI, which never masks itself.

use crate::x86::support::*;

/// Cycles at the P0 frequency are event 0x120.
const WIDE_EVENT: Need = Need("needs an event with a 12-bit number that is sure to count (Zen 4)", |pmu| {
    pmu.events().contains(Event::ReferenceCycles)
});

/// An event with a 12-bit number overflows, interrupts and sets its status bit on every counter.
#[case(needs = [needs::AMD, WIDE_EVENT, needs::GENERAL], sweep = sweep::generations)]
fn amd_wide_event_overflows(pmu: &Pmu, g: &mut Guest) {
    g.accept_pmis(Delivery::Vector);
    let countings = Counting::everywhere(pmu, Event::ReferenceCycles).map(Counting::interrupting);
    Meter::each(pmu, g, countings, |g, meter, Counting { counter, .. }| {
        let before = g.interrupts(Delivery::Vector);
        overflow_once(g, meter);
        g.interrupts(Delivery::Vector).since(&before).expect_eq(1, basis::OVERFLOW).bug(&bugs::AMD_LVTPC_MASKED, 0);
        g.rdpmc(counter).expect_within(0..=pmu.maximum(counter) >> 1, basis::OVERFLOW);
        if pmu.has_global_registers() {
            take_status(pmu, g).expect_eq(counter.global_bit(), basis::OVERFLOW);
        }
    });
}

/// Overflows of one counter after another each raise an NMI, although the guest never writes LVTPC again.
#[case(needs = [needs::AMD, needs::EXACT], sweep = sweep::generations, also_emulated)]
fn amd_interrupts_need_no_unmasking(pmu: &Pmu, g: &mut Guest) {
    g.accept_pmis(Delivery::Nmi);
    let before = g.interrupts(Delivery::Nmi);
    let countings = Counting::everywhere(pmu, Event::Branches).map(Counting::interrupting);
    let mut overflows = 0;
    Meter::each(pmu, g, countings, |g, meter, _| {
        for _ in 0..2 {
            overflow_once(g, meter);
            clear_status(pmu, g);
            overflows += 1;
        }
    });
    g.context(format_args!("after {overflows} overflows"));
    let interrupts = g.interrupts(Delivery::Nmi).since(&before);
    interrupts.expect_eq(overflows, basis::LOCAL_VECTOR_TABLE).bug(&bugs::AMD_LVTPC_MASKED, 1);
}
