//! What a PMU's enumeration implies for its registers, worked out once.

use pmucheck_profiles::pebs::Pebs;
use pmucheck_profiles::registers::{AmdEventSelect, DebugControl, EventSelect, FixedControl, Global};
use pmucheck_profiles::{BranchEvents, Counter, EventSet, Pmu, low_bits};

/// The general counter that has IN_TXCP on Intel, and precise retire on AMD.
const SPECIAL_COUNTER: u8 = 2;

/// Each register's field holds the bits that software may set.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    /// The counters that exist, as bits of the global registers.
    pub counters: u64,
    /// The counters that run whatever PERF_GLOBAL_CTRL says.
    pub ungated: u64,
    /// The largest value of a general and of a fixed counter.
    pub maximum: [u64; 2],
    /// The events that the general counters can count.
    pub events: EventSet,
    pub branch_events: BranchEvents,
    pub select: u64,
    /// What only counter 2's event selector has in addition.
    pub special_select: u64,
    pub fixed_control: u64,
    pub global_control: u64,
    pub status_clear: u64,
    pub status_set: u64,
    pub debug_control: u64,
    pub streamlined_freeze: bool,
    pub has_pebs: bool,
    /// None where the format is not one that this CPU can write.
    pub pebs: Option<Pebs>,
}

impl Rules {
    pub fn of(pmu: &Pmu) -> Self {
        let counters = u64::from(pmu.general_bits()) | u64::from(pmu.fixed_bits() as u16) << 32;
        let shared = Self {
            counters,
            ungated: if pmu.has_global_registers() { 0 } else { counters },
            maximum: [pmu.maximum(Counter::General(0)), pmu.maximum(Counter::Fixed(0))],
            events: pmu.events().set,
            branch_events: BranchEvents::of(pmu),
            select: low_bits(32),
            special_select: 0,
            fixed_control: 0,
            global_control: counters,
            status_clear: counters,
            status_set: counters,
            debug_control: 0,
            streamlined_freeze: false,
            has_pebs: false,
            pebs: None,
        };
        if pmu.is_intel() { shared.with_intel(pmu) } else { shared.with_amd(pmu) }
    }

    fn with_intel(self, pmu: &Pmu) -> Self {
        let capabilities = pmu.capabilities.unwrap_or_default();
        let extended = pmu.extended.unwrap_or_default();
        let has_pebs = pmu.debug_store && capabilities.pebs_format() != 0;
        let adaptive = has_pebs && capabilities.pebs_baseline();
        // Where AnyThread is deprecated, writing it is still no fault.
        let any_thread = pmu.version >= 3;
        let select = EventSelect::from_bits(self.select)
            .with_any_thread(any_thread)
            .with_in_tx(pmu.tsx)
            .with_adaptive_record(adaptive)
            .with_equal(extended.equal_flag)
            .with_umask2(if extended.umask2 { u8::MAX } else { 0 });
        let field = FixedControl::COUNTING.with_interrupt(true).with_any_thread(any_thread);
        let fixed_bits = |index| field.at(index) | FixedControl::new().with_os(adaptive).at(index) << 32;
        let control = Global::from_bits(self.counters).with_perf_metrics(capabilities.perf_metrics());
        let status = control
            .with_ds_buffer_overflow(pmu.debug_store)
            .with_uncore_overflow(pmu.version >= 3)
            .with_lbr_frozen(pmu.version >= 4)
            .with_counters_frozen(pmu.version >= 4);
        let debug_control = DebugControl::new()
            .with_lbr(true)
            .with_single_step_on_branch(true)
            .with_freeze_lbr_on_pmi(pmu.version >= 2)
            .with_freeze_counters_on_pmi(pmu.version >= 2);
        Self {
            select: select.into_bits(),
            special_select: EventSelect::new().with_in_tx_checkpointed(pmu.tsx).into_bits(),
            fixed_control: super::slots(self.counters >> 32).fold(0, |bits, index| bits | fixed_bits(index as u8)),
            global_control: control.into_bits(),
            status_clear: status.with_condition_changed(true).into_bits(),
            status_set: status.into_bits(),
            debug_control: debug_control.into_bits(),
            streamlined_freeze: pmu.version >= 4,
            has_pebs,
            pebs: pmu.pebs(),
            ..self
        }
    }

    fn with_amd(self, pmu: &Pmu) -> Self {
        let defined = AmdEventSelect::LAYOUT.defined_bits();
        Self {
            select: AmdEventSelect::from_bits(defined).with_precise_retire(false).into_bits(),
            special_select: AmdEventSelect::new().with_precise_retire(pmu.signature.family() == 0x1a).into_bits(),
            ..self
        }
    }

    pub fn has(&self, counter: Counter) -> bool {
        counter.index() < if counter.is_fixed() { 16 } else { 32 } && self.counters & counter.global_bit() != 0
    }

    pub fn maximum_of(&self, counter: Counter) -> u64 {
        self.maximum[counter.is_fixed() as usize]
    }

    pub fn select_of(&self, index: u8) -> u64 {
        self.select | if index == SPECIAL_COUNTER { self.special_select } else { 0 }
    }
}
