//! Taken branches whose addresses are known.

use iced_x86::Code;
use iced_x86::code_asm::*;
use pmucheck_guest::x86::layout::selector;
use pmucheck_guest::x86::{Forward, Guest};
pub use pmucheck_profiles::lbr::BranchClass;

#[derive(Clone, Copy, Debug)]
pub struct Taken {
    pub class: BranchClass,
    pub source: u64,
    pub target: u64,
}

/// Takes one branch of `class` and no other. A far one needs ring 0.
pub fn take(g: &mut Guest, class: BranchClass) -> Taken {
    let relative = |g: &mut Guest, code| (g.here(), g.assembler().branch_forward(code));
    let (source, target) = match class {
        BranchClass::Conditional => {
            not_taken(g);
            relative(g, Code::Je_rel32_64)
        }
        BranchClass::Jump => relative(g, Code::Jmp_rel32_64),
        BranchClass::Call => relative(g, Code::Call_rel32_64),
        BranchClass::IndirectJump => through_rax(g, |_| Ok(()), |a| a.jmp(rax)),
        BranchClass::IndirectCall => through_rax(g, |_| Ok(()), |a| a.call(rax)),
        BranchClass::Return => through_rax(g, |a| a.push(rax), |a| a.ret()),
        BranchClass::Far => through_rax(g, push_interrupt_frame, |a| a.iretq()),
    };
    // So that the target differs from the next instruction, which also keeps a call from having zero length.
    g.asm(|a| a.ud2());
    g.assembler().resolve(target);
    let taken = Taken { class, source, target: g.here() };
    if matches!(class, BranchClass::Call | BranchClass::IndirectCall) {
        g.asm(|a| a.pop(rax));
    }
    taken
}

/// A conditional branch that is not taken. It leaves the zero flag set.
pub fn not_taken(g: &mut Guest) {
    let next = g.here();
    g.asm(|a| {
        a.xor(eax, eax)?;
        a.jne(next)?;
        a.nop()
    });
}

pub fn take_each(g: &mut Guest, classes: impl IntoIterator<Item = BranchClass>) -> Vec<Taken> {
    classes.into_iter().map(|class| take(g, class)).collect()
}

pub fn jumps(g: &mut Guest, count: u8) -> Vec<Taken> {
    take_each(g, (0..count).map(|_| BranchClass::Jump))
}

/// Runs `body` that many times, and returns the branch that is taken between two passes.
pub fn repeat(g: &mut Guest, passes: u32, body: impl FnOnce(&mut Guest)) -> Taken {
    g.asm(|a| a.mov(r9d, passes));
    let target = g.here();
    body(g);
    // The NOP keeps the branch from being fused.
    g.asm(|a| a.dec(r9d).and_then(|()| a.nop()));
    let source = g.here();
    g.asm(|a| a.jne(target));
    Taken { class: BranchClass::Conditional, source, target }
}

type Code64 = fn(&mut CodeAssembler) -> Result<(), IcedError>;

fn through_rax(g: &mut Guest, prepare: Code64, branch: Code64) -> (u64, Forward) {
    let target = g.assembler().load_forward_address(eax);
    g.asm(prepare);
    let source = g.here();
    g.asm(branch);
    (source, target)
}

fn push_interrupt_frame(a: &mut CodeAssembler) -> Result<(), IcedError> {
    a.mov(rcx, rsp)?;
    a.push(i32::from(selector::KERNEL_DATA))?;
    a.push(rcx)?;
    a.pushfq()?;
    a.push(i32::from(selector::KERNEL_CODE))?;
    a.push(rax)
}
