//! POWER guests: each payload boots in a `pseries` machine of its own under QEMU.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pmucheck_cases::power::{Variant, variants};
use pmucheck_cases::{Tier, Title};
use pmucheck_guest::power::{Guest, Payload, Run};
use pmucheck_profiles::power::Pmu;

use super::kernel_log::KernelLog;
use super::vmm::{self, Ending, Limits};
use super::{Backend, Explanation, Facts, Outcome, Request};
use crate::choice::Choice;
use crate::result::{BackendKind, CaseResult, Host, Status};
use crate::verdict::Recognition;

const PROGRAM: &str = "qemu-system-ppc64";
/// Asks for no speculation workaround, since TCG has none and a host may lack some.
const MACHINE: &str = "pseries,cap-cfpc=broken,cap-sbbc=broken,cap-ibs=broken,cap-ccf-assist=off";
/// Ties TCG's clock, and so its cycle counters, to the instructions run. Results then repeat exactly.
const REPEATABLE_TIME: [&str; 2] = ["-icount", "shift=0,sleep=off"];
const EMULATED: &str = "KVM and POWER hardware: TCG emulated the PMU. On a POWER host, run with `-- -accel kvm`";
const TIME_LIMIT: Duration = Duration::from_secs(30);

pub struct Qemu {
    pmu: Pmu,
    accelerator: String,
    arguments: Vec<OsString>,
}

impl Qemu {
    /// `extra` goes to QEMU after our own arguments, and so overrides them.
    pub fn new(pmu: &Pmu, extra: &[OsString]) -> Result<Self> {
        let mut arguments = [&vmm::QEMU_SERIAL_ONLY[..], &["-M", MACHINE, "-cpu", &pmu.cpu, "-m", "256"]].concat();
        let accelerator = match vmm::qemu_accelerator(extra)? {
            None => {
                let default = if cfg!(target_arch = "powerpc64") { "kvm" } else { "tcg" };
                arguments.extend(["-accel", default]);
                default.to_owned()
            }
            Some(chosen) => chosen,
        };
        if accelerator == "tcg" {
            arguments.extend(REPEATABLE_TIME);
        }
        let arguments = arguments.into_iter().map(OsString::from).chain(extra.to_vec()).collect();
        Ok(Self { pmu: pmu.clone(), accelerator, arguments })
    }

    /// The payload's results, or how the guest came to an early end.
    pub fn boot(&self, payload: &Payload, interrupted: &AtomicBool) -> Result<Result<Run, String>> {
        let mut image = tempfile::NamedTempFile::new().context("cannot create a temporary file")?;
        image.write_all(&payload.image).context("cannot write the payload")?;
        let limits = Limits { time: TIME_LIMIT, interrupted, is_last_line: &Payload::is_last_line };
        let session = vmm::run(Command::new(PROGRAM).args(&self.arguments).arg("-bios").arg(image.path()), limits)?;
        Ok(match session.ending {
            Ending::Finished | Ending::Exited => payload.read(&session.serial),
            Ending::TimedOut => Err("the guest did not finish in time".to_owned()),
            Ending::Interrupted => bail!("interrupted"),
        })
    }

    /// Boots an empty payload, so that a QEMU which cannot run any case is one error and not a failure of each.
    fn check_machine(&self, interrupted: &AtomicBool) -> Result<()> {
        let run = self.boot(&Guest::new(None).finish().map_err(|reason| anyhow!(reason))?, interrupted)?;
        let seen = run.map_err(|reason| anyhow!("{PROGRAM} cannot run an empty payload: {reason}"))?.processor_version;
        let (seen, wanted) = (seen >> 16, u32::from(self.pmu.processor_version));
        ensure!(seen == wanted, "QEMU's CPU has the processor version {seen:#x}, and the profile is for {wanted:#x}");
        Ok(())
    }

