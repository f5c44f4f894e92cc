//! A baseline is a floor under what the host offers.

use pmucheck::backend::model;
use pmucheck::format::Format;
use pmucheck::gate::{Exit, Verdict};
use pmucheck::offer;
use pmucheck::plan::Plan;
use pmucheck::result::*;
use pmucheck_guest::x86::{Platform, Services};
use pmucheck_profiles::{Pmu, Profile};
use rstest::rstest;

use crate::folder::Folder;
use crate::formats::assert_has;
use crate::sample::*;
use crate::verdicts::{baseline_of, ended, gate};

/// A run whose one case passes whatever `platform` offers, as under a narrow filter.
fn run_on(platform: Platform) -> Report {
    Report { offered: offer::of_plan(&Plan::x86(platform, None)), ..run([pass("a.b.c")]) }
}

fn pmu(name: &str) -> Pmu {
    Profile::load(name).unwrap().x86().unwrap().clone()
}

/// Keys that name the CPU or say how something works, and are not more or less of anything.
const NO_AMOUNTS: [&str; 8] =
    ["format", "family", "model", "stepping", "from", "to", "cleared_in_deep_sleep", "linear_addresses"];

/// A smaller value for a key of a profile, if there is one.
fn shrunk(key: &str, value: &str, random: &mut fastrand::Rng) -> Option<String> {
    let mask = value.strip_prefix("0x").map(|digits| u64::from_str_radix(digits, 16).unwrap());
    match (key, value) {
        _ if NO_AMOUNTS.contains(&key) => None,
        ("any_thread_deprecated", _) => Some("true".into()),
        ("unavailable_events", _) => Some(value.replacen('[', "[\"instructions\", ", 1)),
        ("events", _) => Some(format!("[{}", value.split_once(',')?.1)),
        ("info", _) => Some("0".into()),
        (_, "true") => Some("false".into()),
        _ if let Some(mask) = mask => {
            Some(format!("{:#x}", mask & !(1 << random.choice(Vec::from_iter(pmucheck_profiles::set_bits(mask)))?)))
        }
        _ => Some(random.u8(..=value.parse::<u8>().ok()?.checked_sub(1)?).to_string()),
    }
}

/// Whether a guest cannot tell the two apart by `key`, because another field hides or repeats it.
fn is_hidden(key: &str, whole: &Pmu, less: &Pmu) -> bool {
    let older = |pmu: &Pmu| Pmu { extended: None, ..pmu.clone() };
    match key {
        _ if !whole.exists() || whole == less => true,
        "any_thread_deprecated" => whole.version < 3,
        "fixed_width" => whole.fixed_bits() == 0,
        "fixed_counters" | "fixed_mask" => {
            (whole.fixed_bits(), older(whole).fixed_bits()) == (less.fixed_bits(), older(less).fixed_bits())
        }
        "event_length" => older(whole).events() == older(less).events(),
        _ => false,
    }
}

#[test]
fn shrinking_any_part_of_any_profile_is_red_and_growing_it_is_not() {
    let (mut random, mut tried) = (fastrand::Rng::with_seed(13), 0);
    for name in Profile::built_in_names() {
        let profile = Profile::load(name).unwrap();
        let (Ok(whole), text) = (profile.x86(), profile.to_toml()) else { continue };
        let before = run_on(Platform::bare(whole.clone()));
        let baseline = baseline_of(std::slice::from_ref(&before));
        for (index, line) in text.lines().enumerate() {
            let Some((key, value)) = line.split_once(" = ") else { continue };
            let Some(value) = shrunk(key, value, &mut random) else { continue };
            let (mut lines, line) = (Vec::from_iter(text.lines()), format!("{key} = {value}"));
            lines[index] = &line;
            // The reader refuses some values, such as a width of zero.
            let Ok(less) = Profile::from_toml(name, &lines.join("\n")) else { continue };
            if is_hidden(key, whole, less.x86().unwrap()) {
                continue;
            }
            let after = run_on(Platform::bare(less.x86().unwrap().clone()));
            assert_eq!(gate(&baseline, &after).exit(), Exit::Failure, "{name} with {line}");
            assert_eq!(Verdict::against_run(&after, &before).exit(), Exit::Failure, "{name} with {line}");
            // An LBR of another format is another LBR, and not a larger one.
            if key != "lbr_format" {
                assert_eq!(Verdict::against_run(&before, &after).lost, [], "{name}, grown from {line}");
            }
            tried += 1;
        }
    }
    assert!(tried > 300, "{tried}");
}

#[rstest]
#[case(|host: &mut Platform| host.at_once.general -= 1, "general_counters_at_once: was 8, is now 7")]
#[case(|host: &mut Platform| host.at_once.fixed_bits_alone &= !2, "fixed_counters_alone: lost 1")]
#[case(|host: &mut Platform| host.services.event_filter = false, "event_filter: gone")]
#[case(|host: &mut Platform| host.services.second_msrs = false, "second_msrs: gone")]
#[case(|host: &mut Platform| host.offer.general.count = 6, "general_counters: lost 6, 7")]
fn a_loss_shows_in_one_shard_and_in_every_format(#[case] lose: fn(&mut Platform), #[case] words: &str) {
    let mut host = Platform { services: Services::ALL, ..Platform::bare(pmu("sapphire-rapids")) };
    let baseline = baseline_of(&[run_on(host.clone())]);
    lose(&mut host);
    let mut now = run_on(host);
    now.selection.shard = Some(Shard { index: 1, count: 2 });
    for (format, failure) in [(Format::Pretty, "FAIL"), (Format::Ktap, "not ok"), (Format::Junit, "<failure")] {
        assert_has(&String::from_utf8(format.render(&[gate(&baseline, &now)]).unwrap()).unwrap(), &[words, failure]);
    }
}

