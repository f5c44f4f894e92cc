//! One logical CPU of a dump, and the profile that it gives.

use std::collections::BTreeMap;

use super::format::{Format, Leaf, USE_CPUID};
use crate::cpuid::{self, EAX, EBX, InRange, LeafId, Registers};
use crate::event_file::CoreKind;
use crate::profile::BUILT_IN;
use crate::profile::x86::raw_leaves;
use crate::registers::PerfCapabilities;
use crate::{AnyPmu, Lbr, Pmu, Profile, Result, Vendor};

/// IA32_PERF_CAPABILITIES has this LBR format where LBR is architectural.
const ARCHITECTURAL_LBR_FORMAT: u8 = 0x3f;

#[derive(Default)]
pub struct Cpu {
    leaves: BTreeMap<LeafId, Registers>,
    /// The leaf and subleaf of the latest line.
    last: (u32, u32),
    highest_leaf: u32,
    /// The leaves that are taken to be zero, because the dump's tool leaves those out.
    omitted: Vec<LeafId>,
}

/// The vendor's name in leaf 0.
pub fn vendor_name([_, ebx, ecx, edx]: Registers) -> Option<String> {
    let bytes = [ebx, edx, ecx].map(u32::to_le_bytes).concat();
    String::from_utf8(bytes).ok().filter(|name| name.bytes().all(|byte| matches!(byte, b' '..=b'~')))
}

impl Cpu {
    pub fn of(leaves: &[Leaf], format: Format) -> Result<Self> {
        let mut cpu = Self::default();
        leaves.iter().try_for_each(|&leaf| cpu.add(leaf))?;
        while let Some(id) = cpu.missing_leaf().filter(|&id| format.omits_zeros() && cpu.may_be_omitted(id)) {
            cpu.leaves.insert(id, [0; 4]);
            cpu.omitted.push(id);
        }
        Ok(cpu)
    }

    /// Whether the leaf can be zero on a CPU that has it, and the dump goes on as far as it would then.
    fn may_be_omitted(&self, id: LeafId) -> bool {
        use cpuid::{AMD_FEATURES, AMD_PERFMON, MORE_FEATURES, MORE_FEATURES_1, PERFMON};
        let is_last = id.leaf == self.answer(id.range().leaf, 0)[EAX] && id.leaf - 1 == self.highest_leaf;
        [MORE_FEATURES, MORE_FEATURES_1, PERFMON, AMD_FEATURES, AMD_PERFMON].contains(&id)
            && (self.highest_leaf > id.leaf || is_last)
    }

    /// Some tools give no subleaf numbers and just repeat the leaf. They may pass over a subleaf of 0x23 that is invalid.
    fn implied_subleaf(&self, leaf: u32, registers: Registers) -> u32 {
        let next = if leaf == self.last.0 && leaf != 0 { self.last.1.saturating_add(1) } else { 0 };
        if leaf != cpuid::EXTENDED.leaf || next == 0 || registers == [0; 4] {
            return next;
        }
        next.saturating_add(self.answer(leaf, 0)[EAX].unbounded_shr(next).trailing_zeros())
    }

    fn add(&mut self, Leaf { leaf, subleaf, registers }: Leaf) -> Result<()> {
        let subleaf = subleaf.unwrap_or_else(|| self.implied_subleaf(leaf, registers));
        self.last = (leaf, subleaf);
        self.highest_leaf = self.highest_leaf.max(leaf);
        let id = LeafId::new(leaf, subleaf);
        let is_wanted = matches!(leaf, 0 | 1 | 7 | 0xa | 0x1a | 0x1c | 0x23 | 0x8000_0000..=0x8000_0004 | 0x8000_0022);
        if is_wanted && id.subleaf == subleaf && *self.leaves.entry(id).or_insert(registers) != registers {
            refuse!("one CPU has two different values for leaf {id}");
        }
        Ok(())
    }

    fn answer(&self, leaf: u32, subleaf: u32) -> Registers {
        self.leaves.get(&LeafId::new(leaf, subleaf)).copied().unwrap_or_default()
    }

    pub fn cpuid(&self) -> InRange<impl Fn(u32, u32) -> Registers> {
        InRange(|leaf, subleaf| self.answer(leaf, subleaf))
    }

    pub fn pmu(&self, capabilities: PerfCapabilities) -> Pmu {
        Pmu::from_cpuid(|leaf, subleaf| self.answer(leaf, subleaf), capabilities)
    }

    /// Whether this is `whole` again, as far as it goes. Only the APIC ID in leaf 1 may differ.
    pub fn is_start_of(&self, whole: &Self) -> bool {
        self.leaves.iter().all(|(&id, registers)| {
            let other = whole.answer(id.leaf, id.subleaf);
            (0..4).all(|at| registers[at] == other[at] || (id, at) == (cpuid::FEATURES, EBX))
        })
    }

    /// Refuses the CPU with this `number` if the dump lacks a leaf of its PMU.
    pub fn check(&self, number: usize, format: Format) -> Result<()> {
        match self.missing_leaf() {
            Some(id) if format == Format::Libcpuid && (id.subleaf > 0 || id.leaf - id.range().leaf >= 32) => {
                let id = if id.subleaf > 0 { cpuid::EXTENDED } else { id };
                refuse!("libcpuid's format cannot hold leaf {:#x}, which this CPU's PMU needs; {USE_CPUID}", id.leaf)
            }
            Some(id) => refuse!("the dump is truncated or incomplete: CPU {number} lacks leaf {id}; {USE_CPUID}"),
            None => Ok(()),
        }
    }

