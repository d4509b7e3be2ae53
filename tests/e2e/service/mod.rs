//! The system service, its workers and its control socket.

mod access;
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
