//! How many results have each status.

use std::fmt;

use crate::result::Status;
use crate::text::counted;

#[derive(Clone, Copy, Default)]
pub(super) struct Totals([usize; 5]);

impl Totals {
    pub fn count(self, status: Status) -> usize {
        self.0[status as usize]
    }

    pub fn worst(self) -> Status {
        let mut statuses = [Status::Fail, Status::Error, Status::Known, Status::Pass].into_iter();
        statuses.find(|&status| self.count(status) > 0).unwrap_or(Status::Skip)
    }
}

impl FromIterator<Status> for Totals {
    fn from_iter<I: IntoIterator<Item = Status>>(statuses: I) -> Self {
        let mut totals = Self::default();
        statuses.into_iter().for_each(|status| totals.0[status as usize] += 1);
        totals
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        use Status::{Error, Fail, Known, Pass, Skip};
        let present = [Pass, Fail, Error, Known, Skip].into_iter().filter(|&status| self.count(status) > 0);
        let parts = present.map(|status| match (status, self.count(status)) {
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
