//! AMD's counters outside the core. Their event selectors changed between generations (AMD's Processor Programming
//! References; `arch/x86/events/amd/uncore.c` in Linux).

use serde::Serialize;
use strum::{Display, EnumIter, EnumString, VariantNames};

use crate::registers::{AmdEventSelect, EventSelect};
use crate::{Layout, Pmu};

register! {
    /// The L3 event selector of families 17h and 18h.
    L3SelectFamily17(u64) {
        event: u8 = 8,
        umask: u8 = 8,
        __: u8 = 6,
        enable: bool = 1,
        __: u32 = 25,
        slice_mask: u8 = 4,
        __: u8 = 4,
        thread_mask: u8 = 8,
    }
}

register! {
    /// The L3 event selector from family 19h.
    L3SelectFamily19(u64) {
        event: u8 = 8,
        umask: u8 = 8,
        __: u8 = 6,
        enable: bool = 1,
        __: u32 = 19,
        core_id: u8 = 3,
        __: u8 = 1,
        all_slices: bool = 1,
        all_cores: bool = 1,
        slice_id: u8 = 3,
        __: u8 = 5,
        thread_mask: u8 = 2,
        __: u8 = 6,
    }
}

register! {
    /// The data fabric's event selector without PerfMonV2.
    FabricSelectNarrow(u64) {
        event: u8 = 8,
        umask: u8 = 8,
        __: u8 = 6,
        enable: bool = 1,
        __: u16 = 9,
        event_high: u8 = 4 in event,
        __: u32 = 23,
        event_top: u8 = 2 in event,
        __: u8 = 3,
    }
}

register! {
    /// The data fabric's event selector with PerfMonV2.
    FabricSelectWide(u64) {
        event: u8 = 8,
        umask: u8 = 8,
        __: u8 = 6,
        enable: bool = 1,
        __: u8 = 1,
        umask_high: u8 = 4 in umask,
        __: u8 = 4,
        event_high: u8 = 6 in event,
        __: u32 = 26,
    }
}

register! {
    /// A memory controller's event selector.
    MemoryControllerSelect(u64) {
        event: u8 = 8,
        read_write_mask: u8 = 2,
        __: u32 = 21,
        enable: bool = 1,
        __: u32 = 32,
    }
}

/// A part of the CPU that has counters of its own.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    serde::Deserialize,
    Display,
    EnumString,
    EnumIter,
    VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Unit {
    Core,
    L3,
    DataFabric,
    MemoryController,
}

impl Pmu {
    /// The layout of `unit`'s event selectors in this CPU's generation, whether or not it enumerates such counters.
    ///
    /// The data fabric's follows PerfMonV2 and not the family: it changed inside family 19h, between Zen 3 and 4.
    pub fn select_layout(&self, unit: Unit) -> Option<Layout> {
        let (family, perfmon_v2) = (self.signature.family(), self.version >= 2);
        match unit {
            Unit::Core if self.is_intel() => Some(EventSelect::LAYOUT),
            Unit::Core => Some(AmdEventSelect::LAYOUT),
            _ if self.is_intel() || family < 0x17 => None,
            Unit::L3 if family < 0x19 => Some(L3SelectFamily17::LAYOUT),
            Unit::L3 => Some(L3SelectFamily19::LAYOUT),
            Unit::DataFabric if perfmon_v2 => Some(FabricSelectWide::LAYOUT),
            Unit::DataFabric => Some(FabricSelectNarrow::LAYOUT),
            Unit::MemoryController => perfmon_v2.then_some(MemoryControllerSelect::LAYOUT),
        }
    }
}
