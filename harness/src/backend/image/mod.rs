//! The x86 cases as a boot image, and the verdicts on its log.

mod judge;
mod machine;
mod recipe;
mod setting;
#[cfg(test)]
mod tests;

use pmucheck_cases::Tier;
use pmucheck_cases::x86::probe::CapacityProbe;
use pmucheck_guest::PmuMode;
use pmucheck_guest::x86::Platform;
use pmucheck_guest::x86::image::survey::{self, MachineFact};
use pmucheck_guest::x86::image::{Held, Image, Serial, reset};
use pmucheck_profiles::{Pmu, Vendor};

pub use self::machine::Machine;
pub use self::recipe::{Recipe, reports_in, without_escapes};
pub use self::setting::Setting;
use super::x86::Plan;
use crate::choice::Choice;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The names of the payloads that are no cases.
mod name {
    pub const XAPIC: &str = "has_xapic";
    pub const AGREEMENT: &str = "agrees_with_profile";
    pub const COUNTERS_BEFORE: &str = "all_counters_count";
    pub const COUNTERS_AFTER: &str = "all_counters_still_count";
}

const NO_XAPIC: &str =
    "The APIC cannot leave x2APIC mode. Firmware locks it there when SGX or TDX is on: turn those off.";

/// The cases that an image runs, and what was known of the machine when it was made.
#[derive(Clone)]
pub struct Suite {
    /// The PMU that the guest is to find. If it does not exist, the vendor is open.
    pub pmu: Pmu,
    pub choice: Choice,
    /// The mode of KVM's PMU, which a guest cannot see.
    pub pmu_mode: Option<PmuMode>,
    /// What /dev/kvm offers, where the VMM is known to use it.
    pub kvm: Option<Platform>,
    /// Whether the VMM migrates the guest when it pauses.
    pub is_migrated: bool,
}

/// An image that prints the CPU's leaves and nothing else.
pub fn of_cpuid(serial: Serial) -> Vec<u8> {
    let mut image = Image::new(serial, VERSION);
    image.record_cpuid();
    image.line("1..0 # SKIP this image has no profile: give its log to `pmucheck profile import`");
    image.end();
    image.into_elf()
}

/// An image whose log describes a [`Machine`].
pub fn of_survey() -> Vec<u8> {
    let mut image = Image::new(Serial::COM1, VERSION);
    survey(&mut image);
    image.end();
    image.into_elf()
}

/// Prints the CPU's leaves and asks every question.
fn survey(image: &mut Image) -> Vec<(MachineFact, Held)> {
    image.record_cpuid();
    let mut answers: Vec<(MachineFact, Held)> = Vec::new();
    for (question, premise) in MachineFact::ALL {
        let premise = answers.iter().filter(|(asked, _)| Some(*asked) == premise).map(|&(_, held)| (held, true));
        let held = image.when(&Vec::from_iter(premise), |image| image.run(question.name(), &question.payload()));
        answers.push((question, held));
    }
    answers
}

fn bail_out(image: &mut Image, why: &str) {
    image.line(&format!("Bail out! {why}"));
    image.end();
}

impl Suite {
    pub fn new(pmu: &Pmu, choice: &Choice) -> Self {
        let mut choice = choice.clone();
        // No CPUID can be crafted, so the larger tiers would only add skips.
        if choice.tier != Tier::Selftest {
            choice.tier = Tier::Quick;
        }
        Self { pmu: pmu.clone(), choice, pmu_mode: None, kvm: None, is_migrated: false }
    }

    pub fn plan(&self, setting: Setting) -> Plan {
        let vendor = if setting.is_amd { Vendor::Amd } else { Vendor::Intel };
        let pmu = if self.pmu.exists() { self.pmu.clone() } else { Pmu { vendor, ..Pmu::default() } };
        let mut platform = setting.platform(pmu, self.pmu_mode, self.kvm.as_ref());
        (platform.services.host_steps, platform.services.svm_enable) = (self.is_migrated, setting.svm_enable);
        Plan::new(platform, None)
    }

