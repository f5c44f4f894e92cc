//! From one entry of an event file to register values.

use super::event::{FileEvent, Need, Programming};
use super::json::Entry;
use crate::uncore::{L3SelectFamily17, L3SelectFamily19};
use crate::{Counter, Layout, Msr, Pmu, Result, Unit, low_bits, set_bits};

/// The fields of a file that go into the event selector, each with its name in the layouts.
const ENCODED: [(&str, &str); 16] = [
    ("EventCode", "event"),
    ("UMask", "umask"),
    ("UMaskExt", "umask2"),
    ("UMask2", "umask2"),
    ("CounterMask", "counter_mask"),
    ("Invert", "invert"),
    ("EdgeDetect", "edge"),
    ("AnyThread", "any_thread"),
    ("Equal", "equal"),
    ("EnAllSlices", "all_slices"),
    ("EnAllCores", "all_cores"),
    ("SliceId", "slice_id"),
    ("CoreId", "core_id"),
    ("SliceMask", "slice_mask"),
    ("ThreadMask", "thread_mask"),
    ("RdWrMask", "read_write_mask"),
];

/// The fields that say where and with what else an event is programmed.
const PLACING: [&str; 7] =
    ["EventName", "Unit", "Counter", "CounterHTOff", "MSRIndex", "MSRValue", "ProgrammingRestriction"];

/// The fields that are known to change no register of a counting event.
const DESCRIPTIVE: [&str; 26] = [
    "BriefDescription",
    // Misspelt in Linux's files for Zen 4 and later.
    "BriefDescript6ion",
    "PublicDescription",
    "SampleAfterValue",
    "PEBScounters",
    "Precise",
    "CollectPEBSRecord",
    "TakenAlone",
    "Data_LA",
    "L1_Hit_Indication",
    "Errata",
    "Offcore",
    "Offmodule",
    "Deprecated",
    "PDISTCounter",
    "Speculative",
    "PEBS",
    "PRECISE_STORE",
    "ELLC",
    "PerPkg",
    "Experimental",
    "CounterType",
    "ScaleUnit",
    "RetirementLatencyMean",
    "RetirementLatencyMin",
    "RetirementLatencyMax",
];

const FIRST_FIXED_BIT: u64 = 32;
const OFFCORE_RESPONSE_0: u32 = 0x1a6;

/// Whether a value in an event selector tells one event from another, as the enable and ring bits do not.
pub fn identifies(value: &str) -> bool {
    ENCODED.iter().any(|(_, name)| *name == value)
}

/// Hexadecimal after `0x`, and otherwise decimal.
fn number(field: &str, text: &str) -> Result<u64> {
    let text = text.trim();
    let hex = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    match hex.map_or(text.parse(), |digits| u64::from_str_radix(digits, 16)) {
        Ok(number) => Ok(number),
        Err(_) => refuse!("{field} is {text:?}, which is not a number"),
    }
}

fn numbers(field: &str, text: &str) -> Result<Vec<u64>> {
    text.split(',').map(|item| number(field, item)).collect()
}

/// Whether a field asks for nothing, in any of the ways that the files say so.
fn is_blank(text: &str) -> bool {
    ["", "null", "na", "n/a", "none", "false", "[]", "{}"].iter().any(|blank| text.eq_ignore_ascii_case(blank))
        || numbers("", text).is_ok_and(|values| values.iter().all(|&value| value == 0))
}

/// A field that is left empty is as one that is left out.
fn or_zero(text: Option<&str>) -> &str {
    text.filter(|text| !text.is_empty()).unwrap_or("0")
}

fn second_msrs(entry: &Entry) -> Result<Vec<Msr>> {
    let msr = |index: u64| u32::try_from(index).map(Msr).or_else(|_| refuse!("MSRIndex {index:#x} is no MSR"));
    numbers("MSRIndex", or_zero(entry.get("MSRIndex")))?.into_iter().map(msr).collect()
}

pub struct Encoder<'a> {
    pub pmu: &'a Pmu,
    /// The number that the file gives to fixed counter 0. Nehalem's gives it 1.
    pub first_fixed: u64,
}

