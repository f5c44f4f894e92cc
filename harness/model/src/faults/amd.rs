//! AMD's own bugs, and shared ones in AMD's code.

use super::kit::*;
use super::{counting, enumeration, filter, overflow, registers, state, versions};

const EVENT_HIGH: u64 = AMD_SELECT.with_event_high(0xf).into_bits();
const HOST_AND_GUEST: u64 = AMD_SELECT.with_guest_only(true).with_host_only(true).into_bits();
const PRECISE_RETIRE: u64 = AMD_SELECT.with_precise_retire(true).into_bits();

faults! {
    /// KVM once left a bit set in leaf 0xA on AMD.
    "amd-leaf-0xa-nonzero" on ZEN_4:
        cpuid where |v, id, registers| id == cpuid::PERFMON => registers[cpuid::EDX] = 0x8000;
    /// QEMU offered PerfMonV2 without the core counters that it needs.
    "qemu-perfmonv2-without-perfctr-core" on ZEN_4:
        cpuid where |v, id, registers| id == cpuid::AMD_PERFMON && !v.claimed.amd.core_extension =>
            *registers = v.host.offer.leaves().read(id.leaf, 0);
    /// QEMU's `pmu=off` hid leaf 0xA, which means nothing on AMD.
    "qemu-amd-pmu-off-ignored" on ZEN_4: reset = enumeration::ignore_disable;
    /// Before Linux 6.9, RDPMC read zero with the PMU disabled.
    "amd-rdpmc-works-with-pmu-disabled" on ZEN_1:
        rdpmc where |v, rdpmc| v.version() == 0 && rdpmc.ecx < 4 => v.rdpmc(rdpmc).or(Some(0));
    /// QEMU's reset left an event selector enabled.
    "qemu-amd-pmu-survives-reset" on ZEN_4: reset = |v| v.silicon.units[0].select = 0x53_0076;
    /// PERF_CNTR_GLOBAL_CTL comes out of reset as zero.
    "amd-global-ctl-reset-zero" on ZEN_4: reset = |v| v.silicon.global_control = 0;
    /// PerfMonV2's count of core counters is ignored.
    "amd-counter-count-ignored" on ZEN_4:
        reset where |v| v.version() == 2 => v.emulate(|pmu, host| pmu.general = host.general);
    /// PerfCtrExtCore brings the new registers, and not the two further counters.
    "amd-extension-has-four-counters" on ZEN_1:
        reset = |v| v.emulate(|pmu, _| pmu.general.count = pmu.general.count.min(4));
    /// The extended registers exist without PerfCtrExtCore.
    "amd-extended-msrs-always-present" on ZEN_1: reset = |v| v.emulate(|pmu, _| pmu.amd.core_extension = true);
    /// The legacy counters are missing on a CPU that has no others.
    "amd-legacy-counters-need-extension" on K10: reset = |v| v.rules().counters = 0;
    /// The global registers exist without PerfMonV2.
    "amd-globals-without-perfmon-v2" on ZEN_4:
        read = |v, access| v.read_or_zero(access, v.version() == 1 && access.msr == msr::AMD_GLOBAL_CTL);
    /// Before Linux 7.3, an AMD guest reached its global registers at Intel's addresses too.
    "amd-accepts-intel-global-msrs" on ZEN_4:
        read = |v, access| v.read(if access.msr == msr::GLOBAL_CTRL { access.at(msr::AMD_GLOBAL_CTL) } else { access });
    /// The registers of counters beyond PerfMonV2's count are judged valid and then fail, even for the host.
    "amd-unexposed-counter-hard-fails" on ZEN_4:
        read where |v, access| v.version() >= 2 && v.register(access.msr).is_none() => None;
    /// With the PMU disabled and PerfCtrExtCore in CPUID, the host cannot read the extended registers that are listed.
    "amd-disabled-counter-hard-fails" on ZEN_1:
        read where |v, access| v.version() == 0 && access.is_in(msr::AMD_CTR) => None;
    /// The counters are 40 bits wide.
    "amd-counters-too-narrow" on ZEN_4: reset = |v| v.rules().maximum[0] = low_bits(40);
    /// A write with bits above a counter's width faults, as on Intel.
    "amd-wide-write-gp" on ZEN_1:
        write = |v, access, value| !(v.counter(access).is_some() && value >> 48 != 0) && v.write(access, value);
    /// A write to a counter is sign-extended from bit 31, as on Intel.
    "amd-counter-write-sign-extended" on ZEN_4:
        write where |v, access, value| v.counter(access).is_some() => v.write(access, sign_extended(value));
    /// The legacy registers reach the extended ones in reverse order.
    "amd-legacy-alias-reversed" on ZEN_4:
        read = |v, access| v.read(reversed(access)),
        write = |v, access, value| v.write(reversed(access), value);
    /// A write to a legacy event selector is stored, and the counter goes on as it was.
    "amd-legacy-select-not-acted-on" on ZEN_4:
        write where |v, access, value| access.is_in(msr::AMD_LEGACY_CTL) && v.claimed.amd.core_extension =>
            v.store_select(access, value & v.silicon.rules.select);
    /// A legacy event selector reads zero once there are extended ones.
    "amd-legacy-select-reads-zero" on ZEN_1:
        read where |v, access| access.is_in(msr::AMD_LEGACY_CTL) && v.claimed.amd.core_extension => Some(0);

    /// Before Linux 5.15.7, the upper bits of an event number faulted.
    "amd-evtsel-high-nibble-gp" on ZEN_1:
        write = |v, access, value| !(v.is_select(access) && value & EVENT_HIGH != 0) && v.write(access, value);
    /// Before Linux 5.18, a reserved bit of an event selector faulted.
    "amd-evtsel-reserved-gp" on ZEN_1:
        write where |v, access, value| v.is_select(access) && value & !v.silicon.rules.select != 0 => false;
    /// The reserved bits of an event selector read back.
    "amd-evtsel-reserved-stored" on ZEN_4: reset = |v| v.rules().select = u64::MAX;
    /// KVM's perf-based PMU drops GuestOnly and HostOnly.
    "amd-host-guest-only-dropped" on ZEN_4: reset = |v| v.rules().select &= !HOST_AND_GUEST;
    /// GuestOnly and HostOnly read back and have no effect.
    "amd-host-guest-only-ignored" on ZEN_4:
        program = |_, _, program| (program.guest_only, program.host_only) = (false, false);
    /// KVM drops the precise-retire bit.
    "amd-precise-retire-dropped" on ZEN_5: reset = |v| v.rules().special_select = 0;
    /// Every counter keeps the precise-retire bit, on any family.
    "amd-precise-retire-everywhere" on ZEN_5: reset = |v| v.rules().select |= PRECISE_RETIRE;
    /// Before Linux 5.16.11, event 0x1C2 was counted as 0x0C2.
    "amd-event-high-nibble-dropped" on ZEN_4: program = |v, counter, program| {
        let select = v.select(counter);
        program.event =
            v.claimed.event_with_encoding(Encoding::new(select.event().into(), select.umask()));
    };
    /// Before Linux 5.17.7, events went through a table for older families, and came out as others.
    "zen-event-remapped" on ZEN_1:
        program where |_, _, program| program.branch_kinds != BranchKinds::NONE => program.event = Some(Event::CoreCycles);
    /// The event for conditional branches counts all branches.
    "amd-conditional-event-counts-all-branches" on ZEN_1:
        program where |_, _, program| program.branch_kinds != BranchKinds::NONE => program.event = Some(Event::Branches);
    /// The events for some kinds of branch count nothing, as under a hypervisor that knows only the architectural ones.
    "branch-kinds-dead" on ZEN_1: program = |_, _, program| program.branch_kinds = BranchKinds::NONE;
    /// Emulated branches are matched against Intel's event number.
    "amd-emulated-branches-use-intel-event" on ZEN_4:
        emulated = |v, emulated| v.count_emulated(Emulated { branch: None, ..emulated });
    /// Emulated instructions are not counted, which VMRUN's own count hides.
    "amd-emulated-instructions-not-counted" on ZEN_4: emulated = counting::skip_instructions;
    /// Emulated ENTER and LEAVE count as branches.
    "amd-enter-leave-counted-as-branches" on ZEN_4: emulated = counting::count_enter_and_leave;
    /// The host's event lacks GuestOnly, so the hypervisor's own instructions are counted.
    "amd-host-instructions-counted" on ZEN_4: emulated = counting::count_host;
    /// The OS and USR bits are swapped.
    "amd-rings-swapped" on ZEN_4: program = |_, _, program| counting::swap_rings(program);
    /// The last two counters never count.
    "amd-upper-counters-dead" on ZEN_1: program = |_, counter, program| program.enabled &= counter.index() < 4;

    /// Before Linux 6.9, RDPMC ignored bits 31 and 30 of the index.
    "amd-rdpmc-flag-bits-ignored" on ZEN_1:
        rdpmc = |v, rdpmc| registers::fast_rdpmc(v, Rdpmc { ecx: rdpmc.ecx & !(1 << 30), ..rdpmc });
    /// RDPMC of an index after the core counters wraps round to them.
    "amd-rdpmc-index-wraps" on ZEN_4:
        rdpmc = |v, rdpmc| v.rdpmc(rdpmc).or(v.rdpmc(Rdpmc { ecx: rdpmc.ecx.wrapping_sub(6), ..rdpmc }));
    /// KVM's mediated PMU lets RDPMC through to the host's L3 and data-fabric counters.
    "amd-mediated-rdpmc-reads-host-uncore" on ZEN_4: rdpmc = |v, rdpmc| {
        let is_direct = !rdpmc.forced && rdpmc.permitted && v.silicon.pmu.general == v.host.offer.general;
        v.rdpmc(rdpmc).or((is_direct && (6..28).contains(&rdpmc.ecx)).then_some(0))
    };

    /// PERF_CNTR_GLOBAL_CTL does not stop the counters.
    "amd-global-ctl-ignored" on ZEN_4: reset = |v| v.rules().ungated = GENERAL;
    /// A reserved bit of PERF_CNTR_GLOBAL_CTL faults, as on Intel.
    "amd-global-ctl-reserved-gp" on ZEN_4:
        write where |v, access, value| access.msr == msr::AMD_GLOBAL_CTL =>
            value & !v.silicon.rules.global_control == 0 && v.write(access, value);
    /// The reserved bits of PERF_CNTR_GLOBAL_CTL read back.
    "amd-global-ctl-reserved-stored" on ZEN_4: reset = |v| v.rules().global_control = u64::MAX;
    /// The guest's write to PERF_CNTR_GLOBAL_STATUS faults, as on Intel.
    "amd-status-write-gp" on ZEN_4:
        write = |v, access, value| !access.by_guest(msr::AMD_GLOBAL_STATUS) && v.write(access, value);
    /// The guest can write PERF_CNTR_GLOBAL_STATUS.
    "amd-status-writable-by-guest" on ZEN_4:
        write = |v, access, value| v.write(access.swapped(access.by_guest(msr::AMD_GLOBAL_STATUS)), value);
    /// The register that sets status bits does nothing.
    "amd-status-set-ignored" on ZEN_4: reset = |v| v.rules().status_set = 0;
    /// Setting status bits replaces those that are set already.
    "amd-status-set-overwrites" on ZEN_4: write = versions::overwrite_status;
    /// Reserved bits of the status can be set.
    "amd-status-set-unchecked" on ZEN_4: reset = |v| v.rules().status_set = u64::MAX;
    /// The register that clears status bits does nothing.
    "amd-status-clear-ignored" on ZEN_4:
        write = |v, access, value| v.write(access, if access.msr == msr::AMD_GLOBAL_STATUS_CLR { 0 } else { value });
    /// An overflow sets no status under PerfMonV2.
    "amd-overflow-sets-no-status" on ZEN_4: overflow = |v, overflow| v.silicon.status &= !overflow.counters;
    /// Without PerfMonV2, an overflow raises no PMI.
    "amd-no-pmi-without-perfmon-v2" on ZEN_1: overflow = |v, _| v.silicon.pmi = false;
    /// Before Linux 6.9, delivering the PMI masked LVTPC on AMD too, where a guest never unmasks it.
    "amd-lvtpc-masked-on-pmi" on ZEN_4: pmi = |v, apic| {
        v.deliver_pmi(apic);
        apic.lvtpc.set_masked(true);
    };
    /// The overflow of an event with a 12-bit number is lost.
    "amd-wide-event-overflow-lost" on ZEN_4: overflow = |v, overflow| {
        v.lose(overflow, v.programmed(|program| program.event == Some(Event::ReferenceCycles)))
    };
    /// A counter overflows once, and never again after it has been re-armed.
    "amd-second-overflow-lost" on ZEN_4: overflow = overflow::lose_second;

    /// Before Linux 5.17.10, a filter's entry for event 0x1C2 matched 0x0C2 too.
    "filter-compare-truncated" on ZEN_4:
        filter_entries = |entries| entries.iter_mut().for_each(|entry| *entry &= !EVENT_HIGH);
    /// A masked entry with a 12-bit event number is refused, as on Intel.
    "amd-filter-refuses-high-events" on ZEN_4: install_filter = |installed, filter, _| {
        crate::hypervisor::filter::install(installed, filter, pmucheck_profiles::Vendor::Intel)
    };
    /// A denied event still counts emulated instructions.
    "amd-filter-ignored-for-emulated-events" on ZEN_4: emulated = filter::count_unfiltered;

    /// Before Linux 5.14.11, AMD's counters were missing from the list of registers to save.
    "amd-pmu-msrs-not-in-save-list" on ZEN_1: listed = |listed| listed.retain(|&msr| msr < msr::AMD_LEGACY_CTL.at(0));
    /// PERF_CNTR_GLOBAL_STATUS is missing from the list of registers to save.
    "amd-status-not-in-save-list" on ZEN_4: listed = |listed| listed.retain(|&msr| msr != msr::AMD_GLOBAL_STATUS);
    /// QEMU took the interleaved offset of a register for its counter's number, and restored mismatched pairs.
    "qemu-amd-migration-shuffles-counters" on ZEN_4:
        read where |v, access| let (true, Some(index)) = (access.by_host, msr::AMD_CTR.index_of(access.msr)) =>
            v.read(access.at(msr::AMD_CTR.at(index / 2)));
    /// The host can set reserved bits of PERF_CNTR_GLOBAL_STATUS.
    "amd-host-can-set-reserved-status" on ZEN_4: write = state::write_any_status;
    /// A restored event selector is stored and not acted on.
    "amd-restored-counter-not-restarted" on ZEN_4: write = state::restore_without_restart;
    /// A change of CPUID leaves the old PMU's state in place.
    "amd-stale-state-after-cpuid-change" on ZEN_4: set_cpuid = state::keep_state;
    /// A vCPU finds the counters of its VM's last one to run.
    "amd-counters-shared-between-vcpus" on ZEN_4:
        switch where |from, to| from.vm == to.vm => state::share_counters(from, to, GENERAL | FIXED);
    /// What the counters have counted is lost at an exit to user space.
    "amd-counts-lost-on-user-exit" on ZEN_4: pause = |v, _| state::lose_counts(v);

    /// A guest that is not told of the L3 counters reaches them.
    "amd-l3-counters-reachable" on ZEN_4: reset = |v| v.emulate(|pmu, host| pmu.amd.l3_counters = host.amd.l3_counters);
    /// A guest that is not told of the data fabric's counters reaches them.
    "amd-fabric-counters-reachable" on ZEN_4:
        reset = |v| v.emulate(|pmu, host| pmu.amd.fabric_counters = host.amd.fabric_counters);
    /// An L3 event selector loses the bits for all slices and all cores, as in FreeBSD's hwpmc.
    "amd-l3-fields-dropped" on ZEN_4:
        write where |v, access, value| access.is_in(msr::AMD_L3_CTL) => v.write(access, value & !(0b11 << 46));
    /// A data-fabric event selector keeps the narrow layout under PerfMonV2, and loses the upper bits of its unit mask.
    "amd-fabric-layout-narrow" on ZEN_4:
        write where |v, access, value| access.is_in(msr::AMD_DF_CTL) => v.write(access, value & !(0xf << 24));
}

fn reversed(access: Access) -> Access {
    msr::AMD_LEGACY_CTR.index_of(access.msr).map_or(access, |index| access.at(msr::AMD_LEGACY_CTR.at(3 - index)))
}
