//! Judges logs that are written here, from runs on the model. `ci/vmms.sh` boots real images.

use std::sync::LazyLock;

use pmucheck_cases::Tier;
use pmucheck_cases::x86::EventList;
use pmucheck_guest::x86::image::survey::{self, MachineFact};
use pmucheck_guest::x86::protocol::Hypercall;
use pmucheck_guest::x86::{Capacity, Payload, Platform};
use pmucheck_guest::{Bug, Ending, PmuMode, Run};
use pmucheck_machine::driver;
use pmucheck_model::{Model, Options};
use pmucheck_profiles::{Dump, EventFile, Pmu, Profile};
use rstest::rstest;

use super::contents::name;
use super::*;
use crate::gate::{Exit, Verdict};
use crate::plan::Choice;
use crate::result::{Report, Status};

const KVM: Environment = Environment {
    is_amd: false,
    svm_enable: false,
    has_hypervisor: true,
    is_kvm: true,
    ignores_absent_msrs: false,
    forced_emulation: false,
    lacks_counters: false,
};
const BARE: Environment = Environment { has_hypervisor: false, is_kvm: false, ..KVM };

fn built_in(name: &str) -> Pmu {
    Profile::load(name).unwrap().x86().unwrap().clone()
}

fn model(cpu: &str) -> Model {
    Model::new(&built_in(cpu), Options { fault: None, noise: None, forced_emulation: true })
}

fn dump(pmu: &Pmu) -> String {
    let line = |leaf: u32, subleaf| {
        let [eax, ebx, ecx, edx] = pmu.leaves().read(leaf, subleaf);
        format!("{leaf:#010x} {subleaf:#04x}: eax={eax:#010x} ebx={ebx:#010x} ecx={ecx:#010x} edx={edx:#010x}\n")
    };
    let leaves: String = [0, 1, 7, 0xa, 0x8000_0000].into_iter().map(|leaf| line(leaf, 0)).collect();
    format!("CPU:\n{leaves}msr 0x345: {:#018x}", pmu.capabilities.unwrap_or_default().into_bits())
}

/// The records of a boot, before they have their checksums.
struct Boot {
    records: Vec<String>,
}

impl Boot {
    /// Runs `filters` on the model, and lets `alter` change what each payload observed.
    fn new(
        filters: &[&str],
        environment: Environment,
        mode: Option<PmuMode>,
        alter: impl Fn(&str, &Payload, &mut Run),
    ) -> Self {
        let mut model = model("skylake-sp");
        let cpuid = dump(&model.platform().offer);
        let profile = Dump::parse(&cpuid).unwrap().profile(None).unwrap();
        let mut options =
            ImageOptions::new(profile, filters.iter().map(|&filter| filter.into()).collect(), mode, String::new());
        if filters.contains(&EventList::TITLE) {
            options.events = Some(EventFile::architectural(&model.platform().offer));
        }
        let mut records = vec![format!("begin {VERSION}"), options.to_record(), cpuid];
        for (fact, _) in MachineFact::ALL {
            let is_yes = environment.answers().any(|answer| answer == (fact, true));
            records.push(format!("run {} 0 1000001 {}", fact.name(), if is_yes { "0" } else { "1 0" }));
        }
        let contents = options.contents().unwrap();
        let (plan, probe) = (contents.plan(environment), contents.capacity_probe().filter(|_| environment.is_kvm));
        let cases = plan.select(&options.choice()).into_iter().filter_map(|variant| match plan.payload(&variant) {
            Ok(pmucheck_cases::Payload::X86(payload)) => Some((payload, variant.id())),
            _ => None,
        });
        for (payload, name) in probe.map(|probe| (probe.payload, name::COUNTERS_BEFORE.into())).into_iter().chain(cases)
        {
            let mut run = driver::run(&mut model, &payload, &contents.pmu).unwrap();
            alter(&name, &payload, &mut run);
            let checks = &payload.expectations.list;
            let misses: Vec<_> =
                (0..checks.len() as u64).filter(|&at| checks[at as usize].miss(&run.observations).is_some()).collect();
            let head = [Hypercall::End(checks.len() as u32).encode().into(), misses.len() as u64];
            let numbers: String =
                [&head, &misses[..], &run.observations.0].concat().iter().map(|it| format!(" {it:x}")).collect();
            records.push(format!("run {name} {:08x}\n{}", crc32fast::hash(&payload.elf), numbers.trim()));
        }
        records.push("end".into());
        Self { records }
    }

    fn text(&self) -> String {
        let mut sum = 0x811c_9dc5_u32;
        let sealed = |record: &String| {
            for byte in record.replace('\n', " ").bytes().chain([b' ']) {
                sum = (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193);
            }
            format!("# pmu: {} ={sum:08x}\nok 1 provisional\n", record.replace('\n', "\n# pmu: "))
        };
        self.records.iter().map(sealed).collect()
    }

