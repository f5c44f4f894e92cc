//! The image's memory: its variables, and the texts, payloads and code that follow them.

use std::collections::HashMap;

use iced_x86::code_asm::qword_ptr;

use crate::elf::{self, Segment};
use crate::x86::{Assembler, Payload, layout};

/// Where the image is loaded. Firmware keeps tables at 8 MiB, and none here, where Linux goes too.
pub const BASE: u64 = 0x100_0000;

/// The image's own state, which follows its Multiboot header.
pub mod variable {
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

pub struct Store {
    /// Memory from [`BASE`].
    pub bytes: Vec<u8>,
    stored: HashMap<Vec<u8>, u64>,
}

impl Store {
    pub fn new() -> Self {
        Self { bytes: vec![0; (variable::STACK - BASE) as usize], stored: HashMap::new() }
    }

    /// Where the next thing is stored.
    pub fn next_address(&self) -> u64 {
        BASE + self.bytes.len() as u64
    }

    pub fn append(&mut self, bytes: &[u8]) -> u64 {
        let address = self.next_address();
        self.bytes.extend(bytes);
        self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
        address
    }

    /// Like [`Self::append`], for bytes that never change and so can be shared.
    pub fn constant(&mut self, bytes: &[u8]) -> u64 {
        if !self.stored.contains_key(bytes) {
            let address = self.append(bytes);
            self.stored.insert(bytes.to_vec(), address);
        }
        self.stored[bytes]
    }

    pub fn text(&mut self, text: &str) -> u64 {
        self.constant(format!("{text}\0").as_bytes())
    }

    /// Stores a list of 32-bit words: the number of slots; for each part of the payload where it goes, where it is
    /// and its length in 64-bit words; and zero.
    pub fn payload(&mut self, payload: &Payload) -> u64 {
        let mut list = vec![payload.expectations.slots];
        for Segment { address, bytes } in elf::segments(&payload.elf) {
            let source = match address {
                // The entry code puts the runtime in place, once.
                layout::PAGE_TABLES => continue,
                _ if address == layout::CODE.start => self.constant(&with_pauses(bytes, payload)),
                _ => self.constant(bytes),
            };
            list.extend([address as u32, source as u32, bytes.len().div_ceil(8) as u32]);
        }
        self.constant(&list.into_iter().chain([0]).flat_map(u32::to_le_bytes).collect::<Vec<_>>())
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
