//! Crafted CPUIDs: the fields that can be turned, and the spreads over which cases run.

use std::fmt;

use pmucheck_profiles::{AmdFeatures, Event, EventSet, ExtendedLeaf, Pmu, low_bits};

use crate::naming::Tier;

/// The crafted CPUIDs of a tier other than quick, given the PMU that the profile gets.
pub type Sweep = fn(&Pmu, Tier) -> Vec<CraftedCpuid>;

/// One field that a sweep turns.
pub struct Axis {
    name: &'static str,
    /// Stands before the value in a variant's name.
    tag: &'static str,
    /// Whether the value is a set of bits, which is written in hex.
    is_bitmap: bool,
    set: fn(&mut Pmu, u64),
}

impl Axis {
    const fn number(name: &'static str, tag: &'static str, set: fn(&mut Pmu, u64)) -> Self {
        Self { name, tag, is_bitmap: false, set }
    }

    const fn bitmap(name: &'static str, tag: &'static str, set: fn(&mut Pmu, u64)) -> Self {
        Self { name, tag, is_bitmap: true, set }
    }
}

/// Whether a field of a variant's configuration is a set of bits, and not a number.
pub fn is_bitmap(field: &str) -> bool {
    [FIXED_MASK, UNAVAILABLE_EVENTS, EXTENDED_GENERAL_MASK, EXTENDED_FIXED_MASK].iter().any(|axis| axis.name == field)
}

pub const VERSION: &Axis = &Axis::number("version", "v", set_version);
pub const GENERAL_COUNTERS: &Axis =
    &Axis::number("general_counters", "gp", |pmu, count| without_leaf_23(pmu).general.count = count as u8);
pub const FIXED_COUNTERS: &Axis = &Axis::number("fixed_counters", "fixed", |pmu, count| {
    without_leaf_23(pmu).fixed.count = count as u8;
    pmu.fixed_mask &= low_bits(count as u32) as u32;
});
pub const FIXED_MASK: &Axis =
    &Axis::bitmap("fixed_mask", "ecx", |pmu, mask| without_leaf_23(pmu).fixed_mask = mask as u32);
pub const EVENT_LENGTH: &Axis =
    &Axis::number("event_length", "len", |pmu, length| without_leaf_23(pmu).event_length = length as u8);
pub const UNAVAILABLE_EVENTS: &Axis = &Axis::bitmap("unavailable_events", "ebx", |pmu, mask| {
    without_leaf_23(pmu).unavailable_events = EventSet(mask as u32)
});
pub const GENERAL_WIDTH: &Axis = &Axis::number("general_width", "gpw", |pmu, bits| pmu.general.width = bits as u8);
pub const FIXED_WIDTH: &Axis = &Axis::number("fixed_width", "fixedw", |pmu, bits| pmu.fixed.width = bits as u8);
pub const FULL_WIDTH_WRITES: &Axis = &Axis::number("full_width_writes", "fw", |pmu, on| {
    pmu.capabilities = pmu.capabilities.map(|all| all.with_full_width_writes(on == 1))
});
pub const PDCM: &Axis =
    &Axis::number("pdcm", "pdcm", |pmu, on| pmu.capabilities = pmu.capabilities.filter(|_| on == 1));
pub const TSX: &Axis = &Axis::number("tsx", "tsx", |pmu, on| pmu.tsx = on == 1);
/// The next three can only take their feature away.
const LBR: &Axis = &Axis::number("lbr", "lbr", |pmu, _| {
    (pmu.lbr, pmu.capabilities) = (None, pmu.capabilities.map(|all| all.with_lbr_format(0)))
});
const PEBS: &Axis = &Axis::number("pebs", "pebs", |pmu, _| remove_pebs(pmu));
const DEBUG_STORE: &Axis = &Axis::number("debug_store", "ds", |pmu, _| pmu.debug_store = false);
pub const CORE_EXTENSION: &Axis = &Axis::number("core_extension", "ext", |pmu, on| {
    pmu.amd.core_extension = on == 1;
    pmu.general.count = pmu.amd.implied_core_counters();
});

pub const L3_COUNTERS: &Axis = &Axis::number("l3_counters", "cache", |pmu, count| pmu.amd.l3_counters = count as u8);
pub const FABRIC_COUNTERS: &Axis =
    &Axis::number("fabric_counters", "df", |pmu, count| pmu.amd.fabric_counters = count as u8);
pub const ANY_THREAD_DEPRECATED: &Axis =
    &Axis::number("any_thread_deprecated", "noany", |pmu, on| pmu.any_thread_deprecated = on == 1);
