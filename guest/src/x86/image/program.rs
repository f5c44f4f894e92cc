//! The image's main program: its steps, and the routines that start a payload and shut the machine down.

use iced_x86::Code;
use iced_x86::code_asm::*;
use pmucheck_profiles::registers::Lvtpc;
use pmucheck_profiles::{cpuid, msr};

use super::entry::MULTIBOOT_LOADER;
use super::log;
use super::print::{Printer, Serial, status};
use super::store::{BASE, Store, variable};
use crate::x86::layout::{self, apic, selector};
use crate::x86::protocol::{self, Hypercall};
use crate::x86::runtime::{MISSES, RESUME, slot};
use crate::x86::{Assembler, Payload};

/// Whether a payload ran to its end without a miss. It is false for one that has not run.
#[derive(Clone, Copy, Debug)]
pub struct Passed(pub(super) u64);

/// Texts and payloads are given by their addresses.
pub(super) enum Step {
    Line(u64),
    Words(u64),
    Seal,
    Cpuid { leaf: u32, subleaf: u32 },
    Capabilities,
    Run { reset: u64, payload: u64, slots: u32, passed: Passed },
    When { conditions: Vec<(Passed, bool)>, steps: Vec<Step> },
    ShutDown { reset: u64 },
}

struct Routines {
    print: Printer,
    launch: u64,
    cpuid: u64,
    capabilities: u64,
    observations: u64,
    shut_down: u64,
}

/// Appends the program to `store`, and returns its start.
pub(super) fn assemble(store: &mut Store, serial: Serial, steps: &[Step]) -> u64 {
    /// Lets the routines store their texts below the code.
    const ROOM_FOR_TEXTS: u64 = 0x100;
    let origin = store.next_address() + ROOM_FOR_TEXTS;
    let code = &mut Assembler::at(origin);
    let print = Printer::new(store, code, serial);
    let pause = pause(store, code, &print);
    let routines = Routines {
        launch: launch(code),
        cpuid: cpuid_registers(store, code, &print),
        capabilities: capabilities(store, code, &print),
        observations: observations(code, &print),
        shut_down: shut_down(code, &print),
        print,
    };
    let start = code.labelled(|a| a.mov(qword_ptr(variable::PAUSE), pause as i32));
    routines.print.start(code);
    steps.iter().for_each(|step| step.assemble(code, &routines));

    assert!(store.next_address() <= origin, "the routines' texts fit");
    store.bytes.resize((origin - BASE) as usize, 0);
    store.append(&std::mem::replace(code, Assembler::at(0)).into_bytes());
    start
}

impl Step {
    fn assemble(&self, code: &mut Assembler, routines: &Routines) {
        let mut call = |routine: u64, arguments: &[(AsmRegister32, u64)]| {
            code.emit(|a| {
                arguments.iter().try_for_each(|&(register, value)| a.mov(register, value as u32))?;
                a.call(routine)
            })
        };
        match *self {
            Self::Line(text) => call(routines.print.line, &[(esi, text)]),
            Self::Words(text) => call(routines.print.words, &[(esi, text)]),
            Self::Seal => call(routines.print.seal, &[]),
            Self::Cpuid { leaf, subleaf } => call(routines.cpuid, &[(eax, leaf.into()), (ecx, subleaf.into())]),
            Self::Capabilities => call(routines.capabilities, &[]),
            Self::Run { reset, payload, slots, passed } => {
                call(routines.launch, &[(ebx, reset)]);
                call(routines.launch, &[(ebx, payload)]);
                call(routines.observations, &[(ebx, passed.0), (ebp, slots.into())]);
            }
            Self::ShutDown { reset } => {
                call(routines.launch, &[(ebx, reset)]);
                call(routines.shut_down, &[]);
            }
            Self::When { ref conditions, ref steps } => {
                let test = |&(Passed(flag), wanted): &(Passed, bool)| {
                    code.emit(|a| a.cmp(byte_ptr(flag), u32::from(wanted)));
                    code.branch_forward(Code::Jne_rel32_64)
                };
                let unmet: Vec<_> = conditions.iter().map(test).collect();
                steps.iter().for_each(|step| step.assemble(code, routines));
                unmet.into_iter().for_each(|jump| code.resolve(jump));
            }
        }
    }
}

