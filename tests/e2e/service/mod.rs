//! The system service, its workers and its control socket.

mod bad_peers;
mod clients;
mod confinement;
mod control;
mod limits;
mod port;
mod rules;
mod sessions;
mod storage;
mod workers;
