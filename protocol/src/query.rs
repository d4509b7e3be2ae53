//! What a viewer asks of a client.

use crate::Version;
use crate::wire::Reader;

/// A query is a viewer's request to a client. Every query but `Terminate` and `Disconnect` must get
/// exactly one answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[rustfmt::skip]
pub enum Query {
    /// The viewer has all that it needs, and closes.
    Terminate,
    /// Asks the client to drop further events and send `Terminate`.
    Disconnect,
    String(u64),
    ThreadString(u64),
    SourceLocation(u64),
    PlotName(u64),
    FrameName(u64),
    FiberName(u64),
    ExternalName(u64),
    Parameter { index: u32, value: i32 },
    CallstackFrame(u64),
    Symbol(u64),
    SymbolCode { symbol: u64, size: u32 },
    /// Asks for the file named by the last data transfer, under an id of the viewer's choice.
    SourceCode(u32),
    /// Starts a transfer of this many bytes.
    DataTransfer(u64),
    DataTransferPart([u8; 12]),
}

impl Query {
    pub const SIZE: usize = 13;

    /// `None` if the version has no such query.
    pub fn decode(version: Version, packet: &[u8; Self::SIZE]) -> Option<Self> {
        let [tag, data @ ..] = *packet;
        let mut reader = Reader(&data);
        let (id, extra) = (reader.u64()?, reader.u32()?);
        let [external_name, disconnect, frame] = moved_tags(version);
        Some(match tag {
            0 => Self::Terminate,
            1 => Self::String(id),
            2 => Self::ThreadString(id),
            3 => Self::SourceLocation(id),
            4 => Self::PlotName(id),
            5 => Self::FrameName(id),
            6 => Self::Parameter {
                index: (id >> 32) as u32,
                value: id as i32,
            },
            7 => Self::FiberName(id),
            _ if tag == external_name => Self::ExternalName(id),
            _ if tag == disconnect => Self::Disconnect,
            _ if tag == frame => Self::CallstackFrame(id),
            11 => Self::Symbol(id),
            12 => Self::SymbolCode {
                symbol: id,
                size: extra,
            },
            13 => Self::SourceCode(id as u32),
            14 => Self::DataTransfer(id),
            15 => Self::DataTransferPart(data),
            _ => return None,
        })
    }

    pub fn encode(self, version: Version) -> [u8; Self::SIZE] {
        let [external_name, disconnect, frame] = moved_tags(version);
        let (tag, fields): (u8, u128) = match self {
            Self::Terminate => (0, 0),
            Self::String(id) => (1, id.into()),
            Self::ThreadString(id) => (2, id.into()),
            Self::SourceLocation(id) => (3, id.into()),
            Self::PlotName(id) => (4, id.into()),
            Self::FrameName(id) => (5, id.into()),
            Self::Parameter { index, value } => {
                (6, u128::from(index) << 32 | u128::from(value as u32))
            }
            Self::FiberName(id) => (7, id.into()),
            Self::ExternalName(id) => (external_name, id.into()),
            Self::Disconnect => (disconnect, 0),
            Self::CallstackFrame(address) => (frame, address.into()),
            Self::Symbol(symbol) => (11, symbol.into()),
            Self::SymbolCode { symbol, size } => (12, u128::from(size) << 64 | u128::from(symbol)),
            Self::SourceCode(id) => (13, id.into()),
            Self::DataTransfer(size) => (14, size.into()),
            Self::DataTransferPart(data) => (
                15,
                data.iter()
                    .rfold(0, |fields, &byte| fields << 8 | u128::from(byte)),
            ),
        };
        let packet = (fields << 8 | u128::from(tag)).to_le_bytes();
        std::array::from_fn(|index| packet[index])
    }

    /// The queries that transfer `text` with a NUL after it, as a path is before `SourceCode`.
    pub fn transfer(text: &[u8]) -> impl Iterator<Item = Self> {
        let size = text.len() + 1;
        let parts = (0..size).step_by(12).map(|start| {
            Self::DataTransferPart(std::array::from_fn(|index| {
                text.get(start + index).copied().unwrap_or(0)
            }))
        });
        std::iter::once(Self::DataTransfer(size as u64)).chain(parts)
    }

    /// Whether a viewer that is short of credits sends this one ahead of the others.
    pub fn is_urgent(self, version: Version) -> bool {
        self.encode(version)[0] < Self::Disconnect.encode(version)[0]
    }
}

/// The tags of `ExternalName`, `Disconnect` and `CallstackFrame`.
fn moved_tags(version: Version) -> [u8; 3] {
    if version.has_urgent_external_names() {
        [8, 9, 10]
    } else {
        [10, 8, 9]
    }
}
