//! The smaller of two PMUs: what a guest gets when a profile asks and a backend offers.

use crate::registers::PerfCapabilities;
use crate::{AmdFeatures, Bank, EventSet, ExtendedLeaf, Lbr, Pmu, low_bits};

impl Pmu {
    /// What is left of this PMU where only `offer` can be had. The CPU's identity is the offer's.
    pub fn within(&self, offer: &Pmu) -> Pmu {
        let version = self.version.min(offer.version);
        let defined_events = if self.defined_events.is_empty() { offer.defined_events } else { self.defined_events };
        let identity = Pmu { vendor: offer.vendor, signature: offer.signature, defined_events, ..Pmu::default() };
        if version == 0 {
            return identity;
        }
        let event_length = self.event_length.min(offer.event_length);
        let unavailable =
            (self.unavailable_events.0 | offer.unavailable_events.0) & low_bits(event_length.into()) as u32;
        let capabilities = self.capabilities.zip(offer.capabilities).map(|(asked, offered)| common(asked, offered));
        let has_lbr = self.lbr_stack().is_some() && self.lbr == offer.lbr && self.has_lbr_format_of(offer);
        let mut general = self.general.within(offer.general);
        let amd = self.amd.within(offer.amd);
        if !offer.is_intel() && !amd.core_extension {
            general.count = general.count.min(4);
        }
        Pmu {
            version,
            general,
            fixed: self.fixed.within(offer.fixed),
            fixed_mask: if version >= 5 { self.fixed_mask & offer.fixed_bits() } else { 0 },
            event_length,
            unavailable_events: EventSet(unavailable),
            any_thread_deprecated: self.any_thread_deprecated || offer.any_thread_deprecated,
            extended: self.extended.zip(offer.extended).map(|(asked, offered)| asked.within(offered)),
            capabilities: capabilities.map(|both| if has_lbr { both } else { both.with_lbr_format(0) }),
            debug_store: self.debug_store && offer.debug_store,
            tsx: self.tsx && offer.tsx,
            lbr: if has_lbr { self.lbr } else { None },
            amd,
            ..identity
        }
    }

    /// A guest is denied legacy LBR by another format, or by having no IA32_PERF_CAPABILITIES.
    fn has_lbr_format_of(&self, offer: &Pmu) -> bool {
        let format = |pmu: &Pmu| pmu.capabilities.map(|capabilities| capabilities.lbr_format());
        matches!(self.lbr, Some(Lbr::Architectural(_))) || format(self) == format(offer)
    }
}

impl Bank {
    fn within(self, offer: Self) -> Self {
        Self { count: self.count.min(offer.count), width: self.width.min(offer.width) }
    }
}

impl AmdFeatures {
    fn within(self, offer: Self) -> Self {
        Self {
            core_extension: self.core_extension && offer.core_extension,
            l3_counters: self.l3_counters.min(offer.l3_counters),
            fabric_counters: self.fabric_counters.min(offer.fabric_counters),
            memory_controller_counters: self.memory_controller_counters.min(offer.memory_controller_counters),
            lbr_depth: self.lbr_depth.min(offer.lbr_depth),
        }
    }
}

impl ExtendedLeaf {
    fn within(self, offer: Self) -> Self {
        Self {
            umask2: self.umask2 && offer.umask2,
            equal_flag: self.equal_flag && offer.equal_flag,
            slots_per_cycle: offer.slots_per_cycle,
            general_mask: self.general_mask & offer.general_mask,
            fixed_mask: self.fixed_mask & offer.fixed_mask,
            events: EventSet(self.events.0 & offer.events.0),
        }
    }
}

/// Flags can be taken away one by one, but a record format is the hardware's or nothing.
fn common(asked: PerfCapabilities, offered: PerfCapabilities) -> PerfCapabilities {
    let same = |asked: u8, offered: u8| if asked == offered { asked } else { 0 };
    let both = PerfCapabilities::from_bits(asked.into_bits() & offered.into_bits())
        .with_lbr_format(same(asked.lbr_format(), offered.lbr_format()))
        .with_pebs_format(same(asked.pebs_format(), offered.pebs_format()));
    let has_pebs = both.pebs_format() != 0;
    both.with_pebs_trap(has_pebs && offered.pebs_trap())
        .with_pebs_arch_registers(has_pebs && offered.pebs_arch_registers())
        .with_pebs_baseline(has_pebs && offered.pebs_baseline())
        .with_pebs_timing(has_pebs && offered.pebs_timing())
}
