//! The HTML page.

use pmucheck::format::Format;
use pmucheck::gate::Verdict;
use pmucheck::result::*;
use rstest::rstest;

use crate::folder::Folder;
use crate::formats::assert_has;
use crate::sample::*;
use crate::verdicts::{baseline_of, ended, gate, known};

fn html(verdicts: &[Verdict]) -> String {
    String::from_utf8(Format::Html.render(verdicts).unwrap()).unwrap()
}

fn page(runs: &[Report]) -> String {
    html(&Vec::from_iter(runs.iter().map(|report| Verdict::new(report, false, None))))
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    text.split_once(start).unwrap_or_else(|| panic!("no {start} in {text}")).1.split_once(end).unwrap().0
}

/// What the table of features says of `feature`, run by run.
fn answers<'a>(page: &'a str, feature: &str) -> Vec<&'a str> {
    let row = between(page, &format!("<tr><th scope=row>{feature}</th>"), "</tr>");
    row.split("<b>").skip(1).map(|cell| cell.split_once("</b>").unwrap().0).collect()
}

fn with_fields(mut report: Report, fields: &[[&str; 3]]) -> Report {
    let field = |row: &[&str; 3]| {
        let [field, asked, offered] = row.map(str::to_owned);
        AskedAndOffered { field, asked, offered }
    };
    report.profile.fields = fields.iter().map(field).collect();
    report
}

fn on(cpu: &str, mut report: Report) -> Report {
    report.host.cpu = cpu.into();
    report
}

fn with_gap(kind: GapKind, key: &str, report: Report) -> Report {
    Report { gaps: vec![Gap::new(kind, key, "something")], ..report }
}

const LBR: &str = "lbr.order_and_wrap.base";
const MORE_LBR: &str = "lbr.call_stack.base";

#[rstest]
#[case::seen(run([pass(LBR), ended(MORE_LBR, Status::Skip, "no stack")]), "works")]
#[case::skipped(run([ended(LBR, Status::Skip, "no LBR")]), "not checked")]
#[case::not_selected(run([pass("rings.both.base")]), "not checked")]
#[case::absent(run([CaseResult { absent: Some("LBR".into()), ..pass(LBR) }]), "not checked")]
#[case::only_its_absence(run([pass("lbr.absent_unless_offered.base")]), "not checked")]
#[case::without_a_check(run([CaseResult { checks: 0, ..pass(LBR) }]), "not checked")]
#[case::broken(run([pass(LBR), ended(MORE_LBR, Status::Error, "lost")]), "not checked")]
#[case::nothing_counts(with_gap(GapKind::NoCounting, "counting", run([pass(LBR)])), "not checked")]
#[case::hung(run([pass(LBR), CaseResult { timed_out: true, ..ended(MORE_LBR, Status::Error, "hung") }]), "fails")]
#[case::failed(run([known(LBR, "bug"), fail(MORE_LBR, [miss("top", None)])]), "fails")]
#[case::known_bug(run([pass(LBR), known(MORE_LBR, "bug")]), "known bug")]
#[case::withheld(with_gap(GapKind::Withheld, "architectural_lbr", run([pass(LBR)])), "withheld")]
fn a_feature_works_only_if_it_was_seen_to(#[case] report: Report, #[case] answer: &str) {
    assert_eq!(answers(&page(&[report]), "LBR"), [answer]);
}

#[rstest]
#[case("isolation.host_work_is_not_counted.base", "Isolation from host and other vCPUs")]
#[case("pebs.registers_take_valid_values.base", "PEBS")]
#[case("lbr.depth_register.base", "LBR")]
fn a_case_that_never_sees_its_feature_at_work_can_only_fail_it(#[case] id: &str, #[case] feature: &str) {
    let page = page(&[run([pass(id)]), run([fail(id, [miss("top", None)])])]);
    assert_eq!(answers(&page, feature), ["not checked", "fails"]);
}

#[test]
fn a_failure_that_the_baseline_accepts_still_fails() {
    let report = run([fail(LBR, [miss("top", None)])]);
    let page = html(&[gate(&baseline_of(std::slice::from_ref(&report)), &report)]);
    assert_has(&page, &["PASS: no regression"]);
    assert_eq!(answers(&page, "LBR"), ["fails"]);
}

#[test]
fn a_released_report_cannot_vouch_for_what_may_have_been_absent() {
    let now = run([pass("events.lbr_inserts.native"), pass("registers.second_unit_mask.base"), pass(LBR)]);
    let page = page(&[Report { build: None, ..now.clone() }, now]);
    assert_eq!(answers(&page, "lbr_inserts"), ["not checked", "works"]);
    assert_eq!(answers(&page, "Second unit mask"), ["not checked", "works"]);
    assert_eq!(answers(&page, "LBR"), ["works", "works"]);
}