    fn replacing(&self, old: &str, new: &str) -> Self {
        Self { records: self.records.iter().map(|record| record.replacen(old, new, 1)).collect() }
    }
}

const CASE: &str = "events.branches.native";
static CLEAN: LazyLock<Boot> = LazyLock::new(|| Boot::new(&["events.branches"], BARE, None, |_, _, _| ()));

fn report(text: &str) -> Report {
    reports_in(text).unwrap().remove(0)
}

fn refusal(text: &str) -> String {
    format!("{:#}", reports_in(text).unwrap_err())
}

fn status(report: &Report, id: &str) -> Status {
    report.results.iter().find(|result| result.id == id).unwrap().status
}

fn exit(report: &Report) -> Exit {
    Verdict::new(report, false, None).exit()
}

#[test]
fn a_log_carries_the_events_of_its_image() {
    let report = report(&Boot::new(&[EventList::TITLE], BARE, None, |_, _, _| ()).text());
    assert_eq!(status(&report, "events.file.branches"), Status::Pass);
}

/// Makes the first expectation that `seen` has a value for see that value.
fn make_see(payload: &Payload, run: &mut Run, seen: impl Fn(&pmucheck_guest::Expectation) -> Option<u64>) {
    if let Some((reading, seen)) = payload.expectations.list.iter().find_map(|it| Some((it.reading, seen(it)?))) {
        run.observations.0[reading.slot.0 as usize] = run.observations.get(reading.minus).wrapping_add(seen);
    }
}

fn one_too_many(name: &str, payload: &Payload, run: &mut Run) {
    make_see(payload, run, |expectation| (name == CASE).then(|| expectation.wanted.end() + 1));
}

#[test]
fn the_verdicts_come_from_the_observations_and_not_from_the_provisional_lines() {
    let clean = report(&CLEAN.text());
    assert_eq!((status(&clean, CASE), exit(&clean)), (Status::Pass, Exit::Pass));
    assert_eq!(status(&clean, "events.branches.emulated"), Status::Skip);
    assert_eq!(exit(&report(&Boot::new(&[CASE], BARE, None, one_too_many).text())), Exit::Failure);
}

#[rstest]
#[case::crlf(|log: &str| log.replace('\n', "\r\n"))]
#[case::doubled_carriage_returns(|log: &str| log.replace('\n', "\r\r\n"))]
#[case::time_stamps(|log: &str| log.replace("# pmu", "[   1.25] # pmu"))]
#[case::colours(|log: &str| log.replace('\n', "\x1b[0m\n\x1b[32m"))]
#[case::firmware(|log: &str| format!("{{\x1bP\u{fffd}\0 SeaBIOS\n{}reboot", log.replace("ok 1", "SMM: tick\nok 1")))]
fn what_a_console_adds_changes_nothing(#[case] captured: fn(&str) -> String) {
    assert_eq!(crate::load::parse(&captured(&CLEAN.text())).unwrap(), [report(&CLEAN.text())]);
}

#[test]
fn no_log_that_is_cut_off_passes() {
    let text = CLEAN.text();
    let last_seal = text.rfind('=').unwrap();
    for length in (20..last_seal).step_by(text.len() / 40).chain([last_seal + 8]) {
        match reports_in(&text[..length]) {
            Ok(reports) => assert_eq!(exit(&reports[0]), Exit::Error),
            Err(error) => assert!(error.to_string().contains("cut off"), "{error}"),
        }
    }
    let in_the_case = report(&text[..text.find(CASE).unwrap() + 40]);
    assert_eq!(status(&in_the_case, CASE), Status::Error);
    assert!(refusal(&text[100..]).contains("its start is missing"));
}

#[test]
fn a_lost_line_or_a_changed_digit_is_refused() {
    let text = CLEAN.text();
    let record = text.lines().find(|line| line.contains("is_lab")).unwrap();
    for damaged in [text.replace(record, ""), text.replacen("1000001 1 0", "1000001 1 1", 1)] {
        assert!(refusal(&damaged).contains("it is damaged"));
    }
}

#[test]
fn the_log_of_another_release_or_build_is_refused() {
    assert!(refusal(&CLEAN.replacing(&format!("begin {VERSION}"), "begin 9.9").text()).contains("from pmucheck 9.9"));
    let other_payload = CLEAN.replacing(&format!("{CASE} "), &format!("{CASE} 1"));
    assert!(refusal(&other_payload.text()).contains("another build"));
    assert!(refusal(&CLEAN.replacing(CASE, "events.renamed.native").text()).contains("another build"));
}

