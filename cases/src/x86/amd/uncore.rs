//! The counters of the L3 cache and of the data fabric, which whole groups of cores share.

use pmucheck_profiles::Unit;
use pmucheck_profiles::msr::MsrRange;

use super::AMD;
use crate::x86::support::*;

const UNCORE: Basis = Basis::Architecture(
    "AMD APM vol. 2, \"Northbridge (NB) Performance Event-Select Registers\"; AMD PPR, ChL3PmcCfg and DF_PERF_CTL",
);

struct Bank {
    unit: Unit,
    selects: MsrRange,
    counters: MsrRange,
    count: fn(&Pmu) -> u8,
    /// The data fabric's first four counters come before the L3's, and the rest after them.
    rdpmc_index: fn(u8) -> u8,
}

const L3: Bank = Bank {
    unit: Unit::L3,
    selects: msr::AMD_L3_CTL,
    counters: msr::AMD_L3_CTR,
    count: |pmu| pmu.amd.l3_counters,
    rdpmc_index: |index| 10 + index,
};
const FABRIC: Bank = Bank {
    unit: Unit::DataFabric,
    selects: msr::AMD_DF_CTL,
    counters: msr::AMD_DF_CTR,
    count: |pmu| pmu.amd.fabric_counters,
    rdpmc_index: |index| if index < 4 { 6 + index } else { 12 + index },
};

impl Bank {
    fn present(&self, pmu: &Pmu) -> std::ops::Range<u8> {
        0..(self.count)(pmu).min(self.counters.length)
    }

    /// A value for a counter that no other has.
    fn value(&self, index: u8) -> u64 {
        0x8765_8000_0000 | (u64::from((self.rdpmc_index)(index)) * 0x1_0000_0101)
    }

    /// Stops each counter and gives it its value.
    fn fill(&self, pmu: &Pmu, g: &mut Guest) {
        for index in self.present(pmu) {
            g.wrmsr(self.selects.at(index), 0u64);
            g.wrmsr(self.counters.at(index), self.value(index));
        }
    }

    fn expect_fields_hold(&self, pmu: &Pmu, g: &mut Guest) {
        let Some(layout) = pmu.select_layout(self.unit) else {
            return g.skip(format_args!("needs a family whose {} selects have a known layout", self.unit));
        };
        self.fill(pmu, g);
        for index in self.present(pmu) {
            g.rdmsr(self.counters.at(index)).expect_eq(self.value(index), UNCORE);
        }
        for register in self.present(pmu).map(|index| self.selects.at(index)) {
            for value in layout.fields().map(|field| field.mask()).chain([0]) {
                g.wrmsr(register, value);
                let read = g.rdmsr(register).shown_as(Shown::Bits(Some(layout)));
                read.named(format_args!("{register} after a write of {value:#x}")).expect_eq(value, UNCORE);
            }
        }
    }
}

/// A guest reaches no L3 or data-fabric counter that it is not told of, or that its hypervisor does not offer.
#[case(group = "enumeration", needs = [AMD], sweep = sweep::uncore)]
fn amd_uncore_needs_enumeration(pmu: &Pmu, g: &mut Guest) {
    for bank in [L3, FABRIC] {
        for index in bank.present(pmu).end..bank.counters.length {
            expect_absent(g, bank.selects.at(index), 0x04);
            expect_absent(g, bank.counters.at(index), 0xffff);
        }
        for index in bank.present(pmu) {
            g.try_rdmsr(bank.selects.at(index)).fault.expect_none(UNCORE);
        }
    }
}

/// Each L3 counter holds 48 bits, and each field of its select holds its value, in the layout of the CPU's family.
#[case(group = "registers", needs = [Need("needs AMD's L3 counters", |pmu| pmu.amd.l3_counters > 0)])]
fn amd_l3_fields_hold(pmu: &Pmu, g: &mut Guest) {
    L3.expect_fields_hold(pmu, g);
}

/// Each data-fabric counter holds 48 bits, and each field of its select holds its value, the wide ones with PerfMonV2.
#[case(group = "registers", needs = [Need("needs AMD's data-fabric counters", |pmu| pmu.amd.fabric_counters > 0)])]
fn amd_fabric_fields_hold(pmu: &Pmu, g: &mut Guest) {
    FABRIC.expect_fields_hold(pmu, g);
}

/// From index 6, RDPMC reads the data-fabric and L3 counters that are enumerated, and raises #GP for all others.
#[case(group = "rdpmc", needs = [AMD], sweep = sweep::uncore, also_emulated)]
fn amd_indexes_after_the_core(pmu: &Pmu, g: &mut Guest) {
    let mut wanted = [None; 40];
    for bank in [L3, FABRIC] {
        bank.fill(pmu, g);
        bank.present(pmu).for_each(|index| wanted[usize::from((bank.rdpmc_index)(index))] = Some(bank.value(index)));
    }
    // With all of the host's core counters, a mediated guest's RDPMC does not exit.
    let is_direct = !g.is_emulated_variant() && pmu.general == g.platform().offer.general;
    for (index, wanted) in wanted.into_iter().enumerate().skip(6) {
        let read = g.in_variant_form(|g| g.try_rdpmc(RdpmcSelector::from_bits(index as u32)));
        let is_uncore = index <= (FABRIC.rdpmc_index)(FABRIC.counters.length - 1).into();
        let fault = read.fault.expect_gp_if(wanted.is_none(), basis::RDPMC);
        fault.bug_if(is_direct && is_uncore, &bugs::RDPMC_REACHES_HOST_UNCORE, Exception::NONE);
        if let Some(wanted) = wanted {
            read.value.expect_eq(wanted, basis::RDPMC);
        }
    }
}
