//! The payload that runs between any two others, and undoes what they or the firmware left.

use iced_x86::Code;
use iced_x86::code_asm::*;
use pmucheck_profiles::registers::{Global, Lvtpc};
use pmucheck_profiles::{Counter, Lbr, Msr, Pmu, msr};

use super::survey::{SURVEY, payload};
use crate::x86::layout::{self, apic};
use crate::x86::{Guest, Payload};

const APIC_BASE: Msr = Msr(0x1b);
const BOOT_PROCESSOR: u32 = 1 << 8;
const XAPIC_MODE: u32 = apic::BASE as u32 | 1 << 11;

/// Brings `pmu` and the APIC as near to their state after reset as software can. It holds if the APIC is in xAPIC mode.
/// No register's fault stops it: that is for a case to find.
pub fn reset(pmu: &Pmu) -> Payload {
    payload(|g| {
        enter_xapic_mode(g);
        g.enable_apic();
        let masked = Lvtpc::new().with_masked(true).into_bits();
        apic::LOCAL_VECTOR_TABLE.into_iter().for_each(|entry| g.write_apic(entry, masked));
        g.write_apic(apic::TIMER_INITIAL_COUNT, 0);
        g.write_apic(apic::TASK_PRIORITY, 0);
        g.allow_user_rdpmc(false);
        drop(g.try_wrmsr(msr::EFER, layout::EFER));

        registers(pmu).into_iter().for_each(|register| drop(g.try_wrmsr(register, 0u64)));
        if pmu.has_global_registers() {
            let status = g.try_rdmsr(pmu.global_status_msr()).value;
            drop(g.attempt("", |g| g.wrmsr_value(pmu.status_clear_msr(), &status)));
            drop(g.try_wrmsr(pmu.global_control_msr(), Global::of(pmu.general_counters())));
        }
        take_pending_interrupts(g);
    })
}

/// The only way out of x2APIC mode leads through the disabled state. Firmware can lock it, and the write then faults.
fn enter_xapic_mode(g: &mut Guest) {
    drop(g.attempt("", |g| {
        g.asm(|a| {
            a.mov(ecx, APIC_BASE.0)?;
            a.rdmsr()?;
            a.mov(ebx, eax)?;
            a.and(ebx, !BOOT_PROCESSOR)?;
            a.xor(ebx, XAPIC_MODE)?;
            a.or(ebx, edx)
        });
        g.jump_over(Code::Je_rel32_64, |g| {
            g.asm(|a| {
                a.and(eax, BOOT_PROCESSOR)?;
                a.xor(edx, edx)?;
                for mode in [apic::BASE as u32, XAPIC_MODE] {
                    a.or(eax, mode)?;
                    a.wrmsr()?;
                }
                Ok(())
            })
        });
    }));
    g.try_rdmsr(APIC_BASE).value.masked(!u64::from(BOOT_PROCESSOR)).expect_eq(XAPIC_MODE.into(), SURVEY);
}

/// An interrupt that is pending or in service would reach the next case, or block its own. One with a vector that the
/// runtime does not expect arrives as an exception.
fn take_pending_interrupts(g: &mut Guest) {
    g.repeat(4, |g| {
        g.write_apic(apic::END_OF_INTERRUPT, 0);
        drop(g.attempt("", |g| g.set_interrupt_flag(true)));
        g.set_interrupt_flag(false);
    });
}

/// The registers that are zero after reset, those that stop the others first.
fn registers(pmu: &Pmu) -> Vec<Msr> {
    const AMD_DEBUG_EXTENSION: Msr = Msr(0xc000_010f);
    let capabilities = pmu.capabilities.unwrap_or_default();
    let has_pebs = pmu.debug_store && capabilities.pebs_format() != 0;
    let controls = [
        (pmu.has_global_registers(), pmu.global_control_msr()),
        (pmu.exists(), msr::DEBUGCTL),
        (has_pebs, msr::PEBS_ENABLE),
        (has_pebs && capabilities.pebs_baseline(), msr::PEBS_DATA_CFG),
        (pmu.debug_store, msr::DS_AREA),
        (matches!(pmu.lbr, Some(Lbr::Architectural(_))), msr::LBR_CTL),
        (matches!(pmu.lbr, Some(Lbr::Legacy(_))), msr::LBR_SELECT),
        (pmu.amd.lbr_depth > 0, AMD_DEBUG_EXTENSION),
        (pmu.fixed_bits() != 0, msr::FIXED_CTR_CTRL),
    ];
    let controls = controls.into_iter().filter_map(|(exists, register)| exists.then_some(register));
    let selects = pmu.general_counters().map(Counter::index).map(|index| pmu.select_msr(index));
    let l3 = msr::AMD_L3_CTL.iter().take(pmu.amd.l3_counters.into());
    let fabric = msr::AMD_DF_CTL.iter().take(pmu.amd.fabric_counters.into());
    let counters = pmu.counters().map(|counter| pmu.counter_msr(counter));
    let metrics = capabilities.perf_metrics().then_some(msr::PERF_METRICS);
    controls.chain(selects).chain(l3).chain(fabric).chain(counters).chain(metrics).collect()
}
