//! Users' own profiles: mistakes, contradictions and round trips.

use pmucheck_profiles::registers::PerfCapabilities;
use pmucheck_profiles::{
    AmdFeatures, AnyPmu, Bank, EventSet, ExtendedLeaf, Lbr, Pmu, Profile, Signature, Vendor, cpuid,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rstest::rstest;

const INTEL: &str = r#"format = 1
[cpu]
vendor = "intel"
[pmu]
version = 2
general_counters = 4
general_width = 48
event_length = 7
"#;

const AMD: &str = "format = 1\n[cpu]\nvendor = \"amd\"\n[pmu]\nversion = 2\ngeneral_counters = 6\n";

fn read(text: &str) -> Pmu {
    Profile::from_toml("mine", text).unwrap().x86().unwrap().clone()
}

#[rstest]
#[case::unknown_key("fixed_countres = 3", "line 9: unknown key \"fixed_countres\"")]
#[case::other_vendors_key("core_extension = true", "line 9: unknown key \"core_extension\"")]
#[case::unknown_section("[lbr]", "line 9: unknown key \"lbr\"")]
#[case::too_large("fixed_counters = 17", "line 9: `fixed_counters` must be a number from 0 to 16")]
#[case::negative("fixed_mask = -1", "line 9: `fixed_mask` must be a number from 0 to 0xffff")]
#[case::wrong_type("tsx = 1", "line 9: `tsx` must be true or false")]
#[case::unknown_event("unavailable_events = [\"slots\"]", "line 9: unknown event \"slots\"")]
#[case::syntax("tsx = ", "line 9: ")]
#[case::repeated("version = 3", "line 9: duplicate key")]
#[case::forgotten_width("fixed_counters = 3", "line 4: `fixed_width` is missing")]
#[case::register_field("[capabilities]\nlbr_format = 64", "line 10: `lbr_format` must be a number from 0 to 63")]
#[case::both_lbrs("[legacy_lbr]\n[architectural_lbr]", "line 9: a CPU has legacy or architectural")]
#[case::hidden_bit("[uninterpreted]\n\"0xa\" = [1, 0, 0, 0]", "line 10: this sets a bit that has a key")]
fn a_mistake_is_shown_with_its_line(#[case] addition: &str, #[case] message: &str) {
    let error = Profile::from_toml("mine", &format!("{INTEL}{addition}\n")).unwrap_err().to_string();
    assert!(error.starts_with(message), "{error}");
}

#[rstest]
#[case("format = 1", "format = 2", "format 2 is unknown")]
#[case("format = 1", "", "`format = 1`")]
#[case("[cpu]\nvendor = \"intel\"", "", "[cpu] section")]
#[case("\"intel\"", "\"arm\"", "line 3: unknown variant `arm`")]
#[case("version = 2", "", "`version` is missing")]
fn what_a_profile_cannot_do_without(#[case] from: &str, #[case] to: &str, #[case] message: &str) {
    let error = Profile::from_toml("mine", &INTEL.replace(from, to)).unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
}

#[rstest]
#[case(AMD.to_owned(), "PerfMonV2 without the core counter extension")]
#[case(AMD.replace("version = 2", "version = 1"), "and otherwise 4")]
#[case(INTEL.replace("version = 2", "version = 0"), "version 0 means no PMU")]
#[case(format!("{INTEL}fixed_mask = 1"), "needs version 5")]
#[case(format!("{INTEL}[extended_leaf]\ngeneral_mask = 0x7\nfixed_mask = 0\nevents = [0, 1, 2, 3, 4, 5, 6]"), "lacks general")]
fn a_contradiction_loads_and_is_named(#[case] text: String, #[case] sentence: &str) {
    let found = read(&text).contradictions();
    assert!(found.len() == 1 && found[0].contains(sentence), "{found:?}");
}

#[test]
fn leaves_change_only_the_pmus_bits_and_never_lower_a_maximum() {
    let leaves = Profile::load("clearwater-forest").unwrap().x86().unwrap().leaves();
    assert_eq!(leaves.apply(0, 5, [0x1b, 1, 2, 3]), [0x23, 1, 2, 3]);
    assert_eq!(leaves.apply(0, 0, [0x29, 1, 2, 3]), [0x29, 1, 2, 3]);
    assert_eq!(leaves.apply(7, 0, [0, u32::MAX, 5, 0]), [1, !(cpuid::HLE.mask | cpuid::RTM.mask), 5, 1 << 19]);
    assert_eq!(leaves.apply(0xd, 1, [1, 2, 3, 4]), [1, 2, 3, 4]);
    assert_eq!(leaves.apply(0x23, 4, [1, 2, 3, 4]), [0; 4]);
    assert!(leaves.required().any(|id| id == cpuid::EXTENDED_EVENTS));
}

prop_compose! {
    fn extended_leaf()(flags: [bool; 2], slots_per_cycle: u8, general_mask: u32, fixed_mask: u16, events: u32) -> ExtendedLeaf {
        let (fixed_mask, events) = (fixed_mask.into(), EventSet(events));
        ExtendedLeaf { umask2: flags[0], equal_flag: flags[1], slots_per_cycle, general_mask, fixed_mask, events }
    }
}

prop_compose! {
    /// Nothing here keeps the fields in agreement, so most of these PMUs are contradictory.
    fn intel()(
        (version, fixed_mask, unavailable, flags) in (0..8u8, any::<u16>(), any::<u32>(), any::<[bool; 3]>()),
        (general, fixed, event_length) in ((0..=32u8, 0..=64u8), (0..=16u8, 0..=64u8), 0..=32u8),
        extended in prop::option::of(extended_leaf()),
        capabilities in prop::option::of(prop_oneof![0..1u64 << 18, any::<u64>()]),
        lbr in prop::option::of((any::<u8>(), 0..8u32, 0..8u32)),
        (family, model, stepping) in (15..30u32, 0..256u32, 0..16u32),
    ) -> Pmu {
        Pmu {
            signature: Signature::new(family, model, stepping),
            version,
            general: Bank { count: general.0, width: general.1 },
            fixed: Bank { count: fixed.0, width: fixed.1 },
            fixed_mask: fixed_mask.into(),
            event_length,
            unavailable_events: EventSet(unavailable),
            any_thread_deprecated: flags[0],
            debug_store: flags[1],
            tsx: flags[2],
            extended,
            capabilities: capabilities.map(PerfCapabilities::from),
            lbr: lbr.map(|(depths, ebx, ecx)| Lbr::Architectural([depths.into(), ebx, ecx])),
            ..Pmu::default()
        }
    }
}

prop_compose! {
    fn amd()(v2: bool, core_extension: bool, l3: bool, count in 0..16u8, fabric in 0..64u8, umc: u8, lbr_depth in 0..64u8) -> Pmu {
        let amd = AmdFeatures {
            core_extension,
            l3_counters: if l3 { 6 } else { 0 },
            fabric_counters: if v2 { fabric } else { fabric % 2 * 4 },
            memory_controller_counters: umc,
            lbr_depth,
        };
        let general = Bank { count: if v2 { count } else { amd.implied_core_counters() }, width: 48 };
        let signature = Signature::new(0x19, 0x11, 1);
        Pmu { vendor: Vendor::Amd, signature, version: 1 + u8::from(v2), general, amd, ..Pmu::default() }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_pmu_survives_cpuid(pmu in prop_oneof![intel(), amd()]) {
        let leaves = pmu.leaves();
        let read = Pmu::from_cpuid(|leaf, subleaf| leaves.read(leaf, subleaf), pmu.capabilities.unwrap_or_default());
        prop_assert_eq!(read, pmu);
    }

    #[test]
    fn a_profile_survives_toml(pmu in prop_oneof![intel(), amd()], description: String) {
        let mut profile = Profile::from_toml("mine", INTEL).unwrap();
        (profile.pmu, profile.description) = (AnyPmu::X86(pmu), description);
        prop_assert_eq!(Profile::from_toml("mine", &profile.to_toml()).unwrap(), profile);
    }

    #[test]
    fn nothing_is_withheld_by_an_equal_offer(pmu in prop_oneof![intel(), amd()]) {
        prop_assert_eq!(pmu.withheld(&pmu), []);
        prop_assert!(pmu.compare(&pmu).iter().all(|row| row.asked == row.offered));
    }
}
