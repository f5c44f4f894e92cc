//! A typed description of an x86 core PMU, and what follows from it.

use crate::registers::PerfCapabilities;
use crate::{AvailableEvents, Counter, Encoding, Event, EventSet, Msr, Signature, Vendor, low_bits, msr, set_bits};

/// The general or the fixed counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Bank {
    pub count: u8,
    pub width: u8,
}

/// CPUID leaf 0x23. Where it exists, its bitmaps take the place of leaf 0xA's counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ExtendedLeaf {
    pub umask2: bool,
    pub equal_flag: bool,
    pub slots_per_cycle: u8,
    pub general_mask: u32,
    pub fixed_mask: u32,
    pub events: EventSet,
}

/// What AMD enumerates in leaves 0x80000001 and 0x80000022, besides PerfMonV2 and its count of core counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AmdFeatures {
    /// PerfCtrExtCore: the registers from 0xC0010200.
    pub core_extension: bool,
    pub l3_counters: u8,
    pub fabric_counters: u8,
    pub memory_controller_counters: u8,
    pub lbr_depth: u8,
}

/// A model-specific LBR. Its format is in [`PerfCapabilities`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LegacyLbr {
    pub depth: u8,
    pub from: Msr,
    pub to: Msr,
    pub info: Option<Msr>,
    /// Bit 63 of the source is a mispredict flag, although the format says otherwise (Knights Landing).
    pub mispredict_in_source: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lbr {
    Legacy(LegacyLbr),
    /// EAX, EBX and ECX of CPUID leaf 0x1C.
    Architectural([u32; 3]),
}

/// What a CPU, real or virtual, claims about its core PMU.
///
/// The fields hold what CPUID says, contradictions included. The methods say what follows from them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pmu {
    pub vendor: Vendor,
    pub signature: Signature,
    /// Zero means no PMU. On AMD, 2 stands for PerfMonV2 and 1 for the counters without it.
    pub version: u8,
    pub general: Bank,
    pub fixed: Bank,
    /// CPUID.0xA:ECX, which has a meaning from version 5.
    pub fixed_mask: u32,
    /// How many bits of `unavailable_events` are valid. Events beyond them are unavailable too.
    pub event_length: u8,
    /// CPUID.0xA:EBX.
    pub unavailable_events: EventSet,
    pub any_thread_deprecated: bool,
    pub extended: Option<ExtendedLeaf>,
    /// IA32_PERF_CAPABILITIES, which exists if CPUID has PDCM.
    pub capabilities: Option<PerfCapabilities>,
    /// DS and DTES64, which PEBS needs.
    pub debug_store: bool,
    /// RTM or HLE, which bring two bits of the event selector.
    pub tsx: bool,
    pub lbr: Option<Lbr>,
    pub amd: AmdFeatures,
    /// The events that a profile defines, by rising bit. CPUID says whether they are there, but not what they are.
    pub defined_events: &'static [Event],
}

impl Pmu {
    pub fn is_intel(&self) -> bool {
        self.vendor == Vendor::Intel
    }

    pub fn exists(&self) -> bool {
        self.version > 0
    }

    pub fn has_global_registers(&self) -> bool {
        self.version >= 2
    }

    pub fn has_full_width_writes(&self) -> bool {
        self.capabilities.is_some_and(|capabilities| capabilities.full_width_writes())
    }

    pub fn has_any_thread(&self) -> bool {
        self.version >= 3 && !self.any_thread_deprecated
    }

    /// Whether the aliases from MSR 0x1900 exist.
    pub fn has_v6_aliases(&self) -> bool {
        self.version >= 6
    }

    /// Whether leaf 0x23 says that a cycle has just one top-down slot.
    pub fn has_one_slot_per_cycle(&self) -> bool {
        self.extended.is_some_and(|leaf| leaf.slots_per_cycle == 1)
    }

    /// A bit for each general counter that exists.
    pub fn general_bits(&self) -> u32 {
        match self.extended {
            _ if !self.exists() => 0,
            Some(leaf) => leaf.general_mask,
            None => low_bits(self.general.count.into()) as u32,
        }
    }

    /// A bit for each fixed counter that exists.
    pub fn fixed_bits(&self) -> u32 {
        let counted = low_bits(self.fixed.count.into()) as u32;
        match (self.version, self.extended) {
            (0 | 1, _) => 0,
            (_, Some(leaf)) => leaf.fixed_mask,
            (2..=4, None) => counted,
            (_, None) => counted | self.fixed_mask,
        }
    }

    pub fn general_counters(&self) -> impl Iterator<Item = Counter> + Clone + use<> {
        set_bits(self.general_bits().into()).map(Counter::General)
    }

    pub fn fixed_counters(&self) -> impl Iterator<Item = Counter> + Clone + use<> {
        set_bits(self.fixed_bits().into()).map(Counter::Fixed)
    }

