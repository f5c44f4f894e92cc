//! RDMSR, WRMSR and RDPMC (SDM vol. 3B, "Architectural Performance Monitoring"; APM vol. 2, 13.2).

use pmucheck_profiles::msr::{self, MsrRange};
use pmucheck_profiles::registers::{DebugControl, EventSelect, FixedControl, Global, MiscEnable, RdpmcSelector};
use pmucheck_profiles::{Counter, Msr, low_bits};

use super::{LbrRegister, Refusal, Silicon, counter_at, slot, slots};

/// What is behind an address, whatever the alias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Register {
    Counter(Counter),
    /// Intel's IA32_PMCx, which takes 32 bits.
    LegacyCounter(u8),
    Select(u8),
    FixedControl,
    GlobalControl,
    Status,
    StatusClear,
    StatusSet,
    InUse,
    Capabilities,
    MiscEnable,
    DebugControl,
    Lbr(LbrRegister),
    PebsEnable,
    DsArea,
    /// It keeps these bits and does nothing with them.
    Inert(u64),
}

const AMD_UNCORE_MAXIMUM: u64 = low_bits(48);

/// Whether some CPU has an LBR entry at this address: Core 2, Nehalem and later, Skylake's info, or architectural.
fn is_lbr_entry(msr: Msr) -> bool {
    matches!(msr.0, 0x40..0x48 | 0x60..0x68 | 0x680..0x6a0 | 0x6c0..0x6e0 | 0xdc0..0xde0)
        || [msr::LBR_INFO, msr::LBR_FROM_IP, msr::LBR_TO_IP].iter().any(|range| range.index_of(msr).is_some())
}

impl Silicon {
    pub fn rdmsr(&self, msr: Msr) -> Result<u64, Refusal> {
        Ok(match self.register(msr)? {
            Register::Counter(counter) => self.units[slot(counter)].value,
            Register::LegacyCounter(index) => self.units[usize::from(index)].value,
            Register::Select(index) => self.units[usize::from(index)].select,
            Register::FixedControl => self.fixed_control,
            Register::GlobalControl => self.global_control,
            Register::Status => self.status,
            Register::StatusClear | Register::StatusSet => 0,
            Register::InUse => self.in_use(),
            Register::Capabilities => self.pmu.capabilities.unwrap_or_default().into_bits(),
            Register::MiscEnable => self.misc_enable.into_bits(),
            Register::DebugControl => self.debug_control.into_bits(),
            Register::Lbr(register) => self.lbr.as_ref().map_or(0, |lbr| lbr.read(register)),
            Register::PebsEnable => self.pebs.enabled,
            Register::DsArea => self.pebs.area,
            Register::Inert(_) => self.inert.get(&msr).copied().unwrap_or(0),
        })
    }

    pub fn wrmsr(&mut self, msr: Msr, value: u64) -> Result<(), Refusal> {
        let register = self.register(msr)?;
        // Intel faults on a reserved bit. AMD drops it.
        let is_intel = self.pmu.is_intel();
        let only = |valid: u64| if is_intel && value & !valid != 0 { Err(Refusal::Fault) } else { Ok(value & valid) };
        self.drain();
        match register {
            Register::Counter(counter) => self.units[slot(counter)].value = only(self.rules.maximum_of(counter))?,
            Register::LegacyCounter(index) => {
                self.units[usize::from(index)].value = i64::from(value as i32) as u64 & self.rules.maximum[0];
            }
            Register::Select(index) => {
                let slot = usize::from(index);
                self.units[slot].select = only(self.rules.select_of(index))?;
                self.outgoing = Some((slot, self.swap_program(slot, self.decode(Counter::General(index)))));
            }
            Register::FixedControl => {
                self.fixed_control = only(self.rules.fixed_control)?;
                for slot in slots(self.rules.counters & !low_bits(32)) {
                    self.swap_program(slot, self.decode(counter_at(slot)));
                }
            }
            Register::GlobalControl => self.global_control = only(self.rules.global_control)?,
            Register::StatusClear => self.status &= !only(self.rules.status_clear)?,
            Register::StatusSet => self.status |= only(self.rules.status_set)?,
            Register::Status if !is_intel => {}
            Register::Status | Register::InUse | Register::Capabilities => return Err(Refusal::Fault),
            Register::MiscEnable => {
                let fixed = MiscEnable::new().with_perfmon_available(true).with_bts_unavailable(true);
                let fixed = fixed.with_pebs_unavailable(true).into_bits();
                self.misc_enable = MiscEnable::from_bits(value & !fixed | self.misc_enable.into_bits() & fixed);
            }
            Register::DebugControl => self.debug_control = DebugControl::from_bits(only(self.rules.debug_control)?),
            Register::Lbr(register) => self.lbr.as_mut().ok_or(Refusal::Fault)?.write(register, value)?,
            Register::PebsEnable => {
                self.pebs.enabled = only(self.rules.pebs.map_or(self.rules.counters, |pebs| pebs.counters))?;
                self.pebs.disarm(!value);
            }
            Register::DsArea if !matches!(value as i64 >> 47, 0 | -1) => return Err(Refusal::Fault),
            Register::DsArea => self.pebs.area = value,
            Register::Inert(valid) => drop(self.inert.insert(msr, only(valid)?)),
        }
        match register {
            Register::Counter(counter) => self.pebs.disarm(counter.global_bit()),
            Register::LegacyCounter(index) => self.pebs.disarm(1 << index),
            _ => {}
        }
        Ok(())
    }

