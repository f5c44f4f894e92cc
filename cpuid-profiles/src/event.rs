//! The 13 architectural events (Intel SDM vol. 3B, "Pre-defined Architectural Performance Events").

use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use crate::registers::{AmdEventSelect, EventSelect};
use crate::{Counter, Vendor};

/// An architectural event. Its discriminant is its bit in CPUID.0xA:EBX.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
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

impl Event {
    pub const COUNT: u8 = Self::VARIANTS.len() as u8;

    pub fn all() -> impl Iterator<Item = Self> + Clone {
        Self::VARIANTS.iter().copied()
    }

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// AMD has no architectural events, but four numbers have kept their meaning in every family since K8. Zen 4 adds
    /// cycles at the P0 frequency, which Linux takes for reference cycles (`amd_zen4_perfmon_event_map`).
    pub fn encoding(self, vendor: Vendor) -> Option<Encoding> {
        let (intel, amd) = match self {
            Self::CoreCycles => ((0x3c, 0x00), Some((0x76, 0x00))),
            Self::Instructions => ((0xc0, 0x00), Some((0xc0, 0x00))),
            Self::ReferenceCycles => ((0x3c, 0x01), Some((0x120, 0x01))),
            Self::LlcReferences => ((0x2e, 0x4f), None),
            Self::LlcMisses => ((0x2e, 0x41), None),
            Self::Branches => ((0xc4, 0x00), Some((0xc2, 0x00))),
            Self::BranchMisses => ((0xc5, 0x00), Some((0xc3, 0x00))),
            Self::TopdownSlots => ((0xa4, 0x01), None),
            Self::TopdownBackendBound => ((0xa4, 0x02), None),
            Self::TopdownBadSpeculation => ((0x73, 0x00), None),
            Self::TopdownFrontendBound => ((0x9c, 0x01), None),
            Self::TopdownRetiring => ((0xc2, 0x02), None),
            Self::LbrInserts => ((0xe4, 0x01), None),
        };
        let (event, umask) = if vendor == Vendor::Intel { intel } else { amd? };
        Some(Encoding::new(event, umask))
    }

    pub fn with_encoding(vendor: Vendor, encoding: Encoding) -> Option<Self> {
        Self::all().find(|event| event.encoding(vendor) == Some(encoding))
    }

    /// The fixed counter that counts this event, on a CPU that has that counter.
    pub fn fixed_counter(self) -> Option<Counter> {
        (0..16).find(|&index| Self::of_fixed_counter(index) == Some(self)).map(Counter::Fixed)
    }

    pub fn of_fixed_counter(index: u8) -> Option<Self> {
        use Event::*;
        let events = [
            Instructions,
            CoreCycles,
            ReferenceCycles,
            TopdownSlots,
            TopdownBadSpeculation,
            TopdownFrontendBound,
            TopdownRetiring,
        ];
        events.get(usize::from(index)).copied()
    }
}

/// A set of events, with the bit order of CPUID.0xA:EBX. Bits above 12 are events that pmucheck does not know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct EventSet(pub u32);

impl EventSet {
    pub fn contains(self, event: Event) -> bool {
        self.0 >> event as u8 & 1 == 1
    }

    pub fn iter(self) -> impl Iterator<Item = Event> + Clone {
        Event::all().filter(move |&event| self.contains(event))
    }
}

impl FromIterator<Event> for EventSet {
    fn from_iter<I: IntoIterator<Item = Event>>(events: I) -> Self {
        Self(events.into_iter().fold(0, |bits, event| bits | 1 << event as u8))
    }
}
