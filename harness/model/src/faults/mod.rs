//! Seeded faults: each re-creates one real or plausible bug of a hypervisor.
//!
//! A fault is a function that takes the place of one step of the hypervisor, or spoils its result. So the correct
//! logic names no fault, and pays one comparison for each step.

/// Declares a file's faults. Each has a summary, a name, the profile on which it shows, and its [`Hooks`].
macro_rules! faults {
    ($($(#[doc = $summary:literal])+ $name:literal on $profile:ident: $($hook:ident = $function:expr),+;)*) => {
        pub(super) const FAULTS: &[Fault] = &[$(Fault {
            name: $name,
            profile: $profile,
            summary: concat!($($summary),+).trim_ascii(),
            hooks: Hooks { $($hook: Some($function),)+ ..Hooks::NONE },
        },)*];
    };
}

mod amd;
mod counting;
mod enumeration;
mod filter;
mod kit;
mod overflow;
mod records;
mod registers;
mod state;
mod versions;

use std::sync::Arc;

pub(crate) use kit::Memo;
use pmucheck_guest::x86::{Errno, EventFilter};
use pmucheck_profiles::cpuid::{LeafId, Registers};
use pmucheck_profiles::{Counter, Msr, Pmu, Vendor};

use crate::apic::Apic;
use crate::hypervisor::{Access, Emulated, Overflow, Pause, Rdpmc, Transfer, Vpmu};
use crate::memory::Memory;
use crate::silicon::{CpuState, Program};

const TABLES: &[&[Fault]] = &[
    enumeration::FAULTS,
    registers::FAULTS,
    counting::FAULTS,
    overflow::FAULTS,
    filter::FAULTS,
    state::FAULTS,
    versions::FAULTS,
    amd::FAULTS,
    records::FAULTS,
];

#[derive(Debug)]
pub struct Fault {
    pub name: &'static str,
    /// The built-in profile of a CPU on which it shows.
    pub profile: &'static str,
    /// What the hypervisor gets wrong.
    pub summary: &'static str,
    pub(crate) hooks: Hooks,
}

impl Fault {
    pub fn all() -> impl Iterator<Item = &'static Self> + Clone {
        TABLES.iter().copied().flatten()
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        Self::all().find(|fault| fault.name == name)
    }
}

macro_rules! hooks {
    ($($(#[$doc:meta])* $name:ident: $kind:ty,)*) => {
        /// The places at which a fault can step in.
        #[derive(Debug)]
        pub(crate) struct Hooks { $($(#[$doc])* pub $name: Option<$kind>,)* }

        impl Hooks {
            pub const NONE: Self = Self { $($name: None,)* };
        }
    };
}

hooks! {
    /// Spoils a PMU that has just been reset: its state, or the rules for its registers.
    reset: fn(&mut Vpmu),
    /// Spoils what the guest reads in a leaf.
    cpuid: fn(&Vpmu, LeafId, &mut Registers),
    /// Spoils a counter's program, after every write.
    program: fn(&Vpmu, Counter, &mut Program),
    /// Spoils the status or the request for an interrupt.
    overflow: fn(&mut Vpmu, Overflow),
    /// Spoils a PMU while its vCPU is off the host CPU.
    pause: fn(&mut Vpmu, Pause),
    /// Leaks between the vCPU that ran last and the one that runs next.
    switch: fn(&mut Vpmu, &mut Vpmu),
    /// Spoils KVM_GET_MSR_INDEX_LIST.
    listed: fn(&mut Vec<Msr>),
    /// The answer to KVM_PMU_CAP_DISABLE once there is a vCPU.
    late_disable: Errno,
    // Each of the rest takes the place of the correct function.
    read: fn(&mut Vpmu, Access) -> Option<u64>,
    write: fn(&mut Vpmu, Access, u64) -> bool,
    rdpmc: fn(&mut Vpmu, Rdpmc) -> Option<u64>,
    emulated: fn(&mut Vpmu, Emulated),
    transfer: fn(&mut Vpmu, Transfer),
    sample: fn(&mut Vpmu, &mut Memory, CpuState),
    interrupt: fn(&mut Vpmu, &mut Apic),
    set_cpuid: fn(&mut Vpmu, &Pmu) -> bool,
    install_filter: Install,
    apply_filter: fn(&mut Vpmu, Option<Arc<EventFilter>>),
    allows: fn(&Vpmu, &EventFilter, Counter) -> bool,
}

type Install = fn(&mut Option<EventFilter>, EventFilter, Vendor) -> Errno;
