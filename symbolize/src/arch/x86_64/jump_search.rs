//! Finds the bytes that may be jumps or references, many times faster than decoding would.

/// No jump that is searched for needs more bytes than this to be recognized.
pub(crate) const MAX_JUMP_BYTES: u64 = 6;

/// Returns the address of each possible jump in `code`, with its target. A jump that may be that of
/// a `switch` has none. Many of them are only parts of other instructions.
pub(crate) fn possible_jumps(code: &[u8], start: u64) -> impl Iterator<Item = (u64, Option<u64>)> {
    (0..code.len()).filter_map(move |index| {
        let (length, distance) = match code[index..] {
            [0xeb | 0x70..=0x7f, distance, ..] => (2, i32::from(distance as i8)),
            [0xe9, a, b, c, d, ..] => (5, i32::from_le_bytes([a, b, c, d])),
            [0x0f, 0x80..=0x8f, a, b, c, d, ..] => (6, i32::from_le_bytes([a, b, c, d])),
            [0xff, 0x24 | 0xe0..=0xe7, ..] => {
                return Some((start.wrapping_add(index as u64), None));
            }
            _ => return None,
        };
        let address = start.wrapping_add(index as u64);
        Some((
            address,
            Some(address.wrapping_add_signed(length + i64::from(distance))),
        ))
    })
}

/// Returns the address of each possible instruction in `code` that calls or jumps far, or that takes
/// an address, with its target. Many of them are only parts of other instructions.
pub(crate) fn possible_references(code: &[u8], start: u64) -> impl Iterator<Item = (u64, u64)> {
    (code.array_windows().enumerate()).filter_map(move |(index, &[first, opcode, a, b, c, d])| {
        let address = start.wrapping_add(index as u64);
        let operand = i32::from_le_bytes([a, b, c, d]);
        let relative = address.wrapping_add_signed(6 + i64::from(operand));
        match (first, opcode) {
            (0x8d, _) if opcode & 0xc7 == 0x05 => Some((address, relative)),
            (0x0f, 0x80..=0x8f) | (_, 0xe8 | 0xe9) => Some((address, relative)),
            (_, 0xb8..=0xbf) => Some((address, operand.cast_unsigned().into())),
            _ => None,
        }
    })
}
