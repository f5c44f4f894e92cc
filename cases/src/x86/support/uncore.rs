//! AMD's counters of the L3 cache and of the data fabric, which whole groups of cores share.

use pmucheck_profiles::Unit;
use pmucheck_profiles::msr::MsrRange;

use super::*;

pub struct Bank {
    pub unit: Unit,
    pub selects: MsrRange,
    pub counters: MsrRange,
    count: fn(&Pmu) -> u8,
    /// The data fabric's first four counters come before the L3's, and the rest after them.
    pub rdpmc_index: fn(u8) -> u8,
}

pub const L3: Bank = Bank {
    unit: Unit::L3,
    selects: msr::AMD_L3_CTL,
    counters: msr::AMD_L3_CTR,
    count: |pmu| pmu.amd.l3_counters,
    rdpmc_index: |index| 10 + index,
};

pub const FABRIC: Bank = Bank {
    unit: Unit::DataFabric,
    selects: msr::AMD_DF_CTL,
    counters: msr::AMD_DF_CTR,
    count: |pmu| pmu.amd.fabric_counters,
    rdpmc_index: |index| if index < 4 { 6 + index } else { 12 + index },
};

/// For a case about both banks, which sees neither work on a PMU that has no such counter.
pub fn note_absent_uncore(pmu: &Pmu, g: &mut Guest) {
    if L3.present(pmu).is_empty() && FABRIC.present(pmu).is_empty() {
        g.absent("L3 and data-fabric counters");
    }
}

impl Bank {
    pub fn present(&self, pmu: &Pmu) -> std::ops::Range<u8> {
        0..(self.count)(pmu).min(self.counters.length)
    }

    /// A value for a counter that no other has.
    pub fn value(&self, index: u8) -> u64 {
        0x8765_8000_0000 | (u64::from((self.rdpmc_index)(index)) * 0x1_0000_0101)
    }

    /// Stops each counter and gives it its value.
    pub fn fill(&self, pmu: &Pmu, g: &mut Guest) {
        for index in self.present(pmu) {
            g.wrmsr(self.selects.at(index), 0u64);
            g.wrmsr(self.counters.at(index), self.value(index));
        }
    }
}
