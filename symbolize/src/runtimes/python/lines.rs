//! CPython's tables from instructions to lines.

/// Returns the line of an instruction in 3.10. Each pair of bytes has the size of some bytecode, and
/// the difference to the line before.
pub(super) fn from_pairs(table: &[u8], first_line: u32, instruction: u32) -> Option<u32> {
    const NO_LINE: i8 = i8::MIN;
    const INSTRUCTION_BYTES: u64 = 2;
    let (mut line, mut end) = (first_line, 0);
    for &[size, difference] in table.as_chunks().0 {
        let difference = Some(difference.cast_signed()).filter(|&it| it != NO_LINE);
        line = line.checked_add_signed(difference.unwrap_or(0).into())?;
        end += u64::from(size);
        if end > u64::from(instruction) * INSTRUCTION_BYTES {
            return difference.map(|_| line);
        }
    }
    None
}

/// Returns the line of an instruction from 3.11 on. Only an entry's first byte has the top bit set. It
/// also has the entry's kind in four bits, and the number of its instructions less one in three.
pub(super) fn from_locations(table: &[u8], first_line: u32, instruction: u32) -> Option<u32> {
    let (mut line, mut end) = (first_line, 0);
    for (index, &first) in table.iter().enumerate().filter(|(_, it)| **it >= 0x80) {
        let difference = match first >> 3 & 0xf {
            0..=9 => Some(0),
            kind @ 10..=12 => Some(i32::from(kind) - 10),
            13 | 14 => Some(signed_varint(&table[index + 1..])?),
            _ => None,
        };
        line = line.checked_add_signed(difference.unwrap_or(0))?;
        end += u32::from(first & 7) + 1;
        if end > instruction {
            return difference.map(|_| line);
        }
    }
    None
}

/// Each byte has six bits of the number, lowest first, and one that says whether more follow. The
/// number's lowest bit is its sign.
fn signed_varint(bytes: &[u8]) -> Option<i32> {
    const MAX_BYTES: usize = 5;
    let length = bytes.iter().take(MAX_BYTES).position(|it| it & 0x40 == 0)? + 1;
    let value =
        (bytes[..length].iter().rev()).fold(0, |value, it| value << 6 | i32::from(it & 0x3f));
    Some(if value & 1 == 0 {
        value >> 1
    } else {
        -(value >> 1)
    })
}
