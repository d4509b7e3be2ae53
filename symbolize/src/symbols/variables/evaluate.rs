//! Runs the variables' expressions against a saved stack.

use std::cell::Cell;

use gimli::{
    Evaluation, EvaluationResult, Expression, LittleEndian, Location, Operation, Piece, Register,
    Value, ValueType,
};

use super::program::{Program, look_up};
use super::scalar::{Type, number};
use super::scopes::{Callee, Declared, Parameter, Place, Scopes};
use crate::arch::{self, WORD};
use crate::cfi::Bytes;
use crate::saved_stack::SavedStack;

/// Expressions can loop, and can refer to those of the caller. A value that takes more steps in one
/// expression, or more expressions, is unavailable.
const MAX_OPERATIONS: u32 = 256;
const MAX_EXPRESSIONS: u32 = 128;
/// Further variables of one stack are left out, to bound the size of a crash.
const MAX_VARIABLES: usize = 2048;

/// An argument or a local, with its value as text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    pub name: String,
    pub is_argument: bool,
    pub value: Result<String, NoValue>,
}

/// Why a variable has no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoValue {
    /// The debug information says that the value is gone.
    OptimizedOut,
    /// The value may exist, but not in what was kept of the thread.
    Unavailable,
    /// It is an argument whose type is a structure or the like.
    NotScalar,
}

use NoValue::{OptimizedOut, Unavailable};

impl From<gimli::Error> for NoValue {
    fn from(_: gimli::Error) -> Self {
        Unavailable
    }
}

impl<M: Copy> SavedStack<M> {
    /// Returns the variables of each frame's functions, the innermost inlined one first. `scopes`
    /// has an item for each frame.
    pub fn variables(&self, scopes: &[Option<&Scopes>]) -> Vec<Vec<Vec<Variable>>> {
        let mut room = MAX_VARIABLES;
        let of_frame = |frame: usize| {
            let functions = scopes[frame].map_or(&[][..], |it| &it.functions);
            let of_function = |(level, declared): (usize, &Vec<Declared>)| {
                let evaluator = || Evaluator {
                    stack: self,
                    scopes,
                    is_inlined: level + 1 < functions.len(),
                    expressions_left: Cell::new(MAX_EXPRESSIONS),
                };
                let declared = &declared[..declared.len().min(room)];
                room -= declared.len();
                let variable = |it: &Declared| Variable {
                    name: it.name.clone(),
                    is_argument: it.is_argument,
                    value: evaluator().text(frame, it),
                };
                declared.iter().map(variable).collect()
            };
            functions.iter().enumerate().map(of_function).collect()
        };
        (0..scopes.len().min(self.frames.len()))
            .map(of_frame)
            .collect()
    }
}

/// The evaluation of one variable.
struct Evaluator<'a, M> {
    stack: &'a SavedStack<M>,
    scopes: &'a [Option<&'a Scopes>],
    is_inlined: bool,
    expressions_left: Cell<u32>,
}

