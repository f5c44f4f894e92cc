//! What the image finds out about the machine before it runs a case. Each fact has a payload that passes if it is true.

use iced_x86::Code;
use iced_x86::code_asm::*;
use pmucheck_profiles::cpuid::{self, EAX, EBX, ECX, LeafId, Registers};
use pmucheck_profiles::registers::PerfCapabilities;
use pmucheck_profiles::{Msr, Pmu, Signature, msr, set_bits};

use crate::x86::layout::{self, EFER_SVME};
use crate::x86::{Guest, Payload, Platform};
use crate::{Basis, Value};

pub(super) const SURVEY: Basis = Basis::Heuristic("a fact about the machine, which decides no verdict");

pub const HYPERVISOR_LEAF: u32 = 0x4000_0000;
/// The lab's CPU answers this leaf with its own number in EBX, so that a log from there never passes for silicon's.
pub const LAB_LEAF: u32 = u32::from_be_bytes(*b"LAB\0");

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MachineFact {
    Amd,
    /// Whether any of AMD's legacy counters keeps a value. CPUID cannot deny them.
    LegacyCounters,
    /// Whether EFER.SVME can be set, which firmware or a hypervisor may forbid.
    SvmEnable,
    Lab,
    Hypervisor,
    Kvm,
    IgnoresAbsentMsrs,
    ForcedEmulation,
}

impl MachineFact {
    /// Each fact, and the one that it takes for granted.
    pub const ALL: [(Self, Option<Self>); 8] = [
        (Self::Amd, None),
        (Self::LegacyCounters, Some(Self::Amd)),
        (Self::SvmEnable, Some(Self::Amd)),
        (Self::Lab, None),
        (Self::Hypervisor, None),
        (Self::Kvm, None),
        (Self::IgnoresAbsentMsrs, Some(Self::Kvm)),
        (Self::ForcedEmulation, Some(Self::Kvm)),
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Amd => "is_amd",
            Self::LegacyCounters => "has_legacy_counters",
            Self::SvmEnable => "can_enable_svm",
            Self::Lab => "is_lab",
            Self::Hypervisor => "has_hypervisor",
            Self::Kvm => "is_kvm",
            Self::IgnoresAbsentMsrs => "ignores_absent_msrs",
            Self::ForcedEmulation => "has_forced_emulation",
        }
    }

    pub fn payload(self) -> Payload {
        /// No CPU or hypervisor has this register, so its answer says nothing about the PMU's.
        const NO_MSR: Msr = Msr(0x00c0_ffee);
        const WRITTEN: u64 = 0x1234;
        payload(|g| match self {
            Self::Amd => {
                let [_, name, ..] = g.cpuid(0, 0);
                expect_any(g, [b"Auth", b"Hygo"].map(|start| (name.clone(), word(start))));
            }
            Self::LegacyCounters => {
                let read_back = |(select, counter)| {
                    drop([g.try_wrmsr(select, 0u64), g.try_wrmsr(counter, WRITTEN)]);
                    (g.try_rdmsr(counter).value, WRITTEN)
                };
                let values: Vec<_> =
                    msr::AMD_LEGACY_CTL.iter().zip(msr::AMD_LEGACY_CTR.iter()).map(read_back).collect();
                expect_any(g, values);
            }
            Self::SvmEnable => {
                drop(g.try_wrmsr(msr::EFER, layout::EFER | EFER_SVME));
                g.rdmsr(msr::EFER).masked(EFER_SVME).expect_eq(EFER_SVME, SURVEY);
            }
            Self::Lab => drop(g.cpuid(LAB_LEAF, 0)[EBX].expect_eq(LAB_LEAF.into(), SURVEY)),
            Self::Hypervisor => {
                let flag = cpuid::HYPERVISOR;
                g.cpuid(flag.id.leaf, 0)[flag.register].masked(flag.mask.into()).expect_eq(flag.mask.into(), SURVEY);
            }
            Self::Kvm => {
                // KVM's leaves move up where the VMM also poses as Hyper-V or Xen.
                let names = [0, 0x100, 0x200].map(|up| (g.cpuid(HYPERVISOR_LEAF + up, 0)[ECX].clone(), word(b"VMKV")));
                expect_any(g, names);
            }
            Self::IgnoresAbsentMsrs => drop(g.try_rdmsr(NO_MSR).fault.expect_none(SURVEY)),
            Self::ForcedEmulation => {
                g.attempt("", |g| g.with_emulation(true, |g| g.asm(|a| a.nop()))).expect_none(SURVEY);
            }
        })
    }
}

fn word(text: &[u8; 4]) -> u64 {
    u32::from_le_bytes(*text).into()
}

/// Expects that at least one of the values is the number beside it.
fn expect_any(g: &mut Guest, candidates: impl IntoIterator<Item = (Value, u64)>) {
    let differences: Vec<_> = candidates.into_iter().map(|(value, wanted)| value.since(&g.constant(wanted))).collect();
    g.smallest(&differences).expect_eq(0, SURVEY);
}

/// A payload that knows nothing of the CPU.
pub(super) fn payload(build: impl FnOnce(&mut Guest)) -> Payload {
    let platform = Platform { forced_emulation: true, ..Platform::bare(Pmu::default()) };
    let mut guest = Guest::new(&platform, false);
    build(&mut guest);
    guest.finish().expect("it expects something and needs nothing")
}

