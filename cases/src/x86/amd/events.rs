//! AMD's event numbers, which have 12 bits, and its interrupt, which never masks itself.

use iced_x86::Code;
use iced_x86::code_asm::eax;
use pmucheck_guest::x86::{EventFilter, MaskedEntry};
use pmucheck_profiles::Encoding;

use super::AMD;
use crate::x86::filter::install;
use crate::x86::overflow::{overflow_once, take_status};
use crate::x86::support::*;

const NEEDS: &[Need] = &[AMD, needs::EXACT];
/// Cycles at the P0 frequency are event 0x120.
const WIDE_EVENT: Need = Need("needs an event with a 12-bit number that is sure to count (Zen 4)", |pmu| {
    pmu.events().contains(Event::ReferenceCycles)
});
const ZEN: Need = Need("needs a Zen core", |pmu| pmu.signature.family() >= 0x17);

fn on_first_counter(pmu: &Pmu, like: Event, encoding: Encoding) -> Counting {
    Counting::first(pmu, like).with(|_| EventSelect::counting(encoding))
}

/// Event 0x1C2 is not event 0xC2: it does not follow the branches of a loop.
#[case(group = "registers", needs = NEEDS, sweep = sweep::generations)]
fn amd_high_event_bits_choose_another_event(pmu: &Pmu, g: &mut Guest) {
    const BRANCHES: u32 = 2_000;
    const OTHER_EVENT: Basis = Basis::Heuristic(
        "event 0x1C2 counts microcoded operations where it is defined, and a loop of simple instructions has none",
    );
    Meter::each(pmu, g, [on_first_counter(pmu, Event::Branches, Encoding::new(0x1c2, 0))], |g, meter, _| {
        g.context("event 0x1C2");
        // The smallest of three, because the exit for a host interrupt is microcoded too.
        let mut over = |g: &mut Guest, branches| {
            let counts = [(); 3].map(|()| meter.window(g, |g| workload::spin(g, branches)).remove(0).value);
            g.smallest(&counts)
        };
        let (short, long) = (over(g, 1), over(g, 1 + BRANCHES));
        let common = g.smallest(&[short, long.clone()]);
        let rise = long.since(&common).named(format_args!("the rise with {BRANCHES} more branches"));
        let branches = u64::from(BRANCHES);
        rise.expect_within(0..=branches / 2, OTHER_EVENT).bug(&bugs::AMD_HIGH_EVENT_BITS_DROPPED, branches);
    });
}

/// Event 0xD1 counts exactly the conditional branches, with no allowance: VMRUN and other jumps are not among them.
#[case(group = "registers", needs = [AMD, ZEN, needs::EXACT], sweep = sweep::generations)]
fn amd_conditional_branches_are_exact(pmu: &Pmu, g: &mut Guest) {
    const PASSES: u32 = 100;
    const CONDITIONAL: Basis = Basis::Architecture("AMD PPR, PMCx0D1, \"Retired Conditional Branch Instructions\"");
    let select = EventSelect::counting(Encoding::AMD_CONDITIONAL_BRANCHES);
    let countings = Counting::everywhere(pmu, Event::Branches).map(|counting| counting.with(|_| select));
    Meter::each(pmu, g, countings, |g, meter, Counting { counter, .. }| {
        let count = meter.window(g, |g| {
            workload::loads(g, PASSES, true);
            g.repeat(PASSES / 20, |g| {
                g.jump_over(Code::Jmp_rel8_64, |_| ());
                g.asm(|a| a.xor(eax, eax).and_then(|()| a.cpuid()));
            });
        });
        g.context(format_args!("event 0xD1 on {counter}"));
        let conditional = u64::from(PASSES + PASSES / 20);
        // Stalls of the back end, of which each miss has dozens.
        let stalls = u64::from(10 * PASSES)..=u64::from(u32::MAX);
        let count = count[0].value.named("the count over loops with cache misses, jumps and exits");
        count.expect_eq(conditional, CONDITIONAL).bug_within(&bugs::ZEN_EVENT_REMAPPED, stalls);
    });
}

/// Instructions less branches are exact across exits. VMRUN adds one to both, which in either count alone would make up
/// for an emulated instruction that was lost.
#[case(group = "registers", needs = NEEDS, sweep = sweep::generations, also_emulated)]
fn amd_instructions_less_branches_are_exact(pmu: &Pmu, g: &mut Guest) {
    const CANCELS: Basis =
        Basis::Heuristic("VMRUN retires as one instruction and one branch, and both windows have the same entries");
    let events = pmu.general_counters().zip([Event::Instructions, Event::Branches]);
    let mut meter = Meter::program(pmu, g, events.map(|(counter, event)| Counting::new(pmu, counter, event)));
    let counts = meter.measure(g, |g| {
        g.repeat(3, |g| g.asm(|a| a.xor(eax, eax).and_then(|()| a.cpuid())));
        workload::spin_in_form(g, 2);
    });
    meter.release(g);
    let [instructions, branches] = &counts[..] else { return g.skip("needs two general counters") };
    let others = instructions.value.since(&branches.value).named("the count of instructions, less that of branches");
    others.expect_eq(instructions.tally.instructions - branches.tally.branches, CANCELS);
}