/// Copies the payload whose list is at RBX into place and runs it. Returns its last record in EAX, and [`MISSES`].
fn launch(code: &mut Assembler) -> u64 {
    let back = code.labelled(|a| {
        a.cli()?;
        a.mov(rsp, qword_ptr(variable::SAVED_STACK))?;
        // A counter may still be running. Its interrupts must leave the observations as the payload judged them.
        a.mov(slot(protocol::HANDLER), 0)?;
        a.mov(slot(protocol::CONTINUATION), 0)?;
        a.mov(ecx, apic::LVT_PERFORMANCE as u32)?;
        a.mov(dword_ptr(rcx), Lvtpc::new().with_masked(true).into_bits())?;
        a.xor(RESUME, RESUME)?;
        a.cld()?;
        a.ret()
    });
    let start = code.labelled(|a| {
        a.mov(qword_ptr(variable::SAVED_STACK), rsp)?;
        a.mov(edi, layout::RESULTS.start as u32)?;
        a.mov(ecx, dword_ptr(rbx))?;
        a.xor(eax, eax)?;
        a.rep().stosq()
    });
    let next_part = code.here();
    code.emit(|a| {
        a.mov(edi, dword_ptr(rbx + 4))?;
        a.mov(esi, dword_ptr(rbx + 8))?;
        a.mov(ecx, dword_ptr(rbx + 12))?;
        a.rep().movsq()?;
        a.add(ebx, 12)?;
        a.cmp(dword_ptr(rbx + 4), 0)?;
        a.jne(next_part)?;

        a.mov(slot(protocol::CONTINUATION), back as i32)?;
        for register in [ebx, edx, esi, edi, ebp, r8d, r9d, r10d, r11d, r12d, r13d, r15d] {
            a.xor(register, register)?;
        }
        // IRETQ also lets NMIs in again, after a payload that ended inside its handler.
        let (stack_segment, code_segment) = (selector::KERNEL_DATA.into(), selector::KERNEL_CODE.into());
        for word in [stack_segment, Payload::START.rsp, layout::RFLAGS, code_segment, Payload::START.rip] {
            a.push(word as i32)?;
        }
        a.iretq()
    });
    start
}

/// After [`launch`]: sets the flag at RBX, and adds the last record, the misses and the first EBP slots.
fn observations(code: &mut Assembler, print: &Printer) -> u64 {
    let start = code.here();
    code.emit(|a| {
        a.mov(edx, eax)?;
        a.xor(eax, Hypercall::End(0).encode())?;
        a.shr(eax, Hypercall::ARGUMENT_BITS)?;
        a.or(eax, MISSES)?;
        a.sete(byte_ptr(rbx))?;
        a.call(print.number)?;
        a.mov(edx, MISSES)?;
        a.call(print.number)?;
        for (count, first) in [(MISSES, layout::CHECKS.start + 8), (ebp, layout::RESULTS.start)] {
            a.mov(r8d, count)?;
            a.mov(r9d, first as u32)?;
            a.call(print.numbers)?;
        }
        a.ret()
    });
    start
}

/// Adds the registers of leaf EAX, subleaf ECX.
fn cpuid_registers(store: &mut Store, code: &mut Assembler, print: &Printer) -> u64 {
    code.labelled(|a| {
        a.cpuid()?;
        [rdx, rcx, rbx, rax].into_iter().try_for_each(|register| a.push(register))?;
        for name in ["eax=0x", " ebx=0x", " ecx=0x", " edx=0x"] {
            a.mov(esi, store.text(name) as u32)?;
            a.call(print.words)?;
            a.pop(rdx)?;
            a.mov(ecx, 8)?;
            a.call(print.digits)?;
        }
        a.mov(al, u32::from(b'\n'))?;
        a.jmp(print.character)
    })
}

