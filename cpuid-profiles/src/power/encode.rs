//! From a group of raw codes to register values, as Linux's driver computes them in a guest.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::{Code, Freeze, Isa, Mmcr0, Mmcr1, Mmcr2, Mmcr3, Mmcra, Pmc, Pmu, Spr};
use crate::{Error, Result};

/// The hardware needs some mode for continuous sampling; this one follows data-cache misses.
const DEFAULT_SDAR_MODE: u8 = 2;

/// A state in which events are not counted, under perf's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exclude {
    User,
    Kernel,
    Hypervisor,
    Idle,
}

impl FromStr for Exclude {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name.trim().to_ascii_lowercase().as_str() {
            "user" => Self::User,
            "kernel" => Self::Kernel,
            "hv" | "hypervisor" => Self::Hypervisor,
            "idle" => Self::Idle,
            _ => refuse!("the states are user, kernel, hv and idle"),
        })
    }
}

/// Which branches the history keeps. The value is MMCRA's `ifm`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BranchFilter {
    Any = 0,
    AnyCall = 1,
    Indirect = 2,
    Conditional = 3,
}

impl FromStr for BranchFilter {
    type Err = Error;

    /// Takes the names of `perf record --branch-filter`.
    fn from_str(name: &str) -> Result<Self> {
        Ok(match name.trim().to_ascii_lowercase().replace('-', "_").as_str() {
            "any" => Self::Any,
            "any_call" => Self::AnyCall,
            "ind_call" => Self::Indirect,
            "cond" => Self::Conditional,
            _ => refuse!("POWER has no such filter; it has any and any_call, and from POWER10 ind_call and cond"),
        })
    }
}

/// The registers that make a group of events count. Enabling alerts adds `pmae` and `fcece` to MMCR0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Programming {
    /// The counter of each event, in the order given.
    pub counters: Vec<Pmc>,
    pub mmcr0: Mmcr0,
    pub mmcr1: Mmcr1,
    pub mmcr2: Mmcr2,
    pub mmcr3: Option<Mmcr3>,
    pub mmcra: Mmcra,
}

impl Programming {
    pub fn registers(&self) -> impl Iterator<Item = (Spr, u64)> + use<> {
        let always = [
            (Spr::MMCR0, self.mmcr0.into()),
            (Spr::MMCR1, self.mmcr1.into()),
            (Spr::MMCR2, self.mmcr2.into()),
            (Spr::MMCRA, self.mmcra.into()),
        ];
        always.into_iter().chain(self.mmcr3.map(|mmcr3| (Spr::MMCR3, mmcr3.into())))
    }
}

impl Pmu {
    pub fn has_filter(&self, filter: BranchFilter) -> bool {
        self.branch_history_entries > 0
            && (self.isa >= Isa::V3_1 || matches!(filter, BranchFilter::Any | BranchFilter::AnyCall))
    }

    /// Programs `codes` to count at once.
    pub fn encode(&self, codes: &[u64], exclude: &[Exclude], filter: Option<BranchFilter>) -> Result<Programming> {
        let codes = codes.iter().map(|&bits| Code::new(self.isa, bits)).collect::<Result<Vec<_>>>()?;
        let counters = assign_counters(&codes)?;
        self.check_shared_fields(&codes)?;
        let filter = self.filter(&codes, filter)?;
        let is_3_1 = self.isa >= Isa::V3_1;
        let freeze = Freeze::new()
            .with_problem(exclude.contains(&Exclude::User))
            .with_privileged(exclude.contains(&Exclude::Kernel))
            .with_hypervisor(exclude.contains(&Exclude::Hypervisor))
            .with_wait(exclude.contains(&Exclude::Idle));

        let (mut mmcr1, mut mmcr2, mut mmcr3, mut mmcra) = (Mmcr1::new(), Mmcr2::new(), Mmcr3::new(), 0);
        for (code, &pmc) in codes.iter().zip(&counters) {
            let Code { common, added, .. } = code;
            mmcr1 = mmcr1.with_event(pmc, common.unit(), common.combine(), common.selector());
            mmcr1.set_cache_qualifier(mmcr1.cache_qualifier() | common.cache_select() & 0b11);
            mmcr1.set_radix_scope(mmcr1.radix_scope() | added.radix_scope());
            mmcr2 = mmcr2.with_freeze(pmc, freeze);
            if common.unit() == 6 {
                mmcr2.set_l2l3_select(added.l2l3_select());
            }
            mmcr3 = mmcr3.with_source(pmc, added.source());
            mmcra |= u64::from(sampling(code));
        }
        let mut mmcra = Mmcra::from(mmcra).with_ifm(filter.unwrap_or(0)).with_bhrbrd(is_3_1 && filter.is_none());
        if mmcra.sample_enable() {
            mmcra.set_sdar_mode(0);
        }
        let mmcr0 = Mmcr0::new()
            .with_pmc1ce(counters.contains(&Pmc::FIRST))
            .with_pmcjce(counters.iter().any(|&pmc| pmc != Pmc::FIRST))
            .with_fc56(counters.iter().all(|pmc| pmc.is_programmable()))
            .with_pmccext(is_3_1)
            .with_cc56run(is_3_1);
        Ok(Programming { counters, mmcr0, mmcr1, mmcr2, mmcr3: is_3_1.then_some(mmcr3), mmcra })
    }

