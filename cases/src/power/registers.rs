//! What the counters hold, and the controls that stop them.

use super::support::*;

const PMC5_AND_PMC6: &[Pmc] = &[Pmc::INSTRUCTIONS, Pmc::CYCLES];

/// Each counter holds the low 32 bits of what was written to it.
#[case]
fn counters_hold_every_bit(_: &Pmu, g: &mut Guest) {
    write_all(g, &counter_values());
    expect_all(g, &counter_values());
    for written in [0, u64::from(u32::MAX), 0x1234_5678_8000_0001] {
        g.context(format!("after writing {written:#x}"));
        for pmc in Pmc::ALL {
            g.write(pmc.spr(), written);
            g.read_counter(pmc).shown_as(Shown::Bits(None)).expect_eq(written & u64::from(u32::MAX), COUNTERS);
        }
    }
}

/// Counting, frozen, and counting again.
fn always(pmu: &Pmu, g: &mut Guest, bit: &str, control: Mmcr0, frozen: &[Pmc]) {
    program_instructions(pmu, g);
    expect_frozen(g, &format!("before {bit} is set"), RUNNING, State::Usual, NONE, MMCR0);
    expect_frozen(g, &format!("{bit} set"), control, State::Usual, frozen, MMCR0);
    expect_frozen(g, &format!("{bit} cleared"), RUNNING, State::Usual, NONE, MMCR0);
}

/// FC, FC14 and FC56 each stop their own counters and no others: off, on, and off again.
#[case]
fn freeze() -> Variants {
    vec![
        ("fc", |pmu, g| always(pmu, g, "FC", FROZEN, &Pmc::ALL)),
        ("fc14", |pmu, g| always(pmu, g, "FC14", RUNNING.with_fc14(true), &Pmc::PROGRAMMABLE)),
        ("fc56", |pmu, g| always(pmu, g, "FC56", RUNNING.with_fc56(true), PMC5_AND_PMC6)),
    ]
}

/// A counter that is frozen for one value of the MSR's mark bit counts only under the other.
#[case]
fn freeze_by_mark() -> Variants {
    vec![("mmcr0", mark), ("mmcr2", mmcr2_mark)]
}

fn mark(pmu: &Pmu, g: &mut Guest) {
    by_state(pmu, g, "FCM0 set", RUNNING.with_fcm0(true), &Pmc::ALL, [State::Usual, State::Marked]);
    by_state(pmu, g, "FCM1 set", RUNNING.with_fcm1(true), &Pmc::ALL, [State::Marked, State::Usual]);
}

/// A counter stops while the run latch is clear only if CC56RUN, FC14WAIT or its bit in MMCR2 says so.
#[case]
fn freeze_by_run_latch() -> Variants {
    vec![
        ("mmcr0", run_latch),
        ("mmcr2", |pmu, g| by_counter(pmu, g, "WAIT", Freeze::new().with_wait(true), [State::Waiting, State::Usual])),
    ]
}

fn run_latch(pmu: &Pmu, g: &mut Guest) {
    let states = [State::Waiting, State::Usual];
    by_state(pmu, g, "CC56RUN clear", RUNNING.with_cc56run(false), PMC5_AND_PMC6, states);
    by_state(pmu, g, "FC14WAIT set", RUNNING.with_fc14wait(true), &Pmc::PROGRAMMABLE, states);
    expect_frozen(g, "CC56RUN set", RUNNING, State::Waiting, NONE, MMCR0);
}

fn mmcr2_mark(pmu: &Pmu, g: &mut Guest) {
    by_counter(pmu, g, "M0", Freeze::new().with_mark0(true), [State::Usual, State::Marked]);
    by_counter(pmu, g, "M1", Freeze::new().with_mark1(true), [State::Marked, State::Usual]);
}
