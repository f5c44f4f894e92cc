//! Runs x86 payloads on a [`Machine`], for the backends `kvm` and `model`.

use anyhow::{Result, bail};
use pmucheck_cases::{Payload, Target, Variant, x86};
use pmucheck_guest::Run;
use pmucheck_guest::x86::Platform;
use pmucheck_machine::{Machine, driver};

use crate::plan::Plan;
use crate::run::Runner;

/// Whether the host has taken counters away since the platform was probed.
type LostCounters = fn(&mut dyn Machine, &Platform) -> bool;

struct OnMachine<'a, M> {
    machine: M,
    target: &'a x86::Target,
    lost_counters: LostCounters,
}

pub fn runner<'a>(
    machine: impl Machine + 'a,
    plan: &'a Plan,
    lost_counters: LostCounters,
) -> Result<Box<dyn Runner + 'a>> {
    let Target::X86(target) = &plan.target else { bail!("this backend runs only x86 guests") };
    Ok(Box::new(OnMachine { machine, target, lost_counters }))
}

impl<M: Machine> Runner for OnMachine<'_, M> {
    fn run(&mut self, variant: &Variant, payload: &Payload) -> Result<Result<Run, String>> {
        let Payload::X86(payload) = payload else { bail!("this backend runs only x86 guests") };
        Ok(driver::run(&mut self.machine, payload, &variant.claimed(&self.target.base))
            .map_err(|error| format!("{error:#}")))
    }

    fn disturbance(&mut self) -> Option<&'static str> {
        (self.lost_counters)(&mut self.machine, &self.target.platform)
            .then_some("the host took counters away during the run, so the misses prove nothing")
    }
}
