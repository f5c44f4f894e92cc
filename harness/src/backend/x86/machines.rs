//! Runs a plan on machines that give every variant a fresh vCPU, one machine to a job.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use anyhow::{Result, anyhow};
use pmucheck_cases::Title;
use pmucheck_guest::x86::{Payload, Platform};
use pmucheck_machine::{Machine, driver};

use super::{Item, Plan};
use crate::backend::kernel_log::KernelLog;
use crate::backend::{Backend, Explanation, Facts, Outcome, Request};
use crate::choice::Choice;
use crate::result::{BackendKind, CaseResult, Host, Status};

pub trait Machines: Send + Sync {
    /// How many jobs can run without disturbing each other.
    fn most_jobs(&self) -> usize;

    /// The machine for job number `job`. It is made, used and dropped on that job's thread.
    fn start(&self, job: usize) -> Result<Box<dyn Machine>>;

    /// Whether the host has taken counters away since `platform` was probed.
    fn lost_counters(&self, _machine: &mut dyn Machine, _platform: &Platform) -> bool {
        false
    }
}

/// The backends `kvm` and `model`.
pub struct OnMachines {
    pub name: BackendKind,
    pub host: Host,
    pub plan: Plan,
    /// What no run here can show, whatever it selects.
    pub not_verified: Vec<String>,
    /// `None` where the plan has an obstacle.
    pub machines: Option<Box<dyn Machines>>,
    pub watches_kernel_log: bool,
}

/// A job's unit of work. The first to need a payload builds it, and it is dropped with the last chunk that has it.
struct Chunk {
    payload: Arc<OnceLock<Result<Payload, String>>>,
    items: Vec<(usize, Item)>,
}

#[derive(Default)]
struct Finished {
    results: Vec<(usize, CaseResult)>,
    not_verified: BTreeSet<String>,
}

impl Backend for OnMachines {
    fn facts(&self) -> Facts {
        Facts { name: self.name, host: self.host.clone(), profile_fields: self.plan.profile_fields() }
    }

    fn list(&self, choice: &Choice) -> Vec<(Title, String)> {
        self.plan.list(choice)
    }

    fn explain(&self, id: &str) -> Result<Explanation, String> {
        self.plan.explain(id)
    }

    fn run(&self, request: &Request) -> Result<Outcome> {
        const CHUNK: usize = 32;
        let mut outcome = Outcome::default();
        let items = self.plan.items(request.choice);
        request.progress.set_length(items.len() as u64);
        let mut chunks = Vec::new();
        for batch in self.plan.batches(items) {
            let (title, payload) = (batch.items[0].1.variant.case.title, Arc::default());
            outcome.claims.entry(title.to_string()).or_insert_with(|| title.claim().to_owned());
            chunks.extend(
                batch.items.chunks(CHUNK).map(|items| Chunk { payload: Arc::clone(&payload), items: items.to_vec() }),
            );
        }

        let most_jobs = self.machines.as_ref().map_or(1, |machines| machines.most_jobs());
        let jobs = request.jobs.unwrap_or(most_jobs).min(most_jobs).min(chunks.len());
        let log = self.watches_kernel_log.then(KernelLog::from_now);
        let queue = Mutex::new(chunks.into_iter());
        let next = || queue.lock().expect("no job panics with the queue locked").next();
        let finished: Result<Vec<_>> = thread::scope(|scope| {
            let workers: Vec<_> = (0..jobs).map(|job| scope.spawn(move || self.work(job, request, next))).collect();
            workers.into_iter().map(|worker| worker.join().map_err(|_| anyhow!("a job panicked"))?).collect()
        });

        let mut results = Vec::new();
        for job in finished? {
            results.extend(job.results);
            outcome.not_verified.extend(job.not_verified);
        }
        results.sort_unstable_by_key(|(position, _)| *position);
        outcome.results = results.into_iter().map(|(_, result)| result).collect();
        outcome.not_verified.extend(self.not_verified.iter().cloned().chain(self.plan.withheld()));
        outcome.not_verified.extend(self.plan.events_not_verified());
        if let Some(log) = log {
            outcome.add_kernel_log(log);
        }
        Ok(outcome)
    }
}

impl OnMachines {
    fn work(&self, job: usize, request: &Request, next: impl Fn() -> Option<Chunk>) -> Result<Finished> {
        let mut machine = self.machines.as_ref().map(|machines| machines.start(job)).transpose()?;
        let mut finished = Finished::default();
        while let Some(Chunk { payload, items }) = next() {
            if request.interrupted.load(Ordering::Relaxed) {
                break;
            }
            let payload = payload.get_or_init(|| self.plan.payload(&items[0].1.variant));
            for (position, item) in items.iter().take_while(|_| !request.interrupted.load(Ordering::Relaxed)) {
                let result = match (payload, &mut machine) {
                    (Ok(payload), Some(machine)) => self.run_one(machine.as_mut(), item, payload),
                    (Ok(_), None) => {
                        self.plan.blank_result(item).cut_short(Status::Error, "the backend has no machine")
                    }
                    (Err(reason), _) => self.plan.blank_result(item).cut_short(Status::Skip, reason),
                };
                finished.results.push((*position, result));
            }
            finished.not_verified.extend(payload.iter().flat_map(|payload| payload.expectations.not_verified.clone()));
            request.progress.inc(items.len() as u64);
        }
        Ok(finished)
    }

    fn run_one(&self, machine: &mut dyn Machine, item: &Item, payload: &Payload) -> CaseResult {
        let result = match driver::run(machine, payload, &item.variant.claimed(&self.plan.base)) {
            Ok(run) => self.plan.judge(item, payload, &run),
            Err(error) => self.plan.blank_result(item).cut_short(Status::Error, format!("{error:#}")),
        };
        let mut lost_counters =
            || self.machines.iter().any(|machines| machines.lost_counters(machine, &self.plan.platform));
        if result.status == Status::Fail && lost_counters() {
            return result
                .cut_short(Status::Error, "the host took counters away during the run, so the misses prove nothing");
        }
        result
    }
}
