//! Reads and writes the sections of an x86 profile.

use std::collections::BTreeMap;

use serde::Serialize;

use super::events;
use super::sections::{Amd, Architectural, Capabilities, Cpu, Extended, Intel, Legacy};
use super::table::Table;
use super::values::rows;
use crate::cpuid::{self, ArchLbrLeaf, LeafId, Registers};
use crate::registers::PerfCapabilities;
use crate::{AmdFeatures, EventSet, ExtendedLeaf, Lbr, Pmu, Result, Vendor};

/// Bits of the PMU's leaves that no key stands for. They are kept and shown, but never offered to a guest.
pub type Uninterpreted = BTreeMap<LeafId, Registers>;

const UNINTERPRETED: &str = "uninterpreted";
/// The key in that section for the bits of IA32_PERF_CAPABILITIES.
const CAPABILITIES: &str = "perf_capabilities";
const UNAVAILABLE: &str = "unavailable_events";
const AVAILABLE: &str = "events";

pub struct Section {
    pub name: &'static str,
    /// Whether the PMU has the part that this section describes. If not, only the keys of `rows` have a meaning.
    pub is_present: bool,
    pub rows: Vec<(String, String)>,
}

/// `pmu` as the sections that a profile of `vendor` may have, in the order in which they are written.
pub fn sections(pmu: &Pmu, vendor: Vendor) -> Vec<Section> {
    fn section<T: Default + Serialize>(name: &'static str, values: Option<T>) -> Section {
        Section { name, is_present: values.is_some(), rows: rows(&values.unwrap_or_default()) }
    }
    let with_events = |mut section: Section, after: &str, key: &str, set: EventSet| {
        let place = section.rows.iter().position(|(key, _)| key == after).expect("the section has that key");
        section.rows.insert(place + 1, (key.to_owned(), events::write_list(set, pmu)));
        section
    };
    let cpu = section("cpu", Some(Cpu::of(pmu.signature)));
    let (legacy, architectural) = match pmu.lbr {
        Some(Lbr::Legacy(lbr)) => (Some(Legacy::of(lbr)), None),
        Some(Lbr::Architectural(leaf)) => (None, Some(Architectural::of(&ArchLbrLeaf::new(leaf)))),
        None => (None, None),
    };
    match vendor {
        Vendor::Amd => vec![cpu, section("pmu", Some(Amd::of(pmu)))],
        Vendor::Intel => vec![
            cpu,
            with_events(section("pmu", Some(Intel::of(pmu))), "event_length", UNAVAILABLE, pmu.unavailable_events),
            with_events(
                section("extended_leaf", pmu.extended.as_ref().map(Extended::of)),
                "fixed_mask",
                AVAILABLE,
                pmu.extended.unwrap_or_default().events,
            ),
            section("capabilities", pmu.capabilities.as_ref().map(Capabilities::of)),
            section("legacy_lbr", legacy),
            section("architectural_lbr", architectural),
        ],
    }
}

pub fn read(document: &Table, header: &[&str]) -> Result<(Pmu, Uninterpreted)> {
    let (mut pmu, cpu) = (Pmu::default(), document.table("cpu")?);
    if let Some(cpu) = &cpu {
        (pmu.vendor, pmu.signature) = (cpu.require("vendor")?, cpu.read::<Cpu>(&["vendor"])?.signature());
    }
    let names = sections(&pmu, pmu.vendor).into_iter().map(|section| section.name);
    document.allow(&header.iter().copied().chain(names).chain([events::SECTION, UNINTERPRETED]).collect::<Vec<_>>())?;
    let Some(table) = document.table("pmu")? else { refuse!("the [pmu] section is missing") };
    if document.has("legacy_lbr") && document.has("architectural_lbr") {
        return Err(document.mistake("legacy_lbr", "a CPU has legacy or architectural LBR, not both"));
    }
    pmu.defined_events = events::read(document, &pmu)?;
    pmu = read_counters(&table, pmu)?;
    if let Some(table) = document.table("extended_leaf")? {
        let leaf = ExtendedLeaf { events: events::read_list(&table, AVAILABLE, &pmu)?, ..Default::default() };
        pmu.extended = Some(table.read::<Extended>(&[AVAILABLE])?.over(leaf));
        table.require_all(&["general_mask", "fixed_mask", AVAILABLE])?;
    }
    if let Some(table) = document.table("capabilities")? {
        pmu.capabilities = Some(table.read::<Capabilities>(&[])?.over(Default::default()));
    }
    if let Some(table) = document.table("legacy_lbr")? {
        pmu.lbr = Some(Lbr::Legacy(table.read::<Legacy>(&[])?.lbr()));
        table.require_all(&["depth", "from", "to"])?;
    }
    if let Some(table) = document.table("architectural_lbr")? {
        let ArchLbrLeaf { eax, ebx, ecx } = table.read::<Architectural>(&[])?.over(Default::default());
        pmu.lbr = Some(Lbr::Architectural([eax.into(), ebx.into(), ecx.into()]));
        table.require_all(&["depth_mask"])?;
    }
    if cpu.is_none() && pmu.exists() {
        refuse!("the [cpu] section, with `vendor`, is missing");
    }
    events::check_enumerated(document, &pmu)?;
    let uninterpreted = document.table(UNINTERPRETED)?.map(|table| read_uninterpreted(&table, &mut pmu)).transpose()?;
    Ok((pmu, uninterpreted.unwrap_or_default()))
}