    fn capacity_probe(&self) -> Option<CapacityProbe> {
        CapacityProbe::new(&Platform::bare(self.pmu.clone())).filter(|_| self.pmu_mode != Some(PmuMode::Mediated))
    }

    /// Whether the image has to find out for itself if the host holds counters.
    fn may_be_short(&self) -> bool {
        self.kvm.is_none() && self.capacity_probe().is_some()
    }

    /// The image for a user to boot anywhere. It holds the cases for every setting, and its log is self-contained.
    pub fn image_for_any_machine(&self, serial: Serial, recipe: &Recipe) -> Vec<u8> {
        let mut image = Image::new(serial, VERSION);
        image.record(&recipe.to_record());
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
        let suits = |setting: &Setting| !self.pmu.exists() || setting.is_amd != self.pmu.is_intel();
        self.add_editions(image, &answers, Setting::all().filter(suits).collect(), true)
    }

    /// The image for a machine that has been surveyed. Nobody reads its KTAP, so skips are left out.
    pub fn image_for(&self, machine: &Machine) -> Vec<u8> {
        let mut image = Image::new(Serial::COM1, VERSION);
        let answers = survey(&mut image);
        let settings = [false, true].map(|is_short| Setting { is_short, ..machine.setting });
        self.add_editions(image, &answers, settings.to_vec(), false)
    }

    /// Adds the cases once for each of `settings`, of which the guest takes the one that it finds.
    fn add_editions(
        &self,
        mut image: Image,
        answers: &[(MachineFact, Held)],
        settings: Vec<Setting>,
        skips: bool,
    ) -> Vec<u8> {
        let has_xapic = image.run(name::XAPIC, &reset(&Pmu::default()));
        image.when(&[(has_xapic, false)], |image| bail_out(image, NO_XAPIC));
        image.reset_as(&self.pmu);

        let answer = |question| answers.iter().find(|(asked, _)| *asked == question).expect("all were asked").1;
        let under_kvm = Vec::from_iter(self.kvm.is_none().then_some((answer(MachineFact::Kvm), true)));
        let probe = self.capacity_probe();
        let count = |image: &mut Image, name| {
            probe.as_ref().map(|probe| image.when(&under_kvm, |image| image.run(name, &probe.payload)))
        };
        let all_count = count(&mut image, name::COUNTERS_BEFORE).filter(|_| self.may_be_short());
        for setting in settings.into_iter().filter(|setting| !setting.is_short || setting.is_kvm && all_count.is_some())
        {
            let mut conditions: Vec<_> = setting.answers().map(|(question, yes)| (answer(question), yes)).collect();
            conditions.extend(all_count.filter(|_| setting.is_kvm).map(|held| (held, !setting.is_short)));
            image.when(&conditions, |image| {
                self.add_cases(image, setting, skips);
                count(image, name::COUNTERS_AFTER);
                image.end();
            });
        }
        bail_out(&mut image, "This is not the kind of machine that the image was made for.");
        image.into_elf()
    }

    fn add_cases(&self, image: &mut Image, setting: Setting, skips: bool) {
        let plan = self.plan(setting);
        let items = plan.items(&self.choice);
        image.line(&format!("# Provisional: `pmucheck report` gives the verdicts on this log.\r\n1..{}", items.len()));
        for (item, number) in items.iter().zip(1..) {
            let result = format!("ok {number} {}", item.id);
            match plan.payload(&item.variant) {
                Ok(payload) => {
                    let held = image.run(&item.id, &payload);
                    image.when(&[(held, true)], |image| image.line(&result));
                    image.when(&[(held, false)], |image| image.line(&format!("not {result}")));
                }
                Err(reason) if skips => image.line(&format!("{result} # SKIP {reason}")),
                Err(_) => {}
            }
        }
    }
}
