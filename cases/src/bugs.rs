//! The bugs that pmucheck recognises, and the kernels that have them. The case that shows one states its exact symptom.
//!
//! When Linux fixes a bug, add `.fixed(RELEASE, COMMIT)` to it. The bug is then a failure on every kernel that must have
//! the fix. On the others it stays `known` until [`NEWEST`] reaches that release.

use pmucheck_guest::{Bug, BugKind, Linux, PmuMode, Scope};

/// The newest kernel that this release was run on. Only what this one does can be `known`.
pub const NEWEST: Linux = Linux(7, 3);
/// The oldest supported kernel. An older one may fail for bugs that have no name here.
pub const OLDEST: Linux = Linux(5, 10);

const INTEL: Scope = Scope::INTEL;
const AMD: Scope = Scope::AMD;
const PERF_BASED: Scope = Scope::EVERYWHERE.in_mode(PmuMode::PerfBased);
const INTEL_PERF_BASED: Scope = INTEL.in_mode(PmuMode::PerfBased);
const INTEL_MEDIATED: Scope = INTEL.in_mode(PmuMode::Mediated);
const AMD_PERF_BASED: Scope = AMD.in_mode(PmuMode::PerfBased);
const AMD_MEDIATED: Scope = AMD.in_mode(PmuMode::Mediated);

