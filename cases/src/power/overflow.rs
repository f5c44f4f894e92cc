//! A counter that turns negative: the alert, the interrupt and what its handler finds.

use pmucheck_guest::power::instruction::NOP;

use super::support::*;

const INTERRUPT: Basis = Basis::Architecture("Power ISA Book III, Performance Monitor Interrupt");
const SAMPLE: Basis = Basis::Architecture("Power ISA Book III, Sampled Instruction Address Register");

const ARMED: Mmcr0 = RUNNING.with_pmae(true).with_pmc1ce(true).with_pmcjce(true);
const ALERT_BITS: Mmcr0 = Mmcr0::new().with_pmae(true).with_pmao(true).with_fc(true);
const WAITING: Mmcr0 = Mmcr0::new().with_pmae(true);
const ALERTED: Mmcr0 = Mmcr0::new().with_pmao(true);
/// Far enough from negative for the counter to get there inside the loop, and far nearer than the loop is long.
const ALMOST_NEGATIVE: u64 = Pmc::NEGATIVE - PASSES as u64 / 4;

/// Spins under `control` with `pmc` starting at `start`. The counters are left as that leaves them.
fn run_from(g: &mut Guest, pmc: Pmc, start: u64, control: Mmcr0) {
    g.write(Spr::MMCR0, FROZEN);
    zero_counters(g);
    g.write(pmc.spr(), start);
    g.write(Spr::MMCR0, control);
    spin(g);
}

fn mmcr0_after_overflow(g: &mut Guest, pmc: Pmc, control: Mmcr0) -> Value {
    run_from(g, pmc, ALMOST_NEGATIVE, control);
    g.read(Spr::MMCR0)
}

fn interrupts_of_overflow(g: &mut Guest, pmc: Pmc, control: Mmcr0) -> Interrupt {
    g.interrupts_in(|g| g.in_state(State::Interruptible, |g| run_from(g, pmc, ALMOST_NEGATIVE, control)))
}

fn interrupts_when_enabled(g: &mut Guest) -> Value {
    g.interrupts_in(|g| g.in_state(State::Interruptible, spin)).count
}

/// A counter that turns negative turns PMAE into PMAO, if its condition is enabled and it is part of the PMU.
#[case]
fn alert() -> Variants {
    vec![
        ("each_counter", alert_of_each_counter),
        ("condition_enables", condition_enables),
        ("outside_the_monitor", outside_the_monitor),
    ]
}

fn alert_of_each_counter(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    for pmc in Pmc::ALL {
        g.context(format!("{pmc} stays positive"));
        run_from(g, pmc, Pmc::NEGATIVE / 2, ARMED);
        expect_fields(&g.read(Spr::MMCR0), ALERT_BITS, WAITING, MMCR0);
        g.context(format!("{pmc} turns negative"));
        expect_fields(&mmcr0_after_overflow(g, pmc, ARMED), ALERT_BITS, ALERTED, MMCR0);
    }
}

fn condition_enables(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    for pmc in Pmc::ALL {
        for (bit, first) in [("PMC1CE", true), ("PMCjCE", false)] {
            g.context(format!("{pmc} turns negative with only {bit} set"));
            let mmcr0 = mmcr0_after_overflow(g, pmc, ARMED.with_pmc1ce(first).with_pmcjce(!first));
            expect_fields(&mmcr0, ALERT_BITS, if first == (pmc == Pmc::FIRST) { ALERTED } else { WAITING }, MMCR0);
        }
    }
}

fn outside_the_monitor(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    for pmc in [Pmc::INSTRUCTIONS, Pmc::CYCLES] {
        for (pmcc, wanted) in [(2, ALERTED), (3, WAITING)] {
            g.context(format!("{pmc} turns negative with PMCC {pmcc}"));
            expect_fields(&mmcr0_after_overflow(g, pmc, ARMED.with_pmcc(pmcc)), ALERT_BITS, wanted, MMCR0);
        }
    }
}

/// A counter that turns negative interrupts only while PMAE is set: off, on, and off again.
#[case]
fn interrupt_bit_decides(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    for pmc in Pmc::ALL {
        for (setting, pmae) in [("clear", false), ("set", true), ("cleared again", false)] {
            g.context(format!("{pmc} turns negative with PMAE {setting}"));
            interrupts_of_overflow(g, pmc, ARMED.with_pmae(pmae)).count.expect_eq(pmae.into(), MMCR0);
            g.read_counter(pmc).expect_at_least(Pmc::NEGATIVE, COUNTERS);
        }
    }
}

/// A lone overflow of any counter raises exactly one interrupt.
#[case]
fn one_vectored_interrupt(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    for pmc in Pmc::ALL {
        g.context(format!("{pmc} turns negative"));
        interrupts_of_overflow(g, pmc, ARMED).count.expect_eq(1, INTERRUPT);
        g.context(format!("{pmc} stays negative after its alert"));
        interrupts_when_enabled(g).expect_eq(0, INTERRUPT);
    }
}

