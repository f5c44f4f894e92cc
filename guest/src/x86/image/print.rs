//! The image's routines that write to the serial port. [`super::log`] reads what they write.

use iced_x86::Code;
use iced_x86::code_asm::*;

use super::log;
use super::store::Store;
use super::store::variable::{CHECKSUM, COLUMN, UART_DEPTH, UART_ROOM};
use crate::x86::Assembler;

/// A 16550-style UART in I/O space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Serial {
    pub port: u16,
    /// It must divide [`Self::FASTEST`].
    pub baud: u32,
}

impl Serial {
    pub const COM_PORTS: [u16; 4] = [0x3f8, 0x2f8, 0x3e8, 0x2e8];
    pub const FASTEST: u32 = 115_200;
    pub const COM1: Self = Self { port: Self::COM_PORTS[0], baud: Self::FASTEST };
}

mod uart {
    pub const DATA: u16 = 0;
    pub const INTERRUPTS: u16 = 1;
    pub const FIFO: u16 = 2;
    pub const LINE_CONTROL: u16 = 3;
    pub const MODEM_CONTROL: u16 = 4;
    pub const LINE_STATUS: u16 = 5;
}

/// The bits of the UART's line status.
pub(super) mod status {
    pub const RECEIVED: u32 = 0x01;
    pub const EMPTY: u32 = 0x20;
    pub const ALL_SENT: u32 = 0x40;
}

/// The routines' addresses. Each may change RAX, RCX, RDX and RSI.
pub(super) struct Printer {
    serial: Serial,
    /// Sends the text at RSI as it is.
    pub line: u64,
    /// Adds the character in AL to the record, and keeps RCX, RDX and RSI.
    pub character: u64,
    /// Adds the text at RSI to the record.
    pub words: u64,
    /// Adds the low ECX digits of RDX, and keeps RSI.
    pub digits: u64,
    /// Adds RDX as a word of its own.
    pub number: u64,
    /// Adds the R8 numbers at R9, a run of equal ones as one word. It also changes R8 to R10.
    pub numbers: u64,
    /// Ends the record with the checksum.
    pub seal: u64,
}

impl Printer {
    pub fn new(store: &mut Store, code: &mut Assembler, serial: Serial) -> Self {
        let send = send(code, serial);
        let line = each_character(code, send);
        let character = character(code, send, line, store.text(log::TAG));
        let digits = digits(code, character, store.text("0123456789abcdef"));
        let (shortest, gap) = (shortest(code, digits), gap(code, character));
        let number = code.labelled(|a| a.call(shortest).and_then(|()| a.jmp(gap)));
        Self {
            serial,
            words: each_character(code, character),
            numbers: numbers(code, character, shortest, gap),
            seal: seal(code, character, digits),
            line,
            character,
            digits,
            number,
        }
    }

    /// Sets the UART to eight bits without parity or interrupts, with its FIFO if it has one.
    pub fn start(&self, code: &mut Assembler) {
        const DIVISOR_ACCESS: u8 = 0x80;
        const EIGHT_BITS: u8 = 0x03;
        const ENABLE_AND_CLEAR: u8 = 0xc7;
        const HAS_FIFO: u32 = 0xc0;
        const DTR_AND_RTS: u8 = 0x03;
        let [low, high, ..] = (Serial::FASTEST / self.serial.baud).to_le_bytes();
        let settings = [
            (uart::LINE_CONTROL, DIVISOR_ACCESS),
            (uart::DATA, low),
            (uart::INTERRUPTS, high),
            (uart::LINE_CONTROL, EIGHT_BITS),
            (uart::INTERRUPTS, 0),
            (uart::MODEM_CONTROL, DTR_AND_RTS),
            (uart::FIFO, ENABLE_AND_CLEAR),
        ];
        code.emit(|a| {
            for (register, value) in settings {
                a.mov(edx, u32::from(self.serial.port + register))?;
                a.mov(al, u32::from(value))?;
                a.out(dx, al)?;
            }
            a.mov(dword_ptr(CHECKSUM), log::CHECKSUM_START)?;
            a.mov(dword_ptr(UART_DEPTH), 1)?;
            a.in_(al, dx)?;
            a.not(al)?;
            a.test(al, HAS_FIFO)
        });
        code.jump_over(Code::Jne_rel32_64, |code| code.emit(|a| a.mov(dword_ptr(UART_DEPTH), 16)));
    }

    pub fn wait_for(&self, code: &mut Assembler, bit: u32) {
        wait_for(code, self.serial, bit);
    }
}

fn wait_for(code: &mut Assembler, serial: Serial, bit: u32) {
    let again = code.here();
    code.emit(|a| {
        a.mov(edx, u32::from(serial.port + uart::LINE_STATUS))?;
        a.in_(al, dx)?;
        a.test(al, bit)?;
        a.je(again)
    });
}

/// Sends AL and keeps all registers. Under a VMM each look at the status is an exit, so it looks once for a FIFO-full.
fn send(code: &mut Assembler, serial: Serial) -> u64 {
    let start = code.labelled(|a| {
        a.push(rdx)?;
        a.cmp(dword_ptr(UART_ROOM), 0)
    });
    code.jump_over(Code::Jne_rel32_64, |code| {
        code.emit(|a| a.push(rax));
        wait_for(code, serial, status::EMPTY);
        code.emit(|a| {
            a.mov(eax, dword_ptr(UART_DEPTH))?;
            a.mov(dword_ptr(UART_ROOM), eax)?;
            a.pop(rax)
        });
    });
    code.emit(|a| {
        a.dec(dword_ptr(UART_ROOM))?;
        a.mov(edx, u32::from(serial.port + uart::DATA))?;
        a.out(dx, al)?;
        a.pop(rdx)?;
        a.ret()
    });
    start
}

