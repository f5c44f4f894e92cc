//! From CPUID leaves to a [`Pmu`].

use crate::cpuid::{
    self, AmdPerfmonEbx, ArchLbrEax, ArchLbrEbx, ArchLbrEcx, EAX, EBX, ECX, InRange, PerfmonEax, PerfmonEdx, Registers,
};
use crate::registers::PerfCapabilities;
use crate::{AmdFeatures, Bank, EventSet, ExtendedLeaf, Lbr, LegacyLbr, Msr, Pmu, Signature, Vendor};

impl Vendor {
    /// Whose PMU a CPU has, by its answer to leaf 0. Hygon has AMD's, and Zhaoxin enumerates as Intel does.
    pub fn of(leaf_0: Registers) -> Self {
        let [_, ebx, ecx, edx] = leaf_0.map(u32::to_le_bytes);
        match [ebx, edx, ecx].as_flattened() {
            b"AuthenticAMD" | b"HygonGenuine" => Self::Amd,
            _ => Self::Intel,
        }
    }

    /// Leaf 0 with this vendor's name and no maximum.
    pub fn leaf(self) -> Registers {
        let [ebx, edx, ecx] = match self {
            Self::Intel => [*b"Genu", *b"ineI", *b"ntel"],
            Self::Amd => [*b"Auth", *b"enti", *b"cAMD"],
        };
        [[0; 4], ebx, ecx, edx].map(u32::from_le_bytes)
    }
}

impl AmdFeatures {
    /// AMD's counters all have this width, which CPUID does not state.
    pub const COUNTER_WIDTH: u8 = 48;
    /// CPUID has only a flag for the L3 counters.
    pub const L3_COUNTERS: u8 = 6;
    /// The same goes for the data fabric's, before PerfMonV2.
    pub const IMPLIED_FABRIC_COUNTERS: u8 = 4;

    /// How many core counters there are without PerfMonV2.
    pub const fn implied_core_counters(self) -> u8 {
        if self.core_extension { 6 } else { 4 }
    }
}

impl LegacyLbr {
    /// The LBR of an Intel model, which CPUID does not enumerate (SDM vol. 4, the MSRs of each model).
    pub fn of(signature: Signature) -> Option<Self> {
        let early = |depth| Self { depth, from: Msr(0x40), to: Msr(0x60), info: None, mispredict_in_source: false };
        let later = |depth| Self { from: Msr(0x680), to: Msr(0x6c0), ..early(depth) };
        if signature.family() != 6 {
            return None;
        }
        Some(match signature.model() {
            // Core 2.
            0x0f | 0x16 | 0x17 | 0x1d => early(4),
            // Bonnell to Airmont.
            0x1c | 0x26 | 0x27 | 0x35 | 0x36 | 0x37 | 0x4a | 0x4c | 0x4d | 0x5a | 0x75 => early(8),
            // Nehalem to Ivy Bridge.
            0x1a | 0x1e | 0x1f | 0x2e | 0x25 | 0x2c | 0x2f | 0x2a | 0x2d | 0x3a | 0x3e => later(16),
            // Haswell and Broadwell.
            0x3c | 0x3f | 0x45 | 0x46 | 0x3d | 0x47 | 0x4f | 0x56 => later(16),
            // Knights Landing and Knights Mill.
            0x57 | 0x85 => Self { mispredict_in_source: true, ..later(8) },
            // Goldmont.
            0x5c | 0x5f => later(32),
            // Goldmont Plus and Tremont; Skylake to Comet Lake; Ice, Tiger and Rocket Lake.
            0x7a | 0x86 | 0x96 | 0x9c | 0x4e | 0x5e | 0x55 | 0x8e | 0x9e | 0xa5 | 0xa6 | 0x6a | 0x6c | 0x7d | 0x7e
            | 0x8c | 0x8d | 0xa7 => Self { info: Some(Msr(0xdc0)), ..later(32) },
            _ => return None,
        })
    }
}

impl Pmu {
    /// What a CPU claims. `cpuid` is asked only for leaves and subleaves that the CPU says it has, and
    /// `capabilities` counts only if it has PDCM.
    ///
    /// AMD's CPUID cannot say that there is no PMU, so the result has at least the four legacy counters.
    pub fn from_cpuid(cpuid: impl Fn(u32, u32) -> Registers, capabilities: PerfCapabilities) -> Self {
        let cpu = InRange(cpuid);
        let vendor = Vendor::of(cpu.read(cpuid::BASIC_RANGE));
        let identity = Self { vendor, signature: Signature(cpu.read(cpuid::FEATURES)[EAX]), ..Self::default() };
        match vendor {
            Vendor::Intel => cpu.intel(identity, capabilities),
            Vendor::Amd => cpu.amd(identity),
        }
    }
}

