//! Reading stored reports.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pmucheck_guest::x86::image::log;
use serde::Deserialize;

use crate::backend::image;
use crate::result::{Report, SCHEMA, Shard, Status};

const MAX_BYTES: u64 = 512 << 20;

/// The runs in the files at `paths`, with shards merged.
pub fn load_whole_runs(paths: &[PathBuf]) -> Result<Vec<Report>> {
    let mut parts = Vec::new();
    for path in paths {
        parts.extend(load(path)?.into_iter().map(|report| (path.display().to_string(), report)));
    }
    crate::gate::merge(parts)
}

/// The runs in a file, as they are. There is at least one.
pub fn load(path: &Path) -> Result<Vec<Report>> {
    let read = || parse(&pmucheck_profiles::read_text(path, MAX_BYTES)?);
    read().with_context(|| format!("cannot use {} as a report", path.display()))
}

/// Tells by content what kind of record of a run `text` is.
pub fn parse(text: &str) -> Result<Vec<Report>> {
    let reports = match text.trim_start() {
        "" => bail!("it is empty"),
        // A console's noise may start with a brace too.
        json if json.starts_with('{') && (json.contains("\"schema\"") || !json.contains(log::TAG)) => parse_json(text)?,
        _ => image::reports_in(text)?,
    };
    ensure!(!reports.is_empty(), "it is not what `pmucheck run --format json` writes, nor the log of a boot image");
    reports.iter().try_for_each(validate)?;
    Ok(reports)
}

fn check_schema(schema: u32) -> Result<()> {
    ensure!(schema == SCHEMA, "it has schema {schema}, and this pmucheck reads schema {SCHEMA}");
    Ok(())
}

fn parse_json(text: &str) -> Result<Vec<Report>> {
    #[derive(Deserialize)]
    struct Versioned {
        schema: u32,
    }
    serde_json::Deserializer::from_str(text).into_iter().collect::<Result<_, _>>().or_else(
        |error: serde_json::Error| {
            ensure!(!error.is_eof(), "it is cut short at line {}", error.line());
            // A later schema explains the error better than the first field that does not fit.
            if let Some(Ok(Versioned { schema })) = serde_json::Deserializer::from_str(text).into_iter().next() {
                check_schema(schema)?;
            }
            Err(error.into())
        },
    )
}

/// Ids go unescaped into KTAP and commands, and statuses are trusted by the gate.
fn validate(report: &Report) -> Result<()> {
    check_schema(report.schema)?;
    if let Some(Shard { index, count }) = report.selection.shard {
        ensure!((1..=count).contains(&index), "there is no shard {index} of {count}");
    }
    let mut ids = HashSet::with_capacity(report.results.len());
    for result in &report.results {
        let id = &result.id;
        let is_name =
            |part: &str| !part.is_empty() && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        ensure!(
            !result.variant().is_empty() && id.split('.').all(is_name),
            "{id:?} is not an id of the form group.case.variant"
        );
        ensure!(ids.insert(id), "{id} has two results");
        ensure!(result.status != Status::Pass || result.misses.is_empty(), "{id} is marked as a pass, but has misses");
    }
    Ok(())
}
