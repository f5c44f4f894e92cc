//! The Performance Monitor's registers, under the names of the Power ISA, Book III.

use std::fmt;

use crate::{Counter, Layout};

register! {
    Mmcr0(u64) {
        /// Freeze in hypervisor state.
        fch: bool = 1,
        /// Freeze PMC1 to PMC4 while the run latch is clear.
        fc14wait: bool = 1,
        __: u8 = 2,
        fc56: bool = 1,
        fc14: bool = 1,
        __: u8 = 1,
        /// An alert has occurred.
        pmao: bool = 1,
        /// PMC5 and PMC6 count even while the run latch is clear.
        cc56run: bool = 1,
        /// ISA 3.1: with `pmcc` 0, problem state cannot read group B.
        pmccext: bool = 1,
        __: u8 = 1,
        pmaq: bool = 1,
        /// Inverts `fcp` for a guest's problem state.
        fcpc: bool = 1,
        /// PMC2 to PMC6 wait until PMC1 is negative.
        trigger: bool = 1,
        /// A negative PMC2 to PMC6 is an enabled condition.
        pmcjce: bool = 1,
        /// A negative PMC1 is an enabled condition.
        pmc1ce: bool = 1,
        __: u8 = 2,
        /// What problem state may access.
        pmcc: u8 = 2,
        ebe: bool = 1,
        /// Problem state may use the branch history instructions.
        bhrba: bool = 1,
        tbee: bool = 1,
        tbsel: u8 = 2,
        /// An enabled condition sets `fc`.
        fcece: bool = 1,
        /// Alerts are enabled. This is bit 26; `get_mmcr0_pmae` in Linux's selftests reads bit 27, which is `fcm0`.
        pmae: bool = 1,
        /// Freeze while the MSR's mark bit is 0.
        fcm0: bool = 1,
        fcm1: bool = 1,
        /// Freeze in problem state.
        fcp: bool = 1,
        /// Freeze in privileged state.
        fcs: bool = 1,
        /// Freeze all counters.
        fc: bool = 1,
        __: u32 = 32,
    }
}

register! {
    Mmcr1(u64) {
        pmc4_selector: u8 = 8,
        pmc3_selector: u8 = 8,
        pmc2_selector: u8 = 8,
        pmc1_selector: u8 = 8,
        pmc4_combine: u8 = 2,
        pmc3_combine: u8 = 2,
        pmc2_combine: u8 = 2,
        pmc1_combine: u8 = 2,
        __: u8 = 5,
        /// POWER10.
        radix_scope: bool = 1,
        cache_qualifier: u8 = 2,
        pmc4_unit: u8 = 4,
        pmc3_unit: u8 = 4,
        pmc2_unit: u8 = 4,
        pmc1_unit: u8 = 4,
    }
}

impl Mmcr1 {
    /// Selects an event for `pmc`. PMC5 and PMC6 have no selection.
    pub fn with_event(self, pmc: Pmc, unit: u8, combine: u8, selector: u8) -> Self {
        match pmc.0 {
            1 => self.with_pmc1_unit(unit).with_pmc1_combine(combine).with_pmc1_selector(selector),
            2 => self.with_pmc2_unit(unit).with_pmc2_combine(combine).with_pmc2_selector(selector),
            3 => self.with_pmc3_unit(unit).with_pmc3_combine(combine).with_pmc3_selector(selector),
            4 => self.with_pmc4_unit(unit).with_pmc4_combine(combine).with_pmc4_selector(selector),
            _ => self,
        }
    }
}

register! {
    /// The states in which MMCR2 freezes one counter.
    Freeze(u16) {
        __: u8 = 2,
        hypervisor: bool = 1,
        wait: bool = 1,
        mark0: bool = 1,
        mark1: bool = 1,
        /// Problem state directly under the hypervisor, which no guest enters.
        host_problem: bool = 1,
        problem: bool = 1,
        privileged: bool = 1,
        __: u8 = 7,
    }
}

register! {
    Mmcr2(u64) {
        __: u8 = 3,
        /// POWER10.
        l2l3_select: u8 = 5,
        __: u8 = 2,
        pmc6_freeze: Freeze = 9,
        pmc5_freeze: Freeze = 9,
        pmc4_freeze: Freeze = 9,
        pmc3_freeze: Freeze = 9,
        pmc2_freeze: Freeze = 9,
        pmc1_freeze: Freeze = 9,
    }
}

impl Mmcr2 {
    /// The six fields that are each a [`Freeze`].
    const FREEZE_BITS: u64 = u64::MAX << Self::PMC6_FREEZE_OFFSET;

    pub fn with_freeze(self, pmc: Pmc, freeze: Freeze) -> Self {
        match pmc.0 {
            1 => self.with_pmc1_freeze(freeze),
            2 => self.with_pmc2_freeze(freeze),
            3 => self.with_pmc3_freeze(freeze),
            4 => self.with_pmc4_freeze(freeze),
            5 => self.with_pmc5_freeze(freeze),
            _ => self.with_pmc6_freeze(freeze),
        }
    }
}

