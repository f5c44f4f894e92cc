//! RDPMC: its selectors, its result, and who may use it.

use iced_x86::code_asm::{rax, rcx, rdx};

use super::support::*;

fn fill_counters(pmu: &Pmu, g: &mut Guest) {
    pmu.counters().for_each(|counter| g.wrmsr(pmu.counter_msr(counter), distinct_value(pmu, counter)));
}

fn try_selector(g: &mut Guest, selector: u32) -> Exception {
    g.in_variant_form(|g| g.try_rdpmc(RdpmcSelector::from_bits(selector))).fault
}

/// Each selector reads its own counter, and no bit above the counter's width.
#[case(sweep = sweep::shapes, also_emulated)]
fn reads_each_counter(pmu: &Pmu, g: &mut Guest) {
    fill_counters(pmu, g);
    for counter in pmu.counters() {
        g.in_variant_form(|g| g.rdpmc(counter)).expect_eq(distinct_value(pmu, counter), basis::RDPMC);
        g.wrmsr(pmu.counter_msr(counter), pmu.maximum(counter));
        g.in_variant_form(|g| g.rdpmc(counter)).expect_eq(pmu.maximum(counter), basis::RDPMC);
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
        g.attempt("the instruction", |g| g.in_variant_form(|g| g.asm(|a| a.rdpmc()))).expect_none(basis::RDPMC);
        let value = distinct_value(pmu, counter);
        g.observe(rax, "RAX", Shown::Bits(None)).expect_eq(value & low_bits(32), basis::RDPMC);
        g.observe(rdx, "RDX", Shown::Bits(None)).expect_eq(value >> 32, basis::RDPMC);
    }
}

/// An index beyond the enumerated counters of its type raises #GP.
#[case(sweep = sweep::shapes, also_emulated)]
fn absent_index_faults(pmu: &Pmu, g: &mut Guest) {
    // AMD's data-fabric and L3 counters follow the core's, and have a case of their own.
    let indexes = (0..=if pmu.is_intel() { 34 } else { 5 }).chain((6..16).map(|bit| 1 << bit)).chain([0xffff]);
    for index in indexes {
        let kinds = [(RdpmcSelector::GENERAL, pmu.general_bits()), (RdpmcSelector::FIXED, pmu.fixed_bits())];
        for (kind, present) in kinds.into_iter().take(if pmu.is_intel() { 2 } else { 1 }) {
            if present.checked_shr(index.into()).unwrap_or(0) & 1 == 0 {
                try_selector(g, RdpmcSelector::new().with_kind(kind).with_index(index).into()).expect_gp(basis::RDPMC);
            }
        }
    }
}

/// Any of ECX's bits 29 to 16 raises #GP, unless it selects a type that CPUID enumerates.
#[case(needs = [needs::GENERAL], sweep = sweep::generations, also_emulated)]
fn unknown_type_faults(pmu: &Pmu, g: &mut Guest) {
    let has_metrics = pmu.capabilities.is_some_and(|capabilities| capabilities.perf_metrics());
    for kind in (0..14).map(|bit| 1 << bit).filter(|&kind| kind != RdpmcSelector::METRICS || !has_metrics) {
        let fault = try_selector(g, RdpmcSelector::new().with_kind(kind).into()).expect_gp(basis::RDPMC);
        fault.bug_if(kind == 1, &bugs::VMWARE_PSEUDO_COUNTERS, Exception::NONE);
        try_selector(g, RdpmcSelector::new().with_kind(kind | RdpmcSelector::FIXED).into()).expect_gp(basis::RDPMC);
    }
}

/// ECX bit 31 raises #GP: it asks for a fast read only where there is no architectural PMU. On AMD, so does bit 30.
#[case(needs = [needs::GENERAL], sweep = sweep::generations, also_emulated)]
fn fast_bit_faults(pmu: &Pmu, g: &mut Guest) {
    let (flags, bug): (&[u32], _) = if pmu.is_intel() {
        (&[1 << 31], &bugs::FAST_RDPMC)
    } else {
        (&[1 << 30, 1 << 31, 3 << 30], &bugs::AMD_RDPMC_IGNORES_FLAGS)
    };
    for counter in pmu.counters() {
        for flag in flags {
            try_selector(g, RdpmcSelector::from(counter).into_bits() | flag)
                .expect_gp(basis::RDPMC)
                .bug(bug, Exception::NONE);
        }
    }
}

/// Ring 3 can read every counter while CR4.PCE is set, and none before or after. It can never use RDMSR or WRMSR on one.
#[case(sweep = sweep::generations, also_emulated)]
fn ring3_needs_cr4_pce(pmu: &Pmu, g: &mut Guest) {
    fill_counters(pmu, g);
    for allowed in [false, true, false] {
        g.context(format_args!("in ring 3 with CR4.PCE = {}", u8::from(allowed)));
        g.allow_user_rdpmc(allowed);
        g.in_ring3(|g| {
            g.in_variant_form(|g| {
                for counter in pmu.counters() {
                    g.try_wrmsr(pmu.counter_msr(counter), 0u64).expect_gp(basis::RDPMC);
                    g.try_rdmsr(pmu.counter_msr(counter)).fault.expect_gp(basis::RDPMC);
                    let read = g.try_rdpmc(counter);
                    read.fault.expect_gp_if(!allowed, basis::RDPMC);
                    read.value.expect_eq(if allowed { distinct_value(pmu, counter) } else { 0 }, basis::RDPMC);
                }
            })
        });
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
            let (first, start) = (g.in_variant_form(read), g.tally());
            workload::spin(g, 100);
            let (second, end) = (g.in_variant_form(read), g.tally());
            Count::once(counting, second.since(&first), end - start).expect_exact(g, basis::RDPMC);
        }
        meter.stop(g);
    });
}
