//! JUnit XML in the dialect that Jenkins and GitLab read: a suite for each group, and a test case for each variant.

use std::io;

use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::{pretty, words};
use crate::gate::Verdict;
use crate::result::{Status, group_by};
use crate::text::{one_line, printable};

/// Later failures get only their message, which keeps a file under GitLab's limit of 30 MB.
const DETAILED_FAILURES: usize = 1000;

struct Test {
    id: String,
    /// The name of the child element that says why this is no pass.
    element: Option<&'static str>,
    message: String,
    detail: String,
}

impl Test {
    /// The first `parts` parts of the id.
    fn prefix(&self, parts: usize) -> &str {
        self.id.match_indices('.').nth(parts - 1).map_or(&self.id, |(dot, _)| &self.id[..dot])
    }
}

fn tests_of(verdict: &Verdict) -> Vec<Test> {
    let red_element = |status| Some(if status == Status::Error { "error" } else { "failure" });
    let (mut tests, mut detailed) = (Vec::new(), 0);
    for (result, change) in verdict.results() {
        let (element, message) = match result.status {
            _ if change.is_red() => (red_element(result.status), words::headline(result, change)),
            Status::Pass => (None, String::new()),
            Status::Skip => (Some("skipped"), words::headline(result, change)),
            // JUnit has no expected failure.
            _ => (Some("skipped"), words::excuse(result)),
        };
        let mut detail = String::new();
        if change.is_red() && detailed < DETAILED_FAILURES {
            let mut misses = Vec::from_iter(&result.misses);
            misses.sort_by_key(|miss| miss.is_known());
            detail = words::rows_as_text(&words::detail(verdict.report, result, &misses));
            detailed += 1;
        }
        tests.push(Test { id: result.id.clone(), element, message, detail });
    }
    tests.extend(words::run_level_failures(verdict).into_iter().map(|(id, status, why)| {
        let message = one_line(why.lines().next().unwrap_or_default());
        Test { id, element: red_element(status), message, detail: printable(&why) }
    }));
    tests
}

fn counts<'a>(tests: impl Iterator<Item = &'a Test> + Clone) -> [(&'static str, String); 4] {
    let with = |element| tests.clone().filter(|test| test.element == Some(element)).count().to_string();
    let all = tests.clone().count().to_string();
    [("tests", all), ("failures", with("failure")), ("errors", with("error")), ("skipped", with("skipped"))]
}

fn write_test(xml: &mut Writer<Vec<u8>>, run: &str, test: &Test) -> io::Result<()> {
    let class = format!("{run}{}", test.prefix(2));
    let case = xml.create_element("testcase").with_attributes([("classname", &*class), ("name", &*test.id)]);
    match test.element {
        None => case.write_empty(),
        Some(element) => case.write_inner_content(|xml| {
            let child = xml.create_element(element).with_attribute(("message", &*test.message));
            // GitLab shows the element's text and not its message.
            let text = if test.detail.is_empty() { &test.message } else { &test.detail };
            child.write_text_content(BytesText::new(text)).map(drop)
        }),
    }
    .map(drop)
}

fn write_run(xml: &mut Writer<Vec<u8>>, run: &str, verdict: &Verdict, tests: &[Test]) -> io::Result<()> {
    let report = verdict.report;
    let backend = report.backend.to_string();
    let own = [("backend", &backend), ("cpu", &report.host.cpu), ("profile", &report.profile.name)];
    let facts = report.host.facts.iter().map(|(name, value)| (name.as_str(), value));
    let properties: Vec<_> =
        own.into_iter().chain(facts).map(|(name, value)| (one_line(name), one_line(value))).collect();
    let mut summary = Some(pretty::render(std::slice::from_ref(verdict), false, false));
    for (group, tests) in group_by(tests, |test| test.prefix(1)) {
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
                tests.iter().try_for_each(|test| write_test(xml, run, test))?;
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
                let run = if verdicts.len() > 1 { format!("run{}.", index + 1) } else { String::new() };
                write_run(xml, &run, verdict, tests)
            })
        },
    )?;
    Ok([xml.into_inner(), b"\n".into()].concat())
}