impl<F: Fn(u32, u32) -> Registers> InRange<F> {
    fn intel(&self, identity: Pmu, capabilities: PerfCapabilities) -> Pmu {
        let [eax, ebx, ecx, edx] = self.read(cpuid::PERFMON);
        let (eax, edx) = (PerfmonEax::from(eax), PerfmonEdx::from(edx));
        let capabilities = self.has(cpuid::PDCM).then_some(capabilities);
        let pmu = Pmu {
            version: eax.version(),
            general: Bank { count: eax.general_counters(), width: eax.general_width() },
            fixed: Bank { count: edx.fixed_counters(), width: edx.fixed_width() },
            fixed_mask: ecx,
            event_length: eax.event_length(),
            unavailable_events: EventSet(ebx),
            any_thread_deprecated: edx.any_thread_deprecated(),
            capabilities,
            debug_store: self.has(cpuid::DS) && self.has(cpuid::DTES64),
            tsx: self.has(cpuid::RTM) || self.has(cpuid::HLE),
            lbr: self.lbr(identity.signature, capabilities.unwrap_or_default()),
            ..identity
        };
        Pmu { extended: self.extended(&pmu), ..pmu }
    }

    fn lbr(&self, signature: Signature, capabilities: PerfCapabilities) -> Option<Lbr> {
        if self.has(cpuid::HAS_ARCH_LBR) {
            let leaf = self.read(cpuid::ARCH_LBR);
            let layouts = [ArchLbrEax::LAYOUT, ArchLbrEbx::LAYOUT, ArchLbrEcx::LAYOUT];
            return Some(Lbr::Architectural(std::array::from_fn(|at| leaf[at] & layouts[at].defined_bits() as u32)));
        }
        if capabilities.lbr_format() == 0 { None } else { LegacyLbr::of(signature).map(Lbr::Legacy) }
    }

    /// Where leaf 0x23 lacks a subleaf, what leaf 0xA says (in `basic`) still holds.
    fn extended(&self, basic: &Pmu) -> Option<ExtendedLeaf> {
        let first = self.read(cpuid::EXTENDED);
        let subleaf = |id: cpuid::LeafId| (first[EAX] >> id.subleaf & 1 == 1).then(|| self.read(id));
        let counters = subleaf(cpuid::EXTENDED_COUNTERS).unwrap_or([basic.general_bits(), basic.fixed_bits(), 0, 0]);
        (first != [0; 4]).then(|| ExtendedLeaf {
            umask2: self.has(cpuid::UMASK2),
            equal_flag: self.has(cpuid::EQUAL_FLAG),
            slots_per_cycle: first[ECX] as u8,
            general_mask: counters[EAX],
            fixed_mask: counters[EBX],
            events: subleaf(cpuid::EXTENDED_EVENTS).map_or(basic.events().set, |leaf| EventSet(leaf[EAX])),
        })
    }

    fn amd(&self, identity: Pmu) -> Pmu {
        let v2 = self.has(cpuid::AMD_PERFMON_V2);
        let counts = AmdPerfmonEbx::from(self.read(cpuid::AMD_PERFMON)[EBX]);
        let flagged = |flag, count| if self.has(flag) { count } else { 0 };
        let fabric_counters = if v2 { counts.fabric_counters() } else { AmdFeatures::IMPLIED_FABRIC_COUNTERS };
        let amd = AmdFeatures {
            core_extension: self.has(cpuid::AMD_CORE_EXTENSION),
            l3_counters: flagged(cpuid::AMD_L3_COUNTERS, AmdFeatures::L3_COUNTERS),
            fabric_counters: flagged(cpuid::AMD_FABRIC_COUNTERS, fabric_counters),
            memory_controller_counters: counts.memory_controller_counters(),
            lbr_depth: flagged(cpuid::AMD_LBR_V2, counts.lbr_depth()),
        };
        let count = if v2 { counts.core_counters() } else { amd.implied_core_counters() };
        let general = Bank { count, width: AmdFeatures::COUNTER_WIDTH };
        Pmu { version: if v2 { 2 } else { 1 }, general, amd, ..identity }
    }
}
