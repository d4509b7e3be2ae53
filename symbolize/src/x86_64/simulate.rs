//! Unwind rules for code without tables: musl, the C runtime's stubs, lld's PLT, assembly.
//!
//! A function has to undo its frame before it returns. So we follow its instructions forward to a
//! `ret`, with each register's value kept in terms of the registers at the start. Where the `ret`
//! finds its address and where the pops find their values is the rule.
//!
//! A function that never returns is followed from its first instruction instead, if a symbol tells
//! where that is. Failing both, a jump through a register is taken for a tail call.

use std::collections::VecDeque;

use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::code::{LONGEST_INSTRUCTION, decode, ends_path, jump_slot};
use super::{CALLEE_SAVED, FP, SP};
use crate::Image;
use crate::unwind::{Saved, Step};

const MAX_INSTRUCTIONS: usize = 2000;
const MAX_STORES: usize = 64;
const READ_AHEAD: u64 = 1024;
const WORD: i64 = super::WORD as i64;
/// `push slot(%rip)`, as the head of a PLT has before it jumps to the dynamic linker.
const PUSH_SLOT: [u8; 2] = [0xff, 0x35];

/// The rule for a thread that will go on at `address`, if its code shows one.
pub(crate) fn step_from_code(image: &Image, address: u64, after_call: bool) -> Option<Step> {
    let mut start = Path::new(address);
    if after_call {
        start.call();
    }
    let mut by_tail_call = None;
    let by_return = explore(image, start, |path, instruction| {
        if by_tail_call.is_none() && path.may_call_through(instruction) {
            by_tail_call = path.finish(0);
        }
        path.finish(leaves_function(image, instruction)?)
    });
    let by_prologue = || {
        let start = Path::new(image.function_start(address.wrapping_sub(after_call.into()))?);
        explore(image, start, |path, instruction| {
            let is_there = match after_call {
                true => instruction.next_ip() == address,
                false => instruction.ip() == address,
            };
            is_there.then(|| path.undo(after_call))?
        })
    };
    by_return.or_else(by_prologue).or(by_tail_call)
}

/// Follows the branches from `start`, until `visit` makes a rule of an instruction and the state
/// before it.
fn explore(
    image: &Image,
    start: Path,
    mut visit: impl FnMut(&Path, &Instruction) -> Option<Step>,
) -> Option<Step> {
    let mut text = Text {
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
            let Some(instruction) = text.at(path.ip) else {
                break;
            };
            if let Some(step) = visit(&path, &instruction) {
                return Some(step);
            }
            path.ip = instruction.next_ip();
            path.has_just_added = instruction.mnemonic() == Mnemonic::Add
                && register_operand(&instruction, 1).is_some();
            if instruction.is_jmp_short_or_near() {
                path.ip = instruction.near_branch_target();
            } else if ends_path(&instruction) {
                break;
            } else if instruction.is_call_near() || instruction.is_call_near_indirect() {
                path.call();
                paths.push_back(path);
                break;
            } else if instruction.is_jcc_short_or_near() {
                let ip = instruction.near_branch_target();
                paths.push_front(Path { ip, ..path.clone() });
            } else {
                path.execute(&instruction, &mut info);
            }
        }
    }
    None
}

/// For a return or a tail call, the bytes that then lie on top of the return address.
fn leaves_function(image: &Image, instruction: &Instruction) -> Option<i64> {
    if jump_slot(instruction).is_some() {
        let binds_lazily = image
            .code_before(instruction.ip(), 6)
            .starts_with(&PUSH_SLOT);
        return Some(if binds_lazily { 2 * WORD } else { 0 });
    }
    (instruction.code() == Code::Retnq).then_some(0)
}

struct Text<'a> {
    image: &'a Image,
    start: u64,
    bytes: Vec<u8>,
}

impl Text<'_> {
    fn at(&mut self, address: u64) -> Option<Instruction> {
        let skipped = address.wrapping_sub(self.start);
        if skipped.saturating_add(LONGEST_INSTRUCTION) > self.bytes.len() as u64 {
            (self.start, self.bytes) = (address, self.image.code(address, READ_AHEAD));
        }
        decode(
            &self.bytes[address.wrapping_sub(self.start) as usize..],
            address,
        )
        .next()
    }
}

