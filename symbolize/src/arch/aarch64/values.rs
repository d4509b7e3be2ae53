//! Works out the values that short, straight runs of code compute.

use foldhash::{HashMap, HashSet};

use super::abi::{INSTRUCTION, WORD};
use super::code::{page_references, read};
use super::instruction::Instruction;
use super::operation::{Operation, ZERO};
use super::registers::{CALLEE_SAVED, SP};
use crate::arch::common::{Flow, Getter, MachineCode};

/// A method that takes more instructions is no getter.
const MAX_STEPS: usize = 32;
/// The stack of the run lies where no process has memory.
const STACK: u64 = 1 << 62;

/// Whether the calling convention lets a callee overwrite the register with this DWARF number.
pub(crate) fn is_scratch(register: u8) -> bool {
    !CALLEE_SAVED.contains(&register)
}

/// Returns the offsets that the instructions of `code` take the address of.
pub(crate) fn taken_addresses(code: &[u8], start: u64) -> impl Iterator<Item = u64> {
    let references = page_references(Instruction::words(code, start));
    references.filter_map(|(it, address)| {
        (!matches!(it.operation(), Operation::Access(_))).then_some(address)
    })
}

/// Returns the first four arguments of the call that covers the offset `call`, where the
/// instructions right before it set them to constants. `code` is the function, from `start` on.
pub(crate) fn constant_arguments(code: &[u8], start: u64, call: u64) -> Option<[Option<u64>; 4]> {
    let targets =
        HashSet::from_iter(Instruction::words(code, start).filter_map(|it| it.jump_target()));
    let new = || Machine::new(0, &|_| None);
    let mut machine = new();
    for instruction in Instruction::words(code, start) {
        if targets.contains(&instruction.address()) {
            machine = new();
        }
        if call < instruction.end() {
            return Some([0, 1, 2, 3].map(|it| machine.get(it)));
        }
        match instruction.flow() {
            Flow::Next => machine.step(instruction.operation()),
            _ => machine = new(),
        }
    }
    None
}

impl<C: MachineCode> Getter<'_, C> {
    /// Returns the result of the method at `offset`, or `None` if it does anything else.
    pub fn run(&self, mut offset: u64, object: u64) -> Option<u64> {
        let mut machine = Machine::new(self.base, self.read);
        machine.set(0, Some(object));
        machine.set(SP, Some(STACK));
        for _ in 0..MAX_STEPS {
            let instruction = read(self.code, offset, INSTRUCTION).pop()?;
            offset = instruction.end();
            match instruction.flow() {
                Flow::Next => machine.step(instruction.operation()),
                Flow::Return => return machine.get(0),
                Flow::Jump(callee) if (self.returns_first_word)(callee) => {
                    return machine.load(machine.get(0)?);
                }
                Flow::Call(Some(callee)) if (self.returns_first_word)(callee) => {
                    machine.set(0, machine.load(machine.get(0)?))
                }
                Flow::Jump(target) => offset = target,
                _ => return None,
            }
        }
        None
    }
}

/// The registers and the words of the stack whose values are known.
struct Machine<'a> {
    registers: HashMap<u8, Option<u64>>,
    stored: HashMap<u64, Option<u64>>,
    base: u64,
    read: &'a dyn Fn(u64) -> Option<u64>,
}

impl<'a> Machine<'a> {
    fn new(base: u64, read: &'a dyn Fn(u64) -> Option<u64>) -> Self {
        let (registers, stored) = Default::default();
        Self {
            registers,
            stored,
            base,
            read,
        }
    }

    fn get(&self, register: u8) -> Option<u64> {
        if register == ZERO {
            Some(0)
        } else {
            *self.registers.get(&register)?
        }
    }

    fn set(&mut self, register: u8, value: Option<u64>) {
        self.registers.insert(register, value);
    }

    fn load(&self, address: u64) -> Option<u64> {
        (self.stored.get(&address).copied()).unwrap_or_else(|| (self.read)(address))
    }

    fn step(&mut self, operation: Operation) {
        let plus = |value: Option<u64>, amount| value.map(|it| it.wrapping_add_signed(amount));
        match operation {
            Operation::Add { to, from, amount } => self.set(to, plus(self.get(from), amount)),
            Operation::Constant { to, value } => self.set(to, Some(value)),
            Operation::Insert { to, value, shift } => self.set(
                to,
                self.get(to)
                    .map(|old| old & !(0xffff << shift) | value << shift),
            ),
            Operation::Address { to, address, .. } => {
                self.set(to, Some(self.base.wrapping_add(address)))
            }
            Operation::Access(access) => {
                let base = self.get(access.base);
                for (register, index) in access.registers.into_iter().flatten().zip(0..) {
                    let slot = plus(base, access.offset + index * WORD as i64);
                    if access.is_load {
                        self.set(
                            register,
                            slot.filter(|_| access.is_whole)
                                .and_then(|it| self.load(it)),
                        );
                    } else if let Some(slot) = slot {
                        self.stored
                            .insert(slot, self.get(register).filter(|_| access.is_whole));
                    }
                }
                if access.writeback != 0 {
                    self.set(access.base, plus(base, access.writeback));
                }
            }
            _ => self
                .registers
                .retain(|&register, _| !operation.writes(register)),
        }
    }
}
