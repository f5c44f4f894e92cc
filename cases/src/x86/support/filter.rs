//! The host's event filter.

use super::*;

#[track_caller]
pub fn install(g: &mut Guest, filter: EventFilter) {
    g.host().set_event_filter(filter).expect(Errno::NONE, basis::EVENT_FILTER);
}

pub fn denying(pmu: &Pmu, events: impl IntoIterator<Item = Event>) -> EventFilter {
    EventFilter::new(EventFilter::DENY, events.into_iter().filter_map(|event| pmu.encoding(event)))
}

/// Expects that a counter whose event is denied has stood still.
#[track_caller]
pub fn expect_denied(count: &Count) -> Check {
    let still = count.value.expect_eq(0, basis::EVENT_FILTER);
    if count.counting.is_exact() {
        still.bug_within(&bugs::FILTER_MISSES_EMULATION, 1..=count.tally.exits)
    } else {
        still
    }
}
