//! Where cases run.

pub mod command;
pub mod image;
mod kernel_log;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub mod kvm;
#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
#[path = "no_kvm.rs"]
pub mod kvm;
pub mod model;
pub mod power;
pub mod qemu;
pub mod vmm;
pub mod x86;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::Result;
use indicatif::ProgressBar;
use pmucheck_cases::Title;
use pmucheck_guest::Expectations;
use pmucheck_profiles::Pmu;

use self::kernel_log::KernelLog;
use crate::choice::Choice;
use crate::result::{AskedAndOffered, BackendKind, CaseResult, Host, ProfileFacts, Report, SCHEMA, Selection};

/// A place to run cases, already set up for one profile. No backend falls back to another.
pub trait Backend: Send + Sync {
    fn facts(&self) -> Facts;
    /// The ids that `choice` selects, in the order of a report, each with its case.
    fn list(&self, choice: &Choice) -> Vec<(Title, String)>;
    /// What the variant with this id would run, or the requirement that it does not meet.
    fn explain(&self, id: &str) -> Result<Explanation, String>;
    /// An `Err` means that the backend broke before any case could be tried.
    fn run(&self, request: &Request) -> Result<Outcome>;
}

pub struct Facts {
    pub name: BackendKind,
    pub host: Host,
    pub profile_fields: Vec<AskedAndOffered>,
}

pub struct Explanation {
    pub expectations: Expectations,
    pub listing: String,
}

pub struct Request<'a> {
    pub choice: &'a Choice,
    /// `None` leaves it to the backend.
    pub jobs: Option<usize>,
    /// Set by Ctrl-C or SIGTERM. The backend then returns what it has.
    pub interrupted: &'a AtomicBool,
    /// The backend sets its length and advances it.
    pub progress: &'a ProgressBar,
}

#[derive(Default)]
pub struct Outcome {
    pub results: Vec<CaseResult>,
    /// By `group.case`.
    pub claims: BTreeMap<String, String>,
    pub not_verified: BTreeSet<String>,
    pub kernel_warnings: Vec<String>,
}

impl Outcome {
    /// Takes in what the host's kernel has logged since `log` was opened.
    fn add_kernel_log(&mut self, log: Result<KernelLog>) {
        match log.and_then(KernelLog::new_warnings) {
            Ok(warnings) => self.kernel_warnings = warnings,
            Err(error) => self.not_verified.extend([format!("that the kernel logged no warning: {error:#}")]),
        }
    }
}

/// Carries out `request` and writes up what came of it. The caller adds how to rerun it.
pub fn report(backend: &dyn Backend, profile_name: &str, request: &Request) -> Result<Report> {
    let started = Instant::now();
    let (outcome, facts, choice) = (backend.run(request)?, backend.facts(), request.choice);
    Ok(Report {
        schema: SCHEMA,
        pmucheck: env!("CARGO_PKG_VERSION").to_owned(),
        backend: facts.name,
        host: facts.host,
        profile: ProfileFacts { name: profile_name.to_owned(), fields: facts.profile_fields },
        selection: Selection {
            filters: choice.filters.clone(),
            tier: choice.tier.name().to_owned(),
            shard: choice.shard,
            strict: false,
        },
        interrupted: request.interrupted.load(Ordering::Relaxed),
        seconds: started.elapsed().as_secs_f64(),
        rerun: String::new(),
        rerun_tail: String::new(),
        not_verified: outcome.not_verified.into_iter().collect(),
        kernel_warnings: outcome.kernel_warnings,
        claims: outcome.claims,
        results: outcome.results,
    })
}

/// A [`report`] on `choice`, with one job and nobody watching.
pub fn report_quietly(backend: &dyn Backend, profile_name: &str, choice: &Choice) -> Result<Report> {
    let request =
        Request { choice, jobs: Some(1), interrupted: &AtomicBool::new(false), progress: &ProgressBar::hidden() };
    report(backend, profile_name, &request)
}

impl Host {
    /// A host of which only the x86 CPU is known so far.
    pub fn with_cpu(cpu: &Pmu) -> Self {
        let vendor = if cpu.is_intel() { "intel" } else { "amd" };
        Self {
            cpu: format!("{vendor}-{:02x}-{:02x}", cpu.signature.family(), cpu.signature.model()),
            ..Self::default()
        }
    }
}

/// Whether this process runs inside the lab.
pub fn is_in_lab() -> bool {
    std::env::var_os("PMUCHECK_LAB").is_some()
}

/// What `doctor` prints.
pub struct Diagnosis {
    pub facts: Vec<(String, String)>,
    /// Each says what is lost and how to mend it.
    pub problems: Vec<String>,
    /// Whether guests can have a PMU that counts.
    pub is_usable: bool,
}
