//! `report`, `diff` and `baseline` as a user runs them, and what becomes of files.

use std::fs;
use std::process::Stdio;

use pmucheck::load::parse;
use pmucheck::result::*;
use rstest::rstest;
use serde_json::Value;

use crate::folder::Folder;
use crate::formats::assert_has;
use crate::sample::*;
use crate::verdicts::{ended, known};

const STORED_REPORT: &str = include_str!("schema-1/report.json");
const STORED_BASELINE: &str = include_str!("schema-1/baseline.toml");

impl Folder {
    /// Holds `good.json`, `bad.json`, and the shards `1.json` to `3.json` of the latter.
    fn of_runs() -> Self {
        let folder = Self::new();
        let [good, bad] =
            [0, 2].map(|failing| run(matrix("a.b", 4, &miss("gp0", None), |version, _, _| version == failing)));
        folder.store("good.json", &good);
        folder.store("bad.json", &bad);
        (1..=3).for_each(|index| folder.store(&format!("{index}.json"), &shard(&bad, index, 3)));
        folder
    }

    fn store(&self, name: &str, report: &Report) {
        self.write(name, serde_json::to_string(report).unwrap());
    }

    fn alter(&self, name: &str, change: impl FnOnce(&mut Report)) {
        let mut report = parse(&self.read(name)).unwrap().remove(0);
        change(&mut report);
        self.store(name, &report);
    }
}

/// Whether `whole` has all that `part` has. Later releases may add keys, and word the verdict differently.
fn holds(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (_, Value::Object(keys)) => keys.iter().all(|(key, value)| key == "verdict" || holds(&whole[key], value)),
        (Value::Array(all), Value::Array(items)) => {
            all.len() == items.len() && all.iter().zip(items).all(|(a, b)| holds(a, b))
        }
        _ => whole == part,
    }
}

/// These two files are never regenerated: users hold files like them.
#[test]
fn files_of_schema_1_open_whole() {
    let folder = Folder::of_runs();
    folder.write("report.json", STORED_REPORT);
    folder.write("baseline.toml", STORED_BASELINE);
    let written = folder.expect("pmucheck report report.json --format json", 1).out;
    let [stored, written] = [STORED_REPORT, &written].map(|text| serde_json::from_str::<Value>(text).unwrap());
    assert!(holds(&written, &stored), "{written:#}");
    let gated = folder.expect("pmucheck report report.json --baseline baseline.toml", 0).out;
    assert!(!gated.contains("stale") && !gated.contains("Not in the baseline"), "{gated}");
}

#[test]
fn a_summary_counts_what_only_verbose_and_files_spell_out() {
    let folder = Folder::of_runs();
    let events = (0..13).map(|event| pass(&format!("events.event{event}.native")));
    let skips =
        (0..20).map(|index| ended(&format!("a.b.v{index}"), Status::Skip, &format!("needs part {}", index / 2)));
    let mut report = run(events.chain(skips).chain([known("a.c.d", "lost_status")]));
    report.not_verified = ["PEBS", "LBR", "forced emulation"].map(String::from).into();
    folder.store("run.json", &report);
    let summary = folder.expect("pmucheck report run.json", 0).out;
    assert_has(
        &summary,
        &["events  13 passed", "20 variants, for 10 reasons", "not verified: LBR", "lost_status", "--verbose"],
    );
    assert!(summary.lines().count() < 15, "{summary}");
    for script in ["pmucheck report run.json --verbose", "pmucheck report run.json -o run.txt && cat run.txt"] {
        assert_has(&folder.expect(script, 0).out, &["events.event12", "needs part 9", "forced emulation", "Too many"]);
    }
    folder.alter("run.json", |report| report.results.retain(|result| result.status == Status::Skip));
    assert_has(&folder.expect("pmucheck report run.json", 4).out, &["needs part 9", "forced emulation"]);
}

#[test]
fn a_summary_names_every_finding_and_every_skip_that_is_a_regression() {
    let (folder, ids) = (Folder::of_runs(), Vec::from_iter((0..100).map(|case| format!("a.case{case}.native"))));
    folder.store("good.json", &run(ids.iter().map(|id| pass(id))));
    folder.store("bad.json", &run(ids.iter().map(|id| ended(id, Status::Skip, &format!("no {id}!")))));
    let ended = folder.expect("pmucheck baseline good.json | pmucheck report bad.json --baseline - -o /dev/null", 1);
    ids.iter().for_each(|id| assert_has(&ended.err, &[&format!("no {id}!")]));
}

