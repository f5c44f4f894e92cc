//! What the records hold, and in which order.

use iced_x86::Code;
use iced_x86::code_asm::*;
use pmucheck_guest::x86::layout::{self, vector};
use pmucheck_profiles::lbr::LbrInfo;

use super::branches::{self, BranchClass, Taken, jumps, take, take_each};
use super::recorder::{Record, Recorder, Settings};
use super::{ARCHITECTURAL, OFFERED, RECORDS, stack};
use crate::x86::support::*;

const HAS_FLAG: Need = Need("needs a format with a mispredict flag", |pmu| stack(pmu).mispredict.is_some());
const HAS_TYPES: Need = Need("needs the branch type field", |pmu| stack(pmu).has_branch_types);
const COUNTS_INSERTS: Need = Need("needs a general counter and the LBR inserts event", |pmu| {
    pmu.general_bits() != 0 && pmu.events().contains(Event::LbrInserts)
});

const FORMATS: Basis =
    Basis::Architecture("Intel SDM vol. 3B, \"LBR Stack and Intel 64 Processors\" and IA32_LBR_x_INFO");
const PREDICTION: Basis = Basis::Heuristic(
    "a predictor learns a loop, and guesses a pseudo-random choice among 16 targets about one time in 16",
);

/// A taken branch of any kind adds one record, with its own address and its target's. One that is not taken adds none.
#[case(needs = [OFFERED])]
fn sources_and_targets(pmu: &Pmu, g: &mut Guest) {
    let mut recorder = Recorder::start(pmu, g, Settings::EVERYTHING);
    for class in BranchClass::ALL {
        g.context(format_args!("after {class}"));
        let taken = take(g, class);
        recorder.expect(g, &[taken], RECORDS);
    }
    recorder.release(g);
}

/// At every depth, the records are in the order of their branches, and a full stack drops its oldest for a new one.
#[case(needs = [OFFERED])]
fn order_and_wrap(pmu: &Pmu, g: &mut Guest) {
    let mut recorder = Recorder::start(pmu, g, Settings::EVERYTHING);
    for depth in recorder.stack.depths() {
        recorder.depth = depth;
        recorder.mark(g);
        for count in [2, depth + 3] {
            g.context(format_args!("after {count} jumps at depth {depth}"));
            let taken = jumps(g, count);
            recorder.expect(g, &taken, RECORDS);
        }
    }
    recorder.release(g);
}

/// The way into an interrupt handler and the IRET out of it are recorded.
#[case(needs = [OFFERED])]
fn interrupt_and_return(pmu: &Pmu, g: &mut Guest) {
    let recorder = Recorder::start(pmu, g, Settings::EVERYTHING);
    let interrupt = g.here();
    // This vector's handler is one IRET.
    g.asm(|a| a.int(u32::from(vector::SPURIOUS)));
    let after = g.here();
    recorder.expect_count(g, 2, RECORDS);
    let [back, entry] = &recorder.newest(g, 2)[..] else { return g.skip("needs two branch records") };
    entry.source.expect_eq(interrupt, RECORDS);
    back.target.expect_eq(after, RECORDS);

    let gate = layout::IDT + 16 * u64::from(vector::SPURIOUS);
    g.asm(|a| {
        a.mov(eax, dword_ptr(gate + 4))?;
        a.mov(ax, word_ptr(gate))
    });
    let handler = g.observe(rax, "the handler", Shown::Bits(None));
    for address in [&entry.target, &back.source] {
        let distance = g.settle(address).since(&handler);
        distance.named(format_args!("the distance from the handler to {}", address.name())).expect_eq(0, RECORDS);
    }
    recorder.release(g);
}

/// A branch that the hypervisor emulates is recorded like any other.
#[case(needs = [OFFERED])]
fn emulated_branches(pmu: &Pmu, g: &mut Guest) {
    let recorder = Recorder::start(pmu, g, Settings::EVERYTHING);
    g.with_emulation(true, |g| (0..2).for_each(|_| g.jump_over(Code::Jmp_rel32_64, |g| g.asm(|a| a.ud2()))));
    recorder.expect_count(g, 2, RECORDS).bug(&bugs::EMULATED_BRANCH_NOT_RECORDED, 0);
    recorder.release(g);
}

/// The newest records of a loop with a jump to one of 16 pseudo-random places. Every other record is that jump's.
struct Guesses {
    records: Vec<Record>,
    jump: u64,
    first_place: u64,
    back: Taken,
}

impl Guesses {
    const PLACES: u64 = 16;