    /// What RDPMC reads for `ecx`, or None for #GP. The caller checks the ring and CR4.PCE.
    pub fn rdpmc(&self, ecx: u32) -> Option<u64> {
        let counter = |counter| self.rules.has(counter).then(|| self.units[slot(counter)].value);
        if self.pmu.is_intel() {
            let selector = RdpmcSelector::from_bits(ecx);
            return match (selector.kind(), u8::try_from(selector.index()).ok()?) {
                (RdpmcSelector::GENERAL, index) => counter(Counter::General(index)),
                (RdpmcSelector::FIXED, index) => counter(Counter::Fixed(index)),
                (RdpmcSelector::METRICS, 0) => self.rdmsr(msr::PERF_METRICS).ok(),
                _ => None,
            };
        }
        match u8::try_from(ecx).ok()? {
            // No part has a seventh core counter. KVM would give it its own index, ahead of the data fabric's.
            index if index < 6 || self.rules.has(Counter::General(index)) => counter(Counter::General(index)),
            index @ 6..10 => self.rdmsr(msr::AMD_DF_CTR.at(index - 6)).ok(),
            index @ 10..16 => self.rdmsr(msr::AMD_L3_CTR.at(index - 10)).ok(),
            index @ 16..28 => self.rdmsr(msr::AMD_DF_CTR.at(index - 12)).ok(),
            _ => None,
        }
    }

    pub(crate) fn register(&self, msr: Msr) -> Result<Register, Refusal> {
        let (register, enumerated) = match (self.intel_register(msr), self.amd_register(msr)) {
            (Some((register, enumerated)), _) => (register, enumerated && self.pmu.is_intel()),
            (_, Some((register, enumerated))) => (register, enumerated && !self.pmu.is_intel()),
            _ => return Err(Refusal::Foreign),
        };
        let has_counter = match register {
            Register::Counter(counter) => self.rules.has(counter),
            Register::LegacyCounter(index) | Register::Select(index) => self.rules.has(Counter::General(index)),
            _ => true,
        };
        if enumerated && has_counter { Ok(register) } else { Err(Refusal::Fault) }
    }

