//! What a CPU enumerates and no case checks.

use crate::cpuid::{self, InRange, LeafId, Registers};
use crate::profile::x86::raw_leaves;
use crate::registers::PerfCapabilities;
use crate::{Lbr, Pmu, Profile, set_bits};

/// The last of Intel's versions whose registers the cases know.
const NEWEST_VERSION: u8 = 6;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unchecked {
    /// Names it from run to run.
    pub key: String,
    pub what: String,
}

fn unchecked(key: impl Into<String>, what: impl Into<String>) -> Unchecked {
    Unchecked { key: key.into(), what: what.into() }
}

impl Pmu {
    /// The version, events, counters and capability bits that mean nothing to pmucheck.
    pub fn unknown(&self) -> Vec<Unchecked> {
        let mut all = Vec::new();
        if !self.exists() {
            return all;
        }
        if self.version > NEWEST_VERSION {
            let what = format!("what PMU version {} adds to version {NEWEST_VERSION}", self.version);
            all.push(unchecked(format!("version_{}", self.version), what));
        }
        let basic = Pmu { extended: None, ..self.clone() };
        for bit in set_bits((self.events().set.0 | basic.events().set.0).into()) {
            if self.known_events().all(|event| event.bit() != bit) {
                all.push(unchecked(format!("event_{bit}"), format!("event {bit}, which no profile defines")));
            }
        }
        for index in set_bits((self.fixed_bits() | basic.fixed_bits()).into()) {
            if self.event_of_fixed_counter(index).is_none() {
                all.push(unchecked(format!("fixed_counter_{index}"), format!("what fixed counter {index} counts")));
            }
        }
        all.extend(bits_of("perf_capabilities", "IA32_PERF_CAPABILITIES", self.unknown_capabilities()));
        all
    }

    /// The bits of IA32_PERF_CAPABILITIES that have no name.
    pub(crate) fn unknown_capabilities(&self) -> u64 {
        self.capabilities.unwrap_or_default().into_bits() & !PerfCapabilities::LAYOUT.defined_bits()
    }

    /// The features that pmucheck knows by name, and that no case sees at work.
    pub fn features_without_a_case(&self) -> Vec<Unchecked> {
        let capabilities = self.capabilities.unwrap_or_default();
        let (pebs_format, lbr_format) = (capabilities.pebs_format(), capabilities.lbr_format());
        let lbr = match self.lbr {
            Some(Lbr::Architectural(leaf)) => cpuid::ArchLbrLeaf::new(leaf),
            _ => Default::default(),
        };
        let has_other_pebs = pebs_format != 0 && self.debug_store && self.pebs().is_none() || pebs_format == 0xf;
        let features = [
            (capabilities.smm_freeze(), "smm_freeze", "the freeze in SMM".to_owned()),
            (capabilities.perf_metrics(), "perf_metrics", "the values of the top-down metrics".to_owned()),
            (has_other_pebs, "pebs_format", format!("PEBS format {pebs_format}")),
            (
                self.pebs().is_some() && capabilities.pebs_baseline(),
                "pebs_baseline",
                "adaptive PEBS records".to_owned(),
            ),
            (capabilities.pebs_output_to_trace(), "pebs_output_to_trace", "PEBS output to Intel PT".to_owned()),
            (lbr_format != 0 && self.lbr_stack().is_none(), "lbr_format", format!("an LBR of format {lbr_format}")),
            (lbr.ecx.cycles(), "lbr_cycles", "the LBR's cycle counts".to_owned()),
            (lbr.ecx.logging_counter_mask() != 0, "lbr_event_logging", "the LBR's event logging".to_owned()),
            (self.amd.lbr_depth > 0, "amd_lbr", "AMD's LBR".to_owned()),
            (self.amd.memory_controller_counters > 0, "memory_controller", "the memory-controller counters".to_owned()),
        ];
        let present = features.into_iter().filter(|(is_present, ..)| *is_present && self.exists());
        present.map(|(_, key, what)| unchecked(key, what)).collect()
    }

    /// The bits of the PMU's leaves in `cpuid`, from which this PMU was read, that it has no field for.
    pub fn unknown_bits_in(&self, cpuid: impl Fn(u32, u32) -> Registers) -> Vec<Unchecked> {
        let cpu = InRange(cpuid);
        let rest = |(id, named): (LeafId, Registers)| (id, std::array::from_fn(|at| cpu.read(id)[at] & !named[at]));
        self.bits_of_leaves(raw_leaves(self, &Default::default()).into_iter().map(rest))
    }

    fn bits_of_leaves(&self, leaves: impl Iterator<Item = (LeafId, Registers)>) -> Vec<Unchecked> {
        let mut all = Vec::new();
        // Most of leaf 0x80000001 is about other things than the PMU.
        for (id, registers) in leaves.filter(|(id, _)| self.exists() && *id != cpuid::AMD_FEATURES) {
            for (register, bits) in ["eax", "ebx", "ecx", "edx"].into_iter().zip(registers) {
                let name = format!("CPUID.{id}:{}", register.to_uppercase());
                all.extend(bits_of(&format!("cpuid_{id}_{register}"), &name, bits.into()));
            }
        }
        all
    }
}

impl Profile {
    /// The bits of the PMU's leaves that the profile keeps without interpreting them.
    pub fn unknown_bits(&self) -> Vec<Unchecked> {
        let leaves = self.uninterpreted.iter().map(|(id, registers)| (*id, *registers));
        self.x86().map(|pmu| pmu.bits_of_leaves(leaves)).unwrap_or_default()
    }
}

/// The key has the bits in it, so that a baseline that accepts some does not accept more.
fn bits_of(key: &str, register: &str, bits: u64) -> Option<Unchecked> {
    if bits == 0 { None } else { Some(unchecked(format!("{key}_{bits:#x}"), format!("bits {bits:#x} of {register}"))) }
}
