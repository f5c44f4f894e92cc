//! The bugs of KVM that pmucheck recognises. The case that shows one states its exact symptom.

use pmucheck_guest::PmuMode::{Mediated, PerfBased};
use pmucheck_guest::{Bug, BugStatus, Scope};

const fn fixed(id: &'static str, kernel: &'static str, commit: &'static str, summary: &'static str) -> Bug {
    Bug { id, summary, status: BugStatus::Fixed { kernel, commit } }
}

const fn in_qemu(id: &'static str, commit: &'static str, summary: &'static str) -> Bug {
    Bug { id, summary, status: BugStatus::InVmm { vmm: "QEMU", commit } }
}

const fn open(id: &'static str, scope: Scope, summary: &'static str) -> Bug {
    Bug { id, summary, status: BugStatus::Open(scope) }
}

const fn deliberate(id: &'static str, scope: Scope, summary: &'static str) -> Bug {
    Bug { id, summary, status: BugStatus::Deliberate(scope) }
}

/// Declares each bug as a constant, and lists it in [`all`].
macro_rules! bugs {
    ($($(#[$doc:meta])* $name:ident = $bug:expr;)*) => {
        $($(#[$doc])* pub const $name: Bug = $bug;)*

        pub fn all() -> impl Iterator<Item = &'static Bug> {
            [$(&$name),*].into_iter()
        }
    };
}

bugs! {
    ENTER_LEAVE_ARE_BRANCHES = fixed(
        "enter-leave-counted-as-branches",
        "6.18",
        "KVM: x86: Don't treat ENTER and LEAVE as branches, because they aren't",
        "KVM's emulator counts each ENTER and LEAVE as a branch: opcodes C8 and C9 have IsBranch in \
         arch/x86/kvm/emulate.c.",
    );
    GLOBAL_CTRL_RESETS_TO_ZERO = fixed(
        "global-ctrl-reset-zero",
        "6.9",
        "KVM: x86/pmu: Set enable bits for GP counters in PERF_GLOBAL_CTRL at \"RESET\"",
        "PERF_GLOBAL_CTRL starts at zero, so a driver for version 1 never gets a count.",
    );
    FAST_RDPMC = fixed(
        "rdpmc-fast-bit-accepted",
        "6.9",
        "KVM: x86/pmu: Disallow \"fast\" RDPMC for architectural Intel PMUs",
        "RDPMC takes ECX bit 31 as a request for the low 32 bits.",
    );
    AMD_RDPMC_IGNORES_FLAGS = fixed(
        "amd-rdpmc-flag-bits-ignored",
        "6.9",
        "KVM: x86/pmu: Don't ignore bits 31:30 for RDPMC index on AMD",
        "RDPMC strips bits 31 and 30 from its index.",
    );
    AMD_RDPMC_WITHOUT_PMU = fixed(
        "amd-rdpmc-works-with-pmu-disabled",
        "6.9",
        "KVM: x86/pmu: Zero out PMU metadata on AMD if PMU is disabled",
        "With the PMU disabled, RDPMC still finds counters.",
    );
    HIDDEN_EVENT_BLOCKED = fixed(
        "unavailable-arch-event-blocked",
        "6.9",
        "KVM: x86/pmu: Allow programming events that match unsupported arch events",
        "A general counter stays still on an encoding that CPUID.0xA:EBX marks as unavailable.",
    );
    FIXED_COUNTER_GATED_BY_EBX = fixed(
        "fixed-counter-gated-by-ebx",
        "6.9",
        "KVM: x86/pmu: Always treat Fixed counters as available when supported",
        "A fixed counter stays still when CPUID.0xA:EBX marks its event as unavailable.",
    );
    FILTER_MISSES_EMULATION = fixed(
        "filter-ignored-for-emulated-events",
        "6.4",
        "KVM: x86/pmu: Prevent the PMU from counting disallowed events",
        "Emulated instructions add to a counter whose event is denied.",
    );
    FILTER_CHANGE_NOT_APPLIED = fixed(
        "filter-change-not-applied",
        "6.2",
        "KVM: x86/pmu: Force reprogramming of all counters on PMU filter change",
        "A new filter has no effect on a counter until the guest reprograms it.",
    );
    HOST_SETS_RESERVED_STATUS = fixed(
        "host-can-set-reserved-status",
        "6.5",
        "KVM: x86/pmu: Reject userspace attempts to set reserved GLOBAL_STATUS bits",
        "KVM_SET_MSRS stores status bits that the guest cannot clear.",
    );
    CAPABILITIES_CHANGE_AFTER_RUN = fixed(
        "perf-capabilities-mutable-after-run",
        "6.4",
        "KVM: x86: Disallow writes to immutable feature MSRs after KVM_RUN",
        "The host can change IA32_PERF_CAPABILITIES under a guest that has run.",
    );
    LBR_OUTLIVES_PMU = fixed(
        "lbr-kept-at-version-zero",
        "6.4",
        "KVM: x86/pmu: Zero out LBR capabilities during PMU refresh",
        "The LBR stays within the guest's reach when a later KVM_SET_CPUID2 takes the PMU away.",
    );
    CAPABILITIES_WITHOUT_PDCM = fixed(
        "perf-capabilities-not-restorable",
        "6.13",
        "KVM: x86: Reject userspace attempts to access PERF_CAPABILITIES w/o PDCM",
        "A vCPU without PDCM has an IA32_PERF_CAPABILITIES that the host can read and write.",
    );
    STALE_STATE_AFTER_CPUID = fixed(
        "stale-state-after-cpuid-change",
        "6.8",
        "KVM: x86/pmu: Reset the PMU, i.e. stop counters, before refreshing",
        "A change of CPUID leaves the old PMU's state in place.",
    );
    WRITE_CAUSES_OVERFLOW = fixed(
        "write-running-false-overflow",
        "6.8",
        "KVM: x86/pmu: Track emulated counter events instead of previous counter",
        "A write to a running counter is stored minus the live count, and the emulated WRMSR then looks like a wrap.",
    );
    AMD_HIGH_EVENT_BITS_FAULT = fixed(
        "amd-evtsel-high-nibble-gp",
        "5.16",
        "KVM: x86/pmu: Fix reserved bits for AMD PerfEvtSeln register",
        "Bits 35 to 32 of an event selector, the top of a 12-bit event number, raise #GP.",
    );
    AMD_RESERVED_BITS_FAULT = fixed(
        "amd-evtsel-reserved-gp",
        "5.18",
        "KVM: x86/svm: Clear reserved bits written to PerfEvtSeln MSRs",
        "A reserved bit of an event selector raises #GP, which AMD's parts never do.",
    );
    AMD_HIGH_EVENT_BITS_DROPPED = fixed(
        "amd-event-high-nibble-dropped",
        "5.17",
        "KVM: x86/pmu: Don't truncate the PerfEvtSeln MSR when creating a perf event",
        "The host's event gets only the low 8 bits of the event number.",
    );
    ZEN_EVENT_REMAPPED = fixed(
        "zen-event-remapped",
        "5.18",
        "KVM: x86/svm: Account for family 17h event renumberings in amd_pmc_perf_hw_id",
        "Event 0xD1 goes through a table for older families, and counts stalls of the back end.",
    );
    FILTER_COMPARE_TRUNCATED = fixed(
        "filter-compare-truncated",
        "5.18",
        "kvm: x86/pmu: Fix the compare function used by the pmu event filter",
        "A filter's entry also matches the events that differ from it in the top four bits of their number.",
    );
    AMD_MSRS_NOT_LISTED = fixed(
        "amd-pmu-msrs-not-in-save-list",
        "5.15",
        "kvm: x86: Add AMD PMU MSRs to msrs_to_save_all[]",
        "KVM_GET_MSR_INDEX_LIST lacks AMD's counters, so a VMM restores them as zero.",
    );
    AMD_LEAF_0XA_NOT_ZERO = fixed(
        "amd-leaf-0xa-nonzero",
        "5.14",
        "KVM: x86/pmu: Clear anythread deprecated bit when 0xa leaf is unsupported on the SVM",
        "KVM_GET_SUPPORTED_CPUID has EDX bit 15 set in leaf 0xA on AMD.",
    );
    AMD_LVTPC_MASKED = fixed(
        "amd-lvtpc-masked-on-pmi",
        "6.9",
        "KVM: x86/pmu: Do not mask LVTPC when handling a PMI on AMD platforms",
        "Delivering the PMI masks LVTPC as on Intel, and a driver for AMD never unmasks it.",
    );
    AMD_TAKES_INTEL_GLOBALS = fixed(
        "amd-accepts-intel-global-msrs",
        "6.12.112",
        "KVM: x86/pmu: Move Intel PMU global MSRs to intel_is_valid_msr()",
        "A guest with PerfMonV2 reaches its global registers at Intel's addresses too.",
    );

    QEMU_PMU_OFF_IGNORED = in_qemu(
        "qemu-amd-pmu-off-ignored",
        "target/i386/kvm: set KVM_PMU_CAP_DISABLE if \"-pmu\" is configured",
        "pmu=off only hides leaf 0xA, which means nothing on AMD, so the counters still work.",
    );
    QEMU_CLEARS_MISC_ENABLE = in_qemu(
        "qemu-misc-enable-cleared",
        "i386: Disable BTS",
        "At reset QEMU 10 overwrites IA32_MISC_ENABLE, so it denies the PMU and offers the branch store and PEBS.",
    );
    QEMU_LOSES_AMD_REGISTERS = in_qemu(
        "qemu-amd-pmu-not-migrated",
        "target/i386/kvm: reset AMD PMU registers during VM reset",
        "QEMU 10.0 neither saves nor restores AMD's PMU registers, so a migrated guest finds them as after reset.",
    );
    QEMU_PERFMON_V2_ALONE = in_qemu(
        "qemu-perfmonv2-without-perfctr-core",
        "target/i386: disable PerfMonV2 when PERFCORE unavailable",
        "With perfctr-core off, CPUID still has PerfMonV2.",
    );

    AMD_ABSENT_COUNTER_FAILS = open(
        "amd-unexposed-counter-hard-fails",
        Scope::AMD,
        "amd_is_valid_msr claims whole ranges of MSRs, so one whose counter the vCPU lacks fails outright: \
         the host cannot save it although it is listed, and a legacy one faults instead of reading zero.",
    );
    PERIOD_OF_ONE = open(
        "period-one-overflow-lost",
        Scope::EVERYWHERE.in_mode(PerfBased),
        "Host perf raises a period of 1 to 2 (x86_perf_event_set_period), so a counter at -1 wraps without an \
         overflow.",
    );
    RDPMC_REACHES_HOST_UNCORE = open(
        "amd-mediated-rdpmc-reads-host-uncore",
        Scope::AMD.in_mode(Mediated),
        "kvm_need_rdpmc_intercept compares only the core counters, so a guest that has all of those \
         reads the host's L3 and data-fabric counters with RDPMC.",
    );
    AMD_PRECISE_RETIRE_DROPPED = open(
        "amd-precise-retire-dropped",
        Scope::AMD,
        "amd_pmu_refresh reserves bit 43 of every event selector, also on counter 2 of family 1Ah.",
    );
    OVERFLOW_POINT_AFTER_WRITE = open(
        "write-running-wrong-period",
        Scope::EVERYWHERE.in_mode(PerfBased),
        "pmc_write_counter stores a value minus the live count and takes the next period from that, \
         so a running counter overflows at the wrong point.",
    );
    NARROW_WIDTH_IGNORED = open(
        "mediated-narrow-width-ignored",
        Scope::INTEL.in_mode(Mediated),
        "The counters' MSRs are passed through even when CPUID gives a narrower width, so they have the hardware's.",
    );
    DS_STATUS_BIT_WITHOUT_DS = open(
        "ovf-ctrl-bit62-without-ds",
        Scope::INTEL,
        "intel_pmu_refresh allows the DS buffer's status bit whether or not the guest has a debug store.",
    );
    FIXED_WRITE_TOO_WIDE = open(
        "fixed-ctr-overwide-write-no-gp",
        Scope::INTEL.in_mode(PerfBased),
        "intel_pmu_set_msr drops the bits above a fixed counter's width instead of raising #GP.",
    );
    TSX_GATE = open(
        "tsx-gate-wrong-cpuid-bits",
        Scope::INTEL,
        "intel_pmu_refresh masks CPUID.7:EBX with feature numbers, so a guest without TSX can set the TSX filters.",
    );
    VMWARE_PSEUDO_COUNTERS = open(
        "rdpmc-vmware-pseudo-counters",
        Scope::EVERYWHERE,
        "kvm_pmu_rdpmc answers VMware's indexes 0x10000 to 0x10002 with host clocks even with enable_vmware_backdoor \
         off.",
    );
    HALT_HIDES_OVERFLOW = open(
        "overflow-on-hlt-no-wake",
        Scope::EVERYWHERE.in_mode(PerfBased),
        "An overflow by HLT itself is only noticed at the next VM entry, so its PMI does not end the halt.",
    );
    REP_COUNTED_PER_CHUNK = open(
        "rep-string-counted-per-chunk",
        Scope::EVERYWHERE,
        "x86_emulate_instruction counts an unfinished REP string instruction each time that it returns to the guest.",
    );
    LBR_LOST_WHILE_STOPPED = open(
        "lbr-lost-while-stopped",
        Scope::INTEL.in_mode(PerfBased),
        "intel_pmu_cleanup releases the guest's LBR event when its thread is scheduled in with DEBUGCTL.LBR clear, \
         and the next access wipes the LBR entries that the guest had stopped or frozen.",
    );
    LBR_LOST_BEHIND_GAP = open(
        "lbr-lost-behind-empty-record",
        Scope::INTEL.in_mode(PerfBased),
        "KVM leaves the guest's LBR entries to host perf, whose intel_pmu_lbr_save takes them for a call stack \
         and stops at the first with no source. The rest are zeroed when the vCPU's thread is scheduled in.",
    );
    LBR_OF_ENDED_THREAD = open(
        "lbr-leaks-from-ended-thread",
        Scope::INTEL.in_mode(PerfBased),
        "__intel_pmu_lbr_restore does not update last_task_ctx, and a thread that exits is never saved. The vCPU that \
         ran before it is then taken to be still loaded, and reads the other guest's LBR entries.",
    );
    EMULATED_BRANCH_NOT_RECORDED = open(
        "lbr-misses-emulated-branches",
        Scope::INTEL.in_mode(PerfBased),
        "x86_emulate_instruction counts an emulated branch, but nothing adds it to the LBR.",
    );
    NESTED_EMULATION_REFUSED = open(
        "nested-vmx-emulation-raises-ud",
        Scope::INTEL,
        "vmx_check_intercept knows neither RDPMC, RDMSR nor WRMSR, so emulating one for L2 ends in #UD.",
    );
    NESTED_RDPMC_EXIT_BEFORE_FAULT = open(
        "nested-svm-rdpmc-exit-before-gp",
        Scope::AMD,
        "nested_svm_intercept hands on an RDPMC exit without checking the index, \
         which the CPU checks only against its own counters.",
    );
    NESTED_GLOBAL_CTRL_STALE = open(
        "nested-vmx-global-ctrl-stale",
        Scope::INTEL.in_mode(Mediated),
        "intel_pmu_write_global_ctrl writes only the current VMCS and no nested transition copies the field, so each \
         level runs with the PERF_GLOBAL_CTRL that it last had itself. L2 starts with zero.",
    );

    FREEZE_ON_PMI_REFUSED = deliberate(
        "freeze-on-pmi-refused",
        Scope::INTEL,
        "vmx_get_supported_debugctl leaves out FREEZE_PERFMON_ON_PMI, which comes with version 2 and PDCM.",
    );
    PEBS_NEEDS_SAME_COUNTER = deliberate(
        "pebs-off-when-cross-mapped",
        Scope::INTEL.in_mode(PerfBased),
        "intel_guest_get_msrs stops a PEBS counter that host perf has put on a hardware counter with another index.",
    );
    NO_PEBS_FOR_EMULATION = deliberate(
        "pebs-misses-emulated-events",
        Scope::INTEL.in_mode(PerfBased),
        "__kvm_perf_overflow writes no PEBS record for an overflow by an emulated instruction.",
    );
    EMULATION_IGNORES_COUNTER_MASK = deliberate(
        "emulated-events-ignore-cmask",
        Scope::EVERYWHERE,
        "pmc_is_event_match ignores the counter mask, invert and edge for the instructions that KVM emulates.",
    );

    HOST_GUEST_ONLY_DROPPED = deliberate(
        "amd-host-guest-only-dropped",
        Scope::AMD.in_mode(PerfBased),
        "amd_pmu_refresh keeps GuestOnly and HostOnly only for the mediated PMU, so the counter counts everywhere.",
    );
}
