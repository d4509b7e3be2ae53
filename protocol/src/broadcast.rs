//! The datagram that puts a client on a viewer's discovery list.

use crate::handshake::PROGRAM_NAME_SIZE;
use crate::wire::{Reader, field_text, fit_field, put};

const FORMAT: u16 = 3;

/// A client's announcement, which is sent to UDP port [`DEFAULT_PORT`](crate::DEFAULT_PORT).
/// Viewers forget it after 4 seconds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Broadcast {
    pub port: u16,
    pub protocol: u32,
    pub pid: u64,
    /// Seconds since the program started. `None` takes the entry off the list.
    pub active_seconds: Option<u32>,
    pub program_name: String,
}

impl Broadcast {
    pub fn decode(datagram: &[u8]) -> Option<Self> {
        let mut r = Reader(datagram);
        if r.u16()? != FORMAT {
            return None;
        }
        Some(Self {
            port: r.u16()?,
            protocol: r.u32()?,
            pid: r.u64()?,
            active_seconds: r.i32()?.try_into().ok(),
            program_name: field_text(r.0),
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let active = self
            .active_seconds
            .map_or(-1, |seconds| seconds.try_into().unwrap_or(i32::MAX));
        let mut out = Vec::new();
        put!(out; FORMAT, self.port, self.protocol, self.pid, active);
        out.extend_from_slice(fit_field(&self.program_name, PROGRAM_NAME_SIZE));
        out.push(0);
        out
    }
}
