//! Tracks what a run of instructions does to the registers and the stack, and derives an unwind
//! rule from that.

use super::abi::WORD;
use super::operation::{Access, Operation, ZERO};
use super::registers::{CALLEE_SAVED, FP, LR, SP};
use super::step::{Link, Step};
use crate::arch::saved::Saved;

/// Every branch copies the stores. Further ones are not remembered.
const MAX_STORES: usize = 64;

/// What a register held at the start of the path, plus an offset.
type Sum = (u8, i64);

/// What is known about the contents of a register or a stack slot.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Value {
    Unknown,
    Constant(u64),
    Is(Sum),
    /// The word that memory held there at the start.
    At(Sum),
    /// An entry of a table, or its sum with an address, which is how a `switch` computes its target.
    Case,
}

impl Value {
    fn plus(self, amount: i64) -> Self {
        match self {
            _ if amount == 0 => self,
            Self::Is((base, offset)) => Self::Is((base, offset.wrapping_add(amount))),
            Self::Constant(value) => Self::Constant(value.wrapping_add_signed(amount)),
            _ => Self::Unknown,
        }
    }

    fn sum(self) -> Option<Sum> {
        match self {
            Self::Is(sum) => Some(sum),
            _ => None,
        }
    }
}

/// The state of the simulation after one sequence of instructions.
#[derive(Clone)]
pub(super) struct Path {
    pub ip: u64,
    registers: [Value; ZERO as usize],
    stores: Vec<(Sum, Value)>,
}

impl Path {
    pub fn new(ip: u64) -> Self {
        Self {
            ip,
            registers: std::array::from_fn(|register| Value::Is((register as u8, 0))),
            stores: Vec::new(),
        }
    }

    pub fn get(&self, register: u8) -> Value {
        (self.registers.get(usize::from(register)).copied()).unwrap_or(Value::Constant(0))
    }

    pub fn set(&mut self, register: u8, value: Value) {
        if let Some(place) = self.registers.get_mut(usize::from(register)) {
            *place = value;
        }
    }

    /// Passes a call. The link register is lost, so a path that runs past a call that never returns
    /// finds no return address in the next function.
    pub fn call(&mut self, keeps_scratch: bool) {
        self.set(LR, Value::Unknown);
        if !keeps_scratch {
            self.registers[..CALLEE_SAVED[0].into()].fill(Value::Unknown);
        }
    }

    pub fn execute(&mut self, operation: Operation) {
        match operation {
            // This switches fibers. The stack that it leaves will resume by the same instructions,
            // so they describe that stack too.
            Operation::Add {
                to: SP,
                from,
                amount: 0,
            } if from != FP && self.has_saved_sp() && Self::depth(self.get(from)).is_none() => {}
            Operation::Add { to, from, amount } => self.set(to, self.get(from).plus(amount)),
            Operation::Constant { to, value } => self.set(to, Value::Constant(value)),
            Operation::Insert { to, value, shift } => match self.get(to) {
                Value::Constant(old) => self.set(
                    to,
                    Value::Constant(old & !(0xffff << shift) | value << shift),
                ),
                _ => self.set(to, Value::Unknown),
            },
            Operation::Sum {
                to,
                left,
                right,
                subtracts,
                shift,
                ..
            } => {
                let sum = match self.get(right) {
                    Value::Constant(size) if subtracts => {
                        self.get(left).plus(((size << shift) as i64).wrapping_neg())
                    }
                    Value::Constant(size) => self.get(left).plus((size << shift) as i64),
                    _ => Value::Case,
                };
                self.set(to, sum);
            }
            Operation::Indexed { to, .. } => self.set(to, Value::Case),
            Operation::Access(access) => self.access(access),
            Operation::Address { to, .. } | Operation::Literal { to, .. } => {
                self.set(to, Value::Unknown)
            }
            Operation::Other(written) => written
                .into_iter()
                .for_each(|it| self.set(it, Value::Unknown)),
            Operation::Compare { .. } => {}
        }
    }

