//! From expectations and observations to a result, for any architecture and backend.

use std::collections::BTreeMap;

use pmucheck_guest::{Bug, BugStatus, Expectation, Expectations, Observations, PmuMode, Shown};
use pmucheck_profiles::{Field, Vendor};

use crate::result::{BasisFacts, BugFacts, CaseResult, FieldDifference, Miss, Status};

/// What may be said about a miss that has the symptom of one of KVM's bugs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recognition {
    /// Nothing: the hypervisor is another.
    None,
    /// The bug is named, and the miss is a failure all the same.
    Named,
    /// On real KVM, a miss is `known` if the newest kernel is recorded to have the bug on such a host.
    Kvm(Vendor, PmuMode),
}

impl CaseResult {
    /// A result without checks, for the methods below to fill in.
    pub fn new(id: String, needs_pmu: bool) -> Self {
        let (configuration, counters) = (BTreeMap::new(), BTreeMap::new());
        Self {
            id,
            status: Status::Error,
            checks: 0,
            needs_pmu,
            reason: None,
            misses: Vec::new(),
            configuration,
            cpuid: None,
            counters,
        }
    }

    /// The result of a case that was skipped, broke, or ended before its checks.
    pub fn cut_short(self, status: Status, reason: impl Into<String>) -> Self {
        Self { status, reason: Some(reason.into()), ..self }
    }

    /// The result of a payload that ran to its end record.
    pub fn judged(
        mut self,
        expectations: &Expectations,
        observations: &Observations,
        recognition: Recognition,
    ) -> Self {
        if expectations.list.is_empty() {
            return self.cut_short(Status::Error, "the case checked nothing");
        }
        let has_grid = self.id.starts_with("events.");
        let mut counters = BTreeMap::new();
        self.status = Status::Pass;
        for expectation in &expectations.list {
            let miss = expectation.miss(observations).map(|seen| describe(expectation, seen, recognition));
            let status = match &miss {
                None => Status::Pass,
                Some(Miss { bug: Some(BugFacts { known: true, .. }), .. }) => Status::Known,
                Some(_) => Status::Fail,
            };
            if let Some(counter) = expectation.counter.filter(|_| has_grid) {
                let worst = counters.entry(counter).or_insert(status);
                *worst = status.max(*worst);
            }
            self.status = self.status.max(status);
            self.misses.extend(miss);
        }
        self.counters = counters.into_iter().map(|(counter, status)| (counter.to_string(), status)).collect();
        Self { checks: expectations.list.len() as u32, ..self }
    }
}

fn describe(expectation: &Expectation, seen: u64, recognition: Recognition) -> Miss {
    let Expectation { shown, basis, .. } = *expectation;
    let (least, most) = (*expectation.wanted.start(), *expectation.wanted.end());
    // What a counter gains when it should stand still varies from run to run.
    let is_steady = least == most && (shown != Shown::Count || least != 0);
    let signature = match seen {
        _ if is_steady => shown.value(seen),
        0 => "zero".to_owned(),
        _ if seen < least || shown == Shown::Count && (seen as i64) < 0 => "too low".to_owned(),
        _ => "too high".to_owned(),
    };
    let fields = match shown {
        Shown::Bits(Some(layout)) if least == most => layout.differences(least, seen),
        _ => Vec::new(),
    };
    let is_known = |bug: &Bug| matches!(recognition, Recognition::Kvm(vendor, mode) if bug.is_known_on(vendor, mode));
    let bug =
        expectation.bugs_showing_as(seen).filter(|_| recognition != Recognition::None).max_by_key(|bug| is_known(bug));
    Miss {
        subject: expectation.subject.clone(),
        wanted: expectation.wanted_in_words(),
        seen: shown.value(seen),
        signature,
        fields: fields.into_iter().map(|field| difference(field, least, seen)).collect(),
        basis: BasisFacts { kind: basis.kind().to_owned(), citation: basis.citation().to_owned() },
        source: None,
        bug: bug.map(|bug| BugFacts {
            id: bug.id.to_owned(),
            summary: bug.summary.to_owned(),
            standing: standing(bug),
            known: is_known(bug),
        }),
    }
}

fn difference(field: Field, wanted: u64, seen: u64) -> FieldDifference {
    let Field { name, lowest_bit, width } = field;
    let bits =
        if width == 1 { format!("bit {lowest_bit}") } else { format!("bits {}:{lowest_bit}", lowest_bit + width - 1) };
    let show = |value| format!("{:#x}", field.of(value));
    FieldDifference { field: format!("{name} ({bits})"), wanted: show(wanted), seen: show(seen) }
}

/// Which kernel fixed `bug`, or where the newest still has it.
pub fn standing(bug: &Bug) -> String {
    let (what, scope) = match bug.status {
        BugStatus::Fixed { kernel, commit } => return format!("fixed in Linux {kernel} by \"{commit}\""),
        BugStatus::InVmm { vmm, commit } => return format!("a bug of {vmm}, addressed by \"{commit}\""),
        BugStatus::Open(scope) => ("open", scope),
        BugStatus::Deliberate(scope) => ("deliberate", scope),
    };
    let vendor = scope.vendor.map_or("", |vendor| if vendor == Vendor::Intel { " on Intel" } else { " on AMD" });
    let mode = scope.mode.map_or(String::new(), |mode| format!(", {}", mode.name()));
    format!("{what} in Linux 7.3{vendor}{mode}")
}

#[cfg(test)]
mod tests {
    use pmucheck_guest::{Basis, Observer, Scope};
    use rstest::rstest;

    use super::*;

    const OPEN: Bug =
        Bug { id: "open", summary: "", status: BugStatus::Open(Scope::INTEL.in_mode(PmuMode::PerfBased)) };
    const FIXED: Bug = Bug { id: "fixed", summary: "", status: BugStatus::Fixed { kernel: "6.9", commit: "" } };
    const RECORDED: Recognition = Recognition::Kvm(Vendor::Intel, PmuMode::PerfBased);

    #[rstest]
    #[case::holds([5, 0], RECORDED, Status::Pass)]
    #[case::the_recorded_symptom([6, 0], RECORDED, Status::Known)]
    #[case::another_symptom([8, 0], RECORDED, Status::Fail)]
    #[case::a_second_miss([6, 1], RECORDED, Status::Fail)]
    #[case::a_fixed_bug([7, 0], RECORDED, Status::Fail)]
    #[case::another_mode([6, 0], Recognition::Kvm(Vendor::Intel, PmuMode::Mediated), Status::Fail)]
    #[case::another_vendor([6, 0], Recognition::Kvm(Vendor::Amd, PmuMode::PerfBased), Status::Fail)]
    #[case::not_kvm([6, 0], Recognition::Named, Status::Fail)]
    fn only_the_exact_symptom_is_known(
        #[case] seen: [u64; 2],
        #[case] recognition: Recognition,
        #[case] status: Status,
    ) {
        let observer = Observer::new(1, true);
        observer.observe("a", Shown::Count).expect_eq(5, Basis::Kvm("")).bug(&OPEN, 6).bug(&FIXED, 7);
        observer.observe("b", Shown::Count).expect_eq(0, Basis::Kvm(""));
        let observations = Observations(vec![0, seen[0], seen[1]]);
        let result = CaseResult::new("a.b.c".into(), true).judged(&observer.finish(), &observations, recognition);
        assert_eq!((result.status, result.checks), (status, 2));
    }
}
