//! Finds the message with which a thread aborted.
//!
//! The probe's copy holds whatever looked like a message. A text counts only if the stack shows that
//! the code which owns it has caused the abort.

mod exception;
mod libc;
mod process;
mod rust;

pub use self::process::AbortedProcess;

/// The reason for an abort, by where it comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AbortMessage {
    /// A failed assertion, or the C library's own reason.
    Library(String),
    /// The type of a C++ exception, and its `what()` if that is known.
    Exception(String),
    Panic(String),
}

impl<M: Copy + PartialEq> AbortedProcess<M> {
    /// Reads the symbol tables and the code of the modules on the stack, so it may block.
    pub fn message(&self) -> Option<AbortMessage> {
        let of_library = libc::abort_message(self).or_else(|| libc::assertion(self));
        (of_library.map(AbortMessage::Library))
            .or_else(|| rust::panic(self).map(AbortMessage::Panic))
            .or_else(|| exception::uncaught(self).map(AbortMessage::Exception))
    }
}
