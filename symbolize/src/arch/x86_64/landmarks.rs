//! Recognizes places by their machine code: where threads begin, where signal handlers return to,
//! and what follows a call.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::code::{decode, straight_line_end};
use super::step::Step;
use crate::arch::common::{Landmark, MachineCode};

const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// `mov $15, %rax` and `mov $15, %eax`: the number of `rt_sigreturn`.
const SIGRETURN_NUMBER: [&[u8]; 2] = [&[0x48, 0xc7, 0xc0, 15, 0, 0, 0], &[0xb8, 15, 0, 0, 0]];
const MAX_CALL: u64 = 8;
/// How far from the `syscall` of a `clone` its child's code can reach.
const CLONE_WINDOW: u64 = 48;

/// Returns the landmark at `address`, in code that has no unwind tables.
pub(crate) fn landmark(image: &dyn MachineCode, address: u64) -> Option<Landmark> {
    if in_program_entry(image, address) {
        return Some(Landmark::Entry);
    }
    let before = image.code_before(address, CLONE_WINDOW);
    let start = address.wrapping_sub(before.len() as u64);
    let code = image.code(start, 2 * CLONE_WINDOW);
    (0..before.len()).find_map(|index| {
        let rest = code.get(index..)?.strip_prefix(&SYSCALL)?;
        in_clone(
            rest,
            start.wrapping_add((index + SYSCALL.len()) as u64),
            address,
        )
    })
}

/// Returns whether `address` is in the first code that a program runs.
///
/// Some linkers give a library an entry point that is just its first function. A real one begins by
/// clearing the frame pointer or by passing on the initial stack.
pub(crate) fn in_program_entry(image: &dyn MachineCode, address: u64) -> bool {
    let entry = image.entry_point();
    if address < entry || address >= straight_line_end(image, entry) {
        return false;
    }
    let code = image.code(entry, 16);
    decode(&code, entry)
        .take(2)
        .any(|it| clears_frame_pointer(&it) || is(&it, Mnemonic::Mov, Register::RDI, Register::RSP))
}

/// glibc and musl both follow the system call with a test of its result, branches, and the child's
/// code, which runs from clearing the frame pointer to the `exit` system call.
fn in_clone(code: &[u8], start: u64, address: u64) -> Option<Landmark> {
    let mut instructions = decode(code, start);
    instructions
        .next()
        .filter(|it| is(it, Mnemonic::Test, Register::RAX, Register::RAX))?;
    let is_branch = |it: &Instruction| it.is_jcc_short_or_near() || it.mnemonic() == Mnemonic::Ret;
    let child = instructions
        .find(|it| !is_branch(it))
        .filter(clears_frame_pointer)?;
    instructions.find(|it| it.is_call_near_indirect())?;
    let exit = instructions.find(|it| it.mnemonic() == Mnemonic::Syscall)?;
    if (start..child.ip()).contains(&address) {
        return Some(Landmark::AfterClone);
    }
    (child.ip()..=exit.next_ip())
        .contains(&address)
        .then_some(Landmark::Entry)
}

fn clears_frame_pointer(instruction: &Instruction) -> bool {
    is(instruction, Mnemonic::Xor, Register::RBP, Register::RBP)
}

fn is(instruction: &Instruction, mnemonic: Mnemonic, first: Register, second: Register) -> bool {
    let operand = |index| {
        (instruction.op_kind(index) == OpKind::Register)
            .then(|| instruction.op_register(index).full_register())
    };
    instruction.mnemonic() == mnemonic && operand(0) == Some(first) && operand(1) == Some(second)
}

/// Whether `address` is at either instruction of a signal trampoline.
pub(crate) fn returns_from_signal(image: &dyn MachineCode, address: u64) -> bool {
    let after = image.code(address, 16);
    if after.starts_with(&SYSCALL) {
        let before = image.code_before(address, 8);
        return SIGRETURN_NUMBER.iter().any(|load| before.ends_with(load));
    }
    let mut rests = SIGRETURN_NUMBER
        .iter()
        .filter_map(|load| after.strip_prefix(*load));
    rests.any(|rest| rest.starts_with(&SYSCALL))
}

/// Whether the bytes before `address` are a call.
pub(crate) fn follows_call(image: &dyn MachineCode, address: u64) -> bool {
    let code = image.code_before(address, MAX_CALL);
    (0..code.len()).any(|skipped| {
        let code = &code[skipped..];
        decode(code, address.wrapping_sub(code.len() as u64))
            .next()
            .is_some_and(|it| {
                it.len() == code.len()
                    && (it.is_call_near_indirect()
                        || it.is_call_near() && image.is_code(it.near_branch_target()))
            })
    })
}

/// Whether the code shows that a table's row is wrong at `address`. Compilers for x86-64 describe
/// every instruction.
pub(crate) fn is_row_outdated(
    _image: &dyn MachineCode,
    _step: Step,
    _row: Range<u64>,
    _address: u64,
) -> bool {
    false
}
