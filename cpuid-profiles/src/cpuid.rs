//! The CPUID leaves that describe a PMU (Intel SDM vol. 2A, "CPUID"; AMD APM vol. 3, appendix E).

use std::fmt;

/// EAX, EBX, ECX and EDX.
pub type Registers = [u32; 4];

pub const EAX: usize = 0;
pub const EBX: usize = 1;
pub const ECX: usize = 2;
pub const EDX: usize = 3;

/// A leaf and its subleaf, which is 0 for a leaf that has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeafId {
    pub leaf: u32,
    pub subleaf: u32,
}

pub const BASIC_RANGE: LeafId = LeafId::new(0, 0);
pub const FEATURES: LeafId = LeafId::new(1, 0);
pub const MORE_FEATURES: LeafId = LeafId::new(7, 0);
pub const MORE_FEATURES_1: LeafId = LeafId::new(7, 1);
pub const PERFMON: LeafId = LeafId::new(0xa, 0);
pub const CORE_KIND: LeafId = LeafId::new(0x1a, 0);
pub const ARCH_LBR: LeafId = LeafId::new(0x1c, 0);
pub const EXTENDED: LeafId = LeafId::new(0x23, 0);
pub const EXTENDED_COUNTERS: LeafId = LeafId::new(0x23, 1);
pub const EXTENDED_EVENTS: LeafId = LeafId::new(0x23, 3);
pub const AMD_RANGE: LeafId = LeafId::new(0x8000_0000, 0);
pub const AMD_FEATURES: LeafId = LeafId::new(0x8000_0001, 0);
pub const AMD_PERFMON: LeafId = LeafId::new(0x8000_0022, 0);

impl LeafId {
    /// The subleaf is dropped unless it selects something in a leaf that concerns the PMU.
    pub const fn new(leaf: u32, subleaf: u32) -> Self {
        let id = Self { leaf, subleaf };
        if id.has_subleaves() { id } else { Self { leaf, subleaf: 0 } }
    }

    pub const fn has_subleaves(self) -> bool {
        matches!(self.leaf, 7 | 0x23)
    }

    /// The leaf whose EAX says how far this one's range goes.
    pub const fn range(self) -> Self {
        Self::new(self.leaf & 0x8000_0000, 0)
    }
}

impl fmt::Display for LeafId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#x}", self.leaf)?;
        if self.has_subleaves() { write!(f, ".{}", self.subleaf) } else { Ok(()) }
    }
}

/// One feature flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flag {
    pub id: LeafId,
    pub register: usize,
    pub mask: u32,
}

const fn flag(id: LeafId, register: usize, bit: u8) -> Flag {
    Flag { id, register, mask: 1 << bit }
}

pub const DTES64: Flag = flag(FEATURES, ECX, 2);
pub const PDCM: Flag = flag(FEATURES, ECX, 15);
pub const HYPERVISOR: Flag = flag(FEATURES, ECX, 31);
pub const DS: Flag = flag(FEATURES, EDX, 21);
pub const HLE: Flag = flag(MORE_FEATURES, EBX, 4);
pub const RTM: Flag = flag(MORE_FEATURES, EBX, 11);
pub const HYBRID: Flag = flag(MORE_FEATURES, EDX, 15);
pub const HAS_ARCH_LBR: Flag = flag(MORE_FEATURES, EDX, 19);
pub const HAS_EXTENDED: Flag = flag(MORE_FEATURES_1, EAX, 8);
pub const UMASK2: Flag = flag(EXTENDED, EBX, 0);
pub const EQUAL_FLAG: Flag = flag(EXTENDED, EBX, 1);
pub const AMD_CORE_EXTENSION: Flag = flag(AMD_FEATURES, ECX, 23);
pub const AMD_FABRIC_COUNTERS: Flag = flag(AMD_FEATURES, ECX, 24);
pub const AMD_L3_COUNTERS: Flag = flag(AMD_FEATURES, ECX, 28);
pub const AMD_PERFMON_V2: Flag = flag(AMD_PERFMON, EAX, 0);
pub const AMD_LBR_V2: Flag = flag(AMD_PERFMON, EAX, 1);

register! {
    /// CPUID.0xA:EAX.
    PerfmonEax(u32) {
        version: u8 = 8,
        general_counters: u8 = 8,
        general_width: u8 = 8,
        event_length: u8 = 8,
    }
}

register! {
    /// CPUID.0xA:EDX.
    PerfmonEdx(u32) {
        fixed_counters: u8 = 5,
        fixed_width: u8 = 8,
        __: u8 = 2,
        any_thread_deprecated: bool = 1,
        __: u16 = 16,
    }
}

register! {
    /// CPUID.0x1C:EAX.
    ArchLbrEax(u32) {
        /// Bit n allows a depth of 8(n+1).
        depth_mask: u8 = 8,
        __: u32 = 22,
        cleared_in_deep_sleep: bool = 1,
        linear_addresses: bool = 1,
    }
}

register! {
    /// CPUID.0x1C:EBX.
    ArchLbrEbx(u32) {
        ring_filter: bool = 1,
        branch_filter: bool = 1,
        call_stack: bool = 1,
        __: u32 = 29,
    }
}

register! {
    /// CPUID.0x1C:ECX.
    ArchLbrEcx(u32) {
        mispredict: bool = 1,
        cycles: bool = 1,
        branch_type: bool = 1,
        __: u16 = 13,
        logging_counter_mask: u8 = 4,
        __: u16 = 12,
    }
}

/// CPUID leaf 0x1C.
#[derive(Default)]
pub(crate) struct ArchLbrLeaf {
    pub eax: ArchLbrEax,
    pub ebx: ArchLbrEbx,
    pub ecx: ArchLbrEcx,
}

impl ArchLbrLeaf {
    pub fn new([eax, ebx, ecx]: [u32; 3]) -> Self {
        Self { eax: eax.into(), ebx: ebx.into(), ecx: ecx.into() }
    }
}

register! {
    /// CPUID.0x80000022:EBX.
    AmdPerfmonEbx(u32) {
        core_counters: u8 = 4,
        lbr_depth: u8 = 6,
        fabric_counters: u8 = 6,
        memory_controller_counters: u8 = 8,
        __: u8 = 8,
    }
}

/// Reads a CPU's leaves, and gives zeros for those past its maximum, where Intel answers with another leaf's data.
pub(crate) struct InRange<F>(pub F);

impl<F: Fn(u32, u32) -> Registers> InRange<F> {
    pub fn exists(&self, id: LeafId) -> bool {
        match id {
            BASIC_RANGE | AMD_RANGE => true,
            _ if id.leaf > self.read(id.range())[EAX] => false,
            LeafId { leaf: 7, subleaf: 1.. } => id.subleaf <= self.read(MORE_FEATURES)[EAX],
            LeafId { leaf: 0x23, subleaf: 0 } => self.has(HAS_EXTENDED),
            LeafId { leaf: 0x23, subleaf } => self.read(EXTENDED)[EAX].unbounded_shr(subleaf) & 1 == 1,
            ARCH_LBR => self.has(HAS_ARCH_LBR),
            _ => true,
        }
    }

    pub fn read(&self, id: LeafId) -> Registers {
        if self.exists(id) { self.0(id.leaf, id.subleaf) } else { [0; 4] }
    }

    pub fn has(&self, flag: Flag) -> bool {
        self.read(flag.id)[flag.register] & flag.mask != 0
    }
}
