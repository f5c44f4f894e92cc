//! An event of a file, encoded for one CPU.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::registers::EventSelect;
use crate::{Counter, Msr, Pmu, Unit, Vendor};

/// One way to program an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Programming {
    /// The event selector, without enable or ring bits.
    pub select: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub second_msr: Option<(Msr, u64)>,
    /// The general counter that it is tied to, where each counter has a programming of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only_on: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEvent {
    /// On a hybrid CPU it starts with the kind of core, as in `cpu_atom/INST_RETIRED.ANY`.
    pub name: String,
    #[serde(skip)]
    pub description: String,
    pub unit: Unit,
    pub(super) vendor: Vendor,
    /// Never empty. An offcore event has one for each of the MSRs that can hold its filter.
    pub programmings: Vec<Programming>,
    /// The further MSRs that can hold the filter, where the file leaves out the event selectors that go with them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_msrs: Vec<Msr>,
    /// The allowed counters, as their bits in PERF_GLOBAL_CTRL.
    pub(super) counters: u64,
}

/// What an event needs besides an event selector of PMU version 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    SecondMsr(Msr, u64),
    Umask2,
    EqualFlag,
    AnyThread,
}

impl Need {
    /// Whether `pmu` enumerates it. CPUID says nothing of second MSRs, so those never are.
    pub fn is_offered_by(self, pmu: &Pmu) -> bool {
        match self {
            Self::SecondMsr(..) => false,
            Self::Umask2 => pmu.extended.is_some_and(|leaf| leaf.umask2),
            Self::EqualFlag => pmu.extended.is_some_and(|leaf| leaf.equal_flag),
            Self::AnyThread => pmu.has_any_thread(),
        }
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::SecondMsr(msr, _) => write!(f, "a second MSR ({:#x})", msr.0),
            Self::Umask2 => f.write_str("the extended unit mask"),
            Self::EqualFlag => f.write_str("the equal flag"),
            Self::AnyThread => f.write_str("AnyThread"),
        }
    }
}

impl FileEvent {
    /// The first programming's event selector. A fixed counter's event has a stand-in that no register takes.
    pub fn select(&self) -> u64 {
        self.programmings[0].select
    }

    /// The core counters of `pmu` on which the file allows the first programming.
    pub fn counters(&self, pmu: &Pmu) -> impl Iterator<Item = Counter> + Clone + use<> {
        self.counters_for(self.programmings[0], pmu)
    }

    pub fn counters_for(&self, programming: Programming, pmu: &Pmu) -> impl Iterator<Item = Counter> + Clone + use<> {
        let tied = programming.only_on.map(|index| Counter::General(index).global_bit());
        let allowed = if self.unit == Unit::Core { tied.unwrap_or(self.counters) } else { 0 };
        pmu.counters().filter(move |counter| allowed & counter.global_bit() != 0)
    }

    /// Every MSR that can hold its filter.
    pub fn second_msrs(&self) -> impl Iterator<Item = Msr> {
        let paired = self.programmings.iter().filter_map(|programming| Some(programming.second_msr?.0));
        paired.chain(self.other_msrs.iter().copied())
    }

    /// The fixed counter that this event belongs to, if no general counter can count it.
    pub fn fixed_counter(&self) -> Option<Counter> {
        self.counters.trailing_zeros().checked_sub(32).map(|index| Counter::Fixed(index as u8))
    }

    pub fn needs(&self) -> Vec<Need> {
        let is_intel_core = self.vendor == Vendor::Intel && self.unit == Unit::Core;
        let select = EventSelect::from(if is_intel_core { self.select() } else { 0 });
        let needs = [
            self.programmings[0].second_msr.map(|(msr, value)| Need::SecondMsr(msr, value)),
            (select.umask2() != 0).then_some(Need::Umask2),
            select.equal().then_some(Need::EqualFlag),
            select.any_thread().then_some(Need::AnyThread),
        ];
        needs.into_iter().flatten().collect()
    }
}
