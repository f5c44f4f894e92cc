//! What a host offers, part by part, and which parts it has lost. The names of the parts are in users' baselines.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use pmucheck_cases::Target;
use pmucheck_guest::x86::Platform;
use pmucheck_profiles::{Counter, Lbr, Pmu, Profile, set_bits};

use crate::plan::Plan;
use crate::result::{Amount, Offer, Report};

/// Starts the name of a part of the host's whole PMU, of which a profile may give a guest less.
const HOST: &str = "host.";

fn each(members: impl Iterator<Item = impl ToString>) -> Amount {
    Amount::Each(Vec::from_iter(members.map(|member| member.to_string())).join(" "))
}

/// Each as `bit:name`. Only the bit is compared, since a later pmucheck may know a name for it.
fn events(pmu: &Pmu) -> Amount {
    let name = |bit| pmu.known_events().find(|event| event.bit() == bit).map_or("unknown", |event| event.name());
    each(set_bits(pmu.events().set.0.into()).map(|bit| format!("{bit}:{}", name(bit))))
}

/// The members of the set `ours` that `theirs` has too, and those that it lacks.
fn shared_and_lacking<'a>(ours: &'a str, theirs: &str) -> (Vec<&'a str>, Vec<&'a str>) {
    let present = BTreeSet::from_iter(theirs.split_whitespace().map(|member| member.split(':').next()));
    ours.split_whitespace().partition(|member| present.contains(&member.split(':').next()))
}

