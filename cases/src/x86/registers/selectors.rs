//! The later fields of an event selector: AnyThread, the second unit mask, the equality flag, and AMD's own.

use crate::x86::support::*;

/// Expects each counter to refuse `change` to its control, and to keep what that held.
fn expect_refused(pmu: &Pmu, g: &mut Guest, countings: Vec<Counting>, change: impl Fn(EventSelect) -> EventSelect) {
    for counting in countings {
        let (register, _, off) = counting.local_control(pmu);
        g.wrmsr(register, off);
        g.try_wrmsr(register, counting.with(&change).local_control(pmu).1).expect_gp(basis::RESERVED_BITS);
        g.rdmsr(register).named(format_args!("{register} after a refused write")).expect_eq(off, basis::RESERVED_BITS);
        g.wrmsr(register, 0u64);
    }
}

fn general(pmu: &Pmu) -> Vec<Counting> {
    Counting::everywhere(pmu, Event::Branches).collect()
}

/// From version 3, a counter with AnyThread counts at least its own thread's events. Where CPUID deprecates the bit, it
/// is ignored. Before version 3 it raises #GP.
#[case(needs = [needs::INTEL, needs::EXACT], sweep = sweep::any_thread)]
fn any_thread(pmu: &Pmu, g: &mut Guest) {
    const VERSION_3: Basis =
        Basis::Architecture("Intel SDM vol. 3B, \"Architectural Performance Monitoring Version 3\"");
    const DEPRECATED: Basis = Basis::Heuristic(
        "the SDM deprecates AnyThread without reserving it, so software from before must go on counting its own thread",
    );
    let any_thread = |select: EventSelect| select.with_any_thread(true);
    if !pmu.has_any_thread() {
        g.absent("AnyThread");
    }
    if pmu.version < 3 {
        return expect_refused(pmu, g, Counting::all(pmu, Event::Instructions).collect(), any_thread);
    }
    let countings = Counting::everywhere(pmu, Event::Instructions).map(|counting| counting.with(any_thread));
    Meter::each(pmu, g, countings, |g, meter, _| {
        let count = meter.measure_one(g, |g| workload::spin(g, 100)).named("the count with AnyThread");
        if pmu.has_any_thread() {
            count.value.expect_at_least(count.tally.instructions, VERSION_3);
        } else {
            count.expect_exact(g, DEPRECATED);
        }
    });
}

/// Where leaf 0x23 has the second unit mask, each event selector holds it beside the first, and once it is zero again
/// counts the plain event. Elsewhere it raises #GP.
#[case(needs = [needs::INTEL, needs::EXACT], sweep = sweep::select_extensions)]
fn second_unit_mask(pmu: &Pmu, g: &mut Guest) {
    if !pmu.extended.is_some_and(|leaf| leaf.umask2) {
        g.absent("the second unit mask");
        return expect_refused(pmu, g, general(pmu), |select| select.with_umask2(1));
    }
    Meter::each(pmu, g, general(pmu), |g, meter, Counting { counter, select, .. }| {
        let register = pmu.select_msr(counter.index());
        for value in [select.with_umask(0x5a).with_umask2(0xa5), select.with_umask2(0x5a), select] {
            g.wrmsr(register, value);
            g.rdmsr(register).expect_eq(value.into(), basis::EXTENDED_LEAF);
        }
        meter.measure_one(g, |g| workload::spin(g, 100)).expect_exact(g, basis::EXTENDED_LEAF);
    });
}

/// Where leaf 0x23 has the equality flag, the cycles with exactly one instruction and those with at least two add up
/// to those with at least one. Elsewhere the flag raises #GP.
#[case(needs = [needs::INTEL, needs::EXACT], sweep = sweep::select_extensions)]
fn equality_flag(pmu: &Pmu, g: &mut Guest) {
    const PASSES: u32 = 400;
    const SUM: Basis = Basis::Heuristic(
        "three counters see the same cycles but for those at an exit, and independent instructions retire together",
    );
    if !pmu.extended.is_some_and(|leaf| leaf.equal_flag) {
        g.absent("the equality flag");
        return expect_refused(pmu, g, general(pmu), |select| select.with_counter_mask(1).with_equal(true));
    }
    let conditions = [(1, false), (2, false), (1, true)];
    let countings = pmu.general_counters().zip(conditions).map(|(counter, (mask, equal))| {
        Counting::new(pmu, counter, Event::Instructions).with(|select| select.with_counter_mask(mask).with_equal(equal))
    });
    let mut meter = Meter::program(pmu, g, countings);
    let counts = meter.window(g, |g| {
        workload::independent(g, PASSES);
        workload::loads(g, PASSES / 2, true);
    });
    meter.release(g);
    let [some, several, one] = &counts[..] else { return g.skip("needs three general counters") };
    if !pmu.has_one_slot_per_cycle() {
        several.value.named("the cycles with at least two instructions").expect_at_least((PASSES / 2).into(), SUM);
    }
    let rest = g.settle(&some.value.since(&several.value)).named("those with at least one, less those with two");
    let margin = g.constant((PASSES / 16).into());
    expect_close(g, &one.value.named("the cycles with exactly one instruction"), &rest, &margin, SUM);
}

