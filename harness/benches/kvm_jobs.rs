//! How the backend `kvm` scales from one job to two. It repeats a payload that needs no PMU, so any /dev/kvm will do.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use pmucheck::backend::kvm;
use pmucheck::choice::Choice;
use pmucheck::result::Status;
use pmucheck_cases::Tier;
use pmucheck_machine::driver;
use pmucheck_profiles::Profile;

const VCPUS: u32 = 1_000;

fn main() -> Result<()> {
    let backend = kvm::open(Some(&Profile::load("none")?))?;
    let (plan, machines) = (&backend.plan, backend.machines.as_ref().context("no /dev/kvm")?);
    ensure!(machines.most_jobs() >= 2, "this needs two cores");
    let item = plan.items(&Choice::new(["disabled.no_pmu"], Tier::Quick)).remove(0);
    let payload = plan.payload(&item.variant).map_err(anyhow::Error::msg)?;
    let seconds = |jobs| {
        let (started, taken) = (Instant::now(), AtomicU32::new(0));
        let work = |job| {
            let mut machine = machines.start(job).unwrap();
            while taken.fetch_add(1, Ordering::Relaxed) < VCPUS {
                let run = driver::run(machine.as_mut(), &payload, &plan.base).unwrap();
                assert_eq!(plan.judge(&item, &payload, &run).status, Status::Pass);
            }
        };
        std::thread::scope(|scope| (0..jobs).for_each(|job| drop(scope.spawn(move || work(job)))));
        started.elapsed().as_secs_f64()
    };
    let [one, two] = [1, 2].map(|jobs| (0..3).map(|_| seconds(jobs)).fold(f64::MAX, f64::min));
    println!("{VCPUS} vCPUs, best of 3: one job {one:.2} s, two jobs {two:.2} s, {:.2}x", one / two);
    Ok(())
}
