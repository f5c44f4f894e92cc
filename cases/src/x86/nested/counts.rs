//! Instructions and branches of the inner guest.

use super::*;

/// An inner guest that programs the counters itself counts its instructions and branches exactly.
#[case(
    needs = [needs::EXACT],
    sweep = sweep::generations,
    also_emulated,
    seen_to_fail = "Linux 7.3 in the lab on all-events, mediated, unchanged, under --strict, at version 1"
)]
fn inner_guest_counts(pmu: &Pmu, g: &mut Guest) {
    Hypervisor::start(g).run(g, |g| {
        with_exact_meters(pmu, g, |g, meter| {
            let body = |g: &mut Guest| {
                workload::spin_in_form(g, 10);
                workload::spin(g, 1000);
            };
            // A control window exits by CPUID, which VMX always hands to the inner hypervisor.
            for count in if pmu.is_intel() { meter.window(g, body) } else { meter.measure(g, body) } {
                let exact = count.expect_exact(g, basis::EVENTS);
                if !pmu.has_global_registers() {
                    exact.or_at_most(&bugs::NESTED_GLOBAL_CONTROL_STALE, count.tally.exits);
                }
            }
            meter.expect_stopped(g);
        });
    });
}

/// Counters that run through several entries and exits count all that both levels execute, and nothing of the host's.
#[case(
    needs = COUNTERS,
    sweep = sweep::generations,
    also_emulated,
    seen_to_fail = "Linux 7.3 in the lab on zen4, mediated, with nested_svm_vmrun changed not to count VMRUN"
)]
fn counts_across_exits(pmu: &Pmu, g: &mut Guest) {
    const TRIPS: u32 = 3;
    let inner = Hypervisor::start(g);
    with_exact_meters(pmu, g, |g, meter| {
        start_once_inside(g, &inner, meter);
        let mut measure = |g: &mut Guest, inner_passes, outer_passes| {
            g.context(format_args!("with {inner_passes} passes in the inner guest and {outer_passes} outside it"));
            let counts = meter.measure(g, |g| {
                g.repeat(TRIPS, |g| {
                    inner.run(g, |g| {
                        workload::spin_in_form(g, 2);
                        workload::spin(g, inner_passes);
                    });
                    workload::spin(g, outer_passes);
                })
            });
            counts
                .iter()
                .for_each(|count| drop(expect_around_transitions(g, count, count.tally, 2 * u64::from(TRIPS))));
            counts
        };
        let short = measure(g, 1, 1);
        for (long, short) in measure(g, 700, 200).iter().zip(&short) {
            long.expect_beyond(g, short, long.tally - short.tally, COUNTS);
        }
    });
}

/// An inner guest in ring 3 is all that a counter for user mode counts, and one for ring 0 counts only its hypervisor.
#[case(needs = COUNTERS, also_emulated, seen_to_fail = "Linux 6.12 in the lab on zen4, unchanged")]
fn rings_of_inner_guest(pmu: &Pmu, g: &mut Guest) {
    let mut inner = Hypervisor::start(g);
    for user in [true, false] {
        g.context(if user { "counting ring 3" } else { "counting ring 0" });
        for round in exact_rounds(pmu, g) {
            let in_ring = |counting: Counting| counting.with(|select| select.with_user(user).with_os(!user));
            let mut meter = Meter::program(pmu, g, round.into_iter().map(in_ring));
            inner.configure(g, Controls::default());
            start_once_inside(g, &inner, &mut meter);
            inner.configure(g, Controls { ring3: true, ..Controls::default() });
            let mut in_ring3 = Tally::default();
            for count in meter.window(g, |g| in_ring3 = inner.run(g, |g| workload::spin_in_form(g, 40))) {
                expect_around_transitions(g, &count, if user { in_ring3 } else { count.tally - in_ring3 }, 2);
            }
            meter.release(g);
        }
    }
}
