//! `pmucheck image`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use pmucheck_cases::x86::EventList;
use pmucheck_guest::PmuMode;
use pmucheck_guest::x86::image::Serial;
use pmucheck_profiles::Profile;

use super::{backend, filters};
use crate::backend::image::{self, Environment, ImageOptions};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Ids, or their first parts [default: all]
    #[arg(value_name = "FILTER", value_parser = filters::parse, requires = "profile")]
    filters: Vec<String>,
    /// The PMU that the image is to find [default: it only prints the CPUID, for `profile import`]
    #[arg(long, value_name = "NAME|FILE")]
    profile: Option<PathBuf>,
    /// Add a variant of `events.file` for each core event of this perfmon or pmu-events file or folder. Without a
    /// FILTER, only those are chosen
    #[arg(long, value_name = "FILE", requires = "profile")]
    events: Option<PathBuf>,
    /// Of a hybrid CPU's events, those of this kind of core, such as p or e [default: the kind that the profile is]
    #[arg(long, value_name = "KIND", requires = "events")]
    core: Option<String>,
    /// The ELF file to write, which boots by PVH and by Multiboot
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Where it prints: com1 to com4, or a UART's I/O port, such as 0x3f8
    #[arg(long, value_name = "PORT", default_value = "com1", value_parser = port)]
    serial: u16,
    /// The speed of that port
    #[arg(long, default_value_t = Serial::FASTEST, value_parser = baud)]
    baud: u32,
    /// The mode of KVM's PMU, if the image will run under KVM [default: the one that explains the log best]
    #[arg(long, value_name = "MODE", requires = "profile", ignore_case = true, value_parser = backend::pmu_mode_parser())]
    pmu_mode: Option<PmuMode>,
}

fn port(text: &str) -> Result<u16, &'static str> {
    let text = text.trim().to_lowercase();
    let named = |prefix, first: usize| {
        Serial::COM_PORTS.get(text.strip_prefix(prefix)?.parse::<usize>().ok()?.checked_sub(first)?).copied()
    };
    let address = || u16::from_str_radix(text.strip_prefix("0x")?, 16).ok();
    // The ports below 0x100 are the board's own, such as its timers and its reset.
    let port = named("com", 1).or(named("ttys", 0)).or_else(address).filter(|port| *port >= 0x100 && port % 8 == 0);
    port.ok_or("write com1 to com4, ttyS0 to ttyS3, or the first of a UART's eight I/O ports, such as 0x3f8")
}

fn baud(text: &str) -> Result<u32, &'static str> {
    let baud = text.trim().parse().ok().filter(|&baud| baud >= 50 && Serial::FASTEST.is_multiple_of(baud));
    baud.ok_or("a UART's speed divides 115200, as 57600, 38400, 19200 and 9600 do")
}

pub fn run(args: Args) -> Result<()> {
    output::check_replaceable(Some(&args.output), &Vec::from_iter(args.profile.iter().chain(&args.events).cloned()))?;
    let serial = Serial { port: args.serial, baud: args.baud };
    let Some(path) = &args.profile else { return Ok(output::write_raw(Some(&args.output), image::of_cpuid(serial))?) };
    ensure!(
        !path.as_os_str().eq_ignore_ascii_case("host"),
        "an image cannot know its host: leave --profile out, boot it, and give its log to `pmucheck profile import`"
    );
    let profile = Profile::load(path)?;
    let pmu = profile.x86()?;
    let only_events = args.filters.is_empty() && args.events.is_some();
    let filters = if only_events { vec![EventList::TITLE.to_owned()] } else { args.filters.clone() };
    let filters = filters::narrowed(filters, Some(&profile))?;
    let environment = Environment { is_amd: !pmu.is_intel(), ..Environment::default() };
    let mut options = ImageOptions::new(profile, filters, args.pmu_mode, args.rerun()?);
    if let Some(path) = &args.events {
        options.events = Some(options.contents()?.plan(environment).read_events(path, args.core.as_deref())?);
    }
    filters::check(&options.contents()?.plan(environment), &options.choice())?;
    Ok(output::write_raw(Some(&args.output), options.image(serial)?)?)
}

impl Args {
    /// The command that makes such an image of the ids that are appended.
    fn rerun(&self) -> Result<String> {
        let words = backend::given([
            ("--profile", self.profile.as_ref().map(|path| path.display().to_string())),
            ("--events", self.events.as_ref().map(|path| path.display().to_string())),
            ("--core", self.core.clone()),
            ("--serial", (self.serial != Serial::COM1.port).then(|| format!("{:#x}", self.serial))),
            ("--baud", (self.baud != Serial::FASTEST).then(|| self.baud.to_string())),
            ("--pmu-mode", self.pmu_mode.map(|mode| mode.name().to_owned())),
        ]);
        Ok(format!("pmucheck image {} --output rerun.elf", shlex::try_join(words.iter().map(String::as_str))?))
    }
}
