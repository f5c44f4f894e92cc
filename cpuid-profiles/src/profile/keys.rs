//! The keys of an x86 profile: one table, from which profiles are read, written and compared.

use std::sync::LazyLock;

use crate::cpuid::{ArchLbrEax, ArchLbrEbx, ArchLbrEcx};
use crate::registers::PerfCapabilities;
use crate::{
    Event, EventSet, ExtendedLeaf, Field, Layout, Lbr, LegacyLbr, Msr, Pmu, Signature, Vendor, low_bits, set_bits,
};

/// How a value is written, and the most that it may be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Flag,
    Number(u64),
    Hex(u64),
    Events,
}

pub struct Key {
    pub name: &'static str,
    pub kind: Kind,
    /// Where the value lies in the word that `word` and `set_word` reach.
    field: Field,
    word: fn(&Pmu) -> Option<u64>,
    set_word: fn(&mut Pmu, u64),
}

pub struct Section {
    pub name: &'static str,
    pub vendor: Option<Vendor>,
    /// Gives a PMU the part that this section describes, with nothing in it yet.
    pub add: fn(&mut Pmu),
    pub keys: Vec<Key>,
}

impl Key {
    /// `None` if the PMU lacks the part that this key belongs to.
    pub fn get(&self, pmu: &Pmu) -> Option<u64> {
        (self.word)(pmu).map(|word| self.field.of(word))
    }

    pub fn set(&self, pmu: &mut Pmu, value: u64) {
        let word = (self.word)(pmu).unwrap_or_default();
        (self.set_word)(pmu, self.field.with(word, value));
    }
}

impl Kind {
    /// The value as TOML.
    pub fn show(self, value: u64) -> String {
        let event = |bit| Event::all().nth(usize::from(bit)).map_or(format!("{bit}"), |event| format!("\"{event}\""));
        match self {
            Self::Flag => (value != 0).to_string(),
            Self::Number(_) => value.to_string(),
            Self::Hex(_) => format!("{value:#x}"),
            Self::Events => format!("[{}]", set_bits(value).map(event).collect::<Vec<_>>().join(", ")),
        }
    }
}

/// A value of a profile as a plain number.
trait Word: Copy {
    fn get(self) -> u64;
    fn from_word(word: u64) -> Self;
}

macro_rules! words {
    ($($kind:ty: $get:expr, $from:expr;)*) => {$(
        impl Word for $kind {
            fn get(self) -> u64 { ($get)(self) }
            fn from_word(word: u64) -> Self { ($from)(word) }
        }
    )*};
}

words! {
    bool: u64::from, |word| word != 0;
    u8: u64::from, |word| word as u8;
    u32: u64::from, |word| word as u32;
    EventSet: |set: EventSet| set.0.into(), |word| EventSet(word as u32);
    Msr: |msr: Msr| msr.0.into(), |word| Msr(word as u32);
    Option<Msr>: |msr: Option<Msr>| msr.map_or(0, Word::get), |word| (word != 0).then(|| Msr::from_word(word));
    PerfCapabilities: u64::from, PerfCapabilities::from_bits;
}

const fn key(name: &'static str, kind: Kind, word: fn(&Pmu) -> Option<u64>, set_word: fn(&mut Pmu, u64)) -> Key {
    Key { name, kind, field: Field { name, lowest_bit: 0, width: 64 }, word, set_word }
}

/// A key for a field of the PMU, or of the part of it that a pattern picks out.
macro_rules! key {
    ($name:literal, $kind:expr, $($path:ident).+) => {
        key($name, $kind, |pmu| Some(pmu.$($path).+.get()), |pmu, word| pmu.$($path).+ = Word::from_word(word))
    };
    ($name:literal, $kind:expr, $part:ident: $pattern:pat => $value:ident) => {
        key(
            $name,
            $kind,
            |pmu| if let Some($pattern) = pmu.$part { Some($value.get()) } else { None },
            |pmu, word| if let Some($pattern) = &mut pmu.$part { *$value = Word::from_word(word) },
        )
    };
}

/// A key for each field of the register that `whole` reaches.
fn fields(layout: Layout, whole: Key) -> impl Iterator<Item = Key> {
    layout.fields().map(move |field| {
        let kind = match field.width {
            1 => Kind::Flag,
            width if field.name.ends_with("mask") => Kind::Hex(low_bits(width.into())),
            width => Kind::Number(low_bits(width.into())),
        };
        Key { name: field.name, kind, field, ..whole }
    })
}

fn identity() -> Vec<Key> {
    fn sign(pmu: &mut Pmu, part: usize, value: u64) {
        let mut parts = [pmu.signature.family(), pmu.signature.model(), pmu.signature.stepping()];
        parts[part] = value as u32;
        pmu.signature = Signature::new(parts[0], parts[1], parts[2]);
    }
    vec![
        key("family", Kind::Hex(0x10e), |pmu| Some(pmu.signature.family().into()), |pmu, word| sign(pmu, 0, word)),
        key("model", Kind::Hex(0xff), |pmu| Some(pmu.signature.model().into()), |pmu, word| sign(pmu, 1, word)),
        key("stepping", Kind::Number(15), |pmu| Some(pmu.signature.stepping().into()), |pmu, word| sign(pmu, 2, word)),
    ]
}

