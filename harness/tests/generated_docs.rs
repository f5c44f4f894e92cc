//! `docs/cases.md` is written from the cases. `PMUCHECK_BLESS=1` writes it anew.

use std::collections::BTreeSet;
use std::fmt::Write;

use pmucheck::backend::model;
use pmucheck::backend::x86::Plan;
use pmucheck::choice::Choice;
use pmucheck_cases::x86::Case;
use pmucheck_cases::{Group, Tier, power, selects, x86};
use pmucheck_guest::Expectations;
use pmucheck_profiles::Profile;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/cases.md");
const RAN_ON_KVM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/baselines/ran-on-kvm.txt");
const FAULTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faults.txt");

const INTRODUCTION: &str = "# Cases

This page is generated from the cases: `PMUCHECK_BLESS=1 cargo test` writes it anew. `pmucheck explain ID` shows a
case's citations, expectations and payload.

- **Basis** says what the expectations rest on: the `architecture`, what `kvm` promises, or a `heuristic`.
- **Seen to fail** names one [seeded fault](model.md) that fails the case, or else a run that did.
- A case marked † cannot run on the lab's KVM, which lacks what it needs. It is checked on the model, and from the
  [boot image](image.md) on the lab's bare CPU if it needs no host step. Every other x86 case has run on Linux 7.3 in
  [the lab](lab.md). No case has run on a physical PMU.
";

fn bases(expectations: impl Iterator<Item = Expectations>) -> String {
    let kinds: BTreeSet<_> =
        expectations.flat_map(|expectations| expectations.list).map(|expectation| expectation.basis.kind()).collect();
    Vec::from_iter(kinds).join(", ")
}

fn x86_row(case: &Case, plans: &[Plan], faults: &str, on_kvm: &BTreeSet<&str>) -> String {
    let title = case.title.to_string();
    let expectations = |plan: &Plan| {
        let items = plan.items(&Choice::new([&title], Tier::Quick));
        Some(bases(items.iter().filter_map(|item| Some(plan.payload(&item.variant).ok()?.expectations))))
            .filter(|kinds| !kinds.is_empty())
    };
    let basis = plans.iter().find_map(expectations).unwrap_or_else(|| panic!("no CPU here can run {title}"));
    let fault = faults.lines().filter_map(|line| line.split_once(' ')).find(|(_, id)| selects(&title, id));
    let failure =
        fault.map(|(name, _)| format!("`{name}`")).or(case.failing_run.map(str::to_owned)).unwrap_or_default();
    let mark = if on_kvm.contains(title.as_str()) { "" } else { " †" };
    format!("| `{}`{mark} | {} | {basis} | {failure} |", case.title.name, case.title.claim())
}

fn page() -> Result<String, std::fmt::Error> {
    let plans: Vec<_> = model::showcases().map(|(_, plan)| plan).collect();
    let faults = std::fs::read_to_string(FAULTS).unwrap();
    let on_kvm = std::fs::read_to_string(RAN_ON_KVM).unwrap();
    let on_kvm = on_kvm.lines().collect();
    let mut page = INTRODUCTION.to_owned();
    for &group in Group::ALL {
        writeln!(page, "\n## `{}`\n\n| Case | Claim | Basis | Seen to fail |\n|---|---|---|---|", group.name())?;
        for case in x86::cases().filter(|case| case.title.group == group) {
            writeln!(page, "{}", x86_row(case, &plans, &faults, &on_kvm))?;
        }
    }
    writeln!(page, "\n## POWER\n\n[power.md](power.md) says where these have run and how each was seen to fail.\n")?;
    writeln!(page, "| Case | Claim | Basis |\n|---|---|---|")?;
    let cpus = ["power9", "power10"].map(|name| Profile::load(name).unwrap());
    for variants in Vec::from_iter(power::variants()).chunk_by(|one, next| one.title == next.title) {
        let payloads =
            variants.iter().flat_map(|variant| cpus.iter().map(|cpu| variant.payload(cpu.power().unwrap(), None)));
        let (title, basis) = (variants[0].title, bases(payloads.flatten().map(|payload| payload.expectations)));
        writeln!(page, "| `{title}` | {} | {basis} |", title.claim())?;
    }
    Ok(page)
}

#[test]
fn the_page_of_cases_is_current() {
    let page = page().unwrap();
    if std::env::var_os("PMUCHECK_BLESS").is_some() {
        std::fs::write(PAGE, &page).unwrap();
    }
    assert!(std::fs::read_to_string(PAGE).unwrap() == page, "docs/cases.md is stale: run PMUCHECK_BLESS=1 cargo test");
}