/// The `[pmu]` section. It must have the keys for which zero would not be what the author meant.
fn read_counters(table: &Table, mut identity: Pmu) -> Result<Pmu> {
    // AMD has no key for the width.
    identity.general.width = if identity.is_intel() { 0 } else { AmdFeatures::COUNTER_WIDTH };
    let (pmu, needed): (_, &[_]) = match identity.vendor {
        Vendor::Intel => {
            identity.unavailable_events = events::read_list(table, UNAVAILABLE, &identity)?;
            (
                table.read::<Intel>(&[UNAVAILABLE])?.over(identity),
                &["general_counters", "general_width", "event_length"],
            )
        }
        Vendor::Amd => (table.read::<Amd>(&[])?.over(identity), &["general_counters"]),
    };
    table.require_all(if pmu.exists() { needed } else { &["version"] })?;
    if pmu.fixed_bits() != 0 {
        table.require_all(&["fixed_width"])?;
    }
    Ok(pmu)
}

fn read_uninterpreted(table: &Table, pmu: &mut Pmu) -> Result<Uninterpreted> {
    const HAS_A_KEY: &str = "this sets a bit that has a key of its own; use the key";
    let names: Vec<_> = own_leaves(pmu).iter().map(LeafId::to_string).collect();
    table.allow(&[&names[..], pmu.capabilities.map(|_| CAPABILITIES.to_owned()).as_slice()].concat())?;
    let bits = table.get::<u64>(CAPABILITIES)?.unwrap_or_default();
    if bits & PerfCapabilities::LAYOUT.defined_bits() != 0 {
        return Err(table.mistake(CAPABILITIES, HAS_A_KEY));
    }
    pmu.capabilities = pmu.capabilities.map(|named| (named.into_bits() | bits).into());
    let claimed = |extra: &Uninterpreted| {
        let (leaves, raw) = (pmu.leaves(), raw_leaves(pmu, extra));
        let read = |leaf, subleaf| raw.get(&LeafId::new(leaf, subleaf)).copied().unwrap_or(leaves.read(leaf, subleaf));
        Pmu::from_cpuid(read, pmu.capabilities.unwrap_or_default())
    };
    let mut extra = Uninterpreted::new();
    let plain = claimed(&extra);
    for (id, name) in own_leaves(pmu).into_iter().zip(&names) {
        extra.extend(table.get(name)?.map(|registers| (id, registers)));
        if claimed(&extra) != plain {
            return Err(table.mistake(name, HAS_A_KEY));
        }
    }
    Ok(extra)
}

/// The leaves that are kept whole for this PMU.
pub fn own_leaves(pmu: &Pmu) -> Vec<LeafId> {
    if !pmu.is_intel() {
        return vec![cpuid::PERFMON, cpuid::AMD_FEATURES, cpuid::AMD_PERFMON];
    }
    let subleaves = pmu.extended.map_or(0..0, |_| 0..6).map(|subleaf| LeafId::new(cpuid::EXTENDED.leaf, subleaf));
    let lbr = matches!(pmu.lbr, Some(Lbr::Architectural(_))).then_some(cpuid::ARCH_LBR);
    [cpuid::PERFMON].into_iter().chain(lbr).chain(subleaves).collect()
}

pub fn raw_leaves(pmu: &Pmu, uninterpreted: &Uninterpreted) -> BTreeMap<LeafId, Registers> {
    let leaves = pmu.leaves();
    let raw = |id: LeafId| {
        let (named, rest) = (leaves.read(id.leaf, id.subleaf), uninterpreted.get(&id).copied().unwrap_or_default());
        (id, std::array::from_fn(|at| named[at] | rest[at]))
    };
    own_leaves(pmu).into_iter().map(raw).collect()
}

pub fn write(pmu: &Pmu, uninterpreted: &Uninterpreted) -> String {
    let mut sections = sections(pmu, pmu.vendor);
    sections[0].rows.insert(0, ("vendor".to_owned(), format!("\"{}\"", pmu.vendor.to_string().to_lowercase())));
    let mut text = String::new();
    for section in sections.iter().filter(|section| section.is_present) {
        text += &format!("\n[{}]\n", section.name);
        text.extend(section.rows.iter().map(|(key, value)| format!("{key} = {value}\n")));
    }
    text += &events::write(pmu);
    let capabilities = pmu.unknown_capabilities();
    if !uninterpreted.is_empty() || capabilities != 0 {
        text += &format!("\n[{UNINTERPRETED}]\n");
    }
    if capabilities != 0 {
        text += &format!("{CAPABILITIES} = {capabilities:#x}\n");
    }
    for (id, [eax, ebx, ecx, edx]) in uninterpreted {
        text += &format!("\"{id}\" = [{eax:#x}, {ebx:#x}, {ecx:#x}, {edx:#x}]\n");
    }
    text
}
