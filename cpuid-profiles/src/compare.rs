//! What a profile asked for against what it got, in words and as a table.

use crate::profile::x86::sections;
use crate::{Counter, Lbr, Pmu, Vendor};

/// A field of two PMUs, named by its key in a profile. A part that one of them lacks shows as `-`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Comparison {
    pub field: String,
    pub asked: String,
    pub offered: String,
}

impl Pmu {
    fn values(&self, vendor: Vendor) -> impl Iterator<Item = (String, Option<String>)> {
        sections(self, vendor).into_iter().flat_map(|section| {
            section.rows.into_iter().map(move |(key, value)| {
                let field = format!("{}.{key}", section.name).trim_start_matches("pmu.").to_owned();
                (field, if section.is_present { Some(value.replace('"', "")) } else { None })
            })
        })
    }

    /// The version, counters and events in a few words.
    pub fn summary(&self) -> String {
        let (general, fixed) = (self.general_bits().count_ones(), self.fixed_bits().count_ones());
        match (self.version, self.is_intel()) {
            (0, _) => "no PMU".to_owned(),
            (version, true) => {
                let events = self.events().set.0.count_ones();
                format!("version {version}, {general} general and {fixed} fixed counters, {events} events")
            }
            (1, false) => format!("{general} core counters"),
            (_, false) => format!("PerfMonV2, {general} core counters"),
        }
    }

    /// Each field that this PMU has, named by its key in a profile, and its value.
    pub fn rows(&self) -> Vec<(String, String)> {
        let fields = self.values(self.vendor).filter_map(|(field, value)| Some((field, value?)));
        [("cpu.vendor".to_owned(), self.vendor.to_string())].into_iter().chain(fields).collect()
    }

    /// The fields of this PMU next to those of `offered`.
    pub fn compare(&self, offered: &Pmu) -> Vec<Comparison> {
        let shown = |value: Option<String>| value.unwrap_or("-".to_owned());
        // So that both call an event by the same name.
        let offered = Pmu { defined_events: self.defined_events, ..offered.clone() };
        let pairs = self.values(self.vendor).zip(offered.values(self.vendor));
        pairs
            .filter(|((_, asked), (_, offered))| asked.is_some() || offered.is_some())
            .map(|((field, asked), (_, offered))| Comparison { field, asked: shown(asked), offered: shown(offered) })
            .collect()
    }

    /// What this PMU has and `got` lacks, apart from events. Each has a key that never changes,
    /// and a phrase such as "fixed counters 4, 5, 6".
    pub fn withheld(&self, got: &Pmu) -> Vec<(String, String)> {
        let mut withheld = Vec::new();
        let mut add = |name: &str, phrase: String| withheld.push((name.to_owned(), phrase));
        if self.exists() && !got.exists() {
            add("version", "the whole PMU".to_owned());
        }
        if !self.exists() || !got.exists() {
            return withheld;
        }
        if got.version < self.version {
            let phrase = format!("PMU version {} (got {})", self.version, got.version);
            add("version", if self.is_intel() { phrase } else { "PerfMonV2".to_owned() });
        }
        for (kind, is_fixed, asked, bank) in
            [("general", false, self.general, got.general), ("fixed", true, self.fixed, got.fixed)]
        {
            let is_lacking = |counter: &Counter| counter.is_fixed() == is_fixed && !got.has(*counter);
            let lacking: Vec<_> = self.counters().filter(is_lacking).map(Counter::index).collect();
            if !lacking.is_empty() {
                let (plural, indexes) = (if lacking.len() > 1 { "s" } else { "" }, lacking.iter().map(u8::to_string));
                let phrase = format!("{kind} counter{plural} {}", Vec::from_iter(indexes).join(", "));
                add(&format!("{kind}_counters"), phrase);
            }
            // Where a whole bank is missing, its width is no further loss.
            if (1..asked.width).contains(&bank.width) {
                let phrase = format!("{}-bit {kind} counters (got {})", asked.width, bank.width);
                add(&format!("{kind}_width"), phrase);
            }
        }
        for ((key, what, asked), (_, _, got)) in self.uncore_counters().into_iter().zip(got.uncore_counters()) {
            if got < asked {
                let rest = if got == 0 { String::new() } else { format!(" (got {got})") };
                add(key, format!("{asked} {what} counters{rest}"));
            }
        }
        for ((key, what, asked), (_, _, got)) in self.features().into_iter().zip(got.features()) {
            if asked && !got {
                add(key, what.to_owned());
            }
        }
        withheld
    }

    fn uncore_counters(&self) -> [(&'static str, &'static str, u8); 3] {
        let amd = self.amd;
        [
            ("l3_counters", "L3", amd.l3_counters),
            ("fabric_counters", "data-fabric", amd.fabric_counters),
            ("memory_controller_counters", "memory-controller", amd.memory_controller_counters),
        ]
    }

    fn features(&self) -> [(&'static str, &'static str, bool); 13] {
        let (capabilities, extended) = (self.capabilities.unwrap_or_default(), self.extended.unwrap_or_default());
        [
            ("core_extension", "the core counter extension", self.amd.core_extension),
            ("extended", "CPUID leaf 0x23", self.extended.is_some()),
            ("umask2", "the second unit mask", extended.umask2),
            ("equal_flag", "the equal flag", extended.equal_flag),
            ("any_thread", "AnyThread", self.has_any_thread()),
            ("full_width_writes", "full-width writes", capabilities.full_width_writes()),
            ("perf_metrics", "top-down metrics", capabilities.perf_metrics()),
            ("debug_store", "the debug store", self.debug_store),
            ("pebs", "PEBS", self.debug_store && capabilities.pebs_format() != 0),
            ("adaptive_pebs", "adaptive PEBS", self.debug_store && capabilities.pebs_baseline()),
            ("tsx", "the TSX filters", self.tsx),
            ("lbr", "LBR", matches!(self.lbr, Some(Lbr::Legacy(_))) || self.amd.lbr_depth > 0),
            ("architectural_lbr", "architectural LBR", matches!(self.lbr, Some(Lbr::Architectural(_)))),
        ]
    }
}
