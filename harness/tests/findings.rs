//! The recognised bugs agree with the cases, with `docs/findings.md` and with the README.

use std::collections::BTreeSet;
use std::fs;

use pmucheck::backend::model;
use pmucheck::plan::{Choice, Plan};
use pmucheck::recognition::is_in_newest_kvm;
use pmucheck_cases::bugs::{self, EMULATION_NOT_COUNTED, EMULATION_PROBES, NEWEST, OLDEST};
use pmucheck_cases::{Tier, selects};
use pmucheck_guest::{Bug, BugKind};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/findings.md");
const README: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../README.md");
const GENERATED: &str = "<!-- The rest is generated from cases/src/bugs.rs by `PMUCHECK_BLESS=1 cargo test`. -->\n";

/// The bugs that would make a variant of `choice` miss.
fn recognised(plan: &Plan, choice: &Choice) -> BTreeSet<&'static str> {
    let mut ids = BTreeSet::new();
    for payload in plan.select(choice).iter().filter_map(|variant| plan.payload(variant).ok()) {
        for expectation in &payload.expectations().list {
            let can_miss = |seen: [&u64; 2]| !seen.iter().all(|seen| expectation.wanted.contains(seen));
            let symptoms = expectation.symptoms.iter().filter(|it| can_miss([it.seen.start(), it.seen.end()]));
            ids.extend(symptoms.map(|symptom| symptom.bug.id));
        }
    }
    ids
}

#[test]
fn a_case_recognises_every_bug_but_the_disputed() {
    let plans: Vec<_> = model::showcases().map(|(_, plan)| plan).collect();
    let mut ids: BTreeSet<_> =
        plans.iter().flat_map(|plan| recognised(plan, &Choice::everything(Tier::Quick))).collect();
    let named = bugs::all().filter_map(|bug| Some((bug, bug.shown_by?)));
    for (bug, case) in named.chain(EMULATION_PROBES.map(|case| (&EMULATION_NOT_COUNTED, case))) {
        let shows = |plan| recognised(plan, &Choice::new([case], Tier::Quick)).contains(bug.id);
        assert!(plans.iter().any(shows), "{case} has no symptom of {}", bug.id);
        ids.insert(bug.id);
    }
    let wrong: Vec<_> = bugs::all().filter(|bug| ids.contains(bug.id) == (bug.kind == BugKind::Disputed)).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn every_bug_has_a_witness_and_its_kernels() {
    for bug in bugs::all() {
        assert!(bug.fix.is_some() || !bug.witness.is_empty(), "{} needs a witness", bug.id);
        if is_in_newest_kvm(bug) {
            assert!(bug.since.is_some_and(|since| (OLDEST..=NEWEST).contains(&since)), "{} needs `since`", bug.id);
            assert!(bug.shown_by.is_some() || bug.kind == BugKind::Disputed, "{} needs `shown_by`", bug.id);
        }
        let is_older = |&(series, _): &_| bug.fix.is_some_and(|fix| series < fix.release);
        assert!(bug.backports.iter().all(is_older), "{} has a backport that is not older than its fix", bug.id);
    }
}

fn in_newest(kind: BugKind) -> impl Iterator<Item = &'static Bug> {
    bugs::all().filter(move |bug| is_in_newest_kvm(bug) && bug.kind == kind)
}

#[test]
fn the_page_has_each_finding_under_its_kind_and_with_its_case() {
    let page = fs::read_to_string(PAGE).unwrap();
    for (kind, heading) in [
        (BugKind::Bug, format!("Bugs in Linux {NEWEST}")),
        (BugKind::Deliberate, "Deliberate departures".to_owned()),
        (BugKind::Unsupported, "Unsupported features".to_owned()),
        (BugKind::Disputed, "Disputed points".to_owned()),
    ] {
        let section = page.split("\n## ").find(|section| section.starts_with(&heading)).expect(&heading);
        let rows = || section.lines().filter_map(|line| line.strip_prefix("| `")?.split_once('`'));
        let listed: BTreeSet<_> = rows().map(|(id, _)| id).collect();
        assert_eq!(listed, in_newest(kind).map(|bug| bug.id).collect(), "under \"{heading}\"");
        for (bug, shown_by) in in_newest(kind).filter_map(|bug| Some((bug, bug.shown_by?))) {
            let has_case = |row: &str| row.split('`').any(|case| case.contains('.') && selects(case, shown_by));
            assert!(rows().any(|(id, row)| id == bug.id && has_case(row)), "the row of {} lacks {shown_by}", bug.id);
        }
    }
}

#[test]
fn the_readme_counts_only_the_bugs_and_names_the_oldest_kernel() {
    let readme = fs::read_to_string(README).unwrap().replace("\n  ", " ");
    let count = format!("In Linux {NEWEST} the suite finds [{} bugs]", in_newest(BugKind::Bug).count());
    for wanted in [count, format!("The oldest supported kernel is Linux {OLDEST}.")] {
        assert!(readme.contains(&wanted), "README.md must say: {wanted}");
    }
}

fn tables() -> String {
    let mut text =
        "\n## Witnesses\n\n| Id | Kind | Oldest kernel seen | Outside witness |\n|---|---|---|---|\n".to_owned();
    for bug in bugs::all().filter(|bug| is_in_newest_kvm(bug) || bug.kind == BugKind::Vmm) {
        let since = bug.since.map(|since| since.to_string()).unwrap_or_default();
        text += &format!("| `{}` | {} | {since} | {}. |\n", bug.id, bug.kind.name(), bug.witness);
    }
    text += "\n## Fixed bugs\n\n| Bug | What KVM did | Fixed in | Commit |\n|---|---|---|---|\n";
    let mut fixed: Vec<_> = bugs::all().filter_map(|bug| Some((bug, bug.fix?))).collect();
    fixed.sort_by_key(|(_, fix)| std::cmp::Reverse(fix.release));
    for (bug, fix) in fixed {
        let backports: String = bug.backports.iter().map(|(series, stable)| format!(", {series}.{stable}")).collect();
        text += &format!("| `{}` | {} | {}{backports} | {} |\n", bug.id, bug.summary, fix.release, fix.commit);
    }
    text
}

#[test]
fn the_generated_tables_are_current() {
    let page = fs::read_to_string(PAGE).unwrap();
    let wanted = [page.split_once(GENERATED).expect("the page has the mark").0, GENERATED, &tables()].concat();
    if std::env::var_os("PMUCHECK_BLESS").is_some() {
        fs::write(PAGE, &wanted).unwrap();
    } else {
        assert!(page == wanted, "docs/findings.md is stale: run PMUCHECK_BLESS=1 cargo test");
    }
}
