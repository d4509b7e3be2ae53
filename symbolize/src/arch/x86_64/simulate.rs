//! Derives unwind rules for code without tables: musl, the C runtime's stubs, lld's PLT and
//! assembly.
//!
//! A function has to undo its frame before it returns. So its instructions are followed forward to
//! a `ret`, with each register's value kept in terms of the registers at the start. The places
//! where the `ret` finds its address and the pops find their values make the rule.
//!
//! A function that never returns, or whose end is too far, is followed from its first instruction
//! instead, if a symbol tells where that is. Failing both, an indirect jump is taken for a tail call.

use std::collections::VecDeque;
use std::ops::Range;

use iced_x86::{Code, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind};

use super::code::{MAX_INSTRUCTION, decode, ends_path, jump_slot};
use super::path::{Path, RegisterSet, WORD};
use super::registers::{FP, SP};
use super::step::Step;
use crate::arch::common::{CodeRule, MachineCode};

/// The search for one rule follows this many instructions, since it runs on the capture path. That
/// spans an unrolled matrix kernel. Past it the code has no rule, and the stack is cut or goes on by
/// a frame pointer.
const MAX_INSTRUCTIONS: usize = 50_000;
/// Of those, one function may take this many, so that some are left for another approach.
const MAX_IN_FUNCTION: usize = 20_000;
const MAX_CALLEES: usize = 16;
/// The code that starts a fiber takes at most this many bytes after its call.
const MAX_TRAMPOLINE: u64 = 48;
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
    let mut search = Search::new(image);
    (search.by_return(address, after_call))
        .or_else(|| search.by_prologue(function_start()?, address, after_call))
        .or_else(|| {
            search.assumption = Assumption::CalleesAreRead;
            search.by_return(address, after_call)
        })
        .or(search.without_frame_pointer)
        .or(search.by_tail_call)
}

/// Returns the rule to try where the one from [`rule_from_code`] is missing or leads nowhere.
///
/// The end of a function that switches fibers is on another stack, so the prologue goes first. Failing
/// that, every call is taken to return and every indirect jump to stay in its function. Codecs pick
/// their own routines from tables, and call them without making a frame.
pub(crate) fn other_rule_from_code(
    image: &dyn MachineCode,
    address: u64,
    after_call: bool,
    function_start: Option<u64>,
) -> Option<CodeRule<Step>> {
    let mut search = Search::new(image);
    (function_start.and_then(|start| search.by_prologue(start, address, after_call)))
        .or_else(|| {
            search.assumption = Assumption::AllGoesOn;
            search.by_return(address, after_call)
        })
        .or(search.without_frame_pointer)
}

/// Whether the call that returns to `address` is the first of a fiber. Nothing has called the code
/// that makes it, so that code cannot return. It has no frame either, unless it `switches_stack`.
pub(crate) fn starts_fiber(
    image: &dyn MachineCode,
    address: u64,
    function: Option<Range<u64>>,
    switches_stack: bool,
) -> bool {
    let code = image.code(address, MAX_TRAMPOLINE);
    let is_last = |address| function.as_ref().is_some_and(|it| it.end == address);
    let is_trap =
        |it: &Instruction| ends_path(it) && it.op_count() == 0 && it.mnemonic() != Mnemonic::Ret;
    let is_straight = |it: &Instruction| {
        use FlowControl::*;
        is_trap(it) || matches!(it.flow_control(), Next | Call | IndirectCall)
    };
    let mut rest = decode(&code, address).take_while(is_straight);
    if !is_last(address) && !rest.any(|it| is_trap(&it) || is_last(it.next_ip())) {
        return false;
    }
    if switches_stack {
        return true;
    }
    match function.and_then(|it| Search::new(image).path_to(it.start, address, true)) {
        Some(path) => !path.has_frame(),
        // A compiler hardly ever calls a function that never returns through a register.
        None => (2..=3).any(|length| {
            let call = decode(&image.code_before(address, length), 0).next();
            call.is_some_and(|it| it.is_call_near_indirect() && it.op0_kind() == OpKind::Register)
        }),
    }
}

/// Returns the function that returns to `address`, if the call names it.
pub(crate) fn direct_callee(image: &dyn MachineCode, address: u64) -> Option<u64> {
    let code = image.code_before(address, DIRECT_CALL);
    let call = decode(&code, address.wrapping_sub(DIRECT_CALL)).next()?;
    (call.is_call_near() && call.next_ip() == address).then(|| call.near_branch_target())
}

/// What a search takes for granted at a call or an indirect jump.
#[derive(Clone, Copy, PartialEq)]
enum Assumption {
    /// Any call may be one that never returns.
    None,
    /// A call returns if its callee is seen to. Assembly calls its own routines without making a
    /// frame, which otherwise looks like a path that has run past a call that never returns.
    CalleesAreRead,
    /// Every call returns, and an indirect jump may lead to the instruction after it.
    AllGoesOn,
}

/// The search for one rule.
struct Search<'a> {
    reader: CodeReader<'a>,
    info: InstructionInfoFactory,
    instructions_left: usize,
    assumption: Assumption,
    /// Each function that was read, with the registers that it leaves alone if it returns.
    callees: Vec<(u64, Option<RegisterSet>)>,
    /// These two are rules that were passed over in the hope of a better one.
    without_frame_pointer: Option<CodeRule<Step>>,
    by_tail_call: Option<CodeRule<Step>>,
}

