//! How many results have each status.

use std::collections::BTreeMap;
use std::fmt;

use crate::result::{CaseResult, Status};
use crate::text::counted;

/// A status as people see it, where finding a feature absent is set apart from seeing it work.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Badge {
    Skip,
    Absent,
    Pass,
    Known,
    Error,
    Fail,
}

impl Badge {
    pub fn of(result: &CaseResult) -> Self {
        Self::within(result, result.status)
    }

    /// For `status`, which is that of a part of `result`.
    pub fn within(result: &CaseResult, status: Status) -> Self {
        if status == Status::Pass && result.absent.is_some() { Self::Absent } else { status.into() }
    }
}

impl From<Status> for Badge {
    fn from(status: Status) -> Self {
        match status {
            Status::Skip => Self::Skip,
            Status::Pass => Self::Pass,
            Status::Known => Self::Known,
            Status::Error => Self::Error,
            Status::Fail => Self::Fail,
        }
    }
}

pub(super) struct Totals(BTreeMap<Badge, usize>);

impl Totals {
    pub fn of<'a>(results: impl IntoIterator<Item = &'a CaseResult>) -> Self {
        results.into_iter().map(Badge::of).collect()
    }

    pub fn worst(&self) -> Badge {
        self.0.keys().copied().max().unwrap_or(Badge::Skip)
    }
}

impl FromIterator<Badge> for Totals {
    fn from_iter<I: IntoIterator<Item = Badge>>(badges: I) -> Self {
        let mut counts = BTreeMap::new();
        badges.into_iter().for_each(|badge| *counts.entry(badge).or_default() += 1);
        Self(counts)
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        use Badge::{Absent, Error, Fail, Known, Pass, Skip};
        let present = [Pass, Fail, Error, Known, Absent, Skip].into_iter().filter(|badge| self.0.contains_key(badge));
        let parts = present.map(|badge| match (badge, self.0[&badge]) {
            (Pass, count) => format!("{count} passed"),
            (Fail, count) => format!("{count} failed"),
            (Error, count) => counted(count, "error"),
            (Known, count) => format!("{count} known"),
            (Absent, count) => format!("{count} absent"),
            (Skip, count) => format!("{count} skipped"),
        });
        let text = parts.collect::<Vec<_>>().join(", ");
        f.pad(if text.is_empty() { "no results" } else { &text })
    }
}
