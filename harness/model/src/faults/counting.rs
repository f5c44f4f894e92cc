//! The wrong thing is counted, natively or under emulation.

use Event::*;
use pmucheck_profiles::lbr::BranchClass;

use super::kit::*;
use crate::silicon::Branch;

const STRING_INSTRUCTIONS: [Mnemonic; 4] = [Mnemonic::Stosb, Mnemonic::Stosd, Mnemonic::Stosq, Mnemonic::Movsb];

faults! {
    /// No counter ever counts, as when KVM creates no perf event.
    "all-counters-dead" on INTEL: program = |_, _, program| program.enabled = false;
    /// No fixed counter ever counts.
    "fixed-counters-dead" on INTEL: program = |_, counter, program| program.enabled &= !counter.is_fixed();
    /// Reference cycles count core cycles.
    "reference-cycles-count-cycles" on INTEL: program = |_, _, program| program.count_cycles_for(ReferenceCycles);
    /// LLC references count core cycles.
    "llc-references-count-cycles" on INTEL: program = |_, _, program| program.count_cycles_for(LlcReferences);
    /// LLC misses count core cycles.
    "llc-misses-count-cycles" on INTEL: program = |_, _, program| program.count_cycles_for(LlcMisses);
    /// Mispredicted branches count core cycles.
    "branch-misses-count-cycles" on INTEL: program = |_, _, program| program.count_cycles_for(BranchMisses);
    /// Top-down slots count core cycles.
    "slots-count-cycles" on INTEL: program = |_, _, program| program.count_cycles_for(TopdownSlots);
    /// Backend-bound slots count core cycles.
    "backend-bound-counts-cycles" on INTEL: program = |_, _, program| program.count_cycles_for(TopdownBackendBound);
    /// Bad speculation counts core cycles.
    "bad-speculation-counts-cycles" on INTEL: program = |_, _, program| program.count_cycles_for(TopdownBadSpeculation);
    /// Frontend-bound slots count core cycles.
    "frontend-bound-counts-cycles" on INTEL: program = |_, _, program| program.count_cycles_for(TopdownFrontendBound);
    /// Retiring slots count core cycles.
    "retiring-counts-cycles" on INTEL: program = |_, _, program| program.count_cycles_for(TopdownRetiring);
    /// LBR inserts count core cycles.
    "lbr-inserts-count-cycles" on INTEL: program = |_, _, program| program.count_cycles_for(LbrInserts);
    /// Core cycles count instructions.
    "cycles-count-instructions" on INTEL: program = |_, _, program| program.replace(CoreCycles, Some(Instructions));
    /// Core cycles count nothing on the general counters.
    "general-cycles-dead" on INTEL:
        program where |_, counter, program| !counter.is_fixed() => program.replace(CoreCycles, None);
    /// Mispredicted branches count all branches.
    "branch-misses-count-branches" on INTEL: program = |_, _, program| program.replace(BranchMisses, Some(Branches));
    /// The hypervisor's table of events ends before the five newest.
    "newest-events-dead" on INTEL:
        program = |_, _, program| program.event = program.event.filter(|&event| event.bit() <= TopdownSlots.bit());
    /// The unit mask is left out of the host's event.
    "umask-dropped" on INTEL:
        program where |v, counter, program| !counter.is_fixed() =>
            program.event = v.claimed.event_with_encoding(Encoding::new(v.select(counter).event().into(), 0));
    /// A wrong pseudo-encoding left fixed counter 2 without reference cycles.
    "ref-cycles-pseudo-encoding" on INTEL:
        program where |_, counter, program| counter == Fixed(2) => program.event = None;
    /// Fixed counters 1 and 2 have each other's events.
    "fixed-1-and-2-swapped" on INTEL:
        program where |v, counter, program| let Fixed(index @ 1..=2) = counter =>
            program.event = v.claimed.event_of_fixed_counter(3 - index);
    /// Fixed counter 0 counts core cycles.
    "fixed-0-counts-cycles" on INTEL:
        program where |_, counter, program| counter == Fixed(0) => program.event = Some(CoreCycles);
    /// Under VMware, some of the enumerated counters never counted.
    "vmware-some-counters-dead" on INTEL: program = |_, counter, program| program.enabled &= counter != General(5);
    /// The host takes one more counter than it was seen to hold, and one of the guest's looks enabled and stands still.
    "host-contention-silent-zero" on INTEL: program = |v, counter, program| {
        let enabled = v.host.offer.general_counters().filter(|&counter| v.select(counter).enable());
        program.enabled &= counter != General(0) || enabled.count() < v.host.at_once.general.into();
    };
    /// Before Linux 4.11, a counter with IN_TXCP could not be backed on the host.
    "in-txcp-counter-dead" on VERSION_4:
        program = |v, counter, program| program.enabled &= !v.select(counter).in_tx_checkpointed();
    /// IN_TX is left out of the host's event, so it counts outside transactions.
    "in-tx-dropped" on VERSION_4:
        program where |v, counter, program| v.select(counter).in_tx() =>
            program.event = v.claimed.event_with_encoding(v.silicon.encoding(counter.index()));
    /// A running counter keeps its old event when its event selector is rewritten.
    "event-change-not-applied" on INTEL:
        program where |v, counter, program| v.silicon.units[slot(counter)].program.enabled =>
            program.event = v.recall(counter).map_or(program.event, |bit| v.claimed.known_events().find(|event| bit == u64::from(event.bit()))),
        emulated = |v, emulated| remember_programs(v, emulated, |program| Some(program.event?.bit().into()));

    /// The enable bit of an event selector is ignored.
    "evtsel-enable-ignored" on INTEL: program = |v, counter, program| program.enabled |= !v.select(counter).enable();
    /// PERF_GLOBAL_CTRL does not stop general counters.
    "global-ctrl-ignored-for-general" on INTEL: reset = |v| v.rules().ungated |= GENERAL;
    /// PERF_GLOBAL_CTRL does not stop fixed counters.
    "global-ctrl-ignored-for-fixed" on INTEL: reset = |v| v.rules().ungated |= FIXED;
    /// Any bit of PERF_GLOBAL_CTRL enables every counter.
    "global-ctrl-is-all-or-nothing" on INTEL:
        write where |v, access, value| access.msr == msr::GLOBAL_CTRL =>
            v.write_then(access, value, |v| v.rules().ungated = if value == 0 { 0 } else { GENERAL | FIXED });
    /// Only the bits that a write sets in PERF_GLOBAL_CTRL are acted on, so fixed counter 1 never stops.
    "global-disable-missed" on INTEL:
        write where |v, access, value| access.msr == msr::GLOBAL_CTRL =>
            v.write_then(access, value, |v| v.rules().ungated |= value & Fixed(1).global_bit());
    /// Every fixed counter obeys the control field of the first.
    "fixed-ctrl-field-0-for-all" on INTEL:
        program where |v, counter, program| counter.is_fixed() =>
            *program = Program { event: program.event, enabled: program.enabled, ..v.silicon.decode(Fixed(0)) };
    /// The counter mask is left out of the host's event.
    "cmask-dropped" on INTEL: program = |_, _, program| program.counter_mask = 0;
    /// The counter mask loses its top bit.
    "cmask-top-bit-dropped" on INTEL: program = |_, _, program| program.counter_mask &= 0x7f;
    /// The invert bit is left out of the host's event.
    "invert-dropped" on INTEL: program = |_, _, program| program.invert = false;
    /// The edge bit is left out of the host's event.
    "edge-dropped" on INTEL: program = |_, _, program| program.edge = false;

    /// A general counter's OS and USR bits are swapped.
    "rings-swapped" on INTEL: program where |_, counter, program| !counter.is_fixed() => swap_rings(program);
    /// A fixed counter's OS and USR bits are swapped.
    "fixed-rings-swapped" on INTEL: program where |_, counter, program| counter.is_fixed() => swap_rings(program);
    /// A counter for ring 0 counts ring 3 too.
    "user-always-counted" on INTEL: program = |_, _, program| program.user |= program.os;
    /// A counter for ring 3 counts ring 0 too.
    "kernel-always-counted" on INTEL: program = |_, _, program| program.os |= program.user;
    /// A fixed counter for ring 3 counts ring 0 too.
    "fixed-kernel-always-counted" on INTEL:
        program = |_, counter, program| program.os |= program.user && counter.is_fixed();
    /// A general counter for neither ring counts both.
    "neither-ring-means-both" on INTEL:
        program where |_, counter, program| !(counter.is_fixed() || program.os || program.user) =>
            (program.os, program.user) = (true, true);
    /// A fixed counter with only its interrupt bit set counts.
    "fixed-interrupt-bit-enables" on INTEL:
        program = |_, counter, program| program.os |= counter.is_fixed() && program.interrupt && !program.user;

    /// Before Linux 5.17, emulated instructions were not counted.
    "emulated-instructions-not-counted" on INTEL: emulated = skip_instructions;
    /// Before Linux 5.17, emulated branches were not counted.
    "emulated-branches-not-counted" on INTEL:
        emulated = |v, emulated| v.count_emulated(Emulated { branch: None, ..emulated });
    /// Before Linux 6.18, emulated ENTER and LEAVE counted as branches.
    "enter-leave-counted-as-branches" on INTEL: emulated = count_enter_and_leave;
    /// An emulated branch that is not taken is not counted.
    "untaken-emulated-branch-lost" on INTEL:
        emulated = |v, emulated| count_branches_if(v, emulated, |branch| branch.taken);
    /// The emulator's table does not mark CALL as a branch.
    "emulated-call-not-a-branch" on INTEL:
        emulated = |v, emulated| count_branches_if(v, emulated, |branch| branch.kind != BranchClass::Call);
    /// The emulator's table does not mark RET as a branch.
    "emulated-ret-not-a-branch" on INTEL:
        emulated = |v, emulated| count_branches_if(v, emulated, |branch| branch.kind != BranchClass::Return);
    /// The emulator's table does not mark an indirect JMP as a branch.
    "emulated-indirect-jump-not-a-branch" on INTEL:
        emulated = |v, emulated| count_branches_if(v, emulated, |branch| branch.kind != BranchClass::IndirectJump);
    /// The emulator's table does not mark LOOP as a branch.
    "emulated-loop-not-a-branch" on INTEL:
        emulated where |v, emulated| emulated.mnemonic == Mnemonic::Loop =>
            v.count_emulated(Emulated { branch: None, ..emulated });
    /// An instruction that is intercepted and skipped, without the emulator, is not counted.
    "skipped-instructions-not-counted" on INTEL: emulated where |v, emulated| !emulated.forced => ();
    /// The fast path for CPUID does not count it.
    "cpuid-not-counted" on INTEL: emulated where |v, emulated| emulated.mnemonic == Mnemonic::Cpuid => ();
    /// An instruction that user space completes is counted before the exit and again after it.
    "port-write-counted-twice" on INTEL:
        emulated where |v, emulated| emulated.mnemonic == Mnemonic::Out => count_twice(v, emulated);
    /// The forced emulation prefix counts as an instruction of its own.
    "emulation-prefix-counted" on INTEL: emulated where |v, emulated| emulated.forced => count_twice(v, emulated);
    /// An emulated REP string instruction is counted for each piece in which it is carried out.
    "rep-string-counted-per-chunk" on INTEL:
        emulated where |v, emulated| STRING_INSTRUCTIONS.contains(&emulated.mnemonic) => count_twice(v, emulated);
    /// An emulated instruction that faults is counted.
    "faulting-instruction-counted" on INTEL:
        emulated = |v, emulated| v.count_emulated(Emulated { faulted: false, ..emulated });
    /// VMware ran short stretches between exits itself, and lost a branch between two CPUIDs.
    "vmware-branch-between-cpuids-lost" on INTEL: emulated where |v, emulated| emulated.mnemonic == Mnemonic::Cpuid => {
        for slot in slots(v.live(emulated) & v.programmed(|program| program.event == Some(Branches))) {
            let value = &mut v.silicon.units[slot].value;
            *value -= u64::from(v.memo.notes.get(&slot).is_some_and(|last| last + 1 == *value));
            v.memo.notes.insert(slot, *value);
        }
        v.count_emulated(emulated);
    };
    /// Emulated instructions do not reach fixed counter 0.
    "emulation-skips-fixed-counters" on INTEL: emulated = |v, emulated| count_among(v, emulated, GENERAL);
    /// An emulated instruction reaches only the first counter that counts its event.
    "emulation-stops-at-first-match" on INTEL: emulated = |v, emulated| {
        let matching = v.live(emulated) & v.programmed(|program| program.event == Some(Instructions));
        count_among(v, emulated, !(matching & matching.wrapping_sub(1)));
    };
    /// Emulated instructions are counted whatever PERF_GLOBAL_CTRL says.
    "emulation-ignores-global-ctrl" on INTEL: emulated = |v, emulated| {
        let in_ring = |program: &Program| program.enabled && if emulated.user { program.user } else { program.os };
        v.count_on(v.programmed(in_ring), emulated);
    };
    /// Emulated instructions are counted whatever the ring.
    "emulation-ignores-rings" on INTEL: emulated = |v, emulated| v.count_on(v.running(), emulated);
    /// Emulated instructions are all put down to ring 0.
    "emulation-always-in-ring-0" on INTEL:
        emulated = |v, emulated| v.count_emulated(Emulated { user: false, ..emulated });
    /// For emulated instructions, the rings of a fixed counter are swapped.
    "emulation-swaps-fixed-rings" on INTEL: emulated = |v, emulated| {
        count_among(v, emulated, GENERAL);
        count_among(v, Emulated { user: !emulated.user, ..emulated }, FIXED);
    };
    /// Emulated instructions are counted by a counter that is enabled for neither ring.
    "emulation-counts-without-rings" on INTEL: emulated = |v, emulated| {
        let ringless = v.programmed(|program| program.enabled && !program.os && !program.user);
        let counters = v.live(emulated) | ringless & GENERAL & v.silicon.globally_enabled();
        v.count_on(counters, emulated);
    };
    /// KVM adds emulated instructions to a counter whatever its counter mask.
    "emulated-events-ignore-cmask" on INTEL:
        emulated = |v, emulated| v.count_emulated_on(Live(v.live(emulated)), emulated, |_| true);
    /// Emulated branches match an event selector by its event number alone, whatever the unit mask.
    "emulation-ignores-umask" on INTEL: emulated = |v, emulated| {
        for slot in slots(v.live(emulated) & v.programmed(|program| program.event.is_none())) {
            v.silicon.add(slot, (v.select(counter_at(slot)).event() == 0xc4 && emulated.branch.is_some()).into());
        }
        v.count_emulated(emulated);
    };
    /// Emulated branches are added to the mispredicted ones too.
    "emulated-branches-mispredict" on INTEL: emulated = |v, emulated| {
        v.silicon.count(Live(v.live(emulated)), BranchMisses, emulated.branch.is_some().into());
        v.count_emulated(emulated);
    };
    /// The counters run on in the host, and count the hypervisor's own instructions.
    "host-instructions-counted" on INTEL: emulated = count_host;
}

