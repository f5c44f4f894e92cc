//! Payloads that find out how many counters the host leaves to a guest. They decide no verdict.

use pmucheck_guest::Observations;
use pmucheck_guest::x86::{Capacity, Payload, Platform};

use crate::x86::support::*;

/// Runs counters together and sees which of them move.
pub struct CapacityProbe {
    pub payload: Payload,
    /// The general counters alone; then each fixed counter alone; then all the fixed beside one, two, ... general ones.
    rounds: Vec<Vec<Count>>,
    fixed: usize,
    /// The fixed counters whose events are not built in. The probe's loop may not move them, so they count as free.
    unprobed: u32,
}

impl CapacityProbe {
    /// `None` where the platform offers nothing to probe with.
    pub fn new(platform: &Platform) -> Option<Self> {
        let pmu = &platform.offer;
        let platform = Platform { at_once: Capacity::of(pmu), ..platform.clone() };
        let mut g = Guest::new(&platform, false);
        // No fixed counter can stand in for a general one on branches.
        let general: Vec<_> = Counting::everywhere(pmu, Event::Branches).collect();
        let fixed: Vec<_> = Counting::fixed(pmu).filter(|counting| counting.event.is_built_in()).collect();
        let unprobed = pmu.fixed_bits() & !u32::from(Global::of(fixed.iter().map(|counting| counting.counter)).fixed());
        if general.is_empty() {
            return None;
        }
        let alone = fixed.iter().map(|counting| vec![*counting]);
        let most_beside_fixed = if fixed.is_empty() { 0 } else { general.len() };
        let together = (1..=most_beside_fixed).map(|count| [&general[..count], &fixed].concat());
        let run = |round: Vec<Counting>| {
            let mut meter = Meter::program(pmu, &mut g, round);
            let counts = meter.window(&mut g, |g| workload::decisions(g, Self::PASSES, true));
            meter.release(&mut g);
            counts
        };
        let rounds: Vec<_> = [general.clone()].into_iter().chain(alone).chain(together).map(run).collect();
        // The boot image goes by these: if all hold, the host holds no counter.
        for count in rounds.iter().flatten() {
            count.value.expect_at_least(Self::PASSES.into(), basis::EVENTS);
        }
        Some(Self { payload: g.finish().ok()?, rounds, fixed: fixed.len(), unprobed })
    }

    /// A counter that the host could not schedule still gains what KVM emulates, which is far less than this.
    const PASSES: u32 = 64;

    pub fn capacity(&self, observations: &Observations) -> Capacity {
        let moved = |count: &&Count| count.value.reading().of(observations) >= Self::PASSES.into();
        let fixed_bits = |counts: &[Count]| {
            let fixed =
                counts.iter().filter(moved).map(|count| count.counting.counter).filter(|counter| counter.is_fixed());
            self.unprobed | u32::from(Global::of(fixed).fixed())
        };
        let general = self.rounds[0].iter().filter(moved).count();
        let (alone, together) = self.rounds[1..].split_at(self.fixed);
        Capacity {
            general: general as u8,
            fixed_bits: general
                .checked_sub(1)
                .and_then(|index| together.get(index))
                .map_or(self.unprobed, |round| fixed_bits(round)),
            fixed_bits_alone: fixed_bits(&alone.concat()),
        }
    }
}
