//! Host steps: what a payload asks its VMM to do, as data. Their results land in the result page.

use std::fmt;

use iced_x86::code_asm::*;
use pmucheck_profiles::{Encoding, Msr, Pmu};

use super::layout::Start;
use super::payload::Note;
use super::protocol::{Hypercall, PORT};
use super::runtime::{RESUME, slot};
use super::{Guest, layout};
use crate::{Shown, Slot, Value};

/// The argument of KVM_SET_PMU_EVENT_FILTER. The fields are raw, so that a case can get them wrong.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EventFilter {
    pub action: u32,
    pub flags: u32,
    pub fixed_counters: u32,
    pub entries: Vec<u64>,
}

impl EventFilter {
    pub const ALLOW: u32 = 0;
    pub const DENY: u32 = 1;
    pub const MASKED_EVENTS: u32 = 1;
    pub const MOST_ENTRIES: usize = 300;

    pub fn new(action: u32, events: impl IntoIterator<Item = Encoding>) -> Self {
        Self { action, entries: events.into_iter().map(Encoding::bits).collect(), ..Self::default() }
    }

    pub fn masked(action: u32, entries: impl IntoIterator<Item = MaskedEntry>) -> Self {
        let entries = entries.into_iter().map(MaskedEntry::bits).collect();
        Self { action, flags: Self::MASKED_EVENTS, fixed_counters: 0, entries }
    }

    pub fn with_fixed_counters(self, fixed_counters: u32) -> Self {
        Self { fixed_counters, ..self }
    }
}

/// Matches a select that has this event and whose unit mask, under `umask_mask`, equals `umask_match`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MaskedEntry {
    pub event: u16,
    pub umask_mask: u8,
    pub umask_match: u8,
    pub exclude: bool,
}

impl MaskedEntry {
    pub const EXCLUDE_BIT: u32 = 55;
    pub const MASK_SHIFT: u32 = 56;

    pub fn bits(self) -> u64 {
        Encoding::new(self.event, self.umask_match).bits()
            | u64::from(self.exclude) << Self::EXCLUDE_BIT
            | u64::from(self.umask_mask) << Self::MASK_SHIFT
    }
}

/// The accesses that KVM_X86_SET_MSR_FILTER turns into #GP. All others are allowed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MsrFilter {
    pub denied_reads: Vec<Msr>,
    pub denied_writes: Vec<Msr>,
}

/// The result of an ioctl, by Linux's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub u64);

impl Errno {
    pub const NONE: Self = Self(0);
    pub const TOO_BIG: Self = Self(7);
    pub const INVALID: Self = Self(22);
    const SHOWN: Shown =
        Shown::Named(&[(Self::NONE.0, "success"), (Self::TOO_BIG.0, "E2BIG"), (Self::INVALID.0, "EINVAL")]);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerVm {
    Same,
    /// A VM of its own, which maps the same memory.
    Other,
}

/// A further vCPU with the same CPUID. It runs only while the first waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub start: Start,
    pub vm: PeerVm,
}

