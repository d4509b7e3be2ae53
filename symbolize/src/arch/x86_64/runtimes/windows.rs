//! The frames of Windows code: unwind codes, epilogues, and the records that Wine keeps when it
//! moves a thread between its two sides.

use std::ops::Range;

use iced_x86::{Code, FlowControl};

use super::super::abi::WORD;
use super::super::code::{decode, ends_path, jump_slot};
use super::super::registers::{BY_ENCODING, CALLEE_SAVED, FP, Registers, SP, dwarf_number};
use super::super::step::Step;
use crate::address::ProcessAddress;
use crate::arch::common::{MachineCode, UnwindInfo};
use crate::arch::saved::Saved;
use crate::stack::{Arrival, End, Memory};

const SLOT: i64 = WORD as i64;
/// This has room for a pop of each register and a jump.
const MAX_EPILOGUE: u64 = 40;
/// The rest of a longer function has no name, if only an export names it and it has no frame.
const MAX_LEAF: u64 = 4096;

const PUSH: u8 = 0;
const ALLOCATE_LARGE: u8 = 1;
const ALLOCATE_SMALL: u8 = 2;
const SET_FRAME: u8 = 3;
const SAVE: u8 = 4;
const SAVE_FAR: u8 = 5;
const EPILOGUE: u8 = 6;
const SAVE_VECTOR: u8 = 8;
const SAVE_VECTOR_FAR: u8 = 9;
const MACHINE_FRAME: u8 = 10;

/// `lea -0x98(%rbp), %rcx` follows the call of the system call dispatcher.
const AFTER_SYSTEM_CALL: &[u8] = &[0x48, 0x8d, 0x8d, 0x68, 0xff, 0xff, 0xff];
/// `call *(%r10,%rdx,8)` and `mov %rsp, %rcx` are the other dispatcher's call and what follows it.
const UNIX_CALL: [&[u8]; 2] = [&[0x41, 0xff, 0x14, 0xd2], &[0x48, 0x89, 0xe1]];
/// Where Wine's `syscall_frame` has rbp, and then the instruction pointer and each of `CALLEE_SAVED`.
const SAVED_FP: i64 = 0x98;
const SAVED_IP: i64 = 0x70;
const SAVED_REGISTERS: [i64; CALLEE_SAVED.len()] = [0x08, SAVED_FP, 0x50, 0x58, 0x60, 0x68];
/// Wine 8 gives a callback this in place of a return address.
const NO_RETURN_ADDRESS: u64 = 0xdead_babe;

/// How a thread came to a frame that no call has made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Transfer {
    /// A machine frame tells where it goes on: the instruction pointer, the code segment, the flags
    /// and the stack pointer.
    Interrupt,
    /// This is the same, but the machine frame holds a return address.
    Call,
    /// The Unix side has copied a callback's arguments to just below the frame of the system call.
    Callback,
}

impl Transfer {
    /// Moves on to the frame that the thread came from, after a step has popped one word.
    pub fn undo(self, registers: &mut Registers, memory: &impl Memory) -> Result<Arrival, End> {
        let read = |address| memory.read_u64(address).ok_or(End::StackMissing);
        let sp = registers.sp();
        if self != Self::Callback {
            registers.values.set(SP, read(sp.wrapping_add(2 * WORD))?);
            return Ok(match self {
                Self::Call => Arrival::Return,
                _ => Arrival::Interrupted,
            });
        }
        if registers.ip().0 != NO_RETURN_ADDRESS {
            return Err(End::NoRule);
        }
        let (arguments, size) = (
            read(sp.wrapping_add(WORD))?,
            read(sp.wrapping_add(2 * WORD))?,
        );
        // The caller's stack pointer is the next multiple of 16 that has a word before it.
        let end = arguments.wrapping_add((size as u32).into());
        let sp = ProcessAddress(end.wrapping_add(WORD + 15) & !15);
        registers.return_to(ProcessAddress(read(sp.wrapping_sub(WORD))?), sp);
        (CALLEE_SAVED.into_iter()).for_each(|it| registers.values.forget(it));
        Ok(Arrival::Return)
    }
}

/// A frame while it is undone. Each place is a register and an offset from it.
struct Undoing {
    sp: (u8, i64),
    slots: [Option<(u8, i64)>; CALLEE_SAVED.len()],
}

impl Undoing {
    const START: Self = Self {
        sp: (SP, 0),
        slots: [None; CALLEE_SAVED.len()],
    };

    fn restore(&mut self, register: u8, slot: (u8, i64)) {
        if let Some(index) = CALLEE_SAVED.iter().position(|&it| it == register) {
            self.slots[index] = Some(slot);
        }
    }

    fn pop(&mut self, register: u8) {
        self.restore(register, self.sp);
        self.sp.1 += SLOT;
    }

    fn finish(self) -> Option<Step> {
        let (cfa_register, cfa) = (self.sp.0, self.sp.1 + SLOT);
        let saved = self.slots.map(|slot| match slot {
            None => Saved::UNCHANGED,
            Some((base, offset)) => (Saved::at(offset - cfa))
                .filter(|_| base == cfa_register)
                .unwrap_or(Saved::LOST),
        });
        Some(Step {
            cfa_register,
            cfa_offset: cfa.try_into().ok()?,
            saved,
        })
    }
}

