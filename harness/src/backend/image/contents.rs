//! What a boot image holds.

use pmucheck_cases::Payload;
use pmucheck_cases::x86::EventList;
use pmucheck_cases::x86::probe::CapacityProbe;
use pmucheck_guest::PmuMode;
use pmucheck_guest::x86::Platform;
use pmucheck_guest::x86::image::survey::{self, MachineFact};
use pmucheck_guest::x86::image::{Image, Passed, Serial, reset};
use pmucheck_profiles::{Pmu, Vendor};

use super::{Environment, VERSION};
use crate::kernel::Kernel;
use crate::plan::{Choice, NoPayload, Plan};

/// The names of the payloads that are no cases.
pub(super) mod name {
    pub const XAPIC: &str = "has_xapic";
    pub const AGREEMENT: &str = "agrees_with_profile";
    pub const COUNTERS_BEFORE: &str = "all_counters_count";
    pub const COUNTERS_AFTER: &str = "all_counters_still_count";
}

pub(super) const NO_XAPIC: &str =
    "The APIC cannot leave x2APIC mode. Firmware locks it there when SGX or TDX is on: turn those off.";

/// The cases that an image runs, and what was known of the machine when it was made.
#[derive(Clone)]
pub struct Contents {
    /// The PMU that the guest is to find. If it does not exist, the vendor is open.
    pub pmu: Pmu,
    /// The mode of KVM's PMU, which a guest cannot see.
    pub pmu_mode: Option<PmuMode>,
    /// What /dev/kvm offers, where the VMM is known to use it.
    pub kvm: Option<Platform>,
    /// The kernel behind that /dev/kvm.
    pub kernel: Option<Kernel>,
    /// Whether the VMM migrates the guest when it pauses.
    pub is_migrated: bool,
    /// The events of a file.
    pub events: Option<EventList>,
}

/// An image that prints the CPU's leaves and nothing else.
pub fn of_cpuid(serial: Serial) -> Vec<u8> {
    let mut image = Image::new(serial, VERSION);
    image.record_cpuid();
    image.line("1..0 # SKIP this image has no profile: give its log to `pmucheck profile import`");
    image.end();
    image.into_elf()
}

/// An image whose log describes a machine.
pub fn of_survey() -> Vec<u8> {
    let mut image = Image::new(Serial::COM1, VERSION);
    survey(&mut image);
    image.end();
    image.into_elf()
}

/// Prints the CPU's leaves and finds out every fact.
fn survey(image: &mut Image) -> Vec<(MachineFact, Passed)> {
    image.record_cpuid();
    let mut answers: Vec<(MachineFact, Passed)> = Vec::new();
    for (fact, premise) in MachineFact::ALL {
        let premise = answers.iter().filter(|(asked, _)| Some(*asked) == premise).map(|&(_, passed)| (passed, true));
        let passed = image.when(&Vec::from_iter(premise), |image| image.run(fact.name(), &fact.payload()));
        answers.push((fact, passed));
    }
    answers
}

fn bail_out(image: &mut Image, why: &str) {
    image.line(&format!("Bail out! {why}"));
    image.end();
}

impl Contents {
    pub fn new(pmu: &Pmu) -> Self {
        Self { pmu: pmu.clone(), pmu_mode: None, kvm: None, kernel: None, is_migrated: false, events: None }
    }

    pub(super) fn platform(&self, environment: Environment) -> Platform {
        let vendor = if environment.is_amd { Vendor::Amd } else { Vendor::Intel };
        let pmu = if self.pmu.exists() { self.pmu.clone() } else { Pmu { vendor, ..Pmu::default() } };
        let mut platform = environment.platform(pmu, self.pmu_mode, self.kvm.as_ref());
        (platform.services.host_steps, platform.services.svm_enable) = (self.is_migrated, environment.svm_enable);
        platform
    }

    pub fn plan(&self, environment: Environment) -> Plan {
        let mut plan = Plan { crafts_cpuid: false, kernel: self.kernel, ..Plan::x86(self.platform(environment), None) };
        if let Some(events) = &self.events {
            plan.add_events(events.clone());
        }
        plan
    }

    pub(super) fn capacity_probe(&self) -> Option<CapacityProbe> {
        CapacityProbe::new(&Platform::bare(self.pmu.clone()))
    }

