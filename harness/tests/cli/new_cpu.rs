//! A CPU that is newer than pmucheck: what is said about it, and what its profile can define.

use rstest::rstest;

use crate::folder::Folder;

const SUCCESSOR: &str = r#"format = 1
[cpu]
vendor = "intel"
family = 6
model = 0xdd
[pmu]
version = 6
general_counters = 2
general_width = 48
fixed_counters = 3
fixed_width = 48
fixed_mask = 0x87
event_length = 14
"#;

const RUN: &str = "pmucheck run --backend model --tier quick";

fn defining(expect: &str) -> String {
    format!("{SUCCESSOR}[event.novel]\nbit = 13\nevent = 0x34\numask = 1\nfixed_counter = 7\nexpect = \"{expect}\"\n")
}

#[rstest]
#[case::said("", 0)]
#[case::strict("--strict", 1)]
fn what_is_unknown_is_said(#[case] options: &str, #[case] code: i32) {
    let words = "Not checked by any case: event 13, which no profile defines; what fixed counter 7 counts";
    let command = format!("{RUN} events.branches --profile new.toml {options}");
    Folder::new().with("new.toml", SUCCESSOR).expect_words(&command, code, words);
}

#[test]
fn a_profile_that_leaves_the_unknown_out_is_not_asked_about_it() {
    let command = format!("{RUN} events.branches --cpu new.toml --profile yonah --strict");
    Folder::new().with("new.toml", SUCCESSOR).expect(&command, 0);
}

/// The CPU whose event does `otherwise` must fail.
#[rstest]
#[case("exact instructions", "at least instructions")]
#[case("exact branches", "exact instructions")]
#[case("at least instructions", "exact branches")]
#[case("above zero", "rises with mispredicts")]
#[case("rises with cache_misses", "exact branches")]
#[case("rises with mispredicts", "rises with cache_misses")]
#[case("rises with taken_branches", "exact instructions")]
#[case("equals fixed1", "equals reference_cycles")]
fn a_defined_event_is_held_to_its_expectation(#[case] expect: &str, #[case] otherwise: &str) {
    let folder = Folder::new().with("new.toml", defining(expect)).with("other.toml", defining(otherwise));
    for (rest, code, status) in [("enumeration overflow rings", 0, "pass"), ("--cpu other.toml", 1, "fail")] {
        let report = folder.expect(&format!("{RUN} --profile new.toml --strict -o r.json events.novel {rest}"), code);
        let result = &serde_json::from_str::<serde_json::Value>(&folder.read("r.json")).unwrap()["results"][0];
        assert_eq!(result["id"], "events.novel.base");
        assert_eq!([&result["counters"]["gp1"], &result["counters"]["fixed7"]], [status; 2], "{}", report.out);
    }
}

#[rstest]
#[case("events.novel")]
#[case("enumeration.every_event")]
#[case("enumeration.fixed_counters")]
#[case("enumeration.hidden_event_still_counts.ebx2000")]
#[case("overflow")]
fn the_cases_that_walk_events_or_counters_miss_a_dead_one(#[case] filter: &str) {
    // This CPU enumerates the event and its counter, and neither counts.
    let folder = Folder::new().with("new.toml", defining("rises with cache_misses")).with("dead.toml", SUCCESSOR);
    folder.expect_words(&format!("{RUN} {filter} --profile new.toml --cpu dead.toml"), 1, "novel");
}

#[test]
fn a_defined_event_that_the_backend_lacks_is_said() {
    let folder = Folder::new().with("new.toml", defining("above zero"));
    let ended = folder.expect_words(&format!("{RUN} events --profile new.toml --cpu all-events"), 4, "offered: novel");
    assert!(ended.out.contains("fixed counter 7"), "{}", ended.out);
}

#[rstest]
#[case("explain events.novel --profile", "The profile expects: above zero.")]
#[case("list --tier default --profile", "events.novel.v2\n")]
#[case("event list --profile", "novel")]
#[case("profile show", "event.novel.expect")]
fn a_defined_event_is_shown(#[case] command: &str, #[case] words: &str) {
    let folder = Folder::new().with("new.toml", defining("above zero"));
    folder.expect_words(&format!("pmucheck {command} new.toml"), 0, words);
}
