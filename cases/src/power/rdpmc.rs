//! What problem state may do with the registers.
//!
//! Group A is the counters, MMCR0, MMCR2 and MMCRA. Group B is MMCR1 and the sample registers.

use super::support::*;

const PMCC: Basis = Basis::Architecture("Power ISA Book III, Monitor Mode Control Register 0: PMCC");
const PMCCEXT: Basis = Basis::Architecture("Power ISA 3.1 Book III, Monitor Mode Control Register 0: PMCCEXT");

fn expect_in_problem_state(g: &mut Guest, values: &[(Spr, u64)]) {
    write_all(g, values);
    g.context("in problem state");
    g.in_state(State::Problem, |g| expect_all(g, values));
}

/// Problem state reads each counter as privileged state wrote it.
#[case]
fn reads_each_counter(_: &Pmu, g: &mut Guest) {
    expect_in_problem_state(g, &counter_values());
}

/// Problem state reads MMCR1 and the sample registers as privileged state wrote them.
#[case]
fn reads_group_b(_: &Pmu, g: &mut Guest) {
    expect_in_problem_state(g, &group_b_values());
}

/// Tries each of `registers` in problem state under each PMCC. `rule` gives the outcomes of a read and a write.
fn expect_access(g: &mut Guest, registers: &[Spr], rule: impl Fn(u8, Spr) -> [Exception; 2]) {
    for pmcc in 0..4 {
        g.context(format!("PMCC {pmcc}, in problem state"));
        g.write(Spr::MMCR0, FROZEN.with_pmcc(pmcc));
        g.in_state(State::Problem, |g| {
            for &spr in registers {
                let [read, write] = rule(pmcc, spr);
                let harmless = if spr == Spr::MMCR0 { FROZEN.into() } else { 0 };
                g.try_read(spr.unprivileged()).expect(read, PMCC);
                g.try_write(spr.unprivileged(), harmless).expect(write, PMCC);
                g.try_read(spr).expect(Exception::Program, REGISTERS);
                g.try_write(spr, harmless).expect(Exception::Program, REGISTERS);
            }
        });
    }
}

fn group_a_rule(pmcc: u8, spr: Spr) -> [Exception; 2] {
    match pmcc {
        0 => [Exception::None, Exception::Program],
        1 => [Exception::MonitorUnavailable; 2],
        3 if spr == Pmc::INSTRUCTIONS.spr() || spr == Pmc::CYCLES.spr() => [Exception::MonitorUnavailable; 2],
        _ => [Exception::None; 2],
    }
}

/// PMCC and PMCCEXT decide which registers problem state may read and write.
#[case]
fn problem_state_access() -> Variants {
    vec![
        ("counters", |_, g| expect_access(g, &Pmc::ALL.map(Pmc::spr), group_a_rule)),
        ("mmcr0_mmcr2", |_, g| expect_access(g, &[Spr::MMCR0, Spr::MMCR2], group_a_rule)),
        ("mmcra", |_, g| expect_access(g, &[Spr::MMCRA], group_a_rule)),
        ("group_b", group_b),
        ("pmccext", pmccext),
    ]
}

fn group_b(_: &Pmu, g: &mut Guest) {
    expect_access(g, &GROUP_B, |pmcc, spr| {
        let hidden = pmcc == 1 || pmcc >= 2 && spr == Spr::MMCR1;
        [if hidden { Exception::MonitorUnavailable } else { Exception::None }, Exception::Program]
    });
}

fn pmccext(pmu: &Pmu, g: &mut Guest) {
    if pmu.isa < Isa::V3_1 {
        return g.skip("needs ISA 3.1, which added PMCCEXT");
    }
    g.context("PMCC 0 and PMCCEXT set, in problem state");
    g.write(Spr::MMCR0, FROZEN.with_pmccext(true));
    g.in_state(State::Problem, |g| {
        for spr in GROUP_B {
            g.try_read(spr.unprivileged()).expect_refused(PMCCEXT);
        }
        g.try_read(Pmc::FIRST.spr().unprivileged()).expect(Exception::None, PMCCEXT);
    });
}

/// Problem state sees and changes only FC, PMAE and PMAO in MMCR0, and only its own freeze bits in MMCR2.
#[case]
fn hidden_bits() -> Variants {
    vec![("mmcr0", hidden_bits_of_mmcr0), ("mmcr2", hidden_bits_of_mmcr2)]
}

fn hidden_bits_of_mmcr0(_: &Pmu, g: &mut Guest) {
    let visible = Mmcr0::new().with_fc(true).with_pmae(true).with_pmao(true);
    let control = FROZEN.with_pmcc(2).with_fcece(true).with_fc56(true);
    g.write(Spr::MMCR0, control);
    g.in_state(State::Problem, |g| {
        g.context("read in problem state");
        g.read(Spr::MMCR0).expect_eq(Mmcr0::new().with_fc(true).into(), MMCR0);
        g.write(Spr::MMCR0, Mmcr0::new().with_pmae(true).with_fc14(true).with_pmcc(1));
    });
    g.context("after a write in problem state");
    let fields = visible.with_pmcc(3).with_fcece(true).with_fc56(true).with_fc14(true);
    expect_fields(&g.read(Spr::MMCR0), fields, control.with_fc(false).with_pmae(true), MMCR0);
}

fn hidden_bits_of_mmcr2(_: &Pmu, g: &mut Guest) {
    let for_all = |freeze| Pmc::ALL.into_iter().fold(Mmcr2::new(), |mmcr2, pmc| mmcr2.with_freeze(pmc, freeze));
    let (visible, hidden) = (Freeze::new().with_problem(true), Freeze::new().with_privileged(true));
    g.write(Spr::MMCR0, FROZEN.with_pmcc(2));
    g.write(Spr::MMCR2, for_all(hidden.with_problem(true)));
    g.in_state(State::Problem, |g| {
        g.context("read in problem state");
        g.read(Spr::MMCR2).expect_eq(for_all(visible).into(), MMCR2);
        g.write(Spr::MMCR2, for_all(Freeze::new().with_wait(true)));
    });
    g.context("after a write in problem state");
    g.read(Spr::MMCR2).expect_eq(for_all(hidden).into(), MMCR2);
}
