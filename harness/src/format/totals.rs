//! How many results have each status.

use std::collections::BTreeMap;
use std::fmt;

use crate::result::Status;
use crate::text::counted;

pub(super) struct Totals(BTreeMap<Status, usize>);

impl Totals {
    pub fn worst(&self) -> Status {
        self.0.keys().copied().max().unwrap_or(Status::Skip)
    }
}

impl FromIterator<Status> for Totals {
    fn from_iter<I: IntoIterator<Item = Status>>(statuses: I) -> Self {
        let mut counts = BTreeMap::new();
        statuses.into_iter().for_each(|status| *counts.entry(status).or_default() += 1);
        Self(counts)
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        use Status::{Error, Fail, Known, Pass, Skip};
        let present = [Pass, Fail, Error, Known, Skip].into_iter().filter(|status| self.0.contains_key(status));
        let parts = present.map(|status| match (status, self.0[&status]) {
            (Pass, count) => format!("{count} passed"),
            (Fail, count) => format!("{count} failed"),
            (Error, count) => counted(count, "error"),
            (Known, count) => format!("{count} known"),
            (Skip, count) => format!("{count} skipped"),
        });
        let text = parts.collect::<Vec<_>>().join(", ");
        f.pad(if text.is_empty() { "no results" } else { &text })
    }
}
