//! Claims of a PMU that cannot all be true.

use crate::{AmdFeatures, Lbr, Pmu, low_bits};

impl Pmu {
    /// Where this PMU disagrees with itself or with the architecture, each as a sentence without its full stop.
    pub fn contradictions(&self) -> Vec<&'static str> {
        let has_counters = self.general.count > 0 || self.fixed.count > 0 || self.fixed_mask != 0;
        let mut rules = vec![
            (!self.exists() && has_counters, "version 0 means no PMU, yet there are counters"),
            (self.exists() && self.general_bits() == 0, "there is a PMU, but no general counter"),
            (self.general_bits() != 0 && self.general.width < 32, "the general counters have fewer than 32 bits"),
            (self.fixed_bits() != 0 && self.fixed.width < 32, "the fixed counters have fewer than 32 bits"),
        ];
        rules.extend(if self.is_intel() { self.intel_rules() } else { self.amd_rules() });
        rules.into_iter().filter_map(|(is_broken, sentence)| is_broken.then_some(sentence)).collect()
    }

    fn intel_rules(&self) -> Vec<(bool, &'static str)> {
        let capabilities = self.capabilities.unwrap_or_default();
        let basic = Pmu { extended: None, ..self.clone() };
        let counted_fixed = low_bits(self.fixed.count.into()) as u32;
        let (has_pebs, is_legacy) = (capabilities.pebs_format() != 0, matches!(self.lbr, Some(Lbr::Legacy(_))));
        vec![
            (self.version == 1 && self.fixed.count > 0, "fixed counters need version 2"),
            ((1..5).contains(&self.version) && self.fixed_mask != 0, "the fixed-counter bitmap needs version 5"),
            (
                self.version >= 5 && counted_fixed & !self.fixed_mask != 0,
                "the fixed-counter bitmap lacks counters that the count includes, and Linux reads only the bitmap",
            ),
            (self.exists() && self.event_length < 7, "the event length is below 7, so Linux will not use this PMU"),
            (
                u64::from(self.unavailable_events.0) > low_bits(self.event_length.into()),
                "an event beyond the event length is marked unavailable",
            ),
            (
                self.general_bits() >> 10 != 0 && !self.has_v6_aliases(),
                "general counters from 10 have no MSRs before version 6",
            ),
            (
                self.fixed_bits() >> 4 != 0 && !self.has_v6_aliases(),
                "fixed counters from 4 have no MSRs before version 6",
            ),
            (!self.exists() && self.extended.is_some(), "version 0 means no PMU, yet there is leaf 0x23"),
            (basic.general_bits() & !self.general_bits() != 0, "leaf 0x23 lacks general counters that leaf 0xA has"),
            (basic.fixed_bits() & !self.fixed_bits() != 0, "leaf 0x23 lacks fixed counters that leaf 0xA has"),
            (basic.events().set.0 & !self.events().set.0 != 0, "leaf 0x23 lacks events that leaf 0xA has"),
            (
                has_pebs && capabilities.pebs_format() != 0xf && !self.debug_store,
                "there is a PEBS format, but no debug store",
            ),
            (capabilities.pebs_baseline() && capabilities.pebs_format() < 4, "adaptive PEBS needs PEBS format 4"),
            (
                is_legacy && capabilities.lbr_format() == 0,
                "the legacy LBR has format 0, which a hypervisor's guests take for no LBR",
            ),
            (
                matches!(self.lbr, Some(Lbr::Legacy(lbr)) if !lbr.depth.is_power_of_two()),
                "the legacy LBR's depth is no power of two, so MSR_LASTBRANCH_TOS cannot wrap at it",
            ),
            (is_legacy && capabilities.lbr_format() > 7, "the legacy LBR has no known format"),
            (
                matches!(self.lbr, Some(Lbr::Architectural([eax, ..])) if eax as u8 == 0),
                "the architectural LBR allows no depth",
            ),
        ]
    }

    fn amd_rules(&self) -> Vec<(bool, &'static str)> {
        let (amd, v2) = (self.amd, self.version >= 2);
        vec![
            (v2 && !amd.core_extension, "PerfMonV2 without the core counter extension, whose registers it controls"),
            (!self.exists() && amd.core_extension, "version 0 means no PMU, yet there is the core counter extension"),
            (
                self.version == 1 && self.general.count != amd.implied_core_counters(),
                "without PerfMonV2 there are 6 core counters with the core counter extension, and otherwise 4",
            ),
            (
                !v2 && ![0, AmdFeatures::IMPLIED_FABRIC_COUNTERS].contains(&amd.fabric_counters),
                "without PerfMonV2 there are 4 data-fabric counters or none",
            ),
            (!v2 && amd.memory_controller_counters > 0, "memory-controller counters need PerfMonV2"),
            (!v2 && amd.lbr_depth > 0, "AMD's LBR needs PerfMonV2"),
        ]
    }
}
