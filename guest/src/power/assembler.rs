//! A flat image that starts at address 0, and a tally of what its code completes.

use super::instruction::*;
use crate::Tally;

#[derive(Default)]
pub struct Assembler {
    words: Vec<u32>,
    pub tally: Tally,
    /// Each instruction, with its address.
    pub listing: Vec<(u64, Instruction)>,
}

impl Assembler {
    pub fn here(&self) -> u64 {
        4 * self.words.len() as u64
    }

    /// The distance from the next instruction to `address`.
    pub fn to<T: TryFrom<i64>>(&self, address: u64) -> T {
        T::try_from(address as i64 - self.here() as i64).unwrap_or_else(|_| panic!("{address:#x} is out of reach"))
    }

    pub fn emit(&mut self, instructions: &[Instruction]) {
        for &instruction in instructions {
            self.tally.instructions += 1;
            self.tally.branches += u64::from(instruction.is_branch());
            self.listing.push((self.here(), instruction));
            self.words.push(instruction.word);
        }
    }

    /// Fills the image with illegal instructions up to `address`.
    pub fn pad_to(&mut self, address: u64) {
        assert!(address >= self.here(), "the code has grown past {address:#x}");
        self.words.resize(address as usize / 4, 0);
    }

    pub fn jump(&mut self, address: u64) {
        self.emit(&[b(self.to(address))]);
    }

    pub fn branch_if(&mut self, condition: Condition, address: u64) {
        self.emit(&[bc(condition, self.to(address))]);
    }

    pub fn load(&mut self, to: Gpr, value: u64) {
        let part = |index: u32| (value >> (16 * index)) as u16;
        if let Ok(small) = i16::try_from(value as i64) {
            return self.emit(&[li(to, small)]);
        }
        self.emit(&[li(to, part(3) as i16)]);
        if value >> 32 != 0 {
            self.emit(&[sldi(to, to, 16), ori(to, to, part(2)), sldi(to, to, 32)]);
        }
        self.emit(&[oris(to, to, part(1)), ori(to, to, part(0))]);
    }

    pub fn data(&mut self, words: impl IntoIterator<Item = u32>) {
        self.words.extend(words);
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.words.into_iter().flat_map(u32::to_be_bytes).collect()
    }
}