fn named(parts: impl IntoIterator<Item = (&'static str, Amount)>) -> Offer {
    parts.into_iter().map(|(name, amount)| (name.to_owned(), amount)).collect()
}

fn of_pmu(pmu: &Pmu) -> Offer {
    use Amount::{AtLeast, Flag};
    let pmu = if pmu.exists() { pmu } else { &Pmu::default() };
    let (capabilities, extended) = (pmu.capabilities.unwrap_or_default(), pmu.extended.unwrap_or_default());
    let (amd, lbr) = (pmu.amd, pmu.lbr_stack());
    let [lbr_eax, lbr_ebx, lbr_ecx] = if let Some(Lbr::Architectural(leaf)) = pmu.lbr { leaf } else { [0; 3] };
    let lbr_format = Some(capabilities.lbr_format()).filter(|&format| format != 0);
    let mut parts = named([
        ("version", AtLeast(pmu.version)),
        ("general_counters", each(pmu.general_counters().map(Counter::index))),
        ("general_width", AtLeast(pmu.general.width)),
        ("fixed_counters", each(pmu.fixed_counters().map(Counter::index))),
        ("fixed_width", AtLeast(if pmu.fixed_bits() == 0 { 0 } else { pmu.fixed.width })),
        ("events", events(pmu)),
        ("any_thread", Flag(pmu.has_any_thread())),
        ("debug_store", Flag(pmu.debug_store)),
        ("tsx", Flag(pmu.tsx)),
        ("leaf_0x23", Flag(pmu.extended.is_some())),
        ("umask2", Flag(extended.umask2)),
        ("equal_flag", Flag(extended.equal_flag)),
        ("slots_per_cycle", AtLeast(extended.slots_per_cycle)),
        ("perf_capabilities", Flag(pmu.capabilities.is_some())),
        ("full_width_writes", Flag(capabilities.full_width_writes())),
        ("perf_metrics", Flag(capabilities.perf_metrics())),
        ("smm_freeze", Flag(capabilities.smm_freeze())),
        ("pebs_format", AtLeast(capabilities.pebs_format())),
        ("pebs_trap", Flag(capabilities.pebs_trap())),
        ("pebs_arch_registers", Flag(capabilities.pebs_arch_registers())),
        ("pebs_baseline", Flag(capabilities.pebs_baseline())),
        ("pebs_output_to_trace", Flag(capabilities.pebs_output_to_trace())),
        ("pebs_timing", Flag(capabilities.pebs_timing())),
        ("lbr_format", each(lbr_format.into_iter())),
        ("lbr_depth", AtLeast(lbr.map_or(amd.lbr_depth, |lbr| lbr.depth()))),
        ("lbr_info", Flag(lbr.is_some_and(|lbr| lbr.info.is_some()))),
        ("lbr_mispredict", Flag(lbr.is_some_and(|lbr| lbr.mispredict.is_some()))),
        ("arch_lbr_depths", each(set_bits((lbr_eax as u8).into()).map(|bit| 8 * (bit + 1)))),
        // Each bit of CPUID.0x1C:EBX and ECX stands for a feature.
        ("arch_lbr_ebx_bits", each(set_bits(lbr_ebx.into()))),
        ("arch_lbr_ecx_bits", each(set_bits(lbr_ecx.into()))),
        ("core_extension", Flag(amd.core_extension)),
        ("l3_counters", AtLeast(amd.l3_counters)),
        ("fabric_counters", AtLeast(amd.fabric_counters)),
        ("memory_controller_counters", AtLeast(amd.memory_controller_counters)),
    ]);
    // A guest that does not know leaf 0x23 gets only these.
    if pmu.extended.is_some() {
        let older = Pmu { extended: None, ..pmu.clone() };
        parts.extend(named([
            ("leaf_0xa_general_counters", each(older.general_counters().map(Counter::index))),
            ("leaf_0xa_fixed_counters", each(older.fixed_counters().map(Counter::index))),
            ("leaf_0xa_events", events(&older)),
        ]));
    }
    parts
}

fn of_platform(platform: &Platform) -> Offer {
    use Amount::{AtLeast, Flag};
    let (at_once, services) = (platform.at_once, platform.services);
    named([
        ("general_counters_at_once", AtLeast(at_once.general)),
        // Which one the host's watchdog takes is not up to the hypervisor.
        ("fixed_counters_at_once", AtLeast(at_once.fixed_bits.count_ones() as u8)),
        ("fixed_counters_alone", each(set_bits(at_once.fixed_bits_alone.into()))),
        ("kvm_rules", Flag(platform.kvm_rules)),
        ("forced_emulation", Flag(platform.forced_emulation)),
        ("absent_msrs_fault", Flag(!platform.ignores_absent_msrs)),
        ("fresh_cpu", Flag(services.fresh_cpu)),
        ("host_steps", Flag(services.host_steps)),
        ("event_filter", Flag(services.event_filter)),
        ("masked_events", Flag(services.masked_events)),
        ("msr_filter", Flag(services.msr_filter)),
        ("pmu_disable", Flag(services.pmu_disable)),
        ("other_cpu", Flag(services.other_cpu)),
        ("nested", Flag(services.nested)),
        ("svm_enable", Flag(services.svm_enable)),
        ("second_msrs", Flag(services.second_msrs)),
    ])
}

/// What the guests of `plan` get. A POWER guest cannot ask, so there the cases alone show a loss.
pub fn of_plan(plan: &Plan) -> Offer {
    let Target::X86(target) = &plan.target else { return Offer::new() };
    let mut parts = if plan.obstacle.is_some() { of_pmu(&Pmu::default()) } else { of_pmu(&target.base) };
    parts.extend(of_pmu(&target.platform.offer).into_iter().map(|(name, amount)| (format!("{HOST}{name}"), amount)));
    parts.extend(of_platform(&target.platform));
    parts
}

/// What was offered in a run. A report of release 0.1.0 has only the guest's PMU, as the fields of a profile.
pub fn of_report(report: &Report) -> Offer {
    if !report.offered.is_empty() {
        return report.offered.clone();
    }
    let vendor = report.host.cpu.split('-').next().unwrap_or_default();
    let mut sections = BTreeMap::from([("cpu", format!("vendor = {vendor:?}\n"))]);
    for row in report.profile.fields.iter().filter(|row| row.offered != "-") {
        let (section, key) = row.field.split_once('.').unwrap_or(("pmu", &row.field));
        let value = match row.offered.strip_prefix('[') {
            Some(list) => format!("{:?}", Vec::from_iter(list.split([',', ' ', ']']).filter(|name| !name.is_empty()))),
            None => row.offered.clone(),
        };
        let _ = writeln!(sections.entry(section).or_default(), "{key} = {value}");
    }
    let text: String = sections.iter().map(|(section, keys)| format!("[{section}]\n{keys}")).collect();
    let profile = Profile::from_toml(&report.profile.name, &format!("format = 1\n{text}"));
    profile.ok().and_then(|profile| profile.x86().ok().map(of_pmu)).unwrap_or_default()
}

/// The parts of `offer` that a baseline needs: those that exist, and the host's only where the guest gets less.
pub fn floor(offer: &Offer) -> Offer {
    let says_more = |(name, amount): &(&String, &Amount)| {
        !is_nothing(amount) && name.strip_prefix(HOST).is_none_or(|name| offer.get(name) != Some(amount))
    };
    offer.iter().filter(says_more).map(|(name, amount)| (name.clone(), amount.clone())).collect()
}

fn is_nothing(amount: &Amount) -> bool {
    matches!(amount, Amount::Flag(false) | Amount::AtLeast(0)) || *amount == Amount::Each(String::new())
}

/// What `now` lacks of `was`, in words.
fn shortfall(was: &Amount, now: &Amount) -> Option<String> {
    match (was, now) {
        (Amount::Flag(was), Amount::Flag(now)) => (was > now).then(|| "gone".to_owned()),
        (Amount::AtLeast(was), Amount::AtLeast(now)) => (was > now).then(|| format!("was {was}, is now {now}")),
        (Amount::Each(was), Amount::Each(now)) => {
            let (_, lost) = shared_and_lacking(was, now);
            (!lost.is_empty()).then(|| format!("lost {}", lost.join(", ")))
        }
        _ => Some("was recorded as another kind of value; record it again".to_owned()),
    }
}

/// The parts of `floor` that `now` has less of, each with how. A part that `now` does not describe is unknown to the
/// pmucheck that made it.
pub fn losses(floor: &Offer, now: &Offer) -> Vec<(String, String)> {
    floor.iter().filter_map(|(name, was)| Some((name.clone(), shortfall(was, now.get(name)?)?))).collect()
}

/// The lesser of each part, so that a loss on the machine of one shard is a loss in the whole run.
pub fn common(mut offer: Offer, other: &Offer) -> Offer {
    for (name, theirs) in other {
        match (offer.entry(name.clone()).or_insert_with(|| theirs.clone()), theirs) {
            (Amount::Flag(ours), Amount::Flag(theirs)) => *ours &= theirs,
            (Amount::AtLeast(ours), Amount::AtLeast(theirs)) => *ours = *theirs.min(ours),
            (Amount::Each(ours), Amount::Each(theirs)) => {
                *ours = shared_and_lacking(ours, theirs).0.join(" ");
            }
            _ => {}
        }
    }
    offer
}

/// Whether `now` has something that `was` lacks.
pub fn has_gained(was: &Offer, now: &Offer) -> bool {
    floor(now).iter().any(|(name, now)| {
        let was = was.get(name).or_else(|| was.get(name.strip_prefix(HOST)?));
        was.is_none_or(|was| shortfall(now, was).is_some())
    })
}