    /// MMCRA's `ifm`, if branches are to be recorded.
    fn filter(&self, codes: &[Code], asked: Option<BranchFilter>) -> Result<Option<u8>> {
        if asked.is_some_and(|filter| !self.has_filter(filter)) {
            refuse!("{} does not have this branch filter", self.cpu);
        }
        let in_code = codes.iter().find(|code| code.common.bhrb()).map(|code| code.common.ifm());
        match (asked.map(|filter| filter as u8), in_code) {
            (Some(asked), Some(own)) if asked != own => refuse!("the event's code asks for another branch filter"),
            (asked, own) => Ok(asked.or(own)),
        }
    }

    /// Some fields exist once for all counters, so the events that use one must agree on it.
    fn check_shared_fields(&self, codes: &[Code]) -> Result<()> {
        let is_l2_or_l3 = |code: &Code| (6..=9).contains(&code.common.unit());
        let is_power9 = self.isa == Isa::V3_0;
        let mut settled = BTreeMap::new();
        for code in codes {
            let Code { common, added, bits } = *code;
            let selectable = common.pmc() <= 4;
            let sampled = u64::from(common.sample_eligibility() << 2 | common.sample_mode());
            let threshold = sampling(code).with_sample_enable(false).with_sample_mode(0).with_sample_eligibility(0);
            let uses = [
                ("cache qualifier", selectable && !is_l2_or_l3(code), (common.cache_select() & 0b11).into()),
                ("radix scope", selectable, added.radix_scope().into()),
                ("L2 or L3 selector", is_power9 && is_l2_or_l3(code), common.selector().into()),
                ("L2 or L3 selection", common.unit() == 6, added.l2l3_select().into()),
                ("sampling mode", common.marked(), sampled),
                ("threshold", common.threshold_event() != 0, threshold.with_sdar_mode(0).into()),
                ("branch filter", common.bhrb(), common.ifm().into()),
                ("event-based bit", true, common.ebb().into()),
            ];
            for (field, _, value) in uses.into_iter().filter(|(_, used, _)| *used) {
                let (first, first_value) = *settled.entry(field).or_insert((bits, value));
                if first_value != value {
                    refuse!("{first:#x} and {bits:#x} cannot count at once: they differ in the {field}");
                }
            }
        }
        if let Some(code) = codes.iter().find(|code| is_power9 && is_l2_or_l3(code))
            && !codes.iter().any(|code| is_l2_or_l3(code) && code.common.pmc() == 4)
        {
            let (bits, partner) = (code.bits, u64::from(code.common.with_pmc(4)));
            refuse!("{bits:#x} is an L2 or L3 event, which counts only beside one on PMC4: try {bits:#x},{partner:#x}");
        }
        Ok(())
    }
}

/// Each code's own counter, or else the lowest free one.
fn assign_counters(codes: &[Code]) -> Result<Vec<Pmc>> {
    let named: Vec<_> = codes.iter().filter_map(|code| code.pmc()).collect();
    if let Some(pmc) = Pmc::ALL.into_iter().find(|pmc| named.iter().filter(|other| *other == pmc).count() > 1) {
        refuse!("two events need {pmc}");
    }
    let mut free = Pmc::PROGRAMMABLE.into_iter().filter(|pmc| !named.contains(pmc));
    let counters = codes.iter().map(|code| code.pmc().or_else(|| free.next())).collect::<Option<_>>();
    counters.ok_or_else(|| Error::Invalid("more than four events need a programmable counter".to_owned()))
}

/// One event's part of MMCRA.
fn sampling(Code { common: code, .. }: &Code) -> Mmcra {
    let mmcra = Mmcra::new()
        .with_threshold_event(code.threshold_event())
        .with_threshold_start(code.threshold_start())
        .with_threshold_stop(code.threshold_stop())
        .with_threshold_compare(code.threshold_compare());
    match (code.marked(), code.sdar_mode()) {
        (true, _) => mmcra
            .with_sample_enable(true)
            .with_sample_mode(code.sample_mode())
            .with_sample_eligibility(code.sample_eligibility()),
        (false, 0) => mmcra.with_sdar_mode(DEFAULT_SDAR_MODE),
        (false, mode) => mmcra.with_sdar_mode(mode),
    }
}