    pub fn counters(&self) -> impl Iterator<Item = Counter> + Clone + use<> {
        self.general_counters().chain(self.fixed_counters())
    }

    pub fn has(&self, counter: Counter) -> bool {
        let bits = if counter.is_fixed() { self.fixed_bits() } else { self.general_bits() };
        counter.index() < 32 && bits >> counter.index() & 1 == 1
    }

    pub fn width(&self, counter: Counter) -> u8 {
        if counter.is_fixed() { self.fixed.width } else { self.general.width }
    }

    /// The largest value that `counter` holds.
    pub fn maximum(&self, counter: Counter) -> u64 {
        low_bits(self.width(counter).into())
    }

    /// The architectural events that are available on the general counters.
    pub fn events(&self) -> AvailableEvents {
        let set = match (self.vendor, self.extended) {
            _ if !self.exists() => EventSet(0),
            (Vendor::Amd, _) => Event::all()
                .filter(|&event| event != Event::ReferenceCycles || self.signature.is_zen4_or_later())
                .filter(|event| event.encoding(Vendor::Amd).is_some())
                .collect(),
            (Vendor::Intel, Some(leaf)) => leaf.events,
            (Vendor::Intel, None) => EventSet(low_bits(self.event_length.into()) as u32 & !self.unavailable_events.0),
        };
        AvailableEvents { set, defined: self.defined_events }
    }

    /// The built-in events and the defined ones, whether or not they are available.
    pub fn known_events(&self) -> impl Iterator<Item = Event> + Clone + use<> {
        Event::all().chain(self.defined_events.iter().copied())
    }

    pub fn event_named(&self, name: &str) -> Option<Event> {
        self.known_events().find(|event| event.name().eq_ignore_ascii_case(name))
    }

    pub fn event_with_encoding(&self, encoding: Encoding) -> Option<Event> {
        self.known_events().find(|&event| self.encoding(event) == Some(encoding))
    }

    pub fn event_of_fixed_counter(&self, index: u8) -> Option<Event> {
        self.known_events().find(|event| event.fixed_counter() == Some(Counter::Fixed(index)))
    }

    /// Whether a general or a fixed counter can count `event`.
    pub fn can_count(&self, event: Event) -> bool {
        self.events().contains(event) || event.fixed_counter().is_some_and(|fixed| self.has(fixed))
    }

    pub fn encoding(&self, event: Event) -> Option<Encoding> {
        event.encoding(self.vendor)
    }

    /// The register through which a driver would usually reach `counter`: the oldest that takes a full-width value.
    /// The last resort is Intel's legacy register, which takes 32 bits and sign-extends them.
    pub fn counter_msr(&self, counter: Counter) -> Msr {
        match (self.vendor, counter) {
            (Vendor::Amd, _) if self.amd.core_extension => msr::AMD_CTR.at(counter.index()),
            (Vendor::Amd, _) => msr::AMD_LEGACY_CTR.at(counter.index()),
            (_, Counter::Fixed(index)) if index < msr::FIXED_CTR.length => msr::FIXED_CTR.at(index),
            (_, Counter::Fixed(index)) => msr::V6_FIXED_CTR.at(index),
            (_, Counter::General(index)) if index >= 8 && self.has_v6_aliases() => msr::V6_GP_CTR.at(index),
            (_, Counter::General(index)) if self.has_full_width_writes() => msr::A_PMC.at(index),
            (_, Counter::General(index)) => msr::PMC.at(index),
        }
    }

    /// The event selector of general counter `index`.
    pub fn select_msr(&self, index: u8) -> Msr {
        match self.vendor {
            Vendor::Amd if self.amd.core_extension => msr::AMD_CTL.at(index),
            Vendor::Amd => msr::AMD_LEGACY_CTL.at(index),
            Vendor::Intel if index >= 8 && self.has_v6_aliases() => msr::V6_GP_CFG_A.at(index),
            Vendor::Intel => msr::PERFEVTSEL.at(index),
        }
    }

    pub fn global_control_msr(&self) -> Msr {
        if self.is_intel() { msr::GLOBAL_CTRL } else { msr::AMD_GLOBAL_CTL }
    }

    pub fn global_status_msr(&self) -> Msr {
        if self.is_intel() { msr::GLOBAL_STATUS } else { msr::AMD_GLOBAL_STATUS }
    }

    pub fn status_clear_msr(&self) -> Msr {
        if self.is_intel() { msr::GLOBAL_OVF_CTRL } else { msr::AMD_GLOBAL_STATUS_CLR }
    }

    /// The register that sets status bits: from version 4 on Intel, and with PerfMonV2.
    pub fn status_set_msr(&self) -> Option<Msr> {
        match self.vendor {
            Vendor::Intel if self.version >= 4 => Some(msr::GLOBAL_STATUS_SET),
            Vendor::Amd if self.has_global_registers() => Some(msr::AMD_GLOBAL_STATUS_SET),
            _ => None,
        }
    }
}
