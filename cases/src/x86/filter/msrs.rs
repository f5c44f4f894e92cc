//! KVM's MSR filter on the PMU's registers, which a mediated PMU would otherwise pass through.

use pmucheck_guest::x86::MsrFilter;

use crate::x86::support::*;

/// Fills the registers, and returns each with its value and whether it is in this half of them.
fn half_of_registers(pmu: &Pmu, g: &mut Guest, half: usize) -> Vec<(Msr, u64, bool)> {
    g.host().set_msr_filter(MsrFilter::default());
    let registers = write_state(pmu, g).into_iter().enumerate();
    registers.map(|(index, (register, value))| (register, value, index % 2 == half)).collect()
}

fn denied(registers: &[(Msr, u64, bool)]) -> Vec<Msr> {
    registers.iter().filter(|(.., is_denied)| *is_denied).map(|(register, ..)| *register).collect()
}

/// A read of a denied register raises #GP. Writes to it, reads of the others, RDPMC and the host's reads go on working.
#[case(sweep = sweep::generations, also_emulated)]
fn msr_filter_denies_reads(pmu: &Pmu, g: &mut Guest) {
    for half in 0..2 {
        let registers = half_of_registers(pmu, g, half);
        g.host().set_msr_filter(MsrFilter { denied_reads: denied(&registers), ..MsrFilter::default() });
        for &(register, value, is_denied) in &registers {
            g.context(if is_denied { "with reads of it denied" } else { "with reads of others denied" });
            let read = g.maybe_emulated(|g| g.try_rdmsr(register));
            read.fault.expect_gp_if(is_denied, basis::MSR_FILTER);
            read.value.expect_eq(if is_denied { 0 } else { value }, basis::MSR_FILTER);
            g.maybe_emulated(|g| g.try_wrmsr(register, value)).expect_none(basis::MSR_FILTER);
        }
        if let Some(&(register, value, _)) = registers.get(half) {
            g.host().get_msr(register).value.expect_eq(value, basis::MSR_FILTER);
        }
        pmu.counters()
            .for_each(|counter| drop(g.rdpmc(counter).expect_eq(distinct_value(pmu, counter), basis::MSR_FILTER)));
    }
}

/// A write to a denied register raises #GP and changes nothing. Reads, and the host's writes, go on working.
#[case(sweep = sweep::generations, also_emulated)]
fn msr_filter_denies_writes(pmu: &Pmu, g: &mut Guest) {
    for half in 0..2 {
        let registers = half_of_registers(pmu, g, half);
        g.host().set_msr_filter(MsrFilter { denied_writes: denied(&registers), ..MsrFilter::default() });
        for &(register, value, is_denied) in &registers {
            g.context(if is_denied { "with writes to it denied" } else { "with writes to others denied" });
            g.maybe_emulated(|g| g.try_wrmsr(register, 0u64)).expect_gp_if(is_denied, basis::MSR_FILTER);
            g.rdmsr(register).expect_eq(if is_denied { value } else { 0 }, basis::MSR_FILTER);
        }
        if let Some(&register) = denied(&registers).first() {
            g.host().set_msr(register, 0u64).expect_accepted(basis::MSR_FILTER);
        }
    }
}
