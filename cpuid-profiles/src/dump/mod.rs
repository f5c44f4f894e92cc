//! CPUID dumps, as other tools print them and people paste them.

mod cpu;
mod firecracker;
mod format;
mod line;
mod text;

use std::fmt;

use self::cpu::Cpu;
use self::format::{Format, GUEST, HOST, Leaf, Listing, USE_CPUID};
use crate::cpuid::{self, EAX};
use crate::registers::PerfCapabilities;
use crate::{Error, Pmu, Profile, Result};

/// Real CPUs have up to three.
const MAX_CORE_KINDS: usize = 16;

/// The logical CPUs of a dump that have the same kind and the same PMU.
#[derive(Clone, Debug)]
pub struct Core {
    /// `p` or `e`, or `cpu` and the first CPU's number where those would not tell the kinds apart. Where a
    /// text has several machines, it is or starts with the machine's name, such as `guest`.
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
    /// The views, such as the host's in a guest's log, that give no profile.
    unusable: Vec<(String, Error)>,
    /// Why the user has to choose among the cores.
    ambiguity: Option<&'static str>,
}

struct Group {
    /// Whose leaves these are, where the text says.
    view: String,
    cpu: Cpu,
    kind: u32,
    pmu: Pmu,
    is_guest: bool,
    first_cpu: usize,
    cpus: usize,
}

/// The CPUs of one view, with those that are alike in one group.
fn groups(view: &str, leaves: &[Leaf], format: Format) -> Result<Vec<Group>> {
    let mut groups: Vec<Group> = Vec::new();
    // Leaves above the first leaf 0 are quoted in a mail's prose, or all that is left of a CPU.
    let cpus = leaves.chunk_by(|_, next| next.leaf != 0).filter(|leaves| leaves[0].leaf == 0);
    for (number, leaves) in cpus.enumerate() {
        let cpu = Cpu::of(leaves, format)?;
        match cpu.check(number, format) {
            Ok(()) => {}
            // As after `cpuid -r | head -100`.
            Err(_) if groups.iter().any(|whole| !whole.is_hybrid() && cpu.is_start_of(&whole.cpu)) => continue,
            Err(error) => return Err(error),
        }
        let (kind, pmu) = (cpu.cpuid().read(cpuid::CORE_KIND)[EAX], cpu.pmu(PerfCapabilities::new()));
        let is_guest = view == GUEST || cpu.cpuid().has(cpuid::HYPERVISOR);
        match groups.iter_mut().find(|group| (group.kind, &group.pmu, group.is_guest) == (kind, &pmu, is_guest)) {
            Some(group) => group.cpus += 1,
            None => groups.push(Group { view: view.to_owned(), cpu, kind, pmu, is_guest, first_cpu: number, cpus: 1 }),
        }
        if groups.len() > MAX_CORE_KINDS {
            refuse!("the dump has more than {MAX_CORE_KINDS} kinds of core");
        }
    }
    // Two dumps in one mail.
    if view.is_empty() && groups.iter().any(|group| group.is_guest != groups[0].is_guest) {
        groups.iter_mut().for_each(|group| group.view = if group.is_guest { GUEST } else { HOST }.to_owned());
    }
    Ok(groups)
}

impl Group {
    fn is_hybrid(&self) -> bool {
        self.cpu.cpuid().has(cpuid::HYBRID)
    }

    fn letter(&self) -> Option<&'static str> {
        match self.kind >> 24 {
            0x40 => Some("p"),
            0x20 => Some("e"),
            _ => None,
        }
    }

    fn name(&self, all: &[Self], has_views: bool) -> String {
        let siblings = || all.iter().filter(|other| other.view == self.view);
        let kind = match self.letter() {
            Some(letter) if siblings().filter(|other| other.letter() == Some(letter)).count() == 1 => letter.to_owned(),
            _ => format!("cpu{}", self.first_cpu),
        };
        match siblings().count() {
            _ if !has_views || self.view.is_empty() => kind,
            1 => self.view.clone(),
            _ => format!("{}-{kind}", self.view),
        }
    }
}

/// Why a text without a leaf 0 gives no profile.
fn without_leaf_0(lower: &str, listing: &Listing) -> Error {
    let perfmon = listing.views.values().flatten().find(|leaf| leaf.leaf == cpuid::PERFMON.leaf);
    let seen = perfmon.map(|perfmon| {
        let answer = |leaf, _| match leaf {
            0 => [perfmon.leaf, 0, 0, 0],
            _ if leaf == perfmon.leaf => perfmon.registers,
            _ => [0; 4],
        };
        format!(" (leaf 0xa alone says: {})", Pmu::from_cpuid(answer, PerfCapabilities::new()).summary())
    });
    Error::Invalid(match format::explain(lower) {
        Some(explanation) if seen.is_none() => explanation,
        _ if listing.views.is_empty() => {
            format!("neither a profile nor a CPUID dump, as no line has a leaf and its four registers; {USE_CPUID}")
        }
        _ => format!(
            "there is no leaf 0, so this is only a part of a dump or a list of features{}; \
             run `cpuid -r`, leave out `-l`, and import all of its output",
            seen.unwrap_or_default()
        ),
    })
}

