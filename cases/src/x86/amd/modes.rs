//! GuestOnly and HostOnly, as far as they show without a nested guest.

use super::AMD;
use crate::x86::support::*;

pub const MODE_BITS: Basis =
    Basis::Architecture("AMD APM vol. 2, \"Core Performance Event-Select Registers\", HG_ONLY");
/// GuestOnly and HostOnly.
pub const MODES: [(bool, bool); 4] = [(true, false), (false, true), (true, true), (false, false)];

pub fn confined(select: EventSelect, (guest, host): (bool, bool)) -> EventSelect {
    AmdEventSelect::from_bits(select.into()).with_guest_only(guest).with_host_only(host).into_bits().into()
}

/// A guest that is offered SVM can set GuestOnly and HostOnly in every event select, and reads them back.
#[case(group = "registers", needs = [AMD, needs::GENERAL], sweep = sweep::generations)]
fn amd_mode_bits_read_back(pmu: &Pmu, g: &mut Guest) {
    g.needs_svm_enable();
    let plain = Counting::first(pmu, Event::Instructions).select.with_enable(false);
    for register in pmu.general_counters().map(|counter| pmu.select_msr(counter.index())) {
        for select in MODES.map(|mode| confined(plain, mode)) {
            g.wrmsr(register, select);
            g.rdmsr(register).expect_eq(select.into(), MODE_BITS).bug(&bugs::HOST_GUEST_ONLY_DROPPED, plain.into());
        }
    }
}

/// With GuestOnly or HostOnly, a counter stands still while EFER.SVME is clear. Once that is set, the code is a
/// host's, which counts unless GuestOnly stands alone.
#[case(group = "rings", needs = [AMD, needs::EXACT], sweep = sweep::generations, also_emulated)]
fn amd_mode_bits_follow_svm_enable(pmu: &Pmu, g: &mut Guest) {
    for mode @ (guest, host) in MODES {
        let counting = Counting::first(pmu, Event::Branches).with(|select| confined(select, mode));
        Meter::each(pmu, g, [counting], |g, meter, _| {
            // Without PerfMonV2 each window writes the select anew. With it, only the change of EFER can take effect.
            for svm in [false, true, false] {
                let [guest_only, host_only, svme] = [guest, host, svm].map(u8::from);
                g.context(format_args!("with GuestOnly = {guest_only}, HostOnly = {host_only} and EFER.SVME = {svme}"));
                g.set_svm_enable(svm);
                let count = meter.window(g, |g| {
                    workload::spin(g, 100);
                    workload::spin_in_form(g, 2);
                });
                let Count { value, tally, .. } = &count[0];
                let all = tally.branches..=tally.branches + allowance(g, Event::Branches, *tally);
                if !guest && !host || svm && host {
                    value.expect_within(all, MODE_BITS);
                } else {
                    value.expect_eq(0, MODE_BITS).bug_within(&bugs::HOST_GUEST_ONLY_DROPPED, all);
                }
            }
        });
    }
}