    fn record(g: &mut Guest, recorder: &Recorder) -> Self {
        let (mut jump, mut first_place) = (0, 0);
        // Seeded by the clock, so that no predictor has seen the sequence in an earlier run.
        g.asm(|a| a.rdtsc().and_then(|()| a.mov(r8d, eax)));
        let back = branches::repeat(g, 300, |g| {
            let places = g.assembler().load_forward_address(ecx);
            g.asm(|a| {
                // A linear congruential generator, whose top bits are the good ones.
                a.imul_3(r8d, r8d, 1_664_525)?;
                a.add(r8d, 1_013_904_223)?;
                a.mov(eax, r8d)?;
                a.shr(eax, 32 - Self::PLACES.ilog2())?;
                a.add(eax, ecx)
            });
            jump = g.here();
            g.asm(|a| a.jmp(rax).and_then(|()| a.ud2()));
            g.assembler().resolve(places);
            first_place = g.here();
            g.asm(|a| (0..Self::PLACES).try_for_each(|_| a.nop()));
        });
        Self { records: recorder.newest(g, 16), jump, first_place, back }
    }
}

fn flags_among<'a>(g: &mut Guest, records: impl Iterator<Item = &'a Record>, name: &str) -> Value {
    g.asm(|a| a.xor(esi, esi));
    for flag in records.filter_map(|record| record.mispredicted.as_ref()) {
        g.load(rax, flag);
        g.asm(|a| a.shr(rax, 63).and_then(|()| a.add(esi, eax)));
    }
    g.observe(rsi, format_args!("the mispredict flags in the records of {name}"), Shown::Count)
}

/// The mispredict flag is set for jumps that cannot be guessed, and clear for a plain loop. On Knights Landing it is
/// in the source's top bit, although the format has none.
#[case(needs = [OFFERED, HAS_FLAG])]
fn mispredict_flag(pmu: &Pmu, g: &mut Guest) {
    let recorder = Recorder::start(pmu, g, Settings::EVERYTHING);
    branches::repeat(g, 1_000, |_| ());
    let records = recorder.newest(g, 16);
    flags_among(g, records.iter(), "a plain loop").expect_within(0..=records.len() as u64 / 2, PREDICTION);

    let records = Guesses::record(g, &recorder).records;
    let jumps = records.len().div_ceil(2) as u64;
    flags_among(g, records.iter().step_by(2), "random jumps").expect_within(jumps.div_ceil(4)..=jumps, PREDICTION);
    recorder.release(g);
}

/// A misprediction changes no bit of an address but the flag that the format or the profile's quirk puts there, and
/// sets no transaction flag.
#[case(needs = [OFFERED])]
fn mispredicted_addresses_are_clean(pmu: &Pmu, g: &mut Guest) {
    let recorder = Recorder::start(pmu, g, Settings::EVERYTHING);
    let Guesses { records, jump, first_place, back } = Guesses::record(g, &recorder);
    for record in records.iter().step_by(2) {
        record.source.expect_eq(jump, FORMATS);
        record.target.expect_within(first_place..=first_place + Guesses::PLACES - 1, FORMATS);
        if let Some(info) = &record.info {
            info.masked(LbrInfo::new().with_in_transaction(true).with_aborted(true).into()).expect_eq(0, FORMATS);
        }
    }
    records.iter().skip(1).step_by(2).for_each(|record| drop(record.expect(&back, FORMATS)));
    recorder.release(g);
}

/// An architectural record names the kind of its branch.
#[case(needs = [OFFERED, ARCHITECTURAL, HAS_TYPES])]
fn branch_types(pmu: &Pmu, g: &mut Guest) {
    let recorder = Recorder::start(pmu, g, Settings::EVERYTHING);
    let taken = take_each(g, BranchClass::ALL);
    for (record, Taken { class, .. }) in recorder.newest(g, taken.len()).into_iter().zip(taken.into_iter().rev()) {
        let field = |code| LbrInfo::new().with_branch_type(code).into_bits();
        let defined = if class == BranchClass::Far { class.type_code() } else { 0xf };
        let info = record.info.expect("architectural records have it").named(format_args!("the info of {class}"));
        info.masked(field(defined)).expect_eq(field(class.type_code()), FORMATS);
    }
    recorder.release(g);
}

/// The LBR inserts event counts the records that are written, also past the depth, and no branch that is left out.
#[case(needs = [OFFERED, COUNTS_INSERTS])]
fn inserts_equal_records(pmu: &Pmu, g: &mut Guest) {
    const PASSES: u32 = 100;
    let is_filtering = stack(pmu).filters.classes;
    let settings = if is_filtering { Settings::without(BranchClass::Jump) } else { Settings::EVERYTHING };
    let mut recorder = Recorder::start(pmu, g, settings);
    Meter::each(pmu, g, Counting::everywhere(pmu, Event::LbrInserts), |g, meter, _| {
        let mut expect = |g: &mut Guest, what: &str, records: usize, body: &dyn Fn(&mut Guest)| {
            let count = meter.window(g, body).remove(0);
            count.value.named(format_args!("the count over {what}")).expect_eq(records as u64, basis::EVENTS);
        };
        let records = BranchClass::ALL.into_iter().filter(|&class| settings.admits(class)).count();
        recorder.mark(g);
        expect(g, "a branch of each kind", records, &|g| drop(take_each(g, BranchClass::ALL)));
        recorder.expect_count(g, records, RECORDS);
        expect(g, "a loop", PASSES as usize - 1, &|g| workload::spin(g, PASSES));
    });
    recorder.release(g);
}
