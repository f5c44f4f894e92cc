//! How a loader finds the image, and the way from its 32-bit entry into long mode.
//!
//! Multiboot and PVH both enter in flat protected mode, without paging and with interrupts off.

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use pmucheck_profiles::msr;

use super::store::{BASE, Store, variable};
use crate::x86::Assembler;
use crate::x86::layout::{self, selector};
use crate::x86::runtime::{RESUME, RUNTIME};

/// What a Multiboot loader leaves in EAX.
pub(super) const MULTIBOOT_LOADER: u32 = 0x2bad_b002;

/// Multiboot 0.6.96, section 3.1. Its address fields have the file loaded flat, since QEMU takes no ELF64 this way.
pub(super) fn multiboot_header(entry: u64) -> Vec<u8> {
    const MAGIC: u32 = 0x1bad_b002;
    const HAS_ADDRESSES: u32 = 1 << 16;
    let (checksum, to_the_end_of_the_file, no_bss) = ((MAGIC + HAS_ADDRESSES).wrapping_neg(), 0, 0);
    let words =
        [MAGIC, HAS_ADDRESSES, checksum, BASE as u32, BASE as u32, to_the_end_of_the_file, no_bss, entry as u32];
    words.map(u32::to_le_bytes).concat()
}

/// XEN_ELFNOTE_PHYS32_ENTRY. Its value has 64 bits, as in Linux, because QEMU reads that many.
pub(super) fn pvh_note(entry: u64) -> Vec<u8> {
    let (name_size, value_size, kind) = (4, 8, 18);
    [&[name_size, value_size, kind].map(u32::to_le_bytes).concat()[..], b"Xen\0", &entry.to_le_bytes()].concat()
}

/// Appends the entry code, which goes on at `main`, and returns its address.
pub(super) fn assemble(store: &mut Store, main: u64) -> u64 {
    let mut pointer = |limit: u16, base: u64| store.append(&[&limit.to_le_bytes()[..], &base.to_le_bytes()].concat());
    let (gdt, idt) = (pointer(layout::GDT_LIMIT, layout::GDT), pointer(layout::IDT_LIMIT, layout::IDT));
    let runtime = store.append(&RUNTIME.image);

    let mut long = Assembler::at(store.next_address());
    long.emit(|a| {
        a.mov(eax, u32::from(selector::KERNEL_DATA))?;
        [ds, es, fs, gs, ss].into_iter().try_for_each(|segment| a.mov(segment, eax))?;
        a.mov(esp, variable::STACK as u32)?;
        a.xor(RESUME, RESUME)?;
        a.mov(eax, u32::from(selector::TSS))?;
        a.ltr(ax)?;
        a.lidt(ptr(idt))?;
        a.jmp(main)
    });
    let long = store.append(&long.into_bytes());

    let protected = protected_mode(runtime, gdt, long).and_then(|mut code| code.assemble(store.next_address()));
    store.append(&protected.expect("the operands are valid"))
}

fn protected_mode(runtime: u64, gdt: u64, long: u64) -> Result<CodeAssembler, IcedError> {
    const LONG_MODE_ACTIVE: u64 = 1 << 10;
    let mut a = CodeAssembler::new(32)?;
    a.cli()?;
    a.cld()?;
    a.mov(dword_ptr(variable::LOADER), eax)?;
    mask_devices(&mut a)?;
    a.mov(esi, runtime as u32)?;
    a.mov(edi, layout::PAGE_TABLES as u32)?;
    a.mov(ecx, RUNTIME.image.len().div_ceil(4) as u32)?;
    a.rep().movsd()?;
    a.lgdt(fword_ptr(gdt))?;
    a.mov(ecx, msr::EFER.0)?;
    a.mov(eax, (layout::EFER & !LONG_MODE_ACTIVE) as u32)?;
    a.xor(edx, edx)?;
    a.wrmsr()?;
    for (register, value) in [(cr4, layout::CR4), (cr3, layout::PAGE_TABLES), (cr0, layout::CR0)] {
        a.mov(eax, value as u32)?;
        a.mov(register, eax)?;
    }
    a.jmp_far(selector::KERNEL_CODE, long as u32)?;
    Ok(a)
}

/// Masks both PICs and the first I/O APIC, through which firmware takes its timer.
fn mask_devices(a: &mut CodeAssembler) -> Result<(), IcedError> {
    const PIC_MASKS: [u32; 2] = [0x21, 0xa1];
    const IO_APIC_SELECT: u64 = 0xfec0_0000;
    const IO_APIC_WINDOW: u64 = 0xfec0_0010;
    const VERSION: u32 = 1;
    const FIRST_ENTRY: u32 = 0x10;
    const MASKED: u32 = 1 << 16;
    a.mov(al, 0xff)?;
    PIC_MASKS.into_iter().try_for_each(|port| a.out(port, al))?;

    a.mov(dword_ptr(IO_APIC_SELECT), VERSION)?;
    a.mov(ecx, dword_ptr(IO_APIC_WINDOW))?;
    // The last entry's number. Where there is no I/O APIC, the writes go nowhere.
    a.shr(ecx, 16)?;
    a.movzx(ecx, cl)?;
    let mut next = a.create_label();
    a.set_label(&mut next)?;
    a.lea(eax, ecx * 2 + FIRST_ENTRY)?;
    a.mov(dword_ptr(IO_APIC_SELECT), eax)?;
    a.mov(dword_ptr(IO_APIC_WINDOW), MASKED)?;
    a.dec(ecx)?;
    a.jns(next)
}
