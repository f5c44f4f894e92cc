//! KTAP version 1 (Documentation/dev-tools/ktap.rst in Linux). It is flat, since not every reader follows nesting.

use super::pretty::{self, Layout};
use super::test_list::{TestStatus, run_prefix, tests_of};
use crate::gate::Verdict;
use crate::text::printable;

fn diagnostics(text: &str) -> String {
    printable(text).lines().map(|line| format!("# {line}").trim_end().to_owned() + "\n").collect()
}

pub(super) fn render(verdicts: &[Verdict]) -> String {
    let (mut body, mut count) = (String::new(), 0);
    for (index, verdict) in verdicts.iter().enumerate() {
        let run = run_prefix(index, verdicts.len());
        for test in tests_of(verdict) {
            count += 1;
            let (name, why) = (format!("{count} {run}{}", test.id), test.headline());
            let diagnostic = || diagnostics(&format!("{}: {why}", test.id));
            body += &match test.status {
                TestStatus::Pass => format!("ok {name}\n"),
                TestStatus::Skip => format!("ok {name} # SKIP {why}\n"),
                TestStatus::ExpectedFailure => format!("ok {name} # XFAIL {why}\n"),
                TestStatus::Failure => format!("{}not ok {name}\n", diagnostic()),
                TestStatus::Error => format!("{}not ok {name} # ERROR\n", diagnostic()),
            };
        }
    }
    let skipped = if count == 0 { " # SKIP no case ran" } else { "" };
    format!("KTAP version 1\n1..{count}{skipped}\n{body}{}", diagnostics(&pretty::render(verdicts, Layout::DOCUMENT)))
}
