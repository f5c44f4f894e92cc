//! What a profile asked for against what it got, in words and as a table.

use std::fmt::Display;

use crate::profile::x86::sections;
use crate::{Counter, Event, Lbr, Pmu, Vendor};

/// A field of two PMUs, named by its key in a profile. A part that one of them lacks shows as `-`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Comparison {
    pub field: String,
    pub asked: String,
    pub offered: String,
}

fn listed<T: Display>(what: &str, items: impl Iterator<Item = T>) -> Option<String> {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    let plural = if items.len() > 1 { "s" } else { "" };
    (!items.is_empty()).then(|| format!("{what}{plural} {}", items.join(", ")))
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
                let events = self.events().0.count_ones();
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
        let pairs = self.values(self.vendor).zip(offered.values(self.vendor));
        pairs
            .filter(|((_, asked), (_, offered))| asked.is_some() || offered.is_some())
            .map(|((field, asked), (_, offered))| Comparison { field, asked: shown(asked), offered: shown(offered) })
            .collect()
    }

    /// What this PMU has and `got` lacks, each as a phrase such as "fixed counters 4, 5, 6".
    pub fn withheld(&self, got: &Pmu) -> Vec<String> {
        match (self.exists(), got.exists()) {
            (false, _) => return Vec::new(),
            (true, false) => return vec!["the whole PMU".to_owned()],
            (true, true) => {}
        }
        let version = (got.version < self.version).then(|| match self.is_intel() {
            true => format!("PMU version {} (got {})", self.version, got.version),
            false => "PerfMonV2".to_owned(),
        });
        let lacking = |counter: &Counter| !got.has(*counter);
        let named = [
            version,
            listed("general counter", self.general_counters().filter(lacking).map(Counter::index)),
            listed("fixed counter", self.fixed_counters().filter(lacking).map(Counter::index)),
            listed("event", self.events().iter().filter(|&event: &Event| !got.events().contains(event))),
        ];
        // Where a whole bank is missing, its counters are named above and its width is no further loss.
        let banks = [("general", self.general, got.general), ("fixed", self.fixed, got.fixed)].into_iter();
        let narrower = banks
            .filter(|(_, asked, got)| (1..asked.width).contains(&got.width))
            .map(|(what, asked, got)| format!("{}-bit {what} counters (got {})", asked.width, got.width));
        let uncore = self.uncore_counters().into_iter().zip(got.uncore_counters());
        let fewer = uncore.filter_map(|((what, asked), (_, got))| match got {
            _ if got >= asked => None,
            0 => Some(format!("{asked} {what} counters")),
            _ => Some(format!("{asked} {what} counters (got {got})")),
        });
        let features = self.features().into_iter().zip(got.features());
        let absent = features.filter(|((_, asked), (_, got))| *asked && !got).map(|((what, _), _)| what.to_owned());
        named.into_iter().flatten().chain(narrower).chain(fewer).chain(absent).collect()
    }

    fn uncore_counters(&self) -> [(&'static str, u8); 3] {
        let amd = self.amd;
        [
            ("L3", amd.l3_counters),
            ("data-fabric", amd.fabric_counters),
            ("memory-controller", amd.memory_controller_counters),
        ]
    }

    fn features(&self) -> [(&'static str, bool); 13] {
        let (capabilities, extended) = (self.capabilities.unwrap_or_default(), self.extended.unwrap_or_default());
        [
            ("the core counter extension", self.amd.core_extension),
            ("CPUID leaf 0x23", self.extended.is_some()),
            ("the second unit mask", extended.umask2),
            ("the equal flag", extended.equal_flag),
            ("AnyThread", self.has_any_thread()),
            ("full-width writes", capabilities.full_width_writes()),
            ("top-down metrics", capabilities.perf_metrics()),
            ("the debug store", self.debug_store),
            ("PEBS", self.debug_store && capabilities.pebs_format() != 0),
            ("adaptive PEBS", self.debug_store && capabilities.pebs_baseline()),
            ("the TSX filters", self.tsx),
            ("LBR", matches!(self.lbr, Some(Lbr::Legacy(_))) || self.amd.lbr_depth > 0),
            ("architectural LBR", matches!(self.lbr, Some(Lbr::Architectural(_)))),
        ]
    }
}
