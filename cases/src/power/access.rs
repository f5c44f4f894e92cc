//! What the registers hold, and what problem state may do with them.
//!
//! Group A is the counters, MMCR0, MMCR2 and MMCRA. Group B is MMCR1 and the sample registers.

use pmucheck_guest::power::{Guest, Outcome, State};
use pmucheck_guest::{Basis, Shown};
use pmucheck_profiles::power::{Freeze, Isa, Mmcr0, Mmcr1, Mmcr2, Mmcra, Pmc, Pmu, Spr};

use super::definition::{Definition, Variants, case};
use super::measure::{COUNTERS, FROZEN, MMCR0, MMCR2, expect_fields};

const PMCC: Basis = Basis::Architecture("Power ISA Book III, Monitor Mode Control Register 0: PMCC");
const PMCCEXT: Basis = Basis::Architecture("Power ISA 3.1 Book III, Monitor Mode Control Register 0: PMCCEXT");
const REGISTERS: Basis = Basis::Architecture("Power ISA Book III, Performance Monitor Facility Registers");

const GROUP_B: [Spr; 4] = [Spr::MMCR1, Spr::SIER, Spr::SIAR, Spr::SDAR];

/// A value for each counter, such that no two are alike.
fn counter_values() -> Vec<(Spr, u64)> {
    Pmc::ALL.map(|pmc| (pmc.spr(), 0x7654_3210 ^ (0x0101_0101 * u64::from(pmc.number())))).to_vec()
}

fn group_b_values() -> Vec<(Spr, u64)> {
    let events = Mmcr1::new().with_event(Pmc::FIRST, 0xc, 0, 0x40).with_pmc4_unit(0xd).with_pmc4_selector(0x5e);
    let siar_is_valid = 1 << 22;
    GROUP_B.into_iter().zip([events.into(), siar_is_valid, 0x1234_5678, 0x8765_4320]).collect()
}

fn write_all(g: &mut Guest, values: &[(Spr, u64)]) {
    g.write(Spr::MMCR0, FROZEN);
    for &(spr, value) in values {
        g.write(spr, value);
    }
}

fn expect_all(g: &mut Guest, values: &[(Spr, u64)]) {
    for &(spr, value) in values {
        g.read(spr).expect_eq(value, REGISTERS);
    }
}

/// Each counter holds the low 32 bits of what was written to it.
#[case(group = "registers")]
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

/// The registers keep their values across a hypercall, during which KVM gives the PMU to the host.
#[case(group = "state")]
fn registers_survive_exits(_: &Pmu, g: &mut Guest) {
    let mmcr2 = Mmcr2::new().with_pmc3_freeze(Freeze::new().with_problem(true).with_privileged(true));
    let controls = vec![(Spr::MMCR2, mmcr2.into()), (Spr::MMCRA, Mmcra::new().with_ifm(1).with_sdar_mode(2).into())];
    let values = [counter_values(), group_b_values(), controls].concat();
    write_all(g, &values);
    let control = FROZEN.with_fcece(true).with_pmc1ce(true).with_fc56(true).with_pmcc(2).with_pmao(true);
    g.write(Spr::MMCR0, control);
    g.hypercall();
    g.context("after a hypercall");
    expect_all(g, &values);
    expect_fields(&g.read(Spr::MMCR0), control.with_fch(false).with_pmae(true).with_pmcjce(true), control, REGISTERS);
}

fn expect_in_problem_state(g: &mut Guest, values: &[(Spr, u64)]) {
    write_all(g, values);
    g.context("in problem state");
    g.in_state(State::Problem, |g| expect_all(g, values));
}

/// Problem state reads each counter as privileged state wrote it.
#[case(group = "rdpmc")]
fn reads_each_counter(_: &Pmu, g: &mut Guest) {
    expect_in_problem_state(g, &counter_values());
}

/// Problem state reads MMCR1 and the sample registers as privileged state wrote them.
#[case(group = "rdpmc")]
fn reads_group_b(_: &Pmu, g: &mut Guest) {
    expect_in_problem_state(g, &group_b_values());
}

/// Tries each of `registers` in problem state under each PMCC. `rule` gives the outcomes of a read and a write.
fn expect_access(g: &mut Guest, registers: &[Spr], rule: impl Fn(u8, Spr) -> [Outcome; 2]) {
    for pmcc in 0..4 {
        g.context(format!("PMCC {pmcc}, in problem state"));
        g.write(Spr::MMCR0, FROZEN.with_pmcc(pmcc));
        g.in_state(State::Problem, |g| {
            for &spr in registers {
                let [read, write] = rule(pmcc, spr);
                let harmless = if spr == Spr::MMCR0 { FROZEN.into() } else { 0 };
                g.try_read(spr.unprivileged()).expect(read, PMCC);
                g.try_write(spr.unprivileged(), harmless).expect(write, PMCC);
                g.try_read(spr).expect(Outcome::ProgramInterrupt, REGISTERS);
                g.try_write(spr, harmless).expect(Outcome::ProgramInterrupt, REGISTERS);
            }
        });
    }
}

fn group_a_rule(pmcc: u8, spr: Spr) -> [Outcome; 2] {
    match pmcc {
        0 => [Outcome::Completed, Outcome::ProgramInterrupt],
        1 => [Outcome::MonitorUnavailable; 2],
        3 if spr == Pmc::INSTRUCTIONS.spr() || spr == Pmc::CYCLES.spr() => [Outcome::MonitorUnavailable; 2],
        _ => [Outcome::Completed; 2],
    }
}

/// PMCC and PMCCEXT decide which registers problem state may read and write.
#[case(group = "rdpmc")]
fn problem_state_access() -> Variants {
    vec![
        ("counters", counters),
        ("mmcr0_mmcr2", mmcr0_and_mmcr2),
        ("mmcra", mmcra),
        ("group_b", group_b),
        ("pmccext", pmccext),
    ]
}

fn counters(_: &Pmu, g: &mut Guest) {
    expect_access(g, &Pmc::ALL.map(Pmc::spr), group_a_rule);
}

fn mmcr0_and_mmcr2(_: &Pmu, g: &mut Guest) {
    expect_access(g, &[Spr::MMCR0, Spr::MMCR2], group_a_rule);
}

fn mmcra(_: &Pmu, g: &mut Guest) {
    expect_access(g, &[Spr::MMCRA], group_a_rule);
}

fn group_b(_: &Pmu, g: &mut Guest) {
    expect_access(g, &GROUP_B, |pmcc, spr| {
        let hidden = pmcc == 1 || pmcc >= 2 && spr == Spr::MMCR1;
        [if hidden { Outcome::MonitorUnavailable } else { Outcome::Completed }, Outcome::ProgramInterrupt]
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
        g.try_read(Pmc::FIRST.spr().unprivileged()).expect(Outcome::Completed, PMCCEXT);
    });
}

/// Problem state sees and changes only FC, PMAE and PMAO in MMCR0, and only its own freeze bits in MMCR2.
#[case(group = "rdpmc")]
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