#[rstest]
fn a_loss_shows_under_a_profile_that_does_not_ask_for_it(#[values("none", "yonah")] profile: &str) {
    let on = |cpu| {
        let plan = model::open(&pmu(cpu), Some(&Profile::load(profile).unwrap()), Default::default()).plan;
        Report { offered: offer::of_plan(&plan), ..run([pass("a.b.c")]) }
    };
    let (baseline, now) = (baseline_of(&[on("sapphire-rapids")]), on("haswell"));
    assert!(gate(&baseline, &now).lost.iter().any(|(part, _)| part == "host.version"));
}

#[test]
fn a_case_for_what_was_absent_may_skip_after_a_gain_and_only_then() {
    let mut host = Platform::bare(pmu("haswell"));
    let with = |host: &Platform, result| Report { results: vec![pass("a.b.c"), result], ..run_on(host.clone()) };
    let (baseline, skip) = (baseline_of(&[with(&host, pass("a.none.c"))]), ended("a.none.c", Status::Skip, "has it"));
    assert_eq!(gate(&baseline, &with(&host, skip.clone())).exit(), Exit::Failure);
    host.services.nested = true;
    assert_eq!(gate(&baseline, &with(&host, skip)).exit(), Exit::Pass);
}

#[rstest]
fn a_report_of_format_1_says_what_its_guest_was_offered(#[values("clearwater-forest", "haswell", "zen5")] cpu: &str) {
    let (plan, mut old) = (Plan::x86(Platform::bare(pmu(cpu)), None), run([pass("a.b.c")]));
    (old.host.cpu, old.profile.fields) = (Host::with_cpu(&pmu(cpu)).cpu, plan.profile_fields.clone());
    let (found, whole) = (offer::of_report(&old), offer::of_plan(&plan));
    assert!(found.contains_key("version") && found.iter().all(|(name, amount)| whole[name] == *amount), "{found:?}");
}

#[test]
fn a_run_that_was_red_against_its_baseline_stays_red() {
    let folder = Folder::new();
    let run = "pmucheck run rdpmc.reads_each_counter --backend model --tier quick";
    folder.expect("pmucheck profile show haswell --format toml > cpu.toml", 0);
    folder.expect(&format!("{run} --cpu cpu.toml -o old.json && pmucheck baseline old.json -o base.toml"), 0);
    folder.expect_words(&format!("{run} --cpu cpu.toml --profile none --baseline base.toml"), 1, "version: was 3");
    folder.write("cpu.toml", folder.read("cpu.toml").replace("general_counters = 4", "general_counters = 3"));
    folder.expect(&format!("{run} --cpu cpu.toml --baseline base.toml -o new.json"), 1);
    folder.expect_words("pmucheck diff old.json new.json", 1, "general_counters: lost 3");
    for format in ["pretty", "json", "ktap", "junit", "html"] {
        folder.expect(&format!("rm -f base.toml; pmucheck report new.json --format {format}"), 1);
    }
}

#[test]
fn a_loss_on_the_machine_of_one_shard_is_a_loss_in_the_merged_run() {
    let whole = run([pass("a.b.c"), pass("a.b.d")]);
    let offer = |has: bool| Offer::from([("migration".to_owned(), Amount::Flag(has))]);
    let baseline = baseline_of(&[Report { offered: offer(true), ..whole.clone() }]);
    for first in [Offer::new(), offer(true)] {
        let parts = [(1, first), (2, offer(false))];
        let parts = parts.map(|(index, offered)| (String::new(), Report { offered, ..shard(&whole, index, 2) }));
        let merged = pmucheck::gate::merge(parts.into()).unwrap().remove(0);
        assert_eq!(gate(&baseline, &merged).lost, [("migration".to_owned(), "gone".to_owned())]);
    }
}

#[rstest]
fn recording_some_cases_keeps_a_part_that_they_did_not_try(#[values(false, true)] is_reversed: bool) {
    let with = |id: &str, migration: Option<bool>| {
        let mut report = Report { results: vec![pass(id)], ..run_on(Platform::bare(pmu("haswell"))) };
        report.selection.filters = vec![report.results[0].case().to_owned()];
        report.offered.extend(migration.map(|has| ("migration".to_owned(), Amount::Flag(has))));
        report
    };
    let mut runs = [with("a.moves.c", Some(true)), with("a.b.c", None)];
    if is_reversed {
        runs.reverse();
    }
    let now = with("a.moves.c", Some(false));
    assert_eq!(gate(&baseline_of(&runs), &now).lost, [("migration".to_owned(), "gone".to_owned())]);
}
