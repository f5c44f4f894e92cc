//! What a guest can find out about its surroundings, and the platform that follows from it.

use indexmap::IndexSet;
use pmucheck_guest::PmuMode;
use pmucheck_guest::x86::image::survey::MachineFact;
use pmucheck_guest::x86::{Capacity, Platform, Services};
use pmucheck_profiles::{Errata, Pmu};

/// The facts that decide what the payloads look like. The last three are only ever true under KVM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Environment {
    pub is_amd: bool,
    pub svm_enable: bool,
    pub has_hypervisor: bool,
    pub is_kvm: bool,
    pub ignores_absent_msrs: bool,
    pub forced_emulation: bool,
    /// Not all counters count at once, as when the host's watchdog holds one.
    pub lacks_counters: bool,
}

impl Environment {
    pub(super) fn of(yes: impl Fn(MachineFact) -> bool) -> Self {
        let is_kvm = yes(MachineFact::Kvm);
        Self {
            is_amd: yes(MachineFact::Amd),
            svm_enable: yes(MachineFact::Amd) && yes(MachineFact::SvmEnable),
            has_hypervisor: is_kvm || yes(MachineFact::Hypervisor),
            is_kvm,
            ignores_absent_msrs: is_kvm && yes(MachineFact::IgnoresAbsentMsrs),
            forced_emulation: is_kvm && yes(MachineFact::ForcedEmulation),
            lacks_counters: false,
        }
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        let answered = |answers: u32| Self::of(|fact| answers >> fact as u32 & 1 == 1);
        let all: IndexSet<_> = (0..1 << MachineFact::ALL.len()).map(answered).collect();
        all.into_iter().flat_map(|environment| [environment, Self { lacks_counters: true, ..environment }])
    }

    /// The answers that lead to this environment.
    pub(super) fn answers(self) -> impl Iterator<Item = (MachineFact, bool)> {
        let answers = [
            (MachineFact::Amd, self.is_amd),
            (MachineFact::SvmEnable, self.svm_enable),
            (MachineFact::Kvm, self.is_kvm),
            (MachineFact::IgnoresAbsentMsrs, self.ignores_absent_msrs),
            (MachineFact::ForcedEmulation, self.forced_emulation),
        ];
        answers.into_iter().chain((!self.is_kvm).then_some((MachineFact::Hypervisor, self.has_hypervisor)))
    }

    /// Where the guest has `pmu`. What `kvm` says of the host goes before what the guest has found.
    pub(super) fn platform(self, pmu: Pmu, pmu_mode: Option<PmuMode>, kvm: Option<&Platform>) -> Platform {
        let (all, bare) = (Capacity::of(&pmu), Platform::bare(pmu));
        match kvm {
            Some(host) => {
                let at_once = Capacity {
                    general: all.general.min(host.at_once.general),
                    fixed_bits: all.fixed_bits & host.at_once.fixed_bits,
                    fixed_bits_alone: all.fixed_bits_alone & host.at_once.fixed_bits_alone,
                };
                Platform { offer: bare.offer, services: bare.services, at_once, foreign_vmm: true, ..host.clone() }
            }
            None => Platform {
                // The errata are all about VM exits and a host's perf.
                errata: if self.has_hypervisor { bare.errata } else { Errata::default() },
                foreign_vmm: self.has_hypervisor,
                services: Services { second_msrs: !self.has_hypervisor, ..bare.services },
                kvm_rules: self.is_kvm,
                kvm_mode: pmu_mode.filter(|_| self.is_kvm),
                forced_emulation: self.forced_emulation,
                ignores_absent_msrs: self.ignores_absent_msrs,
                at_once: if self.lacks_counters {
                    Capacity { general: all.general.div_ceil(2), fixed_bits: 0, ..all }
                } else {
                    all
                },
                ..bare
            },
        }
    }
}
