//! What a recognised bug means on one host: known there, a failure, or gone.
//!
//! A bug is recognised by its symptom alone. The kernel's release only takes excuses away.

use pmucheck_cases::bugs::NEWEST;
use pmucheck_cases::{Target, selects};
use pmucheck_guest::{Bug, BugKind, Expectation, Fix, Observations, PmuMode, Symptom};
use pmucheck_profiles::Vendor;

use crate::kernel::Kernel;
use crate::plan::Plan;
use crate::result::BugFacts;

/// What may be said about a miss that has the symptom of a recognised bug.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recognition {
    /// Nothing: the hypervisor is another.
    None,
    /// The bug is named, and the miss is a failure all the same.
    Named,
    /// On real KVM, a miss can be `known`. Not every backend knows the kernel.
    Kvm(Vendor, PmuMode, Option<Kernel>),
}

impl Recognition {
    pub fn on(plan: &Plan) -> Self {
        match &plan.target {
            Target::X86(x86) if let Some(mode) = x86.platform.kvm_mode.or(plan.guessed_mode) => {
                Self::Kvm(x86.base.vendor, mode, plan.kernel)
            }
            Target::X86(x86) if x86.platform.kvm_rules => Self::Named,
            _ => Self::None,
        }
    }

    /// The bug that would make `expectation` miss with `seen`. Of several, one that is known here.
    pub fn bug(self, expectation: &Expectation, seen: u64) -> Option<BugFacts> {
        if self == Self::None {
            return None;
        }
        let bug = expectation.bugs_showing_as(seen).max_by_key(|bug| (self.is_known(bug), !self.has_returned(bug)))?;
        let returned = if self.has_returned(bug) {
            "; this kernel has that fix, so the bug has returned or a new one looks like it"
        } else {
            ""
        };
        Some(BugFacts {
            id: bug.id.to_owned(),
            summary: bug.summary.to_owned(),
            standing: standing(bug) + returned,
            known: self.is_known(bug),
        })
    }

    fn is_known(self, bug: &Bug) -> bool {
        let Self::Kvm(vendor, mode, _) = self else { return false };
        is_in_newest_kvm(bug) && bug.hosts.includes(vendor, mode) && !self.has_returned(bug)
    }

    fn has_returned(self, bug: &Bug) -> bool {
        matches!(self, Self::Kvm(_, _, Some(kernel)) if kernel.must_have_fix(bug))
    }

    /// The known bugs that the variant `id` would show on this host, and did not.
    pub fn bugs_gone(self, id: &str, expectations: &[Expectation], observations: &Observations) -> Vec<String> {
        let Self::Kvm(vendor, mode, Some(kernel)) = self else { return Vec::new() };
        let must_show = |bug: &Bug| {
            self.is_known(bug)
                // Where the fix is on record, a backport of it is no news.
                && bug.fix.is_none()
                && bug.since.is_some_and(|since| kernel.series >= since)
                && bug.shown_by.is_some_and(|case| selects(case, id))
                && bug.certain_on.is_some_and(|hosts| hosts.includes(vendor, mode))
        };
        let mut gone: Vec<&Bug> = Vec::new();
        for expectation in expectations {
            // An erratum's allowance can take a symptom in.
            let is_miss = |symptom: &&Symptom| {
                symptom.seen.end() < expectation.wanted.start() || symptom.seen.start() > expectation.wanted.end()
            };
            gone.extend(expectation.symptoms.iter().filter(is_miss).map(|it| it.bug).filter(|bug| must_show(bug)));
        }
        for missed in expectations.iter().filter(|expectation| expectation.miss(observations).is_some()) {
            gone.retain(|bug| missed.symptoms.iter().all(|symptom| symptom.bug != *bug));
        }
        let mut ids: Vec<_> = gone.into_iter().map(|bug| bug.id.to_owned()).collect();
        ids.sort();
        ids.dedup();
        ids
    }
}

/// Whether the newest kernel that this release knows has `bug`.
pub fn is_in_newest_kvm(bug: &Bug) -> bool {
    bug.kind != BugKind::Vmm && bug.fix.is_none_or(|fix| fix.release > NEWEST)
}

/// What kind of finding `bug` is, and which kernels have it. It completes "It is".
pub fn standing(bug: &Bug) -> String {
    if let Some(Fix { release, commit }) = bug.fix {
        let backports = bug.backports.iter().map(|(series, stable)| format!(", and in {series}.{stable}"));
        return format!("fixed in Linux {release} by \"{commit}\"{}", backports.collect::<String>());
    }
    let what = match bug.kind {
        BugKind::Vmm => return "caused by the VMM".to_owned(),
        BugKind::Bug => "open",
        kind => kind.name(),
    };
    let vendor = match bug.hosts.vendor {
        Some(Vendor::Intel) => " on Intel",
        Some(Vendor::Amd) => " on AMD",
        None => "",
    };
    let mode = bug.hosts.mode.map_or(String::new(), |mode| format!(", {}", mode.name()));
    format!("{what} in Linux {NEWEST}{vendor}{mode}")
}

