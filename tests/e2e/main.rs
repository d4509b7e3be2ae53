//! End-to-end tests of the `tracyd` binary.

mod client_connect;
mod client_events;
mod client_ingest;
mod client_property;
mod client_rig;
mod client_support;
mod commands;
mod crash;
mod crash_gdb;
mod crash_stream;
mod crash_viewer;
mod guest;
mod profile;
mod real_programs;
mod sampling;
mod service;
mod service_rules;
mod stacks;
mod timeline;
mod versions;
mod viewer_limits;
mod viewer_port;
mod viewer_property;
mod viewer_scene;
mod viewer_stream;
mod waits;
