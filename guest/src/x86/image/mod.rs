//! The boot image: payloads, and a small program that runs them in turn on one CPU and prints what they observed.

mod entry;
pub mod log;
mod print;
mod program;
mod reset;
mod store;
pub mod survey;

use pmucheck_profiles::Pmu;

pub use self::print::Serial;
pub use self::program::Passed;
use self::program::Step;
pub use self::reset::reset;
use self::store::{BASE, Store};
use super::Payload;
use crate::elf::{self, Segment};

/// An image under construction.
pub struct Image {
    serial: Serial,
    store: Store,
    steps: Vec<Step>,
    /// The payload that runs before each other one.
    reset: u64,
}

impl Image {
    /// Starts an image whose log says that `version` of pmucheck made it.
    pub fn new(serial: Serial, version: &str) -> Self {
        let mut image = Self { serial, store: Store::new(), steps: Vec::new(), reset: 0 };
        image.reset_as(&Pmu::default());
        image.line("\r\nKTAP version 1");
        image.record(&format!("{} {version}", log::BEGIN));
        image
    }

    /// From here on, resets the registers of `pmu` between payloads, as well as the APIC.
    pub fn reset_as(&mut self, pmu: &Pmu) {
        self.reset = self.store.payload(&reset(pmu));
    }

    /// Prints a line that is only for people and for readers of KTAP.
    pub fn line(&mut self, text: &str) {
        let text = self.store.text(&format!("{text}\r\n"));
        self.steps.push(Step::Line(text));
    }

    /// Prints a record. One space or line feed stands between its words.
    pub fn record(&mut self, words: &str) {
        self.words(&format!("{words} "));
        self.steps.push(Step::Seal);
    }

    /// Prints the record [`log::CPU`], which has the form of `cpuid -r`.
    pub fn record_cpuid(&mut self) {
        self.words(&format!("{}\n", log::CPU));
        for (leaf, subleaf) in survey::dumped_leaves() {
            self.words(&format!("{leaf:#010x} {subleaf:#04x}: "));
            self.steps.push(Step::Cpuid { leaf, subleaf });
        }
        self.steps.extend([Step::Capabilities, Step::Seal]);
    }

    /// Runs `payload` and prints its record. At a host step it prints [`log::PAUSED`] and waits for a byte to come in.
    pub fn run(&mut self, name: &str, payload: &Payload) -> Passed {
        self.words(&format!("{} {name} {}\n", log::RUN, log::fingerprint(payload)));
        let passed = Passed(self.store.append(&[0]));
        let (reset, slots, payload) = (self.reset, payload.expectations.slots, self.store.payload(payload));
        self.steps.extend([Step::Run { reset, payload, slots, passed }, Step::Seal]);
        passed
    }

    /// Carries out `body` only if each of these payloads has passed, or not, as given.
    pub fn when<T>(&mut self, conditions: &[(Passed, bool)], body: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::take(&mut self.steps);
        let result = body(self);
        let steps = std::mem::replace(&mut self.steps, outer);
        self.steps.push(Step::When { conditions: conditions.to_vec(), steps });
        result
    }

    /// Prints the last record and shuts down.
    pub fn end(&mut self) {
        self.record(log::END);
        self.steps.push(Step::ShutDown { reset: self.reset });
    }

    /// The ELF file. Every way through the image must have come to an [`Self::end`].
    pub fn into_elf(mut self) -> Vec<u8> {
        let main = program::assemble(&mut self.store, self.serial, &self.steps);
        let entry = entry::assemble(&mut self.store, main);
        let header = entry::multiboot_header(entry);
        self.store.bytes[..header.len()].copy_from_slice(&header);
        elf::with_note(entry, &[Segment { address: BASE, bytes: &self.store.bytes }], &entry::pvh_note(entry))
    }

    fn words(&mut self, text: &str) {
        let text = self.store.text(text);
        self.steps.push(Step::Words(text));
    }
}