register! {
    /// ISA 3.1: which sources of a reload each counter counts.
    Mmcr3(u64) {
        __: u8 = 4,
        pmc4_source: u16 = 15,
        pmc3_source: u16 = 15,
        pmc2_source: u16 = 15,
        pmc1_source: u16 = 15,
    }
}

impl Mmcr3 {
    pub fn with_source(self, pmc: Pmc, source: u16) -> Self {
        match pmc.0 {
            1 => self.with_pmc1_source(source),
            2 => self.with_pmc2_source(source),
            3 => self.with_pmc3_source(source),
            4 => self.with_pmc4_source(source),
            _ => self,
        }
    }
}

register! {
    Mmcra(u64) {
        sample_enable: bool = 1,
        sample_mode: u8 = 2,
        __: u8 = 1,
        sample_eligibility: u8 = 3,
        __: u8 = 1,
        threshold_stop: u8 = 4,
        threshold_start: u8 = 4,
        threshold_event: u8 = 3,
        /// Seven bits on POWER9.
        threshold_count_mantissa: u8 = 8,
        threshold_count_exponent: u8 = 3,
        /// The branch history's filter.
        ifm: u8 = 2,
        __: u8 = 5,
        /// ISA 3.1: no branch is recorded.
        bhrbrd: bool = 1,
        __: u8 = 4,
        sdar_mode: u8 = 2,
        __: u8 = 1,
        /// Ten bits on POWER9.
        threshold_compare: u16 = 11,
        __: u8 = 8,
    }
}

/// One of the six counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pmc(u8);

impl Pmc {
    pub const ALL: [Self; 6] = [Self(1), Self(2), Self(3), Self(4), Self(5), Self(6)];
    pub const PROGRAMMABLE: [Self; 4] = [Self(1), Self(2), Self(3), Self(4)];
    pub const FIRST: Self = Self(1);
    pub const INSTRUCTIONS: Self = Self(5);
    pub const CYCLES: Self = Self(6);
    /// A counter overflows by turning negative.
    pub const NEGATIVE: u64 = 1 << 31;

    pub const fn number(self) -> u8 {
        self.0
    }

    pub const fn is_programmable(self) -> bool {
        self.0 <= 4
    }

    pub const fn spr(self) -> Spr {
        let name = ["PMC1", "PMC2", "PMC3", "PMC4", "PMC5", "PMC6"][self.0 as usize - 1];
        Spr { name, number: 786 + self.0 as u16, layout: None }
    }

    /// Its name in reports.
    pub const fn counter(self) -> Counter {
        if self.is_programmable() { Counter::General(self.0) } else { Counter::Fixed(self.0) }
    }
}

impl fmt::Display for Pmc {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.spr().name)
    }
}

/// A special-purpose register of the Performance Monitor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spr {
    pub name: &'static str,
    pub number: u16,
    pub layout: Option<Layout>,
}

impl Spr {
    pub const MMCR0: Self = Self { name: "MMCR0", number: 795, layout: Some(Mmcr0::LAYOUT) };
    pub const MMCR1: Self = Self { name: "MMCR1", number: 798, layout: Some(Mmcr1::LAYOUT) };
    pub const MMCR2: Self = Self { name: "MMCR2", number: 785, layout: Some(Mmcr2::LAYOUT) };
    pub const MMCR3: Self = Self { name: "MMCR3", number: 754, layout: Some(Mmcr3::LAYOUT) };
    pub const MMCRA: Self = Self { name: "MMCRA", number: 786, layout: Some(Mmcra::LAYOUT) };
    pub const SIER: Self = Self { name: "SIER", number: 784, layout: None };
    pub const SIAR: Self = Self { name: "SIAR", number: 796, layout: None };
    pub const SDAR: Self = Self { name: "SDAR", number: 797, layout: None };

    /// The same register under the number that problem state may use.
    pub const fn unprivileged(self) -> Self {
        Self { number: self.number & !0x10, ..self }
    }

    /// The fields of `value` that are not zero, highest first. Stray bits come last, as `reserved`.
    pub fn fields(self, value: u64) -> Vec<(String, u64)> {
        let Some(layout) = self.layout else { return Vec::new() };
        let (mut fields, mut stray) = (Vec::new(), value & !layout.defined_bits());
        for field in layout.fields() {
            let bits = field.of(value);
            if self.layout == Some(Mmcr2::LAYOUT) && field.mask() & Mmcr2::FREEZE_BITS != 0 {
                fields.extend(Freeze::LAYOUT.values(bits).map(|(state, on)| (format!("{}_{state}", field.name), on)));
                stray |= field.with(0, bits & !Freeze::LAYOUT.defined_bits());
            } else {
                fields.push((field.name.to_owned(), bits));
            }
        }
        fields.into_iter().rev().chain([("reserved".to_owned(), stray)]).filter(|(_, bits)| *bits != 0).collect()
    }
}
