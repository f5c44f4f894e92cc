//! The leaves in a text, line by line, and whose they are.

use super::cpu::vendor_name;
use super::format::{GUEST, HOST, Leaf, Listing};
use super::line::{self, Found, Index};
use crate::{Error, Result};

/// A longer line is no part of a dump, even of one that has lost its line ends.
const MAX_LINE_BYTES: usize = 1 << 20;
/// Into how many lines a mail program may have wrapped one.
const MAX_WRAPS: usize = 3;
/// VMware's comparison with the guest lists a host's leaf only where the two differ.
const COMPARED_HOST: &str = "compared host";

#[derive(Default)]
struct Scanner<'a> {
    listing: Listing,
    /// The name of Xen's policy that is being listed.
    policy: String,
    /// Whether the latest leaf 0 came with a subleaf.
    has_subleaves: bool,
    /// Whether it came with the names of its registers.
    has_names: bool,
    /// The leaf on the line above, and that line's words.
    above: Option<(Leaf, Vec<&'a str>)>,
}

/// The word nearest to the registers that says whose they are.
fn owner(head: &[&str]) -> Option<&'static str> {
    match head {
        [.., "cpuid", _, "level", _, _] if !head.contains(&"vs") => Some(HOST),
        _ => head.iter().rev().find_map(|word| match *word {
            "gst" | "guest" => Some(GUEST),
            "hst" | "host" | "hostcpuid" => Some(HOST),
            _ => None,
        }),
    }
}

impl<'a> Scanner<'a> {
    fn leaf(&self, found: &Found) -> Option<Leaf> {
        let (registers, above) = (found.registers, self.above.as_ref().map(|(leaf, _)| *leaf));
        match found.index {
            // A hex dump starts at offset 0 too.
            Index::Leaf(0, _) if vendor_name(registers).is_none() => None,
            // In a dump that names its registers, a row of bare numbers is some other part of the log.
            Index::Leaf(1.., _) if self.has_names && !found.is_named => None,
            // Where only their places tell the numbers apart, a line that is one short has lost a register.
            Index::Leaf(1.., None) if self.has_subleaves && !found.is_named => None,
            Index::Leaf(leaf, subleaf) => Some(Leaf { leaf, subleaf, registers }),
            Index::Subleaf(subleaf) if found.is_named => Some(Leaf { subleaf: Some(subleaf), registers, ..above? }),
            // VirtualBox prints the host's registers under the guest's.
            Index::None if found.head.last() == Some(&"hst") => Some(Leaf { registers, ..above? }),
            _ => None,
        }
    }

    fn starts_with_leaf(&self, words: &[&str]) -> bool {
        line::find(words).is_some_and(|found| self.leaf(&found).is_some())
    }

    /// Takes every leaf in `words`.
    fn take(&mut self, words: &[&'a str]) {
        let mut start = 0;
        while let Some(found) = line::find(&words[start..])
            && let Some(leaf) = self.leaf(&found)
        {
            if leaf.leaf == 0 {
                self.has_subleaves = leaf.subleaf.is_some() && !found.is_tagged;
                self.has_names = found.is_named;
            }
            let owner = owner(found.head);
            if found.head.contains(&"vs") {
                let compared = self.listing.views.entry(COMPARED_HOST.to_owned()).or_default();
                compared.pop_if(|last| (last.leaf, last.subleaf) == (leaf.leaf, leaf.subleaf));
                compared.push(leaf);
            }
            if !found.head.contains(&"vs") || owner == Some(GUEST) {
                self.listing.views.entry(owner.unwrap_or(&self.policy).to_owned()).or_default().push(leaf);
            }
            self.above = Some((leaf, words[start..][..found.length].to_vec()));
            start += found.length;
        }
    }

    /// Whether `words`, which hold no leaf, are numbers and labels in the places where the line above has them.
    fn is_damaged(&self, words: &[&str]) -> bool {
        let is_number = |word: &str| word.starts_with("0x") || line::hex(word).is_some();
        let is_like = |(word, above): (&&str, &&str)| above.starts_with(word) || is_number(word) && is_number(above);
        // A number that is spelt otherwise than the leaf above, such as a checksum, starts no line of the dump.
        let has_prefix =
            |words: &[&str]| words.iter().find(|word| line::marked_hex(word).is_some()).map(|it| it.starts_with("0x"));
        self.above.as_ref().is_some_and(|(_, above)| {
            has_prefix(words).is_some()
                && has_prefix(words) == has_prefix(above)
                && words.iter().zip(above).all(is_like)
        })
    }
}

/// The listing in `text`, of which `lower` is the lower case.
pub fn read(text: &str, lower: &str) -> Result<Listing> {
    let mut scanner = Scanner::default();
    let mut offset = 0;
    let mut lines = lower.split_inclusive(['\n', '\r']);
    while let Some(first) = lines.next() {
        let start = offset;
        offset += first.len();
        let mut words: Vec<_> = if first.len() > MAX_LINE_BYTES { continue } else { line::words(first).collect() };
        scanner.listing.capabilities.extend(line::capabilities(&words));
        if let [name @ .., "policy", _, "leaves", _, "msrs"] = &words[..] {
            scanner.policy = name.join("-");
        }
        // A number without leading zeros shows that it is whole only by what follows it.
        if offset == lower.len() && words.last().is_some_and(|word| first.ends_with(word) && word.starts_with("0x")) {
            words.pop_if(|word| word.len() < 10);
        }
        let heads_subleaves = words.last() == Some(&"subleafs");
        let has_number = words.iter().any(|word| line::marked_hex(word).is_some());
        if has_number && !scanner.starts_with_leaf(&words) {
            let (mut ahead, mut joined, mut end) = (lines.clone(), words.clone(), offset);
            // A line end may count twice, as CR and LF.
            for _ in 0..2 * MAX_WRAPS {
                let Some(next) = ahead.next().filter(|next| next.len() <= MAX_LINE_BYTES) else { break };
                let more: Vec<_> = line::words(next).collect();
                if line::find(&more).is_some_and(|found| !heads_subleaves && found.has_index()) {
                    break;
                }
                end += next.len();
                joined.extend(more);
                if scanner.starts_with_leaf(&joined) {
                    (lines, words, offset) = (ahead, joined, end);
                    break;
                }
            }
        }
        if scanner.starts_with_leaf(&words) {
            scanner.take(&words);
        } else if scanner.is_damaged(&words) {
            return Err(Error::at(text, start, "this line of the dump is cut off or damaged"));
        } else if !words.is_empty() {
            scanner.above = None;
        }
    }
    let mut listing = scanner.listing;
    if let Some(compared) = listing.views.shift_remove(COMPARED_HOST) {
        listing.views.entry(HOST.to_owned()).or_insert(compared);
    }
    Ok(listing)
}
