//! Encoding and decoding the events of vendor files.

use pmucheck_profiles::registers::AmdEventSelect;
use pmucheck_profiles::{
    BranchEvents, BranchKinds, Counter, EventFile, FileEvent, Msr, Need, Pmu, Profile, Signature, Unit,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rstest::rstest;

fn parse(text: &str, pmu: &Pmu) -> pmucheck_profiles::Result<EventFile> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, text)?;
    EventFile::load(&file, pmu)
}

fn pmu(name: &str) -> Pmu {
    Profile::load(name).unwrap().x86().unwrap().clone()
}

/// A file with the event "x", whose fields are given as `Name=value` between semicolons, and one other event.
fn file(pmu: &Pmu, fields: &str) -> EventFile {
    let pairs = fields.split("; ").map(|field| field.split_once('=').unwrap());
    let fields: String = pairs.map(|(name, value)| format!(r#", "{name}": "{value}""#)).collect();
    let others = r#"{"EventName": "other", "EventCode": "0xc0"}, {"MetricName": "ipc", "MetricExpr": "a / b"}"#;
    parse(&format!(r#"[{{"EventName": "x"{fields}}}, {others}]"#), pmu).unwrap()
}

fn event(profile: &str, fields: &str) -> FileEvent {
    file(&pmu(profile), fields).find("X").unwrap().clone()
}

const L3: &str = "Unit=L3PMC; EventCode=0xad; UMask=0x3f";
const FABRIC: &str = "Unit=DFPMC; EventCode=0xd1f";

#[rstest]
#[case::intel("sapphire-rapids", "EventCode=0XA3; UMask=0x4; CounterMask=12; Invert=1; EdgeDetect=1", 0x0c84_04a3)]
#[case::version_6("clearwater-forest", "EventCode=0x24; UMask=0x01; UMaskExt=0x80; Equal=1", 0x8010_0000_0124)]
#[case::renamed_mask("clearwater-forest", "EventCode=0x24; UMask2=0x80", 0x8000_0000_0024)]
#[case::linux_joins_both_masks("clearwater-forest", "EventCode=0x24; UMask=0x17f", 0x100_0000_7f24)]
#[case::nova_lake("all-events", "EventCode=0xc0; Offmodule=0; CounterType=PGMABLE; ProgrammingRestriction=None", 0xc0)]
#[case::unknown_but_blank("haswell", "EventCode=0x3c; One=0; Two=0x00,0x00; Three=; Four=null", 0x3c)]
#[case::known_but_empty("haswell", "EventCode=0x3c; UMaskExt=; MSRIndex=; MSRValue=", 0x3c)]
#[case::amd_core("zen2", "EventCode=0x28a; UMask=0x01; BriefDescript6ion=misspelt", 0x2_0000_018a)]
#[case::zen4_l3("zen4", &format!("{L3}; EnAllCores=0x1; EnAllSlices=0x1; SliceId=0x3; ThreadMask=0x3"), 0x0303_c000_0000_3fad)]
#[case::narrow_fabric("zen2", "Unit=DFPMC; EventCode=0x3d1f; UMask=0x3e", 0x1800_000d_0000_3e1f)]
#[case::memory_controller("zen4", "Unit=UMCPMC; EventCode=0x0a; RdWrMask=0x2", 0x20a)]
// FreeBSD's hwpmc, in commit 00c0a1f0bf6c, slipped in each of the following ways.
#[case::the_wide_fabric_layout_starts_inside_family_19h("zen4", &format!("{FABRIC}; UMask=0xf3e"), 0xd_0f00_3e1f)]
#[case::all_slices_reaches_its_bit("zen4", &format!("{L3}; EnAllSlices=1; ThreadMask=1"), 0x0100_4000_0000_3fad)]
#[case::a_flag_may_be_written_in_hex("zen4", &format!("{L3}; EnAllCores=0x1; ThreadMask=1"), 0x0100_8000_0000_3fad)]
#[case::family_17h_gets_default_l3_masks("zen2", L3, 0xff0f_0000_0000_3fad)]
#[case::family_19h_gets_default_l3_masks("zen3", L3, 0x0300_c000_0000_3fad)]
fn encodes(#[case] profile: &str, #[case] fields: &str, #[case] select: u64) {
    assert_eq!(event(profile, fields).select(), select);
}

#[rstest]
#[case::unknown_field("haswell", "EventCode=0x3c; Filter=2", "\"Filter\" is unknown")]
#[case::other_vendors_field("haswell", "EventCode=0x3c; ThreadMask=3", "ThreadMask 0x3 does not fit")]
#[case::hex_without_prefix("haswell", "EventCode=3c", "not a number")]
#[case::no_second_mask("haswell", "EventCode=0x24; UMask=0x17f", "does not fit")]
#[case::second_mask_twice("all-events", "EventCode=0x24; UMask=0x17f; UMaskExt=2", "given twice")]
#[case::restriction("haswell", "EventCode=0x3c; ProgrammingRestriction=New", "\"New\" is unknown")]
#[case::no_code("zen4", "UMask=0x1", "no EventCode")]
#[case::repeated("haswell", "EventCode=0x3c; UMask=1; UMask=2", "given twice")]
#[case::uneven_lists("haswell", "EventCode=1,2; MSRIndex=1,2,3", "different lengths")]
#[case::value_without_msr("haswell", "EventCode=0xb7; MSRValue=0x10", "no MSRIndex")]
#[case::intel_uncore("haswell", "Unit=CBOX; EventCode=0x34", "no layout for the unit")]
#[case::unit_of_a_later_cpu("zen3", "Unit=UMCPMC; EventCode=0x05", "no memory-controller counters")]
#[case::slice_without_thread("zen4", &format!("{L3}; SliceId=1"), "no thread")]
// More of FreeBSD's slips.
#[case::not_every_zen_has_the_wide_fabric_layout("zen3", &format!("{FABRIC}; UMask=0xf3e"), "UMask 0xf3e does not fit")]
#[case::a_key_under_another_name_is_not_dropped("zen4", &format!("{L3}; AllSources=1"), "\"AllSources\" is unknown")]
#[case::the_l3_thread_mask_has_two_bits("zen4", &format!("{L3}; ThreadMask=0x4"), "does not fit")]
#[case::a_wide_fabric_event_has_14_bits("zen5", "Unit=DFPMC; EventCode=0x4000", "does not fit")]
fn refuses_one_event_and_loads_the_rest(#[case] profile: &str, #[case] fields: &str, #[case] reason: &str) {
    let file = file(&pmu(profile), fields);
    let error = file.find("x").unwrap_err().to_string();
    assert!(error.starts_with("x is refused") && error.contains(reason), "{error}");
    assert_eq!(file.events.len(), 1);
}

/// FreeBSD gives it the newer one.
#[test]
fn family_18h_has_the_older_l3_layout() {
    let hygon = Pmu { signature: Signature::new(0x18, 0, 1), ..pmu("zen1") };
    assert_eq!(file(&hygon, L3).events[0].select(), 0xff0f_0000_0000_3fad);
}

/// FreeBSD knows this bit and Linux does not. It is a mode of a counter, so it changes no event's name.
#[test]
fn precise_retire_is_bit_43_and_no_part_of_an_event() {
    let zen5 = pmu("zen5");
    let value = AmdEventSelect::new().with_event(0xc0).with_precise_retire(true).into_bits();
    assert_eq!(value, 1 << 43 | 0xc0);
    assert_eq!(file(&zen5, "EventCode=0x76").selected_by(&zen5, Unit::Core, value).next().unwrap().0.name, "other");
}

#[rstest]
#[case("EventCode=0x2A, 0x2B; UMask=0x01; MSRIndex=0x1a6,0x1a7; MSRValue=0x10", &[(0x12a, 0x1a6), (0x12b, 0x1a7)])]
#[case("EventCode=0xD7; UMask=1,2,4; MSRIndex=0x3E0,0x3E1,0x3E2; MSRValue=1; Offmodule=1", &[(0x1d7, 0x3e0), (0x2d7, 0x3e1), (0x4d7, 0x3e2)])]
#[case("EventCode=0xB7; UMask=0x01,0x02; MSRIndex=0x1a7; MSRValue=0x10", &[(0x2b7, 0x1a7)])]
#[case("EventCode=0xB7; UMask=0x1; MSRIndex=0x1a6,0x1a7; MSRValue=0x10", &[(0x1b7, 0x1a6)])]
fn lists_pair_with_their_msrs(#[case] fields: &str, #[case] wanted: &[(u64, u32)]) {
    let programmings = event("knights-landing", fields).programmings;
    let found: Vec<_> =
        programmings.iter().map(|programming| (programming.select, programming.second_msr.unwrap().0.0)).collect();
    assert_eq!(found, wanted);
}

#[rstest]
#[case("haswell", "EventCode=0x3c; Counter=0,2,7", &[Counter::General(0), Counter::General(2)])]
#[case("ice-lake-sp", "EventCode=0x3c; Counter=0; CounterHTOff=0,7", &[Counter::General(0), Counter::General(7)])]
#[case("clearwater-forest", "EventCode=0x00; UMask=0x05; Counter=Fixed counter 4", &[Counter::Fixed(4)])]
#[case("clearwater-forest", "UMask=0x05; Counter=36", &[Counter::Fixed(4)])]
#[case("haswell", "UMask=0x03", &[Counter::Fixed(2)])]
#[case("haswell", "UMask=0x2; Counter=Fixed counter 2", &[Counter::Fixed(1)])]
#[case("haswell", "EventCode=1; UMask=1,2; Counter=2,3; ProgrammingRestriction=MSRIndex-UMask-Counter", &[Counter::General(2)])]
fn allowed_counters(#[case] profile: &str, #[case] fields: &str, #[case] counters: &[Counter]) {
    assert_eq!(event(profile, fields).counters(&pmu(profile)).collect::<Vec<_>>(), counters);
}

#[test]
fn nehalem_numbers_its_fixed_counters_from_one() {
    let text = r#"{"Header": {}, "Events": [{"EventName": "INST_RETIRED.ANY", "EventCode": "0x0", "Counter": "Fixed counter 1"}]}"#;
    assert_eq!(parse(text, &pmu("nehalem")).unwrap().events[0].fixed_counter(), Some(Counter::Fixed(0)));
}

#[test]
fn needs_are_named_and_checked_against_the_pmu() {
    let needs = event("haswell", "EventCode=1; UMaskExt=1; Equal=1; AnyThread=1; MSRIndex=0x3F6; MSRValue=4").needs();
    assert_eq!(needs, [Need::SecondMsr(Msr(0x3f6), 4), Need::Umask2, Need::EqualFlag, Need::AnyThread]);
    let offered = |name| needs.iter().map(|need| need.is_offered_by(&pmu(name))).collect::<Vec<_>>();
    assert_eq!(offered("haswell"), [false, false, false, true]);
    assert_eq!(offered("clearwater-forest"), [false, true, true, false]);
}

#[rstest]
#[case("EventCode=", "not a number")]
#[case("EventCode=1; UMask=1,2,4; Counter=0,1; ProgrammingRestriction=MSRIndex-UMask-Counter", "too few counters")]
fn what_a_file_leaves_open_is_not_guessed(#[case] fields: &str, #[case] reason: &str) {
    let error = file(&pmu("haswell"), fields).find("x").unwrap_err().to_string();
    assert!(error.contains(reason), "{error}");
}

#[test]
fn a_name_with_two_encodings_is_refused() {
    let twice =
        |code| format!(r#"[{{"EventName": "a", "EventCode": "1"}}, {{"EventName": "A", "EventCode": "{code}"}}]"#);
    assert_eq!(parse(&twice(1), &pmu("zen4")).unwrap().events.len(), 1);
    assert!(parse(&twice(2), &pmu("zen4")).unwrap_err().to_string().contains("defined twice"));
}

#[rstest]
#[case("zen4", r#"[{"EventName": "A.B", "EventCode": "0xc0", "SampleAfterValue": "3"}]"#, "Intel events")]
#[case("haswell", r#"[{"EventName": "ex_ret_brn", "EventCode": "0xc2"}]"#, "AMD events")]
#[case("haswell", r#"[{"EventName": "PM_CYC", "EventCode": "0x1e"}]"#, "POWER events")]
#[case("haswell", r#"{"Metrics": []}"#, "no events")]
#[case("haswell", r#"[{"EventName": "#, "line 1")]
fn refuses_a_whole_file(#[case] profile: &str, #[case] text: &str, #[case] reason: &str) {
    let error = parse(text, &pmu(profile)).unwrap_err().to_string();
    assert!(error.contains(reason), "{error}");
}

#[rstest]
fn an_unknown_field_that_is_set_is_refused_whatever_its_type(#[values("true", "[1]", "-1", "0.5")] value: &str) {
    let text = format!(r#"[{{"EventName": "a", "EventCode": 1, "Off": false, "Empty": null, "New": {value}}}]"#);
    assert!(parse(&text, &pmu("haswell")).unwrap_err().to_string().contains("\"New\" is unknown"));
}

#[test]
fn a_file_with_no_usable_event_has_one_line_for_each_reason() {
    let text = r#"[{"EventName": "a", "EventCode": "1", "Unit": "BOX"}, {"EventName": "b", "EventCode": "2", "Unit": "BOX"},
                   {"EventName": "c", "EventCode": "z"}]"#;
    let error = parse(text, &pmu("haswell")).unwrap_err().to_string();
    assert!(error.lines().count() == 3 && error.contains("2 events such as a are refused"), "{error}");
}

#[test]
fn msrs_without_a_unit_mask_of_their_own_are_kept() {
    let event = event("all-events", "EventCode=0x2a; UMask=1; MSRIndex=0x3e0,0x3e1,0x3e2,0x3e3; MSRValue=5");
    assert_eq!(event.select(), 0x12a);
    assert_eq!(Vec::from_iter(event.second_msrs().map(|msr| msr.0)), [0x3e0, 0x3e1, 0x3e2, 0x3e3]);
}

#[rstest]
#[case("sapphire-rapids", None, Some(2))]
#[case("clearwater-forest", None, Some(1))]
#[case("sierra-forest", None, Some(1))]
#[case("all-events", None, None)]
#[case("all-events", Some("P"), Some(2))]
#[case("sapphire-rapids", Some("atom"), Some(1))]
#[case("sapphire-rapids", Some("huge"), None)]
fn a_hybrid_folder_gives_one_kind_of_core(
    #[case] profile: &str,
    #[case] choice: Option<&str>,
    #[case] code: Option<u64>,
    #[values(false, true)] is_linux: bool,
) {
    let folder = tempfile::tempdir().unwrap();
    for (file, unit, code) in [("lake_tinymont_core.json", "cpu_atom", 1), ("lake_bigcove_core.json", "cpu_core", 2)] {
        let (file, unit) = if is_linux { (format!("{code}.json"), unit) } else { (file.to_owned(), "cpu") };
        let text = format!(r#"[{{"EventName": "x", "EventCode": "{code}", "Unit": "{unit}"}}]"#);
        std::fs::write(folder.path().join(file), text).unwrap();
    }
    let both = EventFile::load(&folder, &pmu(profile)).unwrap();
    assert!(both.find("x").unwrap_err().to_string().contains("write one of"));
    let chosen = both.for_core(choice, &pmu(profile)).ok();
    assert_eq!(chosen.map(|file| file.find("x").unwrap().select()), code);
}

#[rstest]
#[case("branch-misses", Ok(0xc5))]
#[case("cpu/cache-misses/", Ok(0x412e))]
#[case("cycles", Ok(0x3c))]
#[case("ref-cycles", Ok(0x13c))]
#[case("cycles:u", Err("core_cycles"))]
#[case("brnaches", Err("branches"))]
fn perf_names_are_understood_or_suggested(#[case] name: &str, #[case] wanted: Result<u64, &str>) {
    match (EventFile::architectural(&pmu("haswell")).find(name), wanted) {
        (Err(error), Err(similar)) => assert!(error.to_string().ends_with(similar), "{error}"),
        (found, _) => assert_eq!(Ok(found.unwrap().select()), wanted),
    }
}

#[rstest]
#[case("skylake-sp", 0x1c4)]
#[case("sapphire-rapids", 0x11c4)]
#[case("sierra-forest", 0x7ec4)]
#[case("clearwater-forest", 0x7c4)]
#[case("zen4", 0xd1)]
fn each_generation_has_its_own_event_for_conditional_branches(#[case] profile: &str, #[case] select: u64) {
    let conditional = BranchKinds::named("BR_INST_RETIRED.COND").unwrap();
    assert_eq!(BranchEvents::of(&pmu(profile)).kinds(select.into()), conditional);
    assert!(BranchEvents::LionCove.is_foreign(select.into(), conditional));
}

/// A profile, a unit and its name in files, and the bits of its event numbers and unit masks.
const LAYOUTS: [(&str, Unit, &str, u32, u32); 6] = [
    ("haswell", Unit::Core, "cpu", 8, 8),
    ("zen4", Unit::Core, "cpu", 12, 8),
    ("zen2", Unit::L3, "L3PMC", 8, 8),
    ("zen3", Unit::L3, "L3PMC", 8, 8),
    ("zen3", Unit::DataFabric, "DFPMC", 14, 8),
    ("zen4", Unit::DataFabric, "DFPMC", 14, 12),
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_event_survives_encoding_and_decoding(which in 0..LAYOUTS.len(), code: u64, umask: u64) {
        let (profile, unit, spelling, code_bits, umask_bits) = LAYOUTS[which];
        let (pmu, code, umask) = (pmu(profile), code % (1 << code_bits), umask % (1 << umask_bits));
        let file = file(&pmu, &format!("Unit={spelling}; EventCode={code:#x}; UMask={umask}"));
        let layout = pmu.select_layout(unit).unwrap();
        let enabled = file.events[0].select() | layout.place("enable", 1).unwrap();
        prop_assert_eq!(layout.values(enabled).take(2).collect::<Vec<_>>(), [("event", code), ("umask", umask)]);
        prop_assert!(file.selected_by(&pmu, unit, enabled).any(|(event, _)| event.name == "x"));
        prop_assert!(file.selected_by(&pmu, unit, enabled ^ 0x100).all(|(event, _)| event.name != "x"));
    }
}
