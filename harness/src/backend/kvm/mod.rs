//! The backend `kvm`: this host's /dev/kvm.

mod capacity;
mod cores;
mod doctor;
mod machine;
mod raw;
mod system;
mod vcpu;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use pmucheck_guest::x86::Platform;
use pmucheck_profiles::Profile;

use self::cores::Cores;
use self::machine::KvmMachine;
use self::system::System;
use super::Diagnosis;
use crate::plan::Plan;
use crate::result::{BackendKind, Host};
use crate::run::{Backend, Execution, Runner, Runners};

#[derive(Clone)]
struct KvmMachines {
    system: Arc<System>,
    cores: Cores,
}

impl Runners for KvmMachines {
    fn most_jobs(&self) -> usize {
        self.cores.count()
    }

    fn start<'a>(&'a self, job: usize, plan: &'a Plan, _: &AtomicBool) -> Result<Box<dyn Runner + 'a>> {
        super::machine::runner(self.machine(job)?, plan, |machine, platform| {
            capacity::probe(machine, platform).falls_short_of(platform.at_once)
        })
    }
}

impl KvmMachines {
    fn machine(&self, job: usize) -> Result<KvmMachine> {
        KvmMachine::new(Arc::clone(&self.system), self.cores.settle_on(job)?)
    }

    /// What the host offers, with the counters that it holds taken off.
    fn platform(&self) -> Result<Platform> {
        let mut platform = self.system.platform(self.cores.has_second_cpu());
        if platform.offer.exists() {
            // On a thread of its own: starting a machine pins the thread, and nobody need wait for its VM to close.
            let (machines, offered, (reply, capacity)) = (self.clone(), platform.clone(), mpsc::channel());
            std::thread::spawn(move || match machines.machine(0) {
                Ok(mut machine) => reply.send(capacity::at_start(&mut machine, &offered)),
                Err(error) => reply.send(Err(error)),
            });
            platform.at_once = capacity.recv()??;
        }
        Ok(platform)
    }
}

/// A host without a usable /dev/kvm gives a backend on which every case is skipped for that reason.
pub fn open(profile: Option<&Profile>) -> Result<Backend> {
    let system = match System::open() {
        Ok(system) => Arc::new(system),
        Err(error) => {
            let cpu = system::host_cpu();
            let mut plan = Plan::x86(Platform::bare(system::without_pmu(&cpu)), profile).blocked_by("needs /dev/kvm");
            plan.not_verified.push(format!("anything on KVM: {}", doctor::no_device(&error)));
            let host = Host { lab: super::is_in_lab(), ..Host::with_cpu(&cpu) };
            let execution = Execution::Impossible;
            return Ok(Backend { kind: BackendKind::Kvm, host, plan, watches_kernel_log: false, execution });
        }
    };
    let machines = KvmMachines { system, cores: Cores::allowed()? };
    let platform = machines.platform()?;
    let mut plan = Plan::x86(platform.clone(), profile);
    plan.not_verified.extend(doctor::losses(&platform));
    if capacity::is_locked_out(&platform) {
        plan = plan.blocked_by("needs a vCPU, which KVM refuses while the host uses the PMU");
    }
    let (host, execution) = (machines.system.host(&platform), Execution::Separate(Box::new(machines)));
    Ok(Backend { kind: BackendKind::Kvm, host, plan, watches_kernel_log: true, execution })
}

pub fn diagnose() -> Result<Diagnosis> {
    let system = match System::open() {
        Ok(system) => Arc::new(system),
        Err(error) => {
            return Ok(Diagnosis { facts: Vec::new(), problems: vec![doctor::no_device(&error)], is_usable: false });
        }
    };
    let machines = KvmMachines { system, cores: Cores::allowed()? };
    let platform = machines.platform()?;
    Ok(doctor::diagnosis(machines.system.host(&platform), &platform))
}
