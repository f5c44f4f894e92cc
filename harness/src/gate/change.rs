//! How a result departs from what a baseline or an earlier run had.

use std::collections::BTreeSet;

use crate::result::{CaseResult, Miss, Status};

/// How a variant came out, without what varies from run to run or from one edit of a case to the next.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Fingerprint {
    pub status: Status,
    /// A recognised bug is pinned to its symptoms by the case, so its id says all.
    pub bugs: BTreeSet<String>,
    /// Whatever else went wrong.
    pub misses: BTreeSet<String>,
    /// How far the failure reaches. Known bugs are left out, since some are races.
    pub misses_at_most: usize,
}

fn miss_line(miss: &Miss) -> String {
    format!("{}: {}", miss.subject, miss.signature)
}

/// How a failed guest came to an early end.
fn ending_line(result: &CaseResult) -> Option<String> {
    if result.status == Status::Fail { result.reason_without_addresses() } else { None }
}

fn unknown_misses(result: &CaseResult) -> usize {
    result.misses.iter().filter(|miss| !miss.is_known()).count()
}

impl Fingerprint {
    pub const PASS: Self =
        Self { status: Status::Pass, bugs: BTreeSet::new(), misses: BTreeSet::new(), misses_at_most: 0 };

    pub fn of(result: &CaseResult) -> Self {
        let unrecognised = result.misses.iter().filter(|miss| miss.bug.is_none());
        Self {
            status: result.status,
            bugs: result.misses.iter().filter_map(|miss| Some(miss.bug.as_ref()?.id.clone())).collect(),
            misses: unrecognised.map(miss_line).chain(ending_line(result)).collect(),
            misses_at_most: unknown_misses(result),
        }
    }

    fn covers(&self, miss: &Miss) -> bool {
        miss.bug.as_ref().is_some_and(|bug| self.bugs.contains(&bug.id)) || self.misses.contains(&miss_line(miss))
    }

    fn compare_failure(&self, now: &CaseResult) -> Change {
        let fresh: Vec<_> = (0..now.misses.len()).filter(|&index| !self.covers(&now.misses[index])).collect();
        if !fresh.is_empty() || ending_line(now).is_some_and(|ending| !self.misses.contains(&ending)) {
            Change::Different { fresh }
        } else if self.status == Status::Fail && now.status == Status::Known {
            Change::Better(self.status)
        } else if self.status == Status::Fail && unknown_misses(now) > self.misses_at_most {
            Change::Different { fresh: (0..now.misses.len()).collect() }
        } else {
            Change::Same
        }
    }
}

/// A result against what was recorded for it. Without a baseline, nothing was.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Same,
    /// Not recorded, and no failure.
    Unrecorded,
    /// Not recorded, and a failure.
    Failure,
    /// The harness broke where no verdict was recorded.
    Broke,
    /// It used to have this status, so the baseline is stale.
    Better(Status),
    /// It used to have this status.
    Worse(Status),
    /// It still fails, but with misses, given by their index, that were not recorded.
    Different {
        fresh: Vec<usize>,
    },
}

impl Change {
    pub(super) fn between(was: Option<&Fingerprint>, now: &CaseResult, strict: bool) -> Self {
        use Status::{Error, Fail, Known, Pass, Skip};
        let fails = now.status == Fail || (strict && now.status == Known);
        let Some(was) = was else {
            return match now.status {
                Error => Self::Broke,
                _ if fails => Self::Failure,
                _ => Self::Unrecorded,
            };
        };
        match (was.status, now.status) {
            (Pass, Pass) | (Skip | Error, Skip) => Self::Same,
            (Skip | Error, Error) => Self::Broke,
            (Skip | Error, _) if !fails => Self::Better(was.status),
            (Fail | Known, Pass) => Self::Better(was.status),
            (Fail | Known, Fail | Known) => was.compare_failure(now),
            _ => Self::Worse(was.status),
        }
    }

    pub fn is_red(&self) -> bool {
        matches!(self, Self::Failure | Self::Broke | Self::Worse(_) | Self::Different { .. })
    }

    /// What happened to a result that is `now` so, where something was recorded and this is not it.
    pub fn in_words(&self, now: Status) -> Option<String> {
        match self {
            Self::Better(was) | Self::Worse(was) => Some(format!("was {was}, is now {now}")),
            Self::Different { .. } => Some("fails differently than before".to_owned()),
            _ => None,
        }
    }
}
