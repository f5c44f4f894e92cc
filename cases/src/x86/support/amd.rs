//! What is AMD's own: GuestOnly and HostOnly, and the registers that KVM lists.

use super::*;

/// GuestOnly and HostOnly.
pub const MODES: [(bool, bool); 4] = [(true, false), (false, true), (true, true), (false, false)];

pub fn confined(select: EventSelect, (guest, host): (bool, bool)) -> EventSelect {
    AmdEventSelect::from_bits(select.into()).with_guest_only(guest).with_host_only(host).into_bits().into()
}

/// Expects the host to read each of AMD's registers that KVM lists, and to write zero to it.
/// `is_misjudged` says for which ranges and counters KVM claims an access that it then cannot carry out.
#[track_caller]
pub fn expect_restorable(g: &mut Guest, is_misjudged: impl Fn(bool, Counter) -> bool) {
    let offer = &g.platform().offer;
    let mut ranges = vec![(msr::AMD_LEGACY_CTL, false), (msr::AMD_LEGACY_CTR, false)];
    if offer.amd.core_extension {
        ranges.extend([(msr::AMD_CTL, true), (msr::AMD_CTR, true)]);
    }
    let mut registers = Vec::new();
    for counter in offer.general_counters() {
        let ranges = ranges.iter().filter(|(range, _)| counter.index() < range.length);
        registers.extend(ranges.map(|&(range, extended)| (range.at(counter.index()), is_misjudged(extended, counter))));
    }
    if offer.has_global_registers() {
        registers.extend([msr::AMD_GLOBAL_CTL, msr::AMD_GLOBAL_STATUS].map(|register| (register, false)));
    }
    for (register, is_misjudged) in registers {
        let listed = g.host_before_run().is_msr_listed(register).expect_answer(true, basis::SAVE_AND_RESTORE);
        listed.bug_if(register >= msr::AMD_LEGACY_CTL.at(0), &bugs::AMD_MSRS_NOT_LISTED, 0);
        for access in [g.host_before_run().get_msr(register).access, g.host_before_run().set_msr(register, 0u64)] {
            let accepted = access.expect_accepted(basis::SAVE_AND_RESTORE);
            accepted.bug_if(is_misjudged, &bugs::AMD_ABSENT_COUNTER_FAILS, Acceptance::REFUSED);
        }
    }
}
