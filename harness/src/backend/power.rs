//! POWER guests: each payload boots in a `pseries` machine of its own under QEMU.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use pmucheck_cases::{Payload, Target, Variant};
use pmucheck_guest::{Ending, Observations, Run, power};
use pmucheck_profiles::power::Pmu;

use super::vmm::{self, Accelerator, IMAGE, Stop, Vmm};
use crate::plan::Plan;
use crate::result::{BackendKind, Host};
use crate::run::{Backend, Execution, Runner, Runners};

const PROGRAM: &str = "qemu-system-ppc64";
/// Asks for no speculation workaround, since TCG has none and a host may lack some.
const MACHINE: &str = "pseries,cap-cfpc=broken,cap-sbbc=broken,cap-ibs=broken,cap-ccf-assist=off";
/// Ties TCG's clock, and so its cycle counters, to the instructions run. Results then repeat exactly.
const REPEATABLE_TIME: [&str; 2] = ["-icount", "shift=0,sleep=off"];
const EMULATED: &str = "KVM and POWER hardware: TCG emulated the PMU. On a POWER host, run with `-- -accel kvm`";
const TIME_LIMIT: Duration = Duration::from_secs(30);

struct Qemu {
    vmm: Vmm,
    processor_version: u32,
}

/// `extra` goes to QEMU after our own arguments, and so overrides them.
pub fn open(pmu: &Pmu, extra: &[OsString]) -> Result<Backend> {
    let chosen = vmm::qemu_accelerator(extra)?;
    let default = if cfg!(target_arch = "powerpc64") { Accelerator::Kvm } else { Accelerator::Tcg };
    let accelerator = chosen.clone().unwrap_or(default);
    let name = accelerator.to_string();
    let mut arguments =
        [&[PROGRAM], &vmm::QEMU_SERIAL_ONLY[..], &["-M", MACHINE, "-cpu", &pmu.cpu, "-m", "256"]].concat();
    if chosen.is_none() {
        arguments.extend(["-accel", &name]);
    }
    if accelerator == Accelerator::Tcg {
        arguments.extend(REPEATABLE_TIME);
    }
    let words = arguments.into_iter().map(OsString::from).chain(extra.to_vec()).chain(["-bios".into(), IMAGE.into()]);
    let vmm = Vmm { words: words.collect(), time_limit: TIME_LIMIT, is_last_line: power::Payload::is_last_line };

    let mut plan = Plan::new(Target::Power(pmucheck_cases::power::Target { pmu: pmu.clone(), fault: None }));
    let mut facts = BTreeMap::from([("accelerator".to_owned(), name.clone())]);
    // If QEMU is missing, a run says so.
    facts.extend(vmm::version(PROGRAM).ok().map(|version| ("qemu".to_owned(), version)));
    if accelerator == Accelerator::Kvm {
        facts.insert("kernel".to_owned(), rustix::system::uname().release().to_string_lossy().into_owned());
    } else {
        plan.not_verified.push(EMULATED.to_owned());
    }
    Ok(Backend {
        kind: BackendKind::Qemu,
        // The accelerator is part of the CPU's name, so that a baseline of TCG's faults never excuses KVM.
        host: Host { cpu: format!("{}-{name}", pmu.cpu), facts, ..Host::default() },
        plan,
        watches_kernel_log: accelerator == Accelerator::Kvm,
        execution: Execution::Separate(Box::new(Qemu { vmm, processor_version: pmu.processor_version.into() })),
    })
}

impl Runners for Qemu {
    /// Boots an empty payload first, so that a QEMU which cannot run any case is one error and not a failure of each.
    fn start<'a>(&'a self, _: usize, _: &Plan, interrupted: &'a AtomicBool) -> Result<Box<dyn Runner + 'a>> {
        let job = Job { vmm: &self.vmm, interrupted };
        let run = job.boot(&power::Guest::new(None).finish().map_err(|reason| anyhow!(reason))?)?;
        match run.ending {
            Ending::Finished(_) => {}
            Ending::Crashed(how) => bail!("{PROGRAM} cannot run an empty payload: {how}"),
            _ => bail!("{PROGRAM} cannot run an empty payload: the guest did not finish in time"),
        }
        let (seen, wanted) = (power::Payload::processor_version(&run.observations) >> 16, self.processor_version);
        ensure!(seen == wanted, "QEMU's CPU has the processor version {seen:#x}, and the profile is for {wanted:#x}");
        Ok(Box::new(job))
    }
}

struct Job<'a> {
    vmm: &'a Vmm,
    interrupted: &'a AtomicBool,
}

impl Job<'_> {
    fn boot(&self, payload: &power::Payload) -> Result<Run> {
        let session = self.vmm.boot(&payload.image, self.interrupted)?;
        match session.stop {
            Stop::Finished | Stop::Exited => Ok(payload.read(&session.serial)),
            Stop::TimedOut => Ok(Run { ending: Ending::TimedOut, observations: Observations::default() }),
            Stop::Interrupted => bail!("interrupted"),
        }
    }
}

impl Runner for Job<'_> {
    fn run(&mut self, _: &Variant, payload: &Payload) -> Result<Result<Run, String>> {
        let Payload::Power(payload) = payload else { bail!("{PROGRAM} runs only POWER guests") };
        Ok(self.boot(payload).map_err(|error| format!("{error:#}")))
    }
}

#[test]
fn a_time_out_is_an_error_and_not_a_failure() {
    use crate::{plan::Choice, result::Status, run::run_one};

    let plan = open(pmucheck_profiles::Profile::load("power9").unwrap().power().unwrap(), &[]).unwrap().plan;
    let variant = plan.select(&Choice::new(["state"], pmucheck_cases::Tier::Quick)).remove(0);
    let vmm = &Vmm { words: vec!["sleep".into(), "60".into()], time_limit: Duration::ZERO, is_last_line: |_| false };
    let mut job = Job { vmm, interrupted: &AtomicBool::new(false) };
    let result = run_one(&mut job, &plan, &variant, &plan.payload(&variant).unwrap()).unwrap();
    assert_eq!(result.status, Status::Error);
    assert!(result.reason.unwrap().contains("did not finish in time"));
}
