//! What cases are written with. A file of cases imports all of it.

pub mod basis;
mod count;
mod meter;
pub mod needs;
mod presence;
pub mod workload;

pub use count::{Count, allowance, expect_close};
pub use meter::{Counting, Meter, expect_all_count_across, rounds};
pub use pmucheck_guest::x86::{Delivery, Exception, Guest, Tally};
pub use pmucheck_guest::{Basis, Shown, Value};
pub use pmucheck_macros::case;
pub use pmucheck_profiles::registers::*;
pub use pmucheck_profiles::{Counter, Event, Msr, Pmu, low_bits, msr};
pub use presence::{
    distinct_value, expect_absent, expect_absent_despite, is_legacy_stub, state_registers, write_state,
};

pub use super::definition::{Definition, Need};
pub(super) use super::sweep;
pub use crate::bugs;

/// What came of a host's access to a register, or of its change of CPUID.
pub const ACCEPTED: u64 = 1;
pub const REFUSED: u64 = 0;
