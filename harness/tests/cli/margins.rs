//! What a run keeps for the person who judges its bounds against a real CPU.

use pmucheck::result::Report;

use crate::folder::Folder;

const RUN: &str = "pmucheck run --backend model";

fn report(arguments: &str) -> Report {
    serde_json::from_str(&Folder::new().expect(&format!("{RUN} {arguments} --format json"), 0).out).unwrap()
}

#[test]
fn a_heuristic_check_keeps_what_it_saw_and_an_exact_one_keeps_nothing() {
    let results = report("events.branches.native events.core_cycles.native --profile skylake-sp").results;
    let margins = |case| &results.iter().find(|result| result.case() == case).unwrap().margins;
    assert!(margins("events.branches").is_empty());
    assert_eq!(margins("events.core_cycles").len(), 5, "four general counters and a fixed one");
    for margin in margins("events.core_cycles") {
        let seen: u64 = margin.seen.parse().unwrap();
        assert_eq!(margin.wanted, "at least 20000");
        assert_eq!(margin.room, Some((100 * (seen - 20_000) / seen) as u8));
    }
}

#[test]
fn an_erratum_check_is_kept_and_a_crafted_variant_keeps_just_one() {
    let results = report("events.branches --profile sierra-forest").results;
    let (own, crafted): (Vec<_>, Vec<_>) =
        results.iter().partition(|result| ["native", "emulated"].contains(&result.variant()));
    assert!(own.len() == 2 && own.iter().all(|result| result.margins.len() > 8));
    assert!(!crafted.is_empty() && crafted.iter().all(|result| result.margins.len() == 1));
}

#[test]
fn the_summary_of_a_host_has_the_closest_margins_in_one_line() {
    let folder = Folder::new();
    folder.expect(&format!("{RUN} events.core_cycles.native --output model.json"), 0);
    assert!(!folder.expect("pmucheck report model.json", 0).out.contains("Closest margins"));
    folder.expect_words("pmucheck report model.json --verbose", 0, "% in events.core_cycles.native");
    folder.write("kvm.json", folder.read("model.json").replace("\"backend\":\"model\"", "\"backend\":\"kvm\""));
    folder.expect_words("pmucheck report kvm.json", 0, "Closest margins, by room left: events.core_cycles ");
}

#[test]
fn a_miss_names_the_errata_of_its_event_and_still_fails() {
    let run = format!("{RUN} events.instructions.native --fault fixed-counters-dead --profile");
    Folder::new().expect_words(&format!("{run} haswell"), 1, "errata Intel lists HSD140, HSD143 for");
    assert!(!Folder::new().expect(&format!("{run} ice-lake-sp"), 1).out.contains("errata"));
}
