//! Tracks what a run of instructions does to the registers and the stack, and derives an unwind
//! rule from that.

use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::registers::{CALLEE_SAVED, FP, SP, dwarf_number};
use super::step::Step;
use crate::arch::common::CodeRule;
use crate::arch::saved::Saved;

pub(super) const WORD: i64 = super::abi::WORD as i64;
/// Every branch copies the stores. A path that saves more registers than this gives no rule.
const MAX_STORES: usize = 64;

/// A number that the simulation does not know, but can refer to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Base {
    /// What this register held at the start of the path.
    Register(u8),
    /// What memory held at the start, at this offset from that register's value.
    Loaded(u8, i32),
    /// The result of the instruction at this address, such as a realigned stack pointer.
    Computed(u32),
}

/// A base plus an offset.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Sum {
    base: Base,
    offset: i64,
}

/// What is known about the contents of a register or a stack slot.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Value {
    Unknown,
    Is(Sum),
    /// The word that memory held there at the start.
    At(Sum),
    /// The sum of two registers, which is how a `switch` computes its target.
    Added,
}

impl Value {
    fn of(base: Base) -> Self {
        Self::Is(Sum { base, offset: 0 })
    }

    fn initial(register: u8) -> Self {
        Self::of(Base::Register(register))
    }

    fn sum(self) -> Option<Sum> {
        match self {
            Self::Is(sum) => Some(sum),
            Self::At(Sum {
                base: Base::Register(register),
                offset,
            }) => Some(Sum {
                base: Base::Loaded(register, offset.try_into().ok()?),
                offset: 0,
            }),
            _ => None,
        }
    }

    fn plus(self, amount: i64) -> Self {
        self.sum().map_or(Self::Unknown, |sum| {
            let offset = sum.offset.wrapping_add(amount);
            Self::Is(Sum { offset, ..sum })
        })
    }
}

/// A bit for each general register.
pub(super) type RegisterSet = u16;

/// The state of the simulation after one sequence of instructions.
#[derive(Clone)]
pub(super) struct Path {
    pub ip: u64,
    registers: [Value; 16],
    stores: Vec<(Sum, Value)>,
    /// The stack pointer at the latest call.
    called_at: Option<Sum>,
    /// Whether the path has made a call or a system call that may never return.
    pub may_have_ended: bool,
    /// The end of the latest instruction that copied the stack pointer.
    copied_sp_until: Option<u64>,
}

impl Path {
    pub fn new(ip: u64) -> Self {
        let registers = std::array::from_fn(|register| Value::initial(register as u8));
        Self {
            ip,
            registers,
            stores: Vec::new(),
            called_at: None,
            may_have_ended: false,
            copied_sp_until: None,
        }
    }

    pub fn get(&self, register: u8) -> Value {
        self.registers[register as usize]
    }

    fn set(&mut self, register: u8, value: Value) {
        self.registers[register as usize] = match register {
            // Whatever the stack pointer becomes, the slots that it addresses can be told apart.
            SP => value.sum().map_or_else(|| self.computed(), Value::Is),
            _ => value,
        };
    }

    fn computed(&self) -> Value {
        Value::of(Base::Computed(self.ip as u32))
    }

    fn load(&self, address: Value) -> Value {
        let Some(address) = address.sum() else {
            return Value::Unknown;
        };
        let stored = self.stores.iter().find(|(at, _)| *at == address);
        stored.map_or(Value::At(address), |&(_, value)| value)
    }

    fn store(&mut self, address: Value, value: Value) {
        let Some(address) = address.sum() else { return };
        self.stores.retain(|(at, _)| *at != address);
        if self.stores.len() == MAX_STORES {
            let is_needed = |value: Value| {
                value.sum().is_some_and(|it| it.base == Base::Register(SP))
                    || CALLEE_SAVED.map(Value::initial).contains(&value)
            };
            match self.stores.iter().position(|it| !is_needed(it.1)) {
                Some(index) => drop(self.stores.remove(index)),
                None => return self.registers = [Value::Unknown; 16],
            }
        }
        self.stores.push((address, value));
    }

    fn pop(&mut self) -> Value {
        let top = self.get(SP);
        self.set(SP, top.plus(WORD));
        self.load(top)
    }

    /// Returns the registers that hold what they held at the start.
    pub fn unchanged(&self) -> RegisterSet {
        let registers = (0..16).filter(|&it| self.get(it) == Value::initial(it));
        registers.fold(0, |set, it| set | 1 << it)
    }

    /// Passes a call. `kept` has the registers that the callee leaves alone, if it is sure to return.
    pub fn call(&mut self, kept: Option<RegisterSet>) {
        let is_kept =
            |it| it == SP || CALLEE_SAVED.contains(&it) || kept.unwrap_or(0) & 1 << it != 0;
        for register in (0..16).filter(|&it| !is_kept(it)) {
            self.set(register, Value::Unknown);
        }
        if kept.is_none() {
            self.may_end();
        }
    }

