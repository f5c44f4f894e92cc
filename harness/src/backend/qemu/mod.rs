//! The backend `qemu` for x86: the boot image under QEMU's CPU models, and a migration.

mod migration;

use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use pmucheck_cases::Title;
use pmucheck_guest::x86::image::log::PAUSED;
use pmucheck_profiles::Profile;

use self::migration::Migration;
use super::command::{IMAGE, UnderVmm, Vmm, as_file};
use super::image::Suite;
use super::{Backend, Explanation, Facts, Outcome, Request, kvm, vmm};
use crate::choice::Choice;
use crate::result::{BackendKind, Status};

const PROGRAM: &str = "qemu-system-x86_64";
/// The one case whose host step QEMU carries out.
const MIGRATION_CASE: &str = "state.registers_survive_migration.base";
const HOW_TO_GET_A_PMU: &str =
    "QEMU's PMU: it needs `-- -accel kvm -cpu MODEL,pmu=on` and a host that has one (`pmucheck doctor`)";

pub struct Qemu(UnderVmm);

/// `extra` goes to QEMU after our own arguments, and so overrides them.
pub fn command_line(extra: &[OsString], time_limit: Duration) -> Vmm {
    let own = [&[PROGRAM], &vmm::QEMU_SERIAL_ONLY[..], &["-m", "64", "-kernel", IMAGE]].concat();
    Vmm { words: own.into_iter().map(OsString::from).chain(extra.to_vec()).collect(), time_limit }
}

impl Qemu {
    /// Boots once, to see what a guest is given.
    pub fn open(
        vmm: Vmm,
        accelerator: Option<&str>,
        profile: Option<&Profile>,
        interrupted: &AtomicBool,
    ) -> Result<Self> {
        let machine = vmm.survey(interrupted)?;
        // `-cpu MODEL,kvm=off` hides KVM from the guest.
        let uses_kvm = machine.setting.is_kvm || accelerator == Some("kvm");
        let mut qemu = UnderVmm::new(vmm, machine, profile, None);
        let host = &mut qemu.machine.host;
        host.facts.insert("qemu".to_owned(), vmm::version(PROGRAM)?);
        if uses_kvm {
            // The errata are those of the host's CPU, whichever model the guest is told of.
            let kvm = kvm::open(None)?;
            host.pmu_mode = kvm.host.pmu_mode.filter(|_| qemu.machine.pmu.exists());
            host.facts.extend(kvm.host.facts.into_iter().chain([("host cpu".to_owned(), kvm.host.cpu)]));
            (qemu.pmu_mode, qemu.kvm) = (kvm.plan.platform.kvm_mode, Some(kvm.plan.platform));
        }
        Ok(Self(qemu))
    }

    /// Replaces the skip of [`MIGRATION_CASE`] in `outcome` with what a migration shows.
    fn migrate(&self, outcome: &mut Outcome, request: &Request) -> Result<()> {
        let Self(qemu) = self;
        let Some(result) = outcome.results.iter_mut().find(|result| result.id == MIGRATION_CASE) else { return Ok(()) };
        let suite = Suite { is_migrated: true, ..qemu.suite(&Choice::new([MIGRATION_CASE], request.choice.tier)) };
        if qemu.is_blocked() || suite.plan(qemu.machine.setting).explain(MIGRATION_CASE).is_err() {
            return Ok(());
        }
        let image = as_file(&suite.image_for(&qemu.machine))?;
        let judged = match migration::boot(&qemu.vmm, image.path(), PAUSED, request.interrupted) {
            Ok(Migration::Tried(session)) => qemu.judge(&suite, &session).map(|mut judged| judged.results.remove(0)),
            Ok(Migration::Refused(why)) => {
                outcome.not_verified.insert(format!("migration, which QEMU refuses for this machine: {why}"));
                Ok(result.clone().cut_short(Status::Skip, "needs a machine that QEMU can migrate"))
            }
            Err(error) => Err(error),
        };
        *result = judged.unwrap_or_else(|error| result.clone().cut_short(Status::Error, format!("{error:#}")));
        Ok(())
    }
}

impl Backend for Qemu {
    fn facts(&self) -> Facts {
        Facts { name: BackendKind::Qemu, ..self.0.facts() }
    }

    fn list(&self, choice: &Choice) -> Vec<(Title, String)> {
        self.0.list(choice)
    }

    fn explain(&self, id: &str) -> Result<Explanation, String> {
        let suite = self.0.suite(&Choice::new([id], pmucheck_cases::Tier::Quick));
        Suite { is_migrated: id == MIGRATION_CASE, ..suite }.plan(self.0.machine.setting).explain(id)
    }

    fn run(&self, request: &Request) -> Result<Outcome> {
        self.0.run_and(request, |outcome| {
            if !self.0.machine.pmu.exists() && outcome.results.iter().any(|result| result.needs_pmu) {
                outcome.not_verified.insert(HOW_TO_GET_A_PMU.to_owned());
            }
            if request.interrupted.load(Ordering::Relaxed) { Ok(()) } else { self.migrate(outcome, request) }
        })
    }
}
