//! Firecracker's fingerprints, and the JSON patches that look like them.

use serde::Deserialize;

use super::format::{self, Listing};
use crate::{Error, Result, msr};

#[derive(Deserialize)]
struct Configuration {
    guest_cpu_config: Option<Box<Configuration>>,
    #[serde(default)]
    cpuid_modifiers: Vec<Leaf>,
    #[serde(default)]
    msr_modifiers: Vec<Msr>,
}

#[derive(Deserialize)]
struct Leaf {
    leaf: String,
    subleaf: String,
    modifiers: Vec<Register>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Name {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

#[derive(Deserialize)]
struct Register {
    register: Name,
    bitmap: String,
}

#[derive(Deserialize)]
struct Msr {
    addr: String,
    bitmap: String,
}

const USE_A_DUMP: &str = "import `cpuid -r` from a guest that runs with it";

fn template() -> Error {
    Error::Invalid(format!("this is a Firecracker template: only a patch on a host's CPUID, not a dump; {USE_A_DUMP}"))
}

fn number<T: TryFrom<u64>>(text: &str) -> Result<T> {
    let digits = text.replace('_', "").to_ascii_lowercase();
    let number = match digits.split_at_checked(2) {
        Some(("0b", bits)) if bits.contains('x') => return Err(template()),
        Some(("0b", bits)) => u64::from_str_radix(bits, 2),
        Some(("0x", hex)) => u64::from_str_radix(hex, 16),
        _ => digits.parse(),
    };
    number
        .ok()
        .and_then(|number| number.try_into().ok())
        .ok_or_else(|| Error::Invalid(format!("{text:?} is not a valid number")))
}

/// The leaves of a fingerprint, or `None` if the text is not JSON of this kind.
pub(super) fn read(text: &str) -> Result<Option<Listing>> {
    if text.contains("\"adjustments\"") {
        refuse!("this is a Cloud Hypervisor profile: only a patch on a host's CPUID, not a dump; {USE_A_DUMP}");
    }
    if !text.contains("\"cpuid_modifiers\"") {
        return Ok(None);
    }
    let unquoted = text.lines().map(|line| line.trim_start_matches(['>', ' ', '\t']));
    let json = unquoted.skip_while(|line| !line.starts_with('{')).collect::<Vec<_>>().join("\n");
    let outer = Configuration::deserialize(&mut serde_json::Deserializer::from_str(&json))
        .map_err(|error| Error::Invalid(format!("this Firecracker file is cut off or damaged: {error}")))?;
    let configuration = outer.guest_cpu_config.as_deref().unwrap_or(&outer);

    let mut leaves = Vec::new();
    for leaf in &configuration.cpuid_modifiers {
        let read = |name: Name| {
            let modifier = leaf.modifiers.iter().find(|modifier| modifier.register == name);
            number(&modifier.ok_or_else(template)?.bitmap)
        };
        let registers = [read(Name::Eax)?, read(Name::Ebx)?, read(Name::Ecx)?, read(Name::Edx)?];
        leaves.push((number(&leaf.leaf)?, number(&leaf.subleaf)?, registers));
    }
    leaves.sort();
    if leaves.first().is_none_or(|(leaf, ..)| *leaf != 0) {
        return Err(template());
    }
    let leaf = |(leaf, subleaf, registers)| format::Leaf { leaf, subleaf: Some(subleaf), registers };
    let mut listing = Listing::default();
    listing.views.insert(String::new(), leaves.into_iter().map(leaf).collect());
    for register in &configuration.msr_modifiers {
        if number::<u32>(&register.addr)? == msr::PERF_CAPABILITIES.0 {
            listing.capabilities.insert(number(&register.bitmap)?);
        }
    }
    Ok(Some(listing))
}