    /// Notes that the call in progress may never return.
    pub fn may_end(&mut self) {
        self.may_have_ended = true;
        // Keep the highest: past a call that never returns, the next function makes calls too.
        match (self.called_at, self.get(SP).sum()) {
            (Some(old), Some(new)) if old.base == new.base && old.offset >= new.offset => {}
            (_, Some(new)) if !matches!(new.base, Base::Computed(_)) => self.called_at = Some(new),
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
        let has_just_copied_sp = self.copied_sp_until == Some(instruction.ip());
        if instruction.mnemonic() == Mnemonic::Mov && instruction.op1_register() == Register::RSP {
            self.copied_sp_until = Some(instruction.next_ip());
        }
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
            // This switches fibers. The stack that it leaves will resume by the same instructions,
            // so they describe that stack too.
            (Mnemonic::Mov, Some(SP), _) if has_just_copied_sp => {}
            (Mnemonic::And, Some(target), _) => self.set(target, self.computed()),
            (Mnemonic::Mov, Some(target), _) => self.set(target, self.operand(instruction, 1)),
            (Mnemonic::Mov, None, _) if instruction.op0_kind() == OpKind::Memory => {
                self.store(self.address(instruction), self.operand(instruction, 1));
            }
            (Mnemonic::Lea, Some(target), _) if instruction.memory_index() != Register::None => {
                self.set(target, Value::Added);
            }
            (Mnemonic::Lea, Some(target), _) => self.set(target, self.address(instruction)),
            (Mnemonic::Add, Some(target), Some(amount)) => {
                self.set(target, self.get(target).plus(amount))
            }
            (Mnemonic::Add, Some(target), None) if instruction.op1_kind() == OpKind::Register => {
                self.set(target, Value::Added);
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

    /// Whether this is an indirect jump that looks like a `switch`, which indexes a table or adds
    /// an entry of one to its address.
    pub fn is_switch(&self, instruction: &Instruction) -> bool {
        instruction.code() == Code::Jmp_rm64
            && (instruction.memory_index() != Register::None
                || self.operand(instruction, 0) == Value::Added)
    }

    /// Returns how far `value` lies below the first stack pointer.
    fn depth(value: Value) -> Option<i64> {
        let sum = value.sum().filter(|it| it.base == Base::Register(SP))?;
        sum.offset.checked_neg()
    }

    /// Whether the stack pointer is below where it began, or may be.
    pub fn has_frame(&self) -> bool {
        Self::depth(self.get(SP)).is_none_or(|it| it > 0)
    }

    /// Returns the rule for a path that began at the first instruction of a function.
    pub fn undo(&self, is_calling: bool) -> Option<Step> {
        let depth = |value| Self::depth(value).filter(|&it| it >= 0);
        let keeps_frame_pointer = self.load(self.get(FP)) == Value::initial(FP);
        let bases = keeps_frame_pointer.then_some(FP).into_iter().chain([SP]);
        let (cfa_register, below) =
            (bases.chain(CALLEE_SAVED)).find_map(|it| Some((it, depth(self.get(it))?)))?;
        if is_calling && !self.has_frame() {
            return None;
        }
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
        let at = slot.sum().filter(|&at| self.load(slot) == Value::At(at))?;
        let (cfa_register, base_slot) = match at.base {
            Base::Register(register) => (register, None),
            Base::Loaded(register, offset) if i64::from(offset) % WORD == 0 => {
                (register, Some((i64::from(offset) / WORD).try_into().ok()?))
            }
            _ => return None,
        };
        // A function that calls has a frame, if only for alignment. A path that shows none has run
        // past a call that never returns, into the next function.
        if (self.called_at).is_some_and(|call| call.base == at.base && call.offset >= at.offset) {
            return None;
        }
        let cfa_offset = at.offset.checked_add(WORD)?;
        let saved = CALLEE_SAVED.map(|register| match self.get(register) {
            value if value == Value::initial(register) => Saved::UNCHANGED,
            Value::At(sum) if sum.base == at.base => {
                Saved::at(sum.offset.wrapping_sub(cfa_offset)).unwrap_or(Saved::LOST)
            }
            _ => Saved::LOST,
        });
        let step = Step {
            cfa_register,
            cfa_offset: cfa_offset.try_into().ok()?,
            saved,
        };
        Some(base_slot.map_or(CodeRule::Step(step), |it| CodeRule::Realigned(it, step)))
    }

    /// Returns the rule for a path that leaves by this indirect jump.
    pub fn finish_by_jump(&self, jump: &Instruction) -> Option<CodeRule<Step>> {
        let (rule, target) = (self.finish(0)?, self.operand(jump, 0));
        let register = (0..16).find(|&it| target == Value::initial(it));
        let is_popped = target == self.load(self.get(SP).plus(-WORD));
        Some(match rule {
            CodeRule::Step(step) if register.is_some() || is_popped => {
                CodeRule::Jump(register, step)
            }
            _ => rule,
        })
    }
}

pub(super) fn register_operand(instruction: &Instruction, index: u32) -> Option<u8> {
    let is_register = instruction.op_kind(index) == OpKind::Register;
    dwarf_number(instruction.op_register(index)).filter(|_| is_register)
}
