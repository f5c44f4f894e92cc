//! One cause is one finding, however many variants it fails.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;

use super::words::{self, Row};
use crate::gate::rule::{Rule, is_mask};
use crate::gate::{Change, Verdict};
use crate::result::{BugFacts, CaseResult, Miss, Status, group_by};
use crate::text::counted;

/// How many other ways of failing a finding names.
const OTHER_SYMPTOMS: usize = 3;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Cause<'a> {
    Bug(&'a str),
    /// What no recognised bug explains in a case. One cause with several symptoms is likelier than two causes.
    Unexplained {
        case: &'a str,
    },
    /// A skip, an error or a guest's early end.
    Reason(Status, String),
    Miss {
        citation: &'a str,
        subject: &'a str,
        signature: &'a str,
    },
}

/// One variant's share in a finding.
struct Share<'a> {
    cause: Cause<'a>,
    result: &'a CaseResult,
    change: &'a Change,
    misses: Vec<&'a Miss>,
}

impl<'a> Share<'a> {
    /// The first thing that went wrong.
    fn symptom(&self) -> Cause<'a> {
        match self.misses.first() {
            Some(Miss { basis, subject, signature, .. }) => {
                Cause::Miss { citation: &basis.citation, subject, signature }
            }
            None => Cause::Reason(self.result.status, self.result.reason_without_addresses().unwrap_or_default()),
        }
    }

    fn symptom_in_words(&self) -> String {
        self.misses
            .first()
            .map_or_else(|| self.result.reason.clone().unwrap_or_default(), |miss| words::miss_in_words(miss))
    }
}

pub(super) struct Finding<'a> {
    /// The simplest variant comes first.
    shares: Vec<Share<'a>>,
}

/// Orders variants by how far they are from the profile as it is.
fn intricacy(result: &CaseResult) -> (usize, u32, u128) {
    let fields = result.configuration.iter();
    let mask_bits = fields.clone().filter(|(field, _)| is_mask(field)).map(|(_, mask)| mask.count_ones()).sum();
    (fields.len(), mask_bits, fields.map(|(_, value)| u128::from(*value)).sum())
}

fn shares_of<'a>(
    result: &'a CaseResult,
    change: &'a Change,
    misses: Vec<&'a Miss>,
    with_reason: bool,
) -> Vec<Share<'a>> {
    let share = |cause, misses| Share { cause, result, change, misses };
    let (recognised, rest): (Vec<_>, Vec<_>) = misses.into_iter().partition(|miss| miss.bug.is_some());
    let bugs = group_by(recognised, |miss| miss.bug.as_ref().map_or("", |bug| &bug.id));
    let mut shares: Vec<_> = bugs.into_iter().map(|(id, misses)| share(Cause::Bug(id), misses)).collect();
    if !rest.is_empty() || (with_reason && (result.reason.is_some() || shares.is_empty())) {
        let mut unexplained = share(Cause::Unexplained { case: result.case() }, rest);
        if result.status != Status::Fail {
            unexplained.cause = unexplained.symptom();
        }
        shares.push(unexplained);
    }
    shares
}

fn gather<'a>(shares: impl Iterator<Item = Share<'a>>) -> Vec<Finding<'a>> {
    let (mut places, mut findings) = (HashMap::new(), Vec::<Finding>::new());
    for share in shares {
        let place = *places.entry(share.cause.clone()).or_insert(findings.len());
        if place == findings.len() {
            findings.push(Finding { shares: Vec::new() });
        }
        findings[place].shares.push(share);
    }
    findings.iter_mut().for_each(|finding| finding.shares.sort_by_cached_key(|share| intricacy(share.result)));
    findings
}

/// Gathers by cause, and then joins the cases whose simplest variants fail in the very same way.
fn findings<'a>(shares: impl Iterator<Item = Share<'a>>) -> Vec<Finding<'a>> {
    gather(gather(shares).into_iter().flat_map(|Finding { shares }| {
        let cause = match &shares[0].cause {
            Cause::Unexplained { .. } => shares[0].symptom(),
            cause => cause.clone(),
        };
        shares.into_iter().map(move |share| Share { cause: cause.clone(), ..share })
    }))
}

/// What makes the run red, failures before errors and skips.
pub(super) fn red<'a>(verdict: &'a Verdict) -> Vec<Finding<'a>> {
    let mut red = findings(verdict.results().filter(|(_, change)| change.is_red()).flat_map(|(result, change)| {
        let misses = match change {
            Change::Different { fresh } => fresh.iter().map(|&index| &result.misses[index]).collect(),
            _ => result
                .misses
                .iter()
                .filter(|miss| verdict.strict || result.status == Status::Known || !miss.is_known())
                .collect(),
        };
        shares_of(result, change, misses, true)
    }));
    red.sort_by_key(|finding| std::cmp::Reverse(finding.example().status));
    red
}

