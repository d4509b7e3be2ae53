//! Reads what a process's files under `/proc` say about its client.

use std::io::{self, Read};

use nix::dir::Dir;
use procfs::FromRead;
use procfs::process::{MemoryMap, MemoryMaps};
use tracyd_program::{PROFILER_THREAD, ProcessAccess};
use tracyd_sys::{clock, preload};

/// The counts of the running threads that stock clients start. A process may have several clients.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClientThreads {
    pub profilers: usize,
    /// This thread ends first when the program exits. A build without call stacks has none.
    pub symbol_workers: usize,
    /// This thread ends second. A build without frame images has none.
    pub image_workers: usize,
    /// A client has one if it samples the program itself.
    pub samplers: usize,
}

impl ClientThreads {
    pub fn of(access: &dyn ProcessAccess) -> io::Result<Self> {
        let mut threads = Self::default();
        for entry in Dir::from_fd(access.open_proc("task")?.into())? {
            let comm = format!("task/{}/comm", entry?.file_name().to_string_lossy());
            if comm.contains('.') {
                continue;
            }
            // The kernel keeps 15 bytes of a name.
            match read(access, &comm).unwrap_or_default().trim_end() {
                PROFILER_THREAD => threads.profilers += 1,
                "Tracy Symbol Wo" => threads.symbol_workers += 1,
                "Tracy DXT1" => threads.image_workers += 1,
                "Tracy Sampling" => threads.samplers += 1,
                _ => {}
            }
        }
        Ok(threads)
    }
}

/// Whether the process has the library that `run` preloads.
pub fn has_preload(access: &dyn ProcessAccess) -> bool {
    read(access, "maps").is_ok_and(|maps| maps.contains(preload::MAPPED_AS))
}

pub fn read(access: &dyn ProcessAccess, file: &str) -> io::Result<String> {
    let mut bytes = Vec::new();
    access.open_proc(file)?.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Reads a variable of the environment that the process started with.
pub fn variable(access: &dyn ProcessAccess, name: &str) -> Option<String> {
    let environment = read(access, "environ").ok()?;
    let mut entries = environment.split('\0');
    let value = entries.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))?;
    Some(value.to_owned())
}

/// Lists the process's mappings, in the order of their addresses.
pub fn mappings(access: &dyn ProcessAccess) -> io::Result<Vec<MemoryMap>> {
    let maps = MemoryMaps::from_read(read(access, "maps")?.as_bytes());
    Ok(maps.map_err(io::Error::other)?.0)
}

/// Returns the nanoseconds by which the monotonic clock of its time namespace is ahead of tracyd's.
pub fn clock_offset(access: &dyn ProcessAccess) -> Option<i64> {
    clock::clock_offset(&read(access, "timens_offsets").ok()?)?.checked_sub(*clock::CLOCK_OFFSET)
}