    /// Whether another register than the frame pointer has a copy of the stack pointer.
    fn has_saved_sp(&self) -> bool {
        self.registers[..FP.into()].contains(&self.get(SP))
    }

    fn access(&mut self, access: Access) {
        let base = self.get(access.base);
        for (register, index) in access.registers.into_iter().flatten().zip(0..) {
            let slot = base
                .plus(access.offset + index * WORD as i64)
                .sum()
                .filter(|_| access.is_whole);
            match (access.is_load, slot) {
                (true, _) => self.set(register, slot.map_or(Value::Unknown, |it| self.load(it))),
                (false, Some(slot)) => {
                    self.stores.retain(|it| it.0 != slot);
                    if self.stores.len() < MAX_STORES {
                        self.stores.push((slot, self.get(register)));
                    }
                }
                (false, None) => {}
            }
        }
        if access.writeback != 0 {
            self.set(access.base, base.plus(access.writeback));
        }
    }

    fn load(&self, slot: Sum) -> Value {
        (self.stores.iter().find(|it| it.0 == slot)).map_or(Value::At(slot), |it| it.1)
    }

    /// Returns how far `value` lies below the first stack pointer.
    fn depth(value: Value) -> Option<i64> {
        value.sum().filter(|it| it.0 == SP)?.1.checked_neg()
    }

    /// Whether the stack pointer is below where it began, or may be.
    pub fn has_frame(&self) -> bool {
        Self::depth(self.get(SP)).is_none_or(|it| it > 0)
    }

    /// Returns the rule for a path that began at the first instruction of a function.
    pub fn undo(&self) -> Option<Step> {
        let depth = |register| Self::depth(self.get(register)).filter(|&it| it >= 0);
        let (cfa_register, size) = [FP, SP]
            .into_iter()
            .chain(CALLEE_SAVED)
            .find_map(|it| Some((it, depth(it)?)))?;
        let in_use = depth(SP).unwrap_or(i64::MAX);
        let slot_of = |register| {
            let stores = self
                .stores
                .iter()
                .filter(|it| it.1 == Value::Is((register, 0)));
            (stores.filter_map(|it| Self::depth(Value::Is(it.0))))
                .find(|it| (1..=in_use).contains(it))
        };
        let link = match slot_of(LR) {
            Some(depth) => Link::Slot((-depth).try_into().ok()?),
            None => Link::Register((0..=LR).rfind(|&it| self.get(it) == Value::Is((LR, 0)))?),
        };
        let saved = CALLEE_SAVED.map(|register| match slot_of(register) {
            Some(depth) => Saved::at(-depth).unwrap_or(Saved::LOST),
            None if self.get(register) == Value::Is((register, 0)) => Saved::UNCHANGED,
            None => Saved::LOST,
        });
        Some(Step {
            cfa_register,
            cfa_offset: size.try_into().ok()?,
            link,
            saved,
        })
    }

    /// Returns the rule for a path that leaves for the address in `link`, once `pushed` bytes are popped.
    pub fn finish(&self, link: u8, pushed: i64) -> Option<Step> {
        let (cfa_register, cfa) = self.get(SP).plus(pushed).sum()?;
        let slot_of = |register| match self.get(register) {
            Value::At((base, offset)) if base == cfa_register => offset.checked_sub(cfa),
            _ => None,
        };
        let link = match self.get(link) {
            Value::Is((register, 0)) => Link::Register(register),
            _ => Link::Slot(slot_of(link)?.try_into().ok()?),
        };
        let saved = CALLEE_SAVED.map(|register| match self.get(register) {
            Value::Is(sum) if sum == (register, 0) => Saved::UNCHANGED,
            _ => slot_of(register).and_then(Saved::at).unwrap_or(Saved::LOST),
        });
        Some(Step {
            cfa_register,
            cfa_offset: cfa.try_into().ok()?,
            link,
            saved,
        })
    }
}
