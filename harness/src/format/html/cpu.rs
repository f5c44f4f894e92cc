//! What the built-in profiles tell about a run's CPU: its name, and which cases are for its vendor.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use pmucheck_cases::cases;
use pmucheck_profiles::{Pmu, Profile, Vendor};

use crate::result::{AskedAndOffered, Host, Report};

/// Each x86 CPU that has a PMU, with its description.
static BUILT_IN: LazyLock<Vec<(String, Pmu)>> = LazyLock::new(|| {
    let described = |profile: Profile| Some((profile.description.clone(), profile.x86().ok()?.clone()));
    let profiles = Profile::built_in_names().map(|name| Profile::load(name).expect("built-in profiles are valid"));
    profiles.filter_map(described).filter(|(_, pmu)| pmu.exists()).collect()
});

/// `None` for another architecture.
pub(super) fn vendor(host: &Host) -> Option<Vendor> {
    let (name, _) = host.cpu.split_once('-')?;
    [Vendor::Intel, Vendor::Amd].into_iter().find(|vendor| vendor.to_string().eq_ignore_ascii_case(name))
}

/// The cases that apply to some CPU of `vendor`, or of any vendor.
pub(super) fn cases_for(vendor: Option<Vendor>) -> BTreeSet<String> {
    let pmus = || BUILT_IN.iter().map(|(_, pmu)| pmu).filter(|pmu| vendor.is_none_or(|vendor| vendor == pmu.vendor));
    cases().filter(|case| pmus().any(|pmu| case.applies_to(pmu))).map(ToString::to_string).collect()
}

/// One side of a numeric field of the profile.
pub(super) fn field(report: &Report, name: &str, side: fn(&AskedAndOffered) -> &str) -> Option<u32> {
    let value = side(report.profile.fields.iter().find(|field| field.field == name)?);
    value.strip_prefix("0x").map_or_else(|| value.parse(), |digits| u32::from_str_radix(digits, 16)).ok()
}

/// Whether the profile has the host's family and model, and so may give the CPU its name.
fn has_profile_of_its_cpu(report: &Report) -> bool {
    let [family, model] = ["cpu.family", "cpu.model"].map(|name| field(report, name, |field| &field.asked));
    family.zip(model).is_some_and(|(family, model)| report.host.cpu.ends_with(&format!("-{family:02x}-{model:02x}")))
}

/// A built-in description names one product, and in parentheses the code name that all of that model share.
fn code_name(description: &str) -> Option<&str> {
    Some(description.split_once('(')?.1.split_once(')')?.0)
}

/// The name of `host`'s CPU as people say it. Any of `reports` that ran on the same model may know it.
pub(super) fn name(host: &Host, reports: &[&Report]) -> String {
    if let Some((description, pmu)) = BUILT_IN.iter().find(|(_, pmu)| Host::with_cpu(pmu).cpu == host.cpu) {
        return code_name(description).map_or(description.clone(), |name| format!("{} {name}", pmu.vendor));
    }
    let alike = reports.iter().filter(|report| report.host.cpu == host.cpu && has_profile_of_its_cpu(report));
    let profiles = alike.map(|report| &report.profile);
    let names = profiles.clone().map(|profile| &profile.description).chain(profiles.map(|profile| &profile.name));
    names.into_iter().find(|name| !name.is_empty() && *name != "host").unwrap_or(&host.cpu).clone()
}
