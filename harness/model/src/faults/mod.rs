//! Seeded faults: each re-creates one real or plausible bug of a hypervisor.
//!
//! A fault is a function that takes the place of one step of the hypervisor, or spoils its result. So the correct
//! logic names no fault, and pays one indirect call for each step.

/// Declares a file's faults. Each has a summary, a name, the profile on which it shows, and its hooks.
macro_rules! faults {
    ($($(#[doc = $summary:literal])+ $name:literal on $profile:ident: $($hook:ident = $function:expr),+;)*) => {
        pub(super) const FAULTS: &[Fault] = &[$(Fault {
            name: $name,
            profile: $profile,
            summary: concat!($($summary),+).trim_ascii(),
            hooks: Hooks { $($hook: hook!($hook, $function),)+ ..Hooks::CORRECT },
        },)*];
    };
}

/// Only `program` is optional, because the hypervisor reprograms every counter after each write if it is there.
macro_rules! hook {
    (program, $function:expr) => {
        Some($function)
    };
    ($other:ident, $function:expr) => {
        $function
    };
}

mod amd;
mod counting;
mod enumeration;
mod filter;
mod kit;
mod lbr;
mod overflow;
mod pebs;
mod registers;
mod state;
mod versions;

use crate::hypervisor::Fault;

const TABLES: &[&[Fault]] = &[
    enumeration::FAULTS,
    registers::FAULTS,
    counting::FAULTS,
    overflow::FAULTS,
    filter::FAULTS,
    state::FAULTS,
    versions::FAULTS,
    amd::FAULTS,
    lbr::FAULTS,
    pebs::FAULTS,
];

impl Fault {
    pub fn all() -> impl Iterator<Item = &'static Self> + Clone {
        TABLES.iter().copied().flatten()
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        Self::all().find(|fault| fault.name == name)
    }
}