/// What a register held at the start, plus an offset.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Sum {
    register: u8,
    offset: i64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Value {
    Unknown,
    Is(Sum),
    /// The word that memory held there at the start.
    At(Sum),
}

impl Value {
    fn initial(register: u8) -> Self {
        Self::Is(Sum {
            register,
            offset: 0,
        })
    }

    fn plus(self, amount: i64) -> Self {
        match self {
            Self::Is(sum) => Self::Is(Sum {
                offset: sum.offset.wrapping_add(amount),
                ..sum
            }),
            _ => Self::Unknown,
        }
    }
}

#[derive(Clone)]
struct Path {
    ip: u64,
    registers: [Value; 16],
    stores: Vec<(Sum, Value)>,
    /// The stack pointer at the latest call.
    called_at: Value,
    has_just_added: bool,
}

impl Path {
    fn new(ip: u64) -> Self {
        let registers = std::array::from_fn(|register| Value::initial(register as u8));
        Self {
            ip,
            registers,
            stores: Vec::new(),
            called_at: Value::Unknown,
            has_just_added: false,
        }
    }

    fn get(&self, register: u8) -> Value {
        self.registers[register as usize]
    }

    fn set(&mut self, register: u8, value: Value) {
        self.registers[register as usize] = value;
    }

    fn load(&self, address: Value) -> Value {
        let Value::Is(address) = address else {
            return Value::Unknown;
        };
        let stored = self.stores.iter().find(|(at, _)| *at == address);
        stored.map_or(Value::At(address), |&(_, value)| value)
    }

    fn store(&mut self, address: Value, value: Value) {
        let Value::Is(address) = address else { return };
        self.stores.retain(|(at, _)| *at != address);
        if self.stores.len() < MAX_STORES {
            self.stores.push((address, value));
        } else if value != Value::Unknown {
            // It may be a saved register. With nothing known, this path gives no rule.
            self.registers = [Value::Unknown; 16];
        }
    }

    fn pop(&mut self) -> Value {
        let top = self.get(SP);
        self.set(SP, top.plus(WORD));
        self.load(top)
    }

    fn call(&mut self) {
        for register in (0..16).filter(|it| *it != SP && !CALLEE_SAVED.contains(it)) {
            self.set(register, Value::Unknown);
        }
        // Keep the highest: past a call that never returns, the next function makes calls too.
        match (self.called_at, self.get(SP)) {
            (Value::Is(old), Value::Is(new))
                if old.register == new.register && old.offset >= new.offset => {}
            (_, Value::Is(new)) => self.called_at = Value::Is(new),
            _ => {}
        }
    }

    fn address(&self, instruction: &Instruction) -> Value {
        match dwarf_number(instruction.memory_base()) {
            Some(base) if instruction.memory_index() == Register::None => self
                .get(base)
                .plus(instruction.memory_displacement64() as i64),
            _ => Value::Unknown,
        }
    }

    fn operand(&self, instruction: &Instruction, index: u32) -> Value {
        match instruction.op_kind(index) {
            OpKind::Memory => self.load(self.address(instruction)),
            _ => register_operand(instruction, index).map_or(Value::Unknown, |it| self.get(it)),
        }
    }

