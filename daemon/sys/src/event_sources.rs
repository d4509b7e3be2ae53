//! Finds the kernel's numbers for tracepoints, and for the counters of a processor with several kinds of core.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

const SOURCES: &str = "/sys/bus/event_source/devices";

/// The directory `events` of tracefs. Where that is not mounted, this makes a mount that only it can see.
pub fn open_tracepoints() -> io::Result<OwnedFd> {
    File::open("/sys/kernel/tracing/events")
        .map(Into::into)
        .or_else(|_| {
            let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            fsconfig_create(&context)?;
            let root = fsmount(
                context,
                FsMountFlags::FSMOUNT_CLOEXEC,
                MountAttrFlags::MOUNT_ATTR_RDONLY,
            )?;
            Ok(openat(root, "events", OFlags::CLOEXEC, Mode::empty())?)
        })
}

/// Reads the id of a tracepoint from the directory that [`open_tracepoints`] gives.
pub fn tracepoint_id(tracepoints: &OwnedFd, group: &str, name: &str) -> io::Result<u64> {
    let file = openat(
        tracepoints,
        format!("{group}/{name}/id"),
        OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let mut text = String::new();
    File::from(file).read_to_string(&mut text)?;
    text.trim().parse().map_err(io::Error::other)
}

/// The type of the counters of this CPU, if others have another.
pub fn counter_type(cpu: u32) -> Option<u32> {
    let sources = fs::read_dir(SOURCES).ok()?.flatten().map(|it| it.path());
    let of_cores = sources.filter_map(|it| Some((fs::read_to_string(it.join("cpus")).ok()?, it)));
    let of_cores = Vec::from_iter(of_cores);
    let has_cpu = |list: &str| crate::host::parse_cpu_list(list).is_ok_and(|it| it.contains(&cpu));
    let (_, own) = of_cores
        .iter()
        .find(|it| of_cores.len() > 1 && has_cpu(&it.0))?;
    fs::read_to_string(own.join("type"))
        .ok()?
        .trim()
        .parse()
        .ok()
}