#[test]
fn a_new_event_and_its_counter_work_are_dead_or_are_withheld() {
    let counted = |status| [("gp0".to_owned(), Status::Pass), ("fixed7".to_owned(), status)].into();
    let bare = run([CaseResult { counters: counted(Status::Pass), ..pass("events.stalls.base") }]);
    let dead = run([CaseResult { counters: counted(Status::Fail), ..fail("events.stalls.base", [miss("7", None)]) }]);
    let kvm = with_fields(run([pass(LBR)]), &[["version", "6", "2"], ["fixed_mask", "0x80", "0x0"]]);
    let unknown = with_gap(GapKind::Unknown, "event_14", run([pass(LBR)]));
    let page = page(&[bare, dead, with_gap(GapKind::NotOffered, "events.stalls", kvm), unknown]);
    for feature in ["stalls", "Fixed counter 7"] {
        assert_eq!(answers(&page, feature), ["works", "fails", "withheld", "not checked"]);
    }
    assert_eq!(answers(&page, "General counters"), ["works", "works", "not checked", "not checked"]);
    assert_eq!(answers(&page, "Version 6&apos;s MSR aliases")[2], "withheld");
    assert_eq!(answers(&page, "something"), ["not checked"; 4]);
}

#[test]
fn an_event_that_was_only_programmed_vouches_for_no_counter() {
    let programmed = CaseResult { counters: [("gp0".into(), Status::Pass)].into(), ..pass("events.file.l2_miss") };
    let page = page(&[run([programmed])]);
    assert_eq!(answers(&page, "Programming the events of a file"), ["works"]);
    assert_eq!(answers(&page, "General counters"), ["not checked"]);
}

#[rstest]
#[case::built_in("intel-06-dd", "Intel Clearwater Forest")]
#[case::amd("amd-19-11", "AMD Zen 4, Genoa")]
#[case::of_the_profile("intel-06-f1", "My &lt;CPU&gt;")]
#[case::not_of_the_profile("intel-06-f2", "intel-06-f2")]
fn the_page_opens_with_the_cpus_name(#[case] cpu: &str, #[case] name: &str) {
    let fields = [["cpu.family", "0x6", "0x6"], ["cpu.model", "0xf1", "0xf1"]];
    let mut report = with_fields(on(cpu, run([pass(LBR)])), &fields);
    report.profile.description = "My <CPU>".into();
    assert_eq!(between(&page(&[report]), "<h1>", "</h1>"), name);
}

#[test]
fn the_top_gives_the_date_and_says_which_runs_were_not_on_hardware() {
    let real = Report { date: Some("2031-04-05T06:07:08Z".into()), ..run([pass(LBR)]) };
    let mut lab = Report { label: Some("<patched>".into()), ..real.clone() };
    lab.host.lab = true;
    assert!(!page(std::slice::from_ref(&real)).contains("Not run on hardware"));
    let page = page(&[real.clone(), lab, Report { backend: BackendKind::Model, ..real }]);
    let wanted = ["run on 2031-04-05", "Not run on hardware", "&lt;patched&gt;: the lab", "Run 3: pmucheck's built-in"];
    assert_has(between(&page, "<header>", "</header>"), &wanted);
    assert!(!page.contains("<patched>"));
}

#[test]
fn the_grid_folds_what_agrees_and_leaves_out_other_vendors_cases() {
    let skip = |id| ended(id, Status::Skip, "no");
    let both = [pass("rings.both.base"), skip("registers.amd_select_bits.base"), skip("pebs.header.base")];
    let runs = [pass(LBR), skip(LBR)].map(|lbr| run(both.clone().into_iter().chain([lbr])));
    let intel = page(&runs);
    let (open, folded) = between(&intel, "Cases by run", "</main>").split_once("2 cases on which").unwrap();
    assert!(open.contains("lbr.order_and_wrap") && !open.contains("rings.both"), "{open}");
    assert_has(folded, &["rings.both", "pebs.header"]);
    assert!(!intel.contains("amd_select_bits") && !intel.contains("L3 counters"));
    let amd = page(&runs.map(|report| on("amd-19-11", report)));
    assert!(amd.contains("amd_select_bits") && !amd.contains("pebs.header"));
}

#[test]
fn runs_take_labels_and_a_date() {
    let folder = Folder::new();
    folder.expect("pmucheck run --backend model events.branches.native --label first -o a.json", 0);
    assert_has(&folder.read("a.json"), &[r#""label":"first""#, r#""date":"2"#]);
    let both = folder.expect("pmucheck report a.json a.json --label '' --label second --format html", 0).out;
    assert_has(&both, &["'#run1'>first<", "'#run2'>second<"]);
    assert_has(&folder.expect("pmucheck report a.json a.json --label one", 64).err, &["1 label for 2 runs"]);
}

#[test]
fn a_diff_comes_in_every_format() {
    let json = |result| serde_json::to_string(&run([result])).unwrap();
    let folder = Folder::new().with("a.json", json(pass(LBR))).with("b.json", json(fail(LBR, [miss("top", None)])));
    let diff = |format| folder.expect(&format!("pmucheck diff a.json b.json --format {format}"), 1).out;
    assert_has(&diff("ktap"), &["not ok 1 lbr.order_and_wrap.base"]);
    assert_has(&diff("junit"), &["<failure"]);
    assert_has(&diff("json"), &[r#"{"lbr.order_and_wrap.base":{"old":"pass","new":"fail"}}"#]);
    folder.expect("pmucheck diff a.json b.json --output diff.html", 1);
    assert_eq!(answers(&folder.read("diff.html"), "LBR"), ["works", "fails"]);
    folder.expect("pmucheck diff b.json a.json --format html", 0);
    folder.expect("pmucheck diff a.json b.json --output a.json", 64);
}
