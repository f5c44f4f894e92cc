//! Recognised ways in which KVM misses an expectation.

use pmucheck_profiles::Vendor;
use serde::{Deserialize, Serialize};

/// How KVM backs a guest's counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PmuMode {
    PerfBased,
    Mediated,
}

impl PmuMode {
    pub const ALL: [Self; 2] = [Self::PerfBased, Self::Mediated];

    pub const fn name(self) -> &'static str {
        match self {
            Self::PerfBased => "perf-based",
            Self::Mediated => "mediated",
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Bug {
    pub id: &'static str,
    /// What KVM does, and where in its source.
    pub summary: &'static str,
    pub status: BugStatus,
}

#[derive(Debug, PartialEq, Eq)]
pub enum BugStatus {
    /// Still a failure; the message names the fix.
    Fixed { kernel: &'static str, commit: &'static str },
    /// A VMM's, and so a failure whatever the kernel.
    InVmm { vmm: &'static str, commit: &'static str },
    /// The newest KVM has this bug.
    Open(Scope),
    /// The newest KVM departs from the architecture on purpose.
    Deliberate(Scope),
}

/// The hosts on which the newest KVM is recorded to behave so. `None` stands for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope {
    pub vendor: Option<Vendor>,
    pub mode: Option<PmuMode>,
}

impl Scope {
    pub const EVERYWHERE: Self = Self { vendor: None, mode: None };
    pub const INTEL: Self = Self { vendor: Some(Vendor::Intel), mode: None };
    pub const AMD: Self = Self { vendor: Some(Vendor::Amd), mode: None };

    pub const fn in_mode(self, mode: PmuMode) -> Self {
        Self { mode: Some(mode), ..self }
    }
}

impl Bug {
    /// Whether this bug makes a miss `known` on such a KVM host.
    pub fn is_known_on(&self, vendor: Vendor, mode: PmuMode) -> bool {
        match self.status {
            BugStatus::Fixed { .. } | BugStatus::InVmm { .. } => false,
            BugStatus::Open(scope) | BugStatus::Deliberate(scope) => {
                scope.vendor.is_none_or(|only| only == vendor) && scope.mode.is_none_or(|only| only == mode)
            }
        }
    }
}