/// The bugs that the newest KVM is recorded to have.
pub(super) fn known<'a>(verdict: &'a Verdict) -> Vec<Finding<'a>> {
    findings(verdict.results().flat_map(|(result, change)| {
        shares_of(result, change, result.misses.iter().filter(|miss| miss.is_known()).collect(), false)
    }))
}

/// The failures that were there before.
pub(super) fn accepted<'a>(verdict: &'a Verdict) -> Vec<Finding<'a>> {
    let failed = verdict.results().filter(|(result, change)| result.status == Status::Fail && !change.is_red());
    findings(failed.flat_map(|(result, change)| {
        shares_of(result, change, result.misses.iter().filter(|miss| !miss.is_known()).collect(), true)
    }))
}

/// The id of a lone variant, or else their cases, or else their groups.
pub(super) fn extent<'a>(results: impl ExactSizeIterator<Item = &'a CaseResult>) -> String {
    const NAMED: usize = 3;
    let variants = counted(results.len(), "variant");
    let cases = group_by(results, CaseResult::case);
    match cases.len() {
        1 if cases[0].len() == 1 => cases[0][0].id.clone(),
        ..=NAMED => format!("{variants} of {}", names(&cases)),
        count => {
            format!("{variants} of {count} cases in {}", names(&group_by(cases.values(), |results| results[0].group())))
        }
    }
}

fn names<T>(groups: &IndexMap<&str, T>) -> String {
    groups.keys().copied().collect::<Vec<_>>().join(", ")
}

impl<'a> Finding<'a> {
    pub fn example(&self) -> &'a CaseResult {
        self.shares[0].result
    }

    pub fn bug(&self) -> Option<&'a BugFacts> {
        self.shares[0].misses.first()?.bug.as_ref()
    }

    pub fn extent(&self) -> String {
        extent(self.shares.iter().map(|share| share.result))
    }

    /// The cause in one line.
    pub fn title(&self) -> String {
        match self.bug() {
            Some(bug) => format!("{}: {} ({})", bug.id, bug.summary.trim_end_matches('.'), bug.standing),
            None => self.shares[0].symptom_in_words(),
        }
    }

    pub fn rows(&self, verdict: &Verdict) -> Vec<Row> {
        let Share { result, change, ref misses, .. } = self.shares[0];
        let mut rows = Vec::from_iter(change.in_words(result.status).map(|words| ("change", words)));
        if self.shares.len() > 1 {
            rows.push(("scope", format!("{}; this is the simplest", self.extent())));
        }
        rows.extend(self.deciding_fields(verdict).map(|fields| ("when", fields)));
        rows.extend(words::detail(verdict.report, result, misses));
        rows.extend(self.other_symptoms().map(|symptom| ("also", symptom)));
        rows
    }

    /// An example of each other rule that is broken, and each other early end, in case it has a cause of its own.
    fn other_symptoms(&self) -> impl Iterator<Item = String> {
        let unexplained = self.shares.iter().filter(|_| self.bug().is_none());
        let kinds = group_by(unexplained, |share| match share.symptom() {
            Cause::Miss { citation, .. } => Cause::Miss { citation, subject: "", signature: "" },
            reason => reason,
        });
        kinds.into_iter().skip(1).take(OTHER_SYMPTOMS).map(|(_, shares)| {
            let (count, example) = (counted(shares.len(), "variant"), shares[0]);
            format!("in another way in {count}, such as {}:\n{}", example.result.id, example.symptom_in_words())
        })
    }

    /// What tells the variants of this finding from those of the same cases that ran without it.
    fn deciding_fields(&self, verdict: &Verdict) -> Option<String> {
        let members: Vec<_> = self.shares.iter().map(|share| share.result).collect();
        let cases: HashSet<_> = members.iter().map(|result| result.case()).collect();
        let ids: HashSet<_> = members.iter().map(|result| &result.id).collect();
        let spared = |result: &&CaseResult| {
            result.was_checked()
                && result.reason.is_none()
                && cases.contains(result.case())
                && !ids.contains(&result.id)
        };
        let others: Vec<_> = verdict.report.results.iter().filter(spared).collect();
        let Rule { conditions, exact } = Rule::separating(&members, others);
        let conditions = conditions.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ");
        (!conditions.is_empty()).then(|| match exact {
            true => format!("{conditions} (always then, and only then)"),
            false => format!("{conditions} (only then, but not always)"),
        })
    }
}
