//! How long after an overflow its PMI may come.

use crate::{Pmu, Vendor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Skid {
    /// The most branches that retire in between: `skid_size` in rr's src/PerfCounters.cc.
    pub branches: u32,
    /// Whether the PMI may still be on its way once a VM exit is complete. A few hundred branches take less time than
    /// an exit does.
    pub outlasts_exits: bool,
}

impl Skid {
    /// How long Linux waits for a PMI that is due: `amd_pmu_wait_on_overflow` in arch/x86/events/amd/core.c.
    pub const MOST_MICROSECONDS: u32 = 50;

    pub fn of(cpu: &Pmu) -> Self {
        match (cpu.vendor, cpu.signature.family()) {
            (Vendor::Intel, _) => Self { branches: 125, outlasts_exits: false },
            (Vendor::Amd, ..0x17) => Self { branches: 250, outlasts_exits: false },
            (Vendor::Amd, _) => Self { branches: 10_000, outlasts_exits: true },
        }
    }
}
