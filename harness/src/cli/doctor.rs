//! `pmucheck doctor`.

use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::backend::{Diagnosis, kvm};
use crate::gate::{Broken, Exit};
use crate::output;
use crate::text::columns;

pub fn run() -> Result<ExitCode> {
    let Diagnosis { facts, problems, is_usable } = kvm::diagnose().context(Broken)?;
    let mut paragraphs = vec![columns(&facts.into_iter().map(<[String; 2]>::from).collect::<Vec<_>>())];
    paragraphs.push(
        if is_usable { "This host has a usable virtual PMU.\n" } else { "This host has no usable virtual PMU.\n" }
            .to_owned(),
    );
    paragraphs.extend(problems.into_iter().map(|problem| format!("- {problem}\n")));
    paragraphs.retain(|paragraph| !paragraph.is_empty());
    output::write(None, paragraphs.join("\n"))?;
    Ok(if is_usable { Exit::Pass } else { Exit::NothingChecked }.code(false))
}
