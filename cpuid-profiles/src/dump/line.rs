//! A leaf and its four registers among the words of a line, in whatever form a tool prints them.
//!
//! Punctuation is no part of a word, so indents, quote marks and separators do not matter. All text is in lower case.

use crate::cpuid::Registers;
use crate::msr;

const NAMES: [&str; 4] = ["eax", "ebx", "ecx", "edx"];
/// Words that may stand between a leaf, its subleaf and the registers.
const LABELS: [&str; 12] =
    ["subleaf", "subleafs", "sub", "leaf", "level_type", "ecx_in", "ecx", "in", "index", "idx", "count", "sl"];

pub fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

fn digits(word: &str) -> &str {
    word.strip_prefix("0x").or(word.strip_suffix('h')).unwrap_or(word)
}

pub fn hex(word: &str) -> Option<u32> {
    u32::from_str_radix(digits(word), 16).ok()
}

/// A number that is hexadecimal for certain, and so is no time, line number or CPU number.
pub fn marked_hex(word: &str) -> Option<u32> {
    if word.starts_with("0x") || digits(word).len() == 8 { hex(word) } else { None }
}

/// What stands before the registers.
#[derive(Clone, Copy)]
pub enum Index {
    Leaf(u32, Option<u32>),
    /// A small number alone, as kcpuid lists the subleaves under their leaf.
    Subleaf(u32),
    None,
}

pub struct Found<'a> {
    /// The words before the registers.
    pub head: &'a [&'a str],
    pub index: Index,
    pub registers: Registers,
    /// Whether each register stands after its name.
    pub is_named: bool,
    /// Whether the subleaf stands after the registers, as AIDA64 has it on some lines.
    pub is_tagged: bool,
    /// How many words it took.
    pub length: usize,
}

impl Found<'_> {
    /// Whether it is more than the rest of a wrapped line.
    pub fn has_index(&self) -> bool {
        match self.index {
            Index::Leaf(..) => true,
            Index::Subleaf(_) => self.is_named,
            Index::None => self.head.last() == Some(&"hst"),
        }
    }
}

/// Either all have eight digits or none has a leading zero. Otherwise one has lost digits.
fn registers(words: [&str; 4]) -> Option<Registers> {
    let is_padded = words.iter().all(|word| digits(word).len() == 8);
    let is_short = |word: &&str| matches!(*word, "0" | "0x0") || word.starts_with("0x") && !word.starts_with("0x0");
    let [eax, ebx, ecx, edx] = words.map(hex);
    if is_padded || words.iter().all(is_short) { Some([eax?, ebx?, ecx?, edx?]) } else { None }
}

/// The first four registers in `words`.
pub fn find<'a>(words: &'a [&'a str]) -> Option<Found<'a>> {
    let is_number = |at: usize| words.get(at).is_some_and(|word| marked_hex(word).is_some());
    (0..words.len()).find_map(|at| {
        let is_named = (0..4).all(|place| words.get(at + 2 * place) == Some(&NAMES[place]));
        let (values, length) = match words[at..] {
            [_, eax, _, ebx, _, ecx, _, edx, ..] if is_named => ([eax, ebx, ecx, edx], at + 8),
            // The last four of a run of numbers, which may start with the leaf.
            [eax, ebx, ecx, edx, ..] if (at..at + 4).all(is_number) && !is_number(at + 4) => {
                ([eax, ebx, ecx, edx], at + 4)
            }
            _ => return None,
        };
        let (head, registers) = (&words[..at], registers(values)?);
        Some(match (index(head), &words[length..]) {
            (Index::Leaf(leaf, None), ["sl", subleaf, ..]) => Found {
                head,
                index: Index::Leaf(leaf, hex(subleaf)),
                registers,
                is_named,
                is_tagged: true,
                length: length + 2,
            },
            (index, _) => Found { head, index, registers, is_named, is_tagged: false, length },
        })
    })
}

fn index(head: &[&str]) -> Index {
    // KVM's `kvm_cpuid_entry2` has its flags between the subleaf and the registers.
    let head = match head {
        [rest @ .., "flags", _] => rest,
        _ => head,
    };
    let mut backwards = head.iter().rev().copied().filter(|word| !LABELS.contains(word));
    let (last, before) = (backwards.next().unwrap_or_default(), backwards.next().unwrap_or_default());
    // libcpuid has arrays, with decimal indices.
    let array = |first: u32| last.parse::<u8>().map_or(Index::None, |at| Index::Leaf(first + u32::from(at), Some(0)));
    match (before, marked_hex(before), hex(last)) {
        ("basic_cpuid", ..) => array(0),
        ("ext_cpuid", ..) => array(0x8000_0000),
        // Xen's mark for a leaf without subleaves.
        (_, Some(leaf), Some(u32::MAX)) => Index::Leaf(leaf, Some(0)),
        (_, Some(leaf), Some(subleaf)) => Index::Leaf(leaf, Some(subleaf)),
        (_, None, Some(leaf)) if marked_hex(last).is_some() => Index::Leaf(leaf, None),
        (_, None, Some(subleaf)) => Index::Subleaf(subleaf),
        _ => Index::None,
    }
}

/// IA32_PERF_CAPABILITIES after the word "msr" and its address: 16 digits, whole or in parts with the highest first.
pub fn capabilities(words: &[&str]) -> Option<u64> {
    let mut after = words.iter().enumerate().filter(|(_, word)| **word == "msr").map(|(at, _)| &words[at + 1..]);
    after.find_map(|words| {
        let parts = match words {
            ["index", address, "edx", high, "eax", low, ..] => vec![*address, high, low],
            _ => words.iter().copied().take(5).collect(),
        };
        if hex(parts.first()?)? != msr::PERF_CAPABILITIES.0 {
            return None;
        }
        let joined = |count| parts.iter().skip(1).take(count).map(|part| digits(part)).collect::<String>();
        u64::from_str_radix(&[1, 2, 4].map(joined).into_iter().find(|all| all.len() == 16)?, 16).ok()
    })
}
