//! Each vCPU has counters of its own.

use crate::x86::support::*;

fn separate_from_peer(pmu: &Pmu, g: &mut Guest, vm: PeerVm) {
    let Some(round) = rounds(g, Counting::alternating(pmu).filter(Counting::is_exact)).into_iter().next() else {
        return;
    };
    let (peer, ()) = g.peer(vm, |g| {
        g.context("on the second vCPU, while the first one's counters run");
        for (register, _) in
            state_registers(pmu).into_iter().filter(|&(register, _)| register != pmu.global_control_msr())
        {
            g.rdmsr(register).expect_eq(0, basis::PER_VCPU);
        }
        let counts = Meter::program(pmu, g, round.clone()).window(g, |g| {
            workload::spin(g, 300);
            g.end_turn();
            workload::spin(g, 300);
        });
        counts.iter().for_each(|count| drop(count.expect_exact(g, basis::PER_VCPU)));
    });
    g.context("on the first vCPU, while the second one took turns");
    let counts = Meter::program(pmu, g, round).window(g, |g| {
        for _ in 0..2 {
            workload::spin(g, 100);
            g.host().run(peer);
        }
    });
    counts.iter().for_each(|count| drop(count.expect_exact(g, basis::PER_VCPU)));
}

/// Two vCPUs of one VM that take turns with their counters running each count only their own code.
#[case(needs = [needs::EXACT])]
fn vcpus_are_separate(pmu: &Pmu, g: &mut Guest) {
    separate_from_peer(pmu, g, PeerVm::Same);
}

/// So do the vCPUs of two VMs, and the second finds nothing of the first in its registers.
#[case(needs = [needs::EXACT])]
fn vms_are_separate(pmu: &Pmu, g: &mut Guest) {
    separate_from_peer(pmu, g, PeerVm::Other);
}

/// An overflow sets no status bit and raises no PMI on another vCPU, and that vCPU cannot clear it.
#[case(needs = [needs::EXACT, needs::GLOBAL])]
fn overflow_stays_on_its_vcpu(pmu: &Pmu, g: &mut Guest) {
    let (peer, ()) = g.peer(PeerVm::Same, |g| {
        g.accept_pmis(Delivery::Vector);
        g.end_turn();
        wait_for_skid(g);
        take_status(pmu, g).named("the other vCPU's status").expect_eq(0, basis::PER_VCPU);
    });
    g.host().run(peer);
    let countings = [Counting::first(pmu, Event::Branches).interrupting()];
    Meter::each(pmu, g, countings, |g, meter, Counting { counter, .. }| {
        g.accept_pmis(Delivery::Vector);
        overflow_once(g, meter);
        g.host().run(peer);
        g.interrupts(Delivery::Vector).named("the PMIs on both vCPUs").expect_eq(1, basis::PER_VCPU);
        take_status(pmu, g).expect_eq(counter.global_bit(), basis::PER_VCPU);
    });
}
