//! The events count, whatever EBX of leaf 0xA says of them.

use crate::x86::support::*;

/// Whatever the version, the write mode and EBX say, every event of the CPU counts on a general counter and on its
/// fixed one, natively and mixed with emulated instructions; and a stopped counter stays still and takes a value.
#[case(needs = [needs::GENERAL], sweep = sweep::event_masks, blind_to_event_mask, in_selftest)]
fn every_event(pmu: &Pmu, g: &mut Guest) {
    // Events that the CPU lacks are programmed too: they must do no harm.
    let events = pmu.known_events().filter(|&event| pmu.encoding(event).is_some());
    let rotation = 2 * usize::from(pmu.version) + usize::from(pmu.has_full_width_writes());
    let general = events.zip(pmu.general_counters().cycle().skip(rotation));
    let countings = general.map(|(event, counter)| Counting::new(pmu, counter, event)).chain(Counting::fixed(pmu));
    // KVM reprograms an exact counter at each exit, and perf then reschedules all that run beside it.
    let (exact, inexact): (Vec<_>, Vec<_>) = countings.partition(Counting::is_exact);
    for round in [rounds(g, exact), rounds(g, inexact)].concat() {
        let is_exact = round.iter().all(Counting::is_exact);
        let mut meter = Meter::program_by_selects(pmu, g, round);
        for emulated_passes in 0..=u32::from(g.platform().forced_emulation) {
            g.context(if emulated_passes == 0 { "natively" } else { "with one emulated pass" });
            let counts = meter.measure(g, |g| {
                workload::mixed(g, 10);
                (0..emulated_passes).for_each(|_| g.with_emulation(true, |g| workload::mixed(g, 1)));
                if !is_exact {
                    workload::coin_tosses(g);
                }
            });
            let is_real =
                |count: &&Count| count.counting.counter.is_fixed() || pmu.events().contains(count.counting.event);
            counts.iter().filter(is_real).for_each(|count| expect_plausible(g, count, emulated_passes));
            meter.expect_stopped(g);
        }
        meter.release(g);
    }
}

/// An event that EBX hides still counts on a general counter, if the CPU has it.
#[case(needs = [needs::INTEL, needs::GENERAL], only_on = sweep::hidden_events)]
fn hidden_event_still_counts(pmu: &Pmu, g: &mut Guest) {
    let hidden = g.platform().offer.events().iter().filter(|&event| !pmu.events().contains(event));
    // No LBR is recording here, so that event is zero either way.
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