    /// Whether the image has to find out for itself if the host holds counters.
    pub(super) fn may_lack_counters(&self) -> bool {
        self.kvm.is_none() && self.pmu_mode != Some(PmuMode::Mediated)
    }

    /// The image for a user to boot anywhere. It holds the cases for every environment, and its log is self-contained.
    pub fn image_for_any_machine(&self, serial: Serial, choice: &Choice, options_record: &str) -> Vec<u8> {
        let mut image = Image::new(serial, VERSION);
        image.record(options_record);
        let answers = survey(&mut image);
        if self.pmu.exists() {
            let agrees = image.run(name::AGREEMENT, &survey::agreement(&self.pmu));
            let why = format!(
                "This CPU contradicts the image's profile ({}). Give this log to `pmucheck report` to see how, or to \
                 `pmucheck profile import` for a profile that fits.",
                self.pmu.summary()
            );
            image.when(&[(agrees, false)], |image| bail_out(image, &why));
        }
        let suits = |environment: &Environment| !self.pmu.exists() || environment.is_amd != self.pmu.is_intel();
        self.add_editions(image, &answers, choice, Environment::all().filter(suits).collect(), true)
    }

    /// The image for a machine that has been surveyed. Nobody reads its KTAP, so skips are left out.
    pub fn image_for(&self, environment: Environment, choice: &Choice) -> Vec<u8> {
        let mut image = Image::new(Serial::COM1, VERSION);
        let answers = survey(&mut image);
        let environments = [false, true].map(|lacks_counters| Environment { lacks_counters, ..environment });
        self.add_editions(image, &answers, choice, environments.to_vec(), false)
    }

    /// Adds the cases once for each of `environments`, of which the guest takes the one that it finds.
    fn add_editions(
        &self,
        mut image: Image,
        answers: &[(MachineFact, Passed)],
        choice: &Choice,
        environments: Vec<Environment>,
        skips: bool,
    ) -> Vec<u8> {
        let has_xapic = image.run(name::XAPIC, &reset(&Pmu::default()));
        image.when(&[(has_xapic, false)], |image| bail_out(image, NO_XAPIC));
        image.reset_as(&self.pmu);

        let answer = |fact| answers.iter().find(|(asked, _)| *asked == fact).expect("all were asked").1;
        let probe = self.capacity_probe();
        let count = |image: &mut Image, name| probe.as_ref().map(|probe| image.run(name, &probe.payload));
        let all_count = count(&mut image, name::COUNTERS_BEFORE).filter(|_| self.may_lack_counters());
        for environment in environments
            .into_iter()
            .filter(|environment| !environment.lacks_counters || environment.is_kvm && all_count.is_some())
        {
            let mut conditions: Vec<_> = environment.answers().map(|(fact, yes)| (answer(fact), yes)).collect();
            conditions
                .extend(all_count.filter(|_| environment.is_kvm).map(|passed| (passed, !environment.lacks_counters)));
            image.when(&conditions, |image| {
                self.add_cases(image, environment, choice, skips);
                count(image, name::COUNTERS_AFTER);
                image.end();
            });
        }
        bail_out(&mut image, "This is not the kind of machine that the image was made for.");
        image.into_elf()
    }

    fn add_cases(&self, image: &mut Image, environment: Environment, choice: &Choice, skips: bool) {
        let plan = self.plan(environment);
        let variants = plan.select(choice);
        image.line(&format!(
            "# Provisional: `pmucheck report` gives the verdicts on this log.\r\n1..{}",
            variants.len()
        ));
        for (variant, number) in variants.iter().zip(1..) {
            let result = format!("ok {number} {}", variant.id());
            match plan.payload(variant) {
                Ok(Payload::X86(payload)) => {
                    let passed = image.run(&variant.id(), &payload);
                    image.when(&[(passed, true)], |image| image.line(&result));
                    image.when(&[(passed, false)], |image| image.line(&format!("not {result}")));
                }
                Err(NoPayload::Panicked(_)) => image.line(&format!("not {result} # ERROR it has no payload")),
                Err(reason) if skips => image.line(&format!("{result} # SKIP {reason}")),
                _ => {}
            }
        }
    }
}
