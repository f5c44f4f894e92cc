//! The backend `kvm`: this host's /dev/kvm.

mod capacity;
mod cores;
mod doctor;
mod machine;
mod raw;
mod system;
mod vcpu;

use std::sync::{Arc, mpsc};

use anyhow::Result;
use pmucheck_guest::x86::Platform;
use pmucheck_machine::Machine;
use pmucheck_profiles::Profile;

use self::cores::Cores;
pub use self::doctor::diagnose;
use self::machine::KvmMachine;
use self::system::System;
use super::x86::{Machines, OnMachines, Plan};
use crate::result::{BackendKind, Host};

#[derive(Clone)]
struct KvmMachines {
    system: Arc<System>,
    cores: Cores,
}

impl Machines for KvmMachines {
    fn most_jobs(&self) -> usize {
        self.cores.count()
    }

    fn start(&self, job: usize) -> Result<Box<dyn Machine>> {
        Ok(Box::new(self.machine(job)?))
    }

    fn lost_counters(&self, machine: &mut dyn Machine, platform: &Platform) -> bool {
        capacity::probe(machine, platform).falls_short_of(platform.at_once)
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
pub fn open(profile: Option<&Profile>) -> Result<OnMachines> {
    let system = match System::open() {
        Ok(system) => Arc::new(system),
        Err(error) => {
            let cpu = system::host_cpu();
            return Ok(OnMachines {
                name: BackendKind::Kvm,
                host: Host { lab: super::is_in_lab(), ..Host::with_cpu(&cpu) },
                plan: Plan::new(Platform::bare(system::without_pmu(&cpu)), profile).blocked_by("needs /dev/kvm"),
                not_verified: vec![format!("anything on KVM: {}", doctor::no_device(&error))],
                machines: None,
                watches_kernel_log: false,
            });
        }
    };
    let machines = KvmMachines { system, cores: Cores::allowed()? };
    let platform = machines.platform()?;
    Ok(OnMachines {
        name: BackendKind::Kvm,
        host: machines.system.host(&platform),
        not_verified: doctor::losses(&platform),
        plan: match capacity::is_locked_out(&platform) {
            true => {
                Plan::new(platform, profile).blocked_by("needs a vCPU, which KVM refuses while the host uses the PMU")
            }
            false => Plan::new(platform, profile),
        },
        machines: Some(Box::new(machines)),
        watches_kernel_log: true,
    })
}
