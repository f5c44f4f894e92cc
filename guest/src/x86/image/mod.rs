//! The boot image: payloads, and a small program that runs them in turn on one CPU and prints what they observed.

mod entry;
pub mod log;
mod print;
mod program;
mod reset;
pub mod survey;

use std::collections::HashMap;

use iced_x86::code_asm::qword_ptr;
use pmucheck_profiles::Pmu;

use self::program::Step;
pub use self::reset::reset;
use super::{Assembler, Payload, layout};
use crate::elf::{self, Segment};

/// Where the image is loaded. Firmware keeps tables at 8 MiB, and none here, where Linux goes too.
const BASE: u64 = 0x100_0000;

/// The image's own state, which follows its Multiboot header.
mod variable {
    use super::BASE;

    pub const CHECKSUM: u64 = BASE + 0x40;
    pub const COLUMN: u64 = BASE + 0x48;
    /// How many bytes the UART takes when it is empty, and how many more it takes now.
    pub const UART_DEPTH: u64 = BASE + 0x50;
    pub const UART_ROOM: u64 = BASE + 0x58;
    pub const SAVED_STACK: u64 = BASE + 0x60;
    /// EAX at the entry, where a Multiboot loader leaves its mark.
    pub const LOADER: u64 = BASE + 0x68;
    /// The address of the routine that stands in for a host step.
    pub const PAUSE: u64 = BASE + 0x70;
    pub const STACK: u64 = BASE + 0x800;
}

/// A 16550-style UART in I/O space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Serial {
    pub port: u16,
    /// It must divide [`Self::FASTEST`].
    pub baud: u32,
}

impl Serial {
    pub const COM_PORTS: [u16; 4] = [0x3f8, 0x2f8, 0x3e8, 0x2e8];
    pub const FASTEST: u32 = 115_200;
    pub const COM1: Self = Self { port: Self::COM_PORTS[0], baud: Self::FASTEST };
}

/// Whether a payload ran to its end without a miss. It is false for one that has not run.
#[derive(Clone, Copy, Debug)]
pub struct Passed(u64);

/// An image under construction.
pub struct Image {
    serial: Serial,
    /// Memory from [`BASE`].
    store: Vec<u8>,
    stored: HashMap<Vec<u8>, u64>,
    steps: Vec<Step>,
    /// The payload that runs before each other one.
    reset: u64,
}

impl Image {
    /// Starts an image whose log says that `version` of pmucheck made it.
    pub fn new(serial: Serial, version: &str) -> Self {
        let store = vec![0; (variable::STACK - BASE) as usize];
        let mut image = Self { serial, store, stored: HashMap::new(), steps: Vec::new(), reset: 0 };
        image.reset_as(&Pmu::default());
        image.line("\r\nKTAP version 1");
        image.record(&format!("{} {version}", log::BEGIN));
        image
    }

    /// From here on, resets the registers of `pmu` between payloads, as well as the APIC.
    pub fn reset_as(&mut self, pmu: &Pmu) {
        self.reset = self.store_payload(&reset(pmu));
    }

    /// Prints a line that is only for people and for readers of KTAP.
    pub fn line(&mut self, text: &str) {
        let text = self.store_text(&format!("{text}\r\n"));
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
        let passed = Passed(self.append(&[0]));
        let (reset, slots, payload) = (self.reset, payload.expectations.slots, self.store_payload(payload));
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
        let steps = std::mem::take(&mut self.steps);
        let main = program::assemble(&mut self, &steps);
        let entry = entry::assemble(&mut self, main);
        let header = entry::multiboot_header(entry);
        self.store[..header.len()].copy_from_slice(&header);
        elf::with_note(entry, &[Segment { address: BASE, bytes: &self.store }], &entry::pvh_note(entry))
    }

    fn words(&mut self, text: &str) {
        let text = self.store_text(text);
        self.steps.push(Step::Words(text));
    }

    /// Where the next thing is stored.
    fn next_address(&self) -> u64 {
        BASE + self.store.len() as u64
    }

    fn append(&mut self, bytes: &[u8]) -> u64 {
        let address = self.next_address();
        self.store.extend(bytes);
        self.store.resize(self.store.len().next_multiple_of(8), 0);
        address
    }

    /// Like [`Self::append`], for bytes that never change and so can be shared.
    fn store_constant(&mut self, bytes: &[u8]) -> u64 {
        if !self.stored.contains_key(bytes) {
            let address = self.append(bytes);
            self.stored.insert(bytes.to_vec(), address);
        }
        self.stored[bytes]
    }

    fn store_text(&mut self, text: &str) -> u64 {
        self.store_constant(format!("{text}\0").as_bytes())
    }

    /// Stores a list of 32-bit words: the number of slots; for each part of the payload where it goes, where it is
    /// and its length in 64-bit words; and zero.
    fn store_payload(&mut self, payload: &Payload) -> u64 {
        let mut list = vec![payload.expectations.slots];
        for Segment { address, bytes } in elf::segments(&payload.elf) {
            let source = match address {
                // The entry code puts the runtime in place, once.
                layout::PAGE_TABLES => continue,
                _ if address == layout::CODE.start => self.store_constant(&with_pauses(bytes, payload)),
                _ => self.store_constant(bytes),
            };
            list.extend([address as u32, source as u32, bytes.len().div_ceil(8) as u32]);
        }
        self.store_constant(&list.into_iter().chain([0]).flat_map(u32::to_le_bytes).collect::<Vec<_>>())
    }
}

/// `code` with a call of the pause routine in place of each host step's hypercall, which is just as long.
fn with_pauses(code: &[u8], payload: &Payload) -> Vec<u8> {
    let mut code = code.to_vec();
    for address in payload.step_addresses() {
        let mut call = Assembler::at(address);
        call.emit(|a| a.call(qword_ptr(variable::PAUSE)));
        let call = call.into_bytes();
        code[(address - layout::CODE.start) as usize..][..call.len()].copy_from_slice(&call);
    }
    code
}
