//! `pmucheck explain`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use anyhow::{Result, ensure};
use pmucheck_cases::Tier;

use super::target::{self, Kind, Target};
use crate::backend::{Explanation, model};
use crate::choice::Choice;
use crate::{output, verdict};

#[derive(clap::Args)]
pub struct Args {
    /// A case, such as `events.branches`, or one variant of it
    #[arg(value_parser = target::filter)]
    id: String,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> Result<()> {
    let opened = args.target.open(Kind::Model)?;
    let choice = Choice::new([&args.id], Tier::Quick);
    target::check_filters(opened.backend.as_ref(), &choice)?;
    ensure!(args.id.contains('.'), "`{0}` is a group: `pmucheck list {0}` shows its cases", args.id);
    let (title, id) = opened.backend.list(&choice).swap_remove(0);

    let mut text = format!("{id}\n\n{}\n\n", title.claim());
    let place = format!("the backend {} with the profile {}", opened.backend.facts().name, opened.profile_name);
    // A user who names no place means the case, wherever it applies.
    let elsewhere = || {
        let mut plans = model::showcases().filter(|_| args.target.words().is_empty());
        plans.find_map(|(name, plan)| Some((plan.explain(&args.id).ok()?, format!("the profile {name}"))))
    };
    let here = opened.backend.explain(&id).map(|explanation| (explanation, place.clone()));
    match here.or_else(|reason| elsewhere().ok_or(reason)) {
        Ok((explanation, place)) => describe(&mut text, &explanation, &place)?,
        Err(reason) => {
            writeln!(text, "It has no payload for {place}: it {reason}. Try another --profile or --backend.")?
        }
    }
    Ok(output::write(None, text)?)
}

fn describe(text: &mut String, Explanation { expectations, listing }: &Explanation, place: &str) -> std::fmt::Result {
    writeln!(text, "Basis:")?;
    for basis in expectations.list.iter().map(|expectation| expectation.basis).collect::<BTreeSet<_>>() {
        writeln!(text, "  {}: {}", basis.kind(), basis.citation())?;
    }
    let symptoms = expectations.list.iter().flat_map(|expectation| &expectation.symptoms);
    for bug in symptoms.map(|symptom| (symptom.bug.id, symptom.bug)).collect::<BTreeMap<_, _>>().into_values() {
        writeln!(text, "\nRecognises {}, {}:\n  {}", bug.id, verdict::standing(bug), bug.summary)?;
    }
    for note in &expectations.not_verified {
        writeln!(text, "\nNot verified: {note}")?;
    }
    writeln!(text, "\nExpectations, for {place}:")?;
    for expectation in &expectations.list {
        writeln!(text, "  {}: {}", expectation.subject, expectation.wanted_in_words())?;
    }
    write!(text, "\nPayload:\n{listing}")
}
