//! Converts rustix's errors to nix's, which the callers of this crate match on.

pub fn to_nix(error: rustix::io::Errno) -> nix::Error {
    nix::Error::from_raw(error.raw_os_error())
}
