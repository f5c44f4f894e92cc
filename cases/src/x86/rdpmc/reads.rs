//! What RDPMC returns.

use iced_x86::code_asm::{rax, rcx, rdx};

use crate::x86::support::*;

/// Each selector reads its own counter, and no bit above the counter's width.
#[case(sweep = sweep::shapes, also_emulated)]
fn reads_each_counter(pmu: &Pmu, g: &mut Guest) {
    fill_counters(pmu, g);
    for counter in pmu.counters() {
        g.maybe_emulated(|g| g.rdpmc(counter)).expect_eq(distinct_value(pmu, counter), basis::RDPMC);
        g.wrmsr(pmu.counter_msr(counter), pmu.maximum(counter));
        g.maybe_emulated(|g| g.rdpmc(counter)).expect_eq(pmu.maximum(counter), basis::RDPMC);
    }
}

/// RDPMC ignores the upper half of RCX, and clears those of RAX and RDX.
#[case(needs = [needs::GENERAL], also_emulated)]
fn uses_only_low_halves(pmu: &Pmu, g: &mut Guest) {
    fill_counters(pmu, g);
    for counter in pmu.counters() {
        g.context(format_args!("RDPMC of {counter} with all upper halves set"));
        g.asm(|a| {
            a.mov(rcx, u64::MAX << 32 | u64::from(RdpmcSelector::from(counter).into_bits()))?;
            a.mov(rax, u64::MAX)?;
            a.mov(rdx, u64::MAX)
        });
        g.attempt("the instruction", |g| g.maybe_emulated(|g| g.asm(|a| a.rdpmc()))).expect_none(basis::RDPMC);
        let value = distinct_value(pmu, counter);
        g.observe(rax, "RAX", Shown::Bits(None)).expect_eq(value & low_bits(32), basis::RDPMC);
        g.observe(rdx, "RDX", Shown::Bits(None)).expect_eq(value >> 32, basis::RDPMC);
    }
}

/// Two reads of a running counter differ by what retired between them, through RDPMC and through RDMSR.
#[case(needs = [needs::EXACT], sweep = sweep::generations, also_emulated)]
fn reads_running_counter(pmu: &Pmu, g: &mut Guest) {
    let countings =
        [Event::Instructions, Event::Branches].into_iter().flat_map(|event| Counting::everywhere(pmu, event));
    Meter::each(pmu, g, countings, |g, meter, counting| {
        let reads: [&dyn Fn(&mut Guest) -> Value; 2] =
            [&|g| g.rdpmc_fenced(counting.counter), &|g| g.fenced(|g| g.rdmsr(pmu.counter_msr(counting.counter)))];
        meter.start(g);
        for read in reads {
            let (first, start) = (g.maybe_emulated(read), g.tally());
            workload::spin(g, 100);
            let (second, end) = (g.maybe_emulated(read), g.tally());
            Count::once(counting, second.since(&first), end - start).expect_exact(g, basis::RDPMC);
        }
        meter.stop(g);
    });
}
