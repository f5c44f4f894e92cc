//! What one run says about one feature.

use indexmap::IndexSet;

use crate::result::{CaseResult, Gap, GapKind, Report, Status};

#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Answer {
    Works,
    #[strum(to_string = "known bug")]
    KnownBug,
    Fails,
    Withheld,
    #[strum(to_string = "not checked")]
    NotChecked,
}

pub(super) struct Cell {
    pub answer: Answer,
    pub note: String,
}

impl Cell {
    pub fn new(answer: Answer, note: impl Into<String>) -> Self {
        Self { answer, note: note.into() }
    }

    pub fn of_gap(gap: &Gap) -> Self {
        match gap.kind {
            GapKind::NotOffered | GapKind::Withheld => Self::new(Answer::Withheld, &gap.what),
            GapKind::Unknown => Self::new(Answer::NotChecked, "no case checks it"),
            GapKind::NoAccess | GapKind::NoCounting | GapKind::SecondRun => Self::new(Answer::NotChecked, &gap.what),
        }
    }
}

/// All that a run has about a feature.
#[derive(Default)]
pub(super) struct Evidence<'a> {
    /// Each with the status of its part that is about the feature.
    pub results: Vec<(&'a CaseResult, Status)>,
    /// Says how it is withheld, if it is.
    pub withheld: Option<String>,
    /// Its cases also pass where it is absent.
    pub is_optional: bool,
}

/// The first of `names`, and how many others there are.
fn first_of<'a>(names: impl Iterator<Item = &'a str>) -> Option<String> {
    let names: IndexSet<_> = names.collect();
    let first = names.first()?;
    Some(if names.len() > 1 { format!("{first} and {} more", names.len() - 1) } else { (*first).to_owned() })
}

impl Evidence<'_> {
    /// `extent` says how much was seen, for a feature that works. No baseline has a say: what it accepts still fails.
    pub fn weigh(self, report: &Report, extent: String) -> Cell {
        let with = |wanted| self.results.iter().filter(move |(_, status)| *status == wanted).map(|(result, _)| *result);
        let hung = with(Status::Error).filter(|result| result.timed_out);
        if let Some(cases) = first_of(with(Status::Fail).chain(hung).map(CaseResult::case)) {
            return Cell::new(Answer::Fails, cases);
        }
        if let Some(how) = &self.withheld {
            return Cell::new(Answer::Withheld, how);
        }
        if let Some(cases) = first_of(with(Status::Error).map(CaseResult::case)) {
            return Cell::new(Answer::NotChecked, format!("an error in {cases}"));
        }
        if with(Status::Known).next().is_some() {
            let bugs = with(Status::Known).flat_map(|result| &result.misses).flat_map(|miss| &miss.bug);
            return Cell::new(Answer::KnownBug, first_of(bugs.map(|bug| bug.id.as_str())).unwrap_or_default());
        }
        let why_not = if !with(Status::Pass).any(CaseResult::saw_the_pmu) {
            let absent = with(Status::Pass).find_map(|result| result.absent.as_ref());
            let skipped = with(Status::Skip).find_map(|result| result.reason.clone());
            absent.map(|what| format!("cleanly absent: {what}")).or(skipped).unwrap_or("no case saw it".to_owned())
        } else if report.gaps.iter().any(|gap| gap.kind == GapKind::NoCounting) {
            "no general counter counts".to_owned()
        } else if self.is_optional && report.build.is_none() {
            "0.1.0 cannot tell it from absent".to_owned()
        } else {
            return Cell::new(Answer::Works, extent);
        };
        Cell::new(Answer::NotChecked, why_not)
    }
}
