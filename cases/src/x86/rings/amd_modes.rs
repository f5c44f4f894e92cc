//! GuestOnly and HostOnly, as far as they show without L2.

use crate::x86::support::*;

/// With GuestOnly or HostOnly, a counter stands still while EFER.SVME is clear. Once that is set, the code is a
/// host's, which counts unless GuestOnly stands alone.
#[case(needs = [needs::AMD, needs::EXACT], sweep = sweep::generations, also_emulated)]
fn amd_mode_bits_follow_svm_enable(pmu: &Pmu, g: &mut Guest) {
    for mode @ (guest, host) in MODES {
        let counting = Counting::first(pmu, Event::Branches).with(|select| confined(select, mode));
        Meter::each(pmu, g, [counting], |g, meter, _| {
            // Without PerfMonV2 each window writes the event selector anew. With it, only the change of EFER can take
            // effect.
            for svm in [false, true, false] {
                let [guest_only, host_only, svme] = [guest, host, svm].map(u8::from);
                g.context(format_args!("with GuestOnly = {guest_only}, HostOnly = {host_only} and EFER.SVME = {svme}"));
                g.set_svm_enable(svm);
                let count = meter.window(g, |g| {
                    workload::spin(g, 100);
                    workload::spin_maybe_emulated(g, 2);
                });
                let Count { value, tally, .. } = &count[0];
                let all = tally.branches..=tally.branches + allowance(g, Event::Branches, *tally);
                if !guest && !host || svm && host {
                    value.expect_within(all, basis::MODE_BITS);
                } else {
                    value.expect_eq(0, basis::MODE_BITS).bug_within(&bugs::HOST_GUEST_ONLY_DROPPED, all);
                }
            }
        });
    }
}
