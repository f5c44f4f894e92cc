//! The controls that stop counters in privileged state or in problem state.

use super::support::*;

/// A counter that is frozen in privileged state counts in problem state alone.
#[case]
fn user_only() -> Variants {
    vec![
        ("fcs", |pmu, g| {
            by_state(pmu, g, "FCS set", RUNNING.with_fcs(true), &Pmc::ALL, [State::Usual, State::Problem])
        }),
        ("mmcr2", |pmu, g| {
            by_counter(pmu, g, "S", Freeze::new().with_privileged(true), [State::Usual, State::Problem])
        }),
    ]
}

/// A counter that is frozen in problem state counts in privileged state alone.
#[case]
fn os_only() -> Variants {
    vec![
        ("fcp", |pmu, g| {
            by_state(pmu, g, "FCP set", RUNNING.with_fcp(true), &Pmc::ALL, [State::Problem, State::Usual])
        }),
        ("fcpc", fcpc),
        ("mmcr2", |pmu, g| by_counter(pmu, g, "P0", Freeze::new().with_problem(true), [State::Problem, State::Usual])),
    ]
}

fn fcpc(pmu: &Pmu, g: &mut Guest) {
    by_state(pmu, g, "FCPC set", RUNNING.with_fcpc(true), &Pmc::ALL, [State::Problem, State::Usual]);
    expect_frozen(g, "FCP and FCPC set", RUNNING.with_fcpc(true).with_fcp(true), State::Problem, NONE, MMCR0);
}