impl<'a> Search<'a> {
    fn new(image: &'a dyn MachineCode) -> Self {
        Self {
            reader: CodeReader {
                image,
                start: 0,
                bytes: Vec::new(),
            },
            info: InstructionInfoFactory::new(),
            instructions_left: MAX_INSTRUCTIONS,
            assumption: Assumption::None,
            callees: Vec::new(),
            without_frame_pointer: None,
            by_tail_call: None,
        }
    }

    fn by_return(&mut self, address: u64, after_call: bool) -> Option<CodeRule<Step>> {
        let image = self.reader.image;
        let mut start = Path::new(address);
        if after_call && self.kept_by(direct_callee(image, address)).is_none() {
            start.may_end();
        }
        let (mut without_frame_pointer, mut by_tail_call) =
            (self.without_frame_pointer, self.by_tail_call);
        let found = self.explore(start, |path, instruction| {
            if instruction.code() == Code::Jmp_rm64 && !path.is_switch(instruction) {
                by_tail_call = by_tail_call.or_else(|| path.finish_by_jump(instruction));
            }
            let rule = path.finish(leaves_function(image, instruction)?)?;
            // One exit may restore it in a way that no step can state, and another plainly.
            if rule.step().loses(FP) {
                without_frame_pointer.get_or_insert(rule);
                return None;
            }
            Some(rule)
        });
        (self.without_frame_pointer, self.by_tail_call) = (without_frame_pointer, by_tail_call);
        found
    }

    fn by_prologue(
        &mut self,
        start: u64,
        address: u64,
        after_call: bool,
    ) -> Option<CodeRule<Step>> {
        let path = self.path_to(start, address, after_call)?;
        path.undo(after_call).map(CodeRule::Step)
    }

    /// Returns the state in which the function that begins at `start` comes to `address`. If that is
    /// too far to follow, the frame is taken to stay as it is where the search has to stop.
    fn path_to(&mut self, start: u64, address: u64, after_call: bool) -> Option<Path> {
        let is_far = address.wrapping_sub(start) >= MAX_IN_FUNCTION as u64;
        let mut count = 0;
        self.explore(Path::new(start), |path, instruction| {
            count += 1;
            let is_there = match after_call {
                true => instruction.next_ip() == address,
                false => instruction.ip() == address,
            };
            (is_there || is_far && count == MAX_IN_FUNCTION).then(|| path.clone())
        })
    }

    /// Returns the registers that a call leaves alone, if it is taken to return.
    fn kept_by(&mut self, callee: Option<u64>) -> Option<RegisterSet> {
        match self.assumption {
            Assumption::None => return None,
            Assumption::AllGoesOn => return Some(RegisterSet::MAX),
            Assumption::CalleesAreRead => {}
        }
        let callee = callee?;
        if let Some(&(_, kept)) = self.callees.iter().find(|it| it.0 == callee) {
            return kept;
        }
        let index = self.callees.len();
        if index == MAX_CALLEES {
            return None;
        }
        self.callees.push((callee, None));
        self.callees[index].1 = self.explore(Path::new(callee), |path, instruction| {
            (instruction.code() == Code::Retnq && !path.may_have_ended).then(|| path.unchanged())
        });
        self.callees[index].1
    }

    /// Follows the branches from `start` until `visit` returns something. It gets each instruction
    /// with the state before it.
    fn explore<T>(
        &mut self,
        start: Path,
        mut visit: impl FnMut(&Path, &Instruction) -> Option<T>,
    ) -> Option<T> {
        let last = self.instructions_left.saturating_sub(MAX_IN_FUNCTION);
        let mut seen = foldhash::HashSet::default();
        // Paths with the fewest calls go first, since any call may be one that never returns.
        let mut paths = VecDeque::from([start]);
        while let Some(mut path) = paths.pop_front() {
            if !seen.insert((path.ip, path.get(SP))) {
                continue;
            }
            while let Some(instruction) = self.reader.at(path.ip) {
                if self.instructions_left <= last {
                    return None;
                }
                self.instructions_left -= 1;
                if let Some(found) = visit(&path, &instruction) {
                    return Some(found);
                }
                path.ip = instruction.next_ip();
                let target = instruction.near_branch_target();
                if instruction.is_jmp_short_or_near() {
                    path.ip = target;
                    paths.push_front(path);
                } else if instruction.is_jcc_short_or_near() {
                    // The way to the end of a long function is shortest by the later address.
                    let mut later = path.clone();
                    (path.ip, later.ip) = (path.ip.min(target), path.ip.max(target));
                    paths.push_front(path);
                    paths.push_front(later);
                } else if instruction.is_call_near() || instruction.is_call_near_indirect() {
                    path.call(self.kept_by(Some(target).filter(|&it| it != 0)));
                    paths.push_back(path);
                } else if instruction.code() == Code::Jmp_rm64
                    && self.assumption == Assumption::AllGoesOn
                {
                    paths.push_back(path);
                } else if !ends_path(&instruction) {
                    path.execute(&instruction, &mut self.info);
                    continue;
                }
                break;
            }
        }
        None
    }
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