#[cfg(test)]
mod tests {
    use pmucheck_guest::{Basis, Linux, Observer, Scope, Shown};
    use rstest::rstest;

    use super::*;

    const NEXT: Linux = Linux(NEWEST.0, NEWEST.1 + 1);
    const RACY: Bug = Bug::new("it", BugKind::Bug, "").on(Scope::INTEL).since(Linux(6, 1)).shown_by("group.case");
    const OPEN: Bug = RACY.every_time();
    const FIXED_NEXT: Bug = OPEN.fixed(NEXT, "").backports(&[(NEWEST, 9)]);
    const FIXED_LONG_AGO: Bug = OPEN.fixed(Linux(6, 9), "");
    const OF_THE_VMM: Bug = Bug::new("it", BugKind::Vmm, "");
    const ON_AMD: Bug = OPEN.on(Scope::AMD);
    const CERTAIN_IF_MEDIATED: Bug = OPEN.every_time_on(Scope::EVERYWHERE.in_mode(PmuMode::Mediated));

    fn intel(release: &str) -> Recognition {
        Recognition::Kvm(Vendor::Intel, PmuMode::PerfBased, Kernel::parse(release))
    }

    /// Two expectations of 5 to `most`, which `bug` misses with 7.
    fn expectations(bug: &'static Bug, most: u64) -> Vec<Expectation> {
        let observer = Observer::new(1, true);
        for name in ["a", "b"] {
            observer.observe(name, Shown::Count).expect_within(5..=most, Basis::Kvm("")).bug(bug, 7);
        }
        observer.finish().list
    }

    #[rstest]
    #[case::open(&OPEN, format!("{NEWEST}.0"), (true, false))]
    #[case::open_on_a_newer_kernel(&OPEN, format!("{NEXT}.0"), (true, false))]
    #[case::open_and_backported_by_rhel(&OPEN, "5.14.0-503.el9".into(), (true, false))]
    #[case::before_the_first_fix(&FIXED_NEXT, format!("{NEWEST}.8"), (true, false))]
    #[case::in_a_candidate_for_the_fix(&FIXED_NEXT, format!("{NEXT}.0-rc1"), (true, false))]
    #[case::after_the_first_fix(&FIXED_NEXT, format!("{NEXT}.0"), (false, true))]
    #[case::after_its_backport(&FIXED_NEXT, format!("{NEWEST}.9"), (false, true))]
    #[case::on_an_unknown_kernel(&FIXED_NEXT, String::new(), (true, false))]
    #[case::on_an_old_kernel(&FIXED_LONG_AGO, "6.1.0-40-amd64".into(), (false, false))]
    #[case::back_again(&FIXED_LONG_AGO, format!("{NEWEST}.0"), (false, true))]
    #[case::old_on_an_unknown_kernel(&FIXED_LONG_AGO, String::new(), (false, false))]
    #[case::of_the_vmm(&OF_THE_VMM, format!("{NEWEST}.0"), (false, false))]
    fn a_bug_is_known_until_its_fix(
        #[case] bug: &'static Bug,
        #[case] release: String,
        #[case] known_and_returned: (bool, bool),
    ) {
        let facts = intel(&release).bug(&expectations(bug, 5)[0], 7).unwrap();
        assert_eq!((facts.known, facts.standing.contains("has returned")), known_and_returned);
    }

    #[rstest]
    #[case::gone(&OPEN, "6.1.0", "group.case.base", 5, [5, 5], true)]
    #[case::shows_in_part(&OPEN, "6.1.0", "group.case.base", 5, [5, 7], false)]
    #[case::misses_otherwise(&OPEN, "6.1.0", "group.case.base", 5, [5, 9], false)]
    #[case::within_an_allowance(&OPEN, "6.1.0", "group.case.base", 7, [7, 7], false)]
    #[case::another_case(&OPEN, "6.1.0", "group.other.base", 5, [5, 5], false)]
    #[case::older_than_the_bug(&OPEN, "5.14.0-503.el9", "group.case.base", 5, [5, 5], false)]
    #[case::unknown_kernel(&OPEN, "", "group.case.base", 5, [5, 5], false)]
    #[case::racy(&RACY, "6.1.0", "group.case.base", 5, [5, 5], false)]
    #[case::another_vendors(&ON_AMD, "6.1.0", "group.case.base", 5, [5, 5], false)]
    #[case::uncertain_here(&CERTAIN_IF_MEDIATED, "6.1.0", "group.case.base", 5, [5, 5], false)]
    #[case::fix_on_record(&FIXED_NEXT, "6.1.0", "group.case.base", 5, [5, 5], false)]
    fn a_bug_is_gone_only_where_it_had_to_show(
        #[case] bug: &'static Bug,
        #[case] release: &str,
        #[case] id: &str,
        #[case] most: u64,
        #[case] seen: [u64; 2],
        #[case] is_gone: bool,
    ) {
        let gone = intel(release).bugs_gone(id, &expectations(bug, most), &Observations(vec![0, seen[0], seen[1]]));
        assert_eq!(gone, if is_gone { &["it"][..] } else { &[] });
    }
}
