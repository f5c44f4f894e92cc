//! Drives either kind of LBR.
//!
//! Nothing here branches, so LBR entries are read while recording is on. That matters under KVM, which may drop them as
//! soon as it is off (see `stopped_records_outlast_a_halt`).

use iced_x86::code_asm::*;
use pmucheck_profiles::lbr::{Flag, LbrControl, LbrInfo, LbrSelect, MISPREDICTED, Stack, Target};

use crate::x86::support::branches::{BranchClass, Taken};
use crate::x86::support::*;

#[derive(Clone, Copy)]
pub struct LbrConfig {
    pub os: bool,
    pub user: bool,
    /// Bits as in IA32_LBR_CTL.
    classes: u8,
    pub call_stack: bool,
    pub freeze: bool,
}

impl LbrConfig {
    pub const EVERYTHING: Self = Self { os: true, user: true, classes: 0x7f, call_stack: false, freeze: false };

    pub fn only(classes: impl IntoIterator<Item = BranchClass>) -> Self {
        Self { classes: classes.into_iter().map(BranchClass::control_bit).sum(), ..Self::EVERYTHING }
    }

    pub fn without(class: BranchClass) -> Self {
        Self::only(BranchClass::ALL.into_iter().filter(|&other| other != class))
    }

    pub fn admits(&self, class: BranchClass) -> bool {
        self.classes & class.control_bit() != 0
    }

    fn select(&self) -> LbrSelect {
        let left_out = BranchClass::ALL.into_iter().filter(|&class| !self.admits(class));
        let rings = LbrSelect::new().with_not_os(!self.os).with_not_user(!self.user);
        rings.with_not_classes(left_out.map(BranchClass::select_bit).sum()).with_call_stack(self.call_stack)
    }

    /// The bits of a filter that the CPU lacks are reserved.
    fn control(&self, Stack { filters, .. }: &Stack) -> LbrControl {
        let rings = LbrControl::new().with_os(self.os && filters.rings).with_user(self.user && filters.rings);
        rings.with_classes(if filters.classes { self.classes } else { 0 }).with_call_stack(self.call_stack)
    }
}

/// One LBR entry, taken apart. Every bit of an address that its format gives no other use is kept.
pub struct LbrEntry {
    pub source: Value,
    pub target: Value,
    /// [`MISPREDICTED`] or zero.
    pub mispredicted: Option<Value>,
    pub info: Option<Value>,
}

impl LbrEntry {
    #[track_caller]
    pub fn expect(&self, taken: &Taken, basis: Basis) -> [Check; 2] {
        let named = |value: &Value| value.named(format_args!("{}, for {}", value.name(), taken.class));
        [named(&self.source).expect_eq(taken.source, basis), named(&self.target).expect_eq(taken.target, basis)]
    }

    /// Like [`Self::expect`], for an LBR entry that `bug` wipes.
    #[track_caller]
    pub fn expect_unless_wiped(&self, taken: &Taken, basis: Basis, bug: &'static Bug) {
        self.expect(taken, basis).into_iter().for_each(|check| drop(check.bug(bug, 0)));
    }
}

pub struct LbrDriver {
    pub stack: Stack,
    pub depth: u8,
    config: LbrConfig,
    /// MSR_LASTBRANCH_TOS at the last [`Self::mark`].
    marked_top: Option<Value>,
}

impl LbrDriver {
    /// Starts recording, at the greatest depth.
    pub fn start(pmu: &Pmu, g: &mut Guest, config: LbrConfig) -> Self {
        let stack = pmu.lbr_stack().expect("the case needs the LBR");
        let mut lbr = Self { stack, depth: stack.depth(), config, marked_top: None };
        lbr.change(g, config);
        lbr
    }

    /// Goes on recording under other settings, from a new mark.
    pub fn change(&mut self, g: &mut Guest, config: LbrConfig) {
        self.config = config;
        self.controls(true).into_iter().for_each(|(register, value)| g.wrmsr(register, value));
        self.mark(g);
    }

    /// The control registers and their values. The first one has the enable bit.
    pub fn controls(&self, on: bool) -> Vec<(Msr, u64)> {
        let debug = DebugControl::new().with_freeze_lbr_on_pmi(self.config.freeze);
        if self.stack.is_architectural {
            let control = self.config.control(&self.stack).with_enable(on);
            return vec![(msr::LBR_CTL, control.into()), (msr::DEBUGCTL, debug.into())];
        }
        let select = self.stack.filters.rings.then(|| (msr::LBR_SELECT, self.config.select().into()));
        [(msr::DEBUGCTL, debug.with_lbr(on).into())].into_iter().chain(select).collect()
    }

    /// Flips the enable bit and nothing else.
    pub fn switch(&self, g: &mut Guest, on: bool) {
        let (register, value) = self.controls(on)[0];
        g.wrmsr(register, value);
    }

