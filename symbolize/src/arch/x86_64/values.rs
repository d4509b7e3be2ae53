//! Works out the values that short, straight runs of code compute.

use foldhash::{HashMap, HashSet};
use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::abi::WORD;
use super::code::{MAX_INSTRUCTION, decode};
use super::registers::CALLEE_SAVED;
use crate::arch::common::{Getter, MachineCode};

/// A method that takes more instructions is no getter.
const MAX_STEPS: usize = 32;
/// The stack of the run lies where no process has memory.
const STACK: u64 = 1 << 62;
const ARGUMENTS: [Register; 4] = [Register::RDI, Register::RSI, Register::RDX, Register::RCX];

/// Whether the calling convention lets a callee overwrite the register with this DWARF number.
pub(crate) fn is_scratch(register: u8) -> bool {
    !CALLEE_SAVED.contains(&register)
}

/// Returns the offsets that the instructions of `code` take the address of.
pub(crate) fn taken_addresses(code: &[u8], start: u64) -> impl Iterator<Item = u64> {
    let takes = |it: &Instruction| it.mnemonic() == Mnemonic::Lea && it.is_ip_rel_memory_operand();
    decode(code, start)
        .filter(takes)
        .map(|it| it.ip_rel_memory_address())
}

/// Returns the first four arguments of the call that covers the offset `call`, where the
/// instructions right before it set them to constants. `code` is the function, from `start` on.
pub(crate) fn constant_arguments(code: &[u8], start: u64, call: u64) -> Option<[Option<u64>; 4]> {
    let targets = HashSet::from_iter(decode(code, start).map(|it| it.near_branch_target()));
    let mut machine = Machine::new(0, &|_| None);
    for instruction in decode(code, start) {
        if targets.contains(&instruction.ip()) {
            machine.forget();
        }
        if call < instruction.next_ip() {
            return Some(ARGUMENTS.map(|it| machine.register(it)));
        }
        if instruction.flow_control() != FlowControl::Next || machine.step(&instruction).is_none() {
            machine.forget();
        }
    }
    None
}

impl<C: MachineCode> Getter<'_, C> {
    /// Returns the result of the method at `offset`, or `None` if it does anything else.
    pub fn run(&self, mut offset: u64, object: u64) -> Option<u64> {
        let mut machine = Machine::new(self.base, self.read);
        (machine.registers).extend([(ARGUMENTS[0], object), (Register::RSP, STACK)]);
        for _ in 0..MAX_STEPS {
            let instruction = decode(&self.code.code(offset, MAX_INSTRUCTION), offset).next()?;
            let target = instruction.near_branch_target();
            offset = instruction.next_ip();
            match instruction.flow_control() {
                FlowControl::Next => machine.step(&instruction)?,
                FlowControl::Return => return machine.register(Register::RAX),
                flow @ (FlowControl::Call | FlowControl::UnconditionalBranch)
                    if (self.returns_first_word)(target) =>
                {
                    let result = machine.load(machine.register(ARGUMENTS[0])?)?;
                    if flow == FlowControl::UnconditionalBranch {
                        return Some(result);
                    }
                    machine.registers.insert(Register::RAX, result);
                }
                FlowControl::UnconditionalBranch => offset = target,
                _ => return None,
            }
        }
        None
    }
}

/// The registers and the words of the stack whose values are known.
struct Machine<'a> {
    registers: HashMap<Register, u64>,
    stored: HashMap<u64, Option<u64>>,
    base: u64,
    read: &'a dyn Fn(u64) -> Option<u64>,
}

impl<'a> Machine<'a> {
    fn new(base: u64, read: &'a dyn Fn(u64) -> Option<u64>) -> Self {
        Self {
            registers: HashMap::default(),
            stored: HashMap::default(),
            base,
            read,
        }
    }

    fn forget(&mut self) {
        self.registers.clear();
        self.stored.clear();
    }

    fn register(&self, register: Register) -> Option<u64> {
        self.registers.get(&register).copied()
    }

    fn load(&self, address: u64) -> Option<u64> {
        (self.stored.get(&address).copied()).unwrap_or_else(|| (self.read)(address))
    }

    /// Returns `None` for an instruction whose effect is not known.
    fn step(&mut self, instruction: &Instruction) -> Option<()> {
        let both = || {
            self.operand(instruction, 0)
                .zip(self.operand(instruction, 1))
        };
        let result = match instruction.mnemonic() {
            // A getter returns nothing that it restores from the stack.
            Mnemonic::Endbr64 | Mnemonic::Nop | Mnemonic::Leave => return Some(()),
            Mnemonic::Push => {
                let sp = self.registers.get_mut(&Register::RSP)?;
                *sp = sp.wrapping_sub(WORD);
                return Some(());
            }
            Mnemonic::Pop => None,
            Mnemonic::Mov => self.operand(instruction, 1),
            Mnemonic::Lea => self.address(instruction),
            Mnemonic::Add => both().map(|(left, right)| left.wrapping_add(right)),
            Mnemonic::Sub => both().map(|(left, right)| left.wrapping_sub(right)),
            _ => return None,
        };
        let register = instruction.op0_register();
        let result = match instruction.op0_kind() {
            OpKind::Memory if instruction.memory_size().size() == WORD as usize => {
                self.stored.insert(self.address(instruction)?, result);
                return Some(());
            }
            OpKind::Register if register.is_gpr64() => result,
            OpKind::Register if register.is_gpr32() => result.map(|it| (it as u32).into()),
            _ => return None,
        };
        match result {
            Some(value) => self.registers.insert(register.full_register(), value),
            None => self.registers.remove(&register.full_register()),
        };
        Some(())
    }

    fn operand(&self, instruction: &Instruction, index: u32) -> Option<u64> {
        match instruction.op_kind(index) {
            OpKind::Register => self.register(instruction.op_register(index).full_register()),
            OpKind::Memory => self.load(self.address(instruction)?),
            _ => instruction.try_immediate(index).ok(),
        }
    }

    fn address(&self, instruction: &Instruction) -> Option<u64> {
        let is_plain = instruction.memory_index() == Register::None;
        (is_plain && instruction.segment_prefix() == Register::None).then_some(())?;
        let start = match instruction.memory_base() {
            Register::RIP => self.base,
            register => self.register(register)?,
        };
        Some(start.wrapping_add(instruction.memory_displacement64()))
    }
}
