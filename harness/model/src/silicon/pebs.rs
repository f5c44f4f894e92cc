//! PEBS: an overflow arms its counter, and the next event makes the CPU write a record and reload the counter.
//!
//! From format 4 every record is the basic group alone, whatever MSR_PEBS_DATA_CFG asks for.

use pmucheck_profiles::pebs::{Pebs, RecordHeader, area, machine_state};
use pmucheck_profiles::registers::Global;

use super::{Silicon, counter_at, slots};

/// Memory by linear address, in aligned 64-bit words. `None` is an access that faults or exits.
pub trait LinearMemory {
    fn load(&mut self, address: u64) -> Option<u64>;
    fn store(&mut self, address: u64, value: u64) -> Option<()>;
}

/// The CPU after the instruction whose event made a record due.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuState {
    /// In the order in which instructions encode them.
    pub general: [u64; 16],
    pub flags: u64,
    pub next_ip: u64,
    pub eventing_ip: u64,
    pub time_stamp: u64,
}

impl Silicon {
    /// Whether [`Self::write_pebs`] must run before the next instruction.
    #[inline]
    pub fn pebs_due(&self) -> bool {
        self.pebs.due != 0 && self.pebs.due & self.globally_enabled() != 0
    }

    /// The PEBS assist, which may ask for an interrupt. After `None` the record is still due, and the index unmoved.
    pub fn write_pebs(&mut self, memory: &mut dyn LinearMemory, cpu: &CpuState) -> Option<()> {
        let (pebs, due) = (self.rules.pebs?, self.pebs.due & self.globally_enabled());
        let mut field = |offset| memory.load(self.pebs.area.wrapping_add(offset));
        let (index, maximum, threshold) = (field(area::INDEX)?, field(area::MAXIMUM)?, field(area::THRESHOLD)?);
        let reloads: Vec<_> = slots(due).map(|slot| field(pebs.reload_at(counter_at(slot)))).collect::<Option<_>>()?;
        // An assist whose record does not fit is skipped altogether.
        let Some(next) = index.checked_add(pebs.record_size).filter(|&next| next <= maximum) else {
            self.pebs.disarm(due);
            return Some(());
        };
        for (address, word) in (index..).step_by(8).zip(self.pebs_record(&pebs, due, cpu)) {
            memory.store(address, word)?;
        }
        memory.store(self.pebs.area.wrapping_add(area::INDEX), next)?;

        self.pebs.disarm(due);
        self.status &= !due;
        for (slot, reload) in slots(due).zip(reloads) {
            self.units[slot].value = reload & self.rules.maximum[slot / 32];
        }
        if next >= threshold {
            self.status |= Global::new().with_ds_buffer_overflow(true).into_bits();
        }
        if next >= threshold || slots(due).any(|slot| self.units[slot].program.interrupt) {
            self.raise_pmi();
        }
        Some(())
    }

    fn pebs_record(&self, pebs: &Pebs, due: u64, cpu: &CpuState) -> Vec<u64> {
        let mut words = vec![0; pebs.record_size as usize / 8];
        let mut put = |offset: u64, word| words[offset as usize / 8] = word;
        if pebs.has_machine_state() {
            let is_trap = self.pmu.capabilities.is_some_and(|capabilities| capabilities.pebs_trap());
            put(machine_state::FLAGS, cpu.flags);
            put(machine_state::IP, if is_trap { cpu.next_ip } else { cpu.eventing_ip });
            (0..).zip(cpu.general).for_each(|(number, value)| put(machine_state::register(number), value));
        } else {
            let is_timed = self.pmu.capabilities.is_some_and(|capabilities| capabilities.pebs_timing());
            let latency = if is_timed { self.pebs.retire_latency } else { 0 };
            put(0, RecordHeader::new().with_size(pebs.record_size as u16).with_retire_latency(latency).into());
        }
        put(pebs.counters_at, if pebs.format < 3 { self.status } else { due });
        pebs.eventing_ip_at.inspect(|&offset| put(offset, cpu.eventing_ip));
        pebs.time_stamp_at.inspect(|&offset| put(offset, cpu.time_stamp));
        words
    }
}
