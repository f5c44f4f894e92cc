//! What real silicon and a busy host add to a measurement, drawn from a seed.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::Range;

use fastrand::Rng;
use pmucheck_guest::x86::Capacity;
use pmucheck_profiles::lbr::BranchClass;
use pmucheck_profiles::{Counter, Errata, Event, Pmu};

use crate::cpu::Op;
use crate::silicon::{Live, Mode, Register, Retired, SLOTS, Silicon, Work, mask, slots};

/// Ticks between two host interrupts: up to a millisecond, and seldom as little as ten microseconds.
const INTERRUPT_GAP: Range<u64> = 30_000..3_000_000;
const INTERRUPT_TICKS: Range<u64> = 2_000..20_000;
/// Instructions between an overflow and its PMI.
const SKID: Range<u32> = 0..200;
/// Events that pass while a PEBS assist is being armed.
const PEBS_SKID: Range<u64> = 0..8;
/// Instructions between two mishaps: a stall, a cache miss or a misprediction.
const MISHAP_GAP: Range<u32> = 1..400;
const STALL_CYCLES: Range<u32> = 1..60;
/// The NMI watchdog counts core cycles.
const WATCHDOG: Counter = Counter::Fixed(1);

/// What a seed settles for a whole host.
#[derive(Clone, Copy, Debug)]
pub struct Surroundings {
    seed: u64,
    pub at_once: Capacity,
    /// Whether the guest reaches its counters without an exit, as under KVM's mediated PMU.
    pub mediated: bool,
    pub ticks_in_8_cycles: u32,
    errata: Errata,
    is_intel: bool,
}

impl Surroundings {
    pub fn new(seed: u64, cpu: &Pmu) -> Self {
        let mut random = Rng::with_seed(seed);
        let mediated = cpu.version >= if cpu.is_intel() { 4 } else { 2 } && random.u8(..4) == 0;
        let (mut at_once, mut errata) = (Capacity::of(cpu), Errata::of(cpu));
        match random.u8(..3) {
            _ if mediated => errata.minimum_period = 0,
            0 => {}
            1 if cpu.has(WATCHDOG) => at_once.fixed_bits &= !(1 << WATCHDOG.index()),
            _ => at_once.general = at_once.general.saturating_sub(1),
        }
        Self { seed, at_once, mediated, ticks_in_8_cycles: random.u32(4..=16), errata, is_intel: cpu.is_intel() }
    }

    pub fn passes(&self, register: Register) -> bool {
        use Register::{Counter, GlobalControl, LegacyCounter, Status, StatusClear};
        self.mediated && matches!(register, Counter(_) | LegacyCounter(_) | GlobalControl | Status | StatusClear)
    }

    /// The enabled counters for which the host has no counter left. A general one stands in for a fixed one.
    fn starved(&self, silicon: &Silicon) -> u64 {
        let wanted = slots(silicon.rules.counters & silicon.globally_enabled()).filter(|&slot| {
            let program = &silicon.units[slot].program;
            let needs_general = (u64::from(self.at_once.fixed_bits) << 32) >> slot & 1 == 0;
            needs_general && program.enabled && (slot < 32 || program.os || program.user)
        });
        mask(wanted.skip(self.at_once.general.into()))
    }
}

/// The noise on one vCPU.
pub struct Noise {
    surroundings: Surroundings,
    random: Rng,
    next_interrupt: u64,
    until_mishap: u32,
    /// Instructions until a PMI arrives.
    skid: Option<u32>,
    starved: u64,
    after_comparison: bool,
    /// The counters whose overflow waits for the end of the host's minimum period.
    late: u64,
    running: u64,
    /// Each counter's value when the host last set its period, and after the last instruction that the CPU ran.
    period_starts: [u64; SLOTS],
    last_native: [u64; SLOTS],
}

impl Noise {
    pub fn new(surroundings: Surroundings, key: impl Hash) -> Self {
        let mut random = Rng::with_seed(BuildHasherDefault::<DefaultHasher>::new().hash_one((surroundings.seed, key)));
        let first_gap = random.u64(INTERRUPT_GAP);
        Self {
            next_interrupt: random.u64(..first_gap),
            until_mishap: random.u32(MISHAP_GAP),
            skid: None,
            starved: 0,
            after_comparison: false,
            late: 0,
            running: 0,
            period_starts: [0; _],
            last_native: [0; _],
            surroundings,
            random,
        }
    }

