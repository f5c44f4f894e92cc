//! `pmucheck baseline`: what later runs are gated against.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};

use super::filters;
use crate::gate::{Baseline, Setup};
use crate::output;
use crate::result::{Report, Status};
use crate::text::counted;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// JSON reports: all shards of a run, or the runs of several hosts. `-` is standard input
    #[arg(required = true, value_name = "RUN.json")]
    runs: Vec<PathBuf>,
    /// Create or update FILE. Sections and cases that these runs do not cover are kept
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Record nothing but this from the runs: a failing id or its first parts, a bug, a gap or a lost part
    #[arg(long, value_name = "NAME", value_parser = filters::parse, requires_all = ["reason", "output"])]
    accept: Option<String>,
    /// Why it is accepted. The baseline keeps this when it is recorded again
    #[arg(long, value_name = "TEXT", requires = "accept")]
    reason: Option<String>,
}

/// Waits until no other command updates the file at `path`. The lock is on its folder, as writing replaces the file.
fn lock_for(path: &Path) -> io::Result<File> {
    let file = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let folder = File::open(file.parent().unwrap_or(&file))?;
    folder.lock()?;
    Ok(folder)
}

fn accept(baseline: &mut Baseline, runs: &[Report], name: &str, reason: &str) -> anyhow::Result<()> {
    let [run] = runs else { bail!("--accept takes one run, and these files hold {}", runs.len()) };
    baseline.accept(run, name, reason)
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let path = args.output.as_deref();
    output::check(path, &args.runs)?;
    let runs = crate::load::load_whole_runs(&args.runs)?;
    let file = path.filter(|path| !output::is_stdout(Some(path)) && (path.is_file() || !path.exists()));
    let _lock = file.map(lock_for).transpose().context("cannot lock the baseline's folder")?;
    let mut baseline = match path.filter(|path| output::would_replace(path)) {
        Some(path) => Baseline::load(path).context("the output file is left as it is")?,
        None => Baseline::default(),
    };
    if let Some((name, reason)) = args.accept.zip(args.reason) {
        accept(&mut baseline, &runs, &name, &reason)?;
        output::write(path, baseline.to_string())?;
        output::note(format_args!("accepted {name} for {}", Setup::of(&runs[0])));
        return Ok(ExitCode::SUCCESS);
    }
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
