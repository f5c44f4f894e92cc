//! The report on a captured console, whose log says what its image was made of.

use anyhow::{Context, Result, ensure};
use pmucheck_guest::x86::image::log::Log;
use pmucheck_profiles::{Comparison, Pmu};

use super::contents::name;
use super::machine::check_version;
use super::{ImageOptions, SurveyedMachine, replay};
use crate::result::{AskedAndOffered, BackendKind, ProfileFacts, Report};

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
    let options = ImageOptions::of(log)?;
    let (contents, mut machine) = (options.contents()?, SurveyedMachine::of(log)?);
    let fields = if contents.pmu.exists() { agreeing_fields(&contents.pmu, &machine.pmu)? } else { Vec::new() };
    ensure!(log.passed(name::AGREEMENT) != Some(false), "the image stopped, since the CPU contradicts its profile");
    let cut = "the log ends in this case: the machine hung or was reset, or the capture is cut off";
    let choice = options.choice();
    let mut results = replay(&contents, &choice, log, machine.environment, cut)?;
    let mut plan = contents.plan(machine.environment);
    plan.add_unchecked([options.profile()?.unknown_bits(), machine.unchecked(&contents.pmu)].concat());
    let needs_pmu = results.list.iter().any(|result| result.needs_pmu);
    results.gaps.extend(plan.gaps_in(&choice, needs_pmu));
    if machine.environment.is_kvm && contents.pmu.exists() {
        machine.host.pmu_mode = contents.pmu_mode;
    }
    let (profile, plan) =
        (ProfileFacts { name: options.name, fields, ..ProfileFacts::default() }, contents.plan(machine.environment));
    let report = results.into_report(BackendKind::Image, machine.host, profile, &plan, &choice);
    Ok(Report { interrupted: !log.is_whole(), rerun: options.rerun, ..report })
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
    // No CPU enumerates its legacy LBRs, so it is for the cases to say whether the profile has them right.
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