/// A step acts on the vCPU that asks for it, and on that vCPU's VM.
#[derive(Clone, Debug)]
pub enum Step {
    /// Only an exit to user space.
    Nothing,
    GetMsr {
        msr: Msr,
        accepted: Slot,
        value: Slot,
    },
    SetMsr {
        msr: Msr,
        value: u64,
        accepted: Slot,
    },
    IsMsrListed {
        msr: Msr,
        listed: Slot,
    },
    SetCpuid {
        pmu: Box<Pmu>,
        accepted: Slot,
    },
    DisablePmu {
        errno: Slot,
    },
    SetEventFilter {
        filter: EventFilter,
        errno: Slot,
    },
    /// Resumes the vCPU first, then sets the filter, then writes 1 to `done`.
    SetEventFilterWhileRunning {
        filter: EventFilter,
        done: Slot,
    },
    SetMsrFilter(MsrFilter),
    /// Moves the vCPU into a new VM, with the PMU registers that KVM lists and those in `unlisted`.
    /// `refused` receives the address of a register that could be saved and not restored.
    Migrate {
        unlisted: Vec<Msr>,
        refused: Slot,
    },
    MoveToOtherCpu,
    /// Runs a peer until it yields.
    Run(Peer),
    /// Ends a peer's host thread.
    End(Peer),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Nothing => write!(f, "an exit to user space"),
            Self::GetMsr { msr, .. } => write!(f, "KVM_GET_MSRS of {msr}"),
            Self::SetMsr { msr, value, .. } => write!(f, "KVM_SET_MSRS of {msr} = {value:#x}"),
            Self::IsMsrListed { msr, .. } => write!(f, "whether KVM_GET_MSR_INDEX_LIST has {msr}"),
            Self::SetCpuid { .. } => write!(f, "KVM_SET_CPUID2"),
            Self::DisablePmu { .. } => write!(f, "KVM_ENABLE_CAP of KVM_PMU_CAP_DISABLE"),
            Self::SetEventFilter { filter, .. } | Self::SetEventFilterWhileRunning { filter, .. } => {
                let EventFilter { action, flags, fixed_counters, entries } = filter;
                write!(
                    f,
                    "KVM_SET_PMU_EVENT_FILTER with action {action}, flags {flags:#x}, fixed bitmap {fixed_counters:#x}"
                )?;
                write!(f, " and {} entries {:x?}", entries.len(), &entries[entries.len().saturating_sub(4)..])
            }
            Self::SetMsrFilter(_) => write!(f, "KVM_X86_SET_MSR_FILTER"),
            Self::Migrate { .. } => write!(f, "save, and restore into a new VM"),
            Self::MoveToOtherCpu => write!(f, "a move to another host CPU"),
            Self::End(peer) => write!(f, "the end of the vCPU that starts at {:#x}", peer.start.rip),
            Self::Run(peer) => write!(f, "a turn of the vCPU that starts at {:#x}", peer.start.rip),
        }
    }
}

/// The host's part in a payload.
#[derive(Clone, Debug, Default)]
pub struct Script {
    /// Whether the VM is created with KVM_PMU_CAP_DISABLE.
    pub disable_pmu: bool,
    /// Carried out before the vCPU first runs.
    pub early_steps: Vec<Step>,
    /// Carried out when the guest calls for them by index.
    pub steps: Vec<Step>,
    pub peers: u8,
}

/// Which payloads may follow each other in one VM, each on a vCPU of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Those that set nothing for the whole VM.
    Plain,
    /// Those that set only event filters, the first before they run, so that none sees what another left.
    OwnFilter,
}

impl Script {
    /// `None` if the payload needs a VM to itself.
    pub fn sharing(&self) -> Option<Sharing> {
        use Step::{DisablePmu, SetEventFilter, SetEventFilterWhileRunning, SetMsrFilter};
        let has = |is_such: fn(&Step) -> bool| self.early_steps.iter().chain(&self.steps).any(is_such);
        if self.disable_pmu || has(|step| matches!(step, DisablePmu { .. } | SetMsrFilter(_))) {
            None
        } else if matches!(self.early_steps.first(), Some(SetEventFilter { .. })) {
            Some(Sharing::OwnFilter)
        } else {
            let filters = has(|step| matches!(step, SetEventFilter { .. } | SetEventFilterWhileRunning { .. }));
            (!filters).then_some(Sharing::Plain)
        }
    }
}

/// Adds one host step to a payload.
pub struct Host<'g, 'a> {
    guest: &'g mut Guest<'a>,
    early: bool,
}

impl<'a> Guest<'a> {
    /// The guest exits here, and the host acts.
    pub fn host(&mut self) -> Host<'_, 'a> {
        Host { guest: self, early: false }
    }

    /// The host acts before the vCPU first runs, once CPUID and IA32_PERF_CAPABILITIES are set.
    pub fn host_before_run(&mut self) -> Host<'_, 'a> {
        Host { guest: self, early: true }
    }

    /// Has the VM created with KVM_PMU_CAP_DISABLE.
    pub fn with_pmu_disabled(&mut self) {
        (self.needs.host_steps, self.needs.pmu_disable) = (true, true);
        self.script.disable_pmu = true;
    }

    /// Appends the code of a further vCPU. It runs in turns, each started by [`Host::run`].
    pub fn peer<T>(&mut self, vm: PeerVm, body: impl FnOnce(&mut Self) -> T) -> (Peer, T) {
        self.script.peers += 1;
        let rsp_of_peer = layout::STACK + layout::STACK_SIZE * u64::from(self.script.peers);
        let (rip, result) = self.out_of_line(|g| {
            g.asm(|a| a.xor(RESUME, RESUME));
            let result = body(g);
            let done = g.here();
            g.end_turn();
            g.asm(|a| a.jmp(done));
            result
        });
        (Peer { start: Start { rip, rsp: rsp_of_peer }, vm }, result)
    }

