//! Tracy's wire format, in both directions and in every version from 0.10 to 0.15.
//!
//! A connection runs in this order:
//!
//! 1. The viewer sends a [`Hello`]. The client answers with one [`HandshakeStatus`] byte, a
//!    [`Welcome`] and, if its flags say so, an [`OnDemand`] payload.
//! 2. The client sends compressed frames of [`Item`]s: [`FrameWriter`] makes them, and
//!    [`FrameReader`] and [`Decoder`] take them apart.
//! 3. The viewer sends a [`Query`] for each id that it has not seen. The answers are items.
//!
//! The crate has no sockets and no clock, and no input makes it panic.
#![forbid(unsafe_code)]

mod broadcast;
mod decode;
mod encode;
mod frame;
mod handshake;
mod item;
mod query;
mod version;
mod wire;
mod zones;

pub use broadcast::Broadcast;
pub use decode::{DecodeError, Decoder, Items};
pub use encode::{EncodeError, Encoder};
pub use frame::{FrameError, FrameReader, FrameWriter};
pub use handshake::{CpuArch, HandshakeStatus, Hello, OnDemand, Welcome, WelcomeFlags, refuse};
pub use item::{
    FrameMarkKind, HwSampleKind, Item, KeyedString, MessageMetadata, PlotValue, ScriptFrame,
    ScriptFrames,
};
pub use query::Query;
pub use version::{Kind, Version};
pub use wire::MAX_FRAME_SIZE;
pub use zones::{PlainZoneEvent, RawZones, ZoneRun};

/// The first TCP port that a client tries, and the UDP port on which viewers hear broadcasts.
pub const DEFAULT_PORT: u16 = 8086;
