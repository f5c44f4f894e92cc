//! What code retires, on any architecture.

use std::ops::{Add, Mul, Sub};

use pmucheck_profiles::Event;

/// What a stretch of code retires.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub instructions: u64,
    pub branches: u64,
    /// The instructions that a hypervisor may carry out in place of the CPU. Only x86 payloads tally them.
    pub exits: u64,
}

impl Tally {
    /// The instructions that the CPU is certain to execute itself.
    pub fn native_instructions(self) -> u64 {
        self.instructions - self.exits
    }

    /// The count of an exact event.
    pub fn of(self, event: Event) -> u64 {
        match event.counts_exactly() {
            Some(Event::Instructions) => self.instructions,
            Some(Event::Branches) => self.branches,
            _ => panic!("{event} has no exact count"),
        }
    }

    fn zip(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            instructions: combine(self.instructions, other.instructions),
            branches: combine(self.branches, other.branches),
            exits: combine(self.exits, other.exits),
        }
    }
}

impl Add for Tally {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        self.zip(other, u64::add)
    }
}

impl Sub for Tally {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::sub)
    }
}

impl Mul<u64> for Tally {
    type Output = Self;
    fn mul(self, times: u64) -> Self {
        self.zip(Self { instructions: times, branches: times, exits: times }, u64::mul)
    }
}
