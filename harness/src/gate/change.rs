//! How a result departs from what a baseline or an earlier run had.

use std::collections::{BTreeSet, HashMap};

use crate::result::{CaseResult, Miss, Status};

/// The key of a guest's early end, which is recorded like a miss.
const ENDING: &str = "ending";

/// How a variant came out, without what varies from run to run or from one edit of a case to the next.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Fingerprint {
    pub status: Status,
    /// A recognised bug is pinned to its symptoms by the case, so its id says all.
    pub bugs: BTreeSet<String>,
    /// Whatever else went wrong, each as `key: signature`.
    pub misses: BTreeSet<String>,
    /// How far a failure with recognised bugs reaches. Known bugs are left out, since some are races.
    pub misses_at_most: Option<usize>,
}

/// How far the recorded keys still name the same expectations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Matching {
    ByKey,
    /// The expectations may have changed places, so a miss is known by its counter and its signature.
    ByCounter,
    /// pmucheck has added or removed expectations.
    ByCount,
    /// One side is of format 1, and has only sentences.
    WithoutKeys,
}

/// The cases and bugs of the release that wrote format 1.
pub(super) fn is_known_to_format_1(id: &str) -> bool {
    include_str!("format_1.txt").lines().any(|line| line == id)
}

fn miss_line(miss: &Miss) -> String {
    format!("{}: {}", miss.key.as_ref().unwrap_or(&miss.subject), miss.signature)
}

/// A miss's line without the expectation's number, and an ending's without its words.
fn without_place(line: &str) -> (&str, &str) {
    match line.split_once(": ") {
        Some((ENDING, _)) => (ENDING, ""),
        Some((key, signature)) => (key.trim_end_matches(|c: char| c.is_ascii_digit()), signature),
        // Format 1 has an ending without a key.
        None => (ENDING, ""),
    }
}

/// How a failed guest came to an early end.
fn ending_of(result: &CaseResult) -> Option<String> {
    if result.status == Status::Fail { result.reason_without_addresses() } else { None }
}

fn unknown_misses(result: &CaseResult) -> usize {
    result.misses.iter().filter(|miss| !miss.is_known()).count()
}

impl Fingerprint {
    pub const PASS: Self =
        Self { status: Status::Pass, bugs: BTreeSet::new(), misses: BTreeSet::new(), misses_at_most: None };

    pub fn of(result: &CaseResult) -> Self {
        let unrecognised = result.misses.iter().filter(|miss| miss.bug.is_none());
        let bugs = BTreeSet::from_iter(result.misses.iter().filter_map(|miss| Some(miss.bug.as_ref()?.id.clone())));
        let ending = ending_of(result).map(|reason| format!("{ENDING}: {reason}"));
        // Where each miss is spelled out, a further one is noticed without a count.
        let is_counted = result.status == Status::Fail && !bugs.is_empty();
        Self {
            status: result.status,
            bugs,
            misses: unrecognised.map(miss_line).chain(ending).collect(),
            misses_at_most: if is_counted { Some(unknown_misses(result)) } else { None },
        }
    }

    /// This, widened by the misses that `bug` explains in `result`, and by no others.
    pub fn with_bug(&self, bug: &str, result: &CaseResult) -> Self {
        let mut wider = self.clone();
        wider.bugs.insert(bug.to_owned());
        let failing = result.misses.iter().filter(|miss| !miss.is_known() && wider.has_bug_of(miss)).count();
        wider.status = self.status.max(if failing > 0 { Status::Fail } else { Status::Known });
        if wider.status == Status::Fail {
            wider.misses_at_most = self.misses_at_most.max(Some(failing + self.misses.len()));
        }
        wider
    }

    fn has_bug_of(&self, miss: &Miss) -> bool {
        miss.bug.as_ref().is_some_and(|bug| self.bugs.contains(&bug.id))
    }

