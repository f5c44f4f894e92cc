//! What each format says.

use pmucheck::format::Format;
use pmucheck::gate::Verdict;
use pmucheck::load::parse;
use pmucheck::result::*;
use quick_xml::events::Event;

use crate::sample::*;
use crate::verdicts::{baseline_of, ended, gate, known};

fn text(format: Format, verdict: Verdict) -> String {
    String::from_utf8(format.render(&[verdict]).unwrap()).unwrap()
}

fn render(format: Format, report: &Report) -> String {
    text(format, Verdict::new(report, false, None))
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in\n{text}");
    }
}

fn one_of_each() -> Report {
    let mut failure = fail("events.branches.emulated", [miss("gp0", Some("enter"))]);
    failure.misses[0].fields.push(FieldDifference {
        field: "os (bit 17)".into(),
        wanted: "1".into(),
        seen: "0".into(),
    });
    failure.counters =
        [("gp0".into(), Status::Fail), ("gp10".into(), Status::Pass), ("gp2".into(), Status::Pass)].into();
    let (skip, error) =
        (ended("lbr.depth.native", Status::Skip, "no LBR"), ended("state.save.native", Status::Error, "lost"));
    run([pass("events.branches.native"), failure, known("overflow.wrap.native", "lost_status"), skip, error])
}

#[test]
fn a_failure_is_self_contained() {
    let wanted = [
        "FAIL events.branches.emulated",
        "The count is exact.",
        "gp0: wanted 10, saw 12",
        "os (bit 17): wanted 1, saw 0",
        "architecture: SDM 21.2.1.2",
        "cases/src/counts.rs:42",
        "fixed in Linux 6.18",
        "0x08300802",
        "pmucheck run events.branches.emulated",
    ];
    assert_has(&render(Format::Pretty, &one_of_each()), &wanted);
    for format in [Format::Ktap, Format::Junit, Format::Html] {
        assert_has(&render(format, &one_of_each()), &wanted[1..]);
    }
}

#[test]
fn one_cause_is_one_finding_with_its_simplest_configuration() {
    for miss in [miss("gp0", Some("enter")), miss("gp0", None)] {
        let fails = |version, mask, emulated| version == 2 && mask & 0x20 != 0 && emulated == 1;
        let report =
            run(["events.branches", "rings.user"].into_iter().flat_map(|case| matrix(case, 256, &miss, fails)));
        let text = render(Format::Pretty, &report);
        let rule = "emulated is 1 and unavailable_events has 0x20 and version is 2 (always then, and only then)";
        assert_has(&text, &["FAIL events.branches.v2_mask20_e1", "256 variants of events.branches, rings.user", rule]);
        assert!(text.matches("wanted 10").count() == 1 && text.lines().count() < 25, "{text}");
    }
}

#[test]
fn a_recognised_bug_and_a_second_symptom_are_not_hidden() {
    let mut other = miss("gp1", None);
    other.basis.citation = "SDM 21.2.2".into();
    let report = run([fail("a.b.c", [miss("gp0", None), miss("gp2", Some("enter"))]), fail("a.b.d", [other])]);
    let text = render(Format::Pretty, &report);
    assert_eq!(text.matches("FAIL a.b.").count(), 2);
    assert_has(&text, &["gp0: wanted", "gp2: wanted", "in another way in 1 variant, such as a.b.d", "gp1: wanted"]);
}

#[test]
fn each_miss_is_followed_by_its_source_which_splits_no_finding() {
    let at = |subject, line| Miss { source: Some(format!("a.rs:{line}")), ..miss(subject, None) };
    let report = run([fail("a.b.c", [at("gp0", 1), at("gp1", 1), at("gp2", 2)]), fail("a.d.c", [at("gp0", 3)])]);
    let text = render(Format::Pretty, &report);
    assert_eq!((text.matches("FAIL a.").count(), text.matches("source ").count()), (1, 2), "{text}");
    assert_has(&text, &["gp1: wanted 10, saw 12\n  source a.rs:1\n", "gp2: wanted 10, saw 12\n  source a.rs:2\n"]);
}

