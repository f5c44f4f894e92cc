//! The OS and USR bits. What a ring change retires is not defined, so two windows with the same changes are compared.

use std::cell::Cell;

use crate::x86::support::*;

/// With OS alone, a counter counts what retires in ring 0 and nothing of ring 3.
#[case(needs = [needs::EXACT], sweep = sweep::generations, also_emulated)]
fn os_only(pmu: &Pmu, g: &mut Guest) {
    on_exact_counters(pmu, g, true, false);
}

/// With USR alone, a counter counts what retires in ring 3 and nothing of ring 0.
#[case(needs = [needs::EXACT], sweep = sweep::generations, also_emulated)]
fn user_only(pmu: &Pmu, g: &mut Guest) {
    on_exact_counters(pmu, g, false, true);
}

/// With OS and USR, a counter counts in both rings.
#[case(needs = [needs::EXACT], sweep = sweep::generations, also_emulated)]
fn both(pmu: &Pmu, g: &mut Guest) {
    on_exact_counters(pmu, g, true, true);
}

/// With neither OS nor USR, an enabled counter stands still.
#[case(needs = [needs::EXACT], sweep = sweep::generations, also_emulated)]
fn neither(pmu: &Pmu, g: &mut Guest) {
    on_exact_counters(pmu, g, false, false);
    expect_alive(pmu, g, Counting::everywhere(pmu, Event::Instructions));
}

/// A counter that is reprogrammed with other ring bits, and nothing else changed, follows the new ones.
#[case(needs = [needs::EXACT], sweep = sweep::generations, also_emulated)]
fn change_takes_effect(pmu: &Pmu, g: &mut Guest) {
    let counters = Counting::everywhere(pmu, Event::Instructions).enumerate();
    for (_, counting) in counters.filter(|(position, counting)| *position == 0 || counting.counter.is_fixed()) {
        for (os, user) in [(true, false), (false, true), (true, true), (true, false)] {
            for round in rounds(g, [counting.in_rings(os, user)]) {
                // Not released in between, so that the hypervisor can be tempted to reuse what it set up.
                let mut meter = Meter::program(pmu, g, round);
                expect_rings(g, &mut meter, os, user);
            }
        }
    }
}

/// Cycles, and the other fixed counters' events, are counted for a long loop only in a ring that is selected.
#[case(needs = [needs::GENERAL])]
fn inexact_events_follow_rings(pmu: &Pmu, g: &mut Guest) {
    const SHARE: Basis =
        Basis::Heuristic("a long loop has at least four times the events of the way into ring 3 and out");
    let cycles = pmu.events().contains(Event::CoreCycles).then(|| Counting::first(pmu, Event::CoreCycles));
    let countings = cycles.into_iter().chain(Counting::fixed(pmu).filter(|counting| !counting.is_exact()));
    let in_each_ring = countings.flat_map(|counting| [counting.in_rings(true, false), counting.in_rings(false, true)]);
    Meter::each(pmu, g, in_each_ring, |g, meter, counting| {
        let long_loop = |g: &mut Guest| {
            workload::decisions(g, 4_000, true);
            workload::feed(g, &[counting], 400);
        };
        let in_ring0 = meter.window(g, long_loop).remove(0).value;
        let in_ring3 = meter.window(g, |g| g.in_ring3(long_loop)).remove(0).value;
        let (selected, other) = if counting.select.os() { (in_ring0, in_ring3) } else { (in_ring3, in_ring0) };
        let (quarter, other) = (g.scaled(&selected, 1, 2), g.settle(&other));
        let ring = if counting.select.os() { 0 } else { 3 };
        let margin = quarter
            .since(&other)
            .named(format_args!("a quarter of the count in ring {ring}, which is selected, less that in the other"));
        margin.expect_at_least(1, SHARE);
    });
}

fn on_exact_counters(pmu: &Pmu, g: &mut Guest, os: bool, user: bool) {
    for event in [Event::Instructions, Event::Branches] {
        let countings = Counting::everywhere(pmu, event).map(|counting| counting.in_rings(os, user));
        Meter::each_round(pmu, g, countings, |g, meter| expect_rings(g, meter, os, user));
    }
}

/// Measures a window without work, then one with work in both rings, and expects the selected rings' share of it.
fn expect_rings(g: &mut Guest, meter: &mut Meter, os: bool, user: bool) {
    g.context(format_args!("with OS = {} and USR = {}", u8::from(os), u8::from(user)));
    let empty = meter.measure(g, |g| g.in_ring3(|_| ()));
    let selected = Cell::new(Tally::default());
    let full = meter.measure(g, |g| {
        // Unequal, so that swapped rings show; and a native part, so that an erratum cannot hide the difference.
        let ring0 = g.tally_of(|g| workload::spin_both_ways(g, 1, 100));
        let ring3 = g.in_ring3(|g| g.tally_of(|g| workload::spin_both_ways(g, 2, 300)));
        selected.set(ring0 * os.into() + ring3 * user.into());
    });
    for (full, empty) in full.iter().zip(&empty) {
        if os || user {
            full.expect_beyond(g, empty, selected.get(), basis::EVENT_SELECT);
        } else {
            full.value.expect_eq(0, basis::EVENT_SELECT);
        }
    }
}