/// Adds IA32_PERF_CAPABILITIES if CPUID has it. If it faults all the same, it reads as zero and a case says so.
fn capabilities(store: &mut Store, code: &mut Assembler, print: &Printer) -> u64 {
    let start = code.labelled(|a| {
        a.mov(eax, cpuid::PDCM.id.leaf)?;
        a.cpuid()?;
        a.test(ecx, cpuid::PDCM.mask)
    });
    code.jump_over(Code::Jne_rel32_64, |code| code.emit(|a| a.ret()));
    code.emit(|a| {
        a.mov(esi, store.text(&format!("msr {:#x}: 0x", msr::PERF_CAPABILITIES.0)) as u32)?;
        a.call(print.words)?;
        a.mov(ecx, msr::PERF_CAPABILITIES.0)?;
        a.xor(eax, eax)?;
        a.xor(edx, edx)
    });
    let resume = code.load_forward_address(RESUME);
    code.emit(|a| a.rdmsr());
    code.resolve(resume);
    code.emit(|a| {
        a.xor(RESUME, RESUME)?;
        a.shl(rdx, 32)?;
        a.or(rdx, rax)?;
        a.mov(ecx, 16)?;
        a.call(print.digits)?;
        a.mov(al, u32::from(b' '))?;
        a.jmp(print.character)
    });
    start
}

/// Stands in for a host step, inside a payload. It changes only scratch registers.
fn pause(store: &mut Store, code: &mut Assembler, print: &Printer) -> u64 {
    let start = code.labelled(|a| {
        a.mov(esi, store.text(&format!("{}\r\n", log::PAUSED)) as u32)?;
        a.call(print.line)
    });
    print.wait_for(code, status::RECEIVED);
    code.emit(|a| a.ret());
    start
}

/// Powers a virtual machine off. Anything else halts: a reset would boot the image again.
fn shut_down(code: &mut Assembler, print: &Printer) -> u64 {
    /// ACPI's sleep state 5 on the boards of QEMU (two, by its firmware), VirtualBox and Cloud Hypervisor.
    const POWER_OFF: [(u32, u32); 3] = [(0x604, 0x2000), (0xb004, 0x2000), (0x4004, 0x3400)];
    const CLOUD_HYPERVISOR: (u32, u32) = (0x600, 0x34);
    /// The keyboard controller's reset, on which Firecracker exits.
    const RESET: (u32, u32) = (0x64, 0xfe);
    let start = code.here();
    print.wait_for(code, status::ALL_SENT);
    code.emit(|a| {
        a.mov(eax, cpuid::HYPERVISOR.id.leaf)?;
        a.cpuid()?;
        a.test(ecx, cpuid::HYPERVISOR.mask)
    });
    code.jump_over(Code::Je_rel32_64, |code| {
        let select =
            |a: &mut CodeAssembler, (port, value): (u32, u32)| a.mov(edx, port).and_then(|()| a.mov(eax, value));
        code.emit(|a| {
            POWER_OFF.into_iter().try_for_each(|write| select(a, write).and_then(|()| a.out(dx, ax)))?;
            a.cmp(dword_ptr(variable::LOADER), MULTIBOOT_LOADER)
        });
        code.jump_over(Code::Je_rel32_64, |code| {
            code.emit(|a| {
                [CLOUD_HYPERVISOR, RESET].into_iter().try_for_each(|it| select(a, it).and_then(|()| a.out(dx, al)))
            })
        });
    });
    let halt = code.here();
    code.emit(|a| a.hlt().and_then(|()| a.jmp(halt)));
    start
}