    /// Has its way with an instruction that is about to be counted, and returns the counters that do count it.
    pub fn disturb(&mut self, silicon: &mut Silicon, live: Live, op: &Op, retired: &mut Retired) -> Live {
        let live = Live(live.0 & !self.starved);
        let after_comparison = std::mem::replace(&mut self.after_comparison, op.can_fuse());
        if after_comparison && op.branch == Some(BranchClass::Conditional) && op.work == Work::Simple {
            retired.work = Work::Fused;
        }
        // The Atom errata that name VM entries name far branches too.
        if op.branch == Some(BranchClass::Far) && self.surroundings.is_intel {
            self.overcount(silicon, live);
        }
        self.until_mishap -= 1;
        if self.until_mishap == 0 {
            self.until_mishap = self.random.u32(MISHAP_GAP);
            self.mishap(silicon);
        }
        for slot in slots(self.late) {
            let counted =
                silicon.units[slot].value.wrapping_sub(self.period_starts[slot]) & silicon.rules.maximum[slot / 32];
            if counted >= self.surroundings.errata.minimum_period {
                silicon.overflow(slot);
            }
        }
        live
    }

    fn mishap(&mut self, silicon: &mut Silicon) {
        match self.random.u8(..4) {
            0 => silicon.pipeline.misses = 1,
            1 => silicon.pipeline.forgetful = true,
            _ => silicon.pipeline.delay = self.random.u32(STALL_CYCLES),
        }
    }

    fn overcount(&self, silicon: &mut Silicon, live: Live) {
        for event in [Event::Instructions, Event::Branches] {
            silicon.count(live, event, self.surroundings.errata.exits_add_to(event).into());
        }
    }

    /// Whether an interrupt makes the vCPU exit after this instruction: the host's own, or that of an overflow.
    #[inline]
    pub fn interrupts(&mut self, silicon: &Silicon, now: &mut u64) -> bool {
        slots(self.running).for_each(|slot| self.last_native[slot] = silicon.units[slot].value);
        if *now >= self.next_interrupt {
            *now += self.random.u64(INTERRUPT_TICKS);
            self.next_interrupt = *now + self.random.u64(INTERRUPT_GAP);
            return true;
        }
        self.skid = self.skid.map(|left| left.saturating_sub(1));
        self.skid == Some(0)
    }

    /// A VM exit and the next entry. Returns whether a PMI has arrived, since no skid outlasts an exit.
    pub fn exit(&mut self, silicon: &mut Silicon, live: Live) -> bool {
        self.starved = self.surroundings.starved(silicon);
        self.after_comparison = false;
        silicon.pebs.skid = self.random.u64(PEBS_SKID);
        if self.surroundings.errata.minimum_period > 0 {
            self.restart_periods(silicon);
        }
        self.overcount(silicon, Live(live.0 & !self.starved));
        self.mishap(silicon);
        self.skid.take().is_some()
    }

    /// The host sets a new period for a counter that it has changed or started, and forgets the old one.
    fn restart_periods(&mut self, silicon: &Silicon) {
        let running = silicon.running(Mode::Plain);
        let steady = running & std::mem::replace(&mut self.running, running);
        for slot in slots(silicon.rules.counters) {
            let value = silicon.units[slot].value;
            if std::mem::replace(&mut self.last_native[slot], value) != value || steady >> slot & 1 == 0 {
                self.period_starts[slot] = value;
                self.late &= !(1 << slot);
            }
        }
    }

    /// Both vendors count the way into an interrupt or exception handler as a far branch.
    pub fn enter_handler(&self, silicon: &mut Silicon, live: Live) {
        silicon.count(Live(live.0 & !self.starved), Event::Branches, 1);
    }

    /// The CPU has wrapped these counters. Their PMI skids, and the host's perf may learn of them late.
    pub fn hold_back(&mut self, silicon: &mut Silicon, wrapped: u64) {
        let is_short = |&slot: &usize| {
            let period = silicon.rules.maximum[slot / 32].saturating_sub(self.period_starts[slot]);
            period.saturating_add(1) < self.surroundings.errata.minimum_period
        };
        let short = mask(slots(wrapped & !self.late).filter(is_short));
        self.late = self.late & !wrapped | short;
        silicon.status &= !short;
        if silicon.take_pmi() && wrapped != short {
            self.skid.get_or_insert(self.random.u32(SKID));
        }
    }
}
