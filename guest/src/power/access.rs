//! Reading and writing the Performance Monitor, and what its interrupt handler saw.

use std::fmt::Display;

use pmucheck_profiles::power::{Pmc, Spr};

use super::builder::{Guest, State};
use super::instruction::*;
use super::runtime::{ATTEMPT, CAUSE_SHIFT, FAULTED, RESULTS, SEEN_BY_HANDLER, offset, slot, vector};
use crate::{Basis, Shown, Slot, Value};

/// The interrupt that an instruction raised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Exception {
    None = 0,
    /// Of any kind: the hypervisor chooses how to pass on an emulation-assistance interrupt.
    Program = FAULTED | vector::PROGRAM,
    MonitorUnavailable = FAULTED | vector::FACILITY_UNAVAILABLE | 3 << CAUSE_SHIFT,
    BranchHistoryUnavailable = FAULTED | vector::FACILITY_UNAVAILABLE | 4 << CAUSE_SHIFT,
}

const EXCEPTIONS: Shown = Shown::Named(&[
    (Exception::None as u64, "no interrupt"),
    (Exception::Program as u64, "a program interrupt"),
    (Exception::MonitorUnavailable as u64, "facility unavailable (Performance Monitor)"),
    (Exception::BranchHistoryUnavailable as u64, "facility unavailable (branch history)"),
]);

/// An instruction that was allowed to fault.
#[must_use]
pub struct Attempt(Value);

impl Attempt {
    #[track_caller]
    pub fn expect(self, exception: Exception, basis: Basis) {
        self.0.expect_eq(exception as u64, basis);
    }

    /// Expects an interrupt of any kind.
    #[track_caller]
    pub fn expect_refused(self, basis: Basis) {
        self.0.masked(FAULTED).shown_as(Shown::Named(&[(0, "no interrupt"), (1, "an interrupt")])).expect_eq(1, basis);
    }
}

/// The Performance Monitor interrupts of a stretch of code. The registers are as the last handler found them.
pub struct Interrupt {
    pub count: Value,
    pub mmcr0: Value,
    pub mmcr1: Value,
    pub siar: Value,
}

impl Guest {
    /// The number under which the present state reaches `spr`.
    fn number(&self, spr: Spr) -> u16 {
        if self.state == State::Problem { spr.unprivileged().number } else { spr.number }
    }

    /// Writes a register, and waits for the write to take effect.
    pub fn write(&mut self, spr: Spr, value: impl Into<u64>) {
        let value = match (value.into(), self.fault.filter(|fault| fault.spr == spr)) {
            (value, None) => value,
            (value, Some(fault)) if fault.set => value | fault.mask,
            (value, Some(fault)) => value & !fault.mask,
        };
        self.load(R3, value);
        self.asm(&[mtspr(self.number(spr), R3), ISYNC]);
    }

    pub fn read(&mut self, spr: Spr) -> Value {
        self.asm(&[mfspr(R3, self.number(spr))]);
        self.observe(R3, spr.name, Shown::Bits(spr.layout))
    }

    pub fn read_counter(&mut self, pmc: Pmc) -> Value {
        self.read(pmc.spr()).shown_as(Shown::Count).about(pmc.counter())
    }

    /// Entry 0 is the newest.
    pub fn read_branch_history(&mut self, entry: u16) -> Value {
        self.asm(&[mfbhrbe(R3, entry)]);
        self.observe(R3, format!("branch history entry {entry}"), Shown::Bits(None))
    }

    /// Runs one instruction, and goes on after it if it faults.
    pub fn attempt(&mut self, name: impl Display, instruction: Instruction) -> Attempt {
        let exception = self.observer.observe(name, EXCEPTIONS);
        self.asm(&[addi(ATTEMPT, RESULTS, offset(exception.slot())), instruction, li(ATTEMPT, 0)]);
        Attempt(exception)
    }

    /// Tries to read `spr` under exactly the number that it holds.
    pub fn try_read(&mut self, spr: Spr) -> Attempt {
        self.attempt(format!("reading {} (SPR {})", spr.name, spr.number), mfspr(R3, spr.number))
    }

    pub fn try_write(&mut self, spr: Spr, value: u64) -> Attempt {
        self.load(R3, value);
        self.attempt(format!("writing {} (SPR {})", spr.name, spr.number), mtspr(spr.number, R3))
    }

    /// Runs `body` and reports its Performance Monitor interrupts. Their handler clears PMAO and nothing else.
    pub fn interrupts_in(&mut self, body: impl FnOnce(&mut Self)) -> Interrupt {
        self.asm(&[li(R3, 0)]);
        for slot in slot::INTERRUPTS.0..slot::RESERVED {
            self.asm(&[std(R3, offset(Slot(slot)), RESULTS)]);
        }
        body(self);
        let count = self.copy(slot::INTERRUPTS, "the number of interrupts", Shown::Count);
        let [mmcr0, mmcr1, siar] = std::array::from_fn(|index| {
            let spr = SEEN_BY_HANDLER[index];
            self.copy(
                Slot(slot::SEEN.0 + index as u32),
                format!("{} in the handler", spr.name),
                Shown::Bits(spr.layout),
            )
        });
        Interrupt { count, mmcr0, mmcr1, siar }
    }

    fn copy(&mut self, slot: Slot, name: impl Display, shown: Shown) -> Value {
        self.asm(&[ld(R3, offset(slot), RESULTS)]);
        self.observe(R3, name, shown)
    }
}
