//! Puts a kernel or a boot image in memory, and starts it from a ROM of our own. No BIOS or boot loader runs.

mod image;
mod linux;
mod rom;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use image::image;
pub use linux::linux;
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, FileKind, ReadCache, elf};

/// Where low memory ends, and where the rest starts.
const LOW_END: u64 = 0x9_fc00;
const HIGH_START: u64 = 0x10_0000;
const E820_RAM: u32 = 1;

/// The machine at power-on.
pub struct Boot {
    pub rom: Vec<u8>,
    pub pieces: Vec<(u64, Vec<u8>)>,
}

/// The usable memory of a machine with `size` bytes, as starts and lengths.
fn memory_map(size: u64) -> [(u64, u64); 2] {
    [(0, LOW_END), (HIGH_START, size - HIGH_START)]
}

/// The loadable part of an ELF file, at its physical addresses.
struct Program {
    entry: u64,
    pieces: Vec<(u64, Vec<u8>)>,
    end: u64,
    /// The entry point that a PVH note gives.
    pvh_entry: Option<u32>,
}

impl Program {
    fn read(path: &Path, memory: u64) -> Result<Self> {
        let read = || {
            let (file, cache) =
                (File::open(path).map_err(pmucheck_profiles::Error::from)?, ReadCache::new(File::open(path)?));
            match FileKind::parse(&cache) {
                Ok(FileKind::Elf32) => Self::parse::<elf::FileHeader32<Endianness>>(&file, &cache, memory),
                _ => Self::parse::<elf::FileHeader64<Endianness>>(&file, &cache, memory),
            }
        };
        read().with_context(|| format!("cannot load {}", path.display()))
    }

    fn parse<Elf: FileHeader<Endian = Endianness>>(file: &File, cache: &ReadCache<File>, memory: u64) -> Result<Self> {
        const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;
        let (header, endian) = (Elf::parse(cache).ok().context("it is not an ELF file")?, Endianness::Little);
        ensure!(matches!(header.e_machine(endian), elf::EM_X86_64 | elf::EM_386), "it is not for x86");
        let mut program = Self { entry: header.e_entry(endian).into(), pieces: Vec::new(), end: 0, pvh_entry: None };
        for segment in header.program_headers(endian, cache)? {
            for note in segment.notes(endian, cache)?.into_iter().flatten().flatten() {
                if note.name() == b"Xen" && note.n_type(endian).0 == XEN_ELFNOTE_PHYS32_ENTRY {
                    program.pvh_entry = note.desc().first_chunk().copied().map(u32::from_le_bytes);
                }
            }
            if segment.p_type(endian) == elf::PT_LOAD {
                let (address, (offset, length)) = (segment.p_paddr(endian).into(), segment.file_range(endian));
                let end = u64::saturating_add(address, length.max(segment.p_memsz(endian).into()));
                ensure!(end <= memory, "it reaches {end:#x}, beyond the memory that --memory gives");
                let mut bytes = vec![0; length as usize];
                file.read_exact_at(&mut bytes, offset).context("it is cut short")?;
                program.pieces.push((address, bytes));
                program.end = program.end.max(end);
            }
        }
        Ok(program)
    }
}

/// A firmware structure under construction.
#[derive(Default)]
struct Table(Vec<u8>);

impl Table {
    /// Puts `bytes` at `offset`. Gaps hold zero.
    fn at(mut self, offset: usize, bytes: impl AsRef<[u8]>) -> Self {
        let (bytes, length) = (bytes.as_ref(), self.0.len());
        self.0.resize(length.max(offset + bytes.len()), 0);
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    fn u32(self, offset: usize, value: u64) -> Self {
        self.at(offset, (value as u32).to_le_bytes())
    }

    /// Sets the byte at `offset` so that all bytes sum to zero.
    fn checksum(self, offset: usize) -> Self {
        let sum = self.0.iter().fold(0u8, |sum, &byte| sum.wrapping_sub(byte));
        self.at(offset, [sum])
    }
}
