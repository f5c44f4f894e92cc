//! Counters do not disturb each other, and nothing outside a vCPU disturbs its counters.

use pmucheck_guest::x86::PeerVm;

use super::overflow::{overflow_once, take_status, wait_for_skid};
use super::support::*;

const NEEDS: &[Need] = &[needs::EXACT];

fn expect_all_count(pmu: &Pmu, g: &mut Guest, body: impl Fn(&mut Guest)) {
    expect_all_count_across(pmu, g, [50, 50], basis::PER_PROCESSOR, body);
}

/// All counters count at the same time, each its own event.
#[case(needs = NEEDS, sweep = sweep::generations, also_emulated)]
fn all_counters_at_once(pmu: &Pmu, g: &mut Guest) {
    if rounds(g, Counting::alternating(pmu)).len() > 1 {
        g.not_verified("all counters at once: the host holds some");
    }
    expect_all_count(pmu, g, |g| workload::spin_in_form(g, 2));
}

/// A running counter stays exact while each other counter is programmed, started, written and stopped.
#[case(needs = NEEDS, sweep = sweep::generations)]
fn neighbours_are_undisturbed(pmu: &Pmu, g: &mut Guest) {
    let watched = Counting::first(pmu, Event::Instructions);
    let neighbours = Counting::all(pmu, Event::Branches).skip(1);
    let neighbours: Vec<_> = neighbours.filter(|&neighbour| rounds(g, [watched, neighbour]).len() == 1).collect();
    Meter::each(pmu, g, [watched], |g, meter, _| {
        let count = meter.window(g, |g| {
            for neighbour in &neighbours {
                let (control, on, off) = neighbour.local_control(pmu);
                if pmu.has_global_registers() {
                    g.wrmsr(pmu.global_control_msr(), Global::of([watched.counter, neighbour.counter]));
                }
                g.wrmsr(control, on);
                workload::spin(g, 20);
                g.wrmsr(pmu.counter_msr(neighbour.counter), 7u64);
                g.wrmsr(control, off);
            }
        });
        count[0].expect_exact(g, basis::PER_PROCESSOR);
    });
}

fn separate_from_peer(pmu: &Pmu, g: &mut Guest, vm: PeerVm) {
    let Some(round) = rounds(g, Counting::alternating(pmu).filter(Counting::is_exact)).into_iter().next() else {
        return;
    };
    let (peer, ()) = g.peer(vm, |g| {
        g.context("on the second vCPU, while the first one's counters run");
        for (register, _) in
            state_registers(pmu).into_iter().filter(|&(register, _)| register != pmu.global_control_msr())
        {
            g.rdmsr(register).expect_eq(0, basis::PER_PROCESSOR);
        }
        let counts = Meter::program(pmu, g, round.clone()).window(g, |g| {
            workload::spin(g, 300);
            g.end_turn();
            workload::spin(g, 300);
        });
        counts.iter().for_each(|count| drop(count.expect_exact(g, basis::PER_PROCESSOR)));
    });
    g.context("on the first vCPU, while the second one took turns");
    let counts = Meter::program(pmu, g, round).window(g, |g| {
        for _ in 0..2 {
            workload::spin(g, 100);
            g.host().run(peer);
        }
    });
    counts.iter().for_each(|count| drop(count.expect_exact(g, basis::PER_PROCESSOR)));
}

/// Two vCPUs of one VM that take turns with their counters running each count only their own code.
#[case(needs = NEEDS)]
fn vcpus_are_separate(pmu: &Pmu, g: &mut Guest) {
    separate_from_peer(pmu, g, PeerVm::Same);
}

/// So do the vCPUs of two VMs, and the second finds nothing of the first in its registers.
#[case(needs = NEEDS)]
fn vms_are_separate(pmu: &Pmu, g: &mut Guest) {
    separate_from_peer(pmu, g, PeerVm::Other);
}

