//! Reads the events of a program's own Tracy client, toward which tracyd acts as a Tracy server.
//!
//! [`Clients`] finds each client's port and connects. From there, bytes pass through [`decode`],
//! which resolves names and times, and through the validator into a lane of the recording.

mod clients;
mod connection;
mod consent;
mod context;
pub mod decode;
mod discovery;
mod drain;
mod environment;
pub mod exit_helper;
mod find_port;
mod handshake;
mod local_process;
mod memory;
mod process;
mod relay;
mod release;
mod signals;
mod validate;

pub use self::clients::Clients;
pub use self::context::Policy;
pub use self::environment::environment;
pub use self::exit_helper::ExitHelper;
pub use self::relay::Relay;
