//! Instructions, cycles and perf's other generic events.

use std::ops::RangeInclusive;

use pmucheck_guest::power::instruction::*;

use super::support::*;

const EXACT_EVENT: Basis = Basis::Heuristic("IBM's event list defines this as a count of completed instructions");
const A_CYCLE_A_PASS: Basis = Basis::Heuristic("each pass depends on the last, so it takes at least a cycle");
const SLOW_DIVISION: Basis =
    Basis::Heuristic("a chain of divisions stalls for many cycles, and one of additions does not");
const COIN_TOSS: Basis = Basis::Heuristic("a pseudo-random branch is mispredicted about every other time");
const LOADS: Basis = Basis::Heuristic("each load refers to the L1 data cache, and is seldom replayed");
const FLUSHED_LINE: Basis = Basis::Heuristic("a load from a line that was just flushed misses once");

const N: u64 = PASSES as u64;

fn expect_instructions<const C: usize>(g: &mut Guest, pmcs: [Pmc; C], basis: Basis, workload: fn(&mut Guest, bool)) {
    let (counts, work) = contrast(g, pmcs, workload);
    for count in counts {
        count.expect_eq(work.instructions, basis);
    }
}

fn a_loop(g: &mut Guest, heavy: bool) {
    g.repeat(passes(heavy), |g| g.asm(&[NOP]));
}

/// Each completed instruction counts exactly once, on PMC5 and on the programmable counters.
#[case]
fn instructions() -> Variants {
    vec![
        ("pmc5", instructions_on_pmc5),
        ("programmable", instructions_on_programmable_counters),
        ("straight_line", instructions_without_a_branch),
        ("page_crossing", instructions_across_a_page),
        ("system_call", instructions_before_a_system_call),
    ]
}

fn instructions_on_pmc5(pmu: &Pmu, g: &mut Guest) {
    program(pmu, g, &[Code::RUN_INSTRUCTIONS]);
    expect_instructions(g, [Pmc::INSTRUCTIONS], COUNTERS, a_loop);
}

fn instructions_on_programmable_counters(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    expect_instructions(g, Pmc::PROGRAMMABLE, EXACT_EVENT, a_loop);
}

fn instructions_without_a_branch(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    expect_instructions(g, [Pmc::FIRST, Pmc::INSTRUCTIONS], COUNTERS, |g, heavy| {
        g.asm(&[NOP; 200][..if heavy { 200 } else { 100 }])
    });
}

fn instructions_across_a_page(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    expect_instructions(g, [Pmc::FIRST, Pmc::INSTRUCTIONS], COUNTERS, |g, heavy| {
        g.skip_to_page_end(64);
        g.repeat(passes(heavy), |g| g.asm(&[NOP; 16]));
    });
}

/// Both sides make equally many calls, so the handler's instructions cancel.
fn instructions_before_a_system_call(pmu: &Pmu, g: &mut Guest) {
    program_instructions(pmu, g);
    expect_instructions(g, [Pmc::FIRST, Pmc::INSTRUCTIONS], COUNTERS, |g, heavy| {
        g.repeat(10, |g| {
            g.asm(&[NOP; 20][..if heavy { 20 } else { 10 }]);
            g.system_call();
        });
    });
}

/// Cycles advance on PMC6 and on the programmable counters, and by more for slow instructions.
#[case]
fn core_cycles() -> Variants {
    vec![
        ("pmc6", cycles_on_pmc6),
        ("programmable", cycles_on_programmable_counters),
        ("slow_instructions", cycles_of_slow_instructions),
    ]
}

fn cycles_on_pmc6(pmu: &Pmu, g: &mut Guest) {
    program(pmu, g, &[Code::RUN_CYCLES]);
    let ([cycles], _) = contrast(g, [Pmc::CYCLES], a_loop);
    cycles.expect_at_least(N / 2, A_CYCLE_A_PASS);
}

fn cycles_on_programmable_counters(pmu: &Pmu, g: &mut Guest) {
    program(pmu, g, &[Code::CYCLES; 4]);
    for cycles in contrast(g, Pmc::PROGRAMMABLE, a_loop).0 {
        cycles.expect_at_least(N / 2, A_CYCLE_A_PASS);
    }
}

/// A counter of instructions would pass the other two.
fn cycles_of_slow_instructions(pmu: &Pmu, g: &mut Guest) {
    program(pmu, g, &[Code::RUN_CYCLES]);
    let ([cycles], _) = contrast(g, [Pmc::CYCLES], divisions_or_additions);
    cycles.expect_at_least(N, SLOW_DIVISION);
}

