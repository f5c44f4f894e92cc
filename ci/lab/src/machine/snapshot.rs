//! Machines that have booted, kept in the cache so that the next run starts where init asks for its job.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::cpu::Cpu;
use crate::bochs::Access;
use crate::cache::{self, Cache};

const PREFIX: &str = "boot";
/// Each takes about 100 MB.
const KEPT: usize = 16;

/// What a boot did to the parts of the machine that Bochs does not save.
///
/// Playing it back brings a new PMU to the same state. It also proves that the PMU, which may have been rebuilt
/// since, would have told the kernel the same.
#[derive(Default, Hash, Serialize, Deserialize)]
pub struct Journal {
    pub accesses: Vec<MsrAccess>,
    pub console: Vec<u8>,
}

#[derive(Hash, Serialize, Deserialize)]
pub struct MsrAccess {
    pub cpu: u8,
    pub index: u32,
    pub is_write: bool,
    pub value: u64,
    pub outcome: Access,
}

impl Journal {
    /// Returns whether every access comes out as it did.
    fn play_back(&self, cpus: &mut [Cpu]) -> bool {
        self.accesses.iter().all(|access| {
            let (cpu, mut value) = (&mut cpus[usize::from(access.cpu)], access.value);
            let outcome =
                if access.is_write { cpu.wrmsr(access.index, value) } else { cpu.rdmsr(access.index, &mut value) };
            (outcome, value) == (access.outcome, access.value)
        })
    }
}

pub struct Snapshot {
    pub folder: PathBuf,
    pub memory: File,
    pub cpus: Vec<Cpu>,
    pub console: Vec<u8>,
}

/// The snapshots of one kernel on one machine.
pub struct Snapshots {
    cache: Cache,
    key: String,
}

impl Snapshots {
    /// `inputs` must cover everything that a boot depends on, apart from the PMU's registers.
    pub fn of(cache: &Cache, inputs: impl std::hash::Hash) -> Self {
        Self { cache: cache.clone(), key: cache::key(PREFIX, inputs) }
    }

    /// One that `cpus`, fresh from reset, could have led to.
    pub fn find(&self, cpus: &[Cpu]) -> Option<Snapshot> {
        self.cache.entries(&self.key).into_iter().find_map(|folder| {
            let journal: Journal = serde_json::from_slice(&fs::read(folder.join("journal.json")).ok()?).ok()?;
            let mut cpus = cpus.to_vec();
            if !journal.play_back(&mut cpus) {
                return None;
            }
            let memory = File::open(folder.join("memory.raw")).ok()?;
            Cache::touch(&folder);
            Some(Snapshot { folder, memory, cpus, console: journal.console })
        })
    }

    /// `save_the_rest` writes the state of Bochs into a folder.
    pub fn save(
        &self,
        journal: &Journal,
        memory: &[u8],
        save_the_rest: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        self.cache.trim(PREFIX, KEPT - 1);
        self.cache.entry(&cache::key(&self.key, journal), |folder| {
            fs::write(folder.join("journal.json"), serde_json::to_vec(journal)?)?;
            let file = File::create(folder.join("memory.raw"))?;
            file.set_len(memory.len() as u64)?;
            const BLANK: &[u8] = &[0; 1 << 14];
            for (index, block) in memory.chunks(BLANK.len()).enumerate().filter(|(_, block)| *block != BLANK) {
                file.write_all_at(block, (index * BLANK.len()) as u64)?;
            }
            save_the_rest(folder)
        })?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use pmucheck_profiles::{Profile, msr};

    use super::*;

    #[test]
    fn a_snapshot_suits_only_a_pmu_that_answers_the_same() {
        let folder = tempfile::tempdir().unwrap();
        let snapshots = Snapshots::of(&Cache::open(Some(folder.path())).unwrap(), ());
        let eighth_counter =
            MsrAccess { cpu: 0, index: msr::PMC.at(7).0, is_write: true, value: 5, outcome: Access::Done };
        let journal = Journal { accesses: vec![eighth_counter], console: Vec::new() };
        snapshots.save(&journal, b"memory", |_| Ok(())).unwrap();

        let find = |profile| snapshots.find(&[Cpu::new(Profile::load(profile).unwrap().x86().unwrap(), false)]);
        assert!(find("penryn").is_none());
        let snapshot = find("all-events").unwrap();
        assert_eq!(snapshot.cpus[0].silicon.rdpmc(7), Some(5));
        assert_eq!(std::io::read_to_string(snapshot.memory).unwrap(), "memory");
    }
}