pub(super) fn swap_rings(program: &mut Program) {
    (program.os, program.user) = (program.user, program.os);
}

pub(super) fn skip_instructions(v: &mut Vpmu, emulated: Emulated) {
    count_among(v, emulated, v.programmed(|program| program.event != Some(Instructions)));
}

pub(super) fn count_enter_and_leave(v: &mut Vpmu, emulated: Emulated) {
    let live = Live(v.live(emulated));
    v.silicon.count(live, Branches, matches!(emulated.mnemonic, Mnemonic::Enter | Mnemonic::Leave).into());
    v.count_emulated(emulated);
}

pub(super) fn count_host(v: &mut Vpmu, emulated: Emulated) {
    let live = v.silicon.live(false, v.mode);
    v.silicon.count(live, Instructions, 300);
    v.silicon.count(live, Branches, 60);
    v.count_emulated(emulated);
}

fn count_among(v: &mut Vpmu, emulated: Emulated, counters: u64) {
    v.count_on(v.live(emulated) & counters, emulated);
}

fn count_branches_if(v: &mut Vpmu, emulated: Emulated, counts: fn(&Branch) -> bool) {
    v.count_emulated(Emulated { branch: emulated.branch.filter(counts), ..emulated });
}

fn count_twice(v: &mut Vpmu, emulated: Emulated) {
    v.count_emulated(emulated);
    v.count_emulated(Emulated { branch: None, ..emulated });
}
