//! The controls that stop counters.

use pmucheck_guest::Basis;
use pmucheck_guest::power::{Guest, State};
use pmucheck_profiles::power::{Freeze, Mmcr0, Mmcr2, Pmc, Pmu, Spr};

use super::definition::{Definition, Variants, case};
use super::measure::{FROZEN, MMCR0, MMCR2, PASSES, RUNNING, contrast, program_instructions, spin, zero_counters};

const NONE: &[Pmc] = &[];
const PMC5_AND_PMC6: &[Pmc] = &[Pmc::INSTRUCTIONS, Pmc::CYCLES];

fn in_words(state: State) -> &'static str {
    match state {
        State::Usual | State::Interruptible => "privileged, unmarked and running",
        State::Problem => "in problem state",
        State::Marked => "marked",
        State::Waiting => "with the run latch clear",
    }
}

/// Under `control` and in `state`, the `frozen` counters stand still and all others rise.
pub fn expect_frozen(g: &mut Guest, setting: &str, control: Mmcr0, state: State, frozen: &[Pmc], basis: Basis) {
    g.context(format!("{setting}, {}", in_words(state)));
    zero_counters(g);
    g.write(Spr::MMCR0, control);
    g.in_state(state, |g| {
        let before = Pmc::ALL.map(|pmc| g.read_counter(pmc));
        spin(g);
        for (pmc, before) in Pmc::ALL.into_iter().zip(before) {
            let rise = g.read_counter(pmc).since(&before);
            match frozen.contains(&pmc) {
                true => rise.expect_eq(0, basis),
                false => rise.expect_at_least(PASSES.into(), basis),
            };
        }
    });
    g.write(Spr::MMCR0, FROZEN);
}

/// Counting, frozen, and counting again.
fn always(pmu: &Pmu, g: &mut Guest, bit: &str, control: Mmcr0, frozen: &[Pmc]) {
    program_instructions(pmu, g);
    expect_frozen(g, &format!("before {bit} is set"), RUNNING, State::Usual, NONE, MMCR0);
    expect_frozen(g, &format!("{bit} set"), control, State::Usual, frozen, MMCR0);
    expect_frozen(g, &format!("{bit} cleared"), RUNNING, State::Usual, NONE, MMCR0);
}

/// FC, FC14 and FC56 each stop their own counters and no others: off, on, and off again.
#[case(group = "registers")]
fn freeze() -> Variants {
    vec![("fc", fc), ("fc14", fc14), ("fc56", fc56)]
}

fn fc(pmu: &Pmu, g: &mut Guest) {
    always(pmu, g, "FC", FROZEN, &Pmc::ALL);
}

fn fc14(pmu: &Pmu, g: &mut Guest) {
    always(pmu, g, "FC14", RUNNING.with_fc14(true), &Pmc::PROGRAMMABLE);
}

fn fc56(pmu: &Pmu, g: &mut Guest) {
    always(pmu, g, "FC56", RUNNING.with_fc56(true), PMC5_AND_PMC6);
}

/// `control` freezes those counters in the first state, and none in the second.
fn by_state(pmu: &Pmu, g: &mut Guest, setting: &str, control: Mmcr0, frozen: &[Pmc], [stops, runs]: [State; 2]) {
    program_instructions(pmu, g);
    expect_frozen(g, setting, control, stops, frozen, MMCR0);
    expect_frozen(g, setting, control, runs, NONE, MMCR0);
}

/// A counter that is frozen in privileged state counts in problem state alone.
#[case(group = "rings")]
fn user_only() -> Variants {
    vec![("fcs", fcs), ("mmcr2", mmcr2_privileged)]
}

fn fcs(pmu: &Pmu, g: &mut Guest) {
    by_state(pmu, g, "FCS set", RUNNING.with_fcs(true), &Pmc::ALL, [State::Usual, State::Problem]);
}

/// A counter that is frozen in problem state counts in privileged state alone.
#[case(group = "rings")]
fn os_only() -> Variants {
    vec![("fcp", fcp), ("fcpc", fcpc), ("mmcr2", mmcr2_problem)]
}

