//! JUnit XML in the dialect that Jenkins and GitLab read: a suite for each group, and a test case for each variant.

use std::io;

use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::pretty::{self, Layout};
use super::test_list::TestStatus::{Error, ExpectedFailure, Failure, Pass, Skip};
use super::test_list::{Test, run_prefix, tests_of};
use super::words;
use crate::gate::Verdict;
use crate::result::{Report, group_by};
use crate::text::{one_line, printable};

/// Later failures get only their message, which keeps a file under GitLab's limit of 30 MB.
const DETAILED_FAILURES: usize = 1000;

/// The first `parts` parts of `id`.
fn prefix(id: &str, parts: usize) -> &str {
    id.match_indices('.').nth(parts - 1).map_or(id, |(dot, _)| &id[..dot])
}

fn counts<'a>(tests: impl Iterator<Item = &'a Test<'a>> + Clone) -> [(&'static str, String); 4] {
    let with = |status| tests.clone().filter(|test| test.status == status).count();
    let (failures, errors, skipped) = (with(Failure), with(Error), with(Skip) + with(ExpectedFailure));
    [("tests", tests.count()), ("failures", failures), ("errors", errors), ("skipped", skipped)]
        .map(|(name, count)| (name, count.to_string()))
}

/// A miss's source goes into the text. Jenkins's schema allows no `file` or `line` on a test case.
fn write_test(
    xml: &mut Writer<Vec<u8>>,
    run: &str,
    report: &Report,
    test: &Test,
    detailed: &mut usize,
) -> io::Result<()> {
    let class = format!("{run}{}", prefix(&test.id, 2));
    let case = xml.create_element("testcase").with_attributes([("classname", &*class), ("name", &*test.id)]);
    let element = match test.status {
        Pass => return case.write_empty().map(drop),
        // JUnit has no expected failure.
        Skip | ExpectedFailure => "skipped",
        Failure => "failure",
        Error => "error",
    };
    // GitLab shows the element's text and not its message.
    let text = match test.result {
        Some(result) if matches!(test.status, Failure | Error) && *detailed < DETAILED_FAILURES => {
            *detailed += 1;
            let mut misses = Vec::from_iter(&result.misses);
            misses.sort_by_key(|miss| miss.is_known());
            words::rows_as_text(&words::detail(report, result, &misses), "", usize::MAX)
        }
        _ => printable(&test.reason),
    };
    case.write_inner_content(|xml| {
        let child = xml.create_element(element).with_attribute(("message", &*test.headline()));
        child.write_text_content(BytesText::new(&text)).map(drop)
    })
    .map(drop)
}

fn write_run(xml: &mut Writer<Vec<u8>>, run: &str, verdict: &Verdict, tests: &[Test]) -> io::Result<()> {
    let report = verdict.report;
    let backend = report.backend.to_string();
    let own = [("backend", &backend), ("cpu", &report.host.cpu), ("profile", &report.profile.name)];
    let facts = report.host.facts.iter().map(|(name, value)| (name.as_str(), value));
    let properties: Vec<_> =
        own.into_iter().chain(facts).map(|(name, value)| (one_line(name), one_line(value))).collect();
    let mut summary = Some(pretty::render(std::slice::from_ref(verdict), Layout::DOCUMENT));
    let mut detailed = 0;
    for (group, tests) in group_by(tests, |test| prefix(&test.id, 1)) {
        let (name, counts) = (format!("{run}{group}"), counts(tests.iter().copied()));
        let suite = xml.create_element("testsuite").with_attribute(("name", &*name));
        suite.with_attributes(counts.iter().map(|(name, count)| (*name, count.as_str()))).write_inner_content(
            |xml| {
                xml.create_element("properties").write_inner_content(|xml| {
                    properties.iter().try_for_each(|(name, value)| {
                        let attributes = [("name", name.as_str()), ("value", value.as_str())];
                        xml.create_element("property").with_attributes(attributes).write_empty().map(drop)
                    })
                })?;
                tests.iter().try_for_each(|test| write_test(xml, run, report, test, &mut detailed))?;
                // The format has no place for text about the whole run, so the first suite carries it.
                if let Some(summary) = summary.take() {
                    xml.create_element("system-out").write_text_content(BytesText::new(&summary))?;
                }
                Ok(())
            },
        )?;
    }
    Ok(())
}

pub(super) fn render(verdicts: &[Verdict]) -> io::Result<Vec<u8>> {
    let runs: Vec<_> = verdicts.iter().map(tests_of).collect();
    let counts = counts(runs.iter().flatten());
    let seconds = format!("{:.3}", verdicts.iter().map(|verdict| verdict.report.seconds).sum::<f64>());
    let mut xml = Writer::new_with_indent(Vec::new(), ' ', 1);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    // Jenkins's schema has no `skipped` on the root.
    let root = xml.create_element("testsuites").with_attributes([("name", "pmucheck"), ("time", &seconds)]);
    root.with_attributes(counts[..3].iter().map(|(name, count)| (*name, count.as_str()))).write_inner_content(
        |xml| {
            verdicts.iter().zip(&runs).enumerate().try_for_each(|(index, (verdict, tests))| {
                write_run(xml, &run_prefix(index, verdicts.len()), verdict, tests)
            })
        },
    )?;
    Ok([xml.into_inner(), b"\n".into()].concat())
}
