//! Where real parts depart from the architecture. Each entry relaxes only what it names.

use crate::{Event, Pmu, Vendor};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Errata {
    /// Each VM exit and re-entry may add to the guest's retired instructions.
    pub exits_add_instructions: bool,
    /// The same for retired branches.
    pub exits_add_branches: bool,
    /// Linux's perf driver lengthens a shorter sampling period to this, which delays a perf-based overflow.
    pub minimum_period: u64,
}

impl Errata {
    pub fn of(cpu: &Pmu) -> Self {
        let overcounts =
            |branches| Self { exits_add_instructions: true, exits_add_branches: branches, minimum_period: 0 };
        let period = |minimum_period| Self { minimum_period, ..Self::default() };
        match (cpu.vendor, cpu.signature.family(), cpu.signature.model()) {
            // VMRUN retires in guest mode, as one instruction and one branch.
            (Vendor::Amd, ..) => overcounts(true),
            // Sierra Forest's erratum SRF7. Avoton, Denverton and Jacobsville have the same.
            (Vendor::Intel, 6, 0xaf | 0x4d | 0x5f | 0x86) => overcounts(true),
            // Clearwater Forest.
            (Vendor::Intel, 6, 0xdd) => overcounts(false),
            // Nehalem (`nhm_limit_period` in Linux).
            (Vendor::Intel, 6, 0x1a | 0x1e | 0x2e) => period(32),
            // Haswell's HSW11 and HSW143, and Broadwell's BDM11 and BDM55.
            (Vendor::Intel, 6, 0x3c | 0x3f | 0x45 | 0x46 | 0x3d | 0x47 | 0x4f | 0x56) => period(128),
            _ => Self::default(),
        }
    }

    /// Whether a VM exit may add to the count of `event`, which is otherwise exact.
    pub fn exits_add_to(self, event: Event) -> bool {
        match event.counts_exactly() {
            Some(Event::Instructions) => self.exits_add_instructions,
            Some(Event::Branches) => self.exits_add_branches,
            _ => false,
        }
    }
}