fn divisions_or_additions(g: &mut Guest, divide: bool) {
    g.asm(&[li(R20, -1), li(R21, 1)]);
    g.repeat(PASSES, |g| g.asm(&[if divide { divdu(R20, R20, R21) } else { addi(R20, R20, 0) }; 2]));
}

/// Branches on a bit of a xorshift generator, or on none of its bits. The generator goes on from run to run.
fn random_or_steady_branches(g: &mut Guest, random: bool) {
    g.asm(&[ori(R20, R20, 1)]);
    g.repeat(PASSES, |g| {
        for shift in [sldi(R21, R20, 13), srdi(R21, R20, 7), sldi(R21, R20, 17)] {
            g.asm(&[shift, xor(R20, R20, R21)]);
        }
        g.asm(&[andi_record(R21, R20, random.into()), bc(Condition::EQUAL, 8), NOP]);
    });
}

/// Expects the profile's event `name` to count `wanted` more in the heavy workload, on each counter that can take it.
fn expect_generic(
    pmu: &Pmu,
    g: &mut Guest,
    name: &str,
    workload: fn(&mut Guest, bool),
    wanted: impl Fn(u64) -> RangeInclusive<u64>,
    basis: Basis,
) {
    let Ok(code) = pmu.events.code(name) else { return g.skip(format!("the profile has no event {name}")) };
    let own = Code::new(pmu.isa, code).ok().and_then(Code::pmc);
    for pmc in own.map_or(Pmc::PROGRAMMABLE.to_vec(), |pmc| vec![pmc]) {
        match pmu.encode(&[Code::on(code, pmc)], &[], None) {
            Ok(programming) => load(g, &programming),
            Err(reason) => return g.skip(reason),
        }
        let ([count], work) = contrast(g, [pmc], workload);
        count.expect_within(wanted(work.branches), basis);
    }
}

/// The generic branch event counts the branches of a loop, and not its other instructions.
#[case]
fn branches(pmu: &Pmu, g: &mut Guest) {
    let workload = |g: &mut Guest, heavy| g.repeat(passes(heavy), |g| g.asm(&[NOP, NOP, NOP]));
    // POWER10's event counts branches as they finish, so it also sees the few past the loop's mispredicted end.
    let near = Basis::Heuristic("one count for each branch, give or take those on a mispredicted path");
    expect_generic(pmu, g, "branches", workload, |branches| branches - N / 20..=branches + N / 20, near);
}

/// Random branches mispredict more often than steady ones.
#[case]
fn branch_misses(pmu: &Pmu, g: &mut Guest) {
    expect_generic(pmu, g, "branch-misses", random_or_steady_branches, |_| N / 8..=2 * N, COIN_TOSS);
}

/// References to the L1 data cache rise with the number of loads.
#[case]
fn cache_references(pmu: &Pmu, g: &mut Guest) {
    let workload = |g: &mut Guest, loads| {
        g.load(R20, SCRATCH_MEMORY);
        g.repeat(PASSES, |g| g.asm(&[if loads { ld(R21, 0, R20) } else { addi(R21, R20, 0) }]));
    };
    expect_generic(pmu, g, "cache-references", workload, |_| N / 2..=4 * N, LOADS);
}

/// Misses in the L1 data cache rise when the loaded line is flushed.
#[case]
fn cache_misses(pmu: &Pmu, g: &mut Guest) {
    let workload = |g: &mut Guest, flushed| {
        g.load(R20, SCRATCH_MEMORY);
        g.repeat(PASSES, |g| g.asm(&[dcbf(R20), SYNC, ld(R21, if flushed { 0 } else { 0x4000 }, R20), SYNC]));
    };
    expect_generic(pmu, g, "cache-misses", workload, |_| N / 2..=4 * N, FLUSHED_LINE);
}

/// The front end stalls for more cycles among random branches than among steady ones.
#[case]
fn frontend_stalls(pmu: &Pmu, g: &mut Guest) {
    expect_generic(pmu, g, "stalled-cycles-frontend", random_or_steady_branches, |_| N / 8..=200 * N, COIN_TOSS);
}

/// The back end stalls for more cycles in a chain of divisions than in one of additions.
#[case]
fn backend_stalls(pmu: &Pmu, g: &mut Guest) {
    expect_generic(pmu, g, "stalled-cycles-backend", divisions_or_additions, |_| N..=200 * N, SLOW_DIVISION);
}
