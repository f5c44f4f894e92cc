//! The PMU of POWER9 and POWER10. Bit 0 is the least significant here; the ISA's number is 63 minus ours.

mod code;
mod encode;
mod events;
mod registers;

pub use code::Code;
pub use encode::{BranchFilter, Exclude, Programming};
pub use events::{Events, NamedEvent};
pub use registers::{Freeze, Mmcr0, Mmcr1, Mmcr2, Mmcr3, Mmcra, Pmc, Spr};

/// The version of the Power ISA, which also settles the format of raw event codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize, strum::Display)]
pub enum Isa {
    #[serde(rename = "3.0")]
    #[strum(to_string = "3.0")]
    V3_0,
    #[serde(rename = "3.1")]
    #[strum(to_string = "3.1")]
    V3_1,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pmu {
    /// QEMU's name for the CPU.
    pub cpu: String,
    /// The upper half of its PVR register.
    pub processor_version: u16,
    pub isa: Isa,
    pub branch_history_entries: u16,
    /// perf's generic and cache events.
    pub events: Events,
}
