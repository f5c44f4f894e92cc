//! The group `filter`: the host's event filter and MSR filter.

mod changes;
mod keys;
mod lists;
mod msrs;
