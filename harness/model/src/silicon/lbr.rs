//! LBR, legacy and architectural.

use pmucheck_profiles::lbr::{BranchClass, Flag, LbrControl, LbrInfo, LbrSelect, MISPREDICTED, Stack, Target};
use pmucheck_profiles::registers::Global;
use pmucheck_profiles::{Event, Msr, low_bits, msr};

use super::{Branch, Live, Refusal, Silicon};

/// What every LBR entry gives as the time since the one before it.
const CYCLES: u16 = 3;
const CALL_BYTES: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LbrRegister {
    Select,
    Top,
    Control,
    Depth,
    /// Its column is the source, the target or the info.
    Entry {
        index: u8,
        column: u8,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct LbrState {
    pub stack: Stack,
    /// In the order of their registers.
    pub entries: Vec<[u64; 3]>,
    pub top: usize,
    pub select: LbrSelect,
    pub control: LbrControl,
}

impl LbrState {
    pub fn new(stack: Stack) -> Self {
        let entries = vec![[0; 3]; stack.depth().into()];
        Self { stack, entries, top: 0, select: LbrSelect::new(), control: LbrControl::new() }
    }

    pub fn register(&self, msr: Msr) -> Option<LbrRegister> {
        let Stack { is_architectural, filters, .. } = self.stack;
        match msr {
            msr::LBR_SELECT if !is_architectural && filters.rings => Some(LbrRegister::Select),
            msr::LBR_TOS if !is_architectural => Some(LbrRegister::Top),
            msr::LBR_CTL if is_architectural => Some(LbrRegister::Control),
            msr::LBR_DEPTH if is_architectural => Some(LbrRegister::Depth),
            msr::LBR_SELECT | msr::LBR_TOS | msr::LBR_CTL | msr::LBR_DEPTH => None,
            _ => (0..).zip(self.stack.columns()).find_map(|(column, first)| {
                let index = msr.0.checked_sub(first?.0).filter(|&index| (index as usize) < self.entries.len())?;
                Some(LbrRegister::Entry { index: index as u8, column })
            }),
        }
    }

    pub fn read(&self, register: LbrRegister) -> u64 {
        match register {
            LbrRegister::Select => self.select.into(),
            LbrRegister::Top => self.top as u64,
            LbrRegister::Control => self.control.into(),
            LbrRegister::Depth => self.entries.len() as u64,
            LbrRegister::Entry { index, column } => self.entries[usize::from(index)][usize::from(column)],
        }
    }

    pub fn write(&mut self, register: LbrRegister, value: u64) -> Result<(), Refusal> {
        let only = |valid: u64| if value & !valid == 0 { Ok(value) } else { Err(Refusal::Fault) };
        let filters = self.stack.filters;
        match register {
            LbrRegister::Select => {
                let defined = LbrSelect::from_bits(LbrSelect::LAYOUT.defined_bits());
                self.select = only(defined.with_call_stack(filters.call_stack).into())?.into();
            }
            LbrRegister::Top => self.top = value as usize % self.entries.len(),
            LbrRegister::Control => {
                let rings = LbrControl::new().with_enable(true).with_os(filters.rings).with_user(filters.rings);
                let classes = if filters.classes { low_bits(7) as u8 } else { 0 };
                self.control = only(rings.with_call_stack(filters.call_stack).with_classes(classes).into())?.into();
            }
            LbrRegister::Depth => {
                let depth = self.stack.depths().find(|&depth| u64::from(depth) == value).ok_or(Refusal::Fault)?;
                self.entries = vec![[0; 3]; depth.into()];
            }
            LbrRegister::Entry { index, column } => self.entries[usize::from(index)][usize::from(column)] = value,
        }
        Ok(())
    }

    fn admits(&self, class: BranchClass, user: bool) -> bool {
        let (filters, control, select) = (self.stack.filters, self.control, self.select);
        if self.stack.is_architectural {
            let in_ring = !filters.rings || if user { control.user() } else { control.os() };
            return in_ring && (!filters.classes || control.classes() & class.control_bit() != 0);
        }
        let as_jump = match class {
            BranchClass::Call if filters.jumps_include_calls => BranchClass::Jump,
            BranchClass::IndirectCall | BranchClass::Return if filters.jumps_include_calls => BranchClass::IndirectJump,
            _ => class,
        };
        let ring_is_out = if user { select.not_user() } else { select.not_os() };
        !ring_is_out && select.not_classes() & (class.select_bit() | as_jump.select_bit()) == 0
    }

    fn encode(&self, branch: Branch, mispredicted: bool) -> [u64; 3] {
        let stack = &self.stack;
        let flag = |place| if mispredicted && stack.mispredict == Some(place) { MISPREDICTED } else { 0 };
        let source = if stack.mispredict == Some(Flag::InSource) { branch.from & !MISPREDICTED } else { branch.from };
        let (source, target) = match stack.target {
            Target::BesideSource => (branch.to << 32 | source & low_bits(32), 0),
            Target::Whole(_) => (source, branch.to),
            Target::UnderCycles(_) => (source, u64::from(CYCLES) << 48 | branch.to & low_bits(48)),
        };
        let branch_type = if stack.has_branch_types { branch.kind.type_code() } else { 0 };
        let info = LbrInfo::new().with_cycles(CYCLES).with_cycles_valid(stack.is_architectural);
        [source | flag(Flag::InSource), target, info.with_branch_type(branch_type).into_bits() | flag(Flag::InInfo)]
    }

    pub fn newest(&mut self) -> &mut [u64; 3] {
        &mut self.entries[self.top]
    }

    pub fn push(&mut self, branch: Branch, mispredicted: bool) {
        match self.stack.is_architectural {
            true => self.entries.rotate_right(1),
            false => self.top = (self.top + 1) % self.entries.len(),
        }
        *self.newest() = self.encode(branch, mispredicted);
    }

    fn pop(&mut self) {
        *self.newest() = [0; 3];
        match self.stack.is_architectural {
            true => self.entries.rotate_left(1),
            false => self.top = (self.top + self.entries.len() - 1) % self.entries.len(),
        }
    }
}

impl Silicon {
    /// Whether branches are being recorded. Only `wrmsr` can make this true.
    #[inline]
    pub fn is_recording(&self) -> bool {
        let is_enabled = |lbr: &LbrState| match lbr.stack.is_architectural {
            true => lbr.control.enable(),
            false => self.debug_control.lbr(),
        };
        self.lbr.as_ref().is_some_and(is_enabled) && !Global::from_bits(self.status).lbr_frozen()
    }

    /// Offers the LBR a branch, taken or not, or an interrupt's delivery as a far branch. Call it after
    /// [`Self::retire`], with the same `live`. `user` is the ring in which the branch ends.
    #[inline]
    pub fn record_branch(&mut self, live: Live, branch: Branch, user: bool) {
        if self.is_recording() {
            self.insert(live, branch, user);
        }
    }

    fn insert(&mut self, live: Live, branch: Branch, user: bool) {
        // Without a live counter, the pipeline has not seen the branch.
        let mispredicted = match live.0 {
            0 => self.pipeline.mispredicts(branch),
            _ => std::mem::take(&mut self.pipeline.mispredicted),
        };
        let Some(lbr) = self.lbr.as_mut().filter(|it| branch.taken && it.admits(branch.kind, user)) else {
            return;
        };
        let keeps_call_stack = lbr.select.call_stack() || lbr.control.call_stack();
        match branch.kind {
            BranchClass::Return if keeps_call_stack => lbr.pop(),
            BranchClass::Call if keeps_call_stack && branch.to == branch.from + CALL_BYTES => {}
            _ => {
                lbr.push(branch, mispredicted);
                self.count(live, Event::LbrInserts, 1);
            }
        }
    }
}
