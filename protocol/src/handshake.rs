//! The uncompressed start of a connection.

use crate::Version;
use crate::wire::{Reader, field_text, fit_field, put};

const MAGIC: [u8; 8] = *b"TracyPrf";
pub(crate) const PROGRAM_NAME_SIZE: usize = 64;
const HOST_INFO_SIZE: usize = 1024;

/// The viewer's first bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The only protocol that the viewer speaks: see [`Version::from_number`].
    pub protocol: u32,
}

impl Hello {
    pub const SIZE: usize = 12;

    /// Returns `None` if the peer is not a Tracy viewer.
    pub fn decode(bytes: &[u8; Self::SIZE]) -> Option<Self> {
        Some(Self {
            protocol: Reader(bytes.strip_prefix(&MAGIC)?).u32()?,
        })
    }

    pub fn encode(self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[..8].copy_from_slice(&MAGIC);
        bytes[8..].copy_from_slice(&self.protocol.to_le_bytes());
        bytes
    }
}

/// The client's first byte. It closes after any but `Welcome`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum HandshakeStatus {
    Welcome = 1,
    ProtocolMismatch = 2,
    NotAvailable = 3,
}

impl HandshakeStatus {
    pub fn decode(byte: u8) -> Option<Self> {
        [Self::Welcome, Self::ProtocolMismatch, Self::NotAvailable]
            .into_iter()
            .find(|&status| status as u8 == byte)
    }
}

/// The flags of a [`Welcome`] say how the client was built.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WelcomeFlags(pub u8);

impl WelcomeFlags {
    /// An [`OnDemand`] payload follows the welcome.
    pub const ON_DEMAND: Self = Self(1);
    /// Forgives a free of an unknown address and, from protocol 82, a repeated allocation.
    pub const IGNORE_MEMORY_FAULTS: Self = Self(1 << 1);
    /// The client answers queries for code.
    pub const CODE_TRANSFER: Self = Self(1 << 2);

    pub fn contains(self, flags: Self) -> bool {
        self.0 & flags.0 == flags.0
    }
}

impl std::ops::BitOr for WelcomeFlags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Tracy's number for the instruction set of the client's machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuArch(pub u8);

impl CpuArch {
    pub const UNKNOWN: Self = Self(0);
    pub const X86_64: Self = Self(2);
    pub const ARM64: Self = Self(4);
}

/// What a client says about itself. A viewer shows `ticks` at `(ticks - init_begin) * timer_mul`
/// nanoseconds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Welcome {
    pub timer_mul: f64,
    pub init_begin: i64,
    pub init_end: i64,
    /// The cost of an event, in ticks. Only before protocol 76.
    pub delay: u64,
    /// This is in ticks.
    pub resolution: u64,
    /// When the program started, in seconds since 1970.
    pub epoch: u64,
    /// When its executable was written, in seconds since 1970.
    pub exec_time: u64,
    pub pid: u64,
    /// The period is in nanoseconds, and is 0 without sampling.
    pub sampling_period: i64,
    pub flags: WelcomeFlags,
    pub cpu_arch: CpuArch,
    pub cpu_manufacturer: [u8; 12],
    pub cpu_id: u32,
    /// The name is cut to 63 bytes on the wire.
    pub program_name: String,
    /// The text is cut to 1,023 bytes on the wire.
    pub host_info: String,
}

impl Welcome {
    pub fn size(version: Version) -> usize {
        if version.has_welcome_delay() {
            1178
        } else {
            1170
        }
    }

    /// Returns `None` if there are fewer than [`size`](Self::size) bytes.
    pub fn decode(version: Version, bytes: &[u8]) -> Option<Self> {
        let mut r = Reader(bytes);
        Some(Self {
            timer_mul: r.f64()?,
            init_begin: r.i64()?,
            init_end: r.i64()?,
            delay: if version.has_welcome_delay() {
                r.u64()?
            } else {
                0
            },
            resolution: r.u64()?,
            epoch: r.u64()?,
            exec_time: r.u64()?,
            pid: r.u64()?,
            sampling_period: r.i64()?,
            flags: WelcomeFlags(r.u8()?),
            cpu_arch: CpuArch(r.u8()?),
            cpu_manufacturer: r.array()?,
            cpu_id: r.u32()?,
            program_name: field_text(r.bytes(PROGRAM_NAME_SIZE)?),
            host_info: field_text(r.bytes(HOST_INFO_SIZE)?),
        })
    }

    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        put!(out; self.timer_mul, self.init_begin, self.init_end);
        if version.has_welcome_delay() {
            put!(out; self.delay);
        }
        put!(out; self.resolution, self.epoch, self.exec_time, self.pid, self.sampling_period);
        put!(out; self.flags.0, self.cpu_arch.0);
        out.extend_from_slice(&self.cpu_manufacturer);
        put!(out; self.cpu_id);
        for (text, size) in [
            (&self.program_name, PROGRAM_NAME_SIZE),
            (&self.host_info, HOST_INFO_SIZE),
        ] {
            let end = out.len() + size;
            out.extend_from_slice(fit_field(text, size));
            out.resize(end, 0);
        }
    }
}

/// Where the stream of a client that records only while connected starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OnDemand {
    /// Main frames that ended before.
    pub frames: u64,
    /// This is in ticks.
    pub current_time: i64,
}

impl OnDemand {
    pub const SIZE: usize = 16;

    /// Returns `None` if there are fewer than [`SIZE`](Self::SIZE) bytes.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut r = Reader(bytes);
        Some(Self {
            frames: r.u64()?,
            current_time: r.i64()?,
        })
    }

    pub fn encode(self, out: &mut Vec<u8>) {
        put!(out; self.frames, self.current_time);
    }
}

/// Tells the viewer `status`, and returns what to tell the user.
pub fn refuse(mut socket: impl std::io::Write, status: HandshakeStatus, reason: &str) -> String {
    // It is refused whether or not it is still there to hear so.
    let _ = socket.write(&[status as u8]);
    format!("refused a viewer: {reason}")
}
