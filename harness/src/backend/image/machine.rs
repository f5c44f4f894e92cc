//! The machine on which an image has run, as its log describes it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use pmucheck_guest::x86::image::log::{self, Log};
use pmucheck_guest::x86::image::survey::{HYPERVISOR_LEAF, MachineFact};
use pmucheck_profiles::{Dump, Pmu, Unchecked};

use super::{Environment, VERSION};
use crate::result::Host;

#[derive(Clone)]
pub struct SurveyedMachine {
    /// What its CPUID claims. On AMD that is no PMU if it claims only the legacy counters and none of them works.
    pub pmu: Pmu,
    pub environment: Environment,
    pub host: Host,
    /// The bits of its leaves that `pmu` has no field for.
    unknown_bits: Vec<Unchecked>,
}

/// Refuses the log of another release, whose cases may have expected other things.
pub(super) fn check_version(log: &Log) -> Result<()> {
    let version = log.record(&[log::BEGIN]).context("it is cut off in its first line")?.join(" ");
    ensure!(version == VERSION, "its image is from pmucheck {version}, and this is {VERSION}: use that one to read it");
    Ok(())
}

impl SurveyedMachine {
    pub fn of(log: &Log) -> Result<Self> {
        const CUT_OFF: &str = "it is cut off before the first case";
        check_version(log)?;
        let dump = log.record(&[log::CPU]).context(CUT_OFF)?;
        let profile = Dump::parse(&dump.join(" "))?.cores.swap_remove(0).profile;
        let yes = |fact: MachineFact| log.passed(fact.name()) == Some(true);
        for (fact, premise) in MachineFact::ALL {
            ensure!(log.passed(fact.name()).is_some() || premise.is_some_and(|premise| !yes(premise)), CUT_OFF);
        }
        let (environment, mut pmu) = (Environment::of(yes), profile.x86()?.clone());
        if !pmu.is_intel()
            && !pmu.amd.core_extension
            && !pmu.has_global_registers()
            && !yes(MachineFact::LegacyCounters)
        {
            pmu = Pmu { vendor: pmu.vendor, signature: pmu.signature, ..Pmu::default() };
        }

        let unknown_bits = profile.unknown_bits();
        let mut host = Host { lab: yes(MachineFact::Lab) || crate::backend::is_in_lab(), ..Host::with_cpu(&pmu) };
        let hypervisor = match environment {
            Environment { is_kvm: true, .. } => "kvm".to_owned(),
            Environment { has_hypervisor: true, .. } => hypervisor_name(dump).unwrap_or("unnamed".to_owned()),
            _ => "none".to_owned(),
        };
        // So that a baseline of one hypervisor's faults never excuses another, or silicon.
        host.cpu.extend(environment.has_hypervisor.then(|| format!("-{hypervisor}")));
        host.facts = BTreeMap::from([
            ("hypervisor".to_owned(), hypervisor),
            ("guest cpu".to_owned(), profile.description),
            ("guest pmu".to_owned(), pmu.summary()),
        ]);
        Ok(Self { pmu, environment, host, unknown_bits })
    }

    /// What it enumerates and no case checks, where the cases take its PMU for `assumed`.
    pub fn unchecked(&self, assumed: &Pmu) -> Vec<Unchecked> {
        if !assumed.exists() {
            return Vec::new();
        }
        let found = Pmu { defined_events: assumed.defined_events, ..self.pmu.clone() };
        [found.unknown(), self.unknown_bits.clone(), assumed.features_without_a_case()].concat()
    }
}

/// The letters of the hypervisor's signature, in lower case. TCG and some others say their name three times over.
fn hypervisor_name(dump: &[&str]) -> Option<String> {
    let leaf = dump.iter().position(|word| *word == format!("{HYPERVISOR_LEAF:#010x}"))?;
    let register = |word: &&str| u32::from_str_radix(word.split_once("=0x")?.1, 16).ok();
    let bytes = dump.get(leaf + 3..leaf + 6)?.iter().filter_map(register).flat_map(u32::to_le_bytes);
    let name: String =
        bytes.filter(u8::is_ascii_alphanumeric).map(|byte| char::from(byte.to_ascii_lowercase())).collect();
    (1..=name.len())
        .map(|length| &name[..length])
        .find(|start| start.repeat(name.len() / start.len()) == name)
        .map(Into::into)
}