    /// A leaf that the CPU has, that bears on the PMU, and that the dump lacks.
    fn missing_leaf(&self) -> Option<LeafId> {
        let cpu = self.cpuid();
        let mut needed = vec![cpuid::FEATURES];
        if Vendor::of(cpu.read(cpuid::BASIC_RANGE)) == Vendor::Intel {
            needed.extend([cpuid::MORE_FEATURES, cpuid::PERFMON, cpuid::ARCH_LBR]);
            needed.extend(cpu.has(cpuid::HYBRID).then_some(cpuid::CORE_KIND));
            if cpu.read(cpuid::BASIC_RANGE)[EAX] >= cpuid::EXTENDED.leaf {
                needed.extend([cpuid::MORE_FEATURES_1, cpuid::EXTENDED, cpuid::EXTENDED_COUNTERS]);
                needed.push(cpuid::EXTENDED_EVENTS);
            }
        } else {
            needed.extend([cpuid::AMD_RANGE, cpuid::AMD_FEATURES, cpuid::AMD_PERFMON]);
        }
        needed.into_iter().find(|&id| cpu.exists(id) && !self.leaves.contains_key(&id))
    }

    fn brand(&self) -> String {
        let registers = (0x8000_0002..=0x8000_0004).flat_map(|leaf| self.cpuid().read(LeafId::new(leaf, 0)));
        let text: String = registers.flat_map(u32::to_le_bytes).map(char::from).collect();
        text.split(|c: char| !c.is_ascii_graphic()).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
    }

    /// The maker, and what to know of it, unless it is Intel or AMD.
    fn other_vendor(&self) -> Option<(String, &'static str)> {
        let name = vendor_name(self.answer(0, 0))?;
        Some(match name.as_str() {
            "GenuineIntel" | "AuthenticAMD" => return None,
            "HygonGenuine" => ("Hygon".to_owned(), "which has AMD's PMU; its event encodings may differ from AMD's"),
            "CentaurHauls" | "  Shanghai  " => (
                "Zhaoxin or VIA".to_owned(),
                "which enumerates its PMU as Intel does; its event encodings may differ from Intel's",
            ),
            _ => (format!("{name:?}"), "which is read as Intel; its leaves and event encodings may differ"),
        })
    }

    pub(super) fn profile(&self, format: Format, recorded: Option<PerfCapabilities>, is_guest: bool) -> Profile {
        let (cpu, mut inferred) = (self.cpuid(), Vec::new());
        let mut pmu = self.pmu(recorded.unwrap_or_default());
        let mut vendor = pmu.vendor.to_string();
        if let Some((name, caveat)) = self.other_vendor() {
            inferred.push(format!("[cpu]: the vendor is {name}, {caveat}"));
            vendor = name;
        }
        inferred
            .extend(self.omitted.iter().map(|id| format!("[pmu]: leaf {id} is zero, as this tool leaves such out")));
        if recorded.is_none() && pmu.capabilities.is_some() && pmu.exists() {
            let (capabilities, basis) = likely_capabilities(&pmu, is_guest);
            inferred.push(format!("[capabilities]: the dump does not record that MSR for this CPU, so {basis}"));
            pmu = self.pmu(capabilities);
        }
        if is_guest && !pmu.is_intel() && !pmu.amd.core_extension {
            inferred.push("[pmu]: CPUID cannot tell four legacy counters from a PMU that is turned off".to_owned());
        }
        let rest = |(id, named): (LeafId, Registers)| {
            let raw = cpu.read(id);
            Some((id, std::array::from_fn(|at| raw[at] & !named[at]))).filter(|(_, rest)| *rest != [0; 4])
        };
        let description = Some(self.brand()).filter(|brand| !brand.is_empty());
        Profile {
            name: "imported".to_owned(),
            description: description.unwrap_or_else(|| format!("{vendor} {}", pmu.signature)),
            source: format!("{format}{}", if is_guest { ", taken in a guest" } else { "" }),
            inferred,
            uninterpreted: raw_leaves(&pmu, &BTreeMap::new()).into_iter().filter_map(rest).collect(),
            pmu: AnyPmu::X86(pmu),
        }
    }
}

/// A value for IA32_PERF_CAPABILITIES, and what it rests on.
fn likely_capabilities(pmu: &Pmu, is_guest: bool) -> (PerfCapabilities, String) {
    let model = |pmu: &Pmu| (pmu.vendor, pmu.signature.family(), pmu.signature.model());
    let siblings = BUILT_IN.iter().filter_map(|(name, text)| {
        let profile = Profile::from_toml(name, text).ok()?;
        let known = profile.x86().ok().filter(|known| model(known) == model(pmu))?;
        Some((name, known.capabilities?, CoreKind::of(known)))
    });
    // A hybrid CPU's kinds of core have one model number.
    match siblings.min_by_key(|(.., kind)| *kind != CoreKind::of(pmu)) {
        Some((name, capabilities, _)) if !is_guest => (capabilities, format!("it is as in the profile {name}")),
        // KVM offers full-width writes with version 2, and every part from version 4 has them.
        _ => {
            let full_width = is_guest || pmu.version >= 4;
            let lbr_format = if matches!(pmu.lbr, Some(Lbr::Architectural(_))) { ARCHITECTURAL_LBR_FORMAT } else { 0 };
            let capabilities = PerfCapabilities::new().with_full_width_writes(full_width).with_lbr_format(lbr_format);
            let writes = if full_width { "full-width writes are assumed" } else { "full-width writes are left out" };
            (capabilities, format!("{writes}, and PEBS and legacy LBR are not described"))
        }
    }
}
