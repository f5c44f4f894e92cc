//! The registers of AMD's L3 and data-fabric counters.

use crate::x86::support::*;

/// Each L3 counter holds 48 bits, and each field of its event selector holds its value, in the layout of the CPU's
/// family.
#[case(needs = [Need("needs AMD's L3 counters", |pmu| pmu.amd.l3_counters > 0)])]
fn amd_l3_fields_hold(pmu: &Pmu, g: &mut Guest) {
    expect_fields_hold(&L3, pmu, g);
}

/// Each data-fabric counter holds 48 bits, and each field of its event selector holds its value, the wide ones with
/// PerfMonV2.
#[case(needs = [Need("needs AMD's data-fabric counters", |pmu| pmu.amd.fabric_counters > 0)])]
fn amd_fabric_fields_hold(pmu: &Pmu, g: &mut Guest) {
    expect_fields_hold(&FABRIC, pmu, g);
}

fn expect_fields_hold(bank: &Bank, pmu: &Pmu, g: &mut Guest) {
    let Some(layout) = pmu.select_layout(bank.unit) else {
        return g.skip(format_args!("needs a family whose {} event selectors have a known layout", bank.unit));
    };
    bank.fill(pmu, g);
    for index in bank.present(pmu) {
        g.rdmsr(bank.counters.at(index)).expect_eq(bank.value(index), basis::UNCORE);
    }
    for register in bank.present(pmu).map(|index| bank.selects.at(index)) {
        for value in layout.fields().map(|field| field.mask()).chain([0]) {
            g.wrmsr(register, value);
            let read = g.rdmsr(register).shown_as(Shown::Bits(Some(layout)));
            read.named(format_args!("{register} after a write of {value:#x}")).expect_eq(value, basis::UNCORE);
        }
    }
}
