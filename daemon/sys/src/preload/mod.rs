//! Makes a program load the library in `daemon/sys/preload`, where it can.

#![expect(unsafe_code, reason = "it calls C code")]

mod constants;

use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use nix::libc;

use self::constants::PATH_PREFIX;
pub use self::constants::{MARK_VARIABLE, RESERVED_PORT};

pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
/// The library has this name among a process's mappings.
pub const MAPPED_AS: &str = "/memfd:tracyd-preload";
/// From this version on, every program has `dlsym`, which the library needs.
const MIN_GLIBC: [u32; 2] = [2, 34];

unsafe extern "C" {
    fn tracyd_open_preload(
        file: *const c_char,
        search_path: *const c_char,
        image: *const u8,
        size: usize,
    ) -> c_int;
}

/// Adds the library to `command`, which must have its whole environment set. Call it right before
/// the exec, since it leaves a descriptor open. `session` is the process with which the session
/// ends, if there is one.
pub fn add_to(command: &mut Command, session: Option<u32>) {
    let variable = |name: &str| command.get_envs().find(|it| it.0 == name)?.1;
    let text = |it: &OsStr| CString::new(it.as_bytes()).unwrap_or_default();
    let (file, search_path) = (text(command.get_program()), variable("PATH").map(text));
    if glibc_version().as_slice() < MIN_GLIBC.as_slice()
        || search_path.is_none() && !file.as_bytes().contains(&b'/')
    {
        return;
    }
    let search_path = search_path.unwrap_or_default();
    let image = [LIBRARY, &session.unwrap_or(0).to_ne_bytes()].concat();
    // SAFETY: the strings end in a zero, and the call reads `image` only within its size.
    let descriptor = unsafe {
        tracyd_open_preload(
            file.as_ptr(),
            search_path.as_ptr(),
            image.as_ptr(),
            image.len(),
        )
    };
    if descriptor >= 0 {
        let own = OsString::from(format!("{PATH_PREFIX}{descriptor}"));
        let all = Vec::from_iter(variable("LD_PRELOAD").into_iter().chain([&*own]));
        let all = all.join(OsStr::new(":"));
        command.env("LD_PRELOAD", all);
    }
}

fn glibc_version() -> Vec<u32> {
    // SAFETY: the call returns a constant string.
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    Vec::from_iter(version.to_string_lossy().split('.').flat_map(str::parse))
}
