//! Protocol buffers, written field by field so that no export is ever whole in memory.

use prost::encoding::{WireType, bytes, double, encode_key, encode_varint, fixed64, uint64};
use tracyd_common::text::printable;

/// The encoded fields of one protobuf message.
#[derive(Default)]
pub(super) struct Message(pub Vec<u8>);

impl Message {
    /// Appends any integer, boolean or enumeration that is not negative.
    pub fn number(mut self, field: u32, value: impl Into<u64>) -> Self {
        uint64::encode(field, &value.into(), &mut self.0);
        self
    }

    pub fn packed(mut self, field: u32, values: &[u64]) -> Self {
        uint64::encode_packed(field, values, &mut self.0);
        self
    }

    pub fn fixed(mut self, field: u32, value: u64) -> Self {
        fixed64::encode(field, &value, &mut self.0);
        self
    }

    pub fn double(mut self, field: u32, value: f64) -> Self {
        double::encode(field, &value, &mut self.0);
        self
    }

    /// The tools that read it print it as it is, so it is made safe for a terminal here.
    pub fn text(self, field: u32, text: &str) -> Self {
        self.bytes(field, printable(text).as_bytes())
    }

    pub fn bytes(mut self, field: u32, value: &[u8]) -> Self {
        encode_key(field, WireType::LengthDelimited, &mut self.0);
        encode_varint(value.len() as u64, &mut self.0);
        self.0.extend_from_slice(value);
        self
    }

    pub fn message(mut self, field: u32, inner: Self) -> Self {
        bytes::encode(field, &inner.0, &mut self.0);
        self
    }
}

pub(super) fn message() -> Message {
    Message(Vec::with_capacity(64))
}
