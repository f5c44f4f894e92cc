//! The formats in which reports are written.

mod diff;
mod findings;
mod html;
mod json;
mod junit;
mod ktap;
mod margins;
pub(crate) mod pretty;
mod test_list;
mod totals;
pub(crate) mod words;

use std::path::Path;

use anyhow::Result;

use self::pretty::Layout;
use crate::gate::Verdict;
use crate::result::Report;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Pretty,
    Ktap,
    Json,
    Junit,
    Html,
}

impl Format {
    pub fn of_file(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "ktap" | "tap" => Some(Self::Ktap),
            "json" => Some(Self::Json),
            "xml" => Some(Self::Junit),
            "html" | "htm" => Some(Self::Html),
            _ => None,
        }
    }

    /// The whole report, as it goes into a file.
    pub fn render(self, verdicts: &[Verdict]) -> Result<Vec<u8>> {
        Subject::Runs(verdicts).render(self)
    }
}

/// What a document is about.
#[derive(Clone, Copy)]
pub(crate) enum Subject<'a> {
    Runs(&'a [Verdict<'a>]),
    /// `new` is the verdict against `old`.
    Diff {
        old: &'a Report,
        new: &'a Verdict<'a>,
    },
}

impl<'a> Subject<'a> {
    /// Those that decide the exit code.
    pub fn verdicts(self) -> &'a [Verdict<'a>] {
        match self {
            Self::Runs(verdicts) => verdicts,
            Self::Diff { new, .. } => std::slice::from_ref(new),
        }
    }

    pub fn text(self, layout: Layout) -> String {
        match self {
            Self::Runs(verdicts) => pretty::render(verdicts, layout),
            Self::Diff { old, new } => diff::render(old, new, layout),
        }
    }

    pub fn render(self, format: Format) -> Result<Vec<u8>> {
        let verdicts = self.verdicts();
        let old = if let Self::Diff { old, .. } = self { Some(old) } else { None };
        Ok(match format {
            Format::Pretty => self.text(Layout::DOCUMENT).into(),
            Format::Html => html::render(old, verdicts).into(),
            Format::Ktap => ktap::render(verdicts).into(),
            Format::Json => json::render(old, verdicts)?,
            Format::Junit => junit::render(verdicts)?,
        })
    }
}
