//! The types whose values a crash keeps, and their text, which is gdb's.

use gimli::AttributeValue;

use super::entries::Entry;
use crate::arch::WORD;
use crate::symbols::reader::Reader;

/// A type is looked for through this many typedefs and qualifiers, which may form a cycle.
const MAX_ALIASES: usize = 32;
/// A value of a later enumerator is shown as its number.
const MAX_ENUMERATORS: usize = 1024;
/// A longer name of a variable or an enumerator is cut.
const MAX_NAME: usize = 128;

/// What a variable's type is, as far as a crash shows it.
pub(super) enum Type {
    Scalar(Scalar),
    /// A structure, a union or an array.
    Compound,
    Unknown,
}

/// A number, a character, a boolean, an enumeration or a pointer, of at most 16 bytes.
pub(super) struct Scalar {
    pub size: usize,
    notation: Notation,
    is_signed: bool,
    enumerators: Vec<(u128, String)>,
}

#[derive(Clone, Copy)]
enum Notation {
    Integer,
    Character,
    Boolean,
    Float,
    Pointer,
}

impl Type {
    pub fn of(variable: &Entry) -> Self {
        let Some(entry) = underlying(variable) else {
            return Self::Unknown;
        };
        let size = entry.number(gimli::DW_AT_byte_size);
        let scalar = match entry.tag() {
            gimli::DW_TAG_base_type if size == Some(0) => return Self::Compound,
            gimli::DW_TAG_base_type => base(&entry),
            gimli::DW_TAG_enumeration_type => enumeration(&entry),
            gimli::DW_TAG_pointer_type
            | gimli::DW_TAG_reference_type
            | gimli::DW_TAG_rvalue_reference_type => {
                Scalar::new(size.unwrap_or(WORD), Notation::Pointer, false)
            }
            _ => return Self::Compound,
        };
        scalar.map_or(Self::Unknown, Self::Scalar)
    }
}

fn underlying<'a>(entry: &Entry<'a>) -> Option<Entry<'a>> {
    let is_alias = |it: &Entry| {
        matches!(
            it.tag(),
            gimli::DW_TAG_typedef
                | gimli::DW_TAG_const_type
                | gimli::DW_TAG_volatile_type
                | gimli::DW_TAG_restrict_type
                | gimli::DW_TAG_atomic_type
        )
    };
    let chain = std::iter::successors(entry.type_entry(), |it| {
        is_alias(it).then(|| it.type_entry())?
    });
    chain.take(MAX_ALIASES).find(|it| !is_alias(it))
}

fn base(entry: &Entry) -> Option<Scalar> {
    let AttributeValue::Encoding(encoding) = entry.own(gimli::DW_AT_encoding)? else {
        return None;
    };
    let size = entry.number(gimli::DW_AT_byte_size)?;
    // The other bits of a `_BitInt` are undefined.
    (entry
        .number(gimli::DW_AT_bit_size)
        .is_none_or(|it| it / 8 == size))
    .then_some(())?;
    let (notation, is_signed) = match encoding {
        gimli::DW_ATE_signed => (Notation::Integer, true),
        gimli::DW_ATE_unsigned => (Notation::Integer, false),
        gimli::DW_ATE_signed_char => (Notation::Character, true),
        gimli::DW_ATE_unsigned_char | gimli::DW_ATE_UTF => (Notation::Character, false),
        gimli::DW_ATE_boolean => (Notation::Boolean, false),
        gimli::DW_ATE_float if matches!(size, 4 | 8) => (Notation::Float, false),
        _ => return None,
    };
    Scalar::new(size, notation, is_signed)
}

fn enumeration(entry: &Entry) -> Option<Scalar> {
    let integer = underlying(entry).and_then(|it| base(&it));
    let size = entry
        .number(gimli::DW_AT_byte_size)
        .or(integer.as_ref().map(|it| it.size as u64))?;
    let mut scalar = Scalar::new(
        size,
        Notation::Integer,
        integer.is_some_and(|it| it.is_signed),
    )?;
    for child in entry.children().iter().take(MAX_ENUMERATORS) {
        let value = child.own(gimli::DW_AT_const_value).and_then(constant);
        let value = value.and_then(|it| Some(number(it.get(..scalar.size)?)));
        scalar.enumerators.extend(value.zip(short_name(child)));
    }
    Some(scalar)
}

pub(super) fn short_name(entry: &Entry) -> Option<String> {
    let name = entry.text(gimli::DW_AT_name)?;
    Some(name[..name.floor_char_boundary(MAX_NAME)].into())
}

/// Returns the bytes of a `DW_AT_const_value`, the lowest first.
pub(super) fn constant(value: AttributeValue<Reader>) -> Option<Vec<u8>> {
    Some(match value {
        AttributeValue::Block(block) => block
            .bytes()
            .iter()
            .take(size_of::<u128>())
            .copied()
            .collect(),
        AttributeValue::Sdata(value) => i128::from(value).to_le_bytes().into(),
        value => u128::from(value.udata_value()?).to_le_bytes().into(),
    })
}

/// Reads at most 16 bytes, the lowest first.
pub(super) fn number(bytes: &[u8]) -> u128 {
    (bytes.iter().rev()).fold(0, |number, &byte| number << 8 | u128::from(byte))
}

impl Scalar {
    fn new(size: u64, notation: Notation, is_signed: bool) -> Option<Self> {
        (1..=16).contains(&size).then(|| Self {
            size: size as usize,
            notation,
            is_signed,
            enumerators: Vec::new(),
        })
    }

    /// `bits` has as many bytes as the type.
    pub fn text(&self, bits: u128) -> String {
        if let Some((_, name)) = self.enumerators.iter().find(|it| it.0 == bits) {
            return name.clone();
        }
        let unused = 128 - 8 * self.size;
        let integer = match self.is_signed {
            true => ((bits << unused).cast_signed() >> unused).to_string(),
            false => bits.to_string(),
        };
        match (self.notation, bits) {
            (Notation::Pointer, _) => format!("{bits:#x}"),
            (Notation::Boolean, 0 | 1) => (bits == 1).to_string(),
            (Notation::Character, 0x20..0x7f) => format!("{integer} {:?}", char::from(bits as u8)),
            (Notation::Float, _) if self.size == 4 => float(f32::from_bits(bits as u32).into(), 9),
            (Notation::Float, _) => float(f64::from_bits(bits as u64), 17),
            _ => integer,
        }
    }
}

/// Writes a number as printf's `%g` does, with this many significant digits.
fn float(value: f64, digits: i32) -> String {
    let scientific = format!("{value:.*e}", digits as usize - 1);
    let Some((mantissa, Ok(exponent))) =
        (scientific.split_once('e')).map(|it| (it.0, it.1.parse::<i32>()))
    else {
        return scientific.to_lowercase();
    };
    let trimmed = |text: &str| match text.contains('.') {
        true => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => text.to_owned(),
    };
    match (-4..digits).contains(&exponent) {
        true => trimmed(&format!("{value:.*}", (digits - 1 - exponent) as usize)),
        false => format!("{}e{exponent:+03}", trimmed(mantissa)),
    }
}