#[test]
fn prose_fits_the_window_and_a_command_stays_whole() {
    let (folder, rerun) = (Folder::of_runs(), "pmucheck run --backend model --profile clearwater-forest");
    folder.alter("bad.json", |report| (report.rerun, report.backend) = (rerun.into(), BackendKind::Model));
    let text = folder.expect("COLUMNS=50 pmucheck report bad.json", 1).out;
    let long: Vec<_> = text.lines().filter(|line| line.len() > 50).collect();
    assert_eq!(long, [format!("  rerun  {rerun} a.b.v2_mask0_e0")]);
}

#[test]
fn files_saved_on_windows_read_the_same() {
    let folder = Folder::of_runs();
    let with_bom = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    folder.write("report.json", Vec::from_iter(with_bom(STORED_REPORT).encode_utf16().flat_map(u16::to_le_bytes)));
    folder.write("baseline.toml", with_bom(STORED_BASELINE));
    folder.expect("pmucheck report report.json --baseline baseline.toml", 0);
}

#[test]
fn shards_merge_into_the_whole_run_in_any_order() {
    let folder = Folder::of_runs();
    folder.alter("2.json", |shard| drop(shard.host.facts.insert("microcode".into(), "0x2".into())));
    let merged = parse(&folder.expect("pmucheck report 3.json 1.json 2.json --format json", 1).out).unwrap().remove(0);
    let mut whole = parse(&folder.read("bad.json")).unwrap().remove(0).results;
    whole.sort_by_key(|result| result.id.clone());
    assert_eq!(merged.results, whole);
    assert_eq!((merged.selection.shard, merged.host.facts["microcode"].as_str()), (None, "0x1, 0x2"));
}

#[rstest]
#[case::missing("1.json 3.json", |_: &mut Report| {}, "missing shard 2/3")]
#[case::twice("1.json 2.json 2.json 3.json", |_: &mut Report| {}, "both shard 2")]
#[case::other_kernel("?.json", |shard: &mut Report| drop(shard.host.facts.remove("kernel")), "differ in kernel")]
#[case::other_filter("?.json", |shard: &mut Report| shard.selection.filters.push("a".into()), "differ in the filters")]
#[case::overlap("?.json", |shard: &mut Report| shard.results.push(pass("a.b.v1_mask3_e0")), "is in both")]
#[case::out_of_range("?.json", |shard: &mut Report| shard.selection.shard = Some(Shard { index: 4, count: 3 }), "no shard 4")]
#[case::later_schema("?.json", |shard: &mut Report| shard.schema = 2, "schema 2")]
#[case::odd_id("?.json", |shard: &mut Report| shard.results[0].id.push_str("; ls"), "not an id")]
fn shards_that_do_not_make_a_run_are_refused(
    #[case] files: &str,
    #[case] alter: fn(&mut Report),
    #[case] message: &str,
) {
    let folder = Folder::of_runs();
    folder.alter("2.json", alter);
    for command in ["report", "baseline"] {
        assert_has(&folder.expect(&format!("pmucheck {command} {files}"), 64).err, &[message]);
    }
}

#[test]
fn an_interrupted_shard_spoils_the_merged_run() {
    let folder = Folder::of_runs();
    folder.expect("pmucheck baseline ?.json --output base.toml", 0);
    folder.alter("3.json", |shard| shard.interrupted = true);
    folder.expect("pmucheck report ?.json --baseline base.toml", 70);
}

#[test]
fn a_baseline_gates_and_keeps_its_other_sections() {
    let folder = Folder::of_runs();
    folder.expect("pmucheck baseline good.json > base.toml && cp bad.json amd.json", 0);
    folder.alter("amd.json", |report| report.host.cpu = "amd-19-11".into());
    assert_has(&folder.expect("pmucheck report amd.json --baseline base.toml", 64).err, &["no section", "amd-19-11"]);
    folder.expect("pmucheck report amd.json --baseline base.toml --bisect", 125);
    folder.expect("pmucheck baseline amd.json --output base.toml", 0);
    folder.expect("pmucheck report good.json amd.json --baseline base.toml", 0);
    folder.expect("pmucheck report bad.json amd.json --baseline base.toml --bisect", 1);
}

#[test]
fn diff_names_what_changed_in_the_host_and_in_the_cases() {
    let folder = Folder::of_runs();
    let msrs = |from: u32| Vec::from_iter((from..from + 20).map(|index| format!("{index:#x}"))).join(" ");
    folder.alter("good.json", |old| old.host.facts.extend([("msrs".into(), msrs(0xc1))]));
    folder.alter("bad.json", |new| {
        new.host.facts.extend([("msrs".into(), msrs(0xc2)), ("kernel".into(), "6.1.0".into())])
    });
    let worse = folder.expect("pmucheck diff good.json bad.json", 1).out;
    assert_has(
        &worse,
        &["kernel: 6.12.0 -> 6.1.0", "msrs: lost 0xc1; gained 0xd5", "was pass, is now fail", "version is 2"],
    );
    assert_has(
        &folder.expect("pmucheck diff bad.json good.json", 0).out,
        &["8 variants of a.b: was fail, is now pass"],
    );
}

