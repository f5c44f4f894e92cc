//! What is known of a host's kernel. Its release is only a floor: a distribution adds fixes and bugs without changing it.

use pmucheck_cases::bugs::{NEWEST, OLDEST};
use pmucheck_guest::{Bug, Linux};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    pub series: Linux,
    /// The stable release. Debian and Ubuntu often say 0 for a later one.
    stable: u32,
    /// It comes before the release that it is named after, so it may lack that release's commits.
    is_candidate: bool,
    /// A probe saw that its KVM counts no emulated instruction.
    pub loses_emulated: bool,
}

impl Kernel {
    /// Reads what `uname -r` prints.
    pub fn parse(release: &str) -> Option<Self> {
        let (numbers, suffix) =
            release.split_at(release.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(release.len()));
        let mut numbers = numbers.split('.').map_while(|number| number.parse().ok());
        let (series, stable) = (Linux(numbers.next()?, numbers.next()?), numbers.next());
        let names_rc = suffix.split("rc").skip(1).any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
        // A name with only two numbers does not say that the release is final.
        Some(Self {
            series,
            stable: stable.unwrap_or(0),
            is_candidate: names_rc || stable.is_none(),
            loses_emulated: false,
        })
    }

    fn includes(self, series: Linux, stable: u32) -> bool {
        (self.series, self.stable, !self.is_candidate) >= (series, stable, true)
    }

    /// Whether every kernel with this release has the fix for `bug`. One that need not may still have it.
    pub fn must_have_fix(self, bug: &Bug) -> bool {
        bug.fix.is_some_and(|fix| self.includes(fix.release, 0))
            || bug.backports.iter().any(|&(series, stable)| self.series == series && self.includes(series, stable))
    }

    /// What a run cannot vouch for because this kernel is outside the range that pmucheck was run on.
    pub fn caveat(self) -> Option<String> {
        let series = self.series;
        if series > NEWEST {
            Some(format!(
                "that the known bugs are still open: Linux {series} is newer than {NEWEST}, the newest that this \
                 pmucheck knows, so a bug that was fixed and has returned would count as known"
            ))
        } else if series < OLDEST {
            Some(format!(
                "that each failure names its bug: Linux {series} is older than {OLDEST}, the oldest that pmucheck \
                 supports"
            ))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use pmucheck_guest::BugKind;
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case::the_release("6.9.0", true)]
    #[case::ten_is_after_nine("6.10.0-rc1+", true)]
    #[case::the_release_before("6.8.12", false)]
    #[case::a_candidate("6.9.0-rc3-00042-g0123abc", false)]
    #[case::fedoras_candidate("6.9.0-0.rc3.30.fc41.x86_64", false)]
    #[case::ubuntus_candidate("6.9.0-060900rc3-generic", false)]
    #[case::two_numbers("6.9-amd64", false)]
    #[case::arch_is_no_candidate("6.9.0-arch1-1", true)]
    #[case::the_backport("6.6.30+deb12-amd64", true)]
    #[case::before_the_backport("6.6.29", false)]
    #[case::the_backports_candidate("6.6.30-rc1", false)]
    #[case::a_hidden_stable_number("6.6.0-40-amd64", false)]
    #[case::a_later_series_without_the_backport("6.7.40", false)]
    #[case::rhel("5.14.0-503.11.1.el9_5.x86_64", false)]
    #[case::wsl("6.6.87.2-microsoft-standard-WSL2", true)]
    fn a_release_proves_a_fix_only_where_it_must_have_it(#[case] release: &str, #[case] has_fix: bool) {
        let bug = Bug::new("", BugKind::Bug, "").fixed(Linux(6, 9), "").backports(&[(Linux(6, 6), 30)]);
        assert_eq!(Kernel::parse(release).unwrap().must_have_fix(&bug), has_fix);
    }

    #[test]
    fn what_is_no_release_is_no_kernel() {
        for text in ["", "custom", "7", "7.", ".3", "99999999999.1"] {
            assert_eq!(Kernel::parse(text), None, "{text}");
        }
    }

    #[test]
    fn only_a_kernel_outside_the_known_range_has_a_caveat() {
        let caveat = |release: String| Kernel::parse(&release).unwrap().caveat();
        assert_eq!([format!("{OLDEST}.0"), format!("{NEWEST}.200")].map(caveat), [None, None]);
        assert!(caveat(format!("{}.0-rc1", Linux(NEWEST.0, NEWEST.1 + 1))).unwrap().contains("newer than"));
        assert!(caveat("4.18.0-553.el8_10.x86_64".into()).unwrap().contains("older than"));
    }
}
