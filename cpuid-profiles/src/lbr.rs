//! Intel's LBR, legacy and architectural (SDM vol. 3B, "Last Branch, Interrupt, and Exception
//! Recording Overview" and "Last Branch Records").

use crate::cpuid::ArchLbrLeaf;
pub use crate::registers::{LbrControl, LbrInfo, LbrSelect};
use crate::{Lbr, LegacyLbr, Msr, Pmu, Signature, msr, set_bits};

/// Where a mispredict flag is, in either register that may hold it.
pub const MISPREDICTED: u64 = LbrInfo::new().with_mispredicted(true).into_bits();

/// The kinds of branch that the filters tell apart, in the order of IA32_LBR_CTL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum BranchClass {
    #[strum(to_string = "a conditional branch")]
    Conditional,
    #[strum(to_string = "a relative jump")]
    Jump,
    #[strum(to_string = "an indirect jump")]
    IndirectJump,
    #[strum(to_string = "a relative call")]
    Call,
    #[strum(to_string = "an indirect call")]
    IndirectCall,
    #[strum(to_string = "a return")]
    Return,
    /// A far transfer, an interrupt or IRET.
    #[strum(to_string = "a far branch")]
    Far,
}

impl BranchClass {
    pub const ALL: [Self; 7] =
        [Self::Conditional, Self::Jump, Self::IndirectJump, Self::Call, Self::IndirectCall, Self::Return, Self::Far];

    /// Its bit in [`LbrControl::classes`].
    pub const fn control_bit(self) -> u8 {
        1 << self as u8
    }

    /// Its bit in [`LbrSelect::not_classes`].
    pub const fn select_bit(self) -> u8 {
        1 << [0, 5, 4, 1, 2, 3, 6][self as usize]
    }

    /// Its value in [`LbrInfo::branch_type`]. For a far branch, the low three bits are not defined.
    pub const fn type_code(self) -> u8 {
        [0, 2, 1, 4, 3, 5, 8][self as usize]
    }
}

/// Where an LBR entry keeps its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// In the upper half of the source's register (format 0).
    BesideSource,
    Whole(Msr),
    /// In bits 47:0, under a count of cycles (format 6).
    UnderCycles(Msr),
}

/// Which register of an LBR entry has the mispredict flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flag {
    InSource,
    InInfo,
}

/// What software can leave out of the LBR entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Filters {
    pub rings: bool,
    pub classes: bool,
    /// Whether the bits for jumps act on calls and returns too, as on Nehalem.
    pub jumps_include_calls: bool,
    pub call_stack: bool,
}

/// A CPU's LBR of either kind. Each address is that of entry 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stack {
    /// Entry 0 is the newest. Legacy LBR entries form a ring whose newest entry is in MSR_LASTBRANCH_TOS.
    pub is_architectural: bool,
    /// Bit n allows a depth of n + 1.
    depths: u64,
    pub source: Msr,
    pub target: Target,
    pub info: Option<Msr>,
    pub mispredict: Option<Flag>,
    pub has_branch_types: bool,
    pub filters: Filters,
}

impl Stack {
    fn legacy(lbr: LegacyLbr, format: u8, signature: Signature) -> Option<Self> {
        let target = match format {
            0 => Target::BesideSource,
            6 => Target::UnderCycles(lbr.to),
            1..=7 => Target::Whole(lbr.to),
            _ => return None,
        };
        let mispredict = match format {
            3 | 4 | 6 => Some(Flag::InSource),
            5 | 7 => lbr.info.map(|_| Flag::InInfo),
            _ => lbr.mispredict_in_source.then_some(Flag::InSource),
        };
        Some(Self {
            is_architectural: false,
            depths: 1 << lbr.depth.checked_sub(1)?,
            source: lbr.from,
            target,
            info: lbr.info,
            mispredict,
            has_branch_types: false,
            filters: Filters::of_model(signature),
        })
    }

    fn architectural(ArchLbrLeaf { eax, ebx, ecx }: ArchLbrLeaf) -> Option<Self> {
        let depths = set_bits(eax.depth_mask().into()).map(|bit| 1 << (8 * bit + 7)).sum();
        (depths != 0).then_some(Self {
            is_architectural: true,
            depths,
            source: msr::LBR_FROM_IP.at(0),
            target: Target::Whole(msr::LBR_TO_IP.at(0)),
            info: Some(msr::LBR_INFO.at(0)),
            mispredict: ecx.mispredict().then_some(Flag::InInfo),
            has_branch_types: ecx.branch_type(),
            filters: Filters {
                rings: ebx.ring_filter(),
                classes: ebx.branch_filter(),
                jumps_include_calls: false,
                call_stack: ebx.call_stack(),
            },
        })
    }

    /// The depths that it can have, smallest first.
    pub fn depths(&self) -> impl Iterator<Item = u8> + use<> {
        set_bits(self.depths).map(|bit| bit + 1)
    }

    /// The largest of them.
    pub fn depth(&self) -> u8 {
        self.depths.ilog2() as u8 + 1
    }

    /// The registers of entry 0: source, target and info, as far as the format has them.
    pub fn columns(&self) -> [Option<Msr>; 3] {
        let target = match self.target {
            Target::BesideSource => None,
            Target::Whole(first) | Target::UnderCycles(first) => Some(first),
        };
        [Some(self.source), target, self.info]
    }
}

impl Filters {
    /// What MSR_LBR_SELECT can do, which CPUID does not enumerate (SDM vol. 4, the MSRs of each model).
    fn of_model(signature: Signature) -> Self {
        let plain = Self { rings: true, classes: true, ..Self::default() };
        match signature.model() {
            // Nehalem and Westmere; Silvermont and Airmont, which Linux drives in the same way.
            0x1a | 0x1e | 0x1f | 0x2e | 0x25 | 0x2c | 0x2f | 0x37 | 0x4a | 0x4c | 0x4d | 0x5a | 0x75 => {
                Self { jumps_include_calls: true, ..plain }
            }
            // Sandy Bridge and Ivy Bridge; Knights Landing and Knights Mill.
            0x2a | 0x2d | 0x3a | 0x3e | 0x57 | 0x85 => plain,
            // From Haswell and Goldmont on.
            0x3c.. if LegacyLbr::of(signature).is_some() => Self { call_stack: true, ..plain },
            // Core 2 and Bonnell have no such register, and of other models nothing is known.
            _ => Self::default(),
        }
    }
}

impl Pmu {
    /// Intel's LBR, if it has one in a known format.
    pub fn lbr_stack(&self) -> Option<Stack> {
        match self.lbr? {
            Lbr::Legacy(lbr) => Stack::legacy(lbr, self.capabilities.unwrap_or_default().lbr_format(), self.signature),
            Lbr::Architectural(leaf) => Stack::architectural(ArchLbrLeaf::new(leaf)),
        }
    }
}
