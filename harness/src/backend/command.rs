//! The backend `command`: the boot image under any VMM that prints its serial port. The backend `qemu` builds on it.

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pmucheck_cases::Title;
use pmucheck_guest::PmuMode;
use pmucheck_guest::x86::Platform;
use pmucheck_guest::x86::image::log::{self, Log};
use pmucheck_profiles::Profile;
use tempfile::NamedTempFile;

use super::image::{self, Machine, Suite};
use super::kernel_log::KernelLog;
use super::vmm::{self, Ending, Limits, Session};
use super::x86::Plan;
use super::{Backend, Explanation, Facts, Outcome, Request};
use crate::choice::Choice;
use crate::result::{BackendKind, Status};

/// Stands for the image's path in a VMM's command line.
pub const IMAGE: &str = "{image}";

/// A command line that boots [`IMAGE`] and prints COM1.
pub struct Vmm {
    /// The program, then its arguments.
    pub words: Vec<OsString>,
    /// For each boot.
    pub time_limit: Duration,
}

impl Vmm {
    pub fn name(&self) -> impl std::fmt::Display {
        self.words[0].display()
    }

    pub fn command(&self, image: &Path) -> Command {
        let with_path = |word: &OsString| match word.to_str() {
            Some(word) => word.replace(IMAGE, &image.to_string_lossy()).into(),
            None => word.clone(),
        };
        let mut command = Command::new(&self.words[0]);
        command.args(self.words[1..].iter().map(with_path));
        command
    }

    pub fn limits<'a>(&self, interrupted: &'a AtomicBool) -> Limits<'a> {
        Limits { time: self.time_limit, interrupted, is_last_line: &log::is_last_line }
    }

    fn boot(&self, image: &[u8], interrupted: &AtomicBool) -> Result<Session> {
        vmm::run(&mut self.command(as_file(image)?.path()), self.limits(interrupted))
    }

    /// What `read` makes of the one boot in `session`.
    fn read<T>(&self, session: &Session, read: impl FnOnce(&Log) -> Result<T>) -> Result<T> {
        let text = image::without_escapes(&session.serial);
        let outcome = Log::all_in(&text).and_then(|logs| {
            read(logs.first().context(
                "the image printed nothing. The VMM must boot an ELF file by PVH or Multiboot, with 64 MiB of memory, \
                 and print the serial port 0x3f8 on standard output",
            )?)
        });
        outcome.with_context(|| match session.ending {
            Ending::TimedOut => {
                format!("{} was stopped after {} s (--time-limit)", self.name(), self.time_limit.as_secs())
            }
            _ => format!("cannot use the log from {}", self.name()),
        })
    }

    pub fn survey(&self, interrupted: &AtomicBool) -> Result<Machine> {
        let session = self.boot(&image::of_survey(), interrupted)?;
        if session.ending == Ending::Interrupted {
            bail!("interrupted");
        }
        self.read(&session, Machine::of)
    }
}

pub fn as_file(image: &[u8]) -> Result<NamedTempFile> {
    let mut file = NamedTempFile::with_suffix(".elf").context("cannot create a temporary file")?;
    file.write_all(image).context("cannot write the image")?;
    Ok(file)
}

/// The cases on whatever a VMM gives its guest.
pub struct UnderVmm {
    pub vmm: Vmm,
    pub machine: Machine,
    pub pmu_mode: Option<PmuMode>,
    /// What /dev/kvm offers, where the VMM is known to use it.
    pub kvm: Option<Platform>,
    /// Compares the profile with what the guest is given.
    comparison: Plan,
}

impl UnderVmm {
    pub fn new(vmm: Vmm, mut machine: Machine, profile: Option<&Profile>, pmu_mode: Option<PmuMode>) -> Self {
        machine.host.pmu_mode = pmu_mode.filter(|_| machine.setting.is_kvm && machine.pmu.exists());
        let comparison = Plan::new(Platform::bare(machine.pmu.clone()), profile);
        Self { vmm, machine, pmu_mode, kvm: None, comparison }
    }

