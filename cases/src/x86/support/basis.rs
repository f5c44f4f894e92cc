//! Where expectations come from. Manuals are cited by section title, because the numbers move between editions.

use pmucheck_guest::Basis::{self, Architecture, Heuristic, Kvm};

pub const EVENTS: Basis = Architecture(
    "Intel SDM vol. 3B, \"Pre-defined Architectural Performance Events\"; AMD PPR, \"Core Performance Monitor Counters\"",
);
pub const ENUMERATION: Basis =
    Architecture("Intel SDM vol. 2A, CPUID leaf 0AH; AMD APM vol. 2, \"Performance Monitoring Counters\"");
pub const ABSENT_MSR: Basis = Architecture("Intel SDM vol. 2, RDMSR and WRMSR: an unimplemented address raises #GP");
pub const RESERVED_BITS: Basis = Architecture("Intel SDM vol. 2, WRMSR: setting a reserved bit raises #GP");
pub const EVENT_SELECT: Basis = Architecture(
    "Intel SDM vol. 3B, \"Architectural Performance Monitoring Version 1 Facilities\"; \
     AMD APM vol. 2, \"Core Performance Event-Select Registers\"",
);
pub const GLOBAL_REGISTERS: Basis = Architecture(
    "Intel SDM vol. 3B, \"Architectural Performance Monitoring Version 2\"; AMD PPR, PerfCntrGlobalCtl and PerfCntrGlobalStatus",
);
pub const COUNTER_WRITES: Basis = Architecture(
    "Intel SDM vol. 3B, \"Full-Width Writes to Performance Counter Registers\"; AMD APM vol. 2, \"Performance Counter MSRs\"",
);
pub const RESET: Basis = Architecture(
    "Intel SDM vol. 3A, \"Processor State After Reset\"; AMD APM vol. 2, \"Processor Initialization State\"",
);
pub const RDPMC: Basis = Architecture("Intel SDM vol. 2B and AMD APM vol. 3, RDPMC");
pub const OVERFLOW: Basis = Architecture(
    "Intel SDM vol. 3B, \"Architectural Performance Monitoring Version 1 Facilities\" (the INT flag) and \
     \"Architectural Performance Monitoring Version 2\"; AMD APM vol. 2, \"Counter Overflow\"",
);
pub const LOCAL_VECTOR_TABLE: Basis = Architecture(
    "Intel SDM vol. 3A, \"Local Vector Table\"; AMD APM vol. 2, \"Performance Monitor Counter Interrupts\"",
);
pub const FEATURE_MSRS: Basis = Architecture("Intel SDM vol. 4, IA32_PERF_CAPABILITIES and IA32_MISC_ENABLE");
pub const CORE_REGISTERS: Basis =
    Architecture("AMD APM vol. 2, \"Performance Counter MSRs\" and \"Core Performance Event-Select Registers\"");
pub const MODE_BITS: Basis = Architecture("AMD APM vol. 2, \"Core Performance Event-Select Registers\", HG_ONLY");
pub const VERSION_6: Basis = Architecture("Intel SDM vol. 3B, \"Architectural Performance Monitoring Version 6\"");
pub const EXTENDED_LEAF: Basis = Architecture("Intel SDM vol. 2A, CPUID leaf 23H");
pub const UNCORE: Basis = Architecture(
    "AMD APM vol. 2, \"Northbridge Performance Event-Select Registers\"; AMD PPR, ChL3PmcCfg and DF_PERF_CTL",
);
pub const FREEZE: Basis = Architecture("Intel SDM vol. 3B, \"Freezing LBR and Performance Counters on PMI\"");

pub const LEGACY_MSRS_READ_ZERO: Basis =
    Kvm("arch/x86/kvm/msrs.c keeps these MSRs for old guests; pmu_counters_test pins it");
pub const HIDDEN_EVENTS_COUNT: Basis = Kvm("since Linux 6.9 EBX only withdraws a guarantee; pmu_counters_test pins it");
pub const EVENT_FILTER: Basis = Kvm("api.rst, KVM_SET_PMU_EVENT_FILTER; pmu_event_filter_test");
pub const MSR_FILTER: Basis = Kvm("api.rst, KVM_X86_SET_MSR_FILTER");
pub const SAVE_AND_RESTORE: Basis = Kvm("api.rst, KVM_GET_MSR_INDEX_LIST, KVM_GET_MSRS and KVM_SET_MSRS");
pub const FEATURES_FROM_HOST: Basis = Kvm("api.rst, KVM_SET_CPUID2; vmx_pmu_caps_test");
pub const PER_VCPU: Basis = Kvm("vcpu_to_pmu and vcpu_to_lbr_desc: each vCPU has its own counters, controls and LBR");
pub const PMU_DISABLE: Basis = Kvm("api.rst, KVM_CAP_PMU_CAPABILITY");
pub const RESERVED_DROPPED: Basis =
    Kvm("kvm_pmu_set_msr and amd_pmu_set_msr drop reserved bits, as AMD's parts do without a fault");

pub const OVERCOUNT_ERRATUM: Basis = Heuristic(
    "Intel's erratum SRF7 and AMD's VMRUN add to the count at a VM exit, so the smallest of five windows is \
     compared with a control window that exits as often",
);