const PRECISE_COUNTER: Counter = Counter::General(2);
const PRECISE_RETIRE: Need =
    Need("needs counter 2 of AMD's family 1Ah", |pmu| has_precise_retire(pmu, PRECISE_COUNTER));

fn has_precise_retire(pmu: &Pmu, counter: Counter) -> bool {
    pmu.signature.family() == 0x1a && counter == PRECISE_COUNTER && pmu.has(counter)
}

/// No bit of an event selector faults. Each defined one, those of a 12-bit event number included, reads back.
#[case(needs = [needs::AMD, needs::GENERAL], sweep = sweep::generations)]
fn amd_select_bits(pmu: &Pmu, g: &mut Guest) {
    let defined = AmdEventSelect::LAYOUT.defined_bits();
    let event_high = AmdEventSelect::new().with_event_high(0xf).into_bits();
    for counter in pmu.general_counters() {
        let register = pmu.select_msr(counter.index());
        // These have cases of their own. Zen 3 is seen to keep the reserved bits 19 and 42.
        let others = AmdEventSelect::new().with_guest_only(true).with_host_only(true);
        let open = others.with_precise_retire(has_precise_retire(pmu, counter)).into_bits() | 1 << 19 | 1 << 42;
        let kept = AmdEventSelect::from_bits(defined).with_precise_retire(false).into_bits() & !open;
        for bit in (0..64).map(|bit| 1 << bit) {
            let is_kept = kept & bit != 0;
            let basis = if is_kept { basis::CORE_REGISTERS } else { basis::RESERVED_DROPPED };
            g.try_wrmsr(register, bit)
                .expect_none(basis)
                .bug_if(event_high & bit != 0, &bugs::AMD_HIGH_EVENT_BITS_FAULT, Exception::GENERAL_PROTECTION)
                .bug_if(!is_kept, &bugs::AMD_RESERVED_BITS_FAULT, Exception::GENERAL_PROTECTION);
            if open & bit == 0 {
                let value = g.rdmsr(register).named(format_args!("{register} after a write of {bit:#x}"));
                value.expect_eq(kept & bit, basis);
            }
        }
        g.wrmsr(register, 0u64);
    }
}

/// A guest that is offered SVM can set GuestOnly and HostOnly in every event selector, and reads them back.
#[case(needs = [needs::AMD, needs::GENERAL], sweep = sweep::generations)]
fn amd_mode_bits_read_back(pmu: &Pmu, g: &mut Guest) {
    g.needs_svm_enable();
    let plain = Counting::first(pmu, Event::Instructions).select.with_enable(false);
    for register in pmu.general_counters().map(|counter| pmu.select_msr(counter.index())) {
        for select in MODES.map(|mode| confined(plain, mode)) {
            g.wrmsr(register, select);
            g.rdmsr(register)
                .expect_eq(select.into(), basis::MODE_BITS)
                .bug(&bugs::HOST_GUEST_ONLY_DROPPED, plain.into());
        }
    }
}

/// On family 1Ah, counter 2's event selector keeps the precise-retire bit, and counts retired instructions exactly with
/// it.
#[case(needs = [needs::AMD, PRECISE_RETIRE])]
fn amd_precise_retire(pmu: &Pmu, g: &mut Guest) {
    const PRECISE: Basis = Basis::Heuristic(
        "AMD APM vol. 2, \"Core Performance Event-Select Registers\", defines PREC_RET by a CPUID bit that profiles do \
         not describe, so family 1Ah is taken to have it",
    );
    let plain = Counting::new(pmu, PRECISE_COUNTER, Event::Instructions);
    let precise =
        plain.with(|select| AmdEventSelect::from_bits(select.into()).with_precise_retire(true).into_bits().into());
    Meter::each(pmu, g, [precise], |g, meter, _| {
        meter.start(g);
        let select = g.rdmsr(pmu.select_msr(PRECISE_COUNTER.index()));
        select.expect_eq(precise.select.into(), PRECISE).bug(&bugs::AMD_PRECISE_RETIRE_DROPPED, plain.select.into());
        meter.stop(g);
        drop(meter.read(g));
        meter.measure_one(g, |g| workload::spin(g, 100)).expect_exact(g, basis::EVENTS);
    });
}
