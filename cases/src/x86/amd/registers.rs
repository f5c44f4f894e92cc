//! AMD's core registers: two addresses for one counter, and reserved bits that never fault.

use pmucheck_profiles::set_bits;

use super::{AMD, CORE_REGISTERS, EXTENSION};
use crate::x86::support::*;

const WITH_ALIASES: &[Need] = &[AMD, EXTENSION, needs::EXACT];

const PRECISE_COUNTER: Counter = Counter::General(2);
const PRECISE_RETIRE: Need =
    Need("needs counter 2 of AMD's family 1Ah", |pmu| has_precise_retire(pmu, PRECISE_COUNTER));

const RESERVED_DROPPED: Basis =
    Basis::Kvm("kvm_pmu_set_msr and amd_pmu_set_msr drop reserved bits, as AMD's parts do without a fault");

fn has_precise_retire(pmu: &Pmu, counter: Counter) -> bool {
    pmu.signature.family() == 0x1a && counter == PRECISE_COUNTER && pmu.has(counter)
}

fn aliased_counters(pmu: &Pmu) -> impl Iterator<Item = Counter> + Clone {
    pmu.general_counters().filter(|counter| counter.index() < msr::AMD_LEGACY_CTR.length)
}

/// The four legacy counters and selects are the first four extended ones: what is written to either reads from both.
#[case(group = "registers", needs = WITH_ALIASES, sweep = sweep::shapes, also_emulated)]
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
        g.in_variant_form(|g| {
            registers.iter().for_each(|(aliases, value)| g.wrmsr(aliases[written], value ^ change));
            for (aliases, value) in &registers {
                aliases.iter().for_each(|&alias| drop(g.rdmsr(alias).expect_eq(value ^ change, CORE_REGISTERS)));
            }
        });
    }
}

/// A counter that is started through one of its selects is stopped through the other, and both addresses have its count.
#[case(group = "registers", needs = WITH_ALIASES, sweep = sweep::generations)]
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
                Count::once(counting, g.rdmsr(alias).shown_as(Shown::Count), tally).expect_exact(g, CORE_REGISTERS);
            }
        }
    });
}

/// No bit of an event select faults. Each defined one, those of a 12-bit event number included, reads back.
#[case(group = "registers", needs = [AMD, needs::GENERAL], sweep = sweep::generations)]
fn amd_select_bits(pmu: &Pmu, g: &mut Guest) {
    let defined = AmdEventSelect::LAYOUT.defined_bits();
    let event_high = AmdEventSelect::new().with_event_high(0xf).into_bits();
    for counter in pmu.general_counters() {
        let register = pmu.select_msr(counter.index());
        // These have cases of their own. Zen 3 is seen to keep the reserved bits 19 and 42.
        let others = AmdEventSelect::new().with_guest_only(true).with_host_only(true);
        let open = others.with_precise_retire(has_precise_retire(pmu, counter)).into_bits() | 1 << 19 | 1 << 42;
        let kept = AmdEventSelect::from_bits(defined).with_precise_retire(false).into_bits() & !open;
        for bit in (0..64).map(|bit| 1 << bit) {
            let is_kept = kept & bit != 0;
            let basis = if is_kept { CORE_REGISTERS } else { RESERVED_DROPPED };
            g.try_wrmsr(register, bit)
                .expect_none(basis)
                .bug_if(event_high & bit != 0, &bugs::AMD_HIGH_EVENT_BITS_FAULT, Exception::GENERAL_PROTECTION)
                .bug_if(!is_kept, &bugs::AMD_RESERVED_BITS_FAULT, Exception::GENERAL_PROTECTION);
            if open & bit == 0 {
                let value = g.rdmsr(register).named(format_args!("{register} after a write of {bit:#x}"));
                value.expect_eq(kept & bit, basis);
            }
        }
        g.wrmsr(register, 0u64);
    }
}