impl Encoder<'_> {
    pub fn event(&self, name: String, entry: &Entry) -> Result<FileEvent> {
        let unit = match entry.get("Unit").map(str::to_ascii_lowercase).as_deref() {
            None | Some("cpu" | "cpu_core" | "cpu_atom" | "cpu_lowpower") => Unit::Core,
            Some("l3pmc") => Unit::L3,
            Some("dfpmc") => Unit::DataFabric,
            Some("umcpmc") => Unit::MemoryController,
            Some(other) => refuse!("pmucheck has no layout for the unit {other:?}"),
        };
        let Some(layout) = self.pmu.select_layout(unit) else { refuse!("this CPU has no {unit} counters") };
        let has_umask2 = Need::Umask2.is_offered_by(self.pmu);
        let msrs = second_msrs(entry)?;
        let mut programmings = programmings(layout, entry, &msrs, has_umask2)?;
        let other_msrs = msrs.iter().copied().skip(programmings.len()).filter(|msr| msr.0 != 0).collect();
        let counters = self.counters(entry, programmings[0].select)?;
        match entry.get("ProgrammingRestriction") {
            None | Some("MSRIndex-UMask") => {}
            Some(blank) if is_blank(blank) => {}
            Some("MSRIndex-UMask-Counter") => {
                if programmings.len() > counters.count_ones() as usize {
                    refuse!("it ties each unit mask to a counter, and has too few counters");
                }
                for (programming, bit) in programmings.iter_mut().zip(set_bits(counters)) {
                    programming.only_on = Some(bit);
                }
            }
            Some(other) => refuse!("its ProgrammingRestriction {other:?} is unknown"),
        }
        if entry.get("EventCode").is_none() && counters >> FIRST_FIXED_BIT == 0 {
            refuse!("it has no EventCode");
        }
        if unit == Unit::L3 {
            for programming in &mut programmings {
                programming.select = with_l3_defaults(layout, programming.select)?;
            }
        }
        let description = ["BriefDescription", "BriefDescript6ion", "PublicDescription"].map(|field| entry.get(field));
        let description = description.into_iter().flatten().next().unwrap_or_default().replace(char::is_control, " ");
        Ok(FileEvent { name, description, unit, vendor: self.pmu.vendor, programmings, other_msrs, counters })
    }

    /// The allowed counters, as their bits in PERF_GLOBAL_CTRL.
    fn counters(&self, entry: &Entry, select: u64) -> Result<u64> {
        // A core that does not share its counters with a sibling has eight.
        let unshared = if self.pmu.general.count >= 8 { entry.get("CounterHTOff") } else { None };
        let list = unshared.or(entry.get("Counter")).map(str::to_ascii_lowercase);
        // Intel's stand-in for fixed counter n is event 0 with unit mask n + 1. Some files misnumber it in `Counter`.
        let may_be_fixed = self.pmu.is_intel() && list.as_ref().is_none_or(|list| list.starts_with("fixed"));
        if let (true, 0, umask @ 1..=16) = (may_be_fixed, select as u8, (select >> 8) as u8) {
            return Ok(Counter::Fixed(umask - 1).global_bit());
        }
        let Some(list) = list else { return Ok(low_bits(FIRST_FIXED_BIT as u32)) };
        list.split(',').try_fold(0, |bits, item| {
            let bit = match item.trim().strip_prefix("fixed counter") {
                Some(index) => number("Counter", index)?.saturating_add(FIRST_FIXED_BIT - self.first_fixed),
                None => number("Counter", item)?,
            };
            if bit >= 48 {
                refuse!("no CPU has the counter {item:?}");
            }
            Ok(bits | 1 << bit)
        })
    }
}

/// A field of the file, its name in the layouts, and its comma-separated values.
type Given<'a> = (&'a str, &'static str, Vec<u64>);

