//! A tier of cases on the model, through the plan and the judge that users get. Each payload is built once, and can
//! then run under any fault or seed.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;

use pmucheck::backend::model;
use pmucheck::judge;
use pmucheck::plan::Choice;
use pmucheck::result::CaseResult;
use pmucheck::run::{Backend, Runner, run_one};
use pmucheck_cases::{Case, Payload, PayloadKey, Target, Tier, Variant};
use pmucheck_guest::x86::Capacity;
use pmucheck_model::Options;
use pmucheck_profiles::{Pmu, Profile};

/// The cases of one tier on one CPU.
pub struct Suite {
    tier: Tier,
    cpu: Pmu,
    variants: HashMap<String, Rc<[Variant]>>,
    /// Noise changes how many counters are free, and so the payloads.
    payloads: HashMap<(PayloadKey, Capacity), Result<Payload, pmucheck::plan::NoPayload>>,
}

impl Suite {
    pub fn new(profile: &str, tier: Tier) -> Self {
        let cpu = Profile::load(profile).unwrap().x86().unwrap().clone();
        Self { tier, cpu, variants: HashMap::new(), payloads: HashMap::new() }
    }

    pub fn model(&self, options: Options) -> Backend {
        model::open(&self.cpu, None, options)
    }

    pub fn variants(&mut self, model: &Backend, case: &'static Case) -> Rc<[Variant]> {
        let select = |id: &String| model.plan.select(&Choice::new([id], self.tier)).into();
        self.variants.entry(case.to_string()).or_insert_with_key(select).clone()
    }

    pub fn run(&mut self, (model, runner): &mut Started, variant: &Variant) -> CaseResult {
        let Target::X86(target) = &model.plan.target else { unreachable!("the model is an x86 CPU") };
        let key = (variant.payload_key(&model.plan.target), target.platform.at_once);
        match self.payloads.entry(key).or_insert_with(|| model.plan.payload(variant)) {
            Ok(payload) => run_one(runner.as_mut(), &model.plan, variant, payload).unwrap(),
            Err(why) => judge::without_run(variant, why.status(), why.to_string()),
        }
    }
}

pub type Started<'a> = (&'a Backend, Box<dyn Runner + 'a>);

pub fn start(model: &Backend) -> Started<'_> {
    static NEVER_INTERRUPTED: AtomicBool = AtomicBool::new(false);
    (model, model.runners().unwrap().start(0, &model.plan, &NEVER_INTERRUPTED).unwrap())
}

/// Why a variant did not pass.
pub fn cause(result: &CaseResult) -> String {
    let miss = result.misses.first().map(|miss| format!("{}: wanted {}, saw {}", miss.subject, miss.wanted, miss.seen));
    result.reason.clone().or(miss).unwrap_or_default()
}

/// At most `most` of a case's crafted variants, evenly spread.
pub fn sample(variants: &[Variant], most: usize) -> impl Iterator<Item = &Variant> {
    // An odd step does not fall into the rhythm of a matrix.
    let step = variants.len().div_ceil(most) | 1;
    variants.iter().filter(|variant| variant.is_crafted()).step_by(step)
}
