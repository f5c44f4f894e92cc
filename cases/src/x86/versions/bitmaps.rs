//! Counters that only a bitmap enumerates: in ECX of leaf 0xA from version 5, and in leaf 0x23.

use pmucheck_profiles::cpuid::{self, EAX, EBX};

use super::EXTENDED_LEAF;
use crate::x86::enumeration::exists_if_enumerated;
use crate::x86::support::*;

/// Slots, bad speculation, frontend bound and retiring.
const LATER_FIXED: std::ops::RangeInclusive<u8> = 3..=6;

/// Leaf 0x23 exists only where leaf 7 says so. Its bitmaps set a bit for what is there, and hold every counter and
/// event of leaf 0xA.
#[case(group = "enumeration", needs = [needs::INTEL], sweep = sweep::versions)]
fn extended_leaf_includes_leaf_0xa(pmu: &Pmu, g: &mut Guest) {
    let flag = cpuid::HAS_EXTENDED;
    let enumerated = g.cpuid(flag.id.leaf, flag.id.subleaf)[flag.register].masked(flag.mask.into());
    let wanted = if pmu.extended.is_some() { flag.mask.into() } else { 0 };
    enumerated.named("leaf 7's flag for leaf 0x23").expect_eq(wanted, EXTENDED_LEAF);
    let Some(leaf) = pmu.extended else { return };
    let basic = Pmu { extended: None, ..pmu.clone() };
    let [counters, events] = [cpuid::EXTENDED_COUNTERS, cpuid::EXTENDED_EVENTS].map(|id| g.cpuid(id.leaf, id.subleaf));
    let bitmaps = [
        (&counters[EAX], "general counters", leaf.general_mask, basic.general_bits()),
        (&counters[EBX], "fixed counters", leaf.fixed_mask, basic.fixed_bits()),
        (&events[EAX], "events", leaf.events.0, basic.events().0),
    ];
    for (bitmap, kind, all, in_leaf_0xa) in bitmaps {
        bitmap.named(format_args!("the {kind} of leaf 0x23")).expect_eq(all.into(), EXTENDED_LEAF);
        let shared = bitmap.masked(in_leaf_0xa.into()).named(format_args!("the {kind} of leaf 0xA that leaf 0x23 has"));
        shared.expect_eq(in_leaf_0xa.into(), EXTENDED_LEAF);
    }
}

/// Exactly the counters in the bitmaps exist and have a global enable, whatever holes lie between them, and each counts.
#[case(group = "enumeration", needs = [needs::INTEL, needs::GLOBAL], sweep = sweep::sparse_bitmaps)]
fn sparse_counters(pmu: &Pmu, g: &mut Guest) {
    let general = (0..msr::PMC.length).map(Counter::General);
    for counter in general.chain((0..=*LATER_FIXED.end()).map(Counter::Fixed)) {
        exists_if_enumerated(pmu, g, counter);
        g.try_wrmsr(msr::GLOBAL_CTRL, counter.global_bit()).expect_gp_if(!pmu.has(counter), basis::ENUMERATION);
    }
    for round in rounds(g, Counting::all(pmu, Event::Branches)) {
        let mut meter = Meter::program(pmu, g, round);
        for count in meter.window(g, workload::everything) {
            if count.counting.event == Event::Branches {
                count.expect_exact(g, basis::ENUMERATION);
            } else {
                count.value.expect_at_least(1, basis::ENUMERATION);
            }
        }
        meter.release(g);
    }
}

/// Each of fixed counters 3 to 6 counts what a general counter beside it counts for the same top-down event, among
/// mispredicts and among cache misses. One that is not enumerated cannot be enabled.
#[case(group = "enumeration", needs = [needs::INTEL, needs::GLOBAL], sweep = sweep::versions)]
fn later_fixed_counters_match_general_ones(pmu: &Pmu, g: &mut Guest) {
    const SAME_EVENT: Basis =
        Basis::Heuristic("two counters of one event that start and stop together differ by far less than an eighth");
    const SLOTS_AT_THE_EDGES: u64 = 64;
    for (index, event) in LATER_FIXED.filter_map(|index| Some((index, Event::of_fixed_counter(index)?))) {
        if !pmu.has(Counter::Fixed(index)) {
            g.try_wrmsr(msr::FIXED_CTR_CTRL, FixedControl::COUNTING.at(index)).expect_gp(basis::RESERVED_BITS);
            continue;
        }
        let general = Counting::everywhere(pmu, event).find(|counting| !counting.counter.is_fixed());
        let pair = general.map(|general| [Counting::new(pmu, Counter::Fixed(index), event), general]);
        let Some(pair) = pair.filter(|&pair| rounds(g, pair).len() == 1) else {
            g.not_verified(format_args!("fixed{index} against a general counter: none can count {event} beside it"));
            continue;
        };
        let mut meter = Meter::program(pmu, g, pair);
        for mispredicts in [true, false] {
            g.context(if mispredicts { "over random branches" } else { "over cache misses" });
            let counts = meter.window(g, |g| match mispredicts {
                true => workload::decisions(g, 500, true),
                false => workload::loads(g, 100, true),
            });
            let (eighth, edges) = (g.scaled(&counts[1].value, 1, 3), g.constant(SLOTS_AT_THE_EDGES.wrapping_neg()));
            expect_close(g, &counts[0].value, &counts[1].value, &eighth.since(&edges), SAME_EVENT);
        }
        meter.release(g);
        g.context("");
    }
}

/// IA32_PERF_METRICS and its RDPMC type exist exactly where IA32_PERF_CAPABILITIES says so.
#[case(group = "enumeration", needs = [needs::INTEL], sweep = sweep::versions)]
fn metrics_need_their_capability(pmu: &Pmu, g: &mut Guest) {
    let has_metrics = pmu.capabilities.is_some_and(|capabilities| capabilities.perf_metrics());
    g.try_rdpmc(RdpmcSelector::new().with_kind(RdpmcSelector::METRICS)).fault.expect_gp_if(!has_metrics, basis::RDPMC);
    if has_metrics {
        g.try_rdmsr(msr::PERF_METRICS).fault.expect_none(basis::FEATURE_MSRS);
    } else {
        expect_absent(g, msr::PERF_METRICS, 0);
    }
}
