//! perf's records of executable mappings and thread names.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use perf_event_open_sys::bindings::{
    PERF_RECORD_COMM, PERF_RECORD_LOST, PERF_RECORD_MISC_COMM_EXEC, PERF_RECORD_MMAP2,
};
use tracyd_recording::Time;
use tracyd_sys::perf::{Header, split};
use zerocopy::FromBytes;

use super::mapped_code::{FileId, MappedCode};

/// A perf record that is no sample, but tells of a new mapping, a new name or an exec.
pub enum Sideband {
    Mapped {
        pid: u32,
        code: MappedCode,
    },
    Renamed {
        pid: u32,
        tid: u32,
        name: String,
    },
    /// The process has dropped its mappings, for those of another program.
    ExecBegan {
        pid: u32,
        name: String,
    },
    Lost {
        count: u64,
    },
}

#[derive(FromBytes)]
#[repr(C)]
struct Mmap2 {
    pid: u32,
    tid: u32,
    start: u64,
    length: u64,
    file_offset: u64,
    major: u32,
    minor: u32,
    inode: u64,
    inode_generation: u64,
    protection: u32,
    flags: u32,
}

/// Reads the records of [`tracyd_sys::perf::open_sideband`].
pub fn parse(bytes: &[u8]) -> impl Iterator<Item = (Time, Sideband)> {
    split(bytes).filter_map(|(header, body)| {
        let (body, time) = u64::read_from_suffix(body).ok()?;
        Some((time, parse_one(&header, body)?))
    })
}

pub fn parse_one(header: &Header, body: &[u8]) -> Option<Sideband> {
    match header.kind {
        PERF_RECORD_MMAP2 => {
            let (record, path) = Mmap2::read_from_prefix(body).ok()?;
            let code = MappedCode {
                start: record.start,
                end: record.start.checked_add(record.length)?,
                file_offset: record.file_offset,
                file: FileId {
                    device: (record.major, record.minor),
                    inode: record.inode,
                },
                path: OsStr::from_bytes(until_nul(path)).into(),
                is_executable: true,
                is_private: record.flags & nix::libc::MAP_PRIVATE as u32 != 0,
            };
            Some(Sideband::Mapped {
                pid: record.pid,
                code,
            })
        }
        PERF_RECORD_COMM => {
            let ([pid, tid], name) = <[u32; 2]>::read_from_prefix(body).ok()?;
            let name = String::from_utf8_lossy(until_nul(name)).into();
            Some(match u32::from(header.misc) & PERF_RECORD_MISC_COMM_EXEC {
                0 => Sideband::Renamed { pid, tid, name },
                _ => Sideband::ExecBegan { pid, name },
            })
        }
        PERF_RECORD_LOST => {
            let ([_event, count], _) = <[u64; 2]>::read_from_prefix(body).ok()?;
            Some(Sideband::Lost { count })
        }
        _ => None,
    }
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}