fn absent(id: &str, feature: &str) -> CaseResult {
    CaseResult { absent: Some(feature.into()), counters: [("gp0".into(), Status::Pass)].into(), ..pass(id) }
}

#[test]
fn no_format_shows_an_absent_feature_as_one_that_works() {
    let report = run([absent("events.inserts.native", "LBR"), pass("a.b.base"), absent("a.b.v1", "AnyThread")]);
    let pretty = render(Format::Pretty, &report);
    assert_has(
        &pretty,
        &["absent  events.inserts  1 absent", "pass    a ", "1 passed, 2 absent;", "LBR: events.inserts"],
    );
    assert!(!pretty.contains("AnyThread"), "another variant saw it work:\n{pretty}");
    assert_has(&render(Format::Ktap, &report), &["ok 1 events.inserts.native # SKIP cleanly absent: LBR\n"]);
    assert_has(&render(Format::Junit, &report), &["<skipped message=\"cleanly absent: LBR\"", "skipped=\"1\""]);
    let cell = "<td class=absent title='1 absent'>absent</td>";
    assert_has(&render(Format::Html, &report), &[&format!("inserts</th>{cell}{cell}"), "badge absent"]);
    let both = Format::Html.render(&[&report, &report].map(|report| Verdict::new(report, false, None))).unwrap();
    assert_has(&String::from_utf8(both).unwrap(), &[&format!("events.inserts</th>{cell}{cell}")]);
}

#[test]
fn a_run_that_only_found_features_absent_is_not_green() {
    let report = run([absent("events.inserts.native", "LBR"), ended("a.b.c", Status::Skip, "no LBR")]);
    assert_has(
        &render(Format::Pretty, &report),
        &["NOT CHECKED: the cases that need a PMU only found features absent"],
    );
}

#[test]
fn every_format_says_what_a_green_run_leaves_open() {
    let mut report = run([pass("a.b.c"), known("a.b.d", "lost_status"), ended("a.b.e", Status::Skip, "no LBR")]);
    report.not_verified.push("forced emulation is off".into());
    report.backend = BackendKind::Model;
    for format in [Format::Pretty, Format::Ktap, Format::Junit, Format::Html] {
        let parts = [
            "backend model",
            "says nothing about this host",
            "lost_status",
            "no LBR",
            "forced emulation is off",
            "PASS",
        ];
        assert_has(&render(format, &report), &parts);
    }
}

#[test]
fn a_regression_shows_only_what_is_new_and_stale_entries_are_listed() {
    let old = [miss("gp0", Some("enter"))];
    let baseline = baseline_of(&[run([fail("a.b.c", old.clone()), fail("a.b.d", old.clone()), pass("a.gone.c")])]);
    let now = run([fail("a.b.c", [old[0].clone(), miss("gp1", None)]), pass("a.b.d")]);
    let pretty = text(Format::Pretty, gate(&baseline, &now));
    assert_has(
        &pretty,
        &["REGRESSION a.b.c", "fails differently", "gp1: wanted", "stale", "a.b.d: was fail, is now pass", "a.gone"],
    );
    assert!(!pretty.contains("gp0"), "{pretty}");
    assert_has(&text(Format::Ktap, gate(&baseline, &now)), &["1..3\n", "\nnot ok 1 a.b.c\n", "\nnot ok 3 a.gone\n"]);
}

#[test]
fn ktap_has_a_line_for_each_result_and_for_an_interruption() {
    let ktap = render(Format::Ktap, &Report { interrupted: true, ..one_of_each() });
    let lines: Vec<_> = ktap.lines().filter(|line| !line.starts_with('#')).collect();
    let wanted = [
        "KTAP version 1",
        "1..6",
        "ok 1 events.branches.native",
        "not ok 2 events.branches.emulated",
        "ok 3 overflow.wrap.native # XFAIL known: lost_status",
        "ok 4 lbr.depth.native # SKIP no LBR",
        "not ok 5 state.save.native # ERROR",
        "not ok 6 run.completed # ERROR",
    ];
    assert_eq!(lines, wanted);
}

