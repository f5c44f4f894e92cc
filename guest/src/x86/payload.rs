//! A finished payload: its ELF image, what it expects, and what it asks of the host.

use std::fmt::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};

use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter};
use pmucheck_profiles::Msr;
use pmucheck_profiles::registers::RdpmcSelector;

use super::layout::{self, Start, address_of};
use super::runtime::RUNTIME;
use super::script::Script;
use super::{FORCED_EMULATION_PREFIX, Services};
use crate::Expectations;
use crate::elf::{self, Segment};

/// What an instruction is for.
#[derive(Clone, Debug)]
pub(super) enum Note {
    Wrmsr(Msr, u64),
    Rdmsr(Msr),
    Rdpmc(RdpmcSelector),
    Step(usize),
    Text(String),
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Wrmsr(msr, value) => write!(f, "WRMSR {msr} = {value:#x}"),
            Self::Rdmsr(msr) => write!(f, "RDMSR {msr}"),
            Self::Rdpmc(selector) => write!(f, "RDPMC with ECX = {:#x}", selector.into_bits()),
            Self::Step(index) => write!(f, "host step {index}"),
            Self::Text(text) => f.write_str(text),
        }
    }
}

#[derive(Debug)]
pub struct Payload {
    /// Differs between any two payloads of one process, so that a machine can keep what it has worked out for one.
    pub serial: u64,
    pub elf: Vec<u8>,
    pub expectations: Expectations,
    pub script: Script,
    pub needs: Services,
    code: Vec<u8>,
    notes: Vec<(u64, Note)>,
}

impl Payload {
    /// Where the first vCPU starts.
    pub const START: Start = Start { rip: layout::CODE.start, rsp: layout::STACK };

    pub(super) fn new(
        code: Vec<u8>,
        data: &[u8],
        expectations: Expectations,
        script: Script,
        needs: Services,
        notes: Vec<(u64, Note)>,
    ) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let checks = check_table(&expectations);
        let results = 8 * expectations.slots as usize;
        for (size, room) in [
            (code.len(), layout::CODE),
            (data.len(), layout::DATA),
            (checks.len(), layout::CHECKS),
            (results, layout::RESULTS),
        ] {
            assert!(size as u64 <= room.end - room.start, "{size} bytes do not fit in {room:x?}");
        }
        let mut segments = vec![
            Segment { address: layout::PAGE_TABLES, bytes: &RUNTIME.image },
            Segment { address: layout::DATA.start, bytes: data },
            Segment { address: layout::CHECKS.start, bytes: &checks },
            Segment { address: layout::CODE.start, bytes: &code },
        ];
        segments.retain(|segment| !segment.bytes.is_empty());
        let elf = elf::executable(Self::START.rip, &segments);
        Self { serial: SERIAL.fetch_add(1, Ordering::Relaxed), elf, expectations, script, needs, code, notes }
    }

    /// The instruction at `address`, in words. The forced-emulation prefix may lie before that address.
    pub fn describe(&self, address: u64) -> String {
        let line = self.lines().take_while(|line| line.address <= address).last();
        match line {
            Some(Line { text, note, .. }) if layout::CODE.contains(&address) => {
                note.unwrap_or_else(|| format!("`{text}` at {address:#x}"))
            }
            _ => format!("the payload's runtime at {address:#x}"),
        }
    }

    /// Where the hypercall of each host step starts.
    pub(super) fn step_addresses(&self) -> impl Iterator<Item = u64> {
        self.notes.iter().filter(|(_, note)| matches!(note, Note::Step(_))).map(|(address, _)| *address)
    }

    /// The case's own code, disassembled. The runtime that all payloads share is left out.
    pub fn listing(&self) -> String {
        let mut listing = String::new();
        for step in &self.script.early_steps {
            let _ = writeln!(listing, "{:>50} host, before the first run: {step}", ";");
        }
        for Line { address, text, note } in self.lines() {
            let _ = match note {
                Some(note) => writeln!(listing, "{address:06x}  {text:<40} ; {note}"),
                None => writeln!(listing, "{address:06x}  {text}"),
            };
        }
        listing
    }

    fn lines(&self) -> impl Iterator<Item = Line> {
        let mut formatter = IntelFormatter::new();
        let options = formatter.options_mut();
        options.set_hex_prefix("0x");
        options.set_hex_suffix("");
        options.set_uppercase_hex(false);
        options.set_branch_leading_zeros(false);
        options.set_space_after_operand_separator(true);
        let mut offset = 0;
        std::iter::from_fn(move || {
            let rest = self.code.get(offset..).filter(|rest| !rest.is_empty())?;
            let address = layout::CODE.start + offset as u64;
            let plain = rest.strip_prefix(&FORCED_EMULATION_PREFIX).unwrap_or(rest);
            let prefix = rest.len() - plain.len();
            let instruction = Decoder::with_ip(64, plain, address + prefix as u64, DecoderOptions::NONE).decode();
            offset += prefix + instruction.len();
            let mut text = String::from(if prefix > 0 { "(emulated) " } else { "" });
            formatter.format(&instruction, &mut text);
            let note =
                self.notes.binary_search_by_key(&address, |(at, _)| *at).ok().map(|index| match &self.notes[index].1 {
                    Note::Step(step) => format!("host: {}", self.script.steps[*step]),
                    note => note.to_string(),
                });
            Some(Line { address, text, note })
        })
    }
}

struct Line {
    address: u64,
    text: String,
    note: Option<String>,
}

fn check_table(expectations: &Expectations) -> Vec<u8> {
    let entries = expectations.list.iter().flat_map(|expectation| {
        let (reading, wanted) = (expectation.reading, &expectation.wanted);
        [
            address_of(reading.slot) | address_of(reading.minus) << 32,
            reading.mask,
            *wanted.start(),
            wanted.end() - wanted.start(),
        ]
    });
    [expectations.list.len() as u64].into_iter().chain(entries).flat_map(u64::to_le_bytes).collect()
}