/// The leaves and subleaves that a profile is made from, and the hypervisor's. Readers check them against the maximum.
pub(super) fn dumped_leaves() -> impl Iterator<Item = (u32, u32)> {
    let basic = [(0, 0), (1, 0), (7, 0), (7, 1), (0xa, 0), (0x1a, 0), (0x1c, 0)];
    let extended = (0..6).map(|subleaf| (cpuid::EXTENDED.leaf, subleaf));
    let high = [HYPERVISOR_LEAF].into_iter().chain(0x8000_0000..=0x8000_0004).chain([cpuid::AMD_PERFMON.leaf]);
    basic.into_iter().chain(extended).chain(high.map(|leaf| (leaf, 0)))
}

/// Passes unless the CPU contradicts `pmu`, which must exist. A CPU of another stepping does not.
pub fn agreement(pmu: &Pmu) -> Payload {
    payload(|g| {
        for (id, mask, wanted) in decisive_bits(pmu) {
            let registers = cpuid_within_range(g, id);
            for at in (0..4).filter(|&at| mask[at] != 0) {
                registers[at].masked(mask[at].into()).expect_eq((wanted[at] & mask[at]).into(), SURVEY);
            }
        }
        if let Some(capabilities) = pmu.capabilities {
            let read = g.try_rdmsr(msr::PERF_CAPABILITIES).value.masked(PerfCapabilities::LAYOUT.defined_bits());
            read.expect_eq(capabilities.into_bits() & PerfCapabilities::LAYOUT.defined_bits(), SURVEY);
        }
    })
}

/// For each leaf, the bits of which any one alone would make another PMU of `pmu`, and the leaf's value.
fn decisive_bits(pmu: &Pmu) -> Vec<(LeafId, Registers, Registers)> {
    let leaves = pmu.leaves();
    let with_flipped = |id: LeafId, at: usize, bits: u32| {
        let read = |leaf, subleaf| {
            let mut registers = leaves.read(leaf, subleaf);
            registers[at] ^= if LeafId::new(leaf, subleaf) == id { bits } else { 0 };
            // Every leaf is in range here, since a CPU may have more of them than its PMU needs.
            registers[EAX] |= if is_maximum(LeafId::new(leaf, subleaf)) { 0xff | leaf & 0x8000_0000 } else { 0 };
            // A CPU with the flag for leaf 0x23 has that leaf, which always names its own first subleaf.
            registers[EAX] |= u32::from(pmu.extended.is_none() && LeafId::new(leaf, subleaf) == cpuid::EXTENDED);
            registers
        };
        let found = Pmu::from_cpuid(read, pmu.capabilities.unwrap_or_default());
        let model = if pmu.signature.0 == 0 { 0 } else { found.signature.0 & !0xf };
        // HLE can stand in for RTM.
        Pmu { signature: Signature(model), tsx: found.tsx || pmu.tsx, ..found }
    };
    let plain = with_flipped(cpuid::FEATURES, EAX, 0);
    // Several names in leaf 0 stand for each vendor. The other leaves tell the two kinds of PMU apart.
    let ids = dumped_leaves().skip(1).map(|(leaf, subleaf)| LeafId::new(leaf, subleaf));
    let mask =
        |id, at| set_bits(u32::MAX.into()).map(|bit| 1 << bit).filter(|&bit| with_flipped(id, at, bit) != plain).sum();
    let mut bits: Vec<_> =
        ids.map(|id| (id, std::array::from_fn(|at| mask(id, at)), leaves.read(id.leaf, id.subleaf))).collect();
    bits.retain(|(_, mask, _)| *mask != [0; 4]);
    bits
}

fn is_maximum(id: LeafId) -> bool {
    [cpuid::BASIC_RANGE, cpuid::AMD_RANGE, cpuid::MORE_FEATURES].contains(&id)
}

/// A leaf's registers, or zeros if it lies past the CPU's maximum, where Intel answers with another leaf.
fn cpuid_within_range(g: &mut Guest, id: LeafId) -> [Value; 4] {
    g.asm(|a| {
        a.mov(eax, id.range().leaf)?;
        a.cpuid()?;
        a.cmp(eax, id.leaf)
    });
    g.jump_over(Code::Jb_rel32_64, |g| g.cpuid(id.leaf, id.subleaf))
}

#[cfg(test)]
mod tests {
    use pmucheck_profiles::Profile;

    use super::*;

    fn mask(profile: &str, id: LeafId) -> Option<Registers> {
        let bits = decisive_bits(Profile::load(profile).unwrap().x86().unwrap());
        bits.into_iter().find(|(found, ..)| *found == id).map(|(_, mask, _)| mask)
    }

    #[test]
    fn only_what_changes_the_pmu_is_compared() {
        assert_eq!(mask("clearwater-forest", cpuid::EXTENDED_COUNTERS), Some([u32::MAX, u32::MAX, 0, 0]));
        // Without both flags there is no debug store, so neither decides alone. Nor does the stepping.
        assert_eq!(mask("clearwater-forest", cpuid::FEATURES), Some([0xffff_fff0, 0, cpuid::PDCM.mask, 0]));
        assert_eq!(mask("haswell", cpuid::MORE_FEATURES_1), Some([cpuid::HAS_EXTENDED.mask, 0, 0, 0]));
        assert_eq!(mask("zen2", cpuid::AMD_PERFMON).map(|mask| mask[EAX] & 1), Some(1));
        assert_eq!(mask("zen2", cpuid::PERFMON), None);
    }
}
