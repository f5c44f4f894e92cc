//! Profiles: a PMU with a name and a source, and its TOML.

mod events;
mod power;
mod sections;
mod table;
mod values;
pub(crate) mod x86;

use std::collections::BTreeMap;

use self::table::Table;
use crate::cpuid::{LeafId, Registers};
use crate::power::Pmu as PowerPmu;
use crate::{Pmu, Result, Vendor};

/// The names and texts of the files in `profiles/`.
pub(crate) const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/built_in.rs"));

const FORMAT: u32 = 1;
const HEADER: [&str; 5] = ["format", "name", "description", "source", "inferred"];
const MAX_PROFILE_BYTES: usize = 1 << 20;

/// A PMU of any architecture.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AnyPmu {
    X86(Pmu),
    Power(PowerPmu),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub name: String,
    pub description: String,
    /// Where the values come from.
    pub source: String,
    /// What the source does not settle, and what was assumed in its place.
    pub inferred: Vec<String>,
    pub pmu: AnyPmu,
    pub(crate) uninterpreted: x86::Uninterpreted,
}

impl Profile {
    pub fn built_in_names() -> impl Iterator<Item = &'static str> + Clone {
        BUILT_IN.iter().map(|(name, _)| *name)
    }

    pub fn is_built_in(&self) -> bool {
        BUILT_IN
            .iter()
            .any(|(name, text)| *name == self.name && Self::from_toml(name, text).is_ok_and(|it| it == *self))
    }

    /// Reads a profile, which is called `name` unless it names itself.
    pub fn from_toml(name: &str, text: &str) -> Result<Self> {
        if text.len() > MAX_PROFILE_BYTES {
            refuse!("larger than the limit of {} MiB for a profile", MAX_PROFILE_BYTES >> 20);
        }
        let document = Table::parse(text)?;
        match document.get::<u32>("format")? {
            Some(FORMAT) => {}
            Some(other) => {
                let message = format!("format {other} is unknown to this pmucheck, which reads format {FORMAT}");
                return Err(document.mistake("format", message));
            }
            None => refuse!("not a profile: it does not start with `format = {FORMAT}`"),
        }
        let (pmu, uninterpreted) = match document.table("power")? {
            Some(section) => {
                document.allow(&[&HEADER[..], &["power"]].concat())?;
                (AnyPmu::Power(PowerPmu::read(&section)?), Default::default())
            }
            None => x86::read(&document, &HEADER).map(|(pmu, uninterpreted)| (AnyPmu::X86(pmu), uninterpreted))?,
        };
        Ok(Self {
            name: document.get("name")?.unwrap_or_else(|| name.to_owned()),
            description: document.get("description")?.unwrap_or_default(),
            source: document.get("source")?.unwrap_or_default(),
            inferred: document.get("inferred")?.unwrap_or_default(),
            pmu,
            uninterpreted,
        })
    }

    /// The text that [`Self::from_toml`] reads. The name is left to the file.
    pub fn to_toml(&self) -> String {
        let quoted = |text: &String| toml::Value::from(text.as_str());
        let (description, source) = (quoted(&self.description), quoted(&self.source));
        let mut text = format!("format = {FORMAT}\ndescription = {description}\nsource = {source}\n");
        if !self.inferred.is_empty() {
            let lines: String = self.inferred.iter().map(|note| format!("    {},\n", quoted(note))).collect();
            text += &format!("inferred = [\n{lines}]\n");
        }
        match &self.pmu {
            AnyPmu::X86(pmu) => text + &x86::write(pmu, &self.uninterpreted),
            AnyPmu::Power(pmu) => text + &pmu.to_toml(),
        }
    }

    /// The PMU, for a caller that can use no other architecture's.
    pub fn x86(&self) -> Result<&Pmu> {
        let AnyPmu::X86(pmu) = &self.pmu else { refuse!("{} is not an x86 profile", self.name) };
        Ok(pmu)
    }

    pub fn power(&self) -> Result<&PowerPmu> {
        let AnyPmu::Power(pmu) = &self.pmu else { refuse!("{} is not a POWER profile", self.name) };
        Ok(pmu)
    }

    /// What this profile asks of a CPU of `vendor`, unless it is for another. One without a PMU suits either vendor.
    pub fn pmu_for(&self, vendor: Vendor) -> Option<Pmu> {
        let pmu = self.x86().ok()?;
        if pmu.vendor == vendor { Some(pmu.clone()) } else { (!pmu.exists()).then(|| Pmu { vendor, ..Pmu::default() }) }
    }

    /// Each field of the PMU, named by its key, and its value.
    pub fn rows(&self) -> Vec<(String, String)> {
        match &self.pmu {
            AnyPmu::X86(pmu) => pmu.rows().into_iter().chain(events::rows(pmu)).collect(),
            AnyPmu::Power(pmu) => pmu.rows(),
        }
    }

    /// The PMU's own leaves as the described CPU answers them, with the bits that pmucheck does not interpret.
    pub fn raw_leaves(&self) -> BTreeMap<LeafId, Registers> {
        self.x86().map(|pmu| x86::raw_leaves(pmu, &self.uninterpreted)).unwrap_or_default()
    }
}
