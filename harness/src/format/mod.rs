//! The formats in which reports are written.

pub(crate) mod diff;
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
        Ok(match self {
            Self::Pretty => pretty::render(verdicts, Layout::DOCUMENT).into(),
            Self::Html => html::render(verdicts).into(),
            Self::Ktap => ktap::render(verdicts).into(),
            Self::Json => json::render(verdicts)?,
            Self::Junit => junit::render(verdicts)?,
        })
    }
}
