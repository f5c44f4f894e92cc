//! `pmucheck baseline`: what later runs are gated against.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use crate::gate::{Baseline, Setup};
use crate::output;
use crate::result::Status;
use crate::text::counted;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// JSON reports: all shards of a run, or the runs of several hosts. `-` is standard input
    #[arg(required = true, value_name = "RUN.json")]
    runs: Vec<PathBuf>,
    /// Create or update FILE. Sections and cases that these runs do not cover are kept
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let path = args.output.as_deref();
    output::check(path, &args.runs)?;
    let mut baseline = match path.filter(|path| output::would_replace(path)) {
        Some(path) => Baseline::load(path).context("the output file is left as it is")?,
        None => Baseline::default(),
    };
    let runs = crate::load::load_whole_runs(&args.runs)?;
    baseline.record(&runs)?;
    output::write(path, baseline.to_string())?;
    for run in &runs {
        let failures = run.results.iter().filter(|result| result.status == Status::Fail).count();
        let (variants, failures) = (counted(run.results.len(), "variant"), counted(failures, "failure"));
        output::note(format_args!("recorded {variants}, with {failures}, for {}", Setup::of(run)));
        if !run.kernel_warnings.is_empty() {
            output::note("warning: that run's kernel warnings are not recorded, and will fail any run that has them");
        }
    }
    Ok(ExitCode::SUCCESS)
}
