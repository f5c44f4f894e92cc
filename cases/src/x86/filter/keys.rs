//! Which bits of an event select a filter looks at.

use pmucheck_guest::x86::EventFilter;

use super::install;
use crate::x86::support::*;

/// A counter mask, edge, invert or a TSX bit in a select does not keep it from matching its entry.
#[case(needs = [needs::EXACT])]
fn only_event_and_unit_mask_are_compared(pmu: &Pmu, g: &mut Guest) {
    let plain = Counting::first(pmu, Event::Branches);
    let masked = plain.with(|select| select.with_counter_mask(1));
    let mut countings =
        vec![masked, masked.with(|select| select.with_edge(true)), masked.with(|select| select.with_invert(true))];
    if pmu.tsx && pmu.has(Counter::General(2)) {
        countings.push(Counting {
            counter: Counter::General(2),
            ..plain.with(|select| select.with_in_tx_checkpointed(true))
        });
    }
    for (action, list) in [(EventFilter::ALLOW, "an allow"), (EventFilter::DENY, "a deny")] {
        install(g, EventFilter::new(action, pmu.encoding(Event::Branches)));
        Meter::each(pmu, g, countings.clone(), |g, meter, Counting { select, .. }| {
            let count = meter.window(g, |g| workload::loads(g, 20, true)).remove(0).value;
            let count = count.named(format_args!("the count of select {:#x} under {list} list", select.into_bits()));
            if action == EventFilter::ALLOW {
                count.expect_at_least(1, basis::EVENT_FILTER);
            } else {
                count.expect_eq(0, basis::EVENT_FILTER);
            }
        });
    }
}
