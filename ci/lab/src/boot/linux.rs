//! Linux's 64-bit boot protocol (Documentation/arch/x86/boot.rst and zero-page.rst), for an unpacked vmlinux.

use std::path::Path;

use anyhow::{Result, ensure};
use linux_loader::bootparam::{boot_e820_entry, boot_params, setup_header};
use vm_memory::ByteValued;

use super::rom::{self, Entry};
use super::{Boot, E820_RAM, LOW_END, Program, Table, memory_map};

const PARAMETERS: u64 = 0x7000;
const PAGE_TABLE: u64 = 0x9000;
const COMMAND_LINE: u64 = 0x2_0000;
const COMMAND_LINE_SIZE: usize = 2048;

pub fn linux(vmlinux: &Path, command_line: &str, initramfs: Vec<u8>, memory: u64, cpus: u8) -> Result<Boot> {
    ensure!(command_line.len() < COMMAND_LINE_SIZE, "the kernel's command line is over {COMMAND_LINE_SIZE} bytes");
    let Program { entry, mut pieces, end, .. } = Program::read(vmlinux, memory)?;
    // The kernel needs room to unpack the archive, and to work afterwards.
    let (size, spare) = (initramfs.len() as u64, 64 << 20);
    ensure!(end + 3 * size + spare < memory, "the kernel and {} MiB of files need more --memory", size >> 20);
    let archive = (memory - size) & !0xfff;

    let header = setup_header {
        boot_flag: 0xaa55,
        header: u32::from_le_bytes(*b"HdrS"),
        version: 0x20c,
        type_of_loader: 0xff,
        ramdisk_image: archive as u32,
        ramdisk_size: size as u32,
        cmd_line_ptr: COMMAND_LINE as u32,
        ..Default::default()
    };
    let ram = memory_map(memory).map(|(addr, size)| boot_e820_entry { addr, size, r#type: E820_RAM });
    let mut parameters = boot_params { hdr: header, e820_entries: ram.len() as u8, ..Default::default() };
    parameters.e820_table[..ram.len()].copy_from_slice(&ram);
    pieces.extend([
        (PARAMETERS, parameters.as_slice().into()),
        (PAGE_TABLE, identity_map().0),
        (COMMAND_LINE, command_line.into()),
        (LOW_END, processor_table(cpus).0),
        (archive, initramfs),
    ]);
    let entry = Entry::Long { address: entry as u32, page_table: PAGE_TABLE as u32, rsi: PARAMETERS as u32 };
    Ok(Boot { rom: rom::assemble(entry)?, pieces })
}

/// Maps the first GiB in large pages.
fn identity_map() -> Table {
    let upper_levels = Table::default().u32(0, PAGE_TABLE + 0x1003).u32(0x1000, PAGE_TABLE + 0x2003);
    (0..512).fold(upper_levels, |table, page| table.u32(0x2000 + 8 * page, (page as u64) << 21 | 0x83))
}

/// The tables of Intel's MultiProcessor Specification 1.4 (chapter 4), with processors alone.
fn processor_table(cpus: u8) -> Table {
    let pointer = Table::default().at(0, b"_MP_").u32(4, LOW_END + 16).at(8, [1, 4]).at(15, [0]).checksum(10);
    let length = 44 + 20 * u16::from(cpus);
    let header =
        Table::default().at(0, b"PCMP").at(4, length.to_le_bytes()).at(6, [4]).at(8, b"pmucheck").at(34, [cpus]);
    let table = (0..cpus).fold(header.u32(36, 0xfee0_0000), |table, cpu| {
        let flags = if cpu == 0 { 3 } else { 1 }; // Enabled, and the first one boots.
        table.at(44 + 20 * usize::from(cpu), [0, cpu, 0x14, flags])
    });
    pointer.at(16, table.at(usize::from(length) - 1, [0]).checksum(7).0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_processor_tables_sum_to_zero_over_their_stated_lengths() {
        let tables = processor_table(2).0;
        let (pointer, table) = tables.split_at(16);
        assert_eq!(table.len(), usize::from(table[4]));
        for part in [pointer, table] {
            assert_eq!(part.iter().map(|&byte| u32::from(byte)).sum::<u32>() % 256, 0);
        }
    }
}
