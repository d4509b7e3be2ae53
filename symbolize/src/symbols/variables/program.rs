//! A DWARF expression that stands alone, so that it runs without its file.

use gimli::{
    DebugAddrIndex, DwAt, Encoding, Expression, LittleEndian, Operation, UnitOffset, ValueType,
};

use super::entries::Entry;
use crate::cfi::Bytes;
use crate::symbols::reader::Reader;

/// The value of a longer expression is unavailable.
const MAX_BYTES: usize = 1024;

/// A copy of an expression, with all that it takes from its unit.
pub(super) struct Program {
    pub bytes: Vec<u8>,
    pub encoding: Encoding,
    pub types: Vec<(UnitOffset, ValueType)>,
    pub addresses: Vec<(DebugAddrIndex, u64)>,
    /// The [id](Entry::id) of each parameter that it refers to.
    pub parameters: Vec<(UnitOffset, usize)>,
}

impl Program {
    /// Copies the expression in the first of these attributes that the entry has.
    pub fn of(entry: &Entry, names: &[DwAt]) -> Option<Self> {
        let value = names.iter().find_map(|&name| entry.own(name))?;
        Self::new(entry, value.exprloc_value()?)
    }

    pub fn new(entry: &Entry, expression: Expression<Reader>) -> Option<Self> {
        let bytes = Some(expression.0.bytes()).filter(|it| it.len() <= MAX_BYTES)?;
        let mut program = Self {
            bytes: bytes.to_vec(),
            encoding: entry.unit.encoding(),
            types: vec![(UnitOffset(0), ValueType::Generic)],
            addresses: Vec::new(),
            parameters: Vec::new(),
        };
        let mut operations = expression.operations(program.encoding);
        while let Some(operation) = operations.next().ok()? {
            match operation {
                Operation::Convert { base_type } => {
                    // gimli takes a negative integer for a large one when it converts it to a float.
                    let target = program.add_type(entry, base_type)?;
                    (!matches!(target, ValueType::F32 | ValueType::F64)).then_some(())?;
                }
                Operation::Deref { base_type, .. }
                | Operation::RegisterOffset { base_type, .. }
                | Operation::TypedLiteral { base_type, .. }
                | Operation::Reinterpret { base_type } => _ = program.add_type(entry, base_type)?,
                Operation::AddressIndex { index } | Operation::ConstantIndex { index } => {
                    (program.addresses).push((index, entry.unit.address(index).ok()?));
                }
                Operation::ParameterRef { offset } => {
                    program.parameters.push((offset, entry.at(offset)?.id()));
                }
                _ => {}
            }
        }
        Some(program)
    }

    /// Whether it gives the same value in any frame.
    pub fn is_constant(&self) -> bool {
        use Operation::*;
        let mut operations =
            Expression(Bytes::new(&self.bytes, LittleEndian)).operations(self.encoding);
        std::iter::from_fn(|| operations.next().ok()?).all(|it| {
            matches!(
                it,
                UnsignedConstant { .. } | SignedConstant { .. } | Address { .. } | StackValue
            )
        })
    }

    /// Makes an expression that computes a value into one that describes a location.
    pub fn into_location(mut self) -> Self {
        self.bytes.push(gimli::DW_OP_stack_value.0);
        self
    }

    fn add_type(&mut self, entry: &Entry, offset: UnitOffset) -> Option<ValueType> {
        if let Some(known) = look_up(&self.types, offset) {
            return Some(known);
        }
        let found = ValueType::from_entry(&entry.at(offset)?.raw).ok()??;
        self.types.push((offset, found));
        Some(found)
    }
}

pub(super) fn look_up<K: PartialEq, V: Copy>(table: &[(K, V)], key: K) -> Option<V> {
    table.iter().find(|it| it.0 == key).map(|it| it.1)
}
