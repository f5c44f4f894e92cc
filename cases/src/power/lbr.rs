//! The Branch History Rolling Buffer.
//!
//! Threads of a core share the buffer, so no case counts on more than its four newest entries.

use pmucheck_guest::power::instruction::*;

use super::support::*;

const HISTORY: Basis = Basis::Architecture("Power ISA Books II and III, Branch History Rolling Buffer");
const FILTER: Basis = Basis::Architecture("Power ISA Book III, Monitor Mode Control Register A: IFM");

/// Marks an entry that holds a branch's target. It is followed by that of the branch itself.
const TARGET: u64 = 2;
const MISPREDICTED: u64 = 1;

/// Lets problem state turn PMAE on and off, so that no change of state is recorded.
const CONTROL: Mmcr0 = RUNNING.with_pmcc(2);
const ANY: Mmcra = Mmcra::new().with_sdar_mode(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Branch {
    Jump,
    Call,
    Taken,
    NotTaken,
    IndirectJump,
    IndirectCall,
    Return,
}

use Branch::*;

impl Branch {
    const ALL: [(Self, &str); 7] = [
        (Jump, "b"),
        (Call, "bl"),
        (Taken, "a taken beq"),
        (NotTaken, "a bne that is not taken"),
        (IndirectJump, "bctr"),
        (IndirectCall, "bctrl"),
        (Return, "blr"),
    ];

    /// Emits the branch over one instruction, and returns its unfiltered entries, newest first.
    fn emit(self, g: &mut Guest) -> Vec<u64> {
        let target = g.address_after(R20, 5);
        g.asm(&[mtctr(R20), mtlr(R20), cmpld(R20, R20)]);
        let source = g.here();
        let (instruction, entries) = match self {
            Jump => (b(8), vec![source]),
            Call => (bl(8), vec![source]),
            Taken => (bc(Condition::EQUAL, 8), vec![source]),
            NotTaken => (bc(Condition::NOT_EQUAL, 8), vec![]),
            IndirectJump => (BCTR, vec![target | TARGET, source]),
            IndirectCall => (BCTRL, vec![target | TARGET, source]),
            Return => (BLR, vec![target | TARGET, source]),
        };
        g.asm(&[instruction, NOP]);
        entries
    }
}

/// Clears the history, and runs `branches` in `state` with PMAE as in `control`. PMAE is clear afterwards, as it has
/// to be for the history to be read.
fn record(g: &mut Guest, control: Mmcr0, mmcra: Mmcra, state: State, branches: &[Branch]) -> Vec<u64> {
    g.write(Spr::MMCR0, control.with_pmae(false));
    g.write(Spr::MMCRA, mmcra);
    g.asm(&[CLRBHRB]);
    g.in_state(state, |g| {
        g.write(Spr::MMCR0, control);
        let entries: Vec<_> = branches.iter().map(|branch| branch.emit(g)).collect();
        g.write(Spr::MMCR0, control.with_pmae(false));
        entries.into_iter().rev().flatten().collect()
    })
}

fn record_with(g: &mut Guest, filter: BranchFilter, branches: &[Branch]) -> Vec<u64> {
    record(g, CONTROL.with_pmae(true), ANY.with_ifm(filter as u8), State::Problem, branches)
}

fn entry(g: &mut Guest, index: u16) -> Value {
    g.read_branch_history(index).masked(!MISPREDICTED)
}

/// The history holds `entries` and no more.
fn expect_history(g: &mut Guest, entries: &[u64], basis: Basis) {
    for (index, wanted) in (0..).zip(entries.iter().chain(&[0])) {
        entry(g, index).expect_eq(*wanted, basis);
    }
}

fn require(pmu: &Pmu, g: &mut Guest, filter: BranchFilter) {
    if pmu.branch_history_entries < 4 {
        g.skip("needs a branch history of four entries or more");
    } else if !pmu.has_filter(filter) {
        g.skip("needs ISA 3.1, which added this filter");
    }
}

/// `filter` keeps the `kept` branches, and drops all others but the `unsettled` ones.
fn expect_filter(pmu: &Pmu, g: &mut Guest, filter: BranchFilter, kept: &[Branch], unsettled: &[Branch]) {
    require(pmu, g, filter);
    for (branch, name) in Branch::ALL.into_iter().filter(|(branch, _)| !unsettled.contains(branch)) {
        g.context(format!("after {name}"));
        let entries = record_with(g, filter, &[branch]);
        expect_history(g, if kept.contains(&branch) { &entries } else { &[] }, FILTER);
    }
}

/// The branch history holds the addresses of the branches that its filter keeps, and of no others.
#[case]
fn branch_filter() -> Variants {
    vec![
        ("any", any),
        ("calls", |pmu, g| expect_filter(pmu, g, BranchFilter::AnyCall, &[Call, IndirectCall], &[])),
        ("indirect", indirect),
        ("conditional", |pmu, g| expect_filter(pmu, g, BranchFilter::Conditional, &[Taken], &[])),
    ]
}

fn any(pmu: &Pmu, g: &mut Guest) {
    expect_filter(pmu, g, BranchFilter::Any, &[Jump, Call, Taken, IndirectJump, IndirectCall, Return], &[]);
}

/// Linux offers this filter for indirect calls, and QEMU keeps every indirect branch but those. Either passes.
fn indirect(pmu: &Pmu, g: &mut Guest) {
    expect_filter(pmu, g, BranchFilter::Indirect, &[], &[IndirectJump, IndirectCall, Return]);
    g.context("after bctrl, bctr and b");
    let entries = record_with(g, BranchFilter::Indirect, &[IndirectCall, IndirectJump, Jump]);
    let [_, jump_target, jump, call_target, call] = entries[..] else { unreachable!("three branches, five entries") };
    let newest = entry(g, 0);
    newest.expect_within(call_target..=jump_target, FILTER);
    newest.masked(TARGET).named("the target bit of entry 0").expect_eq(TARGET, FILTER);
    entry(g, 1).expect_within(call..=jump, FILTER);
}

/// The branch history rolls over with the newest entry first, and `clrbhrb` empties it.
#[case]
fn order_and_wrap(pmu: &Pmu, g: &mut Guest) {
    require(pmu, g, BranchFilter::Any);
    let depth = pmu.branch_history_entries;
    g.context("after more branches than it holds");
    let entries = record_with(g, BranchFilter::Any, &vec![Jump; usize::from(depth) + 5]);
    for (index, wanted) in (0..4).zip(entries) {
        entry(g, index).expect_eq(wanted, HISTORY);
    }
    entry(g, depth).expect_eq(0, HISTORY);
    g.context("after clrbhrb");
    g.asm(&[CLRBHRB]);
    expect_history(g, &[], HISTORY);
}

/// No branch is recorded without PMAE or under FCP, nor from ISA 3.1 under BHRBRD or in privileged state.
#[case]
fn only_while_enabled(pmu: &Pmu, g: &mut Guest) {
    require(pmu, g, BranchFilter::Any);
    g.context("with PMAE set");
    let entries = record_with(g, BranchFilter::Any, &[Jump]);
    expect_history(g, &entries, HISTORY);

    let on = CONTROL.with_pmae(true);
    let mut settings = vec![("with PMAE clear", CONTROL, ANY, State::Problem)];
    settings.push(("with FCP set", on.with_fcp(true), ANY, State::Problem));
    if pmu.isa >= Isa::V3_1 {
        settings.push(("with BHRBRD set", on, ANY.with_bhrbrd(true), State::Problem));
        settings.push(("in privileged state", on, ANY, State::Usual));
    }
    for (setting, control, mmcra, state) in settings {
        g.context(setting);
        record(g, control, mmcra, state, &[Jump]);
        expect_history(g, &[], HISTORY);
    }
}

/// BHRBA decides whether problem state may read and clear the branch history.
#[case]
fn problem_state_access(pmu: &Pmu, g: &mut Guest) {
    require(pmu, g, BranchFilter::Any);
    for (allowed, exception) in [(false, Exception::BranchHistoryUnavailable), (true, Exception::None)] {
        g.context(format!("BHRBA {}, in problem state", if allowed { "set" } else { "clear" }));
        g.write(Spr::MMCR0, FROZEN.with_bhrba(allowed));
        g.in_state(State::Problem, |g| {
            g.attempt("mfbhrbe", mfbhrbe(R3, 0)).expect(exception, MMCR0);
            g.attempt("clrbhrb", CLRBHRB).expect(exception, MMCR0);
        });
    }
}
