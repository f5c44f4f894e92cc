//! A small hypervisor in the payload, on VMX or on SVM.
//!
//! Its inner guest shares the payload's page tables, descriptor tables, stack, local APIC and general registers.
//! So any code that a case can write also runs there, and both levels have the same PMU.

mod outcome;
mod svm;
mod vmcs;
mod vmx;

use std::fmt::Display;

use iced_x86::code_asm::*;
pub use outcome::{Outcome, Trip};
use pmucheck_profiles::Msr;

use super::layout::{self, selector};
use super::runtime::{FAULT, RESUME};
use super::{Guest, Tally};
use crate::Basis;

const PAGE: usize = 0x1000;

const ENTRY_AND_EXIT: Basis = Basis::Architecture(
    "Intel SDM vol. 3C, \"VM Entries\" and \"VM Exits\"; AMD APM vol. 2, \"VMRUN Instruction\" and \"#VMEXIT\"",
);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// How the inner guest runs. By default it is in ring 0, and nothing that concerns the PMU makes it exit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Controls {
    pub ring3: bool,
    /// The inner guest's CR4.PCE.
    pub user_rdpmc: bool,
    pub rdpmc_exits: bool,
    /// Both for vectored interrupts and for NMIs.
    pub interrupts_exit: bool,
    pub msr_exit: Option<(Access, Msr)>,
    /// VMX only: whether a VM entry loads IA32_PERF_GLOBAL_CTRL, from [`Hypervisor::set_global_control`].
    pub entry_loads_global_control: bool,
    /// The same for a VM exit.
    pub exit_loads_global_control: bool,
}

impl Controls {
    fn cr4(self) -> u64 {
        layout::CR4 | if self.user_rdpmc { layout::CR4_PCE } else { 0 }
    }

    fn code_and_stack(self) -> [Segment; 2] {
        let (code, stack) = match self.ring3 {
            false => (selector::KERNEL_CODE, selector::KERNEL_DATA),
            true => (selector::USER_CODE, selector::USER_DATA),
        };
        [Segment::flat(code, Segment::LONG_CODE), Segment::flat(stack, Segment::DATA)]
    }
}

/// A segment register with its hidden part.
#[derive(Clone, Copy)]
struct Segment {
    selector: u16,
    /// Bits 55 to 40 of a descriptor, without those of the limit.
    attributes: u16,
    limit: u32,
    base: u64,
}

impl Segment {
    const LONG_CODE: u16 = 0xa09b;
    const DATA: u16 = 0xc093;
    const KERNEL_DATA: Self = Self::flat(selector::KERNEL_DATA, Self::DATA);

    const fn flat(selector: u16, attributes: u16) -> Self {
        Self { selector, attributes: attributes | (selector & 3) << 5, limit: u32::MAX, base: 0 }
    }
}

/// The part of an instruction stream that runs in the inner guest.
type Body<'b, 'a> = Box<dyn FnOnce(&mut Guest<'a>) + 'b>;

/// What VMX and SVM each do in their own way.
trait Extension {
    fn configure(&self, g: &mut Guest, controls: Controls);

    /// The address of the byte, and the bit in it, that makes this access exit.
    fn msr_bit(&self, access: Access, msr: Msr) -> (u64, u32);

    /// Enters the inner guest at `body`, and leaves the code of what ended its run in EAX.
    /// Returns what retires in the inner guest.
    fn round_trip<'a>(&self, g: &mut Guest<'a>, body: Body<'_, 'a>) -> Tally;

    fn outcomes(&self) -> &'static outcome::Codes;
}

pub struct Hypervisor {
    extension: Box<dyn Extension>,
    controls: Controls,
}

impl Hypervisor {
    /// Turns VMX or SVM on, and runs an empty inner guest once. The case is skipped where there is neither.
    pub fn start(g: &mut Guest) -> Self {
        g.needs_nested();
        g.needs_fresh_cpu();
        let extension: Box<dyn Extension> = match g.platform().offer.is_intel() {
            true => Box::new(vmx::Vmx::start(g)),
            false => Box::new(svm::Svm::start(g)),
        };
        let mut hypervisor = Self { extension, controls: Controls::default() };
        hypervisor.configure(g, Controls::default());
        hypervisor.run(g, |_| ());
        hypervisor
    }

    pub fn configure(&mut self, g: &mut Guest, controls: Controls) {
        // The map is changed in place, as a real hypervisor's is.
        for (access, msr) in [self.controls.msr_exit, controls.msr_exit].into_iter().flatten() {
            let (address, bit) = self.extension.msr_bit(access, msr);
            g.native_asm(|a| a.xor(byte_ptr(address), 1u32 << bit));
        }
        self.extension.configure(g, controls);
        self.controls = controls;
    }

    /// VMX only: fills the fields from which a VM entry and a VM exit may load IA32_PERF_GLOBAL_CTRL.
    pub fn set_global_control(&self, g: &mut Guest, on_entry: u64, on_exit: u64) {
        vmcs::write(g, vmcs::Field::GUEST_PERF_GLOBAL_CTRL, on_entry);
        vmcs::write(g, vmcs::Field::HOST_PERF_GLOBAL_CTRL, on_exit);
    }

    /// Runs `body` in the inner guest, with interrupts off at first, and expects it to get to its end.
    /// Returns what retires there. Tallies hold VMRUN as one instruction, and nothing else for an entry or an exit.
    pub fn run<'a>(&self, g: &mut Guest<'a>, body: impl FnOnce(&mut Guest<'a>)) -> Tally {
        let inner = self.round_trip(g, body);
        g.native_asm(|a| a.xor(FAULT, FAULT));
        self.trip(g, "the run of the inner guest").expect(Outcome::Completed, ENTRY_AND_EXIT);
        inner
    }

    /// Like [`Self::run`], for a body that may fault or exit before its end, or an entry that may fail.
    pub fn attempt<'a>(&self, g: &mut Guest<'a>, name: impl Display, body: impl FnOnce(&mut Guest<'a>)) -> Trip {
        self.round_trip(g, |g| drop(g.attempt("", body)));
        g.native_asm(|a| a.xor(RESUME, RESUME));
        self.trip(g, name)
    }

    fn round_trip<'a>(&self, g: &mut Guest<'a>, body: impl FnOnce(&mut Guest<'a>)) -> Tally {
        g.with_emulation(false, |g| self.extension.round_trip(g, Box::new(body)))
    }

    /// An inner guest that got to its end gives the fault that it took on the way, if any.
    fn trip(&self, g: &mut Guest, name: impl Display) -> Trip {
        let codes = self.extension.outcomes();
        g.native_asm(|a| {
            a.cmp(eax, codes.call as u32)?;
            a.cmove(rax, FAULT)
        });
        Trip { value: g.observe(rax, name, codes.shown), codes }
    }
}

/// Appends an instruction that enters or leaves the inner guest, and tallies it as an exit that retires `instructions`.
fn transition(g: &mut Guest, instructions: u64, write: fn(&mut CodeAssembler) -> Result<(), IcedError>) {
    let before = g.tally();
    g.native_asm(write);
    g.code.tally = before + Tally { instructions, branches: 0, exits: 1 };
}
