//! `pmucheck profile` and `pmucheck event`, as a user runs them.

use std::fs;

use crate::folder::Folder;
use rstest::rstest;
use serde_json::{Value, json};

const DUMP: &str = "CPU:
   0x00000000 0x00: eax=0x0000000a ebx=0x756e6547 ecx=0x6c65746e edx=0x49656e69
   0x00000001 0x00: eax=0x000106a4 ebx=0x00000000 ecx=0x00000000 edx=0x00000000
   0x00000007 0x00: eax=0x00000000 ebx=0x00000000 ecx=0x00000000 edx=0x00000000
   0x0000000a 0x00: eax=0x07300403 ebx=0x00000040 ecx=0x00000000 edx=0x00000603
   0x80000000 0x00: eax=0x80000001 ebx=0x00000000 ecx=0x00000000 edx=0x00000000
   0x80000001 0x00: eax=0x00000000 ebx=0x00000000 ecx=0x00000001 edx=0x28100000
";

const EVENTS: &str = r#"[
    {"EventName": "link.beats", "EventCode": "0xd1f", "UMask": "0xf3e", "Unit": "DFPMC"},
    {"EventName": "link.odd", "EventCode": "0x1f", "Mystery": "1", "Unit": "DFPMC"}
]"#;

impl Folder {
    /// Standard output and standard error of a command that must exit with `code`.
    fn run(&self, command: &str, code: i32) -> (String, String) {
        let ended = self.expect(&format!("pmucheck {command}"), code);
        (ended.out, ended.err)
    }

    fn show(&self, profile: &str) -> Value {
        serde_json::from_str(&self.run(&format!("profile show {profile} --format json"), 0).0).unwrap()
    }
}

fn utf_16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn every_listed_profile_can_be_shown() {
    let folder = Folder::new();
    let list = folder.run("profile list", 0).0;
    assert!(list.contains("clearwater-forest"));
    for name in list.lines().filter_map(|line| line.split(' ').next()) {
        assert!(folder.run(&format!("profile show {name}"), 0).0.contains("Source"));
    }
    assert_eq!(folder.show("Clearwater_Forest")["leaves"]["0x23.1"], json!([0xff, 0x77, 0, 0]));
    assert!(folder.run("profile show zen9", 64).1.contains("zen4, zen5"));
}

#[rstest]
#[case::plain(DUMP.into())]
#[case::utf_8_mark(format!("\u{feff}{DUMP}").into())]
#[case::utf_16(utf_16(&DUMP.replace('\n', "\r\n")))]
#[case::mail(format!("Content-Type: text/plain;\n format=flowed\n\n> {}", DUMP.replace('\n', "\n> ")).into())]
fn a_dump_and_its_import_give_the_same_leaves(#[case] dump: Vec<u8>) {
    let folder = Folder::new().with("dump", dump);
    folder.run("profile import dump --output mine.toml", 0);
    for profile in ["dump", "mine.toml"] {
        assert_eq!(folder.show(profile)["leaves"], json!({"0xa": [0x0730_0403, 0x40, 0, 0x603]}));
    }
}

#[test]
fn an_import_replaces_neither_its_dump_nor_on_failure_an_earlier_profile() {
    let folder = Folder::new().with("dump", DUMP);
    folder.run("profile import dump --output dump", 64);
    folder.write("cut", &DUMP[..DUMP.len() / 2]);
    folder.run("profile import cut --output dump", 64);
    assert_eq!(folder.read("dump"), DUMP);
}

#[test]
fn a_file_past_the_limit_is_refused() {
    let folder = Folder::new();
    fs::File::create(folder.0.path().join("huge")).unwrap().set_len(pmucheck_profiles::MAX_FILE_BYTES + 1).unwrap();
    assert!(folder.run("profile import huge", 64).1.contains("limit of 64 MiB"));
}

#[test]
fn a_profile_may_quote_a_dump_and_has_its_contradictions_named() {
    let comments = format!("# {}\n", DUMP.replace('\n', "\n# "));
    let profile = "format = 1\n[cpu]\nvendor = 'amd'\n[pmu]\nversion = 2\ngeneral_counters = 6\n";
    let folder = Folder::new().with("mine.toml", comments + profile);
    assert!(folder.run("profile show mine.toml", 0).0.contains("PerfMonV2 without the core counter extension"));
}

#[test]
fn the_example_in_the_manual_loads() {
    let manual = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/profiles.md")).unwrap();
    let example = manual.split("```").find_map(|block| block.strip_prefix("toml")).unwrap();
    assert_eq!(Folder::new().with("mine.toml", example).show("mine.toml")["contradictions"], json!([]));
}

#[test]
fn events_are_listed_encoded_and_decoded() {
    let folder = Folder::new().with("fabric.json", EVENTS);
    let event = |command: &str, code| folder.run(&format!("event {command} --profile zen4 --events fabric.json"), code);
    let (list, refusals) = event("list", 0);
    assert!(list.starts_with("link.beats") && refusals.contains("link.odd is refused"), "{list}{refusals}");
    assert_eq!(event("encode LINK.BEATS", 0).0.lines().last(), Some("0x0000000D0F003E1F"));
    assert!(event("encode link.odd", 64).1.contains("Mystery"));
    let decoded = event("decode 0xd0f403e1f", 0).0;
    assert!(["0xd1f", "0xf3e", "enable", "link.beats"].iter().all(|part| decoded.contains(part)), "{decoded}");
    assert!(folder.run("event list --profile zen4 --events .", 0).0.contains("link.beats"));
}

#[test]
fn without_a_file_the_events_are_the_architectural_ones() {
    let folder = Folder::new();
    assert_eq!(folder.run("event list --profile all-events", 0).0.lines().count(), 13);
    assert!(folder.run("event encode topdown_retiring --profile all-events", 0).0.ends_with("02C2\n"));
    assert!(folder.run("event decode 1000000004300c0 --profile haswell", 0).0.contains("reserved bits"));
}