    fn run_one(&self, variant: Variant, interrupted: &AtomicBool) -> CaseResult {
        let result = CaseResult::new(variant.id(), true);
        let payload = match variant.payload(&self.pmu, None) {
            Ok(payload) => payload,
            Err(reason) => return result.cut_short(Status::Skip, reason),
        };
        match self.boot(&payload, interrupted) {
            Ok(Ok(run)) => result.judged(&payload.expectations, &run.observations, Recognition::None),
            Ok(Err(early_end)) => result.cut_short(Status::Fail, early_end),
            Err(error) => result.cut_short(Status::Error, format!("{error:#}")),
        }
    }

    fn run_all(&self, chosen: &[Variant], request: &Request) -> Vec<CaseResult> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let mut results = vec![None; chosen.len()];
        let queue = Mutex::new(chosen.iter().zip(&mut results));
        let next = || queue.lock().expect("no job panics with the queue locked").next();
        let work = || {
            while let Some((&variant, place)) = next() {
                let result = self.run_one(variant, request.interrupted);
                if request.interrupted.load(Ordering::Relaxed) {
                    return;
                }
                *place = Some(result);
                request.progress.inc(1);
            }
        };
        thread::scope(|scope| {
            for _ in 0..request.jobs.unwrap_or(cores).min(cores) {
                scope.spawn(work);
            }
        });
        results.into_iter().flatten().collect()
    }
}

/// Nothing is crafted on POWER, so the tiers are alike. That of x86's selftest has only variants asked for by id.
fn chosen(choice: &Choice) -> impl Iterator<Item = Variant> {
    variants().filter(|variant| {
        let case = variant.title.to_string();
        let as_a_whole = choice.tier != Tier::Selftest && choice.has_whole(&case);
        (as_a_whole || choice.variants_named(&case).any(|name| name == variant.name))
            && choice.is_in_shard(&variant.id())
    })
}

impl Backend for Qemu {
    fn facts(&self) -> Facts {
        let mut facts = BTreeMap::from([("accelerator".to_owned(), self.accelerator.clone())]);
        // If QEMU is missing, `run` says so.
        facts.extend(vmm::version(PROGRAM).ok().map(|version| ("qemu".to_owned(), version)));
        if self.accelerator == "kvm" {
            facts.insert("kernel".to_owned(), rustix::system::uname().release().to_string_lossy().into_owned());
        }
        // The accelerator is part of the CPU's name, so that a baseline of TCG's faults never excuses KVM.
        let cpu = format!("{}-{}", self.pmu.cpu, self.accelerator);
        Facts { name: BackendKind::Qemu, host: Host { cpu, facts, ..Host::default() }, profile_fields: Vec::new() }
    }

    fn list(&self, choice: &Choice) -> Vec<(Title, String)> {
        chosen(choice).map(|variant| (variant.title, variant.id())).collect()
    }

    fn explain(&self, id: &str) -> Result<Explanation, String> {
        let payload =
            variants().find(|variant| variant.id() == id).ok_or("does not exist")?.payload(&self.pmu, None)?;
        Ok(Explanation { listing: payload.listing(), expectations: payload.expectations })
    }

    fn run(&self, request: &Request) -> Result<Outcome> {
        let chosen: Vec<_> = chosen(request.choice).collect();
        request.progress.set_length(chosen.len() as u64);
        let mut outcome = Outcome::default();
        let log = (self.accelerator == "kvm").then(KernelLog::from_now);
        match self.check_machine(request.interrupted) {
            Err(_) if request.interrupted.load(Ordering::Relaxed) => return Ok(outcome),
            checked => checked?,
        }
        outcome.results = self.run_all(&chosen, request);
        outcome.claims = chosen.iter().map(|it| (it.title.to_string(), it.title.claim().to_owned())).collect();
        match log {
            Some(log) => outcome.add_kernel_log(log),
            None => outcome.not_verified.extend([EMULATED.to_owned()]),
        }
        Ok(outcome)
    }
}
