//! PEBS in a guest. Unlike KVM's, it samples the instructions that the hypervisor emulates.

use super::Vpmu;
use crate::memory::Memory;
use crate::silicon::{CpuState, LinearMemory};

impl Vpmu {
    /// A record for a debug store outside the guest's memory is dropped.
    pub fn sample(&mut self, memory: &mut Memory, cpu: CpuState) {
        if self.silicon.write_pebs(memory, &cpu).is_none() {
            self.silicon.pebs.disarm(u64::MAX);
        }
    }
}

impl LinearMemory for Memory {
    fn load(&mut self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_le_bytes)
    }

    fn store(&mut self, address: u64, value: u64) -> Option<()> {
        self.get_mut(address, 8).map(|bytes| bytes.copy_from_slice(&value.to_le_bytes()))
    }
}
