//! Which registers a PMU has, and how those behave that it lacks.

use super::*;

/// Whether KVM answers for `register` with zero, and drops writes to it, where it is not enumerated.
pub fn is_legacy_stub(register: Msr) -> bool {
    let stubs = [(msr::PMC, 2), (msr::PERFEVTSEL, 2), (msr::AMD_LEGACY_CTL, 4), (msr::AMD_LEGACY_CTR, 4)];
    stubs.iter().any(|(range, count)| range.index_of(register).is_some_and(|index| index < *count))
}

/// Expects that `register` does not exist. `value` is one that it would take if it did.
#[track_caller]
pub fn expect_absent(g: &mut Guest, register: Msr, value: u64) {
    expect_absent_despite(g, register, value, None);
}

/// The same, for a register that `bug` leaves in place.
#[track_caller]
pub fn expect_absent_despite(g: &mut Guest, register: Msr, value: u64, bug: Option<&'static Bug>) {
    let (write, read) = (g.try_wrmsr(register, value), g.try_rdmsr(register));
    let on_amd = !g.platform().offer.is_intel();
    if is_legacy_stub(register) {
        let is_misjudged = on_amd && register >= msr::AMD_LEGACY_CTL.at(0);
        for fault in [write, read.fault] {
            let ignored = fault.expect_none(basis::LEGACY_MSRS_READ_ZERO);
            ignored.bug_if(is_misjudged, &bugs::AMD_ABSENT_COUNTER_FAILS, Exception::GENERAL_PROTECTION);
        }
    } else if g.platform().ignores_absent_msrs {
        g.not_verified("that absent registers fault: set kvm.ignore_msrs=N");
    } else {
        let is_intels_global = on_amd && (msr::GLOBAL_STATUS..=msr::GLOBAL_OVF_CTRL).contains(&register);
        let is_amds_core = [msr::AMD_CTL, msr::AMD_CTR].iter().any(|range| range.index_of(register).is_some());
        for fault in [write, read.fault] {
            let refused = fault
                .expect_gp(basis::ABSENT_MSR)
                .bug_if(is_intels_global, &bugs::AMD_TAKES_INTEL_GLOBALS, Exception::NONE)
                .bug_if(is_amds_core, &bugs::AMD_CORE_MSRS_UNGATED, Exception::NONE);
            if let Some(bug) = bug {
                refused.bug(bug, Exception::NONE);
            }
        }
        return;
    }
    read.value.expect_eq(0, basis::ABSENT_MSR);
}

/// A value for `counter` that no other counter gets, in both halves where its usual register can write them.
pub fn distinct_value(pmu: &Pmu, counter: Counter) -> u64 {
    let serial = u64::from(counter.global_bit().trailing_zeros()) + 1;
    let is_sign_extended = msr::PMC.index_of(pmu.counter_msr(counter)).is_some();
    let high = if is_sign_extended { 0 } else { (0x5a00 | serial) << 32 };
    (high | 0x1234_0000 | serial << 8 | serial) & pmu.maximum(counter)
}

/// Every register that holds state a guest can write, each with a distinct value that leaves the counters stopped.
pub fn state_registers(pmu: &Pmu) -> Vec<(Msr, u64)> {
    let counters = pmu.counters().map(|counter| (pmu.counter_msr(counter), distinct_value(pmu, counter)));
    let selects = pmu.general_counters().map(Counter::index).map(|index| {
        let select = EventSelect::new().with_event(0xc0 + index).with_umask(index + 1).with_counter_mask(index % 3);
        (pmu.select_msr(index), select.with_os(index % 2 == 0).with_interrupt(index % 4 < 2).into_bits())
    });
    let mut registers: Vec<_> = counters.chain(selects).collect();
    if pmu.fixed_bits() != 0 {
        let field =
            |index: u8| FixedControl::from_bits(index % 3 + 1).with_interrupt(index.is_multiple_of(2)).at(index);
        registers.push((msr::FIXED_CTR_CTRL, pmu.fixed_counters().map(Counter::index).map(field).sum()));
    }
    if pmu.has_global_registers() {
        registers.push((pmu.global_control_msr(), Global::of(pmu.general_counters().step_by(2)).into_bits()));
    }
    registers
}

/// What one of the [`state_registers`] holds after reset.
pub fn reset_value(pmu: &Pmu, register: Msr) -> u64 {
    if register == pmu.global_control_msr() { pmu.general_bits().into() } else { 0 }
}

/// Writes the [`state_registers`], and returns them.
pub fn write_state(pmu: &Pmu, g: &mut Guest) -> Vec<(Msr, u64)> {
    let registers = state_registers(pmu);
    // Backwards, so that the fixed counters are disabled globally before their controls are set.
    registers.iter().rev().for_each(|&(register, value)| g.wrmsr(register, value));
    registers
}

/// Fits every counter, through every alias.
pub const TEST_VALUE: u64 = 0xffff;

pub fn counter_alias(counter: Counter) -> Msr {
    if counter.is_fixed() { msr::V6_FIXED_CTR } else { msr::V6_GP_CTR }.at(counter.index())
}

/// Intel's general counters that have a legacy register, each with it. The later ones have only their version 6 alias.
pub fn legacy_counters(pmu: &Pmu) -> impl Iterator<Item = (Counter, Msr)> {
    pmu.general_counters().filter_map(|counter| Some((counter, msr::PMC.get(counter.index())?)))
}

/// The oldest of Intel's addresses for `register`, which is the one that KVM_GET_MSR_INDEX_LIST has.
pub fn listed_alias(register: Msr) -> Msr {
    let aliases = [(msr::A_PMC, msr::PMC), (msr::V6_GP_CTR, msr::PMC), (msr::V6_GP_CFG_A, msr::PERFEVTSEL)];
    aliases.iter().find_map(|(newer, oldest)| oldest.get(newer.index_of(register)?)).unwrap_or(register)
}

/// Gives each counter its [`distinct_value`].
pub fn fill_counters(pmu: &Pmu, g: &mut Guest) {
    pmu.counters().for_each(|counter| g.wrmsr(pmu.counter_msr(counter), distinct_value(pmu, counter)));
}

/// Expects that each register reads as its value.
#[track_caller]
pub fn expect_state(g: &mut Guest, registers: &[(Msr, u64)], basis: Basis) {
    for &(register, value) in registers {
        g.rdmsr(register).expect_eq(value, basis);
    }
}

/// Moves the vCPU into a new VM, and expects that no saved register is refused there.
#[track_caller]
pub fn migrate(g: &mut Guest) {
    g.host().migrate().expect_eq(0, basis::SAVE_AND_RESTORE);
}
