//! The control for a claim that something does not happen, which a dead counter would meet too.

use super::*;

/// Expects that each counter counts its event in every ring, whatever else its event selector had.
#[track_caller]
pub fn expect_alive(pmu: &Pmu, g: &mut Guest, countings: impl IntoIterator<Item = Counting>) {
    g.context("as a control");
    let plain = countings.into_iter().map(|Counting { counter, event, .. }| Counting::new(pmu, counter, event));
    for round in rounds(g, plain) {
        let mut meter = Meter::program(pmu, g, round);
        for count in meter.window(g, workload::everything) {
            // KVM adds the WRMSR that it emulates even to a counter that has no perf event.
            let least = if count.counting.is_exact() { count.tally.branches } else { 1 };
            count.value.expect_at_least(least, basis::EVENTS);
        }
        meter.release(g);
    }
}