pub const UMASK2: &Axis = &Axis::number("umask2", "um", |pmu, on| leaf_23(pmu).umask2 = on == 1);
pub const EQUAL_FLAG: &Axis = &Axis::number("equal_flag", "eq", |pmu, on| leaf_23(pmu).equal_flag = on == 1);
/// Leaf 0xA keeps the counters below the first hole, so that the two leaves agree.
pub const EXTENDED_GENERAL_MASK: &Axis = &Axis::bitmap("extended_general_mask", "gpmap", |pmu, mask| {
    leaf_23(pmu).general_mask = mask as u32;
    pmu.general.count = pmu.general.count.min(mask.trailing_ones() as u8);
});
pub const EXTENDED_FIXED_MASK: &Axis = &Axis::bitmap("extended_fixed_mask", "fixedmap", |pmu, mask| {
    leaf_23(pmu).fixed_mask = mask as u32;
    pmu.fixed.count = pmu.fixed.count.min(mask.trailing_ones() as u8);
    pmu.fixed_mask &= low_bits(mask.trailing_ones()) as u32;
});

/// Leaf 0x23. Where there was none, it starts out saying what leaf 0xA does.
fn leaf_23(pmu: &mut Pmu) -> &mut ExtendedLeaf {
    let (general_mask, fixed_mask, events) = (pmu.general_bits(), pmu.fixed_bits(), pmu.events());
    pmu.extended.get_or_insert(ExtendedLeaf { general_mask, fixed_mask, events, ..ExtendedLeaf::default() })
}

/// Leaf 0x23 would overrule what is crafted in leaf 0xA.
fn without_leaf_23(pmu: &mut Pmu) -> &mut Pmu {
    pmu.extended = None;
    pmu
}

fn remove_pebs(pmu: &mut Pmu) {
    pmu.capabilities = pmu.capabilities.map(|all| {
        let all = all.with_pebs_format(0).with_pebs_trap(false).with_pebs_arch_registers(false);
        all.with_pebs_baseline(false).with_pebs_timing(false)
    });
}

/// A lower version also loses what it has no registers for. Version 0 keeps its counts, which must not matter.
fn set_version(pmu: &mut Pmu, version: u64) {
    let version = version as u8;
    if pmu.is_intel() && version < pmu.version {
        without_leaf_23(pmu).general.count = pmu.general.count.min(8);
        pmu.fixed.count = pmu.fixed.count.min(if version == 5 { 4 } else { 3 });
        pmu.fixed_mask &= if version == 5 { 0xf } else { 0 };
        pmu.capabilities = pmu.capabilities.map(|all| all.with_perf_metrics(false));
    }
    pmu.version = version;
}

/// Settings that are applied to a PMU in order.
#[derive(Clone, Default)]
pub struct CraftedCpuid(Vec<(&'static Axis, u64)>);

impl CraftedCpuid {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn settings(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.0.iter().map(|(axis, value)| (axis.name, *value))
    }

    pub fn apply(&self, base: &Pmu) -> Pmu {
        let mut pmu = base.clone();
        self.0.iter().for_each(|(axis, value)| (axis.set)(&mut pmu, *value));
        pmu
    }
}

impl fmt::Display for CraftedCpuid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, (Axis { tag, is_bitmap, .. }, value)) in self.0.iter().enumerate() {
            let separator = if index == 0 { "" } else { "_" };
            if *is_bitmap {
                write!(f, "{separator}{tag}{value:x}")?;
            } else {
                write!(f, "{separator}{tag}{value}")?;
            }
        }
        Ok(())
    }
}

