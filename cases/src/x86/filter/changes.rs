//! A new filter applies at once, to counters that are already programmed and to every vCPU of its VM.

use crate::x86::support::*;

const BRANCHES: u32 = 100;

/// The last general counter on branches, and fixed counter 0: a wrong mask of counters misses one of them.
fn watched(pmu: &Pmu) -> impl Iterator<Item = Counting> {
    Counting::everywhere(pmu, Event::Branches).last().into_iter().chain(Counting::fixed(pmu).filter(Counting::is_exact))
}

fn denial(pmu: &Pmu) -> EventFilter {
    denying(pmu, [Event::Branches]).with_fixed_counters(1)
}

/// What a running counter gains over a loop, with no write to any register.
fn gain(g: &mut Guest, counting: Counting) -> Count {
    let counts = running_counts(g, &[counting], |g| {
        workload::spin(g, BRANCHES);
        workload::spin_maybe_emulated(g, 1);
    });
    counts[0].clone().named("the count")
}

fn expect_running(g: &mut Guest, count: Count) {
    count.expect_exact(g, basis::EVENT_FILTER).or_at_most(&bugs::FILTER_CHANGE_NOT_APPLIED, count.tally.exits);
}

fn expect_still(count: Count) {
    let at_least = count.tally.of(count.counting.event);
    expect_denied(&count).bug_within(&bugs::FILTER_CHANGE_NOT_APPLIED, at_least..=2 * at_least);
}

/// A counter that was programmed under a denial counts as soon as that is lifted, with no write by the guest.
#[case(needs = [needs::EXACT], sweep = sweep::generations, also_emulated)]
fn lifting_a_denial_restarts_counter(pmu: &Pmu, g: &mut Guest) {
    Meter::each(pmu, g, watched(pmu), |g, meter, counting| {
        install(g, denial(pmu));
        meter.start(g);
        gain(g, counting).value.named("the count under the denial").expect_eq(0, basis::EVENT_FILTER);
        install(g, denying(pmu, []));
        let count = gain(g, counting).named("the count after the denial was lifted");
        expect_running(g, count);
        meter.stop(g);
    });
}

/// A running counter stops as soon as its event is denied, and keeps what it had counted.
#[case(needs = [needs::EXACT], sweep = sweep::generations, also_emulated)]
fn new_denial_stops_counter(pmu: &Pmu, g: &mut Guest) {
    Meter::each(pmu, g, watched(pmu), |g, meter, counting| {
        install(g, denying(pmu, []));
        meter.start(g);
        gain(g, counting).expect_exact(g, basis::EVENT_FILTER);
        install(g, denial(pmu));
        expect_still(gain(g, counting).named("the count after the denial"));
        g.rdpmc(counting.counter).shown_as(Shown::Count).expect_at_least(BRANCHES.into(), basis::EVENT_FILTER);
        meter.stop(g);
    });
}

/// A filter that is set while a vCPU is in the guest applies to it by the time that the ioctl returns.
#[case(needs = [needs::EXACT])]
fn reaches_a_running_vcpu(pmu: &Pmu, g: &mut Guest) {
    const LONG: u32 = 20_000;
    Meter::each(pmu, g, [Counting::first(pmu, Event::Branches)], |g, meter, counting| {
        install(g, denial(pmu));
        meter.start(g);
        // The guest makes no exit of its own between the change and the end of the loop, so only a kick can start the counter.
        g.host().set_event_filter_while_running(denying(pmu, []));
        workload::spin(g, LONG);
        let count = g.rdpmc(counting.counter).shown_as(Shown::Count).named("the count after the denial was lifted");
        count.expect_at_least(LONG.into(), basis::EVENT_FILTER).bug(&bugs::FILTER_CHANGE_NOT_APPLIED, 0);
        g.host().set_event_filter_while_running(denial(pmu));
        expect_still(gain(g, counting).named("the count after a new denial"));
    });
}

/// A filter applies to the other vCPUs of its VM, those that have run and those made later, and to no other VM.
#[case(needs = [needs::EXACT])]
fn reaches_every_vcpu_of_its_vm_only(pmu: &Pmu, g: &mut Guest) {
    let counting = Counting::first(pmu, Event::Branches);
    let mut peer = |vm| {
        g.peer(vm, |g| {
            Meter::program(pmu, g, [counting]).start(g);
            let first = gain(g, counting);
            g.end_turn();
            (first, gain(g, counting))
        })
    };
    let [(early, early_counts), (late, late_counts), (stranger, stranger_counts)] =
        [PeerVm::Same, PeerVm::Same, PeerVm::Other].map(&mut peer);
    g.host().run(early);
    g.host().run(stranger);
    install(g, denial(pmu));
    [early, late, stranger].into_iter().for_each(|peer| g.host().run(peer));

    early_counts.0.named("a sibling's count before the denial").expect_exact(g, basis::EVENT_FILTER);
    expect_still(early_counts.1.named("a sibling's count after the denial"));
    late_counts.0.value.named("the count of a sibling made after the denial").expect_eq(0, basis::EVENT_FILTER);
    stranger_counts.1.named("the count in another VM").expect_exact(g, basis::EVENT_FILTER);
}