static SECTIONS: LazyLock<Vec<Section>> = LazyLock::new(|| {
    use Kind::{Events, Flag, Hex, Number};
    let intel = |name, add, keys| Section { name, vendor: Some(Vendor::Intel), add, keys };
    let (word, fixed_bits) = (Hex(u32::MAX.into()), Hex(0xffff));
    let architectural_lbr = [
        (ArchLbrEax::LAYOUT, key!("eax", word, lbr: Lbr::Architectural([eax, _, _]) => eax)),
        (ArchLbrEbx::LAYOUT, key!("ebx", word, lbr: Lbr::Architectural([_, ebx, _]) => ebx)),
        (ArchLbrEcx::LAYOUT, key!("ecx", word, lbr: Lbr::Architectural([_, _, ecx]) => ecx)),
    ];
    vec![
        Section { name: "cpu", vendor: None, add: |_| (), keys: identity() },
        intel(
            "pmu",
            |_| (),
            vec![
                key!("version", Number(255), version),
                key!("general_counters", Number(32), general.count),
                key!("general_width", Number(64), general.width),
                key!("fixed_counters", Number(16), fixed.count),
                key!("fixed_width", Number(64), fixed.width),
                key!("fixed_mask", fixed_bits, fixed_mask),
                key!("event_length", Number(32), event_length),
                key!("unavailable_events", Events, unavailable_events),
                key!("any_thread_deprecated", Flag, any_thread_deprecated),
                key!("debug_store", Flag, debug_store),
                key!("tsx", Flag, tsx),
            ],
        ),
        Section {
            name: "pmu",
            vendor: Some(Vendor::Amd),
            add: |pmu| pmu.general.width = crate::AmdFeatures::COUNTER_WIDTH,
            keys: vec![
                key!("version", Number(2), version),
                key!("general_counters", Number(15), general.count),
                key!("core_extension", Flag, amd.core_extension),
                key!("l3_counters", Number(6), amd.l3_counters),
                key!("fabric_counters", Number(63), amd.fabric_counters),
                key!("memory_controller_counters", Number(255), amd.memory_controller_counters),
                key!("lbr_depth", Number(63), amd.lbr_depth),
            ],
        },
        intel(
            "extended_leaf",
            |pmu| pmu.extended = Some(ExtendedLeaf::default()),
            vec![
                key!("general_mask", word, extended: ExtendedLeaf { general_mask, .. } => general_mask),
                key!("fixed_mask", fixed_bits, extended: ExtendedLeaf { fixed_mask, .. } => fixed_mask),
                key!("events", Events, extended: ExtendedLeaf { events, .. } => events),
                key!("umask2", Flag, extended: ExtendedLeaf { umask2, .. } => umask2),
                key!("equal_flag", Flag, extended: ExtendedLeaf { equal_flag, .. } => equal_flag),
                key!("slots_per_cycle", Number(255), extended: ExtendedLeaf { slots_per_cycle: slots, .. } => slots),
            ],
        ),
        intel(
            "capabilities",
            |pmu| pmu.capabilities = Some(PerfCapabilities::new()),
            fields(PerfCapabilities::LAYOUT, key!("all", word, capabilities: all => all)).collect(),
        ),
        intel(
            "legacy_lbr",
            |pmu| {
                let empty = LegacyLbr { depth: 0, from: Msr(0), to: Msr(0), info: None, mispredict_in_source: false };
                pmu.lbr = Some(Lbr::Legacy(empty));
            },
            vec![
                key!("depth", Number(32), lbr: Lbr::Legacy(LegacyLbr { depth, .. }) => depth),
                key!("from", Hex(0x1fff), lbr: Lbr::Legacy(LegacyLbr { from, .. }) => from),
                key!("to", Hex(0x1fff), lbr: Lbr::Legacy(LegacyLbr { to, .. }) => to),
                key!("info", Hex(0x1fff), lbr: Lbr::Legacy(LegacyLbr { info, .. }) => info),
                key!("mispredict_in_source", Flag, lbr: Lbr::Legacy(LegacyLbr { mispredict_in_source: on, .. }) => on),
            ],
        ),
        intel(
            "architectural_lbr",
            |pmu| pmu.lbr = Some(Lbr::Architectural([0; 3])),
            architectural_lbr.into_iter().flat_map(|(layout, whole)| fields(layout, whole)).collect(),
        ),
    ]
});

/// The sections that a profile of `vendor` may have, in the order in which they are written.
pub fn sections(vendor: Vendor) -> impl Iterator<Item = &'static Section> + Clone {
    SECTIONS.iter().filter(move |section| section.vendor.is_none_or(|own| own == vendor))
}
