//! Who made a CPU, and which model it is.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    #[default]
    #[serde(alias = "Intel", alias = "INTEL", alias = "GenuineIntel")]
    Intel,
    #[serde(alias = "Amd", alias = "AMD", alias = "AuthenticAMD")]
    #[strum(to_string = "AMD")]
    Amd,
}

/// CPUID.1:EAX.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Signature(pub u32);

impl Signature {
    pub const fn new(family: u32, model: u32, stepping: u32) -> Self {
        let extended_family = family.saturating_sub(0xf);
        Self(extended_family << 20 | model >> 4 << 16 | (family - extended_family) << 8 | (model & 0xf) << 4 | stepping)
    }

    pub const fn family(self) -> u32 {
        let base = self.0 >> 8 & 0xf;
        if base == 0xf { base + (self.0 >> 20 & 0xff) } else { base }
    }

    pub const fn model(self) -> u32 {
        let extended = if self.family() >= 6 { self.0 >> 16 & 0xf } else { 0 };
        extended << 4 | self.0 >> 4 & 0xf
    }

    pub const fn stepping(self) -> u32 {
        self.0 & 0xf
    }

    /// For one of AMD's CPUs. Zen 3 and Zen 4 share family 19h.
    pub(crate) const fn is_zen4_or_later(self) -> bool {
        matches!((self.family(), self.model()), (0x19, 0x10..=0x1f | 0x60..=0xaf) | (0x1a.., _))
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "family {:#x}, model {:#x}, stepping {}", self.family(), self.model(), self.stepping())
    }
}