fn fcp(pmu: &Pmu, g: &mut Guest) {
    by_state(pmu, g, "FCP set", RUNNING.with_fcp(true), &Pmc::ALL, [State::Problem, State::Usual]);
}

fn fcpc(pmu: &Pmu, g: &mut Guest) {
    by_state(pmu, g, "FCPC set", RUNNING.with_fcpc(true), &Pmc::ALL, [State::Problem, State::Usual]);
    expect_frozen(g, "FCP and FCPC set", RUNNING.with_fcpc(true).with_fcp(true), State::Problem, NONE, MMCR0);
}

/// A counter that is frozen for one value of the MSR's mark bit counts only under the other.
#[case(group = "registers")]
fn freeze_by_mark() -> Variants {
    vec![("mmcr0", mark), ("mmcr2", mmcr2_mark)]
}

fn mark(pmu: &Pmu, g: &mut Guest) {
    by_state(pmu, g, "FCM0 set", RUNNING.with_fcm0(true), &Pmc::ALL, [State::Usual, State::Marked]);
    by_state(pmu, g, "FCM1 set", RUNNING.with_fcm1(true), &Pmc::ALL, [State::Marked, State::Usual]);
}

/// A counter stops while the run latch is clear only if CC56RUN, FC14WAIT or its bit in MMCR2 says so.
#[case(group = "registers")]
fn freeze_by_run_latch() -> Variants {
    vec![("mmcr0", run_latch), ("mmcr2", mmcr2_run_latch)]
}

fn run_latch(pmu: &Pmu, g: &mut Guest) {
    let states = [State::Waiting, State::Usual];
    by_state(pmu, g, "CC56RUN clear", RUNNING.with_cc56run(false), PMC5_AND_PMC6, states);
    by_state(pmu, g, "FC14WAIT set", RUNNING.with_fc14wait(true), &Pmc::PROGRAMMABLE, states);
    expect_frozen(g, "CC56RUN set", RUNNING, State::Waiting, NONE, MMCR0);
}

/// Each counter's own bit freezes that counter alone in the first state, and not in the second.
fn by_counter(pmu: &Pmu, g: &mut Guest, bit: &str, freeze: Freeze, [stops, runs]: [State; 2]) {
    program_instructions(pmu, g);
    for pmc in Pmc::ALL {
        g.write(Spr::MMCR2, Mmcr2::new().with_freeze(pmc, freeze));
        let setting = format!("FC{}{bit} set", pmc.number());
        expect_frozen(g, &setting, RUNNING, stops, &[pmc], MMCR2);
        expect_frozen(g, &setting, RUNNING, runs, NONE, MMCR2);
    }
}

fn mmcr2_privileged(pmu: &Pmu, g: &mut Guest) {
    by_counter(pmu, g, "S", Freeze::new().with_privileged(true), [State::Usual, State::Problem]);
}

fn mmcr2_problem(pmu: &Pmu, g: &mut Guest) {
    by_counter(pmu, g, "P0", Freeze::new().with_problem(true), [State::Problem, State::Usual]);
}

fn mmcr2_mark(pmu: &Pmu, g: &mut Guest) {
    by_counter(pmu, g, "M0", Freeze::new().with_mark0(true), [State::Usual, State::Marked]);
    by_counter(pmu, g, "M1", Freeze::new().with_mark1(true), [State::Marked, State::Usual]);
}

fn mmcr2_run_latch(pmu: &Pmu, g: &mut Guest) {
    by_counter(pmu, g, "WAIT", Freeze::new().with_wait(true), [State::Waiting, State::Usual]);
}

/// Under FCH, counts across hypercalls hold the guest's own instructions and none of the host's.
#[case(group = "isolation")]
fn counts_hold_across_exits(pmu: &Pmu, g: &mut Guest) {
    const CALLS: u32 = 20;
    program_instructions(pmu, g);
    let calls = |g: &mut Guest, heavy| g.repeat(if heavy { 2 * CALLS } else { CALLS }, Guest::hypercall);
    let (counts, work) = contrast(g, [Pmc::FIRST, Pmc::INSTRUCTIONS], calls);
    for count in counts {
        // The `sc` itself may count on either side.
        count.expect_within(work.instructions - u64::from(CALLS)..=work.instructions, MMCR0);
    }
}
