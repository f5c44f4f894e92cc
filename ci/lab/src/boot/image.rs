//! An ELF image that starts by PVH or by Multiboot, on the bare machine.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use linux_loader::start_info::{hvm_memmap_table_entry, hvm_start_info};
use vm_memory::ByteValued;

use super::rom::{self, Entry};
use super::{Boot, E820_RAM, HIGH_START, LOW_END, Program, Table, memory_map};

const INFORMATION: u64 = 0x600;

pub fn image(path: &Path, memory: u64) -> Result<Boot> {
    let Program { entry, mut pieces, pvh_entry, .. } = Program::read(path, memory)?;
    let (address, magic, information) = match pvh_entry {
        Some(address) => (address, 0, start_info(memory)),
        None => {
            let mut start = Vec::new();
            File::open(path)?.take(8192).read_to_end(&mut start)?;
            ensure!(has_multiboot_header(&start), "{} has neither a PVH note nor a Multiboot header", path.display());
            let sizes = Table::default().u32(0, 1).u32(4, LOW_END >> 10).u32(8, (memory - HIGH_START) >> 10);
            (entry as u32, 0x2bad_b002, sizes.0)
        }
    };
    pieces.insert(0, (INFORMATION, information));
    Ok(Boot { rom: rom::assemble(Entry::Flat { address, eax: magic, ebx: INFORMATION as u32 })?, pieces })
}

/// Version 1 of Xen's `hvm_start_info`, followed by its memory map.
fn start_info(memory: u64) -> Vec<u8> {
    let ram =
        memory_map(memory).map(|(addr, size)| hvm_memmap_table_entry { addr, size, type_: E820_RAM, reserved: 0 });
    let info = hvm_start_info {
        magic: 0x336e_c578,
        version: 1,
        memmap_paddr: INFORMATION + size_of::<hvm_start_info>() as u64,
        memmap_entries: ram.len() as u32,
        ..Default::default()
    };
    info.as_slice().iter().chain(ram.iter().flat_map(ByteValued::as_slice)).copied().collect()
}

fn has_multiboot_header(start: &[u8]) -> bool {
    let words: Vec<u32> = start.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    words
        .windows(3)
        .any(|header| header[0] == 0x1bad_b002 && header[0].wrapping_add(header[1]).wrapping_add(header[2]) == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_multiboot_header_needs_its_checksum() {
        let header = |checksum: u32| [0, 0x1bad_b002, 3, checksum].map(u32::to_le_bytes).concat();
        assert!(has_multiboot_header(&header(0xe452_4ffb)));
        assert!(!has_multiboot_header(&header(0)));
    }

    #[test]
    fn a_file_that_is_no_image_is_refused_by_name() {
        let error = image(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")), 1 << 28).err().unwrap();
        assert!(format!("{error:#}").ends_with("Cargo.toml: it is not an ELF file"));
    }
}
