//! The backend `command`: the boot image under any VMM that prints its serial port. The backend `qemu` builds on it.

use std::ffi::OsString;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pmucheck_cases::Target;
use pmucheck_cases::x86::EventList;
use pmucheck_guest::PmuMode;
use pmucheck_guest::x86::Platform;
use pmucheck_guest::x86::image::log::{self, Log};
use pmucheck_profiles::Profile;

use super::image::{self, Contents, SurveyedMachine};
use super::vmm::{Session, Stop, Vmm};
use crate::plan::{Choice, Plan};
use crate::result::{BackendKind, Status};
use crate::run::{Backend, Boot, Execution, Request, Results};

/// What `read` makes of the one boot in `session`.
fn read_log<T>(vmm: &Vmm, session: &Session, read: impl FnOnce(&Log) -> Result<T>) -> Result<T> {
    let text = image::without_escapes(&session.serial);
    let result = Log::all_in(&text).and_then(|logs| {
        read(logs.first().context(
            "the image printed nothing. The VMM must boot an ELF file by PVH or Multiboot, with 64 MiB of memory, \
             and print the serial port 0x3f8 on standard output",
        )?)
    });
    result.with_context(|| match session.stop {
        Stop::TimedOut => format!("{} was stopped after {} s (--time-limit)", vmm.name(), vmm.time_limit.as_secs()),
        _ => format!("cannot use the log from {}", vmm.name()),
    })
}

/// The cases on whatever a VMM gives its guest.
#[derive(Clone)]
pub struct UnderVmm {
    pub vmm: Vmm,
    pub machine: SurveyedMachine,
    pub contents: Contents,
    /// Compares the profile with what the guest is given.
    comparison: Plan,
}

pub fn open(
    words: &[OsString],
    time_limit: Duration,
    profile: Option<&Profile>,
    pmu_mode: Option<PmuMode>,
    interrupted: &AtomicBool,
) -> Result<Backend> {
    let mut under_vmm = UnderVmm::survey(words.to_vec(), time_limit, profile, interrupted)?;
    under_vmm.contents.pmu_mode = pmu_mode;
    if under_vmm.machine.environment.is_kvm && under_vmm.machine.pmu.exists() {
        under_vmm.machine.host.pmu_mode = pmu_mode;
    }
    Ok(under_vmm.backend(BackendKind::Command, under_vmm.clone()))
}

impl UnderVmm {
    /// Boots the VMM with the command line `words` once, to see what a guest is given.
    pub fn survey(
        words: Vec<OsString>,
        time_limit: Duration,
        profile: Option<&Profile>,
        interrupted: &AtomicBool,
    ) -> Result<Self> {
        let vmm = Vmm { words, time_limit, is_last_line: log::is_last_line };
        let session = vmm.boot(&image::of_survey(), interrupted)?;
        ensure!(session.stop != Stop::Interrupted, "interrupted");
        let machine = read_log(&vmm, &session, SurveyedMachine::of)?;
        let mut comparison = Plan::x86(Platform::bare(machine.pmu.clone()), profile);
        // A profile cannot narrow what the VMM gives, so the cases run on all of that, unless it asks for no PMU at all.
        let pmu = match &comparison.target {
            Target::X86(target) if !target.base.exists() => target.base.clone(),
            Target::X86(target) => target.platform.offer.clone(),
            Target::Power(_) => unreachable!("the plan is for x86"),
        };
        comparison.add_unchecked(machine.unchecked(&pmu));
        Ok(Self { contents: Contents::new(&pmu), vmm, machine, comparison })
    }

    pub fn backend(&self, kind: BackendKind, boot: impl Boot + 'static) -> Backend {
        let own = self.contents.plan(self.machine.environment);
        let plan =
            Plan { target: own.target, crafts_cpuid: own.crafts_cpuid, kernel: own.kernel, ..self.comparison.clone() };
        let execution =
            if plan.obstacle.is_some() { Execution::Impossible } else { Execution::InOneBoot(Box::new(boot)) };
        let watches_kernel_log = self.machine.environment.is_kvm || self.contents.kvm.is_some();
        Backend { kind, host: self.machine.host.clone(), plan, watches_kernel_log, execution }
    }

    /// The results in a boot of the image of `contents` and `choice`.
    pub fn replay(&self, contents: &Contents, choice: &Choice, session: &Session) -> Result<Results> {
        let cut = match session.stop {
            Stop::TimedOut => "the guest did not finish within --time-limit and was stopped",
            Stop::Interrupted => "the run was interrupted",
            Stop::Exited | Stop::Finished => "the VMM ended in this case, as it does after a triple fault",
        };
        read_log(&self.vmm, session, |log| {
            let machine = SurveyedMachine::of(log)?;
            ensure!(
                (&machine.pmu, machine.environment) == (&self.machine.pmu, self.machine.environment),
                "the guest's CPU differs from one boot to the next. On a hybrid CPU, pin the VMM to one kind of core"
            );
            let results = image::replay(contents, choice, log, machine.environment, cut)?;
            let shows_the_cut = results.list.iter().any(|result| result.status == Status::Error);
            ensure!(log.is_whole() || shows_the_cut, "it is cut off after the last case");
            Ok(results)
        })
    }

    /// Whether `results` has cases that wanted a PMU, and the VMM gives its guest none.
    pub fn lacks_pmu_for(&self, results: &Results) -> bool {
        !self.machine.pmu.exists() && results.list.iter().any(|result| result.needs_pmu)
    }
}

impl Boot for UnderVmm {
    fn add_events(&mut self, events: EventList) {
        self.contents.events = Some(events);
    }

    fn run(&self, request: &Request) -> Result<Results> {
        let image = self.contents.image_for(self.machine.environment, &request.choice);
        let session = self.vmm.boot(&image, &request.interrupted)?;
        let mut results = match self.replay(&self.contents, &request.choice, &session) {
            Err(_) if request.is_interrupted() => Results::default(),
            replayed => replayed?,
        };
        if self.lacks_pmu_for(&results) {
            let name = self.vmm.name();
            results.not_verified.insert(format!("anything that needs a PMU: {name} gives its guest no PMU"));
        }
        Ok(results)
    }
}
