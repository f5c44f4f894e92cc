//! `--events`: the events of a file as variants of `events.file`.

use crate::folder::{Ended, Folder};
use rstest::rstest;
use serde_json::{Value, json};

const INTEL: &str = r#"[
    {"EventName": "BR.ALL", "EventCode": "0xc4", "UMask": "0x00", "Counter": "0,1,2,3,4,5,6,7"},
    {"EventName": "BR.NONE", "EventCode": "0xc4", "CounterMask": "1", "Invert": "1", "Counter": "2,3"},
    {"EventName": "LINE.A_B", "EventCode": "0x24", "UMask": "0x01"},
    {"EventName": "LINE_A.B", "EventCode": "0x24", "UMask": "0x02"},
    {"EventName": "FIXED.INSTRUCTIONS", "EventCode": "0x00", "UMask": "0x01", "Counter": "Fixed counter 0"},
    {"EventName": "FIXED.RETIRING", "EventCode": "0x00", "UMask": "0x07", "Counter": "Fixed counter 6"},
    {"EventName": "WIDE.ONE", "EventCode": "0x24", "UMask": "0x01", "UMaskExt": "0x01"},
    {"EventName": "WIDE.TWO", "EventCode": "0x24", "UMask": "0x201"},
    {"EventName": "FAR.READ", "EventCode": "0xb7", "UMask": "0x01", "MSRIndex": "0x1a5", "MSRValue": "0x1"},
    {"EventName": "ODD", "EventCode": "0x24", "Mystery": "1"}
]"#;
const AMD: &str = r#"[
    {"EventName": "ls_reference", "EventCode": "0x120", "UMask": "0x01"},
    {"EventName": "l3_lookups", "EventCode": "0x04", "UMask": "0xff", "Unit": "L3PMC"}
]"#;

const SECOND_MSRS: &str =
    r#"[{"EventName": "FAR", "EventCode": "0xd7", "UMask": "1,2", "MSRIndex": "0x3e0,0x3e1", "MSRValue": "5"}]"#;
const HYBRID: &str = r#"[
    {"EventName": "SMALL", "EventCode": "0x71", "Unit": "cpu_atom"},
    {"EventName": "BIG", "EventCode": "0x72", "Unit": "cpu_core"}
]"#;
const BRANCHES: &str = r#"[
    {"EventName": "BR_INST_RETIRED.COND", "EventCode": "0xc4", "UMask": "0x11", "Counter": "0"},
    {"EventName": "BR_INST_RETIRED.NEAR_CALL", "EventCode": "0xc4", "UMask": "0x02", "Counter": "1"},
    {"EventName": "BR_INST_RETIRED.FAR_BRANCH", "EventCode": "0xc4", "UMask": "0x40", "Counter": "2"}
]"#;

/// Runs pmucheck on the model with `events` in its file.
fn pmucheck(events: &str, arguments: &str) -> Ended {
    let folder = Folder::new().with("events.json", events);
    let ended = folder.sh(&format!("pmucheck {arguments} --backend model --events events.json"));
    assert_eq!(folder.read("events.json"), events);
    ended
}

fn report(events: &str, arguments: &str) -> Value {
    let ended = pmucheck(events, &format!("run --format json {arguments}"));
    serde_json::from_str(&ended.out).expect(&ended.err)
}

/// The last parts of the ids that have `status`.
fn with_status(report: &Value, status: &str) -> Vec<String> {
    let results = report["results"].as_array().unwrap().iter().filter(|result| result["status"] == status);
    results.map(|result| result["id"].as_str().unwrap().strip_prefix("events.file.").unwrap().to_owned()).collect()
}

#[test]
fn each_event_passes_or_is_listed_under_its_reason() {
    let report = report(INTEL, "--profile haswell");
    assert_eq!(with_status(&report, "pass").len(), 5);
    assert_eq!(with_status(&report, "skip"), ["fixed_retiring", "wide_one", "wide_two", "far_read", "odd"]);
    let lines = report["not_verified"].as_array().unwrap();
    let has = |words: &str| lines.iter().any(|line| line.as_str().unwrap().contains(words));
    assert!(has("2 events such as WIDE.ONE and WIDE.TWO, each of which needs the extended unit mask"), "{lines:?}");
    assert!(has("FAR.READ, which needs MSR 0x1a5") && has("fixed6") && has("\"Mystery\""), "{lines:?}");
    assert!(report["rerun"].as_str().unwrap().contains("--events events.json"));
}

#[test]
fn what_a_backend_offers_is_run() {
    assert_eq!(with_status(&report(INTEL, "--noise 1"), "skip"), ["far_read", "odd"]);
    let report = report(AMD, "--profile zen4 --noise 1");
    assert_eq!(with_status(&report, "pass"), ["ls_reference"]);
    assert!(report["not_verified"].to_string().contains("l3_lookups"));
}

