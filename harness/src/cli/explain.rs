//! `pmucheck explain`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use pmucheck_cases::{Payload, Tier, bugs};
use pmucheck_guest::{Bug, BugKind};

use super::backend::{BackendArgs, Kind, Opened};
use super::filters;
use crate::backend::model;
use crate::output;
use crate::plan::{Choice, NoPayload};
use crate::recognition::standing;

#[derive(clap::Args)]
pub struct Args {
    /// A case, such as `events.branches`, one variant of it, or a bug, such as `global-ctrl-reset-zero`
    #[arg(value_parser = filters::parse)]
    id: String,
    #[command(flatten)]
    backend: BackendArgs,
}

pub fn run(args: Args) -> Result<()> {
    let text = match bugs::all().find(|bug| bug.id == args.id.replace('_', "-")) {
        Some(bug) => explain_bug(bug)?,
        None => explain_case(&args)?,
    };
    Ok(output::write(None, text)?)
}

fn explain_case(args: &Args) -> Result<String> {
    let Opened { backend, profile_name, .. } = args.backend.open(Kind::Model)?;
    let choice = Choice::new([&args.id], Tier::Quick);
    if let Err(error) = filters::check(&backend.plan, &choice) {
        let like: String =
            bugs::all().filter(|bug| bug.id.contains(&args.id)).flat_map(|bug| ["\n  ", bug.id]).collect();
        ensure!(like.is_empty(), "{error}\nThese bugs' ids contain it:{like}");
        return Err(error);
    }
    ensure!(args.id.contains('.'), "`{0}` is a group: `pmucheck list {0}` shows its cases", args.id);
    let variant = backend.plan.select(&choice).swap_remove(0);

    let mut text = format!("{}\n{}\n\n{}\n\n", variant.id(), variant.case.source, variant.case.claim);
    let place = format!("the backend {} with the profile {profile_name}", backend.kind);
    // A user who names no place means the case, wherever it applies.
    let mut elsewhere = model::showcases().filter_map(|(name, plan)| {
        Some((plan.payload(plan.select(&choice).first()?).ok()?, format!("the profile {name}")))
    });
    let names_no_place = args.backend.words().is_empty();
    match backend.payload(&variant) {
        Ok(payload) => describe(&mut text, &payload, &place)?,
        Err(panic @ NoPayload::Panicked(_)) => return Err(anyhow::Error::new(panic).context(variant.id())),
        Err(_) if names_no_place && let Some((payload, place)) = elsewhere.next() => {
            describe(&mut text, &payload, &place)?
        }
        Err(reason) => {
            writeln!(text, "It has no payload for {place}: it {reason}. Try another --profile or --backend.")?
        }
    }
    Ok(text)
}

fn describe(text: &mut String, payload: &Payload, place: &str) -> std::fmt::Result {
    let expectations = payload.expectations();
    writeln!(text, "Basis:")?;
    for basis in expectations.list.iter().map(|expectation| expectation.basis).collect::<BTreeSet<_>>() {
        writeln!(text, "  {}: {}", basis.kind(), basis.citation())?;
    }
    let symptoms = expectations.list.iter().flat_map(|expectation| &expectation.symptoms);
    for bug in symptoms.map(|symptom| (symptom.bug.id, symptom.bug)).collect::<BTreeMap<_, _>>().into_values() {
        writeln!(text, "\nRecognises {}, {}:\n  {}", bug.id, standing(bug), bug.summary)?;
    }
    for note in &expectations.not_verified {
        writeln!(text, "\nNot verified: {note}")?;
    }
    writeln!(text, "\nExpectations, for {place}:")?;
    for expectation in &expectations.list {
        writeln!(text, "  {}: {}  ({})", expectation.subject, expectation.wanted_in_words(), expectation.source)?;
    }
    write!(text, "\nPayload:\n{}", payload.listing())
}

/// The bug, and for each case that recognises it, the first variant and expectation in which it shows.
fn explain_bug(bug: &'static Bug) -> Result<String> {
    let mut found = IndexMap::new();
    // The crafted CPUIDs take much longer, and few bugs need one.
    let tiers = if bug.kind == BugKind::Disputed { &[][..] } else { &[Tier::Quick, Tier::Default] };
    for &tier in tiers {
        for (profile, plan) in model::showcases() {
            let variants = plan.select(&Choice::everything(tier));
            let distinct: IndexMap<_, _> = variants.iter().map(|it| (it.payload_key(&plan.target), it)).collect();
            for variant in distinct.into_values() {
                let case = variant.case.to_string();
                if !found.contains_key(&case)
                    && let Ok(payload) = plan.payload(variant)
                    && let Some(shown) = symptom_in_words(bug, &payload)
                {
                    found.insert(case, format!("  {}, with the profile {profile}\n{shown}", variant.id()));
                }
            }
        }
        if !found.is_empty() {
            break;
        }
    }
    let cases: String = found.into_values().collect();
    let mut text = format!("{}\n\n{}\nIt is {}.\n\nKind: {}\n", bug.id, bug.summary, standing(bug), bug.kind.name());
    if let Some(since) = bug.since {
        writeln!(text, "Oldest kernel seen with it: {since}")?;
    }
    if !bug.witness.is_empty() {
        writeln!(text, "Witness: {}.", bug.witness)?;
    }
    if !cases.is_empty() {
        write!(text, "\nRecognised by:\n{cases}")?;
    }
    Ok(text)
}

fn symptom_in_words(bug: &Bug, payload: &Payload) -> Option<String> {
    payload.expectations().list.iter().find_map(|expectation| {
        let is_miss =
            |seen: &RangeInclusive<u64>| ![seen.start(), seen.end()].iter().all(|it| expectation.wanted.contains(it));
        let symptom = expectation.symptoms.iter().find(|symptom| symptom.bug == bug && is_miss(&symptom.seen))?;
        let [least, most] = [symptom.seen.start(), symptom.seen.end()].map(|&seen| expectation.shown.value(seen));
        let seen = if least == most { least } else { format!("{least} to {most}") };
        let (subject, wanted) = (&expectation.subject, expectation.wanted_in_words());
        Some(format!("    {subject}: wanted {wanted}, and the bug gives {seen}\n    {}\n", expectation.source))
    })
}