    /// In a peer: hands back to the first vCPU.
    pub fn end_turn(&mut self) {
        self.hypercall(Hypercall::Yield);
    }

    fn hypercall(&mut self, call: Hypercall) {
        self.native_asm(|a| {
            a.mov(eax, call.encode())?;
            a.out(u32::from(PORT), eax)
        });
    }
}

impl Host<'_, '_> {
    fn step(&mut self, step: Step) {
        let guest = &mut *self.guest;
        guest.needs.host_steps = true;
        if self.early {
            guest.script.early_steps.push(step);
        } else {
            guest.note(Note::Step(guest.script.steps.len()));
            guest.hypercall(Hypercall::Step(guest.script.steps.len() as u32));
            guest.script.steps.push(step);
        }
    }

    /// Adds a step that has one result, which is named after it.
    fn step_with_result(&mut self, shown: Shown, step: impl FnOnce(Slot) -> Step) -> Value {
        let result = self.guest.variable("", shown);
        let step = step(result.slot());
        let result = result.named(&step);
        self.step(step);
        result
    }

    pub fn exit(mut self) {
        self.step(Step::Nothing);
    }

    /// Returns whether the read was accepted, and the value.
    pub fn get_msr(mut self, msr: Msr) -> (Value, Value) {
        let value = self.guest.variable("", Shown::Bits(msr.layout()));
        let accepted =
            self.step_with_result(Shown::ACCEPTED, |accepted| Step::GetMsr { msr, accepted, value: value.slot() });
        let value = value.named(accepted.name());
        (accepted, value)
    }

    /// Returns whether the write was accepted.
    pub fn set_msr(mut self, msr: Msr, value: impl Into<u64>) -> Value {
        self.step_with_result(Shown::ACCEPTED, |accepted| Step::SetMsr { msr, value: value.into(), accepted })
    }

    pub fn is_msr_listed(mut self, msr: Msr) -> Value {
        self.step_with_result(Shown::YES_OR_NO, |listed| Step::IsMsrListed { msr, listed })
    }

    /// Returns whether the change was accepted. IA32_PERF_CAPABILITIES is not written.
    pub fn set_cpuid(mut self, pmu: &Pmu) -> Value {
        self.step_with_result(Shown::ACCEPTED, |accepted| Step::SetCpuid { pmu: Box::new(pmu.clone()), accepted })
    }

    /// Returns an [`Errno`].
    pub fn disable_pmu(mut self) -> Value {
        self.guest.needs.pmu_disable = true;
        self.step_with_result(Errno::SHOWN, |errno| Step::DisablePmu { errno })
    }

    /// Returns an [`Errno`].
    pub fn set_event_filter(mut self, filter: EventFilter) -> Value {
        self.guest.needs.event_filter = true;
        self.guest.needs.masked_events |= filter.flags == EventFilter::MASKED_EVENTS;
        self.step_with_result(Errno::SHOWN, |errno| Step::SetEventFilter { filter, errno })
    }

    /// Sets the filter from another thread, while the guest spins without an exit until that is done.
    pub fn set_event_filter_while_running(mut self, filter: EventFilter) {
        self.guest.needs.event_filter = true;
        let done = self.step_with_result(Shown::YES_OR_NO, |done| Step::SetEventFilterWhileRunning { filter, done });
        let spin = self.guest.here();
        self.guest.native_asm(|a| {
            a.cmp(slot(done.slot()), 0)?;
            a.je(spin)
        });
    }

    pub fn set_msr_filter(mut self, filter: MsrFilter) {
        self.guest.needs.msr_filter = true;
        self.step(Step::SetMsrFilter(filter));
    }

    /// Returns the address of a register that could be saved and not restored, or zero.
    pub fn migrate(self) -> Value {
        self.migrate_with(Vec::new())
    }

    /// Like [`Self::migrate`], and takes along registers that KVM does not list.
    pub fn migrate_with(mut self, unlisted: Vec<Msr>) -> Value {
        let refused = self.step_with_result(Shown::Bits(None), |refused| Step::Migrate { unlisted, refused });
        refused.named("the MSR that was saved and then refused by KVM_SET_MSRS")
    }

    pub fn move_to_other_cpu(mut self) {
        self.guest.needs.other_cpu = true;
        self.step(Step::MoveToOtherCpu);
    }

    pub fn run(mut self, peer: Peer) {
        self.step(Step::Run(peer));
    }

    pub fn end(mut self, peer: Peer) {
        self.step(Step::End(peer));
    }
}
