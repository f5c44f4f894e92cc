//! The backend `model`: the built-in reference CPU.

use std::collections::BTreeMap;

use anyhow::Result;
use pmucheck_machine::Machine;
use pmucheck_model::{Model, Options};
use pmucheck_profiles::{Pmu, Profile};

use super::x86::{Machines, OnMachines, Plan};
use crate::result::{BackendKind, Host};

pub const DEFAULT_CPU: &str = "all-events";

struct Models {
    cpu: Pmu,
    options: Options,
}

impl Machines for Models {
    fn most_jobs(&self) -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }

    fn start(&self, _job: usize) -> Result<Box<dyn Machine>> {
        Ok(Box::new(Model::new(&self.cpu, self.options)))
    }
}

/// A model of `cpu`, whose guests are given `profile`.
pub fn open(cpu: &Pmu, profile: Option<&Profile>, options: Options) -> OnMachines {
    let mut facts = BTreeMap::new();
    facts.extend(options.fault.map(|fault| ("seeded fault".to_owned(), fault.name.to_string())));
    facts.extend(options.noise.map(|seed| ("noise seed".to_owned(), seed.to_string())));
    OnMachines {
        name: BackendKind::Model,
        host: Host { facts, ..Host::with_cpu(cpu) },
        plan: Plan::new(Model::new(cpu, options).platform(), profile),
        not_verified: Vec::new(),
        machines: Some(Box::new(Models { cpu: cpu.clone(), options })),
        watches_kernel_log: false,
    }
}

/// Plans that between them have a payload for every x86 case, each with its profile's name. They are for showing
/// cases, not for running them: they offer nested virtualization, which the model lacks.
pub fn showcases() -> impl Iterator<Item = (&'static str, Plan)> {
    [DEFAULT_CPU, "zen5", "ice-lake-sp", "haswell", "knights-landing", "k10", "none"].into_iter().map(|name| {
        let profile = Profile::load(name).expect("it is built in");
        let mut platform = Model::new(profile.x86().expect("it is for x86"), Options::default()).platform();
        platform.services.nested = true;
        (name, Plan::new(platform, None))
    })
}
