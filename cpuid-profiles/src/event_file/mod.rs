//! Vendor event files: Intel's perfmon JSON and Linux perf's pmu-events JSON, encoded for one CPU.

mod encode;
mod event;
pub(crate) mod json;

use std::fs;
use std::path::Path;

use indexmap::IndexMap;

use self::encode::Encoder;
pub use self::event::{FileEvent, Need, Programming};
use self::json::Entry;
use crate::input::read_text;
use crate::{Counter, Error, Layout, MAX_FILE_BYTES, Pmu, Result, Unit, Vendor, low_bits};

/// An event that could not be encoded for certain.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name} is refused: {reason}")]
pub struct RefusedEvent {
    pub name: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EventFile {
    pub events: Vec<FileEvent>,
    pub refused: Vec<RefusedEvent>,
}

impl EventFile {
    /// The events of a file, or of all the JSON files in one of Linux's folders.
    pub fn load(path: impl AsRef<Path>, pmu: &Pmu) -> Result<Self> {
        let path = path.as_ref();
        let texts = read_all(path).map_err(|error| error.in_file(path))?;
        let mut entries = Vec::new();
        for (file, text) in &texts {
            entries.extend(json::entries(text).map_err(|error| error.in_file(file))?);
        }
        Self::from_entries(&entries, pmu).map_err(|error| error.in_file(path))
    }

    /// The architectural events that `pmu` has.
    pub fn architectural(pmu: &Pmu) -> Self {
        let event = |event: crate::Event| {
            let programming = Programming { select: pmu.encoding(event)?.bits(), second_msr: None, only_on: None };
            Some(FileEvent {
                name: event.name().to_owned(),
                description: String::new(),
                unit: Unit::Core,
                vendor: pmu.vendor,
                programmings: vec![programming],
                counters: low_bits(32) | event.fixed_counter().map_or(0, Counter::global_bit),
            })
        };
        Self { events: pmu.events().iter().filter_map(event).collect(), refused: Vec::new() }
    }

    fn from_entries(entries: &[Entry], pmu: &Pmu) -> Result<Self> {
        if let Some(maker) = entries.iter().find_map(maker).filter(|maker| *maker != Maker::X86(pmu.vendor)) {
            refuse!("these are {maker} events, and the profile is for an {} CPU", pmu.vendor);
        }
        let instructions = entries.iter().find(|entry| entry.get("EventName") == Some("INST_RETIRED.ANY"));
        let counts_from_one = instructions.and_then(|entry| entry.get("Counter")) == Some("Fixed counter 1");
        let encoder = Encoder { pmu, first_fixed: counts_from_one.into() };

        let mut results: IndexMap<String, (String, Result<FileEvent>)> = IndexMap::new();
        for (index, entry) in entries.iter().enumerate() {
            let (name, result) = match name_of(entry) {
                Some(name) => (name.clone(), encoder.event(name, entry)),
                // A formula, or Linux's count of each unit's counters.
                None if entry.get("EventCode").is_none() => continue,
                None => (format!("entry {}", index + 1), Err(Error::Invalid("it has no EventName".to_owned()))),
            };
            match results.get_mut(&name.to_ascii_lowercase()) {
                None => _ = results.insert(name.to_ascii_lowercase(), (name, result)),
                Some((_, earlier)) if definition(earlier) == definition(&result) => {}
                Some((_, earlier)) => {
                    *earlier = Err(Error::Invalid("it is defined twice, in different ways".to_owned()))
                }
            }
        }
        if results.is_empty() {
            refuse!("it holds no events");
        }
        let mut file = Self::default();
        for (name, result) in results.into_values() {
            match result {
                Ok(event) => file.events.push(event),
                Err(error) => file.refused.push(RefusedEvent { name, reason: error.to_string() }),
            }
        }
        Ok(file)
    }

