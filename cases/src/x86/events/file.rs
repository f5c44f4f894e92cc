//! The case `events.file`, which has one variant for each core event of a vendor's event file.

use pmucheck_profiles::FileEvent;

use crate::x86::support::*;

/// An event of the file can be programmed on each counter that the file allows, and reads back. While the host's filter
/// denies it, those counters stay still. If it is an architectural event, it counts once the denial is lifted.
#[case]
fn file(pmu: &Pmu, g: &mut Guest, event: &FileEvent) {
    let select = EventSelect::from_bits(event.select()).with_enable(true).with_os(true).with_user(true);
    let encoding = Encoding::in_select(pmu.vendor, select.into());
    let known = match event.fixed_counter() {
        Some(counter) => pmu.event_of_fixed_counter(counter.index()),
        None => pmu
            .event_with_encoding(encoding)
            .filter(|&known| pmu.events().contains(known) && encoding.bits() == event.select()),
    };
    // Only the check that an architectural event counts goes by this.
    let like = known.unwrap_or(Event::CoreCycles);
    let countings: Vec<_> = event.counters(pmu).map(|counter| Counting { counter, event: like, select }).collect();
    if g.platform().services.event_filter {
        let fixed = Global::of(event.counters(pmu)).fixed().into();
        let denial = EventFilter::new(EventFilter::DENY, [encoding]).with_fixed_counters(fixed);
        // Before the first run, which lets the events of a file share their VMs.
        g.host_before_run().set_event_filter(denial).expect(Errno::NONE, basis::EVENT_FILTER);
        g.context(format_args!("{}, denied", event.name));
        for gain in run(pmu, g, &countings) {
            gain.expect_eq(0, basis::EVENT_FILTER);
        }
        install(g, EventFilter::new(EventFilter::DENY, []));
    } else {
        g.not_verified("that the events of the file stay still when denied: the backend has no event filter");
    }
    g.context(&event.name);
    // No LBR is recording here.
    if known.is_none_or(|known| known == Event::LbrInserts) {
        return drop(run(pmu, g, &countings));
    }
    for round in rounds(g, countings) {
        for gain in run(pmu, g, &round) {
            gain.expect_at_least(1, basis::EVENTS);
        }
    }
}

/// Programs `countings`, reads their controls back, and returns what each gains over a little of everything.
/// An event file allows one fixed counter at most, so no two of them share a control.
fn run(pmu: &Pmu, g: &mut Guest, countings: &[Counting]) -> Vec<Value> {
    let switch = |g: &mut Guest, on: bool| {
        if pmu.has_global_registers() {
            let counters = countings.iter().map(|counting| counting.counter);
            g.wrmsr(pmu.global_control_msr(), if on { Global::of(counters) } else { Global::new() });
        }
    };
    switch(g, false);
    for counting in countings {
        let (control, on, _) = counting.local_control(pmu);
        g.wrmsr(pmu.counter_msr(counting.counter), 0u64);
        g.wrmsr(control, on);
        g.rdmsr(control).expect_eq(on, basis::EVENT_SELECT);
    }
    switch(g, true);
    workload::everything(g);
    switch(g, false);
    let gain = |counting: &Counting| {
        g.wrmsr(counting.local_control(pmu).0, 0u64);
        g.rdpmc(counting.counter).shown_as(Shown::Count).named(format_args!("the count on {}", counting.counter))
    };
    countings.iter().map(gain).collect()
}
