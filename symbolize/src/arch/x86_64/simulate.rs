//! Derives unwind rules for code without tables: musl, the C runtime's stubs, lld's PLT and
//! assembly.
//!
//! A function has to undo its frame before it returns. So its instructions are followed forward to
//! a `ret`, with each register's value kept in terms of the registers at the start. The places
//! where the `ret` finds its address and the pops find their values make the rule.
//!
//! A function that never returns is followed from its first instruction instead, if a symbol tells
//! where that is. Failing both, a jump through a register is taken for a tail call.

use std::collections::VecDeque;

use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic};

use super::code::{MAX_INSTRUCTION, decode, ends_path, jump_slot};
use super::path::{Path, WORD, register_operand};
use super::registers::{FP, SP};
use super::step::Step;
use crate::arch::common::{CodeRule, MachineCode};

/// One search follows this many instructions, since it runs on the capture path. Past it the code
/// has no rule, and the stack is cut or goes on by a frame pointer.
const MAX_INSTRUCTIONS: usize = 2000;
const MAX_CALLEES: usize = 16;
const READ_AHEAD: u64 = 1024;
const DIRECT_CALL: u64 = 5;
/// `push slot(%rip)`, as the head of a PLT has before it jumps to the dynamic linker.
const PUSH_SLOT: [u8; 2] = [0xff, 0x35];

/// Returns the rule for a thread that will go on at `address`, if its code shows one.
/// `function_start` is called only if no `ret` is found, since it may read the symbol table.
pub(crate) fn rule_from_code(
    image: &dyn MachineCode,
    address: u64,
    after_call: bool,
    function_start: impl FnOnce() -> Option<u64>,
) -> Option<CodeRule<Step>> {
    let (mut without_frame_pointer, mut by_tail_call) = (None, None);
    let mut by_return = |mut callees: Callees| {
        let mut start = Path::new(address);
        if after_call {
            start.call(callees.returns(image, direct_callee(image, address)));
        }
        explore(image, start, &mut callees, |path, instruction| {
            if by_tail_call.is_none() && path.may_call_through(instruction) {
                by_tail_call = path.finish(0);
            }
            let rule = path.finish(leaves_function(image, instruction)?)?;
            // One exit may restore it in a way that no step can state, and another plainly.
            if rule.step.loses(FP) {
                without_frame_pointer.get_or_insert(rule);
                return None;
            }
            Some(rule)
        })
    };
    let by_prologue = || {
        let start = Path::new(function_start()?);
        let step = explore(image, start, &mut Callees::new(0), |path, instruction| {
            let is_there = match after_call {
                true => instruction.next_ip() == address,
                false => instruction.ip() == address,
            };
            is_there.then(|| path.undo(after_call))?
        })?;
        let base_slot = None;
        Some(CodeRule { step, base_slot })
    };
    (by_return(Callees::new(0)).or_else(by_prologue))
        .or_else(|| by_return(Callees::new(MAX_CALLEES)))
        .or(without_frame_pointer)
        .or(by_tail_call)
}

/// Remembers which called functions were seen to return.
///
/// Assembly calls its own routines without making a frame. That looks like a path that has run past
/// a call that never returns, unless the routine is seen to return.
struct Callees {
    known: Vec<(u64, bool)>,
    limit: usize,
}

impl Callees {
    fn new(limit: usize) -> Self {
        let known = Vec::new();
        Self { known, limit }
    }

    fn returns(&mut self, image: &dyn MachineCode, function: Option<u64>) -> bool {
        let Some(function) = function else {
            return false;
        };
        if let Some(&(_, returns)) = self.known.iter().find(|it| it.0 == function) {
            return returns;
        }
        let index = self.known.len();
        if index == self.limit {
            return false;
        }
        self.known.push((function, false));
        let found = explore(image, Path::new(function), self, |path, instruction| {
            (instruction.code() == Code::Retnq && !path.may_have_ended).then_some(())
        });
        self.known[index].1 = found.is_some();
        found.is_some()
    }
}

/// Returns the function that returns to `address`, if the call names it.
pub(crate) fn direct_callee(image: &dyn MachineCode, address: u64) -> Option<u64> {
    let code = image.code_before(address, DIRECT_CALL);
    let call = decode(&code, address.wrapping_sub(DIRECT_CALL)).next()?;
    (call.is_call_near() && call.next_ip() == address).then(|| call.near_branch_target())
}

/// Follows the branches from `start` until `visit` returns something. It gets each instruction with
/// the state before it.
fn explore<T>(
    image: &dyn MachineCode,
    start: Path,
    callees: &mut Callees,
    mut visit: impl FnMut(&Path, &Instruction) -> Option<T>,
) -> Option<T> {
    let mut reader = CodeReader {
        image,
        start: 0,
        bytes: Vec::new(),
    };
    let mut info = InstructionInfoFactory::new();
    let mut seen = foldhash::HashSet::default();
    // Paths with the fewest calls go first, since any call may be one that never returns.
    let mut paths = VecDeque::from([start]);
    while let Some(mut path) = paths.pop_front() {
        while seen.len() < MAX_INSTRUCTIONS && seen.insert((path.ip, path.get(SP))) {
            let Some(instruction) = reader.at(path.ip) else {
                break;
            };
            if let Some(found) = visit(&path, &instruction) {
                return Some(found);
            }
            path.ip = instruction.next_ip();
            path.has_just_added = instruction.mnemonic() == Mnemonic::Add
                && register_operand(&instruction, 1).is_some();
            if instruction.is_jmp_short_or_near() {
                path.ip = instruction.near_branch_target();
            } else if ends_path(&instruction) {
                break;
            } else if instruction.is_call_near() || instruction.is_call_near_indirect() {
                let callee = Some(instruction.near_branch_target()).filter(|&it| it != 0);
                path.call(callees.returns(image, callee));
                paths.push_back(path);
                break;
            } else if instruction.is_jcc_short_or_near() {
                let mut taken = path.clone();
                taken.ip = instruction.near_branch_target();
                paths.push_front(taken);
            } else {
                path.execute(&instruction, &mut info);
            }
        }
    }
    None
}

/// If this is a return or a tail call, returns how many bytes lie on top of the return address.
fn leaves_function(image: &dyn MachineCode, instruction: &Instruction) -> Option<i64> {
    if jump_slot(instruction).is_some() {
        let binds_lazily = image
            .code_before(instruction.ip(), 6)
            .starts_with(&PUSH_SLOT);
        return Some(if binds_lazily { 2 * WORD } else { 0 });
    }
    matches!(instruction.code(), Code::Retnq | Code::Retnq_imm16).then_some(0)
}

struct CodeReader<'a> {
    image: &'a dyn MachineCode,
    start: u64,
    bytes: Vec<u8>,
}

impl CodeReader<'_> {
    fn at(&mut self, address: u64) -> Option<Instruction> {
        let skipped = address.wrapping_sub(self.start);
        if skipped.saturating_add(MAX_INSTRUCTION) > self.bytes.len() as u64 {
            (self.start, self.bytes) = (address, self.image.code(address, READ_AHEAD));
        }
        decode(
            &self.bytes[address.wrapping_sub(self.start) as usize..],
            address,
        )
        .next()
    }
}