/// An overflow sets no status bit and raises no interrupt on another vCPU, and that vCPU cannot clear it.
#[case(needs = [needs::EXACT, needs::GLOBAL])]
fn overflow_stays_on_its_vcpu(pmu: &Pmu, g: &mut Guest) {
    let (peer, ()) = g.peer(PeerVm::Same, |g| {
        g.accept_overflow_interrupts(Delivery::Vector);
        g.end_turn();
        wait_for_skid(g);
        take_status(pmu, g).named("the other vCPU's status").expect_eq(0, basis::PER_PROCESSOR);
    });
    g.host().run(peer);
    Meter::each(
        pmu,
        g,
        [Counting::first(pmu, Event::Branches).interrupting()],
        |g, meter, Counting { counter, .. }| {
            g.accept_overflow_interrupts(Delivery::Vector);
            overflow_once(g, meter);
            g.host().run(peer);
            g.interrupts(Delivery::Vector).named("the interrupts on both vCPUs").expect_eq(1, basis::PER_PROCESSOR);
            take_status(pmu, g).expect_eq(counter.global_bit(), basis::PER_PROCESSOR);
        },
    );
}

/// Counts stay exact across exits to user space, each of which retires one instruction.
#[case(needs = NEEDS, sweep = sweep::generations)]
fn counts_hold_across_exits(pmu: &Pmu, g: &mut Guest) {
    expect_all_count(pmu, g, |g| g.repeat(5, |g| g.host().exit()));
}

/// Counts of ring 3 stay exact across halts, during which the host deschedules the vCPU and may reclaim idle counters.
#[case(needs = NEEDS)]
fn counts_hold_across_halts(pmu: &Pmu, g: &mut Guest) {
    const LONGER_THAN_HALT_POLLING: u32 = 300_000;
    let in_ring3 = Counting::alternating(pmu)
        .filter(Counting::is_exact)
        .map(|counting| counting.with(|select| select.with_os(false)));
    let Some(round) = rounds(g, in_ring3).into_iter().next() else { return };
    let mut meter = Meter::program(pmu, g, round);
    let empty = meter.window(g, |g| (0..3).for_each(|_| g.in_ring3(|_| ())));
    let mut work = Tally::default();
    let halted = meter.window(g, |g| {
        for _ in 0..3 {
            work = work + g.in_ring3(|g| g.tally_of(|g| workload::spin(g, 200)));
            g.halt_for(LONGER_THAN_HALT_POLLING);
        }
    });
    halted.iter().zip(&empty).for_each(|(halted, empty)| halted.expect_beyond(g, empty, work, basis::PER_PROCESSOR));
    g.context("stopped, across two halts");
    meter.release(g);
    (0..2).for_each(|_| g.halt_for(LONGER_THAN_HALT_POLLING));
    meter.read(g).iter().for_each(|rise| drop(rise.expect_eq(0, basis::PER_PROCESSOR)));
}

/// Counts stay exact when the vCPU moves to another host CPU and back.
#[case(needs = NEEDS)]
fn counts_hold_across_host_cpus(pmu: &Pmu, g: &mut Guest) {
    expect_all_count(pmu, g, |g| {
        g.repeat(2, |g| {
            g.host().move_to_other_cpu();
            workload::spin(g, 100);
        })
    });
}

/// Cycles stand still while the vCPU is halted and the host has the CPU.
#[case(needs = [needs::GENERAL])]
fn host_work_is_not_counted(pmu: &Pmu, g: &mut Guest) {
    const UNHALTED: Basis =
        Basis::Heuristic("a halt of 2 ms is millions of cycles, and its few exits take far fewer than a quarter");
    let countings = [Event::CoreCycles, Event::ReferenceCycles]
        .into_iter()
        .filter_map(|event| Counting::everywhere(pmu, event).last());
    Meter::each(pmu, g, countings, |g, meter, _| {
        let start = g.rdtsc();
        let cycles = meter.window(g, |g| g.halt_for(2_000_000)).remove(0).value;
        let ticks = g.rdtsc().since(&start);
        let quarter = g.scaled(&ticks, 1, 2);
        quarter
            .since(&cycles)
            .named("a quarter of the TSC's ticks over a halt, less the count")
            .expect_at_least(0, UNHALTED);
    });
}