/// Every combination of values, built up one axis at a time.
pub trait Grid {
    fn by(self, axis: &'static Axis, values: impl IntoIterator<Item = impl Into<u64>>) -> Vec<CraftedCpuid>;
}

impl Grid for Vec<CraftedCpuid> {
    fn by(self, axis: &'static Axis, values: impl IntoIterator<Item = impl Into<u64>>) -> Vec<CraftedCpuid> {
        let settings: Vec<_> = values.into_iter().map(|value| (axis, value.into())).collect();
        self.iter()
            .flat_map(|craft| settings.iter().map(|setting| CraftedCpuid([&craft.0[..], &[*setting]].concat())))
            .collect()
    }
}

pub fn grid() -> Vec<CraftedCpuid> {
    vec![CraftedCpuid::default()]
}

/// Each version from `lowest`, with full-width writes off and on. Upstream's test stops at version 5.
fn versions_and_writes(base: &Pmu, tier: Tier, lowest: u8) -> Vec<CraftedCpuid> {
    let versions = grid().by(VERSION, lowest..=if tier == Tier::Selftest { 5 } else { 6 });
    versions.by(FULL_WIDTH_WRITES, 0..=u8::from(base.has_full_width_writes()))
}

/// AMD with and without the core extension and PerfMonV2, and with the counts that PerfMonV2 can state.
fn amd_generations(base: &Pmu, counts: impl IntoIterator<Item = u8>) -> Vec<CraftedCpuid> {
    let without_v2 = grid().by(VERSION, [1u8]).by(CORE_EXTENSION, 0..=u8::from(base.amd.core_extension));
    let counts = counts.into_iter().filter(|&count| count <= base.general.count);
    let v2 = || grid().by(VERSION, (base.version >= 2).then_some(2u8));
    [without_v2, v2().by(GENERAL_COUNTERS, counts), v2().by(CORE_EXTENSION, [0u8])].concat()
}

/// The older kinds of PMU that the backend can give, in which other registers do the same job.
pub fn generations(base: &Pmu, _: Tier) -> Vec<CraftedCpuid> {
    if !base.is_intel() {
        let is_other = |craft: &CraftedCpuid| craft.apply(base) != *base;
        return amd_generations(base, [2]).into_iter().filter(is_other).collect();
    }
    let older = grid().by(VERSION, [1u8, 2].into_iter().filter(|&version| version < base.version));
    [older, grid().by(FULL_WIDTH_WRITES, base.has_full_width_writes().then_some(0u8))].concat()
}

/// Every version, also above the backend's, by every count of counters.
pub fn shapes(base: &Pmu, tier: Tier) -> Vec<CraftedCpuid> {
    if !base.is_intel() {
        return amd_generations(base, 0..=6);
    }
    let (general, fixed) = (base.general.count.min(8), base.fixed.count.min(3));
    let mut counts = grid().by(VERSION, 1..=6u8).by(GENERAL_COUNTERS, 0..=general).by(FIXED_COUNTERS, 0..=fixed);
    if tier == Tier::Exhaustive {
        counts.extend(counts.clone().by(FULL_WIDTH_WRITES, base.has_full_width_writes().then_some(0u8)));
    }
    [counts, grid().by(TSX, base.tsx.then_some(0u8))].concat()
}

pub fn general_counts(base: &Pmu, tier: Tier) -> Vec<CraftedCpuid> {
    if !base.is_intel() {
        return if tier == Tier::Selftest { Vec::new() } else { amd_generations(base, 0..=6) };
    }
    versions_and_writes(base, tier, 0).by(GENERAL_COUNTERS, 0..=base.general.count.min(8))
}

pub fn fixed_counts_and_masks(base: &Pmu, tier: Tier) -> Vec<CraftedCpuid> {
    let fixed = base.fixed.count.min(3);
    let shared = versions_and_writes(base, tier, 0).by(FIXED_COUNTERS, 0..=fixed).by(FIXED_MASK, 0..1u8 << fixed);
    // Further fixed counters have registers only at the backend's own version.
    let all = base.fixed_bits();
    let is_chosen = |mask: &u32| tier == Tier::Exhaustive || tier == Tier::Default && mask.count_ones() == 1;
    let masks = (1 << fixed..=all).filter(|mask| mask & !all == 0).filter(is_chosen);
    [shared, grid().by(FIXED_COUNTERS, 0..=fixed).by(FIXED_MASK, masks)].concat()
}

fn single_events() -> impl Iterator<Item = u64> {
    Event::all().map(|event| 1 << event as u8)
}

/// EBX lengths and masks. Upstream's masks are these bytes, repeated and cut to 13 bits.
pub fn event_masks(base: &Pmu, tier: Tier) -> Vec<CraftedCpuid> {
    if !base.is_intel() {
        return if tier == Tier::Selftest { Vec::new() } else { amd_generations(base, 1..=6) };
    }
    let all = low_bits(Event::COUNT.into());
    let patterns = [0xff, 0xaa, 0x55, 0xf0, 0x0f, 0xa0, 0x0a, 0x50, 0x05].map(|byte: u64| (byte * 0x101) & all);
    let cells = || versions_and_writes(base, tier, 1);
    let mut crafts = cells().by(EVENT_LENGTH, 0..=Event::COUNT + 1).by(UNAVAILABLE_EVENTS, patterns);
    if tier != Tier::Selftest {
        crafts.extend(cells().by(EVENT_LENGTH, [Event::COUNT]).by(UNAVAILABLE_EVENTS, single_events().chain([0])));
    }
    if tier == Tier::Exhaustive {
        crafts.extend(grid().by(EVENT_LENGTH, [Event::COUNT]).by(UNAVAILABLE_EVENTS, 0..=all));
    }
    crafts
}

/// Each event hidden by its bit, and all of them by a length of zero.
pub fn hidden_events(base: &Pmu, _: Tier) -> Vec<CraftedCpuid> {
    if !base.is_intel() {
        return Vec::new();
    }
    let masks = [low_bits(Event::COUNT.into())].into_iter().chain(single_events());
    [grid().by(UNAVAILABLE_EVENTS, masks), grid().by(EVENT_LENGTH, [0u8])].concat()
}

/// Counters narrower than the backend's, with the two kinds differing.
pub fn narrow_widths(base: &Pmu, _: Tier) -> Vec<CraftedCpuid> {
    let fits = |&(general, fixed): &(u8, u8)| base.is_intel() && general.max(fixed) < base.general.width;
    let widths = [(40, 44), (47, 33), (32, 36)].into_iter().filter(fits);
    widths.flat_map(|(general, fixed)| grid().by(GENERAL_WIDTH, [general]).by(FIXED_WIDTH, [fixed])).collect()
}

pub fn version_zero(base: &Pmu, _: Tier) -> Vec<CraftedCpuid> {
    grid().by(VERSION, base.is_intel().then_some(0u8))
}

pub fn without_pdcm(base: &Pmu, _: Tier) -> Vec<CraftedCpuid> {
    grid().by(PDCM, base.capabilities.map(|_| 0u8))
}

/// Each of Intel's versions, also above the backend's, or each of AMD's generations.
pub fn versions(base: &Pmu, tier: Tier) -> Vec<CraftedCpuid> {
    if !base.is_intel() {
        return generations(base, tier);
    }
    grid().by(VERSION, (1..=6u8).filter(|&version| version != base.version))
}

/// The versions, and AnyThread with its deprecation turned the other way.
pub fn any_thread(base: &Pmu, tier: Tier) -> Vec<CraftedCpuid> {
    let turned = grid().by(VERSION, [base.version.max(3)]).by(ANY_THREAD_DEPRECATED, [!base.any_thread_deprecated]);
    [versions(base, tier), turned].concat()
}

/// Leaf 0x23 with each choice of the second unit mask and the equality flag, whether or not the backend has them.
pub fn select_extensions(_: &Pmu, _: Tier) -> Vec<CraftedCpuid> {
    grid().by(UMASK2, [false, true]).by(EQUAL_FLAG, [false, true])
}

/// Bitmaps with holes in leaf 0x23, Clearwater Forest's among them, whether or not the backend has that leaf.
pub fn sparse_bitmaps(_: &Pmu, _: Tier) -> Vec<CraftedCpuid> {
    let maps = [(0xffu16, 0x77u8), (0xa5, 0x55), (0x35b, 0x2a), (0x02, 0x40)];
    let craft = |(general, fixed)| grid().by(EXTENDED_GENERAL_MASK, [general]).by(EXTENDED_FIXED_MASK, [fixed]);
    maps.into_iter().flat_map(craft).collect()
}

pub fn versions_and_holes(base: &Pmu, tier: Tier) -> Vec<CraftedCpuid> {
    [versions(base, tier), sparse_bitmaps(base, tier)].concat()
}

/// AMD with and without the flags for the L3 and data-fabric counters, whether or not the backend has them.
pub fn uncore(base: &Pmu, _: Tier) -> Vec<CraftedCpuid> {
    let l3 = grid().by(L3_COUNTERS, [0, AmdFeatures::L3_COUNTERS]);
    let crafts = l3.by(FABRIC_COUNTERS, [0, AmdFeatures::IMPLIED_FABRIC_COUNTERS]);
    crafts.into_iter().filter(|craft| craft.apply(base) != *base).collect()
}

/// Each way in which a VMM can withhold the branch records.
pub fn without_lbr(base: &Pmu, tier: Tier) -> Vec<CraftedCpuid> {
    match base.lbr_stack() {
        None => Vec::new(),
        Some(stack) if stack.is_architectural => grid().by(LBR, [0u8]),
        Some(_) => [grid().by(LBR, [0u8]), without_pdcm(base, tier), version_zero(base, tier)].concat(),
    }
}

/// The same for PEBS.
pub fn without_pebs(base: &Pmu, tier: Tier) -> Vec<CraftedCpuid> {
    let no_format = grid().by(PEBS, base.pebs().map(|_| 0u8));
    let no_capabilities = base.pebs().map_or_else(Vec::new, |_| without_pdcm(base, tier));
    [no_format.clone(), no_format.by(DEBUG_STORE, [0u8]), no_capabilities].concat()
}
