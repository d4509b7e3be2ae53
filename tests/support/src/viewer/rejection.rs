//! How the strict viewer reports a stream that Tracy's viewer would not survive.

use std::fmt;

/// Why a stream is not acceptable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection(pub String);

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl From<&str> for Rejection {
    fn from(reason: &str) -> Self {
        Self(reason.into())
    }
}

/// The result of checking a part of the stream.
pub type Checked<T = ()> = Result<T, Rejection>;