/// The fields that go into the event selector. With `has_umask2`, UMask may hold both unit masks, as in Linux's files.
fn encoded_fields<'a>(entry: &'a Entry, has_umask2: bool) -> Result<Vec<Given<'a>>> {
    let mut given: Vec<Given> = Vec::new();
    let mut add = |field, name, values: Vec<u64>| match given.iter().find(|(_, earlier, _)| *earlier == name) {
        Some((_, _, earlier)) if *earlier != values => refuse!("{field} is given twice, with different values"),
        Some(_) => Ok(()),
        None => {
            given.push((field, name, values));
            Ok(())
        }
    };
    for (field, text) in entry.fields() {
        let is = |known: &&str| known.eq_ignore_ascii_case(field);
        if let Some(&(_, name)) = ENCODED.iter().find(|(known, _)| is(known)) {
            let mut values = numbers(field, if name == "event" { text } else { or_zero(Some(text)) })?;
            if has_umask2 && name == "umask" && values.iter().any(|&value| value > 0xff) {
                add(field, "umask2", values.iter().map(|value| value >> 8).collect())?;
                values.iter_mut().for_each(|value| *value &= 0xff);
            }
            add(field, name, values)?;
        } else if !PLACING.iter().chain(&DESCRIPTIVE).any(is) && !is_blank(text) {
            refuse!("the field {field:?} is unknown, is not zero, and may change the encoding");
        }
    }
    Ok(given)
}

/// One programming for each position in the entry's comma-separated lists.
fn programmings(layout: Layout, entry: &Entry, msrs: &[Msr], has_umask2: bool) -> Result<Vec<Programming>> {
    let given = encoded_fields(entry, has_umask2)?;
    let msr_value = number("MSRValue", or_zero(entry.get("MSRValue")))?;
    // Linux's files may keep all the MSRs and only the first one's unit mask, so MSRs add no positions.
    let lengths = given.iter().map(|(_, _, values)| values.len());
    let longest = lengths.clone().max().unwrap_or(1);
    if longest > 1 && lengths.chain([msrs.len()]).any(|length| length != 1 && length != longest) {
        refuse!("its lists have different lengths");
    }
    // Knights Landing lists the unit masks of both offcore registers even for an event that only one can count.
    let positions = match *msrs {
        [Msr(msr @ (0x1a6 | 0x1a7))] if longest == 2 => vec![(msr - OFFCORE_RESPONSE_0) as usize],
        _ => (0..longest).collect(),
    };
    let programming = |position: usize| {
        let pick = |values: &[u64]| values[position.min(values.len() - 1)];
        let select =
            given.iter().try_fold(0, |select, (field, name, values)| match layout.place(name, pick(values)) {
                Some(bits) => Ok(select | bits),
                None => refuse!("{field} {:#x} does not fit this CPU's event selector", pick(values)),
            })?;
        let second_msr = match msrs[position.min(msrs.len() - 1)] {
            Msr(0) if msr_value != 0 => refuse!("it has an MSRValue and no MSRIndex"),
            Msr(0) => None,
            msr => Some((msr, msr_value)),
        };
        Ok(Programming { select, second_msr, only_on: None })
    };
    positions.into_iter().map(programming).collect()
}

/// Empty L3 masks would count nothing, so files leave them out and rely on Linux to select everything.
fn with_l3_defaults(layout: Layout, select: u64) -> Result<u64> {
    if layout == L3SelectFamily17::LAYOUT {
        let (given, or_all) = (L3SelectFamily17::from(select), |mask, all| if mask == 0 { all } else { mask });
        let slices = given.with_slice_mask(or_all(given.slice_mask(), 0xf));
        return Ok(slices.with_thread_mask(or_all(given.thread_mask(), 0xff)).into());
    }
    let given = L3SelectFamily19::from(select);
    match (given.thread_mask(), given.slice_id(), given.core_id()) {
        (0, 0, 0) => Ok(given.with_thread_mask(0b11).with_all_slices(true).with_all_cores(true).into()),
        (0, ..) => refuse!("it picks a slice or a core and no thread, so Linux would count all of them"),
        _ => Ok(select),
    }
}
