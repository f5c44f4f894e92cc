//! Events by name: a profile's, and those in perf's event files for POWER.

use std::collections::HashSet;
use std::path::Path;

use super::{Code, Isa};
use crate::event_file::json::{self, Entry};
use crate::event_file::{read_all, unknown_event};
use crate::{Error, Result};

/// perf's other names for generic events.
const ALIASES: [(&str, &str); 4] = [
    ("cpu-cycles", "cycles"),
    ("branch-instructions", "branches"),
    ("idle-cycles-frontend", "stalled-cycles-frontend"),
    ("idle-cycles-backend", "stalled-cycles-backend"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedEvent {
    pub name: String,
    pub code: u64,
    pub description: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Events(pub(crate) Vec<NamedEvent>);

fn spelling(name: &str) -> String {
    let name = name.trim().to_ascii_lowercase().replace('_', "-");
    ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, usual)| (*usual).to_owned())
}

/// A number after `0x`, or after perf's `r`.
fn raw_code(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let digits = ["r0x", "0x", "r"].into_iter().find_map(|prefix| text.strip_prefix(prefix))?;
    u64::from_str_radix(digits, 16).ok()
}

impl Events {
    /// The events of one of perf's JSON files, or of a folder of them.
    pub fn load(path: &Path) -> Result<Self> {
        let mut events = Vec::new();
        for (file, text) in read_all(path).map_err(|error| error.in_file(path))? {
            for entry in json::entries(&text).map_err(|error| error.in_file(&file))? {
                events.extend(read_entry(&entry).map_err(|error| error.in_file(&file))?);
            }
        }
        let mut seen = HashSet::new();
        events.retain(|event| seen.insert((spelling(&event.name), event.code)));
        match events.is_empty() {
            true => Err(Error::Invalid("it holds no events".to_owned()).in_file(path)),
            false => Ok(Self(events)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &NamedEvent> {
        self.0.iter()
    }

    pub fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// The code that `text` spells, or that of the event with this name in any letter case.
    pub fn code(&self, text: &str) -> Result<u64> {
        let wanted = spelling(text);
        let mut codes = self.iter().filter(|event| spelling(&event.name) == wanted).map(|event| event.code);
        let Some(code) = codes.next().or_else(|| raw_code(text)) else {
            if text.trim().starts_with(|c: char| c.is_ascii_digit()) {
                refuse!("{text:?} is not a raw code, which is 0x and at most 16 hexadecimal digits");
            }
            return Err(unknown_event(text.trim(), self.iter().map(|event| event.name.as_str())));
        };
        match codes.find(|other| *other != code) {
            Some(other) => refuse!("{text} is defined twice, as {code:#x} and as {other:#x}: give the code"),
            None => Ok(code),
        }
    }

    /// The events that `code` counts, whichever counter it was tied to and whatever software bits it has.
    pub fn named_by(&self, isa: Isa, code: Code) -> impl Iterator<Item = &NamedEvent> {
        self.iter().filter(move |event| {
            let placed = match (Code::new(isa, event.code).map(Code::pmc), code.pmc()) {
                (Ok(None), Some(pmc)) if pmc.is_programmable() => Code::on(event.code, pmc),
                _ => event.code,
            };
            placed == code.hardware_bits()
        })
    }
}

/// The event of an entry, unless it is a formula.
fn read_entry(entry: &Entry) -> Result<Option<NamedEvent>> {
    let (name, code) = match (entry.get("EventName"), entry.get("EventCode")) {
        (None, None) => return Ok(None),
        (None, Some(code)) => refuse!("the event {code:?} has no EventName"),
        (Some(name), code) => (name.replace(char::is_control, "?"), code),
    };
    // Another vendor's numbers would encode without complaint.
    if !name.to_ascii_uppercase().starts_with("PM_") {
        refuse!("these are not POWER events: {name:?} does not start with PM_");
    }
    let known = ["EventName", "EventCode", "BriefDescription", "PublicDescription", "Deprecated", "Errata"];
    if let Some((field, _)) = entry.fields().find(|(field, _)| !known.iter().any(|it| it.eq_ignore_ascii_case(field))) {
        refuse!("{name} has the unknown field {field:?}, which may change its encoding");
    }
    let Some(code) = code.and_then(raw_code) else { refuse!("{name} needs an EventCode such as \"0x100f0\"") };
    let description = entry.get("BriefDescription").or(entry.get("PublicDescription")).unwrap_or_default();
    Ok(Some(NamedEvent { name, code, description: description.replace(char::is_control, " ") }))
}
