//! `pmucheck report`: stored runs in another format, merged, or against a baseline.

use std::path::PathBuf;
use std::process::ExitCode;

use super::deliver::ReportArgs;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// JSON reports (all shards of a run, or the runs of several hosts) or logs of boot images. `-` is standard input
    #[arg(required = true, value_name = "RUN.json|LOG")]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.report.prepare(&args.runs)?.deliver_all(crate::load::load_whole_runs(&args.runs)?)
}
