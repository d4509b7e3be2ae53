//! How commands, the service and its workers talk.

mod channel;
mod messages;
pub mod proof;

pub use channel::{Receiver, Sender, channel};
pub use messages::*;

pub const DEFAULT_SOCKET: &str = "/run/tracyd/control.sock";
