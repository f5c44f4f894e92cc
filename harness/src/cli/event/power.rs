//! `pmucheck event` for a POWER profile.

use std::path::Path;

use anyhow::Result;
use pmucheck_profiles::power::{BranchFilter, Code, Events, Exclude, Pmc, Pmu, Spr};

use crate::text::columns;

#[derive(clap::Args, Debug, Default, PartialEq)]
#[command(next_help_heading = "POWER")]
pub struct EncodeOptions {
    /// Do not count in these states: user, kernel, hv, idle
    #[arg(long, value_name = "STATES", value_delimiter = ',')]
    exclude: Vec<Exclude>,
    /// Record branches: any, any_call, and on POWER10 ind_call or cond
    #[arg(long, value_name = "FILTER")]
    branch_filter: Option<BranchFilter>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug)]
pub enum Register {
    Mmcr0,
    Mmcr1,
    Mmcr2,
    Mmcr3,
    Mmcra,
}

/// A profile's events, and those of a file.
pub struct PowerEvents(Pmu);

fn field_rows(fields: impl IntoIterator<Item = (impl ToString, u64)>) -> impl Iterator<Item = [String; 2]> {
    fields.into_iter().filter(|(_, value)| *value != 0).map(|(name, value)| [name.to_string(), format!("{value:#x}")])
}

fn row(label: &str, text: impl ToString) -> [String; 2] {
    [label.to_owned(), text.to_string()]
}

impl PowerEvents {
    pub fn load(mut pmu: Pmu, file: Option<&Path>) -> Result<Self> {
        if let Some(path) = file {
            pmu.events.extend(Events::load(path)?);
        }
        Ok(Self(pmu))
    }

    pub fn list(&self, part: &str) -> String {
        let part = part.to_ascii_lowercase();
        let events = self.0.events.iter().filter(|event| event.name.to_ascii_lowercase().contains(&part));
        let rows = events.map(|event| {
            let (place, about) = match Code::new(self.0.isa, event.code) {
                Ok(code) => (code.pmc().map_or("PMC1-4".into(), |pmc| pmc.to_string()), event.description.clone()),
                Err(reason) => ("none".into(), format!("refused: {reason}")),
            };
            [event.name.clone(), place, format!("{:#x}", event.code), about]
        });
        columns(&rows.collect::<Vec<_>>())
    }

    /// `group` is names or raw codes, with commas between those that count at once.
    pub fn encode(&self, group: &str, options: &EncodeOptions) -> Result<String> {
        let codes = group.split(',').map(|name| self.0.events.code(name)).collect::<Result<Vec<_>, _>>()?;
        let programming = self.0.encode(&codes, &options.exclude, options.branch_filter)?;
        let event = |(code, pmc): (&u64, &Pmc)| [pmc.to_string(), format!("{code:#x}"), self.names(*code).join(", ")];
        let register = |(spr, value): (Spr, u64)| {
            let fields = field_rows(spr.fields(value)).map(|[name, value]| format!("{name}={value}"));
            [spr.name.to_owned(), format!("{value:#018x}"), fields.collect::<Vec<_>>().join(" ")]
        };
        let rows = codes.iter().zip(&programming.counters).map(event).chain(programming.registers().map(register));
        Ok(columns(&rows.collect::<Vec<_>>()))
    }

    /// Splits a register's value, or else a raw code.
    pub fn decode(&self, value: u64, register: Option<Register>) -> String {
        let Some(register) = register else { return self.decode_code(value) };
        let spr = match register {
            Register::Mmcr0 => Spr::MMCR0,
            Register::Mmcr1 => Spr::MMCR1,
            Register::Mmcr2 => Spr::MMCR2,
            Register::Mmcr3 => Spr::MMCR3,
            Register::Mmcra => Spr::MMCRA,
        };
        let mut rows = vec![row(spr.name, format!("{value:#018x}"))];
        rows.extend(field_rows(spr.fields(value)));
        columns(&rows)
    }

    fn decode_code(&self, value: u64) -> String {
        let layout = Code::layout(self.0.isa);
        let mut rows = vec![row("event code", format!("{value:#x} (for the value of an MMCR, give --register)"))];
        rows.extend(field_rows(layout.values(value).chain([("reserved", value & !layout.defined_bits())])));
        rows.extend(self.names(value).into_iter().map(|name| row("name", name)));
        if let Err(reason) = Code::new(self.0.isa, value) {
            rows.push(row("refused", reason));
        }
        columns(&rows)
    }

    fn names(&self, code: u64) -> Vec<&str> {
        let events = Code::new(self.0.isa, code).into_iter().flat_map(|code| self.0.events.named_by(self.0.isa, code));
        events.map(|event| event.name.as_str()).collect()
    }
}
