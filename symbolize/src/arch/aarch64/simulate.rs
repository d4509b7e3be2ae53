//! Derives unwind rules for code without tables: PLTs, the vDSO, musl and assembly.
//!
//! A function's instructions are followed forward to a `ret`. The place where that finds its address,
//! and the places from which registers are loaded on the way, make the rule. A function that never
//! returns is followed from its first instruction instead.

use std::collections::VecDeque;
use std::ops::Range;

use super::abi::{INSTRUCTION, WORD};
use super::code::{read, read_before, straight_line};
use super::instruction::Instruction;
use super::operation::{Operation, Word};
use super::path::{Path, Value};
use super::registers::{LR, SP};
use super::step::Step;
use crate::arch::common::{CodeRule, Flow, MachineCode};

/// One search follows this many instructions, since it runs on the capture path. That spans an
/// unrolled matrix kernel. Past it the code has no rule, and the stack is cut or goes on by a frame pointer.
const MAX_INSTRUCTIONS: usize = 20_000;
const READ_AHEAD: u64 = 1024;
/// The code that starts a fiber has at most this many instructions after its call.
const MAX_TRAMPOLINE: usize = 12;
/// The prologue of a function without a symbol is looked for this many instructions back.
const MAX_UNNAMED_FUNCTION: u64 = 1024;
/// `stp x16, x30, [sp, #-16]!`, with which the head of a PLT begins. Its jump is the fourth instruction after.
const PLT_PUSH: Word = Word(0xa9bf_7bf0);
/// A jump through one of these is not taken for a return. PLTs, veneers and tail calls use x16 and x17,
/// and their target looks like a return address if the function before it ends with a call.
const NO_RETURN_BY: [u8; 3] = [16, 17, LR];

/// Returns the rule for a thread that will go on at `address`, if its code shows one.
/// `function_start` is called only if no `ret` is found, since it may read the symbol table.
pub(crate) fn rule_from_code(
    image: &dyn MachineCode,
    address: u64,
    after_call: bool,
    function_start: impl FnOnce() -> Option<u64>,
) -> Option<CodeRule<Step>> {
    let mut search = Search::new(image, false);
    (search.by_return(address, after_call))
        .or_else(|| {
            let start = function_start().or_else(|| nearest_prologue(image, address))?;
            search.path_to(start, address, after_call)?.undo()
        })
        .map(CodeRule::Step)
        .or(search.by_tail_call)
}

/// Returns the rule to try where the one from [`rule_from_code`] is missing or leads nowhere.
///
/// The end of a function that switches fibers is on another stack, so the prologue goes first. Failing
/// that, every call is taken to keep all registers, and every indirect jump to stay in its function.
pub(crate) fn other_rule_from_code(
    image: &dyn MachineCode,
    address: u64,
    after_call: bool,
    function_start: Option<u64>,
) -> Option<CodeRule<Step>> {
    let mut search = Search::new(image, true);
    (function_start.and_then(|start| search.path_to(start, address, after_call)?.undo()))
        .or_else(|| search.by_return(address, after_call))
        .map(CodeRule::Step)
}

/// Whether the call that returns to `address` is the first of a fiber. Nothing has called the code
/// that makes it, so that code cannot return. It has no frame either, unless it `switches_stack`.
pub(crate) fn starts_fiber(
    image: &dyn MachineCode,
    address: u64,
    function: Option<Range<u64>>,
    switches_stack: bool,
) -> bool {
    let is_last = |address| function.as_ref().is_some_and(|it| it.end == address);
    let mut rest = (straight_line(image, address)
        .into_iter()
        .take(MAX_TRAMPOLINE))
    .take_while(|it| matches!(it.flow(), Flow::Next | Flow::Call(_) | Flow::Stop));
    let never_returns =
        is_last(address) || rest.any(|it| it.flow() == Flow::Stop || is_last(it.end()));
    let is_frameless = || match function
        .and_then(|it| Search::new(image, false).path_to(it.start, address, true))
    {
        Some(path) => !path.has_frame(),
        // A compiler hardly ever calls a function that never returns through a register.
        None => read_before(image, address, 1)
            .iter()
            .any(|it| it.target_register().is_some()),
    };
    never_returns && (switches_stack || is_frameless())
}

/// Returns where a function without a symbol has begun its frame, if it has saved the link register
/// shortly before `address`.
fn nearest_prologue(image: &dyn MachineCode, address: u64) -> Option<u64> {
    let saves_link = |it: &&Instruction| matches!(it.operation(), Operation::Access(it) if !it.is_load && it.base == SP && it.registers.contains(&Some(LR)));
    let code = read_before(image, address, MAX_UNNAMED_FUNCTION);
    let backwards = code.iter().rev().take_while(|it| it.flow() != Flow::Return);
    let prologue = backwards
        .skip_while(|it| !saves_link(it))
        .take_while(|it| it.flow() == Flow::Next);
    prologue
        .filter(|it| it.moves_stack())
        .last()
        .map(Instruction::address)
}

