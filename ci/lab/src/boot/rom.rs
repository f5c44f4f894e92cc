//! The firmware: from the reset vector straight to an entry point.

use iced_x86::code_asm::*;
use iced_x86::{Code, IcedError, Instruction};

use super::Table;

/// The ROM is seen below 1 MiB as well as below 4 GiB.
const BASE: u64 = 0xf_0000;
const CODE_16: u64 = 0x000;
const CODE_32: u64 = 0x100;
const GDT: u64 = 0x200;
const GDT_POINTER: u64 = 0x240;
const RESET_VECTOR: u64 = 0xfff0;

/// Linux's boot protocol fixes the selectors of the last two.
const DESCRIPTORS: [u64; 4] = [0, 0x00cf_9b00_0000_ffff, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
const SELECTOR_32: u16 = 0x08;
const SELECTOR_64: u16 = 0x10;
const SELECTOR_DATA: u32 = 0x18;

const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
const EFER: u32 = 0xc000_0080;

pub enum Entry {
    /// Protected mode without paging.
    Flat {
        address: u32,
        eax: u32,
        ebx: u32,
    },
    Long {
        address: u32,
        page_table: u32,
        rsi: u32,
    },
}

pub fn assemble(entry: Entry) -> Result<Vec<u8>, IcedError> {
    let mut reset = CodeAssembler::new(16)?;
    reset.jmp_far((BASE >> 4) as u16, CODE_16 as u32)?;

    let mut real = CodeAssembler::new(16)?;
    real.lgdt(fword_ptr(GDT_POINTER).cs())?;
    real.mov(eax, 0x11)?; // Protection and the caches on.
    real.mov(cr0, eax)?;
    real.add_instruction(Instruction::with_far_branch(Code::Jmp_ptr1632, SELECTOR_32, (BASE + CODE_32) as u32)?)?;

    let mut flat = CodeAssembler::new(32)?;
    flat.mov(eax, SELECTOR_DATA)?;
    for segment in [ds, es, fs, gs, ss] {
        flat.mov(segment, eax)?;
    }
    write_msr(&mut flat, MTRR_DEFAULT_TYPE, 0x806)?; // All memory is write-back.
    match entry {
        Entry::Flat { address, eax: magic, ebx: information } => {
            flat.mov(eax, magic)?;
            flat.mov(ebx, information)?;
            flat.jmp_far(SELECTOR_32, address)?;
        }
        Entry::Long { address, page_table, rsi: parameters } => {
            write_msr(&mut flat, EFER, 0x100)?;
            for (register, value) in [(cr4, 0x20), (cr3, page_table), (cr0, 0x8000_0011)] {
                flat.mov(eax, value)?;
                flat.mov(register, eax)?;
            }
            flat.mov(esi, parameters)?;
            flat.jmp_far(SELECTOR_64, address)?;
        }
    }

    let rom = Table::default()
        .at(CODE_16 as usize, real.assemble(CODE_16)?)
        .at(CODE_32 as usize, flat.assemble(BASE + CODE_32)?)
        .at(GDT as usize, DESCRIPTORS.map(u64::to_le_bytes).concat())
        .at(GDT_POINTER as usize, (size_of_val(&DESCRIPTORS) as u16 - 1).to_le_bytes())
        .u32(GDT_POINTER as usize + 2, BASE + GDT)
        .at(RESET_VECTOR as usize, reset.assemble(RESET_VECTOR)?)
        .at(0xffff, [0]);
    Ok(rom.0)
}

fn write_msr(code: &mut CodeAssembler, msr: u32, value: u32) -> Result<(), IcedError> {
    code.mov(ecx, msr)?;
    code.mov(eax, value)?;
    code.xor(edx, edx)?;
    code.wrmsr()
}
