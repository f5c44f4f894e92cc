//! Keeping `--strict` and `--baseline` with a run, so that its report and its rerun line are judged as it was.

use std::path::Path;

use anyhow::{Context, Result};
use pmucheck_cases::Tier;

use super::baseline::Baseline;
use super::setup::Setup;
use super::verdict::Verdict;
use crate::result::{BackendKind, Report, UsedBaseline};

/// The options that end the rerun line of `report`. That of an image only builds one, and takes none.
fn rerun_options(report: &Report) -> Result<String> {
    let mut words = Vec::from_iter(report.selection.strict.then_some("--strict"));
    if let Some(baseline) = &report.baseline {
        // The tier selects the section.
        if report.selection.tier != Tier::Default.name() {
            words.extend(["--tier", &report.selection.tier]);
        }
        words.extend(["--baseline", &baseline.path]);
    }
    if words.is_empty() || report.backend == BackendKind::Image {
        return Ok(String::new());
    }
    Ok(format!(" {}", shlex::try_join(words)?))
}

/// Adds these options to those that `report` has. A baseline takes the place of an earlier one.
pub fn keep_options(report: &mut Report, strict: bool, baseline: Option<(&Path, &Baseline)>) -> Result<()> {
    let command = report.rerun.strip_suffix(&rerun_options(report)?).unwrap_or(&report.rerun).to_owned();
    report.selection.strict |= strict;
    if let Some((path, baseline)) = baseline {
        let section = baseline.section(&Setup::of(report))?.to_baseline().to_string();
        report.baseline = Some(UsedBaseline { path: path.display().to_string(), section });
    }
    report.rerun = command + &rerun_options(report)?;
    Ok(())
}

/// The verdict on `report` under the options that it has.
pub fn verdict_on(report: &Report) -> Result<Verdict<'_>> {
    let Some(used) = &report.baseline else { return Ok(Verdict::new(report, false, None)) };
    let baseline = Baseline::parse(&used.section).context("cannot use the baseline that the report holds")?;
    Ok(Verdict::new(report, false, Some(baseline.section(&Setup::of(report))?)))
}
