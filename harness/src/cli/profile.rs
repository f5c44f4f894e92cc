//! `pmucheck profile`: list, show and import descriptions of CPUs.

use std::path::PathBuf;

use anyhow::Result;
use pmucheck_profiles::{Pmu, Profile};
use serde_json::json;

use crate::output;
use crate::text::columns;

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand, Debug)]
enum Command {
    /// List the built-in profiles
    List,
    /// Show what a profile claims, and where it contradicts itself
    Show {
        /// A built-in profile, a TOML file or a CPUID dump
        #[arg(value_name = "NAME|FILE")]
        profile: PathBuf,
        #[arg(long, value_enum, default_value = "pretty")]
        format: Format,
        #[command(flatten)]
        core: CoreChoice,
    },
    /// Turn a CPUID dump into a TOML profile
    Import {
        /// Any text with CPUID leaves and their registers, such as the output of `cpuid -r`; - is standard input
        dump: PathBuf,
        #[command(flatten)]
        core: CoreChoice,
        /// Write to this file, not to standard output
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

#[derive(clap::Args, Debug)]
struct CoreChoice {
    /// The kind of core to take from a dump that has several, such as p, e, guest or host; leave it out to have them listed
    #[arg(long = "core", value_name = "KIND")]
    kind: Option<String>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug)]
enum Format {
    Pretty,
    Json,
    /// A file to start your own profile from
    Toml,
}

pub fn run(args: Args) -> Result<()> {
    match args.command {
        Command::List => output::write(None, list()?)?,
        Command::Show { profile, format, core } => {
            let profile = Profile::load_core(&profile, core.kind.as_deref())?;
            let text = match format {
                Format::Pretty => pretty(&profile),
                Format::Json => format!("{:#}\n", to_json(&profile)?),
                Format::Toml => profile.to_toml(),
            };
            output::write(None, text)?;
        }
        Command::Import { dump, core, output: file } => {
            output::check(file.as_deref(), std::slice::from_ref(&dump))?;
            let profile = Profile::from_file(&dump, core.kind.as_deref())?;
            let text = profile.to_toml();
            if !file.as_deref().is_some_and(|file| output::holds(file, &text)) {
                output::check_replaceable(file.as_deref(), &[])?;
            }
            output::write(file.as_deref(), text)?;
            // On standard output, the profile shows these itself.
            if file.is_some() {
                profile.inferred.iter().for_each(|note| output::note(format!("inferred: {note}")));
            }
            for contradiction in contradictions(&profile) {
                output::note(format!("contradiction: {contradiction}"));
            }
        }
    }
    Ok(())
}

fn list() -> Result<String> {
    let row = |name: &str| Profile::load(name).map(|profile| [profile.name, profile.description]);
    Ok(columns(&Profile::built_in_names().map(row).collect::<Result<Vec<_>, _>>()?))
}

fn contradictions(profile: &Profile) -> Vec<&'static str> {
    profile.x86().map(Pmu::contradictions).unwrap_or_default()
}

fn names<T: ToString>(items: impl Iterator<Item = T>) -> Vec<String> {
    items.map(|item| item.to_string()).collect()
}

fn pretty(profile: &Profile) -> String {
    let mut about = vec![["Profile", &profile.name], ["CPU", &profile.description], ["Source", &profile.source]];
    about.extend(profile.inferred.iter().map(|note| ["Inferred", note]));
    let summary = profile.x86().map(|pmu| {
        let (counters, events) = (names(pmu.counters()).join(", "), names(pmu.events().iter()).join(", "));
        [("PMU", pmu.summary()), ("Counters", counters), ("Events", events)]
    });
    about.extend(summary.iter().flatten().map(|(label, text)| [*label, text]));
    about.extend(contradictions(profile).into_iter().map(|sentence| ["Contradiction", sentence]));
    about.retain(|[_, text]| !text.is_empty());

    let fields: Vec<_> = profile.rows().into_iter().map(<[String; 2]>::from).collect();
    let leaf = |(id, [eax, ebx, ecx, edx]): (_, [u32; 4])| {
        [format!("CPUID {id}"), format!("eax={eax:#010x} ebx={ebx:#010x} ecx={ecx:#010x} edx={edx:#010x}")]
    };
    let leaves: Vec<_> = profile.raw_leaves().into_iter().map(leaf).collect();
    [columns(&about), columns(&fields), columns(&leaves)].join("\n")
}

/// The keys of the TOML, with what follows from them.
fn to_json(profile: &Profile) -> Result<serde_json::Value> {
    let mut value: serde_json::Value = toml::from_str(&profile.to_toml())?;
    value["name"] = json!(profile.name);
    value["inferred"] = json!(profile.inferred);
    value["contradictions"] = json!(contradictions(profile));
    if let Ok(pmu) = profile.x86() {
        value["counters"] = json!(names(pmu.counters()));
        value["events"] = json!(names(pmu.events().iter()));
        value["leaves"] = profile.raw_leaves().into_iter().map(|(id, leaf)| (id.to_string(), json!(leaf))).collect();
    }
    Ok(value)
}
