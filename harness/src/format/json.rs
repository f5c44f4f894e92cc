//! The JSON report, with each result on a line of its own so that `grep` and `diff` work on it.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::Formatter;

use super::diff::Differences;
use crate::gate::Verdict;
use crate::result::{Conclusion, Report};

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    report: &'a Report,
    /// For other programs. pmucheck judges a stored report anew.
    verdict: Conclusion,
    #[serde(skip_serializing_if = "Option::is_none")]
    diff: Option<Differences>,
}

/// Starts a line for each item of the outer two levels.
#[derive(Default)]
struct Outline {
    depth: usize,
}

impl Outline {
    fn open<W: ?Sized + Write>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth += 1;
        out.write_all(bracket)
    }

    fn close<W: ?Sized + Write>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        out.write_all(if self.depth == 0 { b"\n" } else { b"" })?;
        out.write_all(bracket)
    }

    fn item<W: ?Sized + Write>(&self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"" } else { b"," })?;
        out.write_all(match self.depth {
            1 => b"\n  ",
            2 => b"\n    ",
            _ => b"",
        })
    }
}

impl Formatter for Outline {
    fn begin_array<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn end_array<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.item(out, first)
    }

    fn begin_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn end_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.item(out, first)
    }
}

/// Several runs give one document each, one after the other, as `cat` would.
pub(super) fn render(old: Option<&Report>, verdicts: &[Verdict]) -> serde_json::Result<Vec<u8>> {
    let mut out = Vec::new();
    for verdict in verdicts {
        let (exit, reason) = verdict.conclusion();
        let diff = old.map(|old| Differences::between(old, verdict));
        let document =
            Document { report: verdict.report, verdict: Conclusion { exit_code: exit.number(false), reason }, diff };
        document.serialize(&mut serde_json::Serializer::with_formatter(&mut out, Outline::default()))?;
        out.push(b'\n');
    }
    Ok(out)
}