impl<M: Copy> Evaluator<'_, M> {
    fn text(&self, frame: usize, declared: &Declared) -> Result<String, NoValue> {
        let (bytes, scalar) = match (&declared.place, &declared.kind) {
            (Place::Nowhere, _) => return Err(OptimizedOut),
            (_, Type::Compound) => return Err(NoValue::NotScalar),
            (Place::Unknown, _) | (_, Type::Unknown) => return Err(Unavailable),
            (Place::Constant(bytes), Type::Scalar(scalar)) => (bytes.clone(), scalar),
            (Place::Computed(program), Type::Scalar(scalar)) => {
                let mut bytes = Vec::new();
                for piece in self.run(frame, program)? {
                    bytes.extend(self.piece(frame, &piece, scalar.size)?);
                }
                (bytes, scalar)
            }
        };
        Ok(scalar.text(number(bytes.get(..scalar.size).ok_or(Unavailable)?)))
    }

    /// Returns the bytes of one piece of a value of `whole` bytes.
    fn piece(&self, frame: usize, piece: &Piece<Bytes>, whole: usize) -> Result<Vec<u8>, NoValue> {
        let size = match (piece.size_in_bits, piece.bit_offset) {
            (None, _) => whole,
            (Some(bits), None | Some(0)) if bits % 8 == 0 => whole.min(bits as usize / 8),
            _ => return Err(Unavailable),
        };
        let bytes = match piece.location {
            Location::Empty => return Err(OptimizedOut),
            Location::Register { register } => self.register(frame, register)?.to_le_bytes().into(),
            Location::Address { address } => self.stack.bytes(address, size).ok_or(Unavailable)?,
            Location::Bytes { value } => value.to_vec(),
            Location::Value { value } => match value {
                Value::F32(value) => value.to_le_bytes().into(),
                Value::F64(value) => value.to_le_bytes().into(),
                value => {
                    let size = value.value_type().bit_size(u64::MAX) as usize / 8;
                    value.to_u64(u64::MAX)?.to_le_bytes()[..size].into()
                }
            },
            Location::ImplicitPointer { .. } => return Err(Unavailable),
        };
        Ok(bytes.get(..size).ok_or(Unavailable)?.into())
    }

    fn run<'p>(
        &self,
        frame: usize,
        program: &'p Program,
    ) -> Result<Vec<Piece<Bytes<'p>>>, NoValue> {
        let left = self.expressions_left.get().checked_sub(1);
        self.expressions_left.set(left.ok_or(Unavailable)?);
        let value_type = |offset| look_up(&program.types, offset).ok_or(Unavailable);
        let typed = |offset, bytes: &[u8]| -> Result<Value, NoValue> {
            match value_type(offset)? {
                ValueType::Generic => Ok(Value::Generic(number(bytes) as u64)),
                other => Ok(Value::parse(other, Bytes::new(bytes, LittleEndian))?),
            }
        };
        let base = self.stack.base(frame);
        let mut run = Evaluation::new(Bytes::new(&program.bytes, LittleEndian), program.encoding);
        run.set_max_iterations(MAX_OPERATIONS);
        let mut state = run.evaluate()?;
        loop {
            state = match state {
                EvaluationResult::Complete => return Ok(run.result()),
                EvaluationResult::RequiresMemory {
                    address,
                    size,
                    base_type,
                    ..
                } => {
                    let bytes = self.stack.bytes(address, size.into()).ok_or(Unavailable)?;
                    run.resume_with_memory(typed(base_type, &bytes)?)
                }
                EvaluationResult::RequiresRegister {
                    register,
                    base_type,
                } => {
                    let bytes = self.register(frame, register)?.to_le_bytes();
                    run.resume_with_register(typed(base_type, &bytes)?)
                }
                EvaluationResult::RequiresFrameBase => {
                    let program = self.scopes[frame].and_then(|it| it.frame_base.as_ref());
                    run.resume_with_frame_base(self.address(frame, program)?)
                }
                EvaluationResult::RequiresCallFrameCfa => {
                    let caller = self.stack.registers[self.caller(frame)?];
                    run.resume_with_call_frame_cfa(caller.sp().0)
                }
                EvaluationResult::RequiresEntryValue(expression) => {
                    let register = entry_register(expression, program).ok_or(Unavailable)?;
                    run.resume_with_entry_value(self.passed(frame, Parameter::Register(register))?)
                }
                EvaluationResult::RequiresParameterRef(offset) => {
                    let id = look_up(&program.parameters, offset).ok_or(Unavailable)?;
                    let value = self.passed(frame, Parameter::Removed(id))?;
                    run.resume_with_parameter_ref(value.to_u64(u64::MAX)?)
                }
                EvaluationResult::RequiresRelocatedAddress(offset) => {
                    run.resume_with_relocated_address(base.wrapping_add(offset))
                }
                EvaluationResult::RequiresIndexedAddress { index, relocate } => {
                    let address = look_up(&program.addresses, index).ok_or(Unavailable)?;
                    let base = if relocate { base } else { 0 };
                    run.resume_with_indexed_address(base.wrapping_add(address))
                }
                EvaluationResult::RequiresBaseType(offset) => {
                    run.resume_with_base_type(value_type(offset)?)
                }
                _ => return Err(Unavailable),
            }?;
        }
    }

    /// Evaluates an expression that gives an address, or the register that holds it.
    fn address(&self, frame: usize, program: Option<&Program>) -> Result<u64, NoValue> {
        match &self.run(frame, program.ok_or(Unavailable)?)?[..] {
            [
                Piece {
                    location: Location::Address { address },
                    ..
                },
            ] => Ok(*address),
            [piece] => Ok(number(&self.piece(frame, piece, WORD as usize)?) as u64),
            _ => Err(Unavailable),
        }
    }

    fn register(&self, frame: usize, Register(number): Register) -> Result<u64, NoValue> {
        let number = number.try_into().or(Err(Unavailable))?;
        let is_left_alone = arch::is_scratch(number)
            && self.scopes[frame].is_some_and(|it| it.tracks_scratch_registers);
        let innermost = if is_left_alone { 0 } else { frame };
        let mut frames = self.stack.registers[innermost..=frame].iter().rev();
        frames
            .find_map(|it| it.values.read(number, self.stack).ok())
            .ok_or(Unavailable)
    }

    /// Returns the index of the caller's registers, if no frame can be missing in between.
    fn caller(&self, frame: usize) -> Result<usize, NoValue> {
        let is_guess = (self.stack.frames.get(frame + 1)).is_some_and(|it| it.by_frame_pointer);
        let is_known = frame + 1 < self.stack.registers.len() && !is_guess;
        is_known.then_some(frame + 1).ok_or(Unavailable)
    }

    /// Returns the value that the frame's function got from its caller.
    fn passed(&self, frame: usize, parameter: Parameter) -> Result<Value, NoValue> {
        let (own, caller) = (self.scopes[frame].ok_or(Unavailable)?, self.caller(frame)?);
        let of_caller = self
            .scopes
            .get(caller)
            .filter(|_| caller < self.stack.frames.len());
        let call = of_caller
            .ok_or(Unavailable)?
            .and_then(|it| it.call.as_ref());
        let call = call.ok_or(OptimizedOut)?;
        let entry = self.stack.base(frame).wrapping_add(own.entry);
        // Otherwise a tail call lies in between, which may have passed other values.
        let is_direct = match call.callee.as_ref().ok_or(OptimizedOut)? {
            Callee::Offset(offset) => self.stack.base(caller).wrapping_add(*offset) == entry,
            Callee::Name(name) => own.names.contains(name),
            Callee::Computed(program) => self.address(caller, program.as_ref())? == entry,
        };
        is_direct.then_some(()).ok_or(Unavailable)?;
        let (_, program) =
            (call.parameters.iter().find(|it| it.0 == parameter)).ok_or(OptimizedOut)?;
        // For an inlined function, gdb 13 runs this in the wrong frame. A value that it would
        // contradict is not shown.
        let program = program
            .as_ref()
            .filter(|it| !self.is_inlined || it.is_constant());
        match self.run(caller, program.ok_or(Unavailable)?)?[..] {
            [
                Piece {
                    location: Location::Value { value },
                    ..
                },
            ] if !own.has_tail_calls => Ok(value),
            _ => Err(Unavailable),
        }
    }
}

/// Returns the register whose value at the function's entry an expression asks for.
fn entry_register(expression: Expression<Bytes>, program: &Program) -> Option<Register> {
    let mut operations = expression.operations(program.encoding);
    let register = match operations.next().ok()?? {
        Operation::Register { register } => register,
        Operation::RegisterOffset {
            register,
            base_type,
            ..
        } if base_type.0 != 0 => register,
        _ => return None,
    };
    operations.next().ok()?.is_none().then_some(register)
}