/// The names of the elements of `xml`, which must be well formed.
fn elements(xml: &str) -> Vec<String> {
    let (mut reader, mut names) = (quick_xml::Reader::from_str(xml), Vec::new());
    loop {
        match reader.read_event().unwrap() {
            Event::Start(tag) | Event::Empty(tag) => names.push(tag.name().into_inner().to_owned()),
            Event::Eof => return names,
            _ => {}
        }
    }
}

#[test]
fn junit_counts_agree_with_its_elements() {
    let xml = render(Format::Junit, &one_of_each());
    let count = |name| elements(&xml).iter().filter(|element| *element == name).count();
    assert_eq!(["testsuite", "testcase", "failure", "error", "skipped"].map(count), [4, 5, 1, 1, 2]);
    assert_has(
        &xml,
        &[r#"tests="5" failures="1" errors="1""#, r#"classname="events.branches" name="events.branches.native""#],
    );
}

#[test]
fn html_has_its_grids_and_needs_no_other_file() {
    let runs = [one_of_each(), run([pass("events.branches.native")])];
    let verdicts: Vec<_> = runs.iter().map(|report| Verdict::new(report, false, None)).collect();
    let html = String::from_utf8(Format::Html.render(&verdicts).unwrap()).unwrap();
    assert_has(&html, &["<th>gp0</th><th>gp2</th><th>gp10</th>", "<td>5</td><td class=known>2</td>", "Cases by run"]);
    assert_has(&html, &["events.branches</th><td class=fail title='1 passed, 1 failed'>fail</td><td class=pass"]);
    assert!(!["src=", "http", "url(", "<link"].iter().any(|reference| html.contains(reference)));
}

#[test]
fn text_stays_text() {
    let odd = "<x>&'\"]]>\u{1b}[31m\u{0}\r\nok 9 forged\n";
    let mut report = one_of_each();
    report.results[1].misses[0].subject = odd.into();
    report.results[1].counters.insert(odd.into(), Status::Pass);
    report.results[2].misses[0].bug.as_mut().unwrap().id = odd.into();
    report.results[3].reason = Some(odd.into());
    report.host.facts.insert(odd.into(), odd.into());
    report.profile.name = odd.into();
    (report.label, report.date, report.host.cpu) = (Some(odd.into()), Some(odd.into()), odd.into());
    report.selection.filters.push(odd.into());
    report.not_verified.push(odd.into());
    for format in [Format::Pretty, Format::Ktap, Format::Junit, Format::Html] {
        assert!(!render(format, &report).contains(['\u{1b}', '\0', '\r']), "{format:?}");
    }
    assert_eq!(render(Format::Ktap, &report).lines().filter(|line| !line.starts_with('#')).count(), 7);
    assert!(!elements(&render(Format::Junit, &report)).contains(&"x".to_owned()));
    assert!(!render(Format::Html, &report).contains("<x>"));
    assert_eq!(Report { verdict: None, ..parse(&render(Format::Json, &report)).unwrap().remove(0) }, report);
}

#[test]
fn a_known_bug_is_said_to_be_gone_unless_another_variant_shows_it() {
    let gone = CaseResult { bugs_gone: vec!["lost-wrap".into()], ..pass("overflow.wrap.base") };
    let still_there = fail("overflow.other.base", [miss("status", Some("lost-wrap"))]);
    for format in [Format::Pretty, Format::Html] {
        let says_gone = |report| render(format, &report).contains("lost-wrap, in overflow.wrap.base");
        assert!(says_gone(run([gone.clone()])));
        assert!(!says_gone(run([gone.clone(), still_there.clone()])));
    }
}