    /// The indexes of the misses of `now` that this does not cover.
    fn fresh_misses(&self, now: &CaseResult, matching: Matching, strict: bool) -> Vec<usize> {
        let open = now.misses.iter().enumerate().filter(|(_, miss)| !self.has_bug_of(miss));
        let mut open: Vec<_> = open.map(|(index, miss)| (index, miss, miss_line(miss))).collect();
        match matching {
            Matching::ByKey => open.retain(|(.., line)| !self.misses.contains(line)),
            Matching::ByCounter => {
                let mut unused = HashMap::<_, usize>::new();
                for (counter, signature) in self.misses.iter().map(|line| without_place(line)) {
                    *unused.entry(format!("{counter}{signature}")).or_default() += 1;
                }
                open.retain(|(.., line)| {
                    let (counter, signature) = without_place(line);
                    let left = unused.get_mut(&format!("{counter}{signature}")).filter(|left| **left > 0);
                    left.map(|left| *left -= 1).is_none()
                });
            }
            Matching::ByCount | Matching::WithoutKeys => {
                // A known bug that pmucheck has learnt to look for is no news about the host.
                let could_be_learnt = |id: &str| matching == Matching::ByCount || !is_known_to_format_1(id);
                open.retain(|(_, miss, _)| {
                    strict || !miss.bug.as_ref().is_some_and(|bug| bug.known && could_be_learnt(&bug.id))
                });
                // Format 1 holds equal sentences once.
                let sentences = BTreeSet::from_iter(open.iter().map(|(_, miss, _)| (&miss.subject, &miss.signature)));
                let count = if matching == Matching::ByCount { open.len() } else { sentences.len() };
                if count <= self.misses.iter().filter(|line| without_place(line).0 != ENDING).count() {
                    open.clear();
                }
            }
        }
        open.into_iter().map(|(index, ..)| index).collect()
    }

    fn covers_ending(&self, reason: &str, matching: Matching) -> bool {
        self.misses.iter().any(|line| {
            line == reason
                || line.split_once(": ") == Some((ENDING, reason))
                || matching != Matching::ByKey && without_place(line).0 == ENDING
        })
    }

    fn compare_failure(&self, now: &CaseResult, matching: Matching, strict: bool) -> Change {
        let (fresh, seen) = (self.fresh_misses(now, matching, strict), Self::of(now));
        let limit = if matching == Matching::ByCount { None } else { self.misses_at_most };
        let has_less = seen.misses.len() < self.misses.len() || limit.is_some_and(|limit| unknown_misses(now) < limit);
        if !fresh.is_empty() || ending_of(now).is_some_and(|reason| !self.covers_ending(&reason, matching)) {
            Change::Different { fresh }
        } else if self.status == Status::Fail && now.status == Status::Known {
            Change::Better(self.status)
        } else if limit.is_some_and(|limit| unknown_misses(now) > limit) {
            Change::Different { fresh: (0..now.misses.len()).collect() }
        } else if has_less && matching != Matching::WithoutKeys {
            Change::Narrower
        } else {
            Change::Same
        }
    }
}

/// A result against what was recorded for it. Without a baseline, nothing was.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Same,
    /// Not recorded, and either no failure or new to pmucheck.
    Unrecorded,
    /// Not recorded, and a failure.
    Failure,
    /// The harness broke where no verdict was recorded.
    Broke,
    /// It used to have this status, so the baseline is stale.
    Better(Status),
    /// It has only some of the recorded misses, so the baseline is stale.
    Narrower,
    /// It used to have this status.
    Worse(Status),
    /// It still fails, but with misses, given by their index, that were not recorded.
    Different {
        fresh: Vec<usize>,
    },
}

impl Change {
    /// For a result that nothing was recorded for.
    pub(super) fn alone(now: &CaseResult, strict: bool) -> Self {
        Self::between(None, now, Matching::ByKey, strict)
    }

    pub(super) fn between(was: Option<&Fingerprint>, now: &CaseResult, matching: Matching, strict: bool) -> Self {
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
            (Pass, Known) if was.fresh_misses(now, matching, strict).is_empty() => Self::Unrecorded,
            (Skip | Error, Error) => Self::Broke,
            (Skip | Error, _) if !fails => Self::Better(was.status),
            (Fail | Known, Pass) => Self::Better(was.status),
            (Fail | Known, Fail | Known) => was.compare_failure(now, matching, strict),
            _ => Self::Worse(was.status),
        }
    }

    pub fn is_red(&self) -> bool {
        matches!(self, Self::Failure | Self::Broke | Self::Worse(_) | Self::Different { .. })
    }

    /// Whether the result is better than what was recorded.
    pub fn is_stale(&self) -> bool {
        matches!(self, Self::Better(_) | Self::Narrower)
    }

    /// What happened to a result that is `now` so, where something was recorded and this is not it.
    pub fn in_words(&self, now: Status) -> Option<String> {
        match self {
            Self::Better(was) | Self::Worse(was) => Some(format!("was {was}, is now {now}")),
            Self::Narrower => Some("misses less than before".to_owned()),
            Self::Different { .. } => Some("fails differently than before".to_owned()),
            _ => None,
        }
    }
}
