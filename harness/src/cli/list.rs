//! `pmucheck list`.

use anyhow::Result;
use indexmap::IndexMap;
use pmucheck_cases::Tier;
use pmucheck_model::Fault;

use super::backend::{BackendArgs, Kind};
use super::filters;
use crate::output;
use crate::plan::Choice;
use crate::text::{columns, columns_within, window_width};

#[derive(clap::Args)]
pub struct Args {
    /// Ids, or their first parts [default: all]
    #[arg(value_name = "FILTER", value_parser = filters::parse)]
    filters: Vec<String>,
    /// List the id of every variant in this tier
    #[arg(long, ignore_case = true, value_parser = filters::tier_parser())]
    tier: Option<Tier>,
    /// List the faults that can be seeded into the model
    #[arg(long, conflicts_with_all = ["filters", "tier"])]
    faults: bool,
    #[command(flatten)]
    backend: BackendArgs,
}

pub fn run(args: Args) -> Result<()> {
    let rows: Vec<_> = if args.faults {
        Fault::all().map(|fault| [fault.name.to_string(), fault.summary.trim().to_owned()]).collect()
    } else {
        let plan = args.backend.open(Kind::Model)?.backend.plan;
        let choice = Choice::new(args.backend.filters_or_default(args.filters), args.tier.unwrap_or(Tier::Quick));
        filters::check(&plan, &choice)?;
        let variants = plan.select(&choice);
        if args.tier.is_some() {
            return Ok(output::write(None, variants.iter().map(|variant| variant.id() + "\n").collect::<String>())?);
        }
        let cases: IndexMap<_, _> =
            variants.iter().map(|variant| (variant.case.to_string(), variant.case.claim)).collect();
        cases.into_iter().map(|(id, claim)| [id, claim.to_owned()]).collect()
    };
    // A pipe gets one line for each, so that grep finds an id beside its claim.
    let text = window_width().map_or_else(|| columns(&rows), |width| columns_within(&rows, width));
    Ok(output::write(None, text)?)
}
