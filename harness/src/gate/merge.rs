//! Putting the shards of a run together again.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::{Result, bail};
use indexmap::{IndexMap, IndexSet};
use pmucheck_cases::Group;

use super::setup::Setup;
use crate::offer;
use crate::result::Report;
use crate::text::one_line;

/// Machines that are otherwise alike get microcode updates at different times.
const FACTS_THAT_MAY_DIFFER: [&str; 1] = ["microcode"];

/// A report, and the name of its file.
type NamedReport = (String, Report);

/// All that the shards of one run have in common, by name.
fn identity(report: &Report) -> BTreeMap<String, String> {
    let selection = &report.selection;
    let filters = BTreeSet::from_iter(&selection.filters);
    let own = [
        ("setup", Setup::of(report).to_string()),
        ("pmucheck's version", report.pmucheck.clone()),
        ("pmucheck's build", report.build.clone().unwrap_or_default()),
        ("--baseline", report.baseline.as_ref().map_or("none".to_owned(), |used| digest(&used.section))),
        ("the filters", format!("{filters:?}")),
        ("--strict", selection.strict.to_string()),
        ("the number of shards", count_of(report).to_string()),
    ];
    let facts = report.host.facts.iter().filter(|(name, _)| !FACTS_THAT_MAY_DIFFER.contains(&name.as_str()));
    let fields = report.profile.fields.iter().map(|field| {
        (format!("the profile's {}", field.field), format!("asked {}, offered {}", field.asked, field.offered))
    });
    let own = own.into_iter().map(|(name, value)| (name.to_owned(), value));
    own.chain(facts.map(|(name, value)| (name.clone(), value.clone()))).chain(fields).collect()
}

fn digest(text: &str) -> String {
    format!("digest {:08x}", crc32fast::hash(text.as_bytes()))
}

fn index_of(report: &Report) -> u32 {
    report.selection.shard.map_or(1, |shard| shard.index)
}

fn count_of(report: &Report) -> u32 {
    report.selection.shard.map_or(1, |shard| shard.count)
}

/// One report for each whole run among `parts`.
pub fn merge(parts: Vec<NamedReport>) -> Result<Vec<Report>> {
    let mut runs = IndexMap::<_, Vec<_>>::new();
    for (position, part) in parts.into_iter().enumerate() {
        // Whole runs stay apart, however alike they are.
        let apart = if count_of(&part.1) == 1 { Some(position) } else { None };
        runs.entry((identity(&part.1), apart)).or_default().push(part);
    }
    for shards in runs.values_mut() {
        shards.sort_by_key(|(_, report)| index_of(report));
        if let Some(pair) = shards.windows(2).find(|pair| index_of(&pair[0].1) == index_of(&pair[1].1)) {
            bail!("{} and {} are both shard {} of the same run", pair[0].0, pair[1].0, index_of(&pair[0].1));
        }
    }
    let mut partial = runs.values().filter(|shards| count_of(&shards[0].1) as usize != shards.len());
    if let Some(shards) = partial.next() {
        bail!("{}{}", missing(shards), partial.next().map(|other| mismatch(&shards[0], &other[0])).unwrap_or_default());
    }
    runs.into_values().map(join).collect()
}

fn missing(shards: &[NamedReport]) -> String {
    let (name, first) = &shards[0];
    let count = count_of(first);
    let present: HashSet<_> = shards.iter().map(|(_, report)| index_of(report)).collect();
    let absent = (1..=count).filter(|index| !present.contains(index)).take(8).map(|index| format!("{index}/{count}"));
    let absent: Vec<_> = absent.collect();
    let more = if shards.len() + absent.len() < count as usize { " and more" } else { "" };
    format!("the run of {name} is missing shard {}{more}", absent.join(", "))
}

fn mismatch((name, report): &NamedReport, (other_name, other): &NamedReport) -> String {
    let (ours, theirs) = (identity(report), identity(other));
    let differing = ours.keys().chain(theirs.keys()).find(|key| ours.get(*key) != theirs.get(*key));
    differing.map_or(String::new(), |key| {
        let shown = |value: Option<&String>| value.map_or("nothing".to_owned(), |value| one_line(value));
        let (ours, theirs) = (shown(ours.get(key)), shown(theirs.get(key)));
        format!(
            "\n{other_name} is not of that run, as they differ in {key}:\n  {name}: {ours}\n  {other_name}: {theirs}"
        )
    })
}

fn join(mut shards: Vec<NamedReport>) -> Result<Report> {
    if shards.len() == 1 {
        return Ok(shards.remove(0).1);
    }
    let mut holders = HashMap::new();
    for (name, report) in &shards {
        for result in &report.results {
            if let Some(other) = holders.insert(&result.id, name) {
                bail!("{} is in both {other} and {name}, so they do not divide one run", result.id);
            }
        }
    }
    let mut results: Vec<_> = shards.iter_mut().flat_map(|(_, report)| std::mem::take(&mut report.results)).collect();
    results.sort_by_cached_key(|result| {
        (Group::ALL.iter().position(|group| group.name() == result.group()), result.id.clone())
    });
    let mut whole = Report { results, ..shards[0].1.clone() };
    whole.selection.shard = None;
    for fact in FACTS_THAT_MAY_DIFFER {
        let values: BTreeSet<_> =
            shards.iter().filter_map(|(_, report)| report.host.facts.get(fact).cloned()).collect();
        if !values.is_empty() {
            whole.host.facts.insert(fact.to_owned(), Vec::from_iter(values).join(", "));
        }
    }
    let reports = || shards.iter().map(|(_, report)| report);
    let union = |list: fn(&Report) -> &Vec<String>| IndexSet::<_>::from_iter(reports().flat_map(list).cloned());
    whole.offered = reports().fold(whole.offered, |least, shard| offer::common(least, &shard.offered));
    whole.verdict = reports().flat_map(|shard| &shard.verdict).find(|stored| stored.exit_code == 1).cloned();
    whole.interrupted = reports().any(|shard| shard.interrupted);
    whole.seconds = reports().map(|shard| shard.seconds).sum();
    whole.claims = reports().flat_map(|shard| shard.claims.clone()).collect();
    whole.not_verified = Vec::from_iter(union(|shard| &shard.not_verified));
    whole.gaps = Vec::from_iter(IndexSet::<_>::from_iter(reports().flat_map(|shard| shard.gaps.clone())));
    whole.kernel_warnings = Vec::from_iter(union(|shard| &shard.kernel_warnings));
    Ok(whole)
}
