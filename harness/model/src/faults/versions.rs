//! What Intel's versions 3 to 6 add, where it should be there and where it should not.

use pmucheck_profiles::ExtendedLeaf;
use pmucheck_profiles::registers::DebugControl;

use super::kit::*;

const FREEZE: u64 = DebugControl::new().with_freeze_counters_on_pmi(true).into_bits();
const FROZEN: u64 = GLOBAL.with_counters_frozen(true).into_bits();

faults! {
    /// AnyThread faults at version 3.
    "any-thread-reserved" on VERSION_3: reset = |v| v.rules().select &= !SELECT.with_any_thread(true).into_bits();
    /// A fixed counter's AnyThread bit faults at version 3.
    "fixed-any-thread-reserved" on VERSION_3: reset = |v| v.rules().fixed_control &= !0x4444_4444;
    /// A counter with AnyThread counts nothing.
    "any-thread-counts-nothing" on VERSION_4:
        program = |v, counter, program| program.enabled &= !v.select(counter).any_thread();
    /// Where AnyThread is deprecated, it stops the counter instead of being ignored.
    "deprecated-any-thread-stops-counter" on INTEL: program = |v, counter, program| {
        program.enabled &= !(v.claimed.any_thread_deprecated && v.select(counter).any_thread())
    };

    /// The register that sets status bits is missing at version 4.
    "status-set-missing" on INTEL:
        write = |v, access, value| access.msr != msr::GLOBAL_STATUS_SET && v.write(access, value);
    /// The register that sets status bits exists before version 4.
    "status-set-before-version-4" on INTEL:
        write = |v, access, value| v.write(access, value) || v.version() < 4 && access.msr == msr::GLOBAL_STATUS_SET;
    /// Setting status bits replaces those that are set already.
    "status-set-overwrites" on INTEL: write = overwrite_status;
    /// The status of the fixed counters cannot be set.
    "status-set-skips-fixed" on INTEL: write where |v, access, value| access.msr == msr::GLOBAL_STATUS_SET => {
        let before = v.silicon.status;
        v.write_then(access, value, |v| v.silicon.status &= before | !FIXED)
    };
    /// The status of counters that do not exist can be set.
    "status-set-unchecked" on INTEL: reset = |v| v.rules().status_set |= GENERAL | FIXED;
    /// The in-use register is missing at version 4.
    "in-use-missing" on INTEL: read where |v, access| access.msr == msr::GLOBAL_INUSE => None;
    /// The in-use register exists before version 4.
    "in-use-before-version-4" on INTEL:
        read = |v, access| v.read_or_zero(access, access.msr == msr::GLOBAL_INUSE);
    /// The in-use register goes by the enable bit, and not by the event number.
    "in-use-follows-enable" on INTEL:
        read = |v, access| in_use(v, access, v.programmed(|program| program.enabled) | !GENERAL);
    /// The in-use register leaves out the fixed counters.
    "in-use-omits-fixed" on INTEL: read = |v, access| in_use(v, access, !FIXED);
    /// The in-use register never says that the PMI is in use.
    "in-use-omits-pmi" on INTEL: read = |v, access| in_use(v, access, GENERAL | FIXED);
    /// The in-use register can be written.
    "in-use-writable" on INTEL: write = |v, access, value| v.is(access, Register::InUse) || v.write(access, value);

    /// KVM refuses the bit of IA32_DEBUGCTL that freezes the counters on a PMI.
    "freeze-on-pmi-refused" on INTEL: reset = |v| v.rules().debug_control &= !FREEZE;
    /// The bit that freezes the counters on a PMI is accepted and ignored.
    "freeze-on-pmi-ignored" on INTEL: overflow = |v, _| v.silicon.status &= !FROZEN;
    /// Version 4 freezes the counters in the old way, by clearing PERF_GLOBAL_CTRL.
    "legacy-freeze-at-version-4" on INTEL: reset = |v| v.rules().streamlined_freeze = false;
    /// Version 2 freezes the counters in the new way, through a status bit that it lacks.
    "streamlined-freeze-at-version-2" on INTEL: reset = |v| v.rules().streamlined_freeze = true;
    /// Frozen counters cannot be thawed.
    "freeze-sticks" on INTEL:
        write where |v, access, value| access.msr == msr::GLOBAL_OVF_CTRL => v.write(access, value & !FROZEN);
    /// An overflow without a PMI freezes the counters too.
    "freeze-without-pmi" on INTEL:
        overflow where |v, overflow| v.version() >= 4 && v.silicon.debug_control.freeze_counters_on_pmi() =>
            v.silicon.status |= FROZEN;

    /// The bitmap of fixed counters in ECX is ignored at version 5.
    "fixed-bitmap-ignored-at-version-5" on INTEL: reset = |v| v.emulate(|pmu, _| pmu.fixed_mask = 0);
    /// From version 5, only the bitmap in ECX says which fixed counters exist, and the count in EDX does not.
    "fixed-count-ignored-at-version-5" on INTEL:
        reset where |v| v.version() >= 5 => v.emulate(|pmu, _| pmu.fixed.count = 0);
    /// The holes in a bitmap of fixed counters are filled.
    "sparse-fixed-counters-filled" on CLEARWATER: reset = |v| {
        let highest = 32 - v.silicon.pmu.fixed_bits().leading_zeros();
        v.rules().counters |= low_bits(highest) << 32;
    };
    /// The bitmaps of leaf 0x23 are ignored in favour of leaf 0xA.
    "extended-bitmaps-ignored" on INTEL: reset where |v| let Some(leaf) = v.silicon.pmu.extended => {
        let basic = Pmu { extended: None, ..v.silicon.pmu.clone() };
        let leaf = ExtendedLeaf { general_mask: basic.general_bits(), fixed_mask: basic.fixed_bits(), ..leaf };
        v.emulate(|pmu, _| pmu.extended = Some(leaf));
    };
    /// Leaf 0x23 marks the events that are missing, as leaf 0xA does, and not those that are there.
    "extended-events-inverted" on INTEL:
        cpuid where |v, id, registers| id == cpuid::EXTENDED_EVENTS && v.claimed.extended.is_some() =>
            registers[cpuid::EAX] ^= low_bits(Event::COUNT.into()) as u32;
    /// Leaf 0x23 has fewer general counters than leaf 0xA.
    "extended-leaf-disagrees" on INTEL:
        cpuid where |v, id, registers| id == cpuid::EXTENDED_COUNTERS => registers[cpuid::EAX] >>= 1;
    /// Fixed counter 3 counts nothing.
    "fixed-3-dead" on INTEL: program = |_, counter, program| program.enabled &= counter != Fixed(3);
    /// The events of fixed counters 4 to 6 are looked up as if there were no hole before them.
    "sparse-fixed-events-shifted" on CLEARWATER:
        program where |v, counter, program| let Fixed(index @ 4..) = counter =>
            program.event = v.claimed.event_of_fixed_counter(index - 1);
    /// Fixed counters 4 and 5 have each other's events.
    "fixed-4-and-5-swapped" on CLEARWATER:
        program where |v, counter, program| let Fixed(index @ 4..=5) = counter =>
            program.event = v.claimed.event_of_fixed_counter(9 - index);
    /// Fixed counter 6 counts core cycles.
    "fixed-6-counts-cycles" on CLEARWATER:
        program where |_, counter, program| counter == Fixed(6) => program.event = Some(Event::CoreCycles);
    /// The overflow of fixed counters 4 to 6 is lost.
    "new-fixed-overflow-lost" on CLEARWATER: overflow = |v, overflow| v.lose(overflow, FIXED << 4);
    /// Fixed counters 4 to 6 are missing from the list of registers to save.
    "new-fixed-counters-not-in-save-list" on CLEARWATER:
        listed = |listed| listed.retain(|&msr| msr::V6_FIXED_CTR.index_of(msr).is_none());

    /// The aliases from MSR 0x1900 exist before version 6.
    "v6-aliases-before-version-6" on INTEL:
        read = |v, access| v.read_or_zero(access, v.version() < 6 && access.is_in(msr::V6_GP_CTR));
    /// The event selectors have no aliases at version 6.
    "v6-select-alias-missing" on INTEL:
        write = |v, access, value| !access.is_in(msr::V6_GP_CFG_A) && v.write(access, value);
    /// A write through a counter's version 6 alias is sign-extended from bit 31.
    "v6-alias-write-sign-extended" on INTEL:
        write where |v, access, value| access.is_in(msr::V6_GP_CTR) =>
            v.write(access, sign_extended(value) & v.silicon.rules.maximum[0]);
    /// The version 6 alias of a fixed counter reads the general counter with its index.
    "v6-fixed-alias-reads-general" on INTEL:
        read where |v, access| let Some(index @ ..4) = msr::V6_FIXED_CTR.index_of(access.msr) =>
            v.read(access).and(v.read(access.at(msr::V6_GP_CTR.at(index))));
    /// The version 6 aliases of counters that do not exist read zero.
    "v6-alias-of-absent-counter" on INTEL:
        read = |v, access| v.read_or_zero(access, v.version() >= 6 && access.is_in(msr::V6_GP_CTR));
    /// A write to an event selector's version 6 alias is stored, and the counter goes on as it was.
    "v6-select-alias-not-acted-on" on INTEL:
        write where |v, access, value| access.is_in(msr::V6_GP_CFG_A) => v.store_select(access, value);
    /// The second unit mask faults although leaf 0x23 has it.
    "umask2-reserved" on INTEL: reset = |v| v.rules().select &= !SELECT.with_umask2(u8::MAX).into_bits();
    /// The second unit mask can be set although leaf 0x23 lacks it.
    "umask2-always-writable" on INTEL: reset = |v| v.rules().select |= SELECT.with_umask2(u8::MAX).into_bits();
    /// The second unit mask is accepted and not stored.
    "umask2-dropped" on INTEL:
        write where |v, access, value| v.is_select(access) =>
            v.write(access, value) && v.write(access, EventSelect::from_bits(value).with_umask2(0).into());
    /// The equality flag faults although leaf 0x23 has it.
    "equal-flag-reserved" on INTEL: reset = |v| v.rules().select &= !SELECT.with_equal(true).into_bits();
    /// The equality flag can be set although leaf 0x23 lacks it.
    "equal-flag-always-writable" on INTEL: reset = |v| v.rules().select |= SELECT.with_equal(true).into_bits();
    /// The equality flag is left out of the host's event.
    "equal-flag-dropped" on INTEL: program = |_, _, program| program.equal = false;
    /// The top-down metrics can be read although IA32_PERF_CAPABILITIES denies them.
    "metrics-without-capability" on INTEL:
        read = |v, access| v.read_or_zero(access, access.msr == msr::PERF_METRICS);
}

pub(super) fn overwrite_status(v: &mut Vpmu, access: Access, value: u64) -> bool {
    let sets_status = !access.by_host && v.is(access, Register::StatusSet);
    v.write_then(access, value, |v| v.silicon.status &= if sets_status { value } else { u64::MAX })
}

fn in_use(v: &Vpmu, access: Access, kept: u64) -> Option<u64> {
    v.read(access).map(|value| if access.msr == msr::GLOBAL_INUSE { value & kept } else { value })
}
