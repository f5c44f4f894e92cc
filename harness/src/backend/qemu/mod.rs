//! The backend `qemu` for x86: the boot image under QEMU's CPU models, and a migration.

mod migration;

use std::ffi::OsString;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Result;
use pmucheck_cases::x86::EventList;
use pmucheck_cases::{Target, Tier, Variant};
use pmucheck_guest::x86::image::log::PAUSED;
use pmucheck_profiles::Profile;

use self::migration::Migration;
use super::command::UnderVmm;
use super::image::Contents;
use super::kvm;
use super::vmm::{self, Accelerator, IMAGE, as_file};
use crate::plan::{Choice, Plan};
use crate::result::{Amount, BackendKind, Status};
use crate::run::{Backend, Boot, Request, Results};

const PROGRAM: &str = "qemu-system-x86_64";
/// The one case whose host step QEMU carries out.
const MIGRATION_CASE: &str = "state.registers_survive_migration.base";
const HOW_TO_GET_A_PMU: &str =
    "QEMU's PMU: it needs `-- -accel kvm -cpu MODEL,pmu=on` and a host that has one (`pmucheck doctor`)";

struct Qemu(UnderVmm);

/// `extra` goes to QEMU after our own arguments, and so overrides them.
pub fn open(
    extra: &[OsString],
    accelerator: Option<Accelerator>,
    time_limit: Duration,
    profile: Option<&Profile>,
    interrupted: &AtomicBool,
) -> Result<Backend> {
    let own = [&[PROGRAM], &vmm::QEMU_SERIAL_ONLY[..], &["-m", "64", "-kernel", IMAGE]].concat();
    let words = own.into_iter().map(OsString::from).chain(extra.to_vec()).collect();
    let mut qemu = UnderVmm::survey(words, time_limit, profile, interrupted)?;
    // `-cpu MODEL,kvm=off` hides KVM from the guest.
    let uses_kvm = qemu.machine.environment.is_kvm || accelerator == Some(Accelerator::Kvm);
    let host = &mut qemu.machine.host;
    host.facts.insert("qemu".to_owned(), vmm::version(PROGRAM)?);
    // The errata are those of the host's CPU, whichever model the guest is told of.
    if uses_kvm
        && let Backend { host: kvm, plan: Plan { target: Target::X86(target), kernel, .. }, .. } = kvm::open(None)?
    {
        if qemu.machine.pmu.exists() {
            host.pmu_mode = kvm.pmu_mode;
        }
        host.facts.extend(kvm.facts.into_iter().chain([("host cpu".to_owned(), kvm.cpu)]));
        (qemu.contents.pmu_mode, qemu.contents.kvm) = (target.platform.kvm_mode, Some(target.platform));
        qemu.contents.kernel = kernel;
    }
    Ok(qemu.backend(BackendKind::Qemu, Qemu(qemu.clone())))
}

impl Qemu {
    fn migrated(&self) -> Contents {
        Contents { is_migrated: true, ..self.0.contents.clone() }
    }

    /// Replaces the skip of [`MIGRATION_CASE`] in `results` with what a migration shows.
    fn migrate(&self, results: &mut Results, interrupted: &AtomicBool) -> Result<()> {
        let (Self(qemu), contents, choice) = (self, self.migrated(), Choice::new([MIGRATION_CASE], Tier::Quick));
        let Some(result) = results.list.iter_mut().find(|result| result.id == MIGRATION_CASE) else { return Ok(()) };
        let plan = contents.plan(qemu.machine.environment);
        if plan.select(&choice).iter().all(|variant| plan.payload(variant).is_err()) {
            return Ok(());
        }
        let image = as_file(&contents.image_for(qemu.machine.environment, &choice))?;
        let migrated = migration::boot(&qemu.vmm, image.path(), PAUSED, interrupted).and_then(|migration| {
            results.offered.insert("migration".to_owned(), Amount::Flag(matches!(migration, Migration::Tried(_))));
            match migration {
                Migration::Tried(session) => *result = qemu.replay(&contents, &choice, &session)?.list.remove(0),
                Migration::Refused(why) => {
                    results.not_verified.insert(format!("migration, which QEMU refuses for this machine: {why}"));
                    result.reason = Some("needs a machine that QEMU can migrate".to_owned());
                }
            }
            Ok(())
        });
        if let Err(error) = migrated {
            (result.status, result.reason) = (Status::Error, Some(format!("{error:#}")));
        }
        Ok(())
    }
}

impl Boot for Qemu {
    fn add_events(&mut self, events: EventList) {
        self.0.add_events(events);
    }

    fn run(&self, request: &Request) -> Result<Results> {
        let mut results = self.0.run(request)?;
        if self.0.lacks_pmu_for(&results) {
            results.not_verified.insert(HOW_TO_GET_A_PMU.to_owned());
        }
        if !request.is_interrupted() {
            self.migrate(&mut results, &request.interrupted)?;
        }
        Ok(results)
    }

    fn plan_of(&self, variant: &Variant) -> Option<Plan> {
        (variant.id() == MIGRATION_CASE).then(|| self.migrated().plan(self.0.machine.environment))
    }
}