/// An event with a 12-bit number overflows, interrupts and sets its status bit on every counter.
#[case(group = "overflow", needs = [AMD, WIDE_EVENT, needs::GENERAL], sweep = sweep::generations)]
fn amd_wide_event_overflows(pmu: &Pmu, g: &mut Guest) {
    g.accept_overflow_interrupts(Delivery::Vector);
    let countings = Counting::everywhere(pmu, Event::ReferenceCycles).map(Counting::interrupting);
    Meter::each(pmu, g, countings, |g, meter, Counting { counter, .. }| {
        let before = g.interrupts(Delivery::Vector);
        overflow_once(g, meter);
        g.interrupts(Delivery::Vector).since(&before).expect_eq(1, basis::OVERFLOW);
        g.rdpmc(counter).expect_within(0..=pmu.maximum(counter) >> 1, basis::OVERFLOW);
        if pmu.has_global_registers() {
            take_status(pmu, g).expect_eq(counter.global_bit(), basis::OVERFLOW);
        }
    });
}

/// Overflows of one counter after another each raise an NMI, although the guest never writes LVTPC again.
#[case(group = "overflow", needs = NEEDS, sweep = sweep::generations, also_emulated)]
fn amd_interrupts_need_no_unmasking(pmu: &Pmu, g: &mut Guest) {
    g.accept_overflow_interrupts(Delivery::Nmi);
    let before = g.interrupts(Delivery::Nmi);
    let countings = Counting::everywhere(pmu, Event::Branches).map(Counting::interrupting);
    let mut overflows = 0;
    Meter::each(pmu, g, countings, |g, meter, _| {
        for _ in 0..2 {
            overflow_once(g, meter);
            drop(pmu.has_global_registers().then(|| take_status(pmu, g)));
            overflows += 1;
        }
    });
    g.context(format_args!("after {overflows} overflows"));
    let interrupts = g.interrupts(Delivery::Nmi).since(&before);
    interrupts.expect_eq(overflows, basis::LOCAL_VECTOR_TABLE).bug(&bugs::AMD_LVTPC_MASKED, 1);
}

/// Denies branches, and the wide event where there is one, by its own number and by each that differs in one high bit.
fn expect_whole_number_compared(pmu: &Pmu, g: &mut Guest, denial: fn(Encoding) -> EventFilter) {
    let events = [Event::Branches, Event::ReferenceCycles].into_iter().filter(|&event| pmu.events().contains(event));
    for (event, own) in events.filter_map(|event| Some((event, pmu.encoding(event)?))) {
        for change in [0, 0x100, 0x200, 0x400, 0x800] {
            install(g, denial(Encoding { event: own.event ^ change, ..own }));
            Meter::each(pmu, g, [Counting::first(pmu, event)], |g, meter, _| {
                g.context(format_args!("event {:#05x}, with {:#05x} denied", own.event, own.event ^ change));
                let count = meter.window(g, |g| {
                    workload::spin(g, 100);
                    workload::spin_in_form(g, 1);
                });
                if change == 0 {
                    count[0].value.expect_eq(0, basis::EVENT_FILTER);
                } else {
                    let least = if event == Event::Branches { count[0].tally.branches } else { 1 };
                    count[0].value.expect_at_least(least, basis::EVENT_FILTER).bug(&bugs::FILTER_COMPARE_TRUNCATED, 0);
                }
            });
        }
    }
}

/// A filter's entry matches all 12 bits of an event number: one for 0x1C2 does not deny 0xC2, nor one for 0x20 0x120.
#[case(group = "filter", needs = NEEDS, also_emulated)]
fn amd_entries_have_12_bit_events(pmu: &Pmu, g: &mut Guest) {
    expect_whole_number_compared(pmu, g, |encoding| EventFilter::new(EventFilter::DENY, [encoding]));
}

/// A masked entry matches all 12 bits of an event number too.
#[case(group = "filter", needs = NEEDS, also_emulated)]
fn amd_masked_entries_have_12_bit_events(pmu: &Pmu, g: &mut Guest) {
    expect_whole_number_compared(pmu, g, |Encoding { event, .. }| {
        EventFilter::masked(EventFilter::DENY, [MaskedEntry { event, umask_mask: 0, umask_match: 0, exclude: false }])
    });
}