#[rstest]
#[case::cut_short("head -c 900 bad.json | pmucheck report -", "cut short")]
#[case::empty("pmucheck report /dev/null", "empty")]
#[case::absent("pmucheck diff good.json absent.json", "absent.json")]
#[case::report_for_a_baseline("pmucheck report good.json --baseline bad.json", "it is JSON")]
#[case::no_such_folder("pmucheck report good.json --output absent/out.html", "cannot write absent/out.html")]
#[case::over_its_input("pmucheck report bad.json --format html --output ./bad.json", "an input")]
#[case::over_another_kind_of_file("pmucheck baseline good.json --output bad.json", "left as it is")]
#[case::huge_report("pmucheck report huge", "limit of 512 MiB")]
#[case::huge_baseline("pmucheck report good.json --baseline huge", "limit of 16 MiB")]
fn bad_input_is_named_and_nothing_is_lost(#[case] script: &str, #[case] message: &str) {
    let folder = Folder::of_runs();
    fs::File::create(folder.0.path().join("huge")).unwrap().set_len(513 << 20).unwrap();
    let before = folder.read("bad.json");
    assert_has(&folder.expect(script, 64).err, &[message]);
    assert_eq!(folder.read("bad.json"), before);
}

#[test]
fn output_follows_links_and_keeps_permissions() {
    let folder = Folder::of_runs();
    let script = "echo old > real; chmod 640 real; ln -s real link.xml; pmucheck report good.json -o link.xml && ls -l real link.xml";
    let ended = folder.expect(script, 0);
    assert_has(&ended.out, &["-rw-r-----", "link.xml -> real"]);
    assert_has(&ended.err, &["PASS"]);
    assert!(folder.read("real").starts_with("<?xml"));
}

#[test]
fn a_failed_write_keeps_the_earlier_file() {
    let folder = Folder::of_runs().with("out.html", "earlier");
    let files = || fs::read_dir(folder.0.path()).unwrap().count();
    let before = files();
    let ended = folder.expect("trap '' XFSZ; ulimit -f 1; pmucheck report good.json --output out.html", 70);
    assert_has(&ended.err, &["cannot write out.html"]);
    assert_eq!((folder.read("out.html").as_str(), files()), ("earlier", before));
}

#[cfg(target_os = "linux")]
#[test]
fn devices_and_descriptors_are_written_in_place() {
    let folder = Folder::of_runs();
    folder.expect("pmucheck report good.json --output /dev/null", 0);
    folder.expect("echo earlier > log; pmucheck report good.json -o /dev/stdout >> log; pmucheck report good.json -o /dev/fd/3 3>> log", 0);
    assert!(folder.read("log").starts_with("earlier\n") && folder.read("log").matches("PASS").count() == 2);
    folder.expect("pmucheck report good.json > /dev/full 2>&1", 70);
    folder.expect("pmucheck baseline good.json > /dev/full", 70);
    folder.expect("pmucheck report bad.json --output /dev/full", 1);
}

#[test]
fn a_closed_pipe_changes_no_verdict() {
    let folder = Folder::of_runs();
    for (file, code) in [("good.json", 0), ("bad.json", 1)] {
        let (_, closed) = std::io::pipe().unwrap();
        let output =
            folder.command(&format!("pmucheck report {file}")).stdout(closed).stderr(Stdio::piped()).output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(code), &b""[..]));
    }
}

#[cfg(target_os = "linux")]
#[rstest]
fn a_signal_leaves_a_partial_report_that_passes_no_gate(#[values("INT", "TERM")] signal: &str) {
    let folder = Folder::of_runs();
    let run = "pmucheck run rdpmc.reads_each_counter --backend model --tier quick --output run.json";
    folder.expect(run, 0);
    // Every case, which takes far longer than the signal does to arrive.
    let mut child =
        folder.command("exec pmucheck run --backend model -o run.json").stderr(Stdio::null()).spawn().unwrap();
    let status = || fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    // Jobs start once signals are caught.
    while status().contains("Threads:\t1\n") {
        assert!(!status().contains("zombie"));
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    folder.expect(&format!("kill -{signal} {}", child.id()), 0);
    assert_eq!(child.wait().unwrap().code(), Some(70));
    assert!(parse(&folder.read("run.json")).unwrap()[0].interrupted);
    folder.expect("pmucheck report run.json", 70);
    assert_has(&folder.expect("pmucheck baseline run.json", 64).err, &["interrupted"]);
}
