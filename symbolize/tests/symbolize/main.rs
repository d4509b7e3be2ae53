//! Tests on binaries that the installed toolchains build from `programs/`.

mod address_space;
mod build;
mod damaged;
mod debug_files;
mod identities;
mod jit;
mod limits;
mod live;
mod names;
mod patterns;
mod peers;
mod probes;
mod probes_live;
mod steps;
mod tracee;
mod windows;
mod words;