    /// The register at one of Intel's addresses, and whether this PMU has the feature that brings it.
    fn intel_register(&self, msr: Msr) -> Option<(Register, bool)> {
        let pmu = &self.pmu;
        let (global, v6) = (pmu.has_global_registers(), pmu.has_v6_aliases());
        let capabilities = pmu.capabilities.unwrap_or_default();
        let general = |index| Register::Counter(Counter::General(index));
        let fixed = |index| Register::Counter(Counter::Fixed(index));
        let among = |range: MsrRange, register: fn(u8) -> Register, enumerated| {
            range.index_of(msr).map(|index| (register(index), enumerated))
        };
        if let Some(register) = self.lbr.as_ref().and_then(|lbr| lbr.register(msr)) {
            return Some((Register::Lbr(register), true));
        }
        Some(match msr {
            msr::GLOBAL_CTRL => (Register::GlobalControl, global),
            msr::GLOBAL_STATUS => (Register::Status, global),
            msr::GLOBAL_OVF_CTRL => (Register::StatusClear, global),
            msr::FIXED_CTR_CTRL => (Register::FixedControl, global),
            msr::GLOBAL_STATUS_SET => (Register::StatusSet, pmu.version >= 4),
            msr::GLOBAL_INUSE => (Register::InUse, pmu.version >= 4),
            msr::PERF_CAPABILITIES => (Register::Capabilities, pmu.capabilities.is_some()),
            msr::MISC_ENABLE if pmu.is_intel() => (Register::MiscEnable, true),
            msr::DEBUGCTL if pmu.is_intel() => (Register::DebugControl, true),
            msr::PERF_METRICS => (Register::Inert(u64::MAX), capabilities.perf_metrics()),
            msr::DS_AREA => (Register::DsArea, pmu.debug_store),
            msr::PEBS_ENABLE => (Register::PebsEnable, self.rules.has_pebs),
            msr::PEBS_DATA_CFG => (Register::Inert(u64::MAX), self.rules.has_pebs && capabilities.pebs_baseline()),
            // These would have been found above, if this CPU had them.
            msr::LBR_SELECT | msr::LBR_TOS | msr::LBR_CTL | msr::LBR_DEPTH => (Register::Inert(0), false),
            _ if msr.is_event_filter() && pmu.is_intel() => (Register::Inert(u64::MAX), pmu.exists()),
            _ if is_lbr_entry(msr) => (Register::Inert(0), false),
            _ => {
                // Auto counter reload and architectural PEBS bring these, and this CPU has neither.
                let reload = [msr::V6_GP_CFG_B, msr::V6_GP_CFG_C, msr::V6_FIXED_CFG_B, msr::V6_FIXED_CFG_C];
                among(msr::PERFEVTSEL, Register::Select, true)
                    .or_else(|| among(msr::PMC, Register::LegacyCounter, true))
                    .or_else(|| among(msr::A_PMC, general, pmu.has_full_width_writes()))
                    .or_else(|| among(msr::FIXED_CTR, fixed, true))
                    .or_else(|| among(msr::V6_GP_CTR, general, v6))
                    .or_else(|| among(msr::V6_GP_CFG_A, Register::Select, v6))
                    .or_else(|| among(msr::V6_FIXED_CTR, fixed, v6))
                    .or_else(|| reload.into_iter().find_map(|range| among(range, |_| Register::Inert(0), false)))?
            }
        })
    }

    /// The same for AMD's addresses. The L3 and data-fabric counters hold their values and count nothing.
    fn amd_register(&self, msr: Msr) -> Option<(Register, bool)> {
        let (global, amd) = (self.pmu.has_global_registers(), self.pmu.amd);
        let general = |index| Register::Counter(Counter::General(index));
        let among = |range: MsrRange, register: fn(u8) -> Register, count: u8| {
            range.index_of(msr).map(|index| (register(index), index < count))
        };
        let extended = if amd.core_extension { u8::MAX } else { 0 };
        Some(match msr {
            _ if msr < msr::AMD_GLOBAL_STATUS => return None,
            msr::AMD_GLOBAL_CTL => (Register::GlobalControl, global),
            msr::AMD_GLOBAL_STATUS => (Register::Status, global),
            msr::AMD_GLOBAL_STATUS_CLR => (Register::StatusClear, global),
            msr::AMD_GLOBAL_STATUS_SET => (Register::StatusSet, global),
            _ => among(msr::AMD_CTL, Register::Select, extended)
                .or_else(|| among(msr::AMD_CTR, general, extended))
                .or_else(|| among(msr::AMD_LEGACY_CTL, Register::Select, u8::MAX))
                .or_else(|| among(msr::AMD_LEGACY_CTR, general, u8::MAX))
                .or_else(|| among(msr::AMD_L3_CTL, |_| Register::Inert(u64::MAX), amd.l3_counters))
                .or_else(|| among(msr::AMD_L3_CTR, |_| Register::Inert(AMD_UNCORE_MAXIMUM), amd.l3_counters))
                .or_else(|| among(msr::AMD_DF_CTL, |_| Register::Inert(u64::MAX), amd.fabric_counters))
                .or_else(|| among(msr::AMD_DF_CTR, |_| Register::Inert(AMD_UNCORE_MAXIMUM), amd.fabric_counters))?,
        })
    }

    /// SDM vol. 3B, "IA32_PERF_GLOBAL_INUSE MSR". Its top bit says that something may raise a PMI.
    fn in_use(&self) -> u64 {
        const PMI_IN_USE: u64 = 1 << 63;
        let used = slots(self.rules.counters).map(counter_at).filter(|&counter| match counter {
            Counter::General(_) => EventSelect::from_bits(self.units[slot(counter)].select).event() != 0,
            Counter::Fixed(index) => self.fixed_control & FixedControl::COUNTING.at(index) != 0,
        });
        let interrupts = slots(self.rules.counters).any(|slot| self.decode(counter_at(slot)).interrupt);
        Global::of(used).into_bits() | if interrupts || self.pebs.enabled != 0 { PMI_IN_USE } else { 0 }
    }
}
