//! What two runs must share for one to be the other's baseline.

use std::fmt;

use pmucheck_cases::Tier;
use pmucheck_guest::PmuMode;
use serde::{Deserialize, Serialize};

use crate::result::{BackendKind, Host, Report};

/// The built-in profile that has no PMU. A baseline knows a profile only by its name.
const PROFILE_WITHOUT_PMU: &str = "none";

/// What decides which variants exist and what they should give. The kernel is left out: it is what a gate tests.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Setup {
    pub backend: BackendKind,
    pub cpu: String,
    pub pmu_mode: Option<PmuMode>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lab: bool,
    pub profile: String,
    pub tier: String,
}

impl Setup {
    pub fn new(backend: BackendKind, host: &Host, profile: &str, tier: &str) -> Self {
        let (profile, tier) = (profile.to_owned(), tier.to_owned());
        Self { backend, cpu: host.cpu.clone(), pmu_mode: host.pmu_mode, lab: host.lab, profile, tier }
    }

    pub fn of(report: &Report) -> Self {
        Self::new(report.backend, &report.host, &report.profile.name, &report.selection.tier)
    }

    /// A boot image has only the quick tier and the selftest, but release 0.1.0 named the tier that was asked for.
    pub(super) fn as_it_ran(&self) -> Self {
        let boots_image = matches!(self.backend, BackendKind::Qemu | BackendKind::Command | BackendKind::Image);
        let is_quick = boots_image && self.tier != Tier::Selftest.name();
        Self { tier: if is_quick { Tier::Quick.name().to_owned() } else { self.tier.clone() }, ..self.clone() }
    }

    /// Whether this is `recorded` with its PMU gone. That is a regression, and must not pass for an unknown host.
    pub(super) fn has_lost_pmu_of(&self, recorded: &Self) -> bool {
        let mut restored = self.clone();
        restored.pmu_mode = self.pmu_mode.or(recorded.pmu_mode);
        if self.profile == PROFILE_WITHOUT_PMU {
            restored.profile.clone_from(&recorded.profile);
        }
        restored == *recorded
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "backend {}, CPU {}{}", self.backend, self.cpu, if self.lab { " in the lab" } else { "" })?;
        if let Some(mode) = self.pmu_mode.map(PmuMode::name) {
            write!(f, ", {mode} PMU")?;
        }
        write!(f, ", profile {}, tier {}", self.profile, self.tier)
    }
}
