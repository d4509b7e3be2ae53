//! Evaluates the rows of unwind tables that do not fit a `Step`, including DWARF expressions.

use foldhash::HashMap;
use gimli::{
    CfaRule, Encoding, Evaluation, EvaluationResult, EvaluationStorage, LittleEndian, Location,
    Piece, Register, RegisterRule, UnwindContext, UnwindExpression, Value,
};

use crate::address::{ModuleOffset, ProcessAddress};
use crate::arch::{
    REGISTER_COUNT, RETURN_ADDRESS, Registers, SP, UNSTATED_RETURN_ADDRESS, constant_register,
};
use crate::cfi::{self, Bytes};
use crate::elf::Image;
use crate::stack::{Arrival, End, Memory};

/// Expressions can loop. One that takes more steps ends the stack as a bad table.
const MAX_OPERATIONS: u32 = 256;
/// Each cached row has a copy of its expressions. One with more bytes counts as a bad table.
const MAX_EXPRESSION: usize = 256;
const MAX_CACHED_ROWS: usize = 2048;

/// A cache of the rows that were last used, since finding one runs its entry from the start.
#[derive(Default)]
pub(super) struct Rows(HashMap<(u64, ModuleOffset), Option<Row>>);

impl Rows {
    pub fn get(
        &mut self,
        image: &Image,
        offset: ModuleOffset,
        context: &mut UnwindContext<usize>,
    ) -> Option<&Row> {
        if self.0.len() == MAX_CACHED_ROWS {
            self.0.clear();
        }
        let slot = self.0.entry((image.id(), offset));
        slot.or_insert_with(|| Row::find(image, offset, context))
            .as_ref()
    }
}

/// A row of an unwind table, with copies of the expressions that it refers to.
pub(super) struct Row {
    cfa: CfaRule<usize>,
    registers: Vec<(Register, RegisterRule<usize>)>,
    expressions: Vec<(UnwindExpression<usize>, Vec<u8>)>,
    encoding: Encoding,
    is_signal_trampoline: bool,
}

impl Row {
    fn find(
        image: &Image,
        offset: ModuleOffset,
        context: &mut UnwindContext<usize>,
    ) -> Option<Self> {
        let entry = cfi::entry(image, offset.0).ok()??;
        let row = entry.row(context, offset.0)?;
        let is_general = |it: &&(Register, _)| usize::from(it.0.0) < REGISTER_COUNT;
        let registers: Vec<_> = row.registers().filter(is_general).cloned().collect();
        let of_cfa = match *row.cfa() {
            CfaRule::Expression(expression) => Some(expression),
            CfaRule::RegisterAndOffset { .. } => None,
        };
        let of_registers = registers.iter().filter_map(|(_, rule)| match *rule {
            RegisterRule::Expression(it) | RegisterRule::ValExpression(it) => Some(it),
            _ => None,
        });
        let expressions = (of_registers.chain(of_cfa))
            .filter(|it| it.length <= MAX_EXPRESSION)
            .filter_map(|it| Some((it, entry.bytecode(it)?.to_vec())));
        Some(Self {
            cfa: row.cfa().clone(),
            expressions: expressions.collect(),
            registers,
            encoding: entry.fde.cie().encoding(),
            is_signal_trampoline: entry.fde.is_signal_trampoline(),
        })
    }

    fn register(&self, wanted: Register) -> Option<RegisterRule<usize>> {
        let found = self.registers.iter().find(|(it, _)| *it == wanted);
        found.map(|(_, rule)| rule.clone())
    }

