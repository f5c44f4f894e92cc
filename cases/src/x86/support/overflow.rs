//! How a case makes a counter wrap, and sees that it has.

use super::*;

/// Longer than any minimum period of host perf.
pub const NATIVE_PERIOD: u64 = 200;
const EMULATED_PERIOD: u64 = 3;

/// The counters that can overflow in this variant. Emulated instructions add only to exact events.
pub fn sources(pmu: &Pmu, g: &Guest) -> Vec<Counting> {
    let instructions = Counting::first(pmu, Event::Instructions);
    let all = Counting::all(pmu, Event::Branches).chain([instructions]);
    all.filter(|counting| counting.is_exact() || !g.is_emulated_variant()).collect()
}

/// Makes each of the meter's counters wrap once, natively or by an emulated instruction, and waits out the skid.
pub fn overflow_once(g: &mut Guest, meter: &Meter) {
    if !g.is_emulated_variant() {
        meter.arm(g, NATIVE_PERIOD);
        meter.run(g, |g| {
            workload::decisions(g, 2 * NATIVE_PERIOD as u32, true);
            workload::feed(g, &meter.countings, NATIVE_PERIOD as u32);
        });
    } else if meter.countings.iter().any(|counting| g.platform().errata.exits_add_to(counting.event)) {
        // The event that an exit adds can be the one that wraps. It is native, so it must not come alone: see `period_of_one`.
        meter.arm(g, EMULATED_PERIOD);
        meter.run(g, |g| {
            for _ in 0..EMULATED_PERIOD {
                workload::spin(g, 2);
                g.with_emulation(true, |g| g.jump_over(iced_x86::Code::Jmp_rel8_64, |_| ()));
            }
            workload::spin(g, 2);
        });
    } else {
        meter.arm(g, EMULATED_PERIOD);
        meter.run(g, |g| workload::spin_maybe_emulated(g, EMULATED_PERIOD as u32 + 1));
    }
    wait_for_skid(g);
}

/// A PMI may come some hundred instructions after its overflow.
pub fn wait_for_skid(g: &mut Guest) {
    workload::spin(g, 500);
}

/// Enables interrupts, and waits for a PMI that is pending or still on its way.
pub fn let_pmi_in(g: &mut Guest) {
    g.set_interrupt_flag(true);
    wait_for_skid(g);
}

/// Reads the global status and clears every counter's bit in it.
pub fn take_status(pmu: &Pmu, g: &mut Guest) -> Value {
    let status = g.rdmsr(pmu.global_status_msr());
    g.wrmsr(pmu.status_clear_msr(), Global::of(pmu.counters()));
    // Bit 63 reports a change in the PMU's own state, at times that are not defined.
    status.masked(Global::from_bits(u64::MAX).with_condition_changed(false).into_bits())
}

/// Clears every counter's bit in the global status, where there is one.
pub fn clear_status(pmu: &Pmu, g: &mut Guest) {
    if pmu.has_global_registers() {
        drop(take_status(pmu, g));
    }
}
