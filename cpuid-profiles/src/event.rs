//! The architectural events: the 13 of the Intel SDM (vol. 3B, "Pre-defined Architectural Performance Events"), and
//! those that a profile defines.

use std::fmt;

use crate::registers::{AmdEventSelect, EventSelect};
use crate::{Counter, Vendor};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    CoreCycles,
    Instructions,
    ReferenceCycles,
    LlcReferences,
    LlcMisses,
    Branches,
    BranchMisses,
    TopdownSlots,
    TopdownBackendBound,
    TopdownBadSpeculation,
    TopdownFrontendBound,
    TopdownRetiring,
    LbrInserts,
    /// One that a profile defines.
    Defined(&'static Description),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Description {
    /// Its bit in CPUID.0xA:EBX and CPUID.0x23.3:EAX.
    pub bit: u8,
    pub name: &'static str,
    /// Intel's encoding.
    pub encoding: Encoding,
    pub fixed_counter: Option<u8>,
    pub expect: Expect,
}

/// What an event must count. Its `Display` is the phrase that a profile has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum Expect {
    /// One for each instruction, or for each branch.
    #[strum(to_string = "exact {0}")]
    Exact(Event),
    #[strum(to_string = "at least instructions")]
    AtLeastInstructions,
    #[strum(to_string = "above zero")]
    AboveZero,
    #[strum(to_string = "rises with {0}")]
    RisesWith(Workload),
    #[strum(to_string = "equals {0}")]
    Equals(Event),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Workload {
    CacheMisses,
    Mispredicts,
    TakenBranches,
    /// Branches that an LBR records. Only the `lbr` cases have them.
    LbrRecording,
}

/// An event number and unit mask. Only AMD has event numbers of more than 8 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding {
    pub event: u16,
    pub umask: u8,
}

impl Encoding {
    /// Zen's retired conditional branches, by which record-and-replay debuggers measure progress.
    pub const AMD_CONDITIONAL_BRANCHES: Self = Self::new(0xd1, 0);

    pub const fn new(event: u16, umask: u8) -> Self {
        Self { event, umask }
    }

    /// The event number and unit mask in a value of an event selector.
    pub fn in_select(vendor: Vendor, select: u64) -> Self {
        let select = AmdEventSelect::from_bits(select);
        let high = if vendor == Vendor::Amd { select.event_high() } else { 0 };
        Self::new(u16::from_le_bytes([select.event(), high]), select.umask())
    }

    /// The encoding in its place in an event selector, and in an entry of KVM's event filter.
    pub const fn bits(self) -> u64 {
        let select = AmdEventSelect::new().with_event(self.event as u8).with_umask(self.umask);
        select.with_event_high((self.event >> 8) as u8).into_bits()
    }
}

impl EventSelect {
    /// An enabled event selector that counts `encoding` in every ring, on either vendor.
    pub fn counting(encoding: Encoding) -> Self {
        Self::from_bits(encoding.bits()).with_enable(true).with_os(true).with_user(true)
    }
}

/// The built-in events in the order of their bits.
static BUILT_IN: [(Event, Description); Event::COUNT as usize] = {
    use {Event::*, Expect::*, Workload::*};
    const fn row(
        event: Event,
        name: &'static str,
        (number, umask): (u16, u8),
        fixed_counter: Option<u8>,
        expect: Expect,
    ) -> (Event, Description) {
        (event, Description { bit: event.bit(), name, encoding: Encoding::new(number, umask), fixed_counter, expect })
    }
    [
        row(CoreCycles, "core_cycles", (0x3c, 0x00), Some(1), AboveZero),
        row(Instructions, "instructions", (0xc0, 0x00), Some(0), Exact(Instructions)),
        row(ReferenceCycles, "reference_cycles", (0x3c, 0x01), Some(2), AboveZero),
        row(LlcReferences, "llc_references", (0x2e, 0x4f), None, RisesWith(CacheMisses)),
        row(LlcMisses, "llc_misses", (0x2e, 0x41), None, RisesWith(CacheMisses)),
        row(Branches, "branches", (0xc4, 0x00), None, Exact(Branches)),
        row(BranchMisses, "branch_misses", (0xc5, 0x00), None, RisesWith(Mispredicts)),
        row(TopdownSlots, "topdown_slots", (0xa4, 0x01), Some(3), AtLeastInstructions),
        row(TopdownBackendBound, "topdown_backend_bound", (0xa4, 0x02), None, RisesWith(CacheMisses)),
        row(TopdownBadSpeculation, "topdown_bad_speculation", (0x73, 0x00), Some(4), RisesWith(Mispredicts)),
        row(TopdownFrontendBound, "topdown_frontend_bound", (0x9c, 0x01), Some(5), AboveZero),
        row(TopdownRetiring, "topdown_retiring", (0xc2, 0x02), Some(6), AtLeastInstructions),
        row(LbrInserts, "lbr_inserts", (0xe4, 0x01), None, RisesWith(LbrRecording)),
    ]
};

