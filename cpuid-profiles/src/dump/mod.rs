//! CPUID dumps in other tools' formats, which are told apart by their content.

mod cpu;
mod firecracker;
mod format;
mod text;

use std::fmt;

use self::cpu::Cpu;
use self::format::{Format, Item};
use crate::cpuid::{self, EAX};
use crate::registers::PerfCapabilities;
use crate::{Error, Pmu, Profile, Result};

/// Real CPUs have up to three.
const MAX_CORE_KINDS: usize = 16;

/// The logical CPUs of a dump that have the same kind and the same PMU.
#[derive(Clone, Debug)]
pub struct Core {
    /// `p` or `e`, or `cpu` and the first CPU's number where those would not tell the kinds apart.
    pub name: String,
    /// CPUID.0x1A:EAX.
    pub kind: u32,
    pub first_cpu: usize,
    pub cpus: usize,
    pub profile: Profile,
}

#[derive(Clone, Debug)]
pub struct Dump {
    /// Never empty.
    pub cores: Vec<Core>,
    is_hybrid: bool,
}

struct Group {
    cpu: Cpu,
    identity: (u32, Pmu),
    first_cpu: usize,
    cpus: usize,
}

/// Sorts CPUs into groups as they are read, so that memory does not grow with their number.
#[derive(Default)]
struct Reader {
    groups: Vec<Group>,
    current: Option<Cpu>,
    finished: usize,
    capabilities: Option<PerfCapabilities>,
}

impl Reader {
    fn take(&mut self, item: Item, format: Option<Format>) -> Result<()> {
        match item {
            Item::Capabilities(value) => self.capabilities = self.capabilities.or(Some(value.into())),
            Item::Leaf { leaf, subleaf, registers } => {
                if leaf == 0 {
                    self.finish_cpu(format)?;
                    self.current = Some(Cpu::default());
                }
                // Leaves above the first leaf 0 are quoted in a mail's prose, or all that is left of a CPU.
                self.current.as_mut().map(|cpu| cpu.add(leaf, subleaf, registers)).transpose()?;
            }
        }
        Ok(())
    }

    fn finish_cpu(&mut self, format: Option<Format>) -> Result<()> {
        let Some(cpu) = self.current.take() else { return Ok(()) };
        let number = self.finished;
        match cpu.missing_leaf() {
            Some(id) if format == Some(Format::Libcpuid) && (id.subleaf > 0 || id.leaf - id.range().leaf >= 32) => {
                let id = if id.subleaf > 0 { cpuid::EXTENDED } else { id };
                refuse!("libcpuid's format cannot hold leaf {:#x}, which this CPU's PMU needs; use `cpuid -r`", id.leaf)
            }
            Some(id) => refuse!("the dump is truncated or incomplete: CPU {number} lacks leaf {id}"),
            None => self.finished += 1,
        }
        let identity = (cpu.cpuid().read(cpuid::CORE_KIND)[EAX], cpu.pmu(PerfCapabilities::new()));
        match self.groups.iter_mut().find(|group| group.identity == identity) {
            Some(group) if cpu.highest_leaf < group.cpu.highest_leaf => {
                let last = cpu.highest_leaf;
                refuse!("the dump is truncated: CPU {number} ends at leaf {last:#x}, before the others do")
            }
            Some(group) => group.cpus += 1,
            None => self.groups.push(Group { cpu, identity, first_cpu: number, cpus: 1 }),
        }
        if self.groups.len() > MAX_CORE_KINDS {
            refuse!("the dump has more than {MAX_CORE_KINDS} kinds of core");
        }
        Ok(())
    }

    fn finish(mut self, format: Format) -> Result<Dump> {
        self.finish_cpu(Some(format))?;
        if self.groups.is_empty() {
            refuse!("there is no leaf 0: this is a list of features, or a dump that is truncated at the top");
        }
        let letter = |group: &Group| match group.identity.0 >> 24 {
            0x40 => Some("p"),
            0x20 => Some("e"),
            _ => None,
        };
        let core = |group: &Group| {
            let is_alone = self.groups.iter().filter(|other| letter(other) == letter(group)).count() == 1;
            let name = match letter(group) {
                Some(letter) if is_alone => letter.to_owned(),
                _ => format!("cpu{}", group.first_cpu),
            };
            let mut profile = group.cpu.profile(format, self.capabilities);
            if self.groups.len() > 1 {
                profile.description += &format!(", core kind {name}");
            }
            Core { name, kind: group.identity.0, first_cpu: group.first_cpu, cpus: group.cpus, profile }
        };
        let is_hybrid = self.groups.iter().any(|group| group.cpu.cpuid().has(cpuid::HYBRID));
        Ok(Dump { cores: self.groups.iter().map(core).collect(), is_hybrid })
    }
}

impl Dump {
    pub fn parse(text: &str) -> Result<Self> {
        let mut reader = Reader::default();
        if let Some(items) = firecracker::items(text)? {
            items.into_iter().try_for_each(|item| reader.take(item, Some(Format::Firecracker)))?;
            return reader.finish(Format::Firecracker);
        }
        let mut items = text::Items::new(text);
        while let Some(item) = items.next() {
            reader.take(item?, items.format)?;
        }
        match items.format {
            Some(Format::Libvirt) if text.contains("<cpudata") && !text.contains("</cpudata>") => {
                refuse!("the dump is truncated: </cpudata> is missing")
            }
            Some(format) => reader.finish(format),
            None => refuse!(
                "neither a profile nor a CPUID dump; dumps can come from `cpuid -r` (the -r is needed), AIDA64, \
                 libcpuid, libvirt's CPU data or a Firecracker fingerprint"
            ),
        }
    }

    /// The profile of one kind of core: by its name, its value of CPUID.0x1A:EAX, or `cpu` and its first CPU's number.
    /// A CPU that is not hybrid needs no choice.
    pub fn profile(&self, choice: Option<&str>) -> Result<Profile> {
        let is_chosen = |core: &&Core| match choice {
            Some(choice) => [core.name.clone(), format!("{:#x}", core.kind), format!("cpu{}", core.first_cpu)]
                .iter()
                .any(|name| name.eq_ignore_ascii_case(choice)),
            None => self.cores.len() == 1 && !self.is_hybrid,
        };
        self.cores.iter().find(is_chosen).map(|core| core.profile.clone()).ok_or_else(|| {
            let problem = match (choice, self.cores.len()) {
                (Some(choice), _) => format!("the dump has no core kind {choice:?}"),
                (None, 1) => "this CPU is hybrid, but the dump is truncated or shows only one kind of core".to_owned(),
                (None, _) => "this CPU is hybrid, and each kind of core has its own PMU".to_owned(),
            };
            let kinds: String = self.cores.iter().map(|core| format!("\n  {core}")).collect();
            Error::Invalid(format!("{problem}; choose one with `pmucheck profile import DUMP --core KIND`:{kinds}"))
        })
    }
}

impl fmt::Display for Core {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, kind, first_cpu, cpus, .. } = self;
        write!(f, "--core {name:<6} {cpus} of the CPUs, from CPU {first_cpu}; leaf 0x1a is {kind:#x}")?;
        self.profile.x86().map_or(Ok(()), |pmu| write!(f, "; {}", pmu.summary()))
    }
}
