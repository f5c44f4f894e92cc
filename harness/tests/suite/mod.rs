//! A tier of cases on the model. Each payload is built once, and can then run under any fault or seed.

use std::collections::HashMap;
use std::rc::Rc;

use pmucheck_cases::x86::{Case, Variant};
use pmucheck_cases::{Tier, Title};
use pmucheck_guest::x86::protocol::Ending;
use pmucheck_guest::x86::{Capacity, Payload};
use pmucheck_machine::driver;
use pmucheck_model::{Model, Options};
use pmucheck_profiles::{Pmu, Profile};

pub enum Outcome {
    Skip,
    Pass,
    Fail(String),
    /// A run reports this as an error, which is no verdict on a hypervisor.
    TimedOut,
}

/// A case's variants, with their ids.
pub type Variants = Rc<[(String, Variant)]>;

/// The cases of one tier on one CPU.
pub struct Suite {
    tier: Tier,
    cpu: Pmu,
    variants: HashMap<Title, Variants>,
    /// By all that a payload depends on: its case, its form, the PMU that it sees, and the counters that are free.
    payloads: HashMap<(Title, bool, Pmu, Capacity), Option<Payload>>,
}

impl Suite {
    pub fn new(profile: &str, tier: Tier) -> Self {
        let cpu = Profile::load(profile).unwrap().x86().unwrap().clone();
        Self { tier, cpu, variants: HashMap::new(), payloads: HashMap::new() }
    }

    pub fn model(&self, options: Options) -> Model {
        Model::new(&self.cpu, options)
    }

    pub fn variants(&mut self, model: &Model, case: &'static Case) -> Variants {
        let with_id = |variant: Variant| (format!("{}.{}", case.title, variant.name()), variant);
        let list = || case.variants(&model.platform().offer, self.tier).into_iter().map(with_id).collect();
        self.variants.entry(case.title).or_insert_with(list).clone()
    }

    pub fn run(&mut self, model: &mut Model, (id, variant): &(String, Variant)) -> Outcome {
        let platform = model.platform();
        let key = (variant.case.title, variant.emulated, variant.view(&platform.offer, &platform), platform.at_once);
        let build = |(_, _, view, _): &(_, _, Pmu, _)| variant.payload(view, &platform).ok();
        let Some(payload) = self.payloads.entry(key).or_insert_with_key(build) else { return Outcome::Skip };
        let run = driver::run(model, payload, &variant.claimed(&platform.offer));
        let run = run.unwrap_or_else(|error| panic!("{id}: {error:#}"));
        match run.ending {
            Ending::Finished { misses, .. } => misses.first().map_or(Outcome::Pass, |&miss| {
                let missed = &payload.expectations.list[miss as usize];
                let seen = missed.shown.value(missed.reading.of(&run.observations));
                Outcome::Fail(format!("{}: wanted {}, seen {seen}", missed.subject, missed.wanted_in_words()))
            }),
            Ending::Exception { vector, address } => {
                Outcome::Fail(format!("exception {vector} at {}", payload.describe(address)))
            }
            Ending::Crashed(how) => Outcome::Fail(how),
            Ending::TimedOut => Outcome::TimedOut,
        }
    }
}

/// At most `most` of a case's crafted variants, evenly spread.
pub fn sample(variants: &Variants, most: usize) -> impl Iterator<Item = &(String, Variant)> {
    // An odd step does not fall into the rhythm of a matrix.
    let step = variants.len().div_ceil(most) | 1;
    variants.iter().filter(|(_, variant)| variant.is_crafted()).step_by(step)
}
