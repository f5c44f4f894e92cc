//! `pmucheck report`: stored runs in another format, merged, or against a baseline.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;

use super::deliver::ReportArgs;
use crate::text::counted;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// JSON reports (all shards of a run, or the runs of several hosts) or logs of boot images. `-` is standard input
    #[arg(required = true, value_name = "RUN.json|LOG")]
    runs: Vec<PathBuf>,
    /// What to call a run. Give it once for each run, in their order; '' keeps a run's own label
    #[arg(long = "label", value_name = "TEXT")]
    labels: Vec<String>,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let delivery = args.report.prepare(&args.runs)?;
    let mut runs = crate::load::load_whole_runs(&args.runs)?;
    ensure!(
        args.labels.is_empty() || args.labels.len() == runs.len(),
        "{} for {}: give --label once for each run. The shards of a run are one, and each boot in a log is one",
        counted(args.labels.len(), "label"),
        counted(runs.len(), "run")
    );
    runs.iter_mut().zip(&args.labels).for_each(|(run, label)| run.relabel(label));
    delivery.deliver_all(runs)
}