/// Declares each bug as a constant, and lists it in [`all`]. An entry is a [`BugKind`] with an id, and then calls of
/// [`Bug`]'s methods. Its doc comment is the summary that reports show.
macro_rules! bugs {
    ($($(#[doc = $line:literal])+ $name:ident = $kind:ident($id:literal) $(.$method:ident($($value:expr),*))*;)*) => {
        $(
            $(#[doc = $line])+
            pub const $name: Bug =
                Bug::new($id, BugKind::$kind, concat!($($line),+).trim_ascii_start())$(.$method($($value),*))*;
        )*

        pub fn all() -> impl Iterator<Item = &'static Bug> {
            [$(&$name),*].into_iter()
        }
    };
}

bugs! {
    /// KVM's emulator counts each ENTER and LEAVE as a branch: opcodes C8 and C9 have IsBranch in
    /// arch/x86/kvm/emulate.c.
    ENTER_LEAVE_ARE_BRANCHES = Bug("enter-leave-counted-as-branches")
        .fixed(Linux(6, 18), "KVM: x86: Don't treat ENTER and LEAVE as branches, because they aren't");

    /// PERF_GLOBAL_CTRL starts at zero, so a driver for version 1 never gets a count.
    GLOBAL_CTRL_RESETS_TO_ZERO = Bug("global-ctrl-reset-zero")
        .fixed(Linux(6, 9), "KVM: x86/pmu: Set enable bits for GP counters in PERF_GLOBAL_CTRL at \"RESET\"");

    /// RDPMC takes ECX bit 31 as a request for the low 32 bits.
    FAST_RDPMC = Bug("rdpmc-fast-bit-accepted")
        .fixed(Linux(6, 9), "KVM: x86/pmu: Disallow \"fast\" RDPMC for architectural Intel PMUs");

    /// RDPMC strips bits 31 and 30 from its index.
    AMD_RDPMC_IGNORES_FLAGS = Bug("amd-rdpmc-flag-bits-ignored")
        .fixed(Linux(6, 9), "KVM: x86/pmu: Don't ignore bits 31:30 for RDPMC index on AMD");

    /// With the PMU disabled, RDPMC still finds counters.
    AMD_RDPMC_WITHOUT_PMU = Bug("amd-rdpmc-works-with-pmu-disabled")
        .fixed(Linux(6, 9), "KVM: x86/pmu: Zero out PMU metadata on AMD if PMU is disabled");

    /// A general counter stays still on an encoding that CPUID.0xA:EBX marks as unavailable.
    HIDDEN_EVENT_BLOCKED = Bug("unavailable-arch-event-blocked")
        .fixed(Linux(6, 9), "KVM: x86/pmu: Allow programming events that match unsupported arch events");

    /// A fixed counter stays still when CPUID.0xA:EBX marks its event as unavailable.
    FIXED_COUNTER_GATED_BY_EBX = Bug("fixed-counter-gated-by-ebx")
        .fixed(Linux(6, 9), "KVM: x86/pmu: Always treat Fixed counters as available when supported");

    /// Emulated instructions add to a counter whose event is denied.
    FILTER_MISSES_EMULATION = Bug("filter-ignored-for-emulated-events")
        .fixed(Linux(6, 4), "KVM: x86/pmu: Prevent the PMU from counting disallowed events");

    /// A new filter has no effect on a counter until the guest reprograms it.
    FILTER_CHANGE_NOT_APPLIED = Bug("filter-change-not-applied")
        .fixed(Linux(6, 2), "KVM: x86/pmu: Force reprogramming of all counters on PMU filter change");

    /// KVM_SET_MSRS stores status bits that the guest cannot clear.
    HOST_SETS_RESERVED_STATUS = Bug("host-can-set-reserved-status")
        .fixed(Linux(6, 5), "KVM: x86/pmu: Reject userspace attempts to set reserved GLOBAL_STATUS bits");

    /// The host can change IA32_PERF_CAPABILITIES under a guest that has run.
    CAPABILITIES_CHANGE_AFTER_RUN = Bug("perf-capabilities-mutable-after-run")
        .fixed(Linux(6, 4), "KVM: x86: Disallow writes to immutable feature MSRs after KVM_RUN");

    /// The LBR stays within the guest's reach when a later KVM_SET_CPUID2 takes the PMU away.
    LBR_OUTLIVES_PMU = Bug("lbr-kept-at-version-zero")
        .fixed(Linux(6, 4), "KVM: x86/pmu: Zero out LBR capabilities during PMU refresh");

    /// A vCPU without PDCM has an IA32_PERF_CAPABILITIES that the host can read and write.
    CAPABILITIES_WITHOUT_PDCM = Bug("perf-capabilities-not-restorable")
        .fixed(Linux(6, 13), "KVM: x86: Reject userspace attempts to access PERF_CAPABILITIES w/o PDCM");

    /// A change of CPUID leaves the old PMU's state in place.
    STALE_STATE_AFTER_CPUID = Bug("stale-state-after-cpuid-change")
        .fixed(Linux(6, 8), "KVM: x86/pmu: Reset the PMU, i.e. stop counters, before refreshing");

    /// A write to a running counter is stored minus the live count, and the emulated WRMSR then looks like a wrap.
    WRITE_CAUSES_OVERFLOW = Bug("write-running-false-overflow")
        .fixed(Linux(6, 8), "KVM: x86/pmu: Track emulated counter events instead of previous counter");

    /// Bits 35 to 32 of an event selector, the top of a 12-bit event number, raise #GP.
    AMD_HIGH_EVENT_BITS_FAULT = Bug("amd-evtsel-high-nibble-gp")
        .fixed(Linux(5, 16), "KVM: x86/pmu: Fix reserved bits for AMD PerfEvtSeln register");

    /// A reserved bit of an event selector raises #GP, which AMD's parts never do.
    AMD_RESERVED_BITS_FAULT = Bug("amd-evtsel-reserved-gp")
        .fixed(Linux(5, 18), "KVM: x86/svm: Clear reserved bits written to PerfEvtSeln MSRs");

    /// The host's event gets only the low 8 bits of the event number.
    AMD_HIGH_EVENT_BITS_DROPPED = Bug("amd-event-high-nibble-dropped")
        .fixed(Linux(5, 17), "KVM: x86/pmu: Don't truncate the PerfEvtSeln MSR when creating a perf event");

    /// Event 0xD1 goes through a table for older families, and counts stalls of the back end.
    ZEN_EVENT_REMAPPED = Bug("zen-event-remapped")
        .fixed(Linux(5, 18), "KVM: x86/svm: Account for family 17h event renumberings in amd_pmc_perf_hw_id");

    /// A filter's entry also matches the events that differ from it in the top four bits of their number.
    FILTER_COMPARE_TRUNCATED = Bug("filter-compare-truncated")
        .fixed(Linux(5, 18), "kvm: x86/pmu: Fix the compare function used by the pmu event filter");

    /// KVM_GET_MSR_INDEX_LIST lacks AMD's counters, so a VMM restores them as zero.
    AMD_MSRS_NOT_LISTED = Bug("amd-pmu-msrs-not-in-save-list")
        .fixed(Linux(5, 15), "kvm: x86: Add AMD PMU MSRs to msrs_to_save_all[]");

    /// KVM_GET_SUPPORTED_CPUID has EDX bit 15 set in leaf 0xA on AMD.
    AMD_LEAF_0XA_NOT_ZERO = Bug("amd-leaf-0xa-nonzero")
        .fixed(Linux(5, 14), "KVM: x86/pmu: Clear anythread deprecated bit when 0xa leaf is unsupported on the SVM");

    /// Delivering the PMI masks LVTPC as on Intel, and a driver for AMD never unmasks it.
    AMD_LVTPC_MASKED = Bug("amd-lvtpc-masked-on-pmi")
        .fixed(Linux(6, 9), "KVM: x86/pmu: Do not mask LVTPC when handling a PMI on AMD platforms");

    /// A guest with PerfMonV2 reaches its global registers at Intel's addresses too.
    AMD_TAKES_INTEL_GLOBALS = Bug("amd-accepts-intel-global-msrs")
        .fixed(Linux(7, 3), "KVM: x86/pmu: Move Intel PMU global MSRs to intel_is_valid_msr()")
        .backports(&[(Linux(6, 12), 112)]);

    /// pmu=off only hides leaf 0xA, which means nothing on AMD, so the counters still work.
    QEMU_PMU_OFF_IGNORED = Vmm("qemu-amd-pmu-off-ignored")
        .witness("QEMU's patch \"target/i386/kvm: set KVM_PMU_CAP_DISABLE if \"-pmu\" is configured\"");

    /// At reset QEMU 10 overwrites IA32_MISC_ENABLE, so it denies the PMU and offers the branch store and PEBS.
    QEMU_CLEARS_MISC_ENABLE = Vmm("qemu-misc-enable-cleared")
        .witness("QEMU's patch \"i386: Disable BTS\"");

    /// QEMU 10.0 neither saves nor restores AMD's PMU registers, so a migrated guest finds them as after reset.
    QEMU_LOSES_AMD_REGISTERS = Vmm("qemu-amd-pmu-not-migrated")
        .witness("QEMU's patch \"target/i386/kvm: reset AMD PMU registers during VM reset\"");

    /// With perfctr-core off, CPUID still has PerfMonV2.
    QEMU_PERFMON_V2_ALONE = Vmm("qemu-perfmonv2-without-perfctr-core")
        .witness("QEMU's patch \"target/i386: disable PerfMonV2 when PERFCORE unavailable\"");

    /// amd_is_valid_msr claims whole ranges of MSRs, so one whose counter the vCPU lacks fails outright: the host
    /// cannot save it although it is listed, and a legacy one faults instead of reading zero.
    AMD_ABSENT_COUNTER_FAILS = Bug("amd-unexposed-counter-hard-fails").on(AMD).since(Linux(7, 3))
        .shown_by("disabled.amd_listed_msrs_can_be_restored_without_pmu").every_time();

    /// Host perf raises a period of 1 to 2 (x86_perf_event_set_period), so a counter at -1 wraps without an overflow.
    PERIOD_OF_ONE = Bug("period-one-overflow-lost").on(PERF_BASED).since(Linux(6, 1))
        .shown_by("overflow.period_of_one.native");

    /// On Nehalem and Haswell, host perf refuses a period below 32 (x86_pmu_hw_config), and reprogram_counter tries no
    /// longer one. A counter that is so close to its wrap stands still.
    SHORT_PERIOD_STOPS_COUNTER = Bug("short-period-stops-counter").on(INTEL_PERF_BASED).since(Linux(6, 12))
        .witness("Intel SDM vol. 3B, \"Architectural Performance Monitoring Version 1 Facilities\": an enabled counter counts")
        .shown_by("overflow.period_of_one.native");

    /// kvm_perf_overflow drops an overflow whose NMI comes while the counter waits to be reprogrammed, and
    /// reprogram_counter does not look for the wrap. Zen's NMI can be that late.
    LATE_OVERFLOW_DROPPED = Bug("late-overflow-dropped").on(AMD_PERF_BASED).since(Linux(6, 12))
        .witness("Linux's own driver waits for a late NMI before it stops a counter (amd_pmu_wait_on_overflow)")
        .shown_by("overflow.one_interrupt_wherever_the_wrap_falls");

    /// perf_put_guest_lvtpc gives LVTPC back to the host at each exit, without waiting for a PMI that is on its way.
    /// Zen's can be that late, and then reaches the host as an unknown NMI.
    LATE_PMI_REACHES_HOST = Bug("mediated-late-pmi-reaches-host").on(AMD_MEDIATED).since(Linux(7, 3))
        .witness("Linux's own driver waits for a late NMI before it stops a counter (amd_pmu_wait_on_overflow)")
        .shown_by("overflow.one_interrupt_wherever_the_wrap_falls");

    /// On Nehalem and Westmere, KVM offers L1 the controls that load PERF_GLOBAL_CTRL, but cpu_has_vmcs12_field withholds
    /// their fields. VMWRITE fails, and each transition loads zero.
    NESTED_GLOBAL_CTRL_FIELDS_MISSING = Bug("nested-vmx-global-ctrl-fields-missing").on(INTEL).since(Linux(7, 3))
        .witness("Intel SDM vol. 3C, \"Guest Register State\": the field exists wherever its control can be set")
        .shown_by("nested.entry_loads_global_ctrl");

    /// kvm_need_rdpmc_intercept compares only the core counters, so a guest that has all of those reads the host's L3
    /// and data-fabric counters with RDPMC.
    RDPMC_REACHES_HOST_UNCORE = Bug("amd-mediated-rdpmc-reads-host-uncore").on(AMD_MEDIATED).since(Linux(7, 3))
        .shown_by("rdpmc.amd_indexes_after_the_core");

    /// amd_pmu_refresh reserves bit 43 of every event selector, also on counter 2 of family 1Ah.
    AMD_PRECISE_RETIRE_DROPPED = Unsupported("amd-precise-retire-dropped").on(AMD).since(Linux(7, 3))
        .shown_by("registers.amd_precise_retire").every_time();

    /// pmc_write_counter stores a value minus the live count and takes the next period from that, so a running counter
    /// overflows at the wrong point.
    OVERFLOW_POINT_AFTER_WRITE = Bug("write-running-wrong-period").on(PERF_BASED).since(Linux(6, 1))
        .shown_by("overflow.rewrite_puts_overflow_off").every_time();

    /// The counters' MSRs are passed through even when CPUID gives a narrower width, so they have the hardware's.
    NARROW_WIDTH_IGNORED = Bug("mediated-narrow-width-ignored").on(INTEL_MEDIATED).since(Linux(7, 3))
        .shown_by("registers.crafted_width_is_honoured").every_time();

    /// intel_pmu_refresh allows the DS buffer's status bit whether or not the guest has a debug store.
    DS_STATUS_BIT_WITHOUT_DS = Disputed("ovf-ctrl-bit62-without-ds").on(INTEL).since(Linux(6, 1))
        .shown_by("registers.status_clear_bits");

    /// intel_pmu_set_msr drops the bits above a fixed counter's width instead of raising #GP.
    FIXED_WRITE_TOO_WIDE = Bug("fixed-ctr-overwide-write-no-gp").on(INTEL_PERF_BASED).since(Linux(6, 1))
        .shown_by("registers.fixed_write_too_wide").every_time();

    /// intel_pmu_refresh masks CPUID.7:EBX with feature numbers, so a guest without TSX can set the TSX filters.
    TSX_GATE = Bug("tsx-gate-wrong-cpuid-bits").on(INTEL).since(Linux(7, 3))
        .shown_by("registers.event_select_bits.tsx0").every_time();

    /// kvm_pmu_rdpmc answers VMware's indexes 0x10000 to 0x10002 with host clocks even with enable_vmware_backdoor off.
    VMWARE_PSEUDO_COUNTERS = Bug("rdpmc-vmware-pseudo-counters").since(Linux(6, 1))
        .shown_by("rdpmc.unknown_type_faults.native").every_time_on(INTEL_PERF_BASED);

    /// An overflow by HLT itself is only noticed at the next VM entry, so its PMI does not end the halt.
    HALT_HIDES_OVERFLOW = Bug("overflow-on-hlt-no-wake").on(PERF_BASED).since(Linux(6, 1))
        .shown_by("overflow.overflow_ends_halt").every_time_on(INTEL);

    /// x86_emulate_instruction counts an unfinished REP string instruction each time that it returns to the guest.
    REP_COUNTED_PER_CHUNK = Bug("rep-string-counted-per-chunk").since(Linux(6, 1))
        .shown_by("registers.string_instruction_counts_once.emulated").every_time();

    /// intel_pmu_cleanup releases the guest's LBR event when its thread is scheduled in with DEBUGCTL.LBR clear, and
    /// the next access wipes the LBR entries that the guest had stopped or frozen.
    LBR_LOST_WHILE_STOPPED = Bug("lbr-lost-while-stopped").on(INTEL_PERF_BASED).since(Linux(6, 12))
        .shown_by("lbr.stopped_records_outlast_a_halt");

    /// KVM leaves the guest's LBR entries to host perf, whose intel_pmu_lbr_save takes them for a call stack and stops
    /// at the first with no source. The rest are zeroed when the vCPU's thread is scheduled in.
    LBR_LOST_BEHIND_GAP = Bug("lbr-lost-behind-empty-record").on(INTEL_PERF_BASED).since(Linux(6, 12))
        .shown_by("lbr.records_outlast_a_gap");

    /// __intel_pmu_lbr_restore does not update last_task_ctx, and a thread that exits is never saved. The vCPU that ran
    /// before it is then taken to be still loaded, and reads the other guest's LBR entries.
    LBR_OF_ENDED_THREAD = Bug("lbr-leaks-from-ended-thread").on(INTEL_PERF_BASED).since(Linux(6, 12))
        .shown_by("lbr.ending_vcpu_leaves_no_records");

    /// x86_emulate_instruction counts an emulated branch, but nothing adds it to the LBR.
    EMULATED_BRANCH_NOT_RECORDED = Bug("lbr-misses-emulated-branches").on(INTEL_PERF_BASED).since(Linux(6, 12))
        .shown_by("lbr.emulated_branches").every_time();

    /// vmx_check_intercept knows neither RDPMC, RDMSR nor WRMSR, so emulating one for L2 ends in #UD.
    NESTED_EMULATION_REFUSED = Deliberate("nested-vmx-emulation-raises-ud").on(INTEL).since(Linux(6, 1))
        .shown_by("nested.rdpmc_exiting.emulated").every_time();

    /// nested_svm_intercept hands on an RDPMC exit without checking the index, which the CPU checks only against its
    /// own counters.
    NESTED_RDPMC_EXIT_BEFORE_FAULT = Bug("nested-svm-rdpmc-exit-before-gp").on(AMD).since(Linux(7, 3))
        .shown_by("nested.rdpmc_bad_index");

    /// intel_pmu_write_global_ctrl writes only the current VMCS and no nested transition copies the field, so each
    /// level runs with the PERF_GLOBAL_CTRL that it last had itself. L2 starts with zero.
    NESTED_GLOBAL_CTRL_STALE = Bug("nested-vmx-global-ctrl-stale").on(INTEL_MEDIATED).since(Linux(7, 3))
        .shown_by("nested.global_ctrl_carries_over").every_time();

    /// vmx_get_supported_debugctl leaves out FREEZE_PERFMON_ON_PMI, which comes with version 2 and PDCM.
    FREEZE_ON_PMI_REFUSED = Deliberate("freeze-on-pmi-refused").on(INTEL).since(Linux(6, 1))
        .shown_by("overflow.interrupt_freezes_counters").every_time();

    /// intel_guest_get_msrs stops a PEBS counter that host perf has put on a hardware counter with another index.
    PEBS_NEEDS_SAME_COUNTER = Deliberate("pebs-off-when-cross-mapped").on(INTEL_PERF_BASED).since(Linux(6, 12))
        .shown_by("pebs.each_counter_alone");

    /// __kvm_perf_overflow writes no PEBS record for an overflow by an emulated instruction.
    NO_PEBS_FOR_EMULATION = Deliberate("pebs-misses-emulated-events").on(INTEL_PERF_BASED).since(Linux(6, 12))
        .shown_by("pebs.emulated_events").every_time();

    /// pmc_is_event_match ignores the counter mask, invert and edge for the instructions that KVM emulates.
    EMULATION_IGNORES_COUNTER_MASK = Deliberate("emulated-events-ignore-cmask").since(Linux(6, 1))
        .shown_by("registers.counter_mask_sets_threshold.emulated").every_time();

    /// amd_pmu_refresh keeps GuestOnly and HostOnly only for the mediated PMU, so the counter counts everywhere.
    HOST_GUEST_ONLY_DROPPED = Deliberate("amd-host-guest-only-dropped").on(AMD_PERF_BASED).since(Linux(6, 1))
        .shown_by("registers.amd_mode_bits_read_back").every_time();
}
