//! The bugs of KVM that pmucheck recognises. The case that shows one states its exact symptom.

use pmucheck_guest::BugStatus::{Deliberate, Fixed, InVmm, Open};
use pmucheck_guest::PmuMode::{Mediated, PerfBased};
use pmucheck_guest::{Bug, Scope};

/// Declares each bug as a constant, and lists it in [`all`]. Its doc comment is the summary that reports show.
macro_rules! bugs {
    ($($(#[doc = $line:literal])+ $name:ident = $id:literal, $status:expr;)*) => {
        $(
            $(#[doc = $line])+
            pub const $name: Bug = Bug { id: $id, summary: concat!($($line),+).trim_ascii_start(), status: $status };
        )*

        pub fn all() -> impl Iterator<Item = &'static Bug> {
            [$(&$name),*].into_iter()
        }
    };
}

bugs! {
    /// KVM's emulator counts each ENTER and LEAVE as a branch: opcodes C8 and C9 have IsBranch in
    /// arch/x86/kvm/emulate.c.
    ENTER_LEAVE_ARE_BRANCHES = "enter-leave-counted-as-branches",
        Fixed { kernel: "6.18", commit: "KVM: x86: Don't treat ENTER and LEAVE as branches, because they aren't" };

    /// PERF_GLOBAL_CTRL starts at zero, so a driver for version 1 never gets a count.
    GLOBAL_CTRL_RESETS_TO_ZERO = "global-ctrl-reset-zero",
        Fixed {
            kernel: "6.9",
            commit: "KVM: x86/pmu: Set enable bits for GP counters in PERF_GLOBAL_CTRL at \"RESET\"",
        };

    /// RDPMC takes ECX bit 31 as a request for the low 32 bits.
    FAST_RDPMC = "rdpmc-fast-bit-accepted",
        Fixed { kernel: "6.9", commit: "KVM: x86/pmu: Disallow \"fast\" RDPMC for architectural Intel PMUs" };

    /// RDPMC strips bits 31 and 30 from its index.
    AMD_RDPMC_IGNORES_FLAGS = "amd-rdpmc-flag-bits-ignored",
        Fixed { kernel: "6.9", commit: "KVM: x86/pmu: Don't ignore bits 31:30 for RDPMC index on AMD" };

    /// With the PMU disabled, RDPMC still finds counters.
    AMD_RDPMC_WITHOUT_PMU = "amd-rdpmc-works-with-pmu-disabled",
        Fixed { kernel: "6.9", commit: "KVM: x86/pmu: Zero out PMU metadata on AMD if PMU is disabled" };

    /// A general counter stays still on an encoding that CPUID.0xA:EBX marks as unavailable.
    HIDDEN_EVENT_BLOCKED = "unavailable-arch-event-blocked",
        Fixed { kernel: "6.9", commit: "KVM: x86/pmu: Allow programming events that match unsupported arch events" };

    /// A fixed counter stays still when CPUID.0xA:EBX marks its event as unavailable.
    FIXED_COUNTER_GATED_BY_EBX = "fixed-counter-gated-by-ebx",
        Fixed { kernel: "6.9", commit: "KVM: x86/pmu: Always treat Fixed counters as available when supported" };

    /// Emulated instructions add to a counter whose event is denied.
    FILTER_MISSES_EMULATION = "filter-ignored-for-emulated-events",
        Fixed { kernel: "6.4", commit: "KVM: x86/pmu: Prevent the PMU from counting disallowed events" };

    /// A new filter has no effect on a counter until the guest reprograms it.
    FILTER_CHANGE_NOT_APPLIED = "filter-change-not-applied",
        Fixed { kernel: "6.2", commit: "KVM: x86/pmu: Force reprogramming of all counters on PMU filter change" };

    /// KVM_SET_MSRS stores status bits that the guest cannot clear.
    HOST_SETS_RESERVED_STATUS = "host-can-set-reserved-status",
        Fixed { kernel: "6.5", commit: "KVM: x86/pmu: Reject userspace attempts to set reserved GLOBAL_STATUS bits" };

    /// The host can change IA32_PERF_CAPABILITIES under a guest that has run.
    CAPABILITIES_CHANGE_AFTER_RUN = "perf-capabilities-mutable-after-run",
        Fixed { kernel: "6.4", commit: "KVM: x86: Disallow writes to immutable feature MSRs after KVM_RUN" };

    /// The LBR stays within the guest's reach when a later KVM_SET_CPUID2 takes the PMU away.
    LBR_OUTLIVES_PMU = "lbr-kept-at-version-zero",
        Fixed { kernel: "6.4", commit: "KVM: x86/pmu: Zero out LBR capabilities during PMU refresh" };

    /// A vCPU without PDCM has an IA32_PERF_CAPABILITIES that the host can read and write.
    CAPABILITIES_WITHOUT_PDCM = "perf-capabilities-not-restorable",
        Fixed { kernel: "6.13", commit: "KVM: x86: Reject userspace attempts to access PERF_CAPABILITIES w/o PDCM" };

    /// A change of CPUID leaves the old PMU's state in place.
    STALE_STATE_AFTER_CPUID = "stale-state-after-cpuid-change",
        Fixed { kernel: "6.8", commit: "KVM: x86/pmu: Reset the PMU, i.e. stop counters, before refreshing" };

    /// A write to a running counter is stored minus the live count, and the emulated WRMSR then looks like a wrap.
    WRITE_CAUSES_OVERFLOW = "write-running-false-overflow",
        Fixed { kernel: "6.8", commit: "KVM: x86/pmu: Track emulated counter events instead of previous counter" };

    /// Bits 35 to 32 of an event selector, the top of a 12-bit event number, raise #GP.
    AMD_HIGH_EVENT_BITS_FAULT = "amd-evtsel-high-nibble-gp",
        Fixed { kernel: "5.16", commit: "KVM: x86/pmu: Fix reserved bits for AMD PerfEvtSeln register" };

    /// A reserved bit of an event selector raises #GP, which AMD's parts never do.
    AMD_RESERVED_BITS_FAULT = "amd-evtsel-reserved-gp",
        Fixed { kernel: "5.18", commit: "KVM: x86/svm: Clear reserved bits written to PerfEvtSeln MSRs" };

    /// The host's event gets only the low 8 bits of the event number.
    AMD_HIGH_EVENT_BITS_DROPPED = "amd-event-high-nibble-dropped",
        Fixed { kernel: "5.17", commit: "KVM: x86/pmu: Don't truncate the PerfEvtSeln MSR when creating a perf event" };

    /// Event 0xD1 goes through a table for older families, and counts stalls of the back end.
    ZEN_EVENT_REMAPPED = "zen-event-remapped",
        Fixed {
            kernel: "5.18",
            commit: "KVM: x86/svm: Account for family 17h event renumberings in amd_pmc_perf_hw_id",
        };

    /// A filter's entry also matches the events that differ from it in the top four bits of their number.
    FILTER_COMPARE_TRUNCATED = "filter-compare-truncated",
        Fixed { kernel: "5.18", commit: "kvm: x86/pmu: Fix the compare function used by the pmu event filter" };

    /// KVM_GET_MSR_INDEX_LIST lacks AMD's counters, so a VMM restores them as zero.
    AMD_MSRS_NOT_LISTED = "amd-pmu-msrs-not-in-save-list",
        Fixed { kernel: "5.15", commit: "kvm: x86: Add AMD PMU MSRs to msrs_to_save_all[]" };

    /// KVM_GET_SUPPORTED_CPUID has EDX bit 15 set in leaf 0xA on AMD.
    AMD_LEAF_0XA_NOT_ZERO = "amd-leaf-0xa-nonzero",
        Fixed {
            kernel: "5.14",
            commit: "KVM: x86/pmu: Clear anythread deprecated bit when 0xa leaf is unsupported on the SVM",
        };

    /// Delivering the PMI masks LVTPC as on Intel, and a driver for AMD never unmasks it.
    AMD_LVTPC_MASKED = "amd-lvtpc-masked-on-pmi",
        Fixed { kernel: "6.9", commit: "KVM: x86/pmu: Do not mask LVTPC when handling a PMI on AMD platforms" };

    /// A guest with PerfMonV2 reaches its global registers at Intel's addresses too.
    AMD_TAKES_INTEL_GLOBALS = "amd-accepts-intel-global-msrs",
        Fixed { kernel: "6.12.112", commit: "KVM: x86/pmu: Move Intel PMU global MSRs to intel_is_valid_msr()" };

    /// pmu=off only hides leaf 0xA, which means nothing on AMD, so the counters still work.
    QEMU_PMU_OFF_IGNORED = "qemu-amd-pmu-off-ignored",
        InVmm { vmm: "QEMU", commit: "target/i386/kvm: set KVM_PMU_CAP_DISABLE if \"-pmu\" is configured" };

    /// At reset QEMU 10 overwrites IA32_MISC_ENABLE, so it denies the PMU and offers the branch store and PEBS.
    QEMU_CLEARS_MISC_ENABLE = "qemu-misc-enable-cleared",
        InVmm { vmm: "QEMU", commit: "i386: Disable BTS" };

    /// QEMU 10.0 neither saves nor restores AMD's PMU registers, so a migrated guest finds them as after reset.
    QEMU_LOSES_AMD_REGISTERS = "qemu-amd-pmu-not-migrated",
        InVmm { vmm: "QEMU", commit: "target/i386/kvm: reset AMD PMU registers during VM reset" };

    /// With perfctr-core off, CPUID still has PerfMonV2.
    QEMU_PERFMON_V2_ALONE = "qemu-perfmonv2-without-perfctr-core",
        InVmm { vmm: "QEMU", commit: "target/i386: disable PerfMonV2 when PERFCORE unavailable" };

    /// amd_is_valid_msr claims whole ranges of MSRs, so one whose counter the vCPU lacks fails outright: the host
    /// cannot save it although it is listed, and a legacy one faults instead of reading zero.
    AMD_ABSENT_COUNTER_FAILS = "amd-unexposed-counter-hard-fails", Open(Scope::AMD);

    /// Host perf raises a period of 1 to 2 (x86_perf_event_set_period), so a counter at -1 wraps without an overflow.
    PERIOD_OF_ONE = "period-one-overflow-lost", Open(Scope::EVERYWHERE.in_mode(PerfBased));

    /// kvm_need_rdpmc_intercept compares only the core counters, so a guest that has all of those reads the host's L3
    /// and data-fabric counters with RDPMC.
    RDPMC_REACHES_HOST_UNCORE = "amd-mediated-rdpmc-reads-host-uncore", Open(Scope::AMD.in_mode(Mediated));

    /// amd_pmu_refresh reserves bit 43 of every event selector, also on counter 2 of family 1Ah.
    AMD_PRECISE_RETIRE_DROPPED = "amd-precise-retire-dropped", Open(Scope::AMD);

    /// pmc_write_counter stores a value minus the live count and takes the next period from that, so a running counter
    /// overflows at the wrong point.
    OVERFLOW_POINT_AFTER_WRITE = "write-running-wrong-period", Open(Scope::EVERYWHERE.in_mode(PerfBased));

    /// The counters' MSRs are passed through even when CPUID gives a narrower width, so they have the hardware's.
    NARROW_WIDTH_IGNORED = "mediated-narrow-width-ignored", Open(Scope::INTEL.in_mode(Mediated));

    /// intel_pmu_refresh allows the DS buffer's status bit whether or not the guest has a debug store.
    DS_STATUS_BIT_WITHOUT_DS = "ovf-ctrl-bit62-without-ds", Open(Scope::INTEL);

    /// intel_pmu_set_msr drops the bits above a fixed counter's width instead of raising #GP.
    FIXED_WRITE_TOO_WIDE = "fixed-ctr-overwide-write-no-gp", Open(Scope::INTEL.in_mode(PerfBased));

    /// intel_pmu_refresh masks CPUID.7:EBX with feature numbers, so a guest without TSX can set the TSX filters.
    TSX_GATE = "tsx-gate-wrong-cpuid-bits", Open(Scope::INTEL);

    /// kvm_pmu_rdpmc answers VMware's indexes 0x10000 to 0x10002 with host clocks even with enable_vmware_backdoor off.
    VMWARE_PSEUDO_COUNTERS = "rdpmc-vmware-pseudo-counters", Open(Scope::EVERYWHERE);

    /// An overflow by HLT itself is only noticed at the next VM entry, so its PMI does not end the halt.
    HALT_HIDES_OVERFLOW = "overflow-on-hlt-no-wake", Open(Scope::EVERYWHERE.in_mode(PerfBased));

    /// x86_emulate_instruction counts an unfinished REP string instruction each time that it returns to the guest.
    REP_COUNTED_PER_CHUNK = "rep-string-counted-per-chunk", Open(Scope::EVERYWHERE);

    /// intel_pmu_cleanup releases the guest's LBR event when its thread is scheduled in with DEBUGCTL.LBR clear, and
    /// the next access wipes the LBR entries that the guest had stopped or frozen.
    LBR_LOST_WHILE_STOPPED = "lbr-lost-while-stopped", Open(Scope::INTEL.in_mode(PerfBased));

    /// KVM leaves the guest's LBR entries to host perf, whose intel_pmu_lbr_save takes them for a call stack and stops
    /// at the first with no source. The rest are zeroed when the vCPU's thread is scheduled in.
    LBR_LOST_BEHIND_GAP = "lbr-lost-behind-empty-record", Open(Scope::INTEL.in_mode(PerfBased));

    /// __intel_pmu_lbr_restore does not update last_task_ctx, and a thread that exits is never saved. The vCPU that ran
    /// before it is then taken to be still loaded, and reads the other guest's LBR entries.
    LBR_OF_ENDED_THREAD = "lbr-leaks-from-ended-thread", Open(Scope::INTEL.in_mode(PerfBased));

    /// x86_emulate_instruction counts an emulated branch, but nothing adds it to the LBR.
    EMULATED_BRANCH_NOT_RECORDED = "lbr-misses-emulated-branches", Open(Scope::INTEL.in_mode(PerfBased));

    /// vmx_check_intercept knows neither RDPMC, RDMSR nor WRMSR, so emulating one for L2 ends in #UD.
    NESTED_EMULATION_REFUSED = "nested-vmx-emulation-raises-ud", Open(Scope::INTEL);

    /// nested_svm_intercept hands on an RDPMC exit without checking the index, which the CPU checks only against its
    /// own counters.
    NESTED_RDPMC_EXIT_BEFORE_FAULT = "nested-svm-rdpmc-exit-before-gp", Open(Scope::AMD);

    /// intel_pmu_write_global_ctrl writes only the current VMCS and no nested transition copies the field, so each
    /// level runs with the PERF_GLOBAL_CTRL that it last had itself. L2 starts with zero.
    NESTED_GLOBAL_CTRL_STALE = "nested-vmx-global-ctrl-stale", Open(Scope::INTEL.in_mode(Mediated));

    /// vmx_get_supported_debugctl leaves out FREEZE_PERFMON_ON_PMI, which comes with version 2 and PDCM.
    FREEZE_ON_PMI_REFUSED = "freeze-on-pmi-refused", Deliberate(Scope::INTEL);

    /// intel_guest_get_msrs stops a PEBS counter that host perf has put on a hardware counter with another index.
    PEBS_NEEDS_SAME_COUNTER = "pebs-off-when-cross-mapped", Deliberate(Scope::INTEL.in_mode(PerfBased));

    /// __kvm_perf_overflow writes no PEBS record for an overflow by an emulated instruction.
    NO_PEBS_FOR_EMULATION = "pebs-misses-emulated-events", Deliberate(Scope::INTEL.in_mode(PerfBased));

    /// pmc_is_event_match ignores the counter mask, invert and edge for the instructions that KVM emulates.
    EMULATION_IGNORES_COUNTER_MASK = "emulated-events-ignore-cmask", Deliberate(Scope::EVERYWHERE);

    /// amd_pmu_refresh keeps GuestOnly and HostOnly only for the mediated PMU, so the counter counts everywhere.
    HOST_GUEST_ONLY_DROPPED = "amd-host-guest-only-dropped", Deliberate(Scope::AMD.in_mode(PerfBased));
}
