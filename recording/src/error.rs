use std::io;

/// Why a recording could not be read or written. The caller adds the file's name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read the recording: {0}")]
    Read(io::Error),
    #[error("cannot write the recording: {0}")]
    Write(io::Error),
}