#[test]
fn a_cpu_that_contradicts_the_profile_is_refused_by_field() {
    let refusal = refusal(&CLEAN.replacing("eax=0x073004", "eax=0x073003").text());
    assert!(refusal.contains("general_counters: 4 in the profile, 3 on the CPU"), "{refusal}");
}

#[rstest]
#[case::bare_metal(BARE, None, Status::Fail)]
#[case::another_hypervisor(Environment { has_hypervisor: true, ..BARE }, None, Status::Fail)]
#[case::kvm_in_an_unknown_mode(KVM, None, Status::Known)]
#[case::kvm_in_that_mode(KVM, Some(PmuMode::PerfBased), Status::Known)]
#[case::kvm_in_the_other_mode(KVM, Some(PmuMode::Mediated), Status::Fail)]
fn a_bug_is_known_only_under_kvm(
    #[case] environment: Environment,
    #[case] mode: Option<PmuMode>,
    #[case] wanted: Status,
) {
    let boot = Boot::new(&["overflow.period_of_one"], environment, mode, |_, payload, run| {
        make_see(payload, run, |expectation| {
            let is_perf_based = |bug: &Bug| bug.hosts.mode == Some(PmuMode::PerfBased);
            Some(*expectation.symptoms.iter().find(|symptom| is_perf_based(symptom.bug))?.seen.start())
        })
    });
    let report = report(&boot.text());
    assert_eq!(report.results.iter().map(|result| result.status).max(), Some(wanted));
    assert_eq!(report.not_verified.concat().contains("--pmu-mode"), environment.is_kvm && mode.is_none());
}

#[rstest]
#[case::one_held(1, Status::Fail)]
#[case::more_held_than_the_image_allows_for(3, Status::Error)]
fn held_counters_are_listed_and_excuse_only_what_they_could_cause(#[case] held: usize, #[case] wanted: Status) {
    let boot = Boot::new(&[CASE], Environment { lacks_counters: true, ..KVM }, None, |name, payload, run| {
        one_too_many(name, payload, run);
        for count in payload.expectations.list.iter().take(held).filter(|_| name == name::COUNTERS_BEFORE) {
            run.observations.0[count.reading.slot.0 as usize] = 0;
        }
    });
    let report = report(&boot.text());
    assert_eq!(status(&report, CASE), wanted);
    assert!(report.not_verified.concat().contains("all counters at once"));
}

/// A plan for the perf-based mode skips PEBS while counters are held, but this image did not know the mode.
#[test]
fn a_guess_at_the_mode_hides_no_failure_that_the_image_saw() {
    const PEBS: &str = "pebs.one_record_each_period.base";
    let boot = Boot::new(&[PEBS], Environment { lacks_counters: true, ..KVM }, None, |_, payload, run| {
        make_see(payload, run, |expectation| if expectation.wanted.contains(&0) { None } else { Some(0) });
    });
    assert_eq!(status(&report(&boot.text()), PEBS), Status::Fail);
}

#[test]
fn what_kvm_says_of_the_host_goes_before_what_the_guest_finds() {
    let mut host = Platform { kvm_rules: true, ..Platform::bare(built_in("sierra-forest")) };
    host.at_once.general = 3;
    let platform = BARE.platform(built_in("haswell"), None, Some(&host));
    assert!(platform.kvm_rules && platform.foreign_vmm && platform.errata.exits_add_branches);
    assert_eq!(platform.at_once, Capacity { general: 3, fixed_bits: 7, fixed_bits_alone: 7 });
}

#[test]
fn the_guest_agrees_with_its_own_profile_and_with_no_other() {
    let names = ["haswell", "skylake-sp", "sierra-forest", "clearwater-forest", "zen2", "zen4"];
    for cpu in names {
        let (mut model, mut stepped) = (model(cpu), built_in(cpu));
        // The model's hypervisor narrows IA32_PERF_CAPABILITIES, and passes CPUID on as it is.
        stepped.capabilities = None;
        stepped.signature.0 ^= 1;
        for profile in names {
            let agreement = survey::agreement(&Pmu { capabilities: None, ..built_in(profile) });
            let ending = driver::run(&mut model, &agreement, &stepped).unwrap().ending;
            assert_eq!(matches!(ending, Ending::Finished(Some(guest)) if guest.misses.is_empty()), cpu == profile);
        }
    }
}

/// No other backend has an AMD CPU without the erratum of VMRUN.
#[test]
fn the_cases_can_be_built_for_bare_amd() {
    let contents = Contents::new(&built_in("zen4"));
    let plan = contents.plan(Environment { is_amd: true, svm_enable: true, ..BARE });
    assert!(
        plan.select(&Choice::everything(Tier::Quick)).iter().filter(|variant| plan.payload(variant).is_ok()).count()
            > 50
    );
}
