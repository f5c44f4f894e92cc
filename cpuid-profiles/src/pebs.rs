//! PEBS through the debug store, in its 64-bit layout (SDM vol. 3B, "BTS and DS Save Area" and "Processor Event Based
//! Sampling"). Places are byte offsets.

use crate::{Counter, Encoding, Pmu, low_bits};

/// The fields of the DS buffer management area.
pub mod area {
    pub const BASE: u64 = 0x20;
    pub const INDEX: u64 = 0x28;
    pub const MAXIMUM: u64 = 0x30;
    pub const THRESHOLD: u64 = 0x38;
    pub(super) const RELOADS: u64 = 0x40;
}

/// The fields that start a record of formats 1 to 3.
pub mod machine_state {
    pub const FLAGS: u64 = 0x00;
    /// The instruction after the event's, or the event's own where the assist is no trap.
    pub const IP: u64 = 0x08;

    /// The general register that instructions encode as `number`.
    pub const fn register(number: usize) -> u64 {
        0x10 + 8 * [0, 2, 3, 1, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15][number]
    }
}

register! {
    /// The first word of a record from format 4.
    RecordHeader(u64) {
        /// The groups that follow the basic one.
        groups: u32 = 32,
        retire_latency: u16 = 16,
        size: u16 = 16,
    }
}

/// A CPU's PEBS. From format 4, the record is the basic group alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pebs {
    pub format: u8,
    pub record_size: u64,
    /// The counters that caused the record, or before format 3 all of PERF_GLOBAL_STATUS.
    pub counters_at: u64,
    /// The instruction that caused the event.
    pub eventing_ip_at: Option<u64>,
    pub time_stamp_at: Option<u64>,
    /// The counters that can sample, as bits of IA32_PEBS_ENABLE.
    pub counters: u64,
    /// The precise event for all retired branches.
    pub branches: Encoding,
}

impl Pebs {
    /// Whether a record starts with [`machine_state`], and not with a [`RecordHeader`].
    pub fn has_machine_state(&self) -> bool {
        self.format < 4
    }

    /// Where the management area has the value with which `counter` starts again after a record.
    pub fn reload_at(&self, counter: Counter) -> u64 {
        let general_places = if self.format < 5 { 8 } else { 32 };
        area::RELOADS + 8 * (u64::from(counter.index()) + if counter.is_fixed() { general_places } else { 0 })
    }
}

impl Pmu {
    /// PEBS of formats 1 to 6. Format 0 cannot be told from no PEBS, and format 15 does without the debug store.
    pub fn pebs(&self) -> Option<Pebs> {
        let capabilities = if self.debug_store && self.exists() { self.capabilities? } else { return None };
        let format = capabilities.pebs_format();
        let (record_size, counters_at, eventing_ip_at, time_stamp_at) = match format {
            1 => (0xb0, 0x90, None, None),
            2 => (0xc0, 0x90, Some(0xb0), None),
            3 => (0xc8, 0x90, Some(0xb0), Some(0xc0)),
            4..=6 => (0x20, 0x10, Some(0x08), Some(0x18)),
            _ => return None,
        };
        // Silvermont, Airmont, Knights Landing and Mill, Goldmont and Goldmont Plus.
        let is_atom = matches!(self.signature.model(), 0x37 | 0x4a | 0x4c | 0x4d | 0x5a | 0x75 | 0x57 | 0x85)
            || matches!(self.signature.model(), 0x5c | 0x5f | 0x7a);
        let (general, umask) = match format {
            4.. => (32, 0),
            _ if is_atom => (1, 0),
            _ => (4, 4),
        };
        let fixed = if capabilities.pebs_baseline() { self.fixed_bits() } else { 0 };
        let counters = u64::from(self.general_bits()) & low_bits(general) | u64::from(fixed) << 32;
        let branches = Encoding::new(0xc4, umask);
        Some(Pebs { format, record_size, counters_at, eventing_ip_at, time_stamp_at, counters, branches })
    }
}
