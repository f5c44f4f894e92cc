//! How the backend `kvm` scales from one job to two. It repeats a payload that needs no PMU, so any /dev/kvm will do.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use pmucheck::backend::kvm;
use pmucheck::plan::Choice;
use pmucheck::result::Status;
use pmucheck::run::run_one;
use pmucheck_cases::Tier;
use pmucheck_profiles::Profile;

const VCPUS: u32 = 1_000;

fn main() -> Result<()> {
    let backend = kvm::open(Some(&Profile::load("none")?))?;
    let (plan, runners) = (&backend.plan, backend.runners().context("no /dev/kvm")?);
    ensure!(runners.most_jobs() >= 2, "this needs two cores");
    let variant = plan.select(&Choice::new(["disabled.no_pmu"], Tier::Quick)).remove(0);
    let payload = plan.payload(&variant).map_err(anyhow::Error::msg)?;
    let interrupted = AtomicBool::new(false);
    let seconds = |jobs| {
        let (started, taken) = (Instant::now(), AtomicU32::new(0));
        let work = |job| {
            let mut runner = runners.start(job, plan, &interrupted).unwrap();
            while taken.fetch_add(1, Ordering::Relaxed) < VCPUS {
                assert_eq!(run_one(runner.as_mut(), plan, &variant, &payload).unwrap().status, Status::Pass);
            }
        };
        std::thread::scope(|scope| (0..jobs).for_each(|job| drop(scope.spawn(move || work(job)))));
        started.elapsed().as_secs_f64()
    };
    let [one, two] = [1, 2].map(|jobs| (0..3).map(|_| seconds(jobs)).fold(f64::MAX, f64::min));
    println!("{VCPUS} vCPUs, best of 3: one job {one:.2} s, two jobs {two:.2} s, {:.2}x", one / two);
    Ok(())
}
