//! What `pmucheck image` was asked for. The image prints it, so that its log can be judged with nothing else.

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use pmucheck_cases::Tier;
use pmucheck_guest::PmuMode;
use pmucheck_guest::x86::image::log::Log;
use pmucheck_profiles::{Comparison, Pmu, Profile};
use serde::{Deserialize, Serialize};

use super::machine::check_version;
use super::{Machine, Suite, VERSION, name};
use crate::choice::Choice;
use crate::result::{AskedAndOffered, BackendKind, ProfileFacts, Report, SCHEMA, Selection};

const RECORD: &str = "recipe";

#[derive(Serialize, Deserialize)]
pub struct Recipe {
    name: String,
    /// As TOML.
    profile: String,
    filters: Vec<String>,
    pmu_mode: Option<PmuMode>,
    /// The command that makes the image, less its filters.
    rerun: String,
}

impl Recipe {
    pub fn new(mut profile: Profile, filters: Vec<String>, pmu_mode: Option<PmuMode>, rerun: String) -> Self {
        // The serial line is slow.
        (profile.description, profile.source, profile.inferred) = Default::default();
        Self { profile: profile.to_toml(), name: profile.name, filters, pmu_mode, rerun }
    }

    pub fn suite(&self) -> Result<Suite> {
        let profile = Profile::from_toml(&self.name, &self.profile)?;
        Ok(Suite { pmu_mode: self.pmu_mode, ..Suite::new(profile.x86()?, &Choice::new(&self.filters, Tier::Quick)) })
    }

    /// In Base64, since a console may change white space, and `profile import` would take TOML for a profile.
    pub(super) fn to_record(&self) -> String {
        let json = serde_json::to_vec(self).expect("it holds only strings");
        let lines = json.chunks(54).map(|bytes| BASE64_STANDARD.encode(bytes));
        Vec::from_iter([RECORD.to_owned()].into_iter().chain(lines)).join("\n")
    }

    fn of(log: &Log) -> Result<Self> {
        match log.record(&[RECORD]) {
            Some(words) => Ok(serde_json::from_slice(&BASE64_STANDARD.decode(words.concat())?)?),
            None if log.is_whole() => bail!(
                "its image had no profile, and so ran no case. `pmucheck profile import` makes a profile of this log"
            ),
            None => bail!("it is cut off before the first case"),
        }
    }
}

/// `text` without escape sequences and control characters, which are the console's.
pub fn without_escapes(text: &str) -> String {
    // Line by line, or a stray escape could swallow all that follows.
    text.split_inclusive('\n').map(|line| anstream::adapter::strip_str(line.trim_end()).to_string() + "\n").collect()
}

/// A report for each boot in a captured console. There is none if `text` is no such log.
pub fn reports_in(text: &str) -> Result<Vec<Report>> {
    let text = without_escapes(text);
    let logs = Log::all_in(&text)?;
    let one = |(log, number)| match logs.len() {
        1 => report(log),
        boots => report(log).with_context(|| format!("boot {number} of {boots}")),
    };
    logs.iter().zip(1..).map(one).collect()
}

fn report(log: &Log) -> Result<Report> {
    check_version(log)?;
    let recipe = Recipe::of(log)?;
    let (suite, mut machine) = (recipe.suite()?, Machine::of(log)?);
    let fields = if suite.pmu.exists() { agreeing_fields(&suite.pmu, &machine.pmu)? } else { Vec::new() };
    ensure!(log.held(name::AGREEMENT) != Some(false), "the image stopped, since the CPU contradicts its profile");
    let cut = "the log ends in this case: the machine hung or was reset, or the capture is cut off";
    let outcome = suite.judge(log, &machine, cut)?;
    machine.host.pmu_mode = recipe.pmu_mode.filter(|_| machine.setting.is_kvm && suite.pmu.exists());
    Ok(Report {
        schema: SCHEMA,
        pmucheck: VERSION.to_owned(),
        backend: BackendKind::Image,
        host: machine.host,
        profile: ProfileFacts { name: recipe.name, fields },
        selection: Selection { filters: recipe.filters, tier: Tier::Quick.name().to_owned(), ..Selection::default() },
        interrupted: !log.is_whole(),
        seconds: 0.0,
        rerun: recipe.rerun,
        rerun_tail: String::new(),
        not_verified: outcome.not_verified.into_iter().collect(),
        kernel_warnings: Vec::new(),
        claims: outcome.claims,
        results: outcome.results,
    })
}

/// The profile's fields beside the CPU's. The cases also check that what a profile lacks is absent, so it is an error
/// if they differ either way.
fn agreeing_fields(asked: &Pmu, found: &Pmu) -> Result<Vec<AskedAndOffered>> {
    const NEXT: &str = "`pmucheck profile import` makes a profile that fits from this log";
    ensure!(
        asked.vendor == found.vendor,
        "its CPU is {}'s, and the image's profile {}'s. {NEXT}",
        found.vendor,
        asked.vendor
    );
    ensure!(found.exists(), "its CPU has no PMU, which contradicts the image's profile ({})", asked.summary());
    let rows = asked.compare(found);
    let is_open = |field: &str| field == "cpu.stepping" || field.starts_with("cpu.") && asked.signature.0 == 0;
    // No CPU enumerates its legacy branch records, so it is for the cases to say whether the profile has them right.
    let is_open = |field: &str| is_open(field) || field.starts_with("legacy_lbr.");
    let differing = rows.iter().filter(|row| row.asked != row.offered && !is_open(&row.field));
    let lines: String = differing
        .map(|Comparison { field, asked, offered }| {
            format!("\n  {field}: {asked} in the profile, {offered} on the CPU")
        })
        .collect();
    ensure!(lines.is_empty(), "its CPU contradicts the image's profile:{lines}\n{NEXT}");
    Ok(rows.into_iter().map(AskedAndOffered::from).collect())
}
