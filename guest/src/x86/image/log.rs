//! The records that an image prints among its KTAP, and how they are read back from a captured console.
//!
//! A record is a row of words on lines that carry [`TAG`]. Its last word is a checksum over all records so far.

use anyhow::{Context, Result, bail, ensure};

use crate::x86::protocol::{self, Hypercall};
use crate::x86::{Payload, layout};
use crate::{Ending, Observations, Run, SelfCheck};

pub const TAG: &str = "# pmu: ";
/// The first words of the records. In every release, a log starts with `begin` and pmucheck's version.
pub const BEGIN: &str = "begin";
pub const CPU: &str = "CPU:";
pub const RUN: &str = "run";
pub const END: &str = "end";
/// The line with which a payload says that it waits for its host step.
pub const PAUSED: &str = "# waiting to be migrated";

pub(super) const SEAL: char = '=';
/// Stands between a number and how often it repeats.
pub(super) const TIMES: char = '*';
/// FNV-1a, which takes the guest two instructions for a character.
pub(super) const CHECKSUM_START: u32 = 0x811c_9dc5;
pub(super) const CHECKSUM_FACTOR: u32 = 0x0100_0193;

fn checksum(start: u32, bytes: impl IntoIterator<Item = u8>) -> u32 {
    bytes.into_iter().fold(start, |sum, byte| (sum ^ u32::from(byte)).wrapping_mul(CHECKSUM_FACTOR))
}

/// Differs if a payload's code, data or expected values do.
pub(super) fn fingerprint(payload: &Payload) -> String {
    format!("{:08x}", crc32fast::hash(&payload.elf))
}

/// What follows the tag on `line`. Whatever comes before it, such as a time stamp, is the capture's.
fn tagged(line: &str) -> Option<&str> {
    line.rsplit_once(TAG).map(|(_, words)| words)
}

pub fn is_last_line(line: &str) -> bool {
    tagged(line).is_some_and(|words| words.split(' ').next() == Some(END))
}

/// The records of one boot whose checksums were right.
#[derive(Debug)]
pub struct Log<'a> {
    records: Vec<Vec<&'a str>>,
}

impl<'a> Log<'a> {
    /// The log of each boot in `text`. One that is cut off keeps its whole records; damage is an error.
    pub fn all_in(text: &'a str) -> Result<Vec<Self>> {
        let (mut logs, mut record, mut sum) = (Vec::<Self>::new(), Vec::new(), CHECKSUM_START);
        let numbered =
            text.split('\n').zip(1..).flat_map(|(line, number)| line.split('\r').zip(std::iter::repeat(number)));
        for (words, number) in numbered.filter_map(|(line, number)| Some((tagged(line)?, number))) {
            if words.split(' ').next() == Some(BEGIN) {
                logs.push(Self { records: Vec::new() });
                (record, sum) = (Vec::new(), CHECKSUM_START);
            }
            let log = logs.last_mut().with_context(|| format!("its start is missing: line {number} is in mid-run"))?;
            for word in words.split_whitespace() {
                // A seal that the cut has shortened is just a word of a record that never ends.
                let Some(seal) = word.strip_prefix(SEAL).filter(|digits| digits.len() >= 8) else {
                    sum = checksum(sum, word.bytes().chain([b' ']));
                    record.push(word);
                    continue;
                };
                ensure!(
                    seal.starts_with(&format!("{sum:08x}")) && !record.is_empty(),
                    "it is damaged: the record that ends on line {number} does not match its checksum, so characters \
                     or lines were lost, added or changed on the way"
                );
                log.records.push(std::mem::take(&mut record));
            }
        }
        Ok(logs)
    }

    /// The further words of the first record that starts with `first`.
    pub fn record(&self, first: &[&str]) -> Option<&[&'a str]> {
        self.records.iter().find(|record| record.starts_with(first)).map(|record| &record[first.len()..])
    }

    pub fn is_whole(&self) -> bool {
        self.record(&[END]).is_some()
    }

    /// Whether the payload called `name` ran to its end without a miss.
    pub fn passed(&self, name: &str) -> Option<bool> {
        let run = self.record(&[RUN, name]).and_then(|words| read_run(words.get(1..)?))?;
        Some(matches!(run.ending, Ending::Finished(Some(check)) if check.misses.is_empty()))
    }

    /// How the payload called `name` went, if the log got that far. It is an error if the image had another payload.
    pub fn run(&self, name: &str, payload: &Payload) -> Result<Option<Run>> {
        let Some(words) = self.record(&[RUN, name]) else { return Ok(None) };
        if words.first() != Some(&fingerprint(payload).as_str()) {
            bail!("its image came from another build of pmucheck, in which {name} differs: use that build to read it");
        }
        let run = read_run(&words[1..]).filter(|run| run.observations.0.len() == payload.expectations.slots as usize);
        run.map(Some).with_context(|| format!("the record of {name} makes no sense"))
    }
}

/// The payload's last hypercall, the number of misses, their indexes, and its result page.
fn read_run(words: &[&str]) -> Option<Run> {
    const MOST_NUMBERS: usize = (layout::RESULTS.end - layout::RESULTS.start) as usize / 4;
    let mut numbers = Vec::new();
    for word in words {
        let (number, times) = word.split_once(TIMES).unwrap_or((word, "1"));
        let times = usize::from_str_radix(times, 16).ok().filter(|times| *times <= MOST_NUMBERS - numbers.len())?;
        numbers.extend(std::iter::repeat_n(u64::from_str_radix(number, 16).ok()?, times));
    }
    let (&[last, misses], rest) = numbers.split_first_chunk()?;
    let (misses, slots) = rest.split_at_checked(misses.try_into().ok()?)?;
    let ending = match Hypercall::decode(last.try_into().ok()?)? {
        Hypercall::End(evaluated) => {
            Ending::Finished(Some(SelfCheck { evaluated, misses: misses.iter().map(|&index| index as u32).collect() }))
        }
        Hypercall::Exception(vector) => {
            Ending::Exception { vector, address: *slots.get(protocol::EXCEPTION_ADDRESS.0 as usize)? }
        }
        _ => return None,
    };
    Some(Run { ending, observations: Observations(slots.to_vec()) })
}
