//! What `pmucheck image` was asked for. The image prints it, so that its log can be judged with nothing else.

use anyhow::{Result, bail};
use base64::prelude::*;
use pmucheck_cases::Tier;
use pmucheck_cases::x86::EventList;
use pmucheck_guest::PmuMode;
use pmucheck_guest::x86::image::Serial;
use pmucheck_guest::x86::image::log::Log;
use pmucheck_profiles::{EventFile, Profile};
use serde::{Deserialize, Serialize};

use super::Contents;
use crate::plan::Choice;

const RECORD: &str = "recipe";

#[derive(Serialize, Deserialize)]
pub struct ImageOptions {
    pub(super) name: String,
    /// As TOML.
    profile: String,
    filters: Vec<String>,
    pmu_mode: Option<PmuMode>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub events: Option<EventFile>,
    /// The command that makes the image, less its filters.
    pub(super) rerun: String,
}

impl ImageOptions {
    pub fn new(mut profile: Profile, filters: Vec<String>, pmu_mode: Option<PmuMode>, rerun: String) -> Self {
        // The serial line is slow.
        (profile.description, profile.source, profile.inferred) = Default::default();
        Self { profile: profile.to_toml(), name: profile.name, filters, pmu_mode, events: None, rerun }
    }

    pub(super) fn profile(&self) -> Result<Profile> {
        Ok(Profile::from_toml(&self.name, &self.profile)?)
    }

    pub fn contents(&self) -> Result<Contents> {
        let profile = self.profile()?;
        let events = self.events.clone().map(EventList::new);
        Ok(Contents { pmu_mode: self.pmu_mode, events, ..Contents::new(profile.x86()?) })
    }

    pub fn choice(&self) -> Choice {
        Choice::new(&self.filters, Tier::Quick)
    }

    pub fn image(&self, serial: Serial) -> Result<Vec<u8>> {
        Ok(self.contents()?.image_for_any_machine(serial, &self.choice(), &self.to_record()))
    }

    /// In Base64, since a console may change white space, and `profile import` would take TOML for a profile.
    pub(super) fn to_record(&self) -> String {
        let json = serde_json::to_vec(self).expect("it holds only strings");
        let lines = json.chunks(54).map(|bytes| BASE64_STANDARD.encode(bytes));
        Vec::from_iter([RECORD.to_owned()].into_iter().chain(lines)).join("\n")
    }

    pub(super) fn of(log: &Log) -> Result<Self> {
        match log.record(&[RECORD]) {
            Some(words) => Ok(serde_json::from_slice(&BASE64_STANDARD.decode(words.concat())?)?),
            None if log.is_whole() => bail!(
                "its image had no profile, and so ran no case. `pmucheck profile import` makes a profile of this log"
            ),
            None => bail!("it is cut off before the first case"),
        }
    }
}
