//! Recognizes places by their machine code: where threads begin, where signal handlers return to,
//! what follows a call, and where an unwind table lags behind the code.

use std::ops::Range;

use super::abi::INSTRUCTION;
use super::code::{read, read_before, straight_line, straight_line_end};
use super::instruction::Instruction;
use super::operation::{Operation, Word};
use super::registers::{FP, LR, SP};
use super::step::Step;
use crate::arch::common::{Flow, Landmark, MachineCode};

/// `mov x8, #139` and `svc #0`, which call `rt_sigreturn`.
const SIGRETURN: [Word; 2] = [Word(0xd280_1168), Word(0xd400_0001)];
/// `stp x8, x9, [sp, #-208]!` is the second instruction of glibc's resolver of lazy bindings.
const RESOLVER_PUSH: Word = Word(0xa9b3_27e8);
/// The child's code of a `clone` ends within this many instructions of the system call.
const CLONE_WINDOW: u64 = 16;
/// An epilogue has no more instructions than this.
const MAX_EPILOGUE: usize = 16;

/// Returns the landmark at `address`.
pub(crate) fn landmark(image: &dyn MachineCode, address: u64) -> Option<Landmark> {
    if in_program_entry(image, address) {
        return Some(Landmark::Entry);
    }
    let address = address - address % INSTRUCTION;
    (read_before(image, address, CLONE_WINDOW).iter())
        .filter(|it| it.is_system_call())
        .find_map(|it| in_clone(image, it.end(), address))
}

/// Returns whether `address` is in the first code that a program runs.
///
/// Some linkers give a library an entry point that is just its first function. A real one begins by
/// clearing the frame record or by passing on the initial stack.
pub(crate) fn in_program_entry(image: &dyn MachineCode, address: u64) -> bool {
    let entry = image.entry_point();
    let starts_afresh = |it: &Instruction| {
        matches!(
            it.operation(),
            Operation::Constant {
                to: FP | LR,
                value: 0
            } | Operation::Add {
                to: 0,
                from: SP,
                amount: 0
            }
        )
    };
    address >= entry
        && address < straight_line_end(image, entry)
        && read(image, entry, 2 * INSTRUCTION)
            .iter()
            .any(starts_afresh)
}

/// glibc and musl both follow the system call with a branch to the child's code, which calls through
/// a register and then makes the `exit` system call. The parent only returns.
fn in_clone(image: &dyn MachineCode, start: u64, address: u64) -> Option<Landmark> {
    let parent = straight_line(image, start);
    parent.last().filter(|it| it.flow() == Flow::Return)?;
    let branch = parent.iter().take(2).find(|it| it.condition().is_some())?;
    let child = read(image, branch.jump_target()?, CLONE_WINDOW * INSTRUCTION);
    let mut transfers = child.iter().filter(|it| it.flow() != Flow::Next);
    (transfers.next()).filter(|it| it.flow() == Flow::Call(None) && !it.is_system_call())?;
    let exit = transfers.next().filter(|it| it.is_system_call())?;
    if (start..branch.end()).contains(&address) {
        return Some(Landmark::AfterClone);
    }
    ((child[0].address()..=exit.end()).contains(&address)).then_some(Landmark::Entry)
}

/// Whether `address` is at either instruction of a signal trampoline.
pub(crate) fn returns_from_signal(image: &dyn MachineCode, address: u64) -> bool {
    [0, INSTRUCTION].into_iter().any(|back| {
        let code = read(image, address.wrapping_sub(back), 2 * INSTRUCTION);
        code.iter().map(|it| it.word).eq(SIGRETURN)
    })
}

/// Whether the instruction before `address` is a call.
pub(crate) fn follows_call(image: &dyn MachineCode, address: u64) -> bool {
    read_before(image, address, 1)
        .last()
        .is_some_and(|it| match it.flow() {
            Flow::Call(Some(target)) => image.is_code(target),
            flow => flow == Flow::Call(None) && !it.is_system_call(),
        })
}

/// Returns the function that returns to `address`, if the call names it.
pub(crate) fn direct_callee(image: &dyn MachineCode, address: u64) -> Option<u64> {
    match read_before(image, address, 1).last()?.flow() {
        Flow::Call(target) => target,
        _ => None,
    }
}

/// Whether the code shows that `step`, of the table's row for these addresses, is wrong for a thread
/// that was interrupted at `address`.
///
/// clang before version 15 describes a frame only after its whole prologue, and
/// describes no epilogue. glibc gives a new thread its parent's row for two instructions, and its resolver
/// no frame at its first.
pub(crate) fn is_row_outdated(
    image: &dyn MachineCode,
    step: Step,
    row: Range<u64>,
    address: u64,
) -> bool {
    let since_row = address.saturating_sub(row.start) / INSTRUCTION;
    let before = read_before(image, address, since_row.min(MAX_EPILOGUE as u64));
    let straight = (before.iter().rev())
        .take_while(|it| matches!(it.flow(), Flow::Next) || it.is_system_call());
    let mut operations = straight.map(|it| (it.is_system_call(), it.operation()));
    if step.has_no_frame() {
        let next = read(image, address.wrapping_add(INSTRUCTION), INSTRUCTION);
        return next.iter().any(|it| it.word == RESOLVER_PUSH)
            || operations.any(|(is_system_call, it)| {
                it.writes(SP) || is_system_call && landmark(image, address).is_some()
            });
    }
    let mut rest = straight_line(image, address).into_iter().take(MAX_EPILOGUE);
    operations.any(|(_, it)| {
        it.writes(SP) && step.cfa_register == SP
            || matches!(it, Operation::Access(_)) && it.writes(FP)
    }) && rest
        .find(|it| it.flow() != Flow::Next)
        .is_some_and(|it| it.ends_path())
}
