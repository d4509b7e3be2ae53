//! The crate's error type.

use std::io;
use std::path::PathBuf;

/// Why a file, or a part of it, cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the file: {0}")]
    Io(#[from] io::Error),
    #[error("not a regular file")]
    NotAFile,
    #[error("not an ELF file")]
    NotElf,
    #[error("not an ELF file for {}", crate::arch::NAME)]
    OtherMachine,
    #[error("the file ends inside its {0}")]
    Truncated(&'static str),
    #[error("malformed {0}")]
    Malformed(&'static str),
    #[error("{size} bytes of {what} are over the limit of {limit}")]
    TooLarge {
        what: &'static str,
        size: u64,
        limit: u64,
    },
    #[error("no memory for {size} bytes of {what}")]
    OutOfMemory { what: &'static str, size: u64 },
    #[error(
        "{} MiB of debug information do not fit the memory limit, so frames have no lines; \
         `tracyd symbolize` can add them later",
        .0.div_ceil(1 << 20)
    )]
    NoRoom(u64),
    #[error(
        "its debug information outgrew the memory limit as it was parsed, so further frames have \
         no lines; `tracyd symbolize` can add them later"
    )]
    NoRoomToParse,
    #[error("it is from another build: {0}")]
    OtherBuild(String),
    #[error(
        "{} was not found, so inlined functions are missing; name its directory with --debug-dir",
        .0.display()
    )]
    MissingPart(PathBuf),
    #[error("malformed DWARF: {0}")]
    Dwarf(#[from] gimli::Error),
}

/// The result of reading a file, or a part of it.
pub type Result<T> = std::result::Result<T, Error>;
