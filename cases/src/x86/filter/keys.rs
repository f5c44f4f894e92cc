//! Which bits of an event selector a filter looks at.

use crate::x86::support::*;

/// A counter mask, edge, invert or a TSX bit in an event selector does not keep it from matching its entry.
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
            let Count { value, tally, .. } = meter.window(g, |g| workload::loads(g, 20, true)).remove(0);
            let has_tsx_bit = select.in_tx_checkpointed();
            let count =
                value.named(format_args!("the count of event selector {:#x} under {list} list", select.into_bits()));
            if action == EventFilter::ALLOW {
                count.expect_at_least(1, basis::EVENT_FILTER).bug_if(has_tsx_bit, &bugs::FILTER_KEY_HAS_TSX_BITS, 0);
            } else {
                count.expect_eq(0, basis::EVENT_FILTER).bug_if(
                    has_tsx_bit,
                    &bugs::FILTER_KEY_HAS_TSX_BITS,
                    tally.branches,
                );
            }
        });
    }
}

/// Denies branches, and the wide event where there is one, by its own number and by each that differs in one high bit.
fn expect_whole_number_compared(pmu: &Pmu, g: &mut Guest, denial: fn(Encoding) -> EventFilter) {
    let events = [Event::Branches, Event::ReferenceCycles].into_iter().filter(|&event| pmu.events().contains(event));
    for (event, own) in events.filter_map(|event| Some((event, pmu.encoding(event)?))) {
        for change in [0, 0x100, 0x200, 0x400, 0x800] {
            install(g, denial(Encoding { event: own.event ^ change, ..own }));
            Meter::each(pmu, g, [Counting::first(pmu, event)], |g, meter, _| {
                g.context(format_args!("event {:#05x}, with {:#05x} denied", own.event, own.event ^ change));
                let count = meter.window(g, |g| {
                    workload::spin(g, 100);
                    workload::spin_maybe_emulated(g, 1);
                });
                if change == 0 {
                    count[0].value.expect_eq(0, basis::EVENT_FILTER);
                } else {
                    let least = if event == Event::Branches { count[0].tally.branches } else { 1 };
                    count[0].value.expect_at_least(least, basis::EVENT_FILTER).bug(&bugs::FILTER_COMPARE_TRUNCATED, 0);
                }
            });
        }
    }
}

/// A filter's entry matches all 12 bits of an event number: one for 0x1C2 does not deny 0xC2, nor one for 0x20 0x120.
#[case(needs = [needs::AMD, needs::EXACT], also_emulated)]
fn amd_entries_have_12_bit_events(pmu: &Pmu, g: &mut Guest) {
    expect_whole_number_compared(pmu, g, |encoding| EventFilter::new(EventFilter::DENY, [encoding]));
}

/// A masked entry matches all 12 bits of an event number too.
#[case(needs = [needs::AMD, needs::EXACT], also_emulated)]
fn amd_masked_entries_have_12_bit_events(pmu: &Pmu, g: &mut Guest) {
    expect_whole_number_compared(pmu, g, |Encoding { event, .. }| {
        EventFilter::masked(EventFilter::DENY, [MaskedEntry { event, umask_mask: 0, umask_match: 0, exclude: false }])
    });
}
