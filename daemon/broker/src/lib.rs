//! The only way to privileged operations. Requests go in and descriptors come out, so that all code
//! which parses what a user controls can run without privilege.

pub mod credentials;
mod interface;
mod local;
mod perf_events;
mod rpc;
mod sideband;
mod timers;
mod unprivileged;
mod uprobes;

pub use self::interface::{Broker, MAX_KERNEL_ADDRESSES, RingFds, UprobeFacts, UprobeSite};
pub use self::local::{LocalBroker, explain_perf_error};
pub use self::rpc::{BrokerClient, serve};
pub use self::sideband::{RoutedSideband, SidebandRouter};
pub use self::unprivileged::UnprivilegedBroker;
pub use perf_events::{EventRefused, has_event};
