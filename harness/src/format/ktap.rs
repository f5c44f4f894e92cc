//! KTAP version 1 (Documentation/dev-tools/ktap.rst in Linux). It is flat, since not every reader follows nesting.

use super::{pretty, words};
use crate::gate::Verdict;
use crate::result::Status;
use crate::text::{one_line, printable};

fn diagnostics(text: &str) -> String {
    printable(text).lines().map(|line| format!("# {line}").trim_end().to_owned() + "\n").collect()
}

pub(super) fn render(verdicts: &[Verdict]) -> String {
    let (mut body, mut count) = (String::new(), 0);
    for (index, verdict) in verdicts.iter().enumerate() {
        let prefix = if verdicts.len() > 1 { format!("run{}.", index + 1) } else { String::new() };
        let mut test = |id: &str, ok: bool, directive: String, diagnostic: &str| {
            count += 1;
            body += &diagnostics(diagnostic);
            body += &format!("{} {count} {prefix}{id}{directive}\n", if ok { "ok" } else { "not ok" });
        };
        for (result, change) in verdict.results() {
            let (id, why) = (&result.id, words::headline(result, change));
            match result.status {
                Status::Error => test(id, false, " # ERROR".to_owned(), &format!("{id}: {why}")),
                _ if change.is_red() => test(id, false, String::new(), &format!("{id}: {why}")),
                Status::Pass => test(id, true, String::new(), ""),
                Status::Skip => test(id, true, format!(" # SKIP {why}"), ""),
                Status::Known | Status::Fail => test(id, true, format!(" # XFAIL {}", words::excuse(result)), ""),
            }
        }
        for (id, status, why) in words::run_level_failures(verdict) {
            let directive = if status == Status::Error { " # ERROR" } else { "" };
            test(
                &id,
                false,
                directive.to_owned(),
                &format!("{id}: {}", one_line(why.lines().next().unwrap_or_default())),
            );
        }
    }
    let skipped = if count == 0 { " # SKIP no case ran" } else { "" };
    format!("KTAP version 1\n1..{count}{skipped}\n{body}{}", diagnostics(&pretty::render(verdicts, false, false)))
}
