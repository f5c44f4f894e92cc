//! The backend `model`: the built-in reference CPU.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use pmucheck_model::{Model, Options};
use pmucheck_profiles::{Pmu, Profile};

use super::capacity::{self, Probed, Testimony};
use crate::plan::Plan;
use crate::result::{BackendKind, Host};
use crate::run::{Backend, Execution, Runner, Runners};
use pmucheck_guest::x86::Platform;

pub const DEFAULT_CPU: &str = "all-events";

struct Models {
    cpu: Pmu,
    options: Options,
}

impl Runners for Models {
    fn start<'a>(&'a self, _: usize, plan: &'a Plan, _: &AtomicBool) -> Result<Box<dyn Runner + 'a>> {
        super::machine::runner(Model::new(&self.cpu, self.options), plan, |_, _| false)
    }
}

/// A model of `cpu`, whose guests are given `profile`.
pub fn open(cpu: &Pmu, profile: Option<&Profile>, options: Options) -> Backend {
    let mut facts = BTreeMap::new();
    facts.extend(options.fault.map(|fault| ("seeded fault".to_owned(), fault.name.to_string())));
    facts.extend(options.noise.map(|seed| ("noise seed".to_owned(), seed.to_string())));
    let mut model = Model::new(cpu, options);
    let platform = model.platform();
    let host = Testimony { perf: Some(platform.at_once), has_watchdog: false };
    let Probed { at_once, gap } = capacity::probe(&mut model, &platform, |_| host);
    let mut plan = Plan::x86(Platform { at_once, ..platform }, profile);
    plan.gaps.extend(gap);
    Backend {
        kind: BackendKind::Model,
        host: Host { facts, ..Host::with_cpu(cpu) },
        plan,
        execution: Execution::Separate(Box::new(Models { cpu: cpu.clone(), options })),
        watches_kernel_log: false,
    }
}

/// Plans that between them have a payload for every x86 case and a symptom of every bug, each with its profile's name.
/// They are for showing cases, not for running them: they offer nested virtualization, which the model lacks.
pub fn showcases() -> impl Iterator<Item = (&'static str, Plan)> {
    let own =
        [DEFAULT_CPU, "zen5", "ice-lake-sp", "haswell", "knights-landing", "k10", "none"].map(|name| (name, false));
    let platform = |name, foreign_vmm| {
        let profile = Profile::load(name).expect("it is built in");
        let mut platform = Model::new(profile.x86().expect("it is for x86"), Options::default()).platform();
        (platform.services.nested, platform.foreign_vmm) = (true, foreign_vmm);
        platform
    };
    let whole = own.into_iter().chain([("zen4", true), (DEFAULT_CPU, true)]);
    let whole = whole.map(move |(name, foreign_vmm)| (name, platform(name, foreign_vmm)));
    let without_core_extension = std::iter::once_with(move || {
        let mut platform = platform("zen5", true);
        platform.offer.amd.core_extension = false;
        ("zen5, less PerfCtrExtCore", platform)
    });
    whole.chain(without_core_extension).map(|(name, platform)| (name, Plan::x86(platform, None)))
}
