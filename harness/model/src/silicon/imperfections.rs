//! Where real parts are less tidy than [`Silicon`], drawn from a seed. The model's noise and the lab's both use it.

use std::ops::Range;

use fastrand::Rng;
use pmucheck_profiles::{Errata, Event, Pmu, Skid};

use super::{Live, Mode, Silicon};

/// The instructions in a pass of a tight loop, which turn rr's branches into instructions.
const INSTRUCTIONS_PER_BRANCH: u32 = 4;
/// A PMI that is not in the long tail is no later than on Intel's parts.
const USUAL_SKID: u32 = 125 * INSTRUCTIONS_PER_BRANCH;
/// The lab's AMD CPU ticks 200 times in a microsecond.
const LONGEST_SKID: u32 = 200 * Skid::MOST_MICROSECONDS;
/// Events that pass while a PEBS assist is being armed. The manual gives no figure, so this one is assumed.
const PEBS_SKID: Range<u64> = 0..8;

/// The lab's Intel CPU ticks this often in a microsecond.
const INTEL_MEGAHERTZ: u64 = 2_420;
/// Some servers have two SMIs a second, and Intel's BIOS Implementation Test Suite allows each 150 microseconds
/// (Stack Overflow, question 25399405).
const SMI_GAP: u64 = 500_000 * INTEL_MEGAHERTZ;
const SMI_INSTRUCTIONS: Range<u64> = INTEL_MEGAHERTZ..150 * INTEL_MEGAHERTZ;

/// The imperfections of one CPU.
#[derive(Clone, Debug)]
pub struct Imperfections {
    random: Rng,
    errata: Errata,
    skid: Skid,
    is_intel: bool,
    /// Ticks until the PMI that is on its way arrives.
    until_pmi: Option<u32>,
    until_smi: u64,
}

impl Imperfections {
    pub fn new(cpu: &Pmu, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (errata, skid, until_smi) = (Errata::of(cpu), Skid::of(cpu), random.u64(..SMI_GAP));
        Self { random, errata, skid, is_intel: cpu.is_intel(), until_pmi: None, until_smi }
    }

    /// Takes the PMI that `silicon` asks for, if any, and lets it skid. One that is on its way already stands for both.
    #[inline]
    pub fn hold_back_pmi(&mut self, silicon: &mut Silicon) {
        if silicon.take_pmi() && self.until_pmi.is_none() {
            let most = match self.skid.outlasts_exits {
                true if self.random.u8(..4) == 0 => LONGEST_SKID,
                true => USUAL_SKID,
                false => self.skid.branches * INSTRUCTIONS_PER_BRANCH,
            };
            self.until_pmi = Some(self.random.u32(..=most));
        }
    }

    #[inline]
    pub fn has_pmi_under_way(&self) -> bool {
        self.until_pmi.is_some()
    }

    /// Lets time pass, and returns whether a PMI arrives in it.
    #[inline]
    pub fn pmi_arrives(&mut self, ticks: u32) -> bool {
        self.until_pmi = self.until_pmi.map(|left| left.saturating_sub(ticks));
        self.until_pmi.take_if(|left| *left == 0).is_some()
    }

    pub fn leave_guest(&mut self) {
        if !self.skid.outlasts_exits {
            self.until_pmi = self.until_pmi.and(Some(0));
        }
    }

    /// Counts what an exit and the entry after it add to the guest's `live` counters. The exit's cause makes no
    /// difference: AMD counts an exit as an exception, but in the mode that it leads to (KVM's mailing list, April 2023).
    pub fn enter_guest(&mut self, silicon: &mut Silicon, live: Live) {
        self.overcount(silicon, live);
        silicon.pebs.skid = self.random.u64(PEBS_SKID);
        silicon.pebs.retire_latency = self.random.u16(1..);
    }

    /// The Atom errata that name VM entries name far branches too (kvm-unit-tests, lib/x86/pmu.c).
    pub fn far_branch(&self, silicon: &mut Silicon, live: Live) {
        if self.is_intel {
            self.overcount(silicon, live);
        }
    }

    /// Both vendors count the way into an interrupt or exception handler as a far branch.
    pub fn enter_handler(&self, silicon: &mut Silicon, live: Live) {
        silicon.count(live, Event::Branches, 1);
    }

    /// Lets time pass in which an SMI may come. Its handler counts as ring 0, since Linux leaves `freeze_on_smi` off.
    /// On AMD, KVM intercepts the SMI, so a guest's counters never see the handler.
    #[inline]
    pub fn serve_smis(&mut self, silicon: &mut Silicon, ticks: u32) {
        self.until_smi = self.until_smi.saturating_sub(ticks.into());
        if self.until_smi == 0 && self.is_intel {
            self.until_smi = SMI_GAP;
            let (live, length) = (Live(silicon.counting(false, Mode::Plain)), self.random.u64(SMI_INSTRUCTIONS));
            for event in [Event::Instructions, Event::CoreCycles] {
                silicon.count(live, event, length);
            }
            silicon.count(live, Event::Branches, length / u64::from(INSTRUCTIONS_PER_BRANCH));
        }
    }

    fn overcount(&self, silicon: &mut Silicon, live: Live) {
        for event in [Event::Instructions, Event::Branches] {
            silicon.count(live, event, self.errata.exits_add_to(event).into());
        }
    }
}

#[cfg(test)]
mod tests {
    use pmucheck_profiles::{Profile, msr};

    use super::*;

    fn cpu(name: &str) -> (Silicon, Imperfections) {
        let profile = Profile::load(name).unwrap();
        let pmu = profile.x86().unwrap();
        (Silicon::new(pmu), Imperfections::new(pmu, 1))
    }

    /// The most ticks that any of many PMIs takes, with or without an exit right after the overflow.
    fn longest_skid(name: &str, exits: bool) -> u32 {
        let (mut silicon, mut imperfections) = cpu(name);
        let skid = |_| {
            silicon.raise_pmi();
            imperfections.hold_back_pmi(&mut silicon);
            if exits {
                imperfections.leave_guest();
            }
            (0..).find(|_| imperfections.pmi_arrives(1)).unwrap()
        };
        (0..1_000).map(skid).max().unwrap()
    }

    #[test]
    fn only_the_skid_of_zen_outlasts_an_exit() {
        assert!((450..500).contains(&longest_skid("skylake-sp", false)));
        assert_eq!(longest_skid("skylake-sp", true), 0);
        assert!((9_500..10_000).contains(&longest_skid("zen4", true)));
    }

    #[test]
    fn an_smi_adds_to_a_count_of_ring_0_alone() {
        let (mut silicon, mut imperfections) = cpu("skylake-sp");
        for (index, select) in [(0, 0x42_00c0), (1, 0x41_00c0)] {
            silicon.wrmsr(silicon.pmu.select_msr(index), select).unwrap();
        }
        silicon.wrmsr(msr::GLOBAL_CTRL, 3).unwrap();
        imperfections.serve_smis(&mut silicon, SMI_GAP as u32);
        assert!(SMI_INSTRUCTIONS.contains(&silicon.rdpmc(0).unwrap()));
        assert_eq!(silicon.rdpmc(1), Some(0));
    }
}
