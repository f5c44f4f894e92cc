//! Version 6's addresses for the counters and selects, from MSR 0x1900.

use super::VERSION_6;
use crate::x86::support::*;

const ALIASES: Need = Need("needs PMU version 6", |pmu| pmu.has_v6_aliases());

fn counter_alias(counter: Counter) -> Msr {
    if counter.is_fixed() { msr::V6_FIXED_CTR } else { msr::V6_GP_CTR }.at(counter.index())
}

/// The aliases from MSR 0x1900 exist from version 6, and then only for the counters that exist.
#[case(group = "enumeration", needs = [needs::INTEL], sweep = sweep::versions_and_holes)]
fn aliases_need_version_6(pmu: &Pmu, g: &mut Guest) {
    for counter in (0..12).map(Counter::General).chain((0..8).map(Counter::Fixed)) {
        let select = (!counter.is_fixed()).then(|| msr::V6_GP_CFG_A.at(counter.index()));
        for register in select.into_iter().chain([counter_alias(counter)]) {
            if pmu.has_v6_aliases() && pmu.has(counter) {
                g.try_wrmsr(register, 0u64).expect_none(VERSION_6);
                g.try_rdmsr(register).fault.expect_none(VERSION_6);
            } else {
                expect_absent(g, register, 0xc0);
            }
        }
    }
}

/// What is written to a counter or select through its version 6 alias reads from its older address, and the other way
/// round. An alias takes a counter's full width, and no more.
#[case(group = "registers", needs = [ALIASES], sweep = sweep::sparse_bitmaps, also_emulated)]
fn aliases_hold_one_value(pmu: &Pmu, g: &mut Guest) {
    let alias_of = |register| {
        let select = pmu.general_counters().find(|counter| pmu.select_msr(counter.index()) == register);
        let counter = pmu.counters().find(|&counter| pmu.counter_msr(counter) == register);
        select.map(|counter| msr::V6_GP_CFG_A.at(counter.index())).or(counter.map(counter_alias))
    };
    let aliased = |(register, value)| Some(([alias_of(register)?, register], value));
    let registers: Vec<_> = state_registers(pmu).into_iter().filter_map(aliased).collect();
    g.in_variant_form(|g| {
        for (written, change, kind) in [(0, 0, "new"), (1, 0x5500, "old")] {
            g.context(format_args!("after all were written at their {kind} addresses"));
            registers.iter().for_each(|(addresses, value)| g.wrmsr(addresses[written], value ^ change));
            for (addresses, value) in &registers {
                g.rdmsr(addresses[1 - written]).expect_eq(value ^ change, VERSION_6);
            }
        }
        for counter in pmu.counters() {
            let (alias, value) = (counter_alias(counter), 1 << (pmu.width(counter) - 2) | 1u64 << 31);
            g.context(format_args!("after WRMSR {alias} = {value:#x}"));
            g.wrmsr(alias, value);
            g.try_wrmsr(alias, 1u64 << 63).expect_gp(basis::RESERVED_BITS);
            g.rdpmc(counter).expect_eq(value, VERSION_6);
        }
    });
}

/// A driver that uses only the version 6 aliases, as Linux does there, gets an exact count from each general counter.
#[case(group = "registers", needs = [ALIASES, needs::EXACT])]
fn aliases_drive_a_counter(pmu: &Pmu, g: &mut Guest) {
    for counting in rounds(g, Counting::everywhere(pmu, Event::Branches)).concat() {
        let (select, counter) = (msr::V6_GP_CFG_A.at(counting.counter.index()), counter_alias(counting.counter));
        g.context(counting);
        g.wrmsr(msr::GLOBAL_CTRL, counting.counter.global_bit());
        g.wrmsr(counter, 0u64);
        let tally = g.tally_of(|g| {
            g.wrmsr(select, counting.select);
            workload::spin(g, 100);
            g.wrmsr(select, 0u64);
        });
        workload::spin(g, 100);
        Count::once(counting, g.rdmsr(counter).shown_as(Shown::Count), tally).expect_exact(g, VERSION_6);
    }
}