impl Event {
    /// How many events are built in.
    pub const COUNT: u8 = 13;

    /// The built-in events. [`crate::Pmu::known_events`] adds those of a profile.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        BUILT_IN.iter().map(|(event, _)| *event)
    }

    #[inline]
    pub const fn bit(self) -> u8 {
        match self {
            Self::CoreCycles => 0,
            Self::Instructions => 1,
            Self::ReferenceCycles => 2,
            Self::LlcReferences => 3,
            Self::LlcMisses => 4,
            Self::Branches => 5,
            Self::BranchMisses => 6,
            Self::TopdownSlots => 7,
            Self::TopdownBackendBound => 8,
            Self::TopdownBadSpeculation => 9,
            Self::TopdownFrontendBound => 10,
            Self::TopdownRetiring => 11,
            Self::LbrInserts => 12,
            Self::Defined(description) => description.bit,
        }
    }

    pub fn description(self) -> &'static Description {
        if let Self::Defined(description) = self { description } else { &BUILT_IN[usize::from(self.bit())].1 }
    }

    pub fn is_built_in(self) -> bool {
        !matches!(self, Self::Defined(_))
    }

    pub fn name(self) -> &'static str {
        self.description().name
    }

    /// What it must count, or what the event that it equals must.
    pub fn expect(self) -> Expect {
        match self.description().expect {
            Expect::Equals(other) => other.expect(),
            expect => expect,
        }
    }

    /// Instructions or branches, if it counts exactly those.
    pub fn counts_exactly(self) -> Option<Self> {
        if let Expect::Exact(retired) = self.description().expect { Some(retired) } else { None }
    }

    /// AMD has no architectural events, but four numbers have kept their meaning in every family since K8. Zen 4 adds
    /// cycles at the P0 frequency, which Linux takes for reference cycles (`amd_zen4_perfmon_event_map`).
    pub fn encoding(self, vendor: Vendor) -> Option<Encoding> {
        Some(match (vendor, self) {
            (Vendor::Intel, _) => self.description().encoding,
            (Vendor::Amd, Self::CoreCycles) => Encoding::new(0x76, 0x00),
            (Vendor::Amd, Self::Instructions) => Encoding::new(0xc0, 0x00),
            (Vendor::Amd, Self::ReferenceCycles) => Encoding::new(0x120, 0x01),
            (Vendor::Amd, Self::Branches) => Encoding::new(0xc2, 0x00),
            (Vendor::Amd, Self::BranchMisses) => Encoding::new(0xc3, 0x00),
            (Vendor::Amd, _) => return None,
        })
    }

    /// The fixed counter that counts this event, on a CPU that has that counter.
    pub fn fixed_counter(self) -> Option<Counter> {
        self.description().fixed_counter.map(Counter::Fixed)
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A set of events as CPUID has it, with the bit order of CPUID.0xA:EBX.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct EventSet(pub u32);

impl EventSet {
    pub fn contains(self, event: Event) -> bool {
        self.0 >> event.bit() & 1 == 1
    }
}

impl FromIterator<Event> for EventSet {
    fn from_iter<I: IntoIterator<Item = Event>>(events: I) -> Self {
        Self(events.into_iter().fold(0, |bits, event| bits | 1 << event.bit()))
    }
}

/// The events that a PMU enumerates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AvailableEvents {
    pub set: EventSet,
    pub(crate) defined: &'static [Event],
}

impl AvailableEvents {
    pub fn contains(self, event: Event) -> bool {
        self.set.contains(event)
    }

    /// Those of them that are built in or defined.
    pub fn iter(self) -> impl Iterator<Item = Event> + Clone {
        Event::all().chain(self.defined.iter().copied()).filter(move |&event| self.contains(event))
    }
}
