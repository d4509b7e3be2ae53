//! The messages that commands, the service and its workers exchange, and the selection of
//! processes.

mod messages;
pub mod otlp;
mod probes;
pub mod proof;
pub mod select;
pub mod setting;
pub mod worker;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;

use tracyd_protocol::DEFAULT_PORT;

pub use self::messages::*;
pub use self::probes::CORE_SIGNALS;

pub const DEFAULT_SOCKET: &str = "/run/tracyd/control.sock";
pub const DEFAULT_ADDRESS: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), DEFAULT_PORT);
/// The viewer ports of the service's sessions. They lie past those that Tracy's clients take. When
/// all are taken, a command needs `--listen`, and a rule's session takes any free port.
pub const SESSION_PORTS: Range<u16> = 8106..8606;