    fn execute(&mut self, instruction: &Instruction, info: &mut InstructionInfoFactory) {
        let target = register_operand(instruction, 0);
        let immediate = instruction.try_immediate(1).ok().map(|it| it as i64);
        let growth = i64::from(instruction.stack_pointer_increment());
        match (instruction.mnemonic(), target, immediate) {
            (Mnemonic::Push | Mnemonic::Pushfq, ..) if growth == -WORD => {
                let value = target.map_or(Value::Unknown, |it| self.get(it));
                self.set(SP, self.get(SP).plus(-WORD));
                self.store(self.get(SP), value);
            }
            (Mnemonic::Pop | Mnemonic::Popfq, ..) if growth == WORD => {
                let value = self.pop();
                if let Some(target) = target {
                    self.set(target, value);
                }
            }
            (Mnemonic::Leave, ..) => {
                self.set(SP, self.get(FP));
                let value = self.pop();
                self.set(FP, value);
            }
            (Mnemonic::Mov, Some(target), _) => self.set(target, self.operand(instruction, 1)),
            (Mnemonic::Mov, None, _) if instruction.op0_kind() == OpKind::Memory => {
                self.store(self.address(instruction), self.operand(instruction, 1));
            }
            (Mnemonic::Lea, Some(target), _) => self.set(target, self.address(instruction)),
            (Mnemonic::Add, Some(target), Some(amount)) => {
                self.set(target, self.get(target).plus(amount))
            }
            (Mnemonic::Sub, Some(target), Some(amount)) => {
                self.set(target, self.get(target).plus(amount.wrapping_neg()));
            }
            _ => {
                for used in info.info(instruction).used_registers() {
                    let written = !matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
                    if let Some(register) =
                        dwarf_number(used.register().full_register()).filter(|_| written)
                    {
                        self.set(register, Value::Unknown);
                    }
                }
            }
        }
    }

    /// Whether this is an indirect jump that does not look like a `switch`, which indexes a table
    /// or adds an entry of one to its address.
    fn may_call_through(&self, instruction: &Instruction) -> bool {
        instruction.code() == Code::Jmp_rm64
            && instruction.memory_index() == Register::None
            && !self.has_just_added
    }

    /// The rule, for a path that began at the first instruction of a function.
    fn undo(&self, is_calling: bool) -> Option<Step> {
        let depth = |value| match value {
            Value::Is(Sum {
                register: SP,
                offset,
            }) if offset <= 0 => offset.checked_neg(),
            _ => None,
        };
        let keeps_frame_pointer = self.load(self.get(FP)) == Value::initial(FP);
        let cfa_register = if keeps_frame_pointer { FP } else { SP };
        let below = depth(self.get(cfa_register)).filter(|&it| it > 0 || !is_calling)?;
        let in_use = depth(self.get(SP)).unwrap_or(i64::MAX);
        let saved = CALLEE_SAVED.map(|register| {
            let initial = Value::initial(register);
            let stores = self.stores.iter().filter(|(_, value)| *value == initial);
            let mut slots = stores.filter_map(|&(at, _)| depth(Value::Is(at)));
            match slots.find(|&slot| slot <= in_use) {
                Some(slot) => Saved::at((-slot).saturating_sub(WORD)).unwrap_or(Saved::LOST),
                None if self.get(register) == initial => Saved::UNCHANGED,
                None => Saved::LOST,
            }
        });
        Some(Step {
            cfa_register,
            cfa_offset: below.checked_add(WORD)?.try_into().ok()?,
            saved,
        })
    }

    /// The rule, for a path that leaves with `pushed` bytes on top of the return address.
    fn finish(&self, pushed: i64) -> Option<Step> {
        let slot = self.get(SP).plus(pushed);
        let Value::Is(at) = slot else { return None };
        if self.load(slot) != Value::At(at) {
            return None;
        }
        // A function that calls has a frame, if only for alignment. A path that shows none has run
        // past a call that never returns, into the next function.
        if matches!(self.called_at, Value::Is(call) if call.register == at.register && call.offset >= at.offset)
        {
            return None;
        }
        let cfa_offset = at.offset.checked_add(WORD)?;
        let saved = CALLEE_SAVED.map(|register| match self.get(register) {
            value if value == Value::initial(register) => Saved::UNCHANGED,
            Value::At(sum) if sum.register == at.register => {
                Saved::at(sum.offset.wrapping_sub(cfa_offset)).unwrap_or(Saved::LOST)
            }
            _ => Saved::LOST,
        });
        Some(Step {
            cfa_register: at.register,
            cfa_offset: cfa_offset.try_into().ok()?,
            saved,
        })
    }
}

fn register_operand(instruction: &Instruction, index: u32) -> Option<u8> {
    let is_register = instruction.op_kind(index) == OpKind::Register;
    dwarf_number(instruction.op_register(index)).filter(|_| is_register)
}

fn dwarf_number(register: Register) -> Option<u8> {
    const BY_ENCODING: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
    register.is_gpr64().then(|| BY_ENCODING[register.number()])
}