/// The search for one rule.
struct Search<'a> {
    image: &'a dyn MachineCode,
    /// Whether the code is taken for assembly that calls and jumps among its own routines.
    is_of_assembly: bool,
    /// This rule was passed over in the hope of a better one.
    by_tail_call: Option<CodeRule<Step>>,
}

impl<'a> Search<'a> {
    fn new(image: &'a dyn MachineCode, is_of_assembly: bool) -> Self {
        Self {
            image,
            is_of_assembly,
            by_tail_call: None,
        }
    }

    fn by_return(&mut self, address: u64, after_call: bool) -> Option<Step> {
        let (mut start, mut by_tail_call) = (Path::new(address), None);
        if after_call {
            start.call(true);
        }
        let found = self.explore(start, |path, instruction| {
            let register = instruction.target_register()?;
            match (instruction.flow(), path.get(register)) {
                (Flow::Return, _) => return path.finish(register, 0),
                (Flow::IndirectJump, target) if target != Value::Case && by_tail_call.is_none() => {
                    let is_plt_head = read_before(self.image, instruction.address(), 4)
                        .first()
                        .is_some_and(|it| it.word == PLT_PUSH);
                    let step = path.finish(LR, if is_plt_head { 2 * WORD as i64 } else { 0 });
                    by_tail_call = step.map(|step| match target {
                        Value::Is((register, 0))
                            if !is_plt_head && !NO_RETURN_BY.contains(&register) =>
                        {
                            CodeRule::Jump(Some(register), step)
                        }
                        _ => CodeRule::Step(step),
                    });
                }
                _ => {}
            }
            None
        });
        self.by_tail_call = by_tail_call;
        found
    }

    /// Returns the state in which the function that begins at `start` comes to `address`. If that is
    /// too far to follow, the frame is taken to stay as it is where the search has to stop.
    fn path_to(&self, start: u64, address: u64, after_call: bool) -> Option<Path> {
        let is_far = address.wrapping_sub(start) >= MAX_INSTRUCTIONS as u64;
        let (wanted, mut count) = (address.wrapping_sub(INSTRUCTION * u64::from(after_call)), 0);
        let mut path = self.explore(Path::new(start), |path, instruction| {
            count += 1;
            (instruction.address() == wanted || is_far && count == MAX_INSTRUCTIONS)
                .then(|| path.clone())
        })?;
        if after_call {
            path.call(true);
        }
        Some(path)
    }

    /// Follows the branches from `start` until `visit` returns something. It gets each instruction
    /// with the state before it.
    fn explore<T>(
        &self,
        start: Path,
        mut visit: impl FnMut(&Path, &Instruction) -> Option<T>,
    ) -> Option<T> {
        let (mut seen, mut window) = (foldhash::HashSet::default(), Vec::<Instruction>::new());
        // Paths with the fewest calls go first, since any call may be one that never returns.
        let (mut paths, mut count) = (VecDeque::from([start]), 0);
        while let Some(mut path) = paths.pop_front().filter(|_| count < MAX_INSTRUCTIONS) {
            if !seen.insert((path.ip, path.get(SP))) {
                continue;
            }
            while let Some(instruction) = self
                .at(path.ip, &mut window)
                .filter(|_| count < MAX_INSTRUCTIONS)
            {
                count += 1;
                if let Some(found) = visit(&path, &instruction) {
                    return Some(found);
                }
                path.ip = instruction.end();
                match instruction.flow() {
                    Flow::Next => path.execute(instruction.operation()),
                    Flow::Call(_) if instruction.is_system_call() => path.set(0, Value::Unknown),
                    flow => {
                        self.branch(path, flow, &mut paths);
                        break;
                    }
                }
            }
        }
        None
    }

    /// Adds the ways on from a transfer of control, which `path` has just passed.
    fn branch(&self, mut path: Path, flow: Flow, paths: &mut VecDeque<Path>) {
        match flow {
            Flow::Jump(target) => {
                path.ip = target;
                paths.push_front(path);
            }
            Flow::Branch(target) => {
                // The way to the end of a long function is shortest by the later address.
                for ip in [path.ip.min(target), path.ip.max(target)] {
                    paths.push_front(path.clone());
                    paths[0].ip = ip;
                }
            }
            Flow::Call(_) => {
                path.call(self.is_of_assembly);
                paths.push_back(path);
            }
            Flow::IndirectJump if self.is_of_assembly => paths.push_back(path),
            _ => {}
        }
    }

    /// Returns the instruction at `address`. `window` keeps the code that was last read.
    fn at(&self, address: u64, window: &mut Vec<Instruction>) -> Option<Instruction> {
        let find = |window: &[Instruction]| {
            let index = address.wrapping_sub(window.first()?.address()) / INSTRUCTION;
            window.get(index as usize).copied()
        };
        find(window).or_else(|| {
            *window = read(self.image, address, READ_AHEAD);
            find(window)
        })
    }
}
