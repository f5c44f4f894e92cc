//! `pmucheck list`.

use anyhow::Result;
use pmucheck_cases::Tier;
use pmucheck_model::Fault;

use super::target::{self, Kind, Target};
use crate::choice::Choice;
use crate::output;
use crate::text::columns;

#[derive(clap::Args)]
pub struct Args {
    /// Ids, or their first parts [default: all]
    #[arg(value_name = "FILTER", value_parser = target::filter)]
    filters: Vec<String>,
    /// List the id of every variant in this tier
    #[arg(long, ignore_case = true, value_parser = target::tier_parser())]
    tier: Option<Tier>,
    /// List the faults that can be seeded into the model
    #[arg(long, conflicts_with_all = ["filters", "tier"])]
    faults: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> Result<()> {
    if args.faults {
        let rows: Vec<_> =
            Fault::all().map(|fault| [fault.name.to_string(), fault.summary.trim().to_owned()]).collect();
        return Ok(output::write(None, columns(&rows))?);
    }
    let backend = args.target.open(Kind::Model)?.backend;
    let choice = Choice::new(args.target.filters_or_default(args.filters), args.tier.unwrap_or(Tier::Quick));
    target::check_filters(backend.as_ref(), &choice)?;
    let mut variants = backend.list(&choice);
    let text = if args.tier.is_some() {
        variants.into_iter().map(|(_, id)| id + "\n").collect()
    } else {
        variants.dedup_by_key(|(title, _)| *title);
        columns(&variants.iter().map(|(title, _)| [title.to_string(), title.claim().to_owned()]).collect::<Vec<_>>())
    };
    Ok(output::write(None, text)?)
}