#[test]
fn only_the_allowed_counters_are_used() {
    let report = report(INTEL, "events.file.BR.NONE");
    assert_eq!(report["results"][0]["counters"], json!({"gp2": "pass", "gp3": "pass"}));
}

#[rstest]
#[case(INTEL, "filter-ignored-for-emulated-events", "fixed_instructions")]
#[case(INTEL, "umask2-dropped", "wide_one")]
#[case(AMD, "amd-evtsel-high-nibble-gp", "ls_reference")]
#[case(AMD, "amd-event-high-nibble-dropped", "ls_reference")]
#[case(AMD, "filter-compare-truncated", "ls_reference")]
fn a_seeded_fault_fails_its_event(#[case] events: &str, #[case] fault: &str, #[case] variant: &str) {
    let failed = with_status(&report(events, &format!("--fault {fault}")), "fail");
    assert!(failed.contains(&variant.to_owned()), "{failed:?}");
}

#[rstest]
#[case("--noise 1", "pass")]
#[case("--fault branch-kinds-dead", "fail")]
#[case("--fault umask-dropped", "fail")]
fn branch_events_count_what_their_names_say(#[case] option: &str, #[case] status: &str) {
    assert_eq!(with_status(&report(BRANCHES, &format!("--cpu sapphire-rapids {option}")), status).len(), 3);
}

#[test]
fn the_branch_events_of_another_cpu_are_not_held_to_their_names() {
    let report = report(BRANCHES, "--cpu sierra-forest");
    assert_eq!(with_status(&report, "pass").len(), 3);
    assert!(report["not_verified"].to_string().contains("for another CPU"));
}

#[rstest]
#[case("--profile clearwater-forest", "cpu_atom_small")]
#[case("--core p", "cpu_core_big")]
fn only_one_kind_of_core_is_run(#[case] option: &str, #[case] variant: &str) {
    assert_eq!(with_status(&report(HYBRID, option), "pass"), [variant]);
}

#[test]
fn ids_are_distinct_and_shards_share_them_out() {
    let ids = |events, arguments| with_status(&report(events, arguments), "pass");
    let mut all = ids(INTEL, "");
    let mut parts = [ids(INTEL, "--shard 1/2"), ids(INTEL, "--shard 2/2")].concat();
    let mut reversed: Vec<Value> = serde_json::from_str(INTEL).unwrap();
    reversed.reverse();
    let mut reordered = with_status(&report(&json!(reversed).to_string(), ""), "pass");
    [&mut all, &mut parts, &mut reordered].into_iter().for_each(|ids| ids.sort());
    assert!(all == parts && all == reordered && all.windows(2).all(|pair| pair[0] != pair[1]), "{all:?}");
}

#[test]
fn many_reasons_take_few_lines() {
    let odd = (0..100).map(|at| json!({"EventName": format!("E{at}"), "EventCode": "0x24", format!("Field{at}"): "1"}));
    let events: Vec<_> = odd.chain([json!({"EventName": "GOOD", "EventCode": "0x24"})]).collect();
    let Ended { code, out, .. } = pmucheck(&json!(events).to_string(), "run");
    assert!(code == 0 && out.lines().count() < 30 && out.contains("89 events"), "{out}");
}

#[rstest]
#[case(INTEL, "explain events.file.br_none", 0, "WRMSR PERFEVTSEL2 (0x188) = 0x1c300c4")]
#[case(INTEL, "list --tier quick", 0, "events.file.fixed_instructions")]
#[case(INTEL, "run events.file.far_read", 4, "MSR 0x1a5")]
#[case(SECOND_MSRS, "run", 0, "1 pass")]
#[case(SECOND_MSRS, "explain events.file.far", 0, "WRMSR MSR 0x3e1 = 0x5")]
#[case(HYBRID, "run", 64, "--core cpu_atom or --core cpu_core")]
#[case(INTEL, "run events.file.no_such_event", 64, "no case matches")]
#[case(INTEL, "run --output events.json", 64, "events.json")]
#[case(AMD, "run", 64, "these are AMD events")]
#[case(r#"[{"EventName": "l3", "EventCode": "4", "Unit": "L3PMC"}]"#, "run --profile zen4", 64, "no core event")]
#[case("{", "run", 64, "events.json")]
fn exit_code_and_words(#[case] events: &str, #[case] arguments: &str, #[case] code: i32, #[case] words: &str) {
    let Ended { code: seen, out, err: error } = pmucheck(events, arguments);
    assert!(seen == code && (out.contains(words) || error.contains(words)), "exit {seen}:\n{out}{error}");
}