    /// The event of this name, in any letter case.
    pub fn find(&self, name: &str) -> Result<&FileEvent> {
        if let Some(event) = self.events.iter().find(|event| event.name.eq_ignore_ascii_case(name)) {
            return Ok(event);
        }
        if let Some(refused) = self.refused.iter().find(|refused| refused.name.eq_ignore_ascii_case(name)) {
            refuse!("{refused}");
        }
        Err(unknown_event(name, self.events.iter().map(|event| event.name.as_str())))
    }

    /// The events that `value` selects in `unit`, whatever its enable, ring and interrupt bits say.
    pub fn selected_by(&self, pmu: &Pmu, unit: Unit, value: u64) -> impl Iterator<Item = (&FileEvent, Programming)> {
        let parts = pmu.select_layout(unit).into_iter().flat_map(Layout::parts);
        let controls = parts.filter(|(_, whole)| !encode::identifies(whole));
        let select = controls.fold(value, |rest, (field, _)| field.with(rest, 0));
        let events = self.events.iter().filter(move |event| event.unit == unit);
        events.filter_map(move |event| {
            Some((event, *event.programmings.iter().find(|programming| programming.select == select)?))
        })
    }
}

pub(crate) fn unknown_event<'a>(name: &str, names: impl Iterator<Item = &'a str>) -> Error {
    let part = name.to_ascii_lowercase();
    let similar: Vec<_> = names.filter(|name| name.to_ascii_lowercase().contains(&part)).take(8).collect();
    Error::Invalid(match similar[..] {
        [] => format!("there is no event {name:?}"),
        _ => format!("there is no event {name:?}; similar names are {}", similar.join(", ")),
    })
}

fn definition(result: &Result<FileEvent>) -> Option<(Unit, &[Programming], u64)> {
    result.as_ref().ok().map(|event| (event.unit, &event.programmings[..], event.counters))
}

/// Linux's files for hybrid CPUs use a name once for each kind of core, which perf then puts in front.
fn name_of(entry: &Entry) -> Option<String> {
    let name = entry.get("EventName").filter(|name| !name.is_empty())?.replace(char::is_control, "?");
    Some(match entry.get("Unit").filter(|unit| unit.starts_with("cpu_") && !unit.contains(char::is_control)) {
        Some(kind) => format!("{kind}/{name}"),
        None => name,
    })
}

#[derive(PartialEq, strum::Display)]
enum Maker {
    #[strum(to_string = "{0}")]
    X86(Vendor),
    #[strum(to_string = "POWER")]
    Power,
}

/// Whose event this is, where it shows. No file says so, and another vendor's numbers would encode without complaint.
fn maker(entry: &Entry) -> Option<Maker> {
    let name = entry.get("EventName")?;
    let is_amd_block = ["bp_", "de_", "ex_", "ic_", "ls_"].iter().any(|block| name.starts_with(block));
    if entry.get("SampleAfterValue").is_some() {
        Some(Maker::X86(Vendor::Intel))
    } else if is_amd_block || entry.get("Unit").is_some_and(|unit| unit.ends_with("PMC")) {
        Some(Maker::X86(Vendor::Amd))
    } else {
        name.starts_with("PM_").then_some(Maker::Power)
    }
}

pub(crate) fn read_all(path: &Path) -> Result<Vec<(std::path::PathBuf, String)>> {
    if !path.is_dir() {
        return Ok(vec![(path.to_owned(), read_text(path, MAX_FILE_BYTES)?)]);
    }
    let (mut texts, mut bytes) = (Vec::new(), 0);
    for entry in fs::read_dir(path)? {
        let file = entry?.path();
        if file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            let text = read_text(&file, MAX_FILE_BYTES).map_err(|error| error.in_file(&file))?;
            bytes += text.len() as u64;
            if bytes > MAX_FILE_BYTES {
                refuse!("its JSON files are larger than the limit of {} MiB", MAX_FILE_BYTES >> 20);
            }
            texts.push((file, text));
        }
    }
    texts.sort();
    Ok(texts)
}
