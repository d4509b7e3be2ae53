//! The errors of reading and writing a file.

use std::io;

use crate::{FORMAT_VERSION, MIN_FILE_SIZE};

/// Why a recording could not be read or written. The caller adds the file's name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read the recording: {0}")]
    Read(io::Error),
    #[error("not a tracyd recording; `tracyd run` and `tracyd attach` write those")]
    NotARecording,
    #[error("the file is empty; its session is only just starting, or failed as it started")]
    Empty,
    #[error("a Tracy capture, not a tracyd recording; open it in the Tracy viewer")]
    TracyCapture,
    #[error(
        "the recording has format version {0}, and this tracyd reads up to {FORMAT_VERSION}; \
         use a newer tracyd"
    )]
    NewerFormat(u32),
    #[error("the start of the recording is cut or damaged, so none of it can be read")]
    DamagedHeader,
    #[error(
        "the recording's names and stacks expand to over {0} bytes, too much for a file of its \
         size; it is probably damaged"
    )]
    DictionaryTooLarge(u64),

    #[error("cannot write the recording: {0}")]
    Write(io::Error),
    #[error("a size of {0} bytes is too small for a recording; the least is {MIN_FILE_SIZE}")]
    SizeTooSmall(u64),
    #[error("the recording is being written to a file already")]
    AlreadyStreaming,
    /// After [`Recording::take_write_error`](crate::Recording::take_write_error) gave the cause.
    #[error("the recording ends early, because a write to it failed")]
    Incomplete,
}