/// A write to a counter keeps its low 48 bits and drops the rest without a fault, so a driver may write a negative period.
#[case(group = "registers", needs = [AMD, needs::GENERAL], sweep = sweep::generations)]
fn amd_write_too_wide(pmu: &Pmu, g: &mut Guest) {
    for counter in pmu.general_counters() {
        let register = pmu.counter_msr(counter);
        for value in [1000u64.wrapping_neg(), 1 << 48 | 0x8000_0001, 1 << 63 | distinct_value(pmu, counter)] {
            g.try_wrmsr(register, value).expect_none(CORE_REGISTERS);
            g.context(format_args!("after WRMSR {register} = {value:#x}"));
            g.rdmsr(register).expect_eq(value & pmu.maximum(counter), CORE_REGISTERS);
            g.rdpmc(counter).expect_eq(value & pmu.maximum(counter), CORE_REGISTERS);
            g.context("");
        }
    }
}

/// PerfMonV2's global control keeps a bit for each counter that exists, and drops the others without a fault.
#[case(group = "registers", needs = [AMD, needs::GLOBAL], sweep = sweep::shapes)]
fn amd_global_control_bits(pmu: &Pmu, g: &mut Guest) {
    let defined = u64::from(pmu.general_bits());
    for value in (0..64).map(|bit| 1 << bit).chain([u64::MAX, 0]) {
        let basis = if value & !defined == 0 { basis::GLOBAL_REGISTERS } else { RESERVED_DROPPED };
        g.try_wrmsr(msr::AMD_GLOBAL_CTL, value).expect_none(basis);
        let read = g.rdmsr(msr::AMD_GLOBAL_CTL).named(format_args!("the global control after a write of {value:#x}"));
        read.expect_eq(value & defined, basis);
    }
}

/// A write to PerfMonV2's status is ignored, as is a reserved bit in the registers that set and clear it, which read zero.
#[case(group = "registers", needs = [AMD, needs::GLOBAL], sweep = sweep::shapes)]
fn amd_status_ignores_writes(pmu: &Pmu, g: &mut Guest) {
    let counters = u64::from(pmu.general_bits());
    // Parts that freeze on an interrupt have two more status bits, which a profile does not describe.
    let reserved = !Global::from_bits(counters).with_lbr_frozen(true).with_counters_frozen(true).into_bits();
    let (status, set, clear) = (msr::AMD_GLOBAL_STATUS, msr::AMD_GLOBAL_STATUS_SET, msr::AMD_GLOBAL_STATUS_CLR);
    let some = counters & 0b01_0101;
    g.wrmsr(clear, counters);
    g.wrmsr(set, some);
    let reserved_writes = set_bits(reserved).flat_map(|bit| [(set, 1 << bit), (clear, 1 << bit)]);
    for (register, value) in [(status, counters), (status, 0), (status, reserved)].into_iter().chain(reserved_writes) {
        g.try_wrmsr(register, value).expect_none(RESERVED_DROPPED);
        let read = g.rdmsr(status).named(format_args!("the status after WRMSR {register} = {value:#x}"));
        read.expect_eq(some, if register == status { basis::GLOBAL_REGISTERS } else { RESERVED_DROPPED });
    }
    for register in [set, clear] {
        g.try_rdmsr(register).fault.expect_none(basis::SAVE_AND_RESTORE);
        g.try_rdmsr(register).value.expect_eq(0, basis::SAVE_AND_RESTORE);
    }
    g.wrmsr(clear, counters);
}

/// On family 1Ah, counter 2's select keeps the precise-retire bit, and counts retired instructions exactly with it.
#[case(group = "registers", needs = [AMD, PRECISE_RETIRE])]
fn amd_precise_retire(pmu: &Pmu, g: &mut Guest) {
    const PRECISE: Basis =
        Basis::Heuristic("FreeBSD's hwpmc sets bit 43 on this counter (commit 00c0a1f0bf6c); Linux does not define it");
    let plain = Counting::new(pmu, PRECISE_COUNTER, Event::Instructions);
    let precise =
        plain.with(|select| AmdEventSelect::from_bits(select.into()).with_precise_retire(true).into_bits().into());
    Meter::each(pmu, g, [precise], |g, meter, _| {
        meter.start(g);
        let select = g.rdmsr(pmu.select_msr(PRECISE_COUNTER.index()));
        select.expect_eq(precise.select.into(), PRECISE).bug(&bugs::AMD_PRECISE_RETIRE_DROPPED, plain.select.into());
        meter.stop(g);
        drop(meter.read(g));
        meter.measure_one(g, |g| workload::spin(g, 100)).expect_exact(g, basis::EVENTS);
    });
}
