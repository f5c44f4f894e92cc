//! The variants of a POWER case.

use pmucheck_guest::power::{Guest, StuckBits};
use pmucheck_profiles::power::Pmu;

/// Where POWER cases run.
#[derive(Clone)]
pub struct Target {
    pub pmu: Pmu,
    /// A seeded fault that goes into every payload.
    pub fault: Option<StuckBits>,
}

pub type Build = fn(&Pmu, &mut Guest);
/// The name and the function of each variant.
pub type Variants = Vec<(&'static str, Build)>;

/// A case's function builds its only variant, or else returns its variants.
pub struct Definition(pub Variants);

impl From<Build> for Definition {
    fn from(build: Build) -> Self {
        Self(vec![("base", build)])
    }
}

impl From<fn() -> Variants> for Definition {
    fn from(variants: fn() -> Variants) -> Self {
        Self(variants())
    }
}