impl Dump {
    pub fn parse(text: &str) -> Result<Self> {
        // A CI log's colours would stick to the numbers. Line by line, so that a stray escape swallows no more.
        let text = &String::from_iter(text.split_inclusive('\n').flat_map(anstream::adapter::strip_str));
        let lower = text.to_ascii_lowercase();
        let (listing, format) = match firecracker::read(text)? {
            Some(listing) => (listing, Format::Firecracker),
            None => (text::read(text, &lower)?, Format::of(&lower)),
        };
        if lower.contains("<cpudata") && !lower.contains("</cpudata>") {
            refuse!("the dump is truncated: </cpudata> is missing");
        }
        if listing.views.len() > MAX_CORE_KINDS {
            refuse!("the text lists the leaves of more than {MAX_CORE_KINDS} guests and hosts");
        }
        let (mut all, mut unusable) = (Vec::new(), Vec::new());
        for (view, leaves) in &listing.views {
            match groups(view, leaves, format) {
                Ok(groups) => all.extend(groups),
                Err(error) => unusable.push((view.clone(), error)),
            }
        }
        let Some(first) = all.first() else {
            return Err(unusable.pop().map_or_else(|| without_leaf_0(&lower, &listing), |(_, error)| error));
        };
        let has_views = !unusable.is_empty() || all.iter().any(|group| group.view != first.view);
        // Among several machines, kinds of core or values, nothing says whose MSR it is.
        let is_plain = !has_views && all.len() == 1 && listing.capabilities.len() == 1;
        let capabilities =
            if is_plain { listing.capabilities.first().copied().map(PerfCapabilities::from) } else { None };
        let core = |group: &Group| {
            let name = group.name(&all, has_views);
            let mut profile = group.cpu.profile(format, capabilities, group.is_guest);
            if has_views {
                profile.source += &format!(" ({name})");
            } else if all.len() > 1 {
                profile.description += &format!(", core kind {name}");
            }
            Core { name, kind: group.kind, first_cpu: group.first_cpu, cpus: group.cpus, profile }
        };
        let ambiguity = match (has_views, all.iter().any(Group::is_hybrid), all.len()) {
            (true, ..) => Some("this text has the leaves of more than one machine, such as a guest and its host"),
            (_, true, 1) => Some("this CPU is hybrid, but the dump is truncated or shows only one kind of core"),
            (_, true, _) => Some("this CPU is hybrid, and each kind of core has its own PMU"),
            (_, false, 1) => None,
            (_, false, _) => Some("the CPUs in this dump differ"),
        };
        Ok(Self { cores: all.iter().map(core).collect(), unusable, ambiguity })
    }

    /// The profile of one kind of core: by its name, its value of CPUID.0x1A:EAX, or `cpu` and its first CPU's number.
    /// One CPU that is not hybrid needs no choice.
    pub fn profile(&self, choice: Option<&str>) -> Result<Profile> {
        let is_chosen = |core: &&Core| {
            let names = [core.name.clone(), format!("{:#x}", core.kind), format!("cpu{}", core.first_cpu)];
            choice.map_or(self.ambiguity.is_none(), |choice| names.iter().any(|name| name.eq_ignore_ascii_case(choice)))
        };
        let problem = match (&self.cores.iter().filter(is_chosen).collect::<Vec<_>>()[..], choice) {
            ([core], _) => return Ok(core.profile.clone()),
            (_, Some(choice)) => format!("{choice:?} does not name one usable CPU of the dump"),
            (_, None) => self.ambiguity.unwrap_or_default().to_owned(),
        };
        let mut kinds: String = self.cores.iter().map(|core| format!("\n  {core}")).collect();
        kinds.extend(self.unusable.iter().map(|(view, error)| format!("\n  ({view} cannot be used: {error})")));
        refuse!("{problem}; choose one with `pmucheck profile import DUMP --core KIND`:{kinds}")
    }
}

impl fmt::Display for Core {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, kind, first_cpu, cpus, .. } = self;
        write!(f, "--core {name:<6} {cpus} of the CPUs, from CPU {first_cpu}")?;
        if *kind != 0 {
            write!(f, "; leaf 0x1a is {kind:#x}")?;
        }
        self.profile.x86().map_or(Ok(()), |pmu| write!(f, "; {}", pmu.summary()))
    }
}
