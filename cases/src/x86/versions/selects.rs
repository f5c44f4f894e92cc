//! The later fields of an event select: AnyThread, the second unit mask and the equality flag.

use super::EXTENDED_LEAF;
use crate::x86::support::*;

const NEEDS: &[Need] = &[needs::INTEL, needs::EXACT];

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
#[case(group = "registers", needs = NEEDS, sweep = sweep::any_thread)]
fn any_thread(pmu: &Pmu, g: &mut Guest) {
    const VERSION_3: Basis =
        Basis::Architecture("Intel SDM vol. 3B, \"Architectural Performance Monitoring Version 3\"");
    const DEPRECATED: Basis = Basis::Heuristic(
        "the SDM deprecates AnyThread without reserving it, so software from before must go on counting its own thread",
    );
    let any_thread = |select: EventSelect| select.with_any_thread(true);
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

/// Where leaf 0x23 has the second unit mask, each select holds it beside the first, and once it is zero again counts
/// the plain event. Elsewhere it raises #GP.
#[case(group = "registers", needs = NEEDS, sweep = sweep::select_extensions)]
fn second_unit_mask(pmu: &Pmu, g: &mut Guest) {
    if !pmu.extended.is_some_and(|leaf| leaf.umask2) {
        return expect_refused(pmu, g, general(pmu), |select| select.with_umask2(1));
    }
    Meter::each(pmu, g, general(pmu), |g, meter, Counting { counter, select, .. }| {
        let register = pmu.select_msr(counter.index());
        for value in [select.with_umask(0x5a).with_umask2(0xa5), select.with_umask2(0x5a), select] {
            g.wrmsr(register, value);
            g.rdmsr(register).expect_eq(value.into(), EXTENDED_LEAF);
        }
        meter.measure_one(g, |g| workload::spin(g, 100)).expect_exact(g, EXTENDED_LEAF);
    });
}

/// Where leaf 0x23 has the equality flag, the cycles with exactly one instruction and those with at least two add up
/// to those with at least one. Elsewhere the flag raises #GP.
#[case(group = "registers", needs = NEEDS, sweep = sweep::select_extensions)]
fn equality_flag(pmu: &Pmu, g: &mut Guest) {
    const PASSES: u32 = 400;
    const SUM: Basis = Basis::Heuristic(
        "three counters see the same cycles but for those at an exit, and independent instructions retire together",
    );
    if !pmu.extended.is_some_and(|leaf| leaf.equal_flag) {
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
    several.value.named("the cycles with at least two instructions").expect_at_least((PASSES / 2).into(), SUM);
    let rest = g.settle(&some.value.since(&several.value)).named("those with at least one, less those with two");
    let margin = g.constant((PASSES / 16).into());
    expect_close(g, &one.value.named("the cycles with exactly one instruction"), &rest, &margin, SUM);
}
