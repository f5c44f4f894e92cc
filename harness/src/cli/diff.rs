//! `pmucheck diff`: two runs, by case and by host facts.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::deliver::Destination;
use crate::format::Subject;
use crate::gate::Verdict;
use crate::output;
use crate::result::Report;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The earlier run's JSON report
    #[arg(value_name = "OLD.json")]
    old: PathBuf,
    /// The later run's JSON report
    #[arg(value_name = "NEW.json")]
    new: PathBuf,
    #[command(flatten)]
    destination: Destination,
}

fn only_run(path: &Path) -> Result<Report> {
    let mut runs = crate::load::load(path)?;
    ensure!(runs.len() == 1, "{} holds {} runs, and a diff takes one from each file", path.display(), runs.len());
    Ok(runs.remove(0))
}

pub fn run(args: Args) -> Result<ExitCode> {
    output::check_replaceable(args.destination.output.as_deref(), &[args.old.clone(), args.new.clone()])?;
    let (old, new) = (only_run(&args.old)?, only_run(&args.new)?);
    let verdict = Verdict::against_run(&new, &old);
    Ok(args.destination.write(Subject::Diff { old: &old, new: &verdict }, false)?.code(false))
}
