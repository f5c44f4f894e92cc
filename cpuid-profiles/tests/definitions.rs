//! Events that a profile defines.

use pmucheck_profiles::{Counter, Encoding, Event, Expect, Pmu, Profile, Workload};
use rstest::rstest;

const SUCCESSOR: &str = r#"format = 1
[cpu]
vendor = "intel"
[pmu]
version = 6
general_counters = 8
general_width = 48
fixed_width = 48
fixed_mask = 0x87
event_length = 15
unavailable_events = ["topdown_slots"]
[event.memory_stalls]
bit = 13
event = 0x34
umask = 0x7f
fixed_counter = 7
expect = "rises with cache_misses"
"#;

const SECOND: &str = "[event.a_twin]\nbit = 14\nevent = 0x35\numask = 0\nexpect = \"equals fixed7\"\n";
const LEAF_23: &str = "[extended_leaf]\ngeneral_mask = 0xff\nfixed_mask = 0x87\nevents = [0,\n\"Memory_Stalls\"]\n";

fn read(text: &str) -> Pmu {
    Profile::from_toml("mine", text).unwrap().x86().unwrap().clone()
}

#[test]
fn a_defined_event_is_found_as_a_built_in_one_is() {
    let pmu = read(&format!("{SUCCESSOR}{LEAF_23}"));
    let event = pmu.event_named("memory_stalls").unwrap();
    assert_eq!(Vec::from_iter(pmu.events().iter()), [Event::CoreCycles, event]);
    assert_eq!(pmu.event_of_fixed_counter(7), Some(event));
    assert_eq!(pmu.event_with_encoding(Encoding::new(0x34, 0x7f)), Some(event));
    assert_eq!((event.bit(), event.fixed_counter()), (13, Some(Counter::Fixed(7))));
    assert_eq!(pmu.leaves().read(0x23, 3)[0], 0x2001);
}

#[test]
fn definitions_survive_toml() {
    for text in [format!("{SUCCESSOR}{SECOND}"), format!("{SUCCESSOR}{LEAF_23}")] {
        let profile = Profile::from_toml("mine", &text).unwrap();
        assert_eq!(Profile::from_toml("mine", &profile.to_toml()).unwrap(), profile);
    }
}

#[rstest]
#[case("Exact  Branches", Expect::Exact(Event::Branches))]
#[case("above_zero", Expect::AboveZero)]
#[case("rises with taken branches", Expect::RisesWith(Workload::TakenBranches))]
#[case("equals fixed1", Expect::Equals(Event::CoreCycles))]
#[case("equals llc_misses", Expect::Equals(Event::LlcMisses))]
fn an_expectation_is_a_phrase(#[case] phrase: &str, #[case] expect: Expect) {
    let pmu = read(&SUCCESSOR.replace("rises with cache_misses", phrase));
    assert_eq!(pmu.defined_events[0].description().expect, expect);
}

#[rstest]
#[case("[event.memory_stalls]", "[[event]]", "line 12: each event needs a table of its own")]
#[case("[event.memory_stalls]", "[event]", "line 13: each event needs a table of its own")]
#[case("memory_stalls", "\"MEM.STALLS\"", "line 12: \"mem.stalls\" cannot be part of an id")]
#[case("memory_stalls", "Branches", "line 12: the name branches is taken")]
#[case("memory_stalls", "file", "line 12: the name file is taken")]
#[case("umask = 0x7f", "", "line 12: `umask` is missing")]
#[case("umask", "unit_mask", "line 15: unknown key \"unit_mask\"")]
#[case("bit = 13", "bit = 32", "line 13: `bit` must be a number from 0 to 31")]
#[case("bit = 13", "bit = 12", "line 13: this bit already belongs to the event lbr_inserts")]
#[case("bit = 13", "bit = 15", "line 13: the profile's CPUID does not enumerate bit 15: raise `event_length`")]
#[case("0x34", "0", "line 14: event 0 is perf's pseudo-encoding")]
#[case("0x34\numask = 0x7f", "0xc4\numask = 0", "line 14: this encoding already belongs to the event branches")]
#[case("fixed_counter = 7", "fixed_counter = 0", "line 16: this fixed counter already belongs to the event instr")]
#[case("fixed_counter = 7", "fixed_counter = 8", "line 16: the profile has no fixed counter 8: set bit 8")]
#[case("cache_misses", "page_faults", "line 17: `expect` must be \"exact instructions\", ")]
#[case("rises with cache_misses", "equals memory_stalls", "line 17: `expect` must be")]
#[case("rises with cache_misses", "equals topdown_slots", "line 17: the profile has no counter for topdown_slots")]
#[case("\"intel\"", "\"amd\"", "line 12: only Intel's CPUID enumerates events")]
#[case("[\"topdown_slots\"]", "[7,\n\"memory_stall\"]", "line 12: unknown event \"memory_stall\"; define it")]
fn a_mistake_is_shown_with_its_line(#[case] from: &str, #[case] to: &str, #[case] message: &str) {
    let error = Profile::from_toml("mine", &SUCCESSOR.replace(from, to)).unwrap_err().to_string();
    assert!(error.starts_with(message), "{error}");
}

#[test]
fn an_event_that_leaf_0x23_forgets_is_a_mistake() {
    let error = Profile::from_toml("mine", &format!("{SUCCESSOR}{SECOND}{LEAF_23}")).unwrap_err().to_string();
    assert!(
        error.starts_with("line 19: ") && error.contains("add \"a_twin\" to `events` in [extended_leaf]"),
        "{error}"
    );
}
