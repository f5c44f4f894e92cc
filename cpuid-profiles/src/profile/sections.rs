//! The sections of an x86 profile, key by key. A key that is left out is zero, false or empty.

use serde::{Deserialize, Serialize};

use super::values::{Flag, Hex, Number};
use crate::cpuid::ArchLbrLeaf;
use crate::registers::PerfCapabilities;
use crate::{ExtendedLeaf, LegacyLbr, Msr, Pmu, Signature};

/// Declares a section whose keys each stand for a field of a struct, or for a field of a register by its setter.
macro_rules! section {
    ($(#[$doc:meta])* $name:ident for bits of $whole:ty { $($key:ident: $kind:ty = $set:ident $(in $part:ident)?,)* }) => {
        section!(@declare $(#[$doc])* $name, $whole, whole, $($key: $kind, whole$(.$part)?.$key(), whole$(.$part)?.$set($key);)*);
    };
    ($(#[$doc:meta])* $name:ident for $whole:ty { $($key:ident: $kind:ty = $($field:ident).+,)* }) => {
        section!(@declare $(#[$doc])* $name, $whole, whole, $($key: $kind, whole.$($field).+, whole.$($field).+ = $key;)*);
    };
    (@declare $(#[$doc:meta])* $name:ident, $type:ty, $whole:ident, $($key:ident: $kind:ty, $get:expr, $set:expr;)*) => {
        $(#[$doc])*
        #[derive(Default, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name { $($key: $kind,)* }

        impl $name {
            pub fn of($whole: &$type) -> Self {
                let mut section = Self::default();
                $(section.$key.0 = $get as _;)*
                section
            }

            pub fn over(self, mut $whole: $type) -> $type {
                $(let $key = self.$key.0 as _; $set;)*
                $whole
            }
        }
    };
}

/// `[cpu]`, besides the vendor, which decides what the other sections are.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cpu {
    family: Hex<0x10e>,
    model: Hex<0xff>,
    stepping: Number<15>,
}

impl Cpu {
    pub fn of(signature: Signature) -> Self {
        Self {
            family: Hex(signature.family()),
            model: Hex(signature.model()),
            stepping: Number(signature.stepping() as u8),
        }
    }

    pub fn signature(self) -> Signature {
        Signature::new(self.family.0, self.model.0, self.stepping.0.into())
    }
}

section! {
    /// Intel's `[pmu]`, besides its list of events.
    Intel for Pmu {
        version: Number<255> = version,
        general_counters: Number<32> = general.count,
        general_width: Number<64> = general.width,
        fixed_counters: Number<16> = fixed.count,
        fixed_width: Number<64> = fixed.width,
        fixed_mask: Hex<0xffff> = fixed_mask,
        event_length: Number<32> = event_length,
        any_thread_deprecated: Flag = any_thread_deprecated,
        debug_store: Flag = debug_store,
        tsx: Flag = tsx,
    }
}

section! {
    /// AMD's `[pmu]`.
    Amd for Pmu {
        version: Number<2> = version,
        general_counters: Number<15> = general.count,
        core_extension: Flag = amd.core_extension,
        l3_counters: Number<6> = amd.l3_counters,
        fabric_counters: Number<63> = amd.fabric_counters,
        memory_controller_counters: Number<255> = amd.memory_controller_counters,
        lbr_depth: Number<63> = amd.lbr_depth,
    }
}

section! {
    /// `[extended_leaf]`, besides its list of events.
    Extended for ExtendedLeaf {
        general_mask: Hex<0xffff_ffff> = general_mask,
        fixed_mask: Hex<0xffff> = fixed_mask,
        umask2: Flag = umask2,
        equal_flag: Flag = equal_flag,
        slots_per_cycle: Number<255> = slots_per_cycle,
    }
}

section! {
    /// `[capabilities]`.
    Capabilities for bits of PerfCapabilities {
        lbr_format: Number<63> = set_lbr_format,
        pebs_trap: Flag = set_pebs_trap,
        pebs_arch_registers: Flag = set_pebs_arch_registers,
        pebs_format: Number<15> = set_pebs_format,
        smm_freeze: Flag = set_smm_freeze,
        full_width_writes: Flag = set_full_width_writes,
        pebs_baseline: Flag = set_pebs_baseline,
        perf_metrics: Flag = set_perf_metrics,
        pebs_output_to_trace: Flag = set_pebs_output_to_trace,
        pebs_timing: Flag = set_pebs_timing,
    }
}

/// `[legacy_lbr]`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Legacy {
    depth: Number<32>,
    from: Hex<0x1fff>,
    to: Hex<0x1fff>,
    info: Hex<0x1fff>,
    mispredict_in_source: Flag,
}

impl Legacy {
    pub fn of(lbr: LegacyLbr) -> Self {
        Self {
            depth: Number(lbr.depth),
            from: Hex(lbr.from.0),
            to: Hex(lbr.to.0),
            info: Hex(lbr.info.map_or(0, |msr| msr.0)),
            mispredict_in_source: Flag(lbr.mispredict_in_source),
        }
    }

    pub fn lbr(self) -> LegacyLbr {
        let (from, to) = (Msr(self.from.0), Msr(self.to.0));
        let info = if self.info.0 == 0 { None } else { Some(Msr(self.info.0)) };
        LegacyLbr { depth: self.depth.0, from, to, info, mispredict_in_source: self.mispredict_in_source.0 }
    }
}

section! {
    /// `[architectural_lbr]`.
    Architectural for bits of ArchLbrLeaf {
        depth_mask: Hex<0xff> = set_depth_mask in eax,
        cleared_in_deep_sleep: Flag = set_cleared_in_deep_sleep in eax,
        linear_addresses: Flag = set_linear_addresses in eax,
        ring_filter: Flag = set_ring_filter in ebx,
        branch_filter: Flag = set_branch_filter in ebx,
        call_stack: Flag = set_call_stack in ebx,
        mispredict: Flag = set_mispredict in ecx,
        cycles: Flag = set_cycles in ecx,
        branch_type: Flag = set_branch_type in ecx,
        logging_counter_mask: Hex<0xf> = set_logging_counter_mask in ecx,
    }
}