/// While interrupts are disabled, the interrupt waits for as long as PMAO is set.
#[case]
fn interrupt_waits_for_interrupt_flag(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    let overflow_with_interrupts_off = |g: &mut Guest| run_from(g, Pmc::FIRST, ALMOST_NEGATIVE, ARMED);
    g.context("an alert with interrupts off");
    g.interrupts_in(overflow_with_interrupts_off).count.expect_eq(0, INTERRUPT);
    g.context("interrupts on after an alert");
    interrupts_when_enabled(g).expect_eq(1, INTERRUPT);

    g.context("interrupts on after an alert whose PMAO was cleared");
    overflow_with_interrupts_off(g);
    g.write(Spr::MMCR0, FROZEN);
    interrupts_when_enabled(g).expect_eq(0, INTERRUPT);

    g.context("interrupts on after software set PMAO");
    g.write(Spr::MMCR0, FROZEN.with_pmao(true));
    interrupts_when_enabled(g).expect_eq(1, INTERRUPT);
}

/// An enabled condition freezes all counters if FCECE is set, and otherwise the negative one goes on.
#[case]
fn freeze_on_condition() -> Variants {
    vec![("fcece_set", freezes), ("fcece_clear", keeps_counting)]
}

fn freezes(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    for pmc in Pmc::ALL {
        g.context(format!("{pmc} turns negative with FCECE set"));
        expect_fields(&mmcr0_after_overflow(g, pmc, ARMED.with_fcece(true)), ALERT_BITS, ALERTED.with_fc(true), MMCR0);
        let before = Pmc::ALL.map(|other| g.read_counter(other));
        spin(g);
        for (other, before) in Pmc::ALL.into_iter().zip(before) {
            g.read_counter(other).since(&before).expect_eq(0, MMCR0);
        }
    }
}

fn keeps_counting(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    for pmc in Pmc::ALL {
        g.context(format!("{pmc} turns negative with FCECE clear"));
        run_from(g, pmc, ALMOST_NEGATIVE, ARMED);
        g.read_counter(pmc).expect_at_least(ALMOST_NEGATIVE + u64::from(PASSES), MMCR0);
    }
}

/// A counter goes from 0xffffffff to zero.
#[case]
fn wraps_at_32_bits(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    g.context("after counting past 0xffffffff");
    for pmc in Pmc::ALL {
        run_from(g, pmc, u64::from(u32::MAX) - 100, RUNNING);
        g.read_counter(pmc).expect_within(1..=Pmc::NEGATIVE - 1, COUNTERS);
    }
}

/// Under TRIGGER, PMC2 to PMC6 start when PMC1 turns negative.
#[case]
fn trigger(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    let control = RUNNING.with_trigger(true);
    expect_frozen(g, "TRIGGER set and PMC1 positive", control, State::Usual, &Pmc::ALL[1..], MMCR0);
    g.context("TRIGGER set and PMC1 turns negative");
    let trigger = Mmcr0::new().with_trigger(true);
    expect_fields(&mmcr0_after_overflow(g, Pmc::FIRST, control), trigger, Mmcr0::new(), MMCR0);
    for pmc in &Pmc::ALL[1..] {
        g.read_counter(*pmc).expect_at_least(1, MMCR0);
    }
}

/// The handler finds each field of MMCR0 and MMCR1 as perf would have set it, but for PMAE, PMAO and FC.
#[case]
fn registers_in_the_handler(pmu: &Pmu, g: &mut Guest) {
    // Events with a unit and a combine field, which share a cache qualifier and on POWER10 the radix scope.
    let shared = 0x20_0000 | if pmu.isa >= Isa::V3_1 { 0x200 } else { 0 };
    let qualified = [0x2_0002, 0x1_c040, 0x3_488c, 0x4_d05e].map(|code| code | shared);
    for codes in [&[Code::INSTRUCTIONS][..], &[Code::RUN_INSTRUCTIONS], &[Code::RUN_CYCLES, Code::CYCLES], &qualified] {
        g.context(format!("sampling {:#x}", codes[0]));
        let programming = program(pmu, g, codes);
        let control = programming.mmcr0.with_pmae(true).with_fcece(true);
        let seen = interrupts_of_overflow(g, programming.counters[0], control);
        seen.count.expect_eq(1, INTERRUPT);
        let kept = Mmcr0::new().with_fc56(true).with_pmc1ce(true).with_pmcjce(true).with_cc56run(true).with_pmcc(3);
        let fields = kept.with_pmccext(pmu.isa >= Isa::V3_1).with_fcece(true).with_pmae(true).with_pmao(true);
        expect_fields(&seen.mmcr0, fields.with_fc(true), control.with_pmae(false).with_pmao(true).with_fc(true), MMCR0);
        seen.mmcr1.expect_eq(programming.mmcr1.into(), MMCR1);
    }
}

/// The handler finds in SIAR the address of an instruction that ran near the overflow.
#[case]
fn sampled_address(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    g.write(Pmc::FIRST.spr(), ALMOST_NEGATIVE);
    g.stay_in_one_page();
    let start = g.here();
    let seen = g.interrupts_in(|g| {
        g.in_state(State::Interruptible, |g| {
            g.write(Spr::MMCR0, ARMED.with_fcece(true));
            g.repeat(PASSES, |g| g.asm(&[NOP]));
        });
    });
    seen.count.expect_eq(1, INTERRUPT);
    seen.siar.expect_within(start..=g.here(), SAMPLE);
}
