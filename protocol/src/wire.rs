//! Packed little-endian fields, and the constants that the decoder and the encoder share.

use crate::Version;

/// The most bytes that a frame decodes to, as Tracy's buffers fix it. A larger frame is an error
/// that ends the connection.
pub const MAX_FRAME_SIZE: usize = 256 * 1024;

/// Where the 32-bit form of a packed time starts.
pub const TIME32_BIAS: i64 = 1 << 16;
/// Where the 64-bit form of a packed time starts, unless it is negative.
pub const TIME64_BIAS: i64 = TIME32_BIAS + (1 << 32);
/// Where the 16-bit form of a packed string length starts.
pub const LENGTH16_BIAS: usize = 1 << 8;

/// The width in which a packed time is sent.
#[derive(Clone, Copy)]
pub enum Width {
    Short,
    Medium,
    Full,
}

/// The times from which deltas count.
#[derive(Clone, Copy, Debug, Default)]
pub struct References {
    pub thread: i64,
    pub serial: i64,
    pub context: i64,
    pub gpu: i64,
}

impl References {
    pub fn gpu_zone(&mut self, serial: bool) -> &mut i64 {
        if serial {
            &mut self.serial
        } else {
            &mut self.thread
        }
    }
}

/// Reads fields off the front of a slice. `None` means that the slice ended.
pub struct Reader<'a>(pub &'a [u8]);

macro_rules! readers {
    ($($type:ident)*) => {$(
        #[inline(always)]
        pub fn $type(&mut self) -> Option<$type> {
            self.array().map($type::from_le_bytes)
        }
    )*};
}

impl<'a> Reader<'a> {
    readers!(u8 i8 u16 u32 i32 u64 i64 f32 f64);

    #[inline(always)]
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    #[inline(always)]
    pub fn delta(&mut self, width: Width, version: Version) -> Option<i64> {
        Some(match width {
            Width::Short => self.u16()?.into(),
            Width::Medium => i64::from(self.u32()?) + TIME32_BIAS,
            Width::Full => match self.i64()? {
                delta @ 0.. if version.is_packed() => delta.wrapping_add(TIME64_BIAS),
                delta => delta,
            },
        })
    }

    pub fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    pub fn bytes16(&mut self) -> Option<&'a [u8]> {
        let len = self.u16()?;
        self.bytes(len.into())
    }

    pub fn bytes32(&mut self) -> Option<&'a [u8]> {
        let len = self.u32()?;
        self.bytes(len as usize)
    }

    pub fn until_nul(&mut self) -> Option<&'a [u8]> {
        let text = std::ffi::CStr::from_bytes_until_nul(self.0)
            .ok()?
            .to_bytes();
        self.bytes(text.len() + 1)?;
        Some(text)
    }

    pub fn bool(&mut self) -> Option<bool> {
        Some(self.u8()? != 0)
    }

    pub fn color(&mut self) -> Option<u32> {
        let [blue, green, red] = self.array()?;
        Some(u32::from_le_bytes([blue, green, red, 0]))
    }

    pub fn u48(&mut self) -> Option<u64> {
        Some(u64::from(self.u32()?) | u64::from(self.u16()?) << 32)
    }
}

/// Appends numbers to a `Vec<u8>`, each in the width of its type.
macro_rules! put {
    ($out:expr; $($field:expr),*) => {{
        $($out.extend_from_slice(&$field.to_le_bytes());)*
    }};
}
pub(crate) use put;

/// The text of a fixed-size field, which ends at its first NUL.
pub fn field_text(field: &[u8]) -> String {
    String::from_utf8_lossy(field.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// As much of `text` as fits a field of `size` bytes with room for a NUL.
pub fn fit_field(text: &str, size: usize) -> &[u8] {
    &text.as_bytes()[..text.floor_char_boundary(size - 1)]
}