    /// A profile cannot narrow what the VMM gives, so the cases run on all of that, unless it asks for no PMU at all.
    pub fn suite(&self, choice: &Choice) -> Suite {
        let base = &self.comparison.base;
        let pmu = if base.exists() { &self.machine.pmu } else { base };
        Suite { pmu_mode: self.pmu_mode, kvm: self.kvm.clone(), ..Suite::new(pmu, choice) }
    }

    /// Whether the profile is another vendor's, so that nothing runs.
    pub fn is_blocked(&self) -> bool {
        self.comparison.obstacle.is_some()
    }

    /// The results in a boot of `suite`'s image.
    pub fn judge(&self, suite: &Suite, session: &Session) -> Result<Outcome> {
        let cut = match session.ending {
            Ending::TimedOut => "the guest did not finish within --time-limit and was stopped",
            Ending::Interrupted => "the run was interrupted",
            Ending::Exited | Ending::Finished => "the VMM ended in this case, as it does after a triple fault",
        };
        self.vmm.read(session, |log| {
            let machine = Machine::of(log)?;
            if (&machine.pmu, machine.setting) != (&self.machine.pmu, self.machine.setting) {
                bail!("the guest's CPU differs from one boot to the next. On a hybrid CPU, pin the VMM to one kind of core");
            }
            let outcome = suite.judge(log, &machine, cut)?;
            let shows_the_cut = outcome.results.iter().any(|result| result.status == Status::Error);
            ensure!(log.is_whole() || shows_the_cut, "it is cut off after the last case");
            Ok(outcome)
        })
    }

    fn run_cases(&self, request: &Request) -> Result<Outcome> {
        let suite = self.suite(request.choice);
        if let Some(obstacle) = &self.comparison.obstacle {
            let plan = suite.plan(self.machine.setting);
            let skip = |item| plan.blank_result(item).cut_short(Status::Skip, obstacle);
            return Ok(Outcome { results: plan.items(&suite.choice).iter().map(skip).collect(), ..Outcome::default() });
        }
        let session = self.vmm.boot(&suite.image_for(&self.machine), request.interrupted)?;
        match self.judge(&suite, &session) {
            Err(_) if request.interrupted.load(Ordering::Relaxed) => Ok(Outcome::default()),
            judged => judged,
        }
    }

    /// Runs the cases, and then `more`.
    pub fn run_and(&self, request: &Request, more: impl FnOnce(&mut Outcome) -> Result<()>) -> Result<Outcome> {
        let log = (self.machine.setting.is_kvm || self.kvm.is_some()).then(KernelLog::from_now);
        let mut outcome = self.run_cases(request)?;
        more(&mut outcome)?;
        outcome.not_verified.extend(self.comparison.withheld());
        if !self.machine.pmu.exists() && outcome.results.iter().any(|result| result.needs_pmu) {
            outcome
                .not_verified
                .insert(format!("anything that needs a PMU: {} gives its guest no PMU", self.vmm.name()));
        }
        if let Some(log) = log {
            outcome.add_kernel_log(log);
        }
        Ok(outcome)
    }
}

impl Backend for UnderVmm {
    fn facts(&self) -> Facts {
        let profile_fields = self.comparison.profile_fields();
        Facts { name: BackendKind::Command, host: self.machine.host.clone(), profile_fields }
    }

    fn list(&self, choice: &Choice) -> Vec<(Title, String)> {
        let suite = self.suite(choice);
        suite.plan(self.machine.setting).list(&suite.choice)
    }

    fn explain(&self, id: &str) -> Result<Explanation, String> {
        self.suite(&Choice::new([id], pmucheck_cases::Tier::Quick)).plan(self.machine.setting).explain(id)
    }

    fn run(&self, request: &Request) -> Result<Outcome> {
        self.run_and(request, |_| Ok(()))
    }
}
