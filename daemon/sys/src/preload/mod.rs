//! Makes a program load the library in `daemon/sys/preload`, where it can.

#![expect(unsafe_code, reason = "it calls C code")]

mod constants;

use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use nix::libc;

pub use self::constants::{JIT_VARIABLE, MARK_VARIABLE, RESERVED_PORT};
use self::constants::{LIBRARY_NAMES, PATH_PREFIX};

/// The name of either library among a process's mappings begins with this.
pub const MAPPED_AS: &str = "/memfd:tracyd-preload";
/// From this version on, every program has `dlsym`, which the library needs.
const MIN_GLIBC: [u32; 2] = [2, 34];

/// One of the two builds of the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    Plain,
    WithHeapSampler,
}

impl Library {
    /// The library that has this name among a process's mappings.
    pub fn mapped_as(path: &str) -> Option<Self> {
        let name = path.strip_prefix("/memfd:")?;
        [Self::Plain, Self::WithHeapSampler]
            .into_iter()
            .find(|&it| LIBRARY_NAMES[it as usize] == name)
    }

    pub fn image(self) -> &'static [u8] {
        match self {
            Self::Plain => include_bytes!(concat!(env!("OUT_DIR"), "/tracyd-preload.so")),
            Self::WithHeapSampler => {
                include_bytes!(concat!(env!("OUT_DIR"), "/tracyd-preload-heap.so"))
            }
        }
    }
}

unsafe extern "C" {
    fn tracyd_open_preload(
        file: *const c_char,
        search_path: *const c_char,
        name: *const c_char,
        image: *const u8,
        size: usize,
    ) -> c_int;
}

/// Adds the library to `command`, which must have its whole environment set. Call it right before
/// the exec, since it leaves a descriptor open. `session` is the process with which the session
/// ends, if there is one.
pub fn add_to(command: &mut Command, library: Library, session: Option<u32>) {
    let variable = |name: &str| command.get_envs().find(|it| it.0 == name)?.1;
    let text = |it: &OsStr| CString::new(it.as_bytes()).unwrap_or_default();
    let (file, search_path) = (text(command.get_program()), variable("PATH").map(text));
    if glibc_version().as_slice() < MIN_GLIBC.as_slice()
        || search_path.is_none() && !file.as_bytes().contains(&b'/')
    {
        return;
    }
    let search_path = search_path.unwrap_or_default();
    let name = text(LIBRARY_NAMES[library as usize].as_ref());
    let image = [library.image(), &session.unwrap_or(0).to_ne_bytes()].concat();
    // SAFETY: the strings end in a zero, and the call reads `image` only within its size.
    let descriptor = unsafe {
        tracyd_open_preload(
            file.as_ptr(),
            search_path.as_ptr(),
            name.as_ptr(),
            image.as_ptr(),
            image.len(),
        )
    };
    if descriptor >= 0 {
        let own = OsString::from(format!("{PATH_PREFIX}{descriptor}"));
        let mut all = Vec::from_iter(variable("LD_PRELOAD").into_iter().chain([&*own]));
        // The sampler has to come before an allocator that the user preloads.
        if library == Library::WithHeapSampler {
            all.reverse();
        }
        let all = all.join(OsStr::new(":"));
        command.env("LD_PRELOAD", all);
    }
}

fn glibc_version() -> Vec<u32> {
    // SAFETY: the call returns a constant string.
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    Vec::from_iter(version.to_string_lossy().split('.').flat_map(str::parse))
}
