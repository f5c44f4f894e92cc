//! The core PMU's registers (Intel SDM vol. 3B, "Performance Monitoring"; AMD APM vol. 2, 13.2).

use crate::Counter;

register! {
    /// IA32_PERFEVTSELx. Bits 31:0 mean the same in AMD's PerfEvtSel, except 19 and 21.
    EventSelect(u64) {
        event: u8 = 8,
        umask: u8 = 8,
        user: bool = 1,
        os: bool = 1,
        edge: bool = 1,
        pin_control: bool = 1,
        interrupt: bool = 1,
        any_thread: bool = 1,
        enable: bool = 1,
        invert: bool = 1,
        counter_mask: u8 = 8,
        in_tx: bool = 1,
        in_tx_checkpointed: bool = 1,
        adaptive_record: bool = 1,
        lbr_logging: bool = 1,
        equal: bool = 1,
        rdpmc_user_disable: bool = 1,
        __: u8 = 2,
        umask2: u8 = 8,
        __: u16 = 16,
    }
}

register! {
    /// AMD's core PerfEvtSel.
    AmdEventSelect(u64) {
        event: u8 = 8,
        umask: u8 = 8,
        user: bool = 1,
        os: bool = 1,
        edge: bool = 1,
        __: u8 = 1,
        interrupt: bool = 1,
        __: u8 = 1,
        enable: bool = 1,
        invert: bool = 1,
        counter_mask: u8 = 8,
        event_high: u8 = 4 in event,
        __: u8 = 4,
        guest_only: bool = 1,
        host_only: bool = 1,
        __: u8 = 1,
        /// Family 1Ah, counter 2 only.
        precise_retire: bool = 1,
        __: u32 = 20,
    }
}

register! {
    /// One fixed counter's four bits in IA32_FIXED_CTR_CTRL.
    FixedControl(u8) {
        os: bool = 1,
        user: bool = 1,
        any_thread: bool = 1,
        interrupt: bool = 1,
        __: u8 = 4,
    }
}

impl FixedControl {
    pub const COUNTING: Self = Self::new().with_os(true).with_user(true);

    /// These bits, moved to the field of fixed counter `index`.
    pub const fn at(self, index: u8) -> u64 {
        (self.into_bits() as u64) << (4 * index)
    }

    /// The field of fixed counter `index` in a value of IA32_FIXED_CTR_CTRL.
    pub const fn of(register: u64, index: u8) -> Self {
        Self::from_bits((register >> (4 * index)) as u8 & 0xf)
    }
}

register! {
    /// IA32_FIXED_CTR_CTRL. Each field is a [`FixedControl`].
    FixedCounterControl(u64) {
        fixed0: u8 = 4,
        fixed1: u8 = 4,
        fixed2: u8 = 4,
        fixed3: u8 = 4,
        fixed4: u8 = 4,
        fixed5: u8 = 4,
        fixed6: u8 = 4,
        fixed7: u8 = 4,
        __: u32 = 32,
    }
}

register! {
    /// The global control, status, status-reset, status-set and in-use registers, which share bit positions.
    Global(u64) {
        general: u32 = 32,
        fixed: u16 = 16,
        perf_metrics: bool = 1,
        __: u8 = 5,
        arch_pebs_threshold: bool = 1,
        trace_topa_pmi: bool = 1,
        __: u8 = 2,
        lbr_frozen: bool = 1,
        counters_frozen: bool = 1,
        enclave_activity: bool = 1,
        uncore_overflow: bool = 1,
        ds_buffer_overflow: bool = 1,
        condition_changed: bool = 1,
    }
}

impl Global {
    /// The bits of `counters` and no others.
    pub fn of(counters: impl IntoIterator<Item = Counter>) -> Self {
        Self::from_bits(counters.into_iter().fold(0, |bits, counter| bits | counter.global_bit()))
    }
}

register! {
    /// IA32_PERF_CAPABILITIES.
    PerfCapabilities(u64) {
        lbr_format: u8 = 6,
        pebs_trap: bool = 1,
        pebs_arch_registers: bool = 1,
        pebs_format: u8 = 4,
        smm_freeze: bool = 1,
        full_width_writes: bool = 1,
        pebs_baseline: bool = 1,
        perf_metrics: bool = 1,
        pebs_output_to_trace: bool = 1,
        pebs_timing: bool = 1,
        __: u64 = 46,
    }
}

register! {
    /// The PMU's bits in IA32_MISC_ENABLE.
    MiscEnable(u64) {
        fast_strings: bool = 1,
        __: u8 = 6,
        perfmon_available: bool = 1,
        __: u8 = 3,
        bts_unavailable: bool = 1,
        pebs_unavailable: bool = 1,
        __: u64 = 51,
    }
}

register! {
    /// IA32_DEBUGCTL.
    DebugControl(u64) {
        lbr: bool = 1,
        single_step_on_branch: bool = 1,
        __: u8 = 4,
        trace_messages: bool = 1,
        branch_trace_store: bool = 1,
        __: u8 = 3,
        freeze_lbr_on_pmi: bool = 1,
        freeze_counters_on_pmi: bool = 1,
        __: u64 = 51,
    }
}

register! {
    /// The local APIC's vector-table entry for counter overflow.
    Lvtpc(u32) {
        vector: u8 = 8,
        delivery_mode: u8 = 3,
        __: u8 = 1,
        send_pending: bool = 1,
        __: u8 = 3,
        masked: bool = 1,
        __: u16 = 15,
    }
}

impl Lvtpc {
    pub const NMI: Self = Self::new().with_delivery_mode(0b100);
}

register! {
    /// What RDPMC takes in ECX on a CPU with an architectural PMU.
    RdpmcSelector(u32) {
        index: u16 = 16,
        kind: u16 = 16,
    }
}

impl RdpmcSelector {
    pub const GENERAL: u16 = 0;
    pub const METRICS: u16 = 0x2000;
    pub const FIXED: u16 = 0x4000;
}

impl From<Counter> for RdpmcSelector {
    fn from(counter: Counter) -> Self {
        let kind = if counter.is_fixed() { Self::FIXED } else { Self::GENERAL };
        Self::new().with_kind(kind).with_index(counter.index().into())
    }
}

register! {
    /// MSR_LBR_SELECT. All but the last of these bits suppress LBR entries.
    LbrSelect(u64) {
        not_os: bool = 1,
        not_user: bool = 1,
        /// A bit for each [`BranchClass`](crate::lbr::BranchClass).
        not_classes: u8 = 7,
        call_stack: bool = 1,
        __: u64 = 54,
    }
}

register! {
    /// IA32_LBR_CTL.
    LbrControl(u64) {
        enable: bool = 1,
        os: bool = 1,
        user: bool = 1,
        call_stack: bool = 1,
        __: u16 = 12,
        /// A bit for each [`BranchClass`](crate::lbr::BranchClass).
        classes: u8 = 7,
        __: u64 = 41,
    }
}

register! {
    /// An LBR entry's third register. The legacy formats have no branch type, event counts or valid bit.
    LbrInfo(u64) {
        cycles: u16 = 16,
        __: u16 = 16,
        event_counts: u8 = 8,
        __: u16 = 16,
        branch_type: u8 = 4,
        cycles_valid: bool = 1,
        aborted: bool = 1,
        in_transaction: bool = 1,
        mispredicted: bool = 1,
    }
}
