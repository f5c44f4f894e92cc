//! The `[power]` section of a profile.

use super::table::Table;
use crate::Result;
use crate::power::{Code, Events, Isa, NamedEvent, Pmu};

/// `mfbhrbe` has ten bits for an entry's number, and the cases read one past the last.
const MAX_BRANCH_HISTORY_ENTRIES: u16 = 1023;

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.+".contains(c))
}

impl Pmu {
    pub(crate) fn read(section: &Table) -> Result<Self> {
        section.allow(&["cpu", "processor_version", "isa", "branch_history_entries", "events"])?;
        let cpu: String = section.require("cpu")?;
        if !is_name(&cpu) {
            return Err(section.mistake("cpu", "`cpu` must be a name from `qemu-system-ppc64 -cpu help`"));
        }
        let processor_version = section.require("processor_version")?;
        let isa = section.require("isa")?;
        let branch_history_entries = section.require("branch_history_entries")?;
        if branch_history_entries > MAX_BRANCH_HISTORY_ENTRIES {
            let message = format!("the ISA can address no more than {MAX_BRANCH_HISTORY_ENTRIES} entries and an end");
            return Err(section.mistake("branch_history_entries", message));
        }
        let events = section.table("events")?.map(|table| read_events(&table, isa)).transpose()?.unwrap_or_default();
        Ok(Self { cpu, processor_version, isa, branch_history_entries, events })
    }

    pub(crate) fn to_toml(&self) -> String {
        let Self { cpu, processor_version, isa, branch_history_entries, events } = self;
        let events: String = events.iter().map(|event| format!("\"{}\" = {:#x}\n", event.name, event.code)).collect();
        format!(
            "\n[power]\ncpu = \"{cpu}\"\nprocessor_version = {processor_version:#x}\nisa = \"{isa}\"\n\
             branch_history_entries = {branch_history_entries}\n\n[power.events]\n{events}"
        )
    }

    /// The description as labels and values.
    pub fn rows(&self) -> Vec<(String, String)> {
        let rows = [
            ("cpu", self.cpu.clone()),
            ("processor_version", format!("{:#x}", self.processor_version)),
            ("isa", self.isa.to_string()),
            ("counters", "PMC1 to PMC4 programmable, PMC5 instructions, PMC6 cycles; 32 bits each".to_owned()),
            ("branch_history_entries", self.branch_history_entries.to_string()),
            ("events", self.events.iter().count().to_string()),
        ];
        rows.into_iter().map(|(label, value)| (label.to_owned(), value)).collect()
    }
}

fn read_events(table: &Table, isa: Isa) -> Result<Events> {
    let event = |name: &str| {
        if !is_name(name) {
            return Err(table.mistake(name, "an event's name has letters, digits and `_-.+` only"));
        }
        let code = table.require(name)?;
        Code::new(isa, code).map_err(|error| table.mistake(name, error))?;
        Ok(NamedEvent { name: name.to_owned(), code, description: String::new() })
    };
    table.keys().map(event).collect::<Result<_>>().map(Events)
}
