//! Two addresses for one register: version 6's from MSR 0x1900, and AMD's legacy ones.

use crate::x86::support::*;

const ALIASES: Need = Need("needs PMU version 6", |pmu| pmu.has_v6_aliases());
const WITH_ALIASES: &[Need] = &[needs::AMD, needs::CORE_EXTENSION, needs::EXACT];

/// What is written to a counter or event selector through its version 6 alias reads from its older address, and the
/// other way round. An alias takes a counter's full width, and no more.
#[case(needs = [ALIASES], sweep = sweep::sparse_bitmaps, also_emulated)]
fn aliases_hold_one_value(pmu: &Pmu, g: &mut Guest) {
    let alias_of = |register| {
        let select = pmu.general_counters().find(|counter| pmu.select_msr(counter.index()) == register);
        let counter = pmu.counters().find(|&counter| pmu.counter_msr(counter) == register);
        select.map(|counter| msr::V6_GP_CFG_A.at(counter.index())).or(counter.map(counter_alias))
    };
    let aliased = |(register, value)| Some(([alias_of(register)?, register], value));
    let registers: Vec<_> = state_registers(pmu).into_iter().filter_map(aliased).collect();
    g.maybe_emulated(|g| {
        for (written, change, kind) in [(0, 0, "new"), (1, 0x5500, "old")] {
            g.context(format_args!("after all were written at their {kind} addresses"));
            registers.iter().for_each(|(addresses, value)| g.wrmsr(addresses[written], value ^ change));
            for (addresses, value) in &registers {
                g.rdmsr(addresses[1 - written]).expect_eq(value ^ change, basis::VERSION_6);
            }
        }
        for counter in pmu.counters() {
            let (alias, value) = (counter_alias(counter), 1 << pmu.width(counter).saturating_sub(2) | 1u64 << 31);
            g.context(format_args!("after WRMSR {alias} = {value:#x}"));
            g.wrmsr(alias, value);
            if pmu.width(counter) < 64 {
                g.try_wrmsr(alias, 1u64 << 63).expect_gp(basis::RESERVED_BITS);
            }
            g.rdpmc(counter).expect_eq(value, basis::VERSION_6);
        }
    });
}

/// A driver that uses only the version 6 aliases, as Linux does there, gets an exact count from each general counter.
#[case(needs = [ALIASES, needs::EXACT])]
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
        Count::once(counting, g.rdmsr(counter).shown_as(Shown::Count), tally).expect_exact(g, basis::VERSION_6);
    }
}

fn aliased_counters(pmu: &Pmu) -> impl Iterator<Item = Counter> + Clone {
    pmu.general_counters().filter(|counter| counter.index() < msr::AMD_LEGACY_CTR.length)
}

/// The four legacy counters and event selectors are the first four extended ones: what is written to either reads from
/// both.
#[case(needs = WITH_ALIASES, sweep = sweep::shapes, also_emulated)]
fn amd_aliases_hold_one_value(pmu: &Pmu, g: &mut Guest) {
    let pairs = |counter: Counter| {
        let index = counter.index();
        let select = AmdEventSelect::new().with_event(0xc0 + index).with_event_high(index + 1).with_user(true);
        [
            ([msr::AMD_LEGACY_CTL.at(index), msr::AMD_CTL.at(index)], select.into_bits()),
            ([msr::AMD_LEGACY_CTR.at(index), msr::AMD_CTR.at(index)], distinct_value(pmu, counter)),
        ]
    };
    let registers: Vec<_> = aliased_counters(pmu).flat_map(pairs).collect();
    for (written, change, kind) in [(0, 0, "legacy"), (1, 0x5500, "extended")] {
        g.context(format_args!("after all were written at their {kind} addresses"));
        g.maybe_emulated(|g| {
            registers.iter().for_each(|(aliases, value)| g.wrmsr(aliases[written], value ^ change));
            for (aliases, value) in &registers {
                aliases.iter().for_each(|&alias| drop(g.rdmsr(alias).expect_eq(value ^ change, basis::CORE_REGISTERS)));
            }
        });
    }
}

/// A counter that is started through one of its event selectors is stopped through the other, and both addresses have
/// its count.
#[case(needs = WITH_ALIASES, sweep = sweep::generations)]
fn amd_aliases_drive_one_counter(pmu: &Pmu, g: &mut Guest) {
    let countings = aliased_counters(pmu).map(|counter| Counting::new(pmu, counter, Event::Branches));
    Meter::each(pmu, g, countings, |g, _, counting| {
        let (index, select) = (counting.counter.index(), counting.select);
        let (legacy, extended) = (msr::AMD_LEGACY_CTL.at(index), msr::AMD_CTL.at(index));
        g.wrmsr(extended, 0u64);
        if pmu.has_global_registers() {
            g.wrmsr(msr::AMD_GLOBAL_CTL, counting.counter.global_bit());
        }
        for (start, stop) in [(legacy, extended), (extended, legacy)] {
            g.context(format_args!("started through {start} and stopped through {stop}"));
            g.wrmsr(msr::AMD_LEGACY_CTR.at(index), 0u64);
            let tally = g.tally_of(|g| {
                g.wrmsr(start, select);
                workload::spin(g, 100);
                g.wrmsr(stop, select.with_enable(false));
            });
            workload::spin(g, 100);
            for alias in [msr::AMD_LEGACY_CTR.at(index), msr::AMD_CTR.at(index)] {
                Count::once(counting, g.rdmsr(alias).shown_as(Shown::Count), tally)
                    .expect_exact(g, basis::CORE_REGISTERS);
            }
        }
    });
}
