//! Reads the bodies of a backend's answers. The field numbers are those of `profiles_service.proto` and `status.proto`.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

/// Returns how many profiles an `ExportProfilesServiceResponse` rejects, and its remark.
pub fn partial_success(body: &[u8]) -> (u64, String) {
    let (_, partial) = number_and_bytes(body, 1);
    let (rejected, remark) = number_and_bytes(partial, 2);
    (rejected, String::from_utf8_lossy(remark).into())
}

/// Returns the message of a `Status`.
pub fn status_message(body: &[u8]) -> String {
    String::from_utf8_lossy(number_and_bytes(body, 2).1).into()
}

/// Finds the number in field 1 and the bytes in `field`, as far as the message can be read.
fn number_and_bytes(mut message: &[u8], field: u32) -> (u64, &[u8]) {
    let mut found = (0, &[][..]);
    let mut read_field = || {
        match decode_key(&mut message).ok()? {
            (1, WireType::Varint) => found.0 = decode_varint(&mut message).ok()?,
            (number, WireType::LengthDelimited) if number == field => {
                let size = decode_varint(&mut message).ok()?;
                found.1 = message.split_off(..size as usize)?;
            }
            (number, kind) => {
                skip_field(kind, number, &mut message, DecodeContext::default()).ok()?
            }
        }
        Some(())
    };
    while read_field().is_some() {}
    found
}
