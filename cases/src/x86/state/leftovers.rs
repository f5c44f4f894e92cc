//! What a restore must tolerate and must not bring back.

use crate::x86::overflow::{overflow_once, wait_for_skid};
use crate::x86::support::*;
use crate::x86::sweep::{FIXED_COUNTERS, GENERAL_COUNTERS, Grid, VERSION, grid};

/// The host can read a listed register that this vCPU lacks, as zero, and can write zero to it and nothing else.
#[case(
    needs = [needs::INTEL],
    only_on = |_, _| grid().by(VERSION, [2u8, 1, 0]).by(GENERAL_COUNTERS, [1u8]).by(FIXED_COUNTERS, [1u8])
)]
fn absent_listed_registers_hold_zero(pmu: &Pmu, g: &mut Guest) {
    let listed_for = |pmu: &Pmu| -> Vec<Msr> {
        let as_listed = |register| msr::A_PMC.index_of(register).map_or(register, |index| msr::PMC.at(index));
        state_registers(pmu).into_iter().map(|(register, _)| as_listed(register)).collect()
    };
    let present = listed_for(pmu);
    for register in listed_for(&g.platform().offer).into_iter().filter(|register| !present.contains(register)) {
        let (accepted, value) = g.host_before_run().get_msr(register);
        accepted.expect_eq(1, basis::SAVE_AND_RESTORE);
        value.expect_eq(0, basis::SAVE_AND_RESTORE);
        g.host_before_run().set_msr(register, 0u64).expect_eq(1, basis::SAVE_AND_RESTORE);
        if !is_legacy_stub(register) && !g.platform().ignores_absent_msrs {
            g.host_before_run().set_msr(register, 1u64).expect_eq(0, basis::SAVE_AND_RESTORE);
        }
    }
}

/// An interrupt that the guest has taken does not come again in the new VM, although its status bit is still set.
#[case(needs = [needs::EXACT, needs::GLOBAL])]
fn taken_interrupt_is_not_repeated(pmu: &Pmu, g: &mut Guest) {
    Meter::each(pmu, g, [Counting::first(pmu, Event::Branches).interrupting()], |g, meter, _| {
        g.accept_overflow_interrupts(Delivery::Vector);
        overflow_once(g, meter);
        g.write_lvtpc(Delivery::Vector.lvtpc());
        g.host().migrate().expect_eq(0, basis::SAVE_AND_RESTORE);
        wait_for_skid(g);
        g.interrupts(Delivery::Vector).expect_eq(1, basis::SAVE_AND_RESTORE);
    });
}