    /// Stops, and leaves the controls as a reset does.
    pub fn release(self, g: &mut Guest) {
        self.controls(true).into_iter().rev().for_each(|(register, _)| g.wrmsr(register, 0u64));
    }

    /// Counts LBR entries from here. Architectural ones are cleared for that.
    pub fn mark(&mut self, g: &mut Guest) {
        match self.stack.is_architectural {
            true => g.wrmsr(msr::LBR_DEPTH, self.depth),
            false => self.marked_top = Some(g.rdmsr(msr::LBR_TOS)),
        }
    }

    /// Makes entry 0 the newest and sets a mark, for [`Self::registers_of`]. It needs [`super::WRITABLE`] LBR entries.
    pub fn rewind(&mut self, g: &mut Guest) {
        if !self.stack.is_architectural {
            g.wrmsr(msr::LBR_TOS, 0u64);
        }
        self.mark(g);
    }

    /// The registers of the LBR entry `age` before the newest, once `added` have come since the rewind. The source is
    /// first.
    pub fn registers_of(&self, added: u8, age: u8) -> impl Iterator<Item = Msr> + use<> {
        let index = if self.stack.is_architectural { age } else { (added + self.depth - age) % self.depth };
        self.stack.columns().into_iter().flatten().map(move |first| Msr(first.0 + u32::from(index)))
    }

    /// Expects that `count` LBR entries were added since the mark, as far as a stack that wraps can show it.
    #[track_caller]
    pub fn expect_count(&self, g: &mut Guest, count: usize, basis: Basis) -> Check {
        let depth = usize::from(self.depth);
        if let Some(marked) = &self.marked_top {
            let rise = g.rdmsr(msr::LBR_TOS).since(marked).masked(depth as u64 - 1);
            return rise.named("the number of new LBR entries, by LBR_TOS").expect_eq((count % depth) as u64, basis);
        }
        g.asm(|a| a.xor(esi, esi));
        for index in 0..depth.min(count + 1) {
            g.asm(|a| {
                a.mov(ecx, self.stack.source.0 + index as u32)?;
                a.rdmsr()?;
                a.or(eax, edx)?;
                a.neg(eax)?;
                a.adc(esi, 0)
            });
        }
        g.observe(rsi, "the number of LBR entries", Shown::Count).expect_eq(count.min(depth) as u64, basis)
    }

    /// Expects that the LBR entries since the mark are those of `taken`, which has the oldest first. Sets a new mark.
    #[track_caller]
    pub fn expect(&mut self, g: &mut Guest, taken: &[Taken], basis: Basis) {
        self.expect_count(g, taken.len(), basis);
        for (entry, taken) in self.newest(g, taken.len()).iter().zip(taken.iter().rev()) {
            entry.expect(taken, basis);
        }
        self.mark(g);
    }

    /// Reads that many LBR entries, or all that there are. The newest comes first.
    pub fn newest(&self, g: &mut Guest, count: usize) -> Vec<LbrEntry> {
        let top = (!self.stack.is_architectural && count > 0).then(|| g.rdmsr(msr::LBR_TOS));
        (0..count.min(self.depth.into())).map(|age| self.read(g, top.as_ref(), age as u32)).collect()
    }

    fn read(&self, g: &mut Guest, top: Option<&Value>, age: u32) -> LbrEntry {
        let name = |part: &str| match age {
            0 => format!("the {part} of the newest LBR entry"),
            _ => format!("the {part} of the LBR entry {age} before the newest"),
        };
        match top {
            Some(top) => {
                g.load(rsi, top);
                g.asm(|a| a.sub(esi, age).and_then(|()| a.and(esi, u32::from(self.depth) - 1)));
            }
            None => g.asm(|a| a.mov(esi, age)),
        }
        let read = |g: &mut Guest, first: Msr, part, layout| {
            g.asm(|a| {
                a.lea(ecx, rsi + first.0)?;
                a.rdmsr()?;
                a.shl(rdx, 32)?;
                a.or(rax, rdx)
            });
            g.observe(rax, name(part), Shown::Bits(layout))
        };
        let word = read(g, self.stack.source, "source", None);
        let source = word.masked(if self.stack.mispredict == Some(Flag::InSource) { !MISPREDICTED } else { u64::MAX });
        let (source, target) = match self.stack.target {
            Target::BesideSource => (word.masked(low_bits(32)), g.scaled(&word, 1, 32).named(name("target"))),
            Target::Whole(first) => (source, read(g, first, "target", None)),
            Target::UnderCycles(first) => (source, read(g, first, "target", None).masked(low_bits(48))),
        };
        let info = self.stack.info.map(|first| read(g, first, "info", Some(LbrInfo::LAYOUT)));
        let flagged =
            self.stack.mispredict.and_then(|flag| if flag == Flag::InSource { Some(word) } else { info.clone() });
        LbrEntry { source, target, mispredicted: flagged.map(|word| word.masked(MISPREDICTED)), info }
    }
}
