//! From a [`Pmu`] to CPUID leaves.

use std::collections::BTreeMap;

use crate::cpuid::{self, AmdPerfmonEbx, EAX, Flag, LeafId, PerfmonEax, PerfmonEdx, Registers};
use crate::{Lbr, Pmu, Vendor};

/// A PMU's share of CPUID, to be laid over a CPU's own. Build it once: applying it is a short search.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leaves {
    vendor: Vendor,
    patches: BTreeMap<LeafId, Patch>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Patch {
    mask: Registers,
    value: Registers,
    /// For a leaf whose EAX is a maximum: what it has to reach.
    least_eax: u32,
}

impl Leaves {
    /// What CPUID answers, given the CPU's `own` answer. Pass zeros for a leaf past the CPU's own maximum.
    ///
    /// The vendor stays the CPU's. So does the signature, if the PMU's is zero.
    pub fn apply(&self, leaf: u32, subleaf: u32, own: Registers) -> Registers {
        let Some(patch) = self.patches.get(&LeafId::new(leaf, subleaf)) else {
            return if leaf == cpuid::EXTENDED.leaf { [0; 4] } else { own };
        };
        let mut registers: Registers = std::array::from_fn(|at| own[at] & !patch.mask[at] | patch.value[at]);
        registers[EAX] = registers[EAX].max(patch.least_eax);
        registers
    }

    /// What CPUID answers on a CPU of the PMU's vendor that has nothing but the PMU.
    pub fn read(&self, leaf: u32, subleaf: u32) -> Registers {
        self.apply(leaf, subleaf, if leaf == 0 { self.vendor.leaf() } else { [0; 4] })
    }

    /// The leaves that a table of CPUID entries, such as KVM's, must have before [`Self::apply`] is mapped over it.
    pub fn required(&self) -> impl Iterator<Item = LeafId> {
        self.patches.iter().filter(|(_, patch)| patch.value != [0; 4] || patch.least_eax > 0).map(|(id, _)| *id)
    }

    fn set(&mut self, id: LeafId, mask: Registers, value: Registers) {
        let patch = self.patches.entry(id).or_default();
        patch.mask = std::array::from_fn(|at| patch.mask[at] | mask[at]);
        patch.value = std::array::from_fn(|at| patch.value[at] | value[at]);
        if value != [0; 4] {
            self.raise(id.range(), id.leaf);
            if id == cpuid::MORE_FEATURES_1 {
                self.raise(cpuid::MORE_FEATURES, id.subleaf);
            }
        }
    }

    fn raise(&mut self, id: LeafId, maximum: u32) {
        let patch = self.patches.entry(id).or_default();
        patch.least_eax = patch.least_eax.max(maximum);
    }

    fn replace(&mut self, id: LeafId, value: Registers) {
        self.set(id, [u32::MAX; 4], value);
    }

    fn flag(&mut self, flag: Flag, on: bool) {
        let mut mask = [0; 4];
        mask[flag.register] = flag.mask;
        self.set(flag.id, mask, if on { mask } else { [0; 4] });
    }

    fn add_intel(&mut self, pmu: &Pmu) {
        let eax = PerfmonEax::new()
            .with_version(pmu.version)
            .with_general_counters(pmu.general.count)
            .with_general_width(pmu.general.width)
            .with_event_length(pmu.event_length);
        let edx = PerfmonEdx::new()
            .with_fixed_counters(pmu.fixed.count)
            .with_fixed_width(pmu.fixed.width)
            .with_any_thread_deprecated(pmu.any_thread_deprecated);
        self.replace(cpuid::PERFMON, [eax.into(), pmu.unavailable_events.0, pmu.fixed_mask, edx.into()]);

        self.flag(cpuid::PDCM, pmu.capabilities.is_some());
        self.flag(cpuid::DS, pmu.debug_store);
        self.flag(cpuid::DTES64, pmu.debug_store);
        self.flag(cpuid::RTM, pmu.tsx);
        if !pmu.tsx {
            self.flag(cpuid::HLE, false);
        }

        self.flag(cpuid::HAS_ARCH_LBR, matches!(pmu.lbr, Some(Lbr::Architectural(_))));
        match pmu.lbr {
            Some(Lbr::Architectural([eax, ebx, ecx])) => self.replace(cpuid::ARCH_LBR, [eax, ebx, ecx, 0]),
            _ => self.replace(cpuid::ARCH_LBR, [0; 4]),
        }

        self.flag(cpuid::HAS_EXTENDED, pmu.extended.is_some());
        if let Some(leaf) = pmu.extended {
            let subleaves = 1 | 1 << cpuid::EXTENDED_COUNTERS.subleaf | 1 << cpuid::EXTENDED_EVENTS.subleaf;
            self.replace(cpuid::EXTENDED, [subleaves, 0, leaf.slots_per_cycle.into(), 0]);
            self.flag(cpuid::UMASK2, leaf.umask2);
            self.flag(cpuid::EQUAL_FLAG, leaf.equal_flag);
            self.replace(cpuid::EXTENDED_COUNTERS, [leaf.general_mask, leaf.fixed_mask, 0, 0]);
            self.replace(cpuid::EXTENDED_EVENTS, [leaf.events.0, 0, 0, 0]);
        }
    }

    fn add_amd(&mut self, pmu: &Pmu) {
        let (amd, v2) = (pmu.amd, pmu.version >= 2);
        self.flag(cpuid::AMD_CORE_EXTENSION, amd.core_extension);
        self.flag(cpuid::AMD_FABRIC_COUNTERS, amd.fabric_counters > 0);
        self.flag(cpuid::AMD_L3_COUNTERS, amd.l3_counters > 0);
        // Before PerfMonV2 the counts follow from the flags, and the fields are zero.
        let core_implied = !v2 && pmu.general.count == amd.implied_core_counters();
        let ebx = AmdPerfmonEbx::new()
            .with_core_counters(if core_implied { 0 } else { pmu.general.count })
            .with_lbr_depth(amd.lbr_depth)
            .with_fabric_counters(if v2 { amd.fabric_counters } else { 0 })
            .with_memory_controller_counters(amd.memory_controller_counters);
        self.replace(cpuid::AMD_PERFMON, [0, ebx.into(), 0, 0]);
        self.flag(cpuid::AMD_PERFMON_V2, v2);
        self.flag(cpuid::AMD_LBR_V2, amd.lbr_depth > 0);
    }
}

impl Pmu {
    /// The CPUID that claims this PMU, contradictions included.
    pub fn leaves(&self) -> Leaves {
        let mut leaves = Leaves { vendor: self.vendor, patches: BTreeMap::new() };
        if self.signature.0 != 0 {
            leaves.set(cpuid::FEATURES, [u32::MAX, 0, 0, 0], [self.signature.0, 0, 0, 0]);
        }
        match self.vendor {
            Vendor::Intel => leaves.add_intel(self),
            Vendor::Amd => leaves.add_amd(self),
        }
        leaves
    }
}
