//! AMD's event numbers, which have 12 bits, and the counts that stay exact although VMRUN is counted.

use iced_x86::Code;

use crate::x86::support::*;

const ZEN: Need = Need("needs a Zen core", |pmu| pmu.signature.family() >= 0x17);

fn on_first_counter(pmu: &Pmu, like: Event, encoding: Encoding) -> Counting {
    Counting::first(pmu, like).with(|_| EventSelect::counting(encoding))
}

/// Event 0x1C2 is not event 0xC2: it does not follow the branches of a loop.
#[case(needs = [needs::AMD, needs::EXACT], sweep = sweep::generations)]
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
    expect_alive(pmu, g, [Counting::first(pmu, Event::Branches)]);
}

/// Event 0xD1 counts exactly the conditional branches, with no allowance: VMRUN and other jumps are not among them.
#[case(needs = [needs::AMD, ZEN, needs::EXACT], sweep = sweep::generations)]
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
                workload::exit(g);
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
#[case(needs = [needs::AMD, needs::EXACT], sweep = sweep::generations, also_emulated)]
fn amd_instructions_less_branches_are_exact(pmu: &Pmu, g: &mut Guest) {
    const CANCELS: Basis =
        Basis::Heuristic("VMRUN retires as one instruction and one branch, and both windows have the same entries");
    let events = pmu.general_counters().zip([Event::Instructions, Event::Branches]);
    let mut meter = Meter::program(pmu, g, events.map(|(counter, event)| Counting::new(pmu, counter, event)));
    let counts = meter.measure(g, |g| {
        g.repeat(3, workload::exit);
        workload::spin_maybe_emulated(g, 2);
    });
    meter.release(g);
    let [instructions, branches] = &counts[..] else { return g.skip("needs two general counters") };
    let others = instructions.value.since(&branches.value).named("the count of instructions, less that of branches");
    let wanted = instructions.tally.instructions - branches.tally.branches;
    let without_exits = wanted - instructions.tally.exits;
    others.expect_eq(wanted, CANCELS).bug_if(!g.is_emulated_variant(), &bugs::EMULATION_NOT_COUNTED, without_exits);
}

/// On AMD, VMRUN adds as many branches as instructions, so it cannot hide that emulated ones are lost.
#[case(needs = [needs::AMD, needs::EXACT], also_emulated)]
fn exits_do_not_stand_in_for_instructions(pmu: &Pmu, g: &mut Guest) {
    const EXITS: u32 = 100;
    const VMRUN: Basis = Basis::Heuristic("VMRUN is one instruction and one branch, so it cancels in their difference");
    let pair: Vec<_> = Counting::alternating(pmu).take(2).collect();
    if pair.len() < 2 {
        return g.skip("needs two general counters");
    }
    let exit = |g: &mut Guest| match g.is_emulated_variant() {
        true => g.with_emulation(true, |g| g.jump_over(Code::Jmp_rel8_64, |_| ())),
        false => workload::exit(g),
    };
    let counts = Meter::program(pmu, g, pair).window(g, |g| g.repeat(EXITS, exit));
    let (branches, instructions) = (&counts[0], &counts[1]);
    let (wanted, margin) = (instructions.tally.instructions - branches.tally.branches, u64::from(EXITS / 4));
    let others = instructions.value.since(&branches.value).named("the count of instructions, less that of branches");
    others.expect_within(wanted - margin..=wanted + margin, VMRUN).ideally(wanted);
}
