//! `pmucheck event`: from event names to register values and back.

mod power;

use std::num::ParseIntError;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use pmucheck_profiles::{
    AnyPmu, Counter, EventFile, FileEvent, Layout, Need, Pmu, Profile, Programming, RefusedEvent, Unit,
};
use strum::{IntoEnumIterator, VariantNames};

use self::power::{EncodeOptions, PowerEvents, Register};
use crate::output;
use crate::text::columns;

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand, Debug)]
enum Command {
    /// List the events with their register values
    List {
        /// Only the events whose names contain this
        part: Option<String>,
        #[command(flatten)]
        source: Source,
    },
    /// Print an event's register value, without enable or ring bits, on the last line; on POWER, its MMCRs
    Encode {
        /// On POWER also a raw code such as 0x500fa, or several events with commas between them
        name: String,
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        power: EncodeOptions,
    },
    /// Split a register value into its fields, and name the events that it selects
    Decode {
        /// In hexadecimal, with or without 0x
        #[arg(value_parser = hexadecimal)]
        value: u64,
        /// Whose register it is [default: the units in which the value selects an event, or else the file's first]
        #[arg(long, value_parser = unit_parser())]
        unit: Option<Unit>,
        /// On POWER, the register that holds the value [default: it is a raw event code]
        #[arg(long, value_enum, ignore_case = true)]
        register: Option<Register>,
        #[command(flatten)]
        source: Source,
    },
}

#[derive(clap::Args, Debug)]
struct Source {
    /// The CPU: a built-in profile, a TOML file or a CPUID dump
    #[arg(long, value_name = "NAME|FILE")]
    profile: PathBuf,
    /// Intel's perfmon JSON, or a file or folder of Linux's pmu-events [default: the architectural events]
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,
    /// Of a hybrid CPU's events, those of this kind of core, such as p or e [default: the profile's kind, or else all]
    #[arg(long, value_name = "KIND", requires = "events")]
    core: Option<String>,
}

/// Also takes what `rdmsr` prints, and perf's `r00c0`.
fn hexadecimal(text: &str) -> Result<u64, ParseIntError> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    u64::from_str_radix(text.trim_start_matches('r').trim_start_matches("0x"), 16)
}

fn unit_parser() -> impl TypedValueParser<Value = Unit> {
    PossibleValuesParser::new(Unit::VARIANTS).try_map(|name| name.parse::<Unit>())
}

struct Events {
    pmu: Pmu,
    file: EventFile,
}

pub fn run(args: Args) -> Result<()> {
    let (Command::List { source, .. } | Command::Encode { source, .. } | Command::Decode { source, .. }) =
        &args.command;
    let file = source.events.as_deref();
    let text = match Profile::load(&source.profile)?.pmu {
        AnyPmu::X86(pmu) => on_x86(Events::load(pmu, file, source.core.as_deref())?, args.command)?,
        AnyPmu::Power(pmu) => on_power(PowerEvents::load(pmu, file)?, args.command)?,
    };
    Ok(output::write(None, text)?)
}

fn on_x86(events: Events, command: Command) -> Result<String> {
    match command {
        Command::List { part, .. } => Ok(events.list(&part.unwrap_or_default())),
        Command::Encode { name, power, .. } => {
            ensure!(power == EncodeOptions::default(), "--exclude and --branch-filter need a POWER profile");
            events.encode(&name)
        }
        Command::Decode { value, unit, register, .. } => {
            ensure!(register.is_none(), "--register needs a POWER profile");
            events.decode(value, unit)
        }
    }
}

fn on_power(events: PowerEvents, command: Command) -> Result<String> {
    match command {
        Command::List { part, .. } => Ok(events.list(&part.unwrap_or_default())),
        Command::Encode { name, power, .. } => events.encode(&name, &power),
        Command::Decode { value, unit, register, .. } => {
            ensure!(unit.is_none(), "--unit needs an x86 profile");
            Ok(events.decode(value, register))
        }
    }
}

fn field_rows(layout: Layout, value: u64) -> impl Iterator<Item = [String; 2]> {
    let reserved = Some(("reserved bits", value & !layout.defined_bits()));
    // Every event selector starts with the event number, which is shown even if it is zero.
    let mut values = layout.values(value).chain(reserved);
    let shown = values.next().into_iter().chain(values.filter(|&(_, value)| value != 0));
    shown.map(|(name, value)| [name.to_owned(), format!("{value:#x}")])
}

