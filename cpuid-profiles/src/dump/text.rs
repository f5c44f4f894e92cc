//! The dump formats that have one leaf to a line.
//!
//! They are read as a stream of words, so that indents, quote marks, a log's prefixes and wrapped lines do not matter.

use super::format::{Format, Item};
use crate::cpuid::Registers;
use crate::{Error, Result, msr};

#[derive(Clone)]
pub(super) struct Items<'a> {
    text: &'a str,
    /// Where the next word is looked for.
    at: usize,
    /// The format of the first leaf. Lines in other formats are then only text around the dump.
    pub(super) format: Option<Format>,
}

fn is_in_word(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_'
}

fn without_0x(word: &str) -> Option<&str> {
    word.strip_prefix("0x").or(word.strip_prefix("0X"))
}

fn hex(digits: &str) -> Option<u32> {
    u32::from_str_radix(digits, 16).ok()
}

/// All eight digits must be there, or a line that was cut would give a smaller number.
fn register(word: &str) -> Option<u32> {
    Some(without_0x(word).unwrap_or(word)).filter(|digits| digits.len() == 8).and_then(hex)
}

impl<'a> Items<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0, format: None }
    }

    fn word(&mut self) -> Option<&'a str> {
        let bytes = self.text.as_bytes();
        let start = self.at + bytes[self.at..].iter().position(is_in_word)?;
        self.at = start + bytes[start..].iter().take_while(|byte| is_in_word(byte)).count();
        Some(&self.text[start..self.at])
    }

    /// What `read` makes of the next words. They are left in place if it makes nothing of them.
    fn attempt<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut ahead = self.clone();
        let value = read(&mut ahead)?;
        *self = ahead;
        Some(value)
    }

    fn keyword(&mut self, wanted: &str) -> Option<()> {
        self.attempt(|ahead| ahead.word()?.eq_ignore_ascii_case(wanted).then_some(()))
    }

    fn index(&mut self) -> Option<u32> {
        hex(without_0x(self.word()?)?)
    }

    fn named(&mut self, name: &str) -> Option<u32> {
        self.keyword(name)?;
        register(self.word()?)
    }

    fn named_registers(&mut self) -> Option<Registers> {
        Some([self.named("eax")?, self.named("ebx")?, self.named("ecx")?, self.named("edx")?])
    }

    fn bare_registers(&mut self) -> Option<Registers> {
        let mut next = || register(self.word()?);
        Some([next()?, next()?, next()?, next()?])
    }

    /// The format, leaf and subleaf, if a leaf's line starts with the word `first`.
    fn head(&mut self, first: &str) -> Option<(Format, u32, Option<u32>)> {
        let is = |word: &str| first.eq_ignore_ascii_case(word);
        let head = if is("cpuid") && self.keyword("eax_in").is_some() {
            let leaf = self.index()?;
            (Format::Libvirt, leaf, self.keyword("ecx_in").map_or(Some(0), |()| self.index()))
        } else if is("cpuid") {
            (Format::Aida64, self.word().filter(|word| without_0x(word).is_none()).and_then(register)?, None)
        } else if is("basic_cpuid") || is("ext_cpuid") {
            let index: u8 = self.word()?.parse().ok()?;
            (Format::Libcpuid, u32::from(index) | if is("ext_cpuid") { 0x8000_0000 } else { 0 }, Some(0))
        } else {
            let leaf = without_0x(first).and_then(register)?;
            let subleaf = self.index()?;
            if self.text[self.at..].starts_with(':') { (Format::CpuidRaw, leaf, Some(subleaf)) } else { return None }
        };
        self.format.is_none_or(|format| format == head.0).then_some(head)
    }

    /// IA32_PERF_CAPABILITIES, as libvirt, AIDA64 and the boot image write it after the word "msr".
    fn capabilities(&mut self) -> Option<u64> {
        let is_libvirt = self.keyword("index").is_some();
        let address = self.word()?;
        if hex(without_0x(address).unwrap_or(address))? != msr::PERF_CAPABILITIES.0 {
            return None;
        }
        if is_libvirt {
            return Some(u64::from(self.named("edx")?) << 32 | u64::from(self.named("eax")?));
        }
        let first = self.word()?;
        let digits = match without_0x(first) {
            Some(digits) => digits.to_owned(),
            None => [first, self.word()?, self.word()?, self.word()?].concat(),
        };
        if digits.len() == 16 { u64::from_str_radix(&digits, 16).ok() } else { None }
    }
}

impl Iterator for Items<'_> {
    type Item = Result<Item>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let first = self.word()?;
            let start = self.at;
            if first.eq_ignore_ascii_case("msr")
                && let Some(value) = self.attempt(Self::capabilities)
            {
                return Some(Ok(Item::Capabilities(value)));
            }
            let Some((format, leaf, subleaf)) = self.attempt(|ahead| ahead.head(first)) else { continue };
            let registers = self.attempt(match format {
                Format::Aida64 | Format::Libcpuid => Self::bare_registers,
                _ => Self::named_registers,
            });
            match registers {
                Some(registers) => {
                    self.format = Some(format);
                    let tag = |ahead: &mut Self| ahead.keyword("SL").and_then(|()| hex(ahead.word()?));
                    return Some(Ok(Item::Leaf { leaf, subleaf: subleaf.or_else(|| self.attempt(tag)), registers }));
                }
                // Prose above the dump may look like the start of a line, as in "CPUID 000806F8".
                None if self.format.is_none() => {}
                None => return Some(Err(Error::at(self.text, start, "this line of the dump is cut off or damaged"))),
            }
        }
    }
}
