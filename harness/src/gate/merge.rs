//! Putting the shards of a run together again.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::{Result, bail, ensure};
use pmucheck_cases::Group;

use super::Setup;
use crate::result::{Report, Shard};
use crate::text::one_line;

/// Machines that are otherwise alike get microcode updates at different times.
const FACTS_THAT_MAY_DIFFER: [&str; 1] = ["microcode"];

/// A report, and the name of its file.
type Part = (String, Report);

/// All that the shards of one run have in common, by name.
fn identity(report: &Report) -> BTreeMap<String, String> {
    let selection = &report.selection;
    let filters = BTreeSet::from_iter(&selection.filters);
    let own = [
        ("setup", Setup::of(report).to_string()),
        ("pmucheck's version", report.pmucheck.clone()),
        ("the filters", format!("{filters:?}")),
        ("--strict", selection.strict.to_string()),
        ("the number of shards", selection.shard.map_or(1, |shard| shard.count).to_string()),
    ];
    let facts = report.host.facts.iter().filter(|(name, _)| !FACTS_THAT_MAY_DIFFER.contains(&name.as_str()));
    let fields = report.profile.fields.iter().map(|field| {
        (format!("the profile's {}", field.field), format!("asked {}, offered {}", field.asked, field.offered))
    });
    let own = own.into_iter().map(|(name, value)| (name.to_owned(), value));
    own.chain(facts.map(|(name, value)| (name.clone(), value.clone()))).chain(fields).collect()
}

fn index_of(report: &Report) -> u32 {
    report.selection.shard.map_or(1, |shard| shard.index)
}

/// One report for each whole run among `parts`.
pub fn merge(parts: Vec<Part>) -> Result<Vec<Report>> {
    let (mut places, mut runs) = (HashMap::new(), Vec::<Vec<Part>>::new());
    for part in parts {
        let place = match part.1.selection.shard {
            Some(Shard { count: 2.., .. }) => *places.entry(identity(&part.1)).or_insert(runs.len()),
            _ => runs.len(),
        };
        runs.resize_with(runs.len().max(place + 1), Vec::new);
        runs[place].push(part);
    }
    for shards in &mut runs {
        shards.sort_by_key(|(_, report)| index_of(report));
        if let Some(pair) = shards.windows(2).find(|pair| index_of(&pair[0].1) == index_of(&pair[1].1)) {
            bail!("{} and {} are both shard {} of the same run", pair[0].0, pair[1].0, index_of(&pair[0].1));
        }
    }
    let mut partial = runs
        .iter()
        .filter(|shards| shards[0].1.selection.shard.is_some_and(|shard| shard.count as usize != shards.len()));
    if let Some(shards) = partial.next() {
        bail!("{}{}", missing(shards), partial.next().map(|other| mismatch(&shards[0], &other[0])).unwrap_or_default());
    }
    runs.into_iter().map(join).collect()
}

fn missing(shards: &[Part]) -> String {
    let (name, first) = &shards[0];
    let count = first.selection.shard.map_or(1, |shard| shard.count);
    let present: HashSet<_> = shards.iter().map(|(_, report)| index_of(report)).collect();
    let absent = (1..=count).filter(|index| !present.contains(index)).take(8).map(|index| format!("{index}/{count}"));
    let absent: Vec<_> = absent.collect();
    let more = if shards.len() + absent.len() < count as usize { " and more" } else { "" };
    format!("the run of {name} is missing shard {}{more}", absent.join(", "))
}

fn mismatch((name, report): &Part, (other_name, other): &Part) -> String {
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

fn without_repeats(mut items: Vec<String>) -> Vec<String> {
    let mut seen = HashSet::new();
    items.retain(|item| seen.insert(item.clone()));
    items
}

fn join(mut shards: Vec<Part>) -> Result<Report> {
    if shards.len() == 1 {
        return Ok(shards.remove(0).1);
    }
    let mut holders = HashMap::new();
    for (name, report) in &shards {
        for result in &report.results {
            let other = holders.insert(&result.id, name);
            ensure!(
                other.is_none(),
                "{} is in both {} and {name}, so they do not divide one run",
                result.id,
                other.unwrap_or(name)
            );
        }
    }
    drop(holders);
    let mut results: Vec<_> = shards.iter_mut().flat_map(|(_, report)| std::mem::take(&mut report.results)).collect();
    results.sort_by_cached_key(|result| {
        (Group::ALL.iter().position(|group| group.name() == result.group()), result.id.clone())
    });
    let mut whole = Report { results, ..shards[0].1.clone() };
    whole.selection.shard = None;
    for fact in FACTS_THAT_MAY_DIFFER {
        let values: BTreeSet<_> =
            shards.iter().filter_map(|(_, report)| report.host.facts.get(fact).cloned()).collect();
        whole.host.facts.extend((!values.is_empty()).then(|| (fact.to_owned(), Vec::from_iter(values).join(", "))));
    }
    for (_, shard) in shards.into_iter().skip(1) {
        whole.interrupted |= shard.interrupted;
        whole.seconds += shard.seconds;
        whole.claims.extend(shard.claims);
        whole.not_verified.extend(shard.not_verified);
        whole.kernel_warnings.extend(shard.kernel_warnings);
    }
    whole.not_verified = without_repeats(whole.not_verified);
    whole.kernel_warnings = without_repeats(whole.kernel_warnings);
    Ok(whole)
}