/// Calls `routine` for each character of the text at RSI.
fn each_character(code: &mut Assembler, routine: u64) -> u64 {
    let next = code.labelled(|a| a.call(routine));
    code.labelled(|a| {
        a.lodsb()?;
        a.test(al, al)?;
        a.jne(next)?;
        a.ret()
    })
}

fn character(code: &mut Assembler, send: u64, line: u64, tag: u64) -> u64 {
    let start = code.labelled(|a| {
        a.movzx(eax, al)?;
        a.cmp(dword_ptr(COLUMN), 0)
    });
    code.jump_over(Code::Jne_rel32_64, |code| {
        code.emit(|a| {
            a.push(rax)?;
            a.push(rsi)?;
            a.mov(esi, tag as u32)?;
            a.call(line)?;
            a.pop(rsi)?;
            a.pop(rax)
        })
    });
    code.emit(|a| a.cmp(al, u32::from(b'\n')));
    let within_line = code.branch_forward(Code::Jne_rel32_64);
    code.emit(|a| {
        for byte in *b"\r\n" {
            a.mov(al, u32::from(byte))?;
            a.call(send)?;
        }
        a.mov(dword_ptr(COLUMN), 0)?;
        a.mov(al, u32::from(b' '))
    });
    let sent = code.branch_forward(Code::Jmp_rel32_64);
    code.resolve(within_line);
    code.emit(|a| a.call(send).and_then(|()| a.inc(dword_ptr(COLUMN))));
    code.resolve(sent);
    code.emit(|a| {
        a.xor(eax, dword_ptr(CHECKSUM))?;
        a.imul_3(eax, eax, log::CHECKSUM_FACTOR)?;
        a.mov(dword_ptr(CHECKSUM), eax)?;
        a.ret()
    });
    start
}

fn digits(code: &mut Assembler, character: u64, alphabet: u64) -> u64 {
    let start = code.labelled(|a| a.shl(ecx, 2));
    let next = code.here();
    code.emit(|a| {
        a.sub(ecx, 4)?;
        a.mov(rax, rdx)?;
        a.shr(rax, cl)?;
        a.and(eax, 0xf)?;
        a.mov(al, byte_ptr(rax + alphabet as u32))?;
        a.call(character)?;
        a.test(ecx, ecx)?;
        a.jne(next)?;
        a.ret()
    });
    start
}

/// Adds RDX without leading zeros.
fn shortest(code: &mut Assembler, digits: u64) -> u64 {
    code.labelled(|a| {
        a.mov(rcx, rdx)?;
        a.or(rcx, 1)?;
        a.bsr(rcx, rcx)?;
        a.shr(ecx, 2)?;
        a.inc(ecx)?;
        a.jmp(digits)
    })
}

/// Ends a word, and the line too if it is full.
fn gap(code: &mut Assembler, character: u64) -> u64 {
    const FULL: u32 = 72;
    code.labelled(|a| {
        a.mov(al, u32::from(b' '))?;
        a.cmp(dword_ptr(COLUMN), FULL)?;
        a.jb(character)?;
        a.mov(al, u32::from(b'\n'))?;
        a.jmp(character)
    })
}

fn numbers(code: &mut Assembler, character: u64, shortest: u64, gap: u64) -> u64 {
    let (left, at, equal) = (r8d, r9, r10d);
    let start = code.labelled(|a| a.test(left, left));
    code.jump_over(Code::Jne_rel32_64, |code| code.emit(|a| a.ret()));
    code.emit(|a| a.mov(rdx, qword_ptr(at)).and_then(|()| a.xor(equal, equal)));
    let same = code.labelled(|a| {
        a.inc(equal)?;
        a.add(at, 8)?;
        a.dec(left)
    });
    code.jump_over(Code::Je_rel32_64, |code| code.emit(|a| a.cmp(rdx, qword_ptr(at)).and_then(|()| a.je(same))));
    code.emit(|a| a.call(shortest).and_then(|()| a.cmp(equal, 1)));
    code.jump_over(Code::Je_rel32_64, |code| {
        code.emit(|a| {
            a.mov(al, u32::from(log::TIMES))?;
            a.call(character)?;
            a.mov(edx, equal)?;
            a.call(shortest)
        })
    });
    code.emit(|a| a.call(gap).and_then(|()| a.jmp(start)));
    start
}

fn seal(code: &mut Assembler, character: u64, digits: u64) -> u64 {
    code.labelled(|a| {
        a.mov(edx, dword_ptr(CHECKSUM))?;
        a.mov(al, u32::from(log::SEAL))?;
        a.call(character)?;
        a.mov(ecx, 8)?;
        a.call(digits)?;
        a.mov(al, u32::from(b'\n'))?;
        a.call(character)?;
        // The seal is no part of what is summed.
        a.mov(dword_ptr(CHECKSUM), edx)?;
        a.ret()
    })
}