/// Returns the step at `address` in a function's prologue or body, or `None` for invalid codes.
pub(crate) fn body_step(chain: &[UnwindInfo], address: u64) -> Option<(Step, Option<Transfer>)> {
    let mut done = Vec::new();
    for (index, info) in chain.iter().enumerate() {
        // The prologues of the parts that lead here have run to their ends.
        let has_run = |end: u8| index > 0 || u64::from(end) <= address.wrapping_sub(info.start);
        let mut slots = info.codes.iter().copied();
        while let Some([end, code]) = slots.next() {
            let (operation, detail) = (code & 15, code >> 4);
            let mut next = || Some(i64::from(u16::from_le_bytes(slots.next()?)));
            let bytes = match (operation, detail) {
                (PUSH | SET_FRAME | EPILOGUE, _) => 0,
                (MACHINE_FRAME, has_error_code) => i64::from(has_error_code) * SLOT,
                (ALLOCATE_SMALL, words) => (i64::from(words) + 1) * SLOT,
                (ALLOCATE_LARGE, 0) | (SAVE | SAVE_VECTOR, _) => next()? * SLOT,
                (ALLOCATE_LARGE | SAVE_FAR | SAVE_VECTOR_FAR, _) => next()? | next()? << 16,
                _ => return None,
            };
            let frame = (register(info.frame & 15), -i64::from(info.frame & 0xf0));
            done.extend(has_run(end).then_some((operation, register(detail), bytes, frame)));
        }
    }
    // Registers are saved relative to the frame's fixed part, below which `alloca` may have grown it.
    let fixed = (done.iter().find(|it| it.0 == SET_FRAME)).map_or((SP, 0), |it| it.3);
    let (mut frame, mut transfer) = (Undoing::START, None);
    for (operation, register, bytes, _) in done {
        match operation {
            PUSH => frame.pop(register),
            ALLOCATE_LARGE | ALLOCATE_SMALL => frame.sp.1 += bytes,
            SET_FRAME => frame.sp = fixed,
            SAVE | SAVE_FAR => frame.restore(register, (fixed.0, fixed.1 + bytes)),
            MACHINE_FRAME => {
                frame.sp.1 += bytes;
                transfer = Some(Transfer::Interrupt);
            }
            _ => {}
        }
    }
    Some((frame.finish()?, transfer))
}

fn register(encoding: u8) -> u8 {
    BY_ENCODING[usize::from(encoding)]
}

/// Returns the step at `address`, if an epilogue has begun to undo the frame there. The tables do
/// not tell, but what is left of an epilogue may only pop registers and then return or make a tail
/// call. `is_entry` says whether a jump to an address is such a call.
pub(crate) fn epilogue_step(
    image: &dyn MachineCode,
    address: u64,
    is_entry: impl Fn(u64) -> bool,
) -> Option<Step> {
    let (code, mut frame) = (image.code(address, MAX_EPILOGUE), Undoing::START);
    for instruction in decode(&code, address) {
        let first_byte = code[instruction.ip().wrapping_sub(address) as usize];
        let leaves = match instruction.code() {
            Code::Pop_r64 => {
                frame.pop(dwarf_number(instruction.op0_register())?);
                continue;
            }
            Code::Retnq | Code::Retnq_imm16 => true,
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => is_entry(instruction.near_branch_target()),
            // A needless REX.W prefix tells a tail call from the jump of a `switch`.
            Code::Jmp_rm64 => first_byte & 0xf8 == 0x48 || jump_slot(&instruction).is_some(),
            _ => false,
        };
        return frame.finish().filter(|_| leaves);
    }
    None
}

/// Returns the step out of one of Wine's dispatchers, if its call returns to `address`.
pub(crate) fn dispatcher_step(image: &dyn MachineCode, address: u64) -> Option<(Step, Transfer)> {
    let ([call, follower], after) = (UNIX_CALL, image.code(address, 8));
    let ((base, start), transfer) = if after.starts_with(AFTER_SYSTEM_CALL) {
        // It returns to an instruction that no call precedes, as the kernel would.
        ((FP, -SAVED_FP), Transfer::Interrupt)
    } else if after.starts_with(follower) && image.code_before(address, 4) == call {
        ((SP, 0), Transfer::Call)
    } else {
        return None;
    };
    let frame = Undoing {
        sp: (base, start + SAVED_IP),
        slots: SAVED_REGISTERS.map(|offset| Some((base, start + offset))),
    };
    Some((frame.finish()?, transfer))
}

/// Returns the end of the function without a frame that begins `room`. It ends where no path goes
/// on, and no earlier branch has led further.
pub(crate) fn leaf_end(image: &dyn MachineCode, room: Range<u64>) -> u64 {
    let size = room.end.saturating_sub(room.start).min(MAX_LEAF);
    let (mut end, mut furthest) = (room.start, room.start);
    for instruction in decode(&image.code(room.start, size), room.start) {
        end = instruction.next_ip();
        // A long jump is more likely a tail call.
        let is_branch = instruction.flow_control() == FlowControl::ConditionalBranch;
        let target = instruction.near_branch_target();
        if (is_branch || instruction.is_jmp_short()) && room.contains(&target) {
            furthest = furthest.max(target);
        }
        if ends_path(&instruction) && end > furthest {
            break;
        }
    }
    end
}
