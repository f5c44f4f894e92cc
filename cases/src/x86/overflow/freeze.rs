//! Freezing the counters when one of them interrupts.

use iced_x86::code_asm::*;

use crate::x86::support::*;

const FROZEN: u64 = Global::new().with_counters_frozen(true).into_bits();
const PERIOD: u32 = 200;
const WATCHED_BRANCHES: u32 = 100;

/// With its bit in IA32_DEBUGCTL, an overflow that interrupts stops every counter until software restarts them: by
/// clearing PERF_GLOBAL_CTRL up to version 3, and from version 4 through a status bit. Where the bit is refused,
/// nothing freezes.
#[case(needs = [needs::INTEL, needs::GLOBAL, needs::PDCM, needs::EXACT], sweep = sweep::versions)]
fn interrupt_freezes_counters(pmu: &Pmu, g: &mut Guest) {
    let [Some(trigger), Some(witness)] = [0, 1].map(|nth| Counting::everywhere(pmu, Event::Branches).nth(nth)) else {
        return g.skip("needs two general counters");
    };
    let (both, streamlined) = (Global::of([trigger.counter, witness.counter]).into_bits(), pmu.version >= 4);
    let refusal = g.try_wrmsr(msr::DEBUGCTL, DebugControl::new().with_freeze_counters_on_pmi(true));
    refusal.expect_none(basis::FREEZE).bug(&bugs::FREEZE_ON_PMI_REFUSED, Exception::GENERAL_PROTECTION);
    g.accept_pmis(Delivery::Vector);
    // The handler's branches would count wherever nothing freezes.
    g.set_interrupt_flag(false);
    for interrupts in [false, true] {
        g.context(format_args!("after an overflow with INT = {}", u8::from(interrupts)));
        let meter = Meter::program(pmu, g, [trigger.with(|select| select.with_interrupt(interrupts)), witness]);
        g.wrmsr(pmu.counter_msr(trigger.counter), u64::from(PERIOD).wrapping_neg() & pmu.maximum(trigger.counter));
        meter.start(g);
        workload::spin(g, PERIOD);
        wait_for_skid(g);

        let (gain, slack) = gain_of(g, witness);
        let (control, status) = (g.rdmsr(msr::GLOBAL_CTRL), g.rdmsr(msr::GLOBAL_STATUS).masked(FROZEN));
        let states = [
            (gain, 0, WATCHED_BRANCHES.into(), slack),
            (control, if streamlined { both } else { 0 }, both, 0),
            (status, if streamlined { FROZEN } else { 0 }, 0, 0),
        ];
        for (seen, frozen, running, slack) in states {
            let wanted = unless_refused(g, &refusal, if interrupts { frozen } else { running }, running);
            let name =
                format!("{}, less {frozen:#x} if the counters must be frozen and else {running:#x}", seen.name());
            g.settle(&seen).since(&wanted).named(name).expect_within(0..=slack, basis::FREEZE);
        }

        // A hypervisor that refuses to freeze may refuse the status bit too.
        let (register, value) = if streamlined { (msr::GLOBAL_OVF_CTRL, FROZEN) } else { (msr::GLOBAL_CTRL, both) };
        drop(g.try_wrmsr(register, value));
        g.context(format_args!("after an overflow with INT = {} and a write to {register}", u8::from(interrupts)));
        let (gain, slack) = gain_of(g, witness);
        gain.expect_within(WATCHED_BRANCHES.into()..=u64::from(WATCHED_BRANCHES) + slack, basis::FREEZE);
        meter.stop(g);
        take_status(pmu, g).expect_eq(trigger.counter.global_bit(), basis::OVERFLOW);
        meter.release(g);
    }
    g.wrmsr(msr::DEBUGCTL, 0u64);
    let_pmi_in(g);
    g.interrupts(Delivery::Vector).expect_eq(1, basis::OVERFLOW);
}

/// What a counter gains over a loop with no write to any register, and how much an erratum may add to that.
fn gain_of(g: &mut Guest, counting: Counting) -> (Value, u64) {
    let count = running_counts(g, &[counting], |g| workload::spin(g, WATCHED_BRANCHES)).remove(0);
    (count.value, allowance(g, counting.event, count.tally))
}

/// A value that the payload chooses as it runs: `accepted` unless the attempt faulted.
fn unless_refused(g: &mut Guest, attempt: &Exception, accepted: u64, refused: u64) -> Value {
    g.load(rcx, &attempt.0);
    g.native_asm(|a| {
        a.mov(rax, accepted)?;
        a.mov(rdx, refused)?;
        a.test(rcx, rcx)?;
        a.cmovne(rax, rdx)
    });
    g.observe(rax, "", Shown::Count)
}
