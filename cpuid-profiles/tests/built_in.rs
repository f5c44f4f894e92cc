//! The built-in profiles say what their sources say.

use pmucheck_profiles::{Errata, Event, Pmu, Profile, Vendor};
use rstest::rstest;

fn pmu(name: &str) -> Pmu {
    Profile::load(name).unwrap().x86().unwrap().clone()
}

#[test]
fn each_cites_a_source_and_survives_toml_and_cpuid() {
    for name in Profile::built_in_names() {
        let profile = Profile::load(name).unwrap();
        assert!(!profile.source.is_empty() && !profile.description.is_empty(), "{name}");
        assert_eq!(Profile::from_toml(name, &profile.to_toml()).unwrap(), profile);
        let Ok(pmu) = profile.x86() else { continue };
        assert_eq!(pmu.contradictions(), [""; 0], "{name}");
        let leaves = pmu.leaves();
        let capabilities = pmu.capabilities.unwrap_or_default();
        assert_eq!(&Pmu::from_cpuid(|leaf, subleaf| leaves.read(leaf, subleaf), capabilities), pmu, "{name}");
    }
}

#[rstest]
#[case("yonah", 0xa, 0, [0x0728_0201, 0, 0, 0])]
#[case("nehalem", 0xa, 0, [0x0730_0403, 0x40, 0, 0x603])]
#[case("sapphire-rapids", 0xa, 0, [0x0830_0805, 0, 0xf, 0x8604])]
#[case("sierra-forest", 0x1c, 0, [0xc000_000b, 7, 0xf_0007, 0])]
#[case("granite-rapids", 0x23, 3, [0xdff, 0, 0, 0])]
#[case("clearwater-forest", 0xa, 0, [0x0d30_0806, 0x80, 0x77, 0x8603])]
#[case("clearwater-forest", 0x23, 0, [0xb, 3, 8, 0])]
#[case("clearwater-forest", 0x23, 1, [0xff, 0x77, 0, 0])]
#[case("panther-lake-p", 0xa, 0, [0x0d30_0806, 0x280, 7, 0x8603])]
#[case("panther-lake-p", 0x23, 1, [0x3ff, 0xf, 0, 0])]
#[case("panther-lake-p", 0x23, 3, [0x1dff, 0, 0, 0])]
#[case("panther-lake-e", 0x23, 3, [0x1f7f, 0, 0, 0])]
#[case("nova-lake-e", 0x23, 1, [0xff, 0x77, 0, 0])]
#[case("zen3", 0x8000_0001, 0, [0, 0, 0x1180_0000, 0])]
#[case("zen3", 0x8000_0022, 0, [0; 4])]
#[case("zen5", 0x8000_0022, 0, [3, 0x30_4106, 0, 0])]
fn leaves(#[case] name: &str, #[case] leaf: u32, #[case] subleaf: u32, #[case] registers: [u32; 4]) {
    assert_eq!(pmu(name).leaves().read(leaf, subleaf), registers);
}

#[test]
fn all_events_has_every_event_and_no_erratum() {
    let pmu = pmu("all-events");
    assert_eq!(pmu.events().set, Event::all().collect());
    assert!(Event::all().map(Event::bit).eq(0..Event::COUNT));
    assert_eq!(Errata::of(&pmu), Errata::default());
}

#[test]
fn client_atoms_overcount_as_the_servers_do() {
    let overcounts = |model| {
        let errata = Errata::of(&Pmu { signature: pmucheck_profiles::Signature::new(6, model, 0), ..Pmu::default() });
        (errata.exits_add_instructions, errata.exits_add_branches)
    };
    assert_eq!([0x37, 0x4c, 0x5c, 0x7a, 0x96, 0x9c, 0xbe, 0xb6].map(overcounts), [(true, true); 8]);
    assert_eq!([0xdd, 0x8f].map(overcounts), [(true, false), (false, false)]);
}

#[test]
fn only_a_profile_without_a_pmu_suits_both_vendors() {
    assert!(!Profile::load("none").unwrap().pmu_for(Vendor::Amd).unwrap().exists());
    assert_eq!(Profile::load("haswell").unwrap().pmu_for(Vendor::Amd), None);
}

#[test]
fn withheld_names_what_a_version_2_hypervisor_leaves_out() {
    let asked = pmu("clearwater-forest");
    let offer = Pmu { version: 2, fixed_mask: 0, extended: None, lbr: None, ..asked.clone() };
    let wanted = [
        "PMU version 6 (got 2)",
        "fixed counters 4, 5, 6",
        "CPUID leaf 0x23",
        "the second unit mask",
        "the equal flag",
        "architectural LBR",
    ];
    let phrases = |got: &Pmu| Vec::from_iter(asked.withheld(got).into_iter().map(|(_, phrase)| phrase));
    assert_eq!(phrases(&asked.within(&offer)), wanted);
    assert!(asked.withheld(&asked).is_empty());
    assert_eq!(phrases(&pmu("none")), ["the whole PMU"]);
}