fn with_conditions(text: String, programming: Programming) -> String {
    let counter = programming.only_on.map(|index| format!(" on {}", Counter::General(index)));
    let msr = programming.second_msr.map(|(msr, value)| format!(" with {value:#x} in {msr}"));
    [Some(text), counter, msr].into_iter().flatten().collect()
}

impl Events {
    fn load(pmu: Pmu, file: Option<&Path>, core: Option<&str>) -> Result<Self> {
        let file = file.map_or_else(|| Ok(EventFile::architectural(&pmu)), |path| EventFile::load(path, &pmu))?;
        let file = match file.clone().for_core(core, &pmu) {
            // Each name says which kind of core it is for.
            Err(_) if core.is_none() => file,
            chosen => chosen?,
        };
        Ok(Self { pmu, file })
    }

    fn layout(&self, unit: Unit) -> Result<Layout> {
        self.pmu.select_layout(unit).with_context(|| format!("this CPU has no {unit} counters"))
    }

    fn list(&self, part: &str) -> String {
        let part = part.to_ascii_lowercase();
        let is_wanted = |name: &str| name.to_ascii_lowercase().contains(&part);
        for line in RefusedEvent::summary(self.file.refused.iter().filter(|refused| is_wanted(&refused.name))) {
            output::note(line);
        }
        let row = |event: &FileEvent| {
            let place = event.fixed_counter().map_or(event.unit.to_string(), |counter| counter.to_string());
            [event.name.clone(), place, format!("{:#018X}", event.select()), event.description.clone()]
        };
        columns(&self.file.events.iter().filter(|event| is_wanted(&event.name)).map(row).collect::<Vec<_>>())
    }

    fn encode(&self, name: &str) -> Result<String> {
        let architectural = EventFile::architectural(&self.pmu);
        let event = self.file.find(name).or_else(|error| architectural.find(name).or(Err(error)))?;
        let row = |label: &str, text: String| [label.to_owned(), text];
        let mut rows = vec![row("name", event.name.clone()), row("about", event.description.clone())];
        rows.push(row("unit", event.unit.to_string()));
        rows.extend(field_rows(self.layout(event.unit)?, event.select()));
        if event.unit == Unit::Core {
            let counters: Vec<_> = event.counters(&self.pmu).map(|counter| counter.to_string()).collect();
            rows.push(row(
                "counters",
                if counters.is_empty() { "none in this profile".into() } else { counters.join(", ") },
            ));
        }
        if let Some(counter) = event.fixed_counter() {
            rows.push(row(
                "note",
                format!("only {counter} counts this; the value is a stand-in that no register takes"),
            ));
        }
        for need in event.needs() {
            rows.push(match need {
                Need::SecondMsr(msr, value) => row("needs", format!("{value:#x} in {msr}")),
                _ if need.is_offered_by(&self.pmu) => row("needs", need.to_string()),
                _ => row("needs", format!("{need}, which this profile lacks")),
            });
        }
        let alternative =
            |programming: &Programming| row("or", with_conditions(format!("{:#x}", programming.select), *programming));
        rows.extend(event.programmings[1..].iter().map(alternative));
        let unpaired =
            |msr| row("or", format!("the same value in {msr}, with an event selector that the file leaves out"));
        rows.extend(event.other_msrs.iter().map(unpaired));
        rows.retain(|[_, text]| !text.is_empty());
        Ok(format!("{}{:#018X}\n", columns(&rows), event.select()))
    }

    fn decode(&self, value: u64, unit: Option<Unit>) -> Result<String> {
        let selected = |unit| self.file.selected_by(&self.pmu, unit, value);
        let mut units: Vec<_> = match unit {
            Some(unit) => vec![unit],
            None => Unit::iter().filter(|&unit| selected(unit).next().is_some()).collect(),
        };
        if units.is_empty() {
            units.push(self.file.events.iter().map(|event| event.unit).min().unwrap_or(Unit::Core));
        }
        let describe = |unit: Unit| {
            let mut rows = vec![["unit".to_owned(), unit.to_string()]];
            rows.extend(field_rows(self.layout(unit)?, value));
            let mut names: Vec<_> =
                selected(unit).map(|(event, way)| with_conditions(event.name.clone(), way)).collect();
            if names.is_empty() {
                names.push("(none of the known events)".to_owned());
            }
            rows.extend(names.into_iter().map(|name| ["name".to_owned(), name]));
            Ok(columns(&rows))
        };
        Ok(units.into_iter().map(describe).collect::<Result<Vec<_>>>()?.join("\n"))
    }
}
