//! The general case: any row of a table, DWARF expressions included.

use gimli::{
    CfaRule, Evaluation, EvaluationResult, EvaluationStorage, Location, Piece, Register,
    RegisterRule, UnwindContext, UnwindExpression, Value,
};

use super::Arrival;
use crate::arch::{IP, REGISTER_COUNT, SP};
use crate::cfi::{Bytes, Entry};
use crate::{End, Image, Memory, Registers};

/// Expressions can loop.
const MAX_OPERATIONS: u32 = 256;

pub(super) fn step(
    image: &Image,
    offset: u64,
    context: &mut UnwindContext<usize>,
    registers: &mut Registers,
    memory: &impl Memory,
) -> Result<Arrival, End> {
    let entry = image
        .unwind_entry(offset)
        .ok()
        .flatten()
        .ok_or(End::BadTable)?;
    let row = entry.row(context, offset).ok_or(End::BadTable)?;
    let frame = Callee {
        entry: &entry,
        registers: *registers,
        memory,
    };
    let cfa = match *row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => {
            frame.register(register)?.wrapping_add_signed(offset)
        }
        CfaRule::Expression(expression) => frame.evaluate(expression, None)?,
    };
    let value = |register, rule| frame.recover(Register(register), rule, cfa);
    let ip = match row.register(Register(IP.into())).ok_or(End::BadTable)? {
        RegisterRule::Undefined => return Err(End::Complete),
        rule => value(IP.into(), rule)?,
    };
    let stated_sp = row.register(Register(SP.into()));
    let switches_stack = stated_sp.is_some() || entry.fde.is_signal_trampoline();
    let sp = stated_sp.map_or(Ok(cfa), |rule| value(SP.into(), rule))?;
    // `vfork` keeps its return address in a register, so the stack pointer may stay where it is.
    let before = (frame.registers.sp(), frame.registers.ip());
    if (sp, ip) == before || sp < before.0 && !switches_stack {
        return Err(End::NoProgress);
    }
    registers.return_to(ip, sp);
    for &(Register(number), ref rule) in row.registers() {
        if usize::from(number) >= REGISTER_COUNT || [SP, IP].contains(&(number as u8)) {
            continue;
        }
        match value(number, rule.clone()) {
            Ok(value) => registers.set(number as u8, value),
            Err(_) => registers.forget(number as u8),
        }
    }
    Ok(match entry.fde.is_signal_trampoline() {
        true => Arrival::Interrupted,
        false => Arrival::Return,
    })
}

struct Callee<'a, S> {
    entry: &'a Entry<'a>,
    registers: Registers,
    memory: &'a S,
}

impl<S: Memory> Callee<'_, S> {
    fn register(&self, register: Register) -> Result<u64, End> {
        self.registers.read(
            register.0.try_into().map_err(|_| End::BadTable)?,
            self.memory,
        )
    }

    fn load(&self, address: u64) -> Result<u64, End> {
        self.memory.read_u64(address).ok_or(End::StackMissing)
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
        let bytecode = self.entry.bytecode(expression).ok_or(End::BadTable)?;
        let mut evaluation =
            Evaluation::<_, OnStack>::new_in(bytecode, self.entry.fde.cie().encoding());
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

struct OnStack;

impl<'a> EvaluationStorage<Bytes<'a>> for OnStack {
    type Stack = [Value; 16];
    type ExpressionStack = [(Bytes<'a>, Bytes<'a>); 0];
    type Result = [Piece<Bytes<'a>>; 1];
}
