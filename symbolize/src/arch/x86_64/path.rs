//! Tracks what a run of instructions does to the registers and the stack, and derives an unwind
//! rule from that.

use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::registers::{CALLEE_SAVED, FP, RESULT, SP, dwarf_number};
use super::step::{Saved, Step};
use crate::arch::common::CodeRule;

pub(super) const WORD: i64 = super::abi::WORD as i64;
const MAX_STORES: usize = 64;
/// This extra register number stands for the stack pointer after it was rounded down.
const REALIGNED: u8 = 16;
/// This one stands for the earlier stack pointer, which the function has saved on the stack.
const RELOADED: u8 = 17;

/// The value that a register held at the start of the path, plus an offset.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Sum {
    register: u8,
    offset: i64,
}

/// What is known about the contents of a register or a stack slot.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Value {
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

/// The state of the simulation after one sequence of instructions.
#[derive(Clone)]
pub(super) struct Path {
    pub ip: u64,
    registers: [Value; 16],
    stores: Vec<(Sum, Value)>,
    /// The stack pointer at the latest call.
    called_at: Value,
    /// Whether the path has made a call or a system call that may never return.
    pub may_have_ended: bool,
    /// How far above the stack pointer `RELOADED` was read.
    reloaded_from: Option<u16>,
    /// Whether the last instruction added one register to another, as a `switch` does.
    pub has_just_added: bool,
}

impl Path {
    pub fn new(ip: u64) -> Self {
        let registers = std::array::from_fn(|register| Value::initial(register as u8));
        Self {
            ip,
            registers,
            stores: Vec::new(),
            called_at: Value::Unknown,
            may_have_ended: false,
            reloaded_from: None,
            has_just_added: false,
        }
    }

    pub fn get(&self, register: u8) -> Value {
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

    pub fn call(&mut self, is_sure_to_return: bool) {
        for register in (0..16).filter(|it| *it != SP && !CALLEE_SAVED.contains(it)) {
            self.set(register, Value::Unknown);
        }
        if is_sure_to_return {
            return;
        }
        self.may_have_ended = true;
        // Keep the highest: past a call that never returns, the next function makes calls too.
        match (self.called_at, self.get(SP)) {
            (Value::Is(old), Value::Is(new))
                if old.register == new.register && old.offset >= new.offset => {}
            (_, Value::Is(new)) if new.register != REALIGNED => self.called_at = Value::Is(new),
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

    pub fn execute(&mut self, instruction: &Instruction, info: &mut InstructionInfoFactory) {
        let target = register_operand(instruction, 0);
        let immediate = instruction.try_immediate(1).ok().map(|it| it as i64);
        let growth = i64::from(instruction.stack_pointer_increment());
        self.may_have_ended |= instruction.mnemonic() == Mnemonic::Syscall;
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
            (Mnemonic::And, Some(SP), _) => self.realign(),
            (Mnemonic::Mov, Some(SP), _) => self.reload(self.operand(instruction, 1)),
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

    fn realign(&mut self) {
        self.stores.retain(|(at, _)| at.register != REALIGNED);
        self.set(SP, Value::initial(REALIGNED));
    }

    fn reload(&mut self, mut stack: Value) {
        if let Value::At(slot) = stack
            && slot.register == SP
            && self.reloaded_from.is_none()
            && let Ok(offset) = slot.offset.try_into()
        {
            self.reloaded_from = Some(offset);
            stack = Value::initial(RELOADED);
        }
        self.set(SP, stack);
    }

    /// Whether this is an indirect jump that does not look like a `switch`, which indexes a table
    /// or adds an entry of one to its address.
    pub fn may_call_through(&self, instruction: &Instruction) -> bool {
        instruction.code() == Code::Jmp_rm64
            && instruction.memory_index() == Register::None
            && !self.has_just_added
    }

    /// Returns the rule for a path that began at the first instruction of a function.
    pub fn undo(&self, is_calling: bool) -> Option<Step> {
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

    /// Returns the rule for a path that leaves with `pushed` bytes on top of the return address.
    pub fn finish(&self, pushed: i64) -> Option<CodeRule<Step>> {
        let slot = self.get(SP).plus(pushed);
        let Value::Is(at) = slot else { return None };
        if self.load(slot) != Value::At(at) || at.register == REALIGNED {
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
        let base_slot = self.reloaded_from.filter(|_| at.register == RELOADED);
        let step = Step {
            cfa_register: base_slot.map_or(at.register, |_| RESULT),
            cfa_offset: cfa_offset.try_into().ok()?,
            saved,
        };
        Some(CodeRule { step, base_slot })
    }
}

pub(super) fn register_operand(instruction: &Instruction, index: u32) -> Option<u8> {
    let is_register = instruction.op_kind(index) == OpKind::Register;
    dwarf_number(instruction.op_register(index)).filter(|_| is_register)
}