    pub fn step(&self, registers: &mut Registers, memory: &impl Memory) -> Result<Arrival, End> {
        let frame = Callee {
            row: self,
            registers: *registers,
            memory,
        };
        let cfa = match self.cfa {
            CfaRule::RegisterAndOffset { register, offset } => {
                frame.register(register)?.wrapping_add_signed(offset)
            }
            CfaRule::Expression(expression) => frame.evaluate(expression, None)?,
        };
        let value = |register, rule| frame.recover(Register(register), rule, cfa);
        let stated_ip = self.register(Register(RETURN_ADDRESS.into()));
        let ip = match stated_ip.or(UNSTATED_RETURN_ADDRESS).ok_or(End::BadTable)? {
            RegisterRule::Undefined => return Err(End::Complete),
            rule => value(RETURN_ADDRESS.into(), rule)?,
        };
        let stated_sp = self.register(Register(SP.into()));
        let switches_stack = stated_sp.is_some() || self.is_signal_trampoline;
        let sp = stated_sp.map_or(Ok(cfa), |rule| value(SP.into(), rule))?;
        let (ip, sp) = (ProcessAddress(ip), ProcessAddress(sp));
        // A return address in a register, as in `vfork`, lets the stack pointer stay where it is.
        let before = (frame.registers.sp(), frame.registers.ip());
        if (sp, ip) == before || sp < before.0 && !switches_stack {
            return Err(End::NoProgress);
        }
        registers.return_to(ip, sp);
        for &(Register(number), ref rule) in &self.registers {
            if [SP, RETURN_ADDRESS].contains(&(number as u8)) {
                continue;
            }
            // After an epilogue has popped the frame pointer, gcc's table for a realigned stack still
            // finds the saved registers by it. They are restored by then, and the slots are not theirs.
            if let (RegisterRule::Expression(slot), CfaRule::RegisterAndOffset { .. }) =
                (rule, &self.cfa)
                && !switches_stack
                && let Ok(slot) = frame.evaluate(*slot, Some(cfa))
                && !(before.0.0..cfa).contains(&slot)
            {
                continue;
            }
            match value(number, rule.clone()) {
                Ok(value) => registers.values.set(number as u8, value),
                Err(_) => registers.values.forget(number as u8),
            }
        }
        Ok(match self.is_signal_trampoline {
            true => Arrival::Interrupted,
            false => Arrival::Return,
        })
    }
}

/// The frame that is being left, whose registers the row's rules refer to.
struct Callee<'a, S> {
    row: &'a Row,
    registers: Registers,
    memory: &'a S,
}

impl<S: Memory> Callee<'_, S> {
    fn register(&self, register: Register) -> Result<u64, End> {
        if let Some(value) = constant_register(register.0) {
            return Ok(value);
        }
        self.registers.values.read(
            register.0.try_into().map_err(|_| End::BadTable)?,
            self.memory,
        )
    }

    fn load(&self, address: u64) -> Result<u64, End> {
        self.memory
            .read_u64(ProcessAddress(address))
            .ok_or(End::StackMissing)
    }

    fn recover(&self, register: Register, rule: RegisterRule<usize>, cfa: u64) -> Result<u64, End> {
        match rule {
            RegisterRule::SameValue => self.register(register),
            RegisterRule::Register(other) => self.register(other),
            RegisterRule::Offset(offset) => self.load(cfa.wrapping_add_signed(offset)),
            RegisterRule::ValOffset(offset) => Ok(cfa.wrapping_add_signed(offset)),
            RegisterRule::Expression(expression) => {
                self.load(self.evaluate(expression, Some(cfa))?)
            }
            RegisterRule::ValExpression(expression) => self.evaluate(expression, Some(cfa)),
            RegisterRule::Constant(value) => Ok(value),
            RegisterRule::Undefined | RegisterRule::Architectural => Err(End::NoRule),
        }
    }

    fn evaluate(&self, expression: UnwindExpression<usize>, cfa: Option<u64>) -> Result<u64, End> {
        let mut known = self.row.expressions.iter();
        let (_, bytecode) = known.find(|it| it.0 == expression).ok_or(End::BadTable)?;
        let bytecode = Bytes::new(bytecode, LittleEndian);
        let mut evaluation = Evaluation::<_, OnStack>::new_in(bytecode, self.row.encoding);
        evaluation.set_max_iterations(MAX_OPERATIONS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.map_err(|_| End::BadTable)? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(self.register(register)?))
                }
                EvaluationResult::RequiresMemory {
                    address,
                    size: size @ 1..=8,
                    ..
                } => {
                    let mask = u64::MAX >> (64 - 8 * size);
                    evaluation.resume_with_memory(Value::Generic(self.load(address)? & mask))
                }
                _ => return Err(End::BadTable),
            };
        }
        match evaluation.as_result() {
            [
                Piece {
                    location: Location::Address { address },
                    ..
                },
            ] => Ok(*address),
            _ => Err(End::BadTable),
        }
    }
}

/// Makes gimli evaluate expressions without allocating.
struct OnStack;

impl<'a> EvaluationStorage<Bytes<'a>> for OnStack {
    type Stack = [Value; 16];
    type ExpressionStack = [(Bytes<'a>, Bytes<'a>); 0];
    type Result = [Piece<Bytes<'a>>; 1];
}
