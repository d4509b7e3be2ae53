//! Opens the resources of one process, through its `/proc` directory.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat, readlinkat};
use nix::sys::stat::Mode;
use procfs::FromRead;
use procfs::process::Stat;
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use crate::credentials::Account;
use crate::fs::{memory_file, open_regular, path_of};
use crate::network::SocketKind;
use crate::open_as::open_regular_as;

/// A resource of a process that a broker can open.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ProcResource {
    /// An entry of its `/proc` directory, from a short list.
    Proc(String),
    /// The file behind exactly this mapping, even if it was deleted or replaced.
    Mapping {
        start: u64,
        end: u64,
    },
    Executable,
    /// Its root directory, to resolve paths in.
    Root,
    /// The inode numbers of the sockets that it holds and its parent does not, 8 bytes each.
    SocketList,
    /// An unconnected socket in its network namespace.
    Socket(SocketKind),
}

/// The entries that may be read of a process or, under `task/N/`, of one of its threads.
const READABLE: [&str; 9] = [
    "cgroup",
    "comm",
    "environ",
    "maps",
    "mem",
    "stat",
    "status",
    "task",
    "timens_offsets",
];

/// Returns the `/proc` directory of another thread, if the process's first thread has exited. That
/// one has no memory, files or namespaces to show, and older kernels give its entries to root.
pub fn stand_in(process: &File) -> Option<File> {
    let error = readlinkat(process, "exe").err()?;
    let stat = read_stat(process).ok()?;
    // The link of a process that may not be debugged is refused, even while its first thread runs.
    if error == Errno::EACCES && stat.state != 'Z' {
        return None;
    }
    let living = |entry: fs::DirEntry| {
        let tid: i32 = entry.file_name().to_str()?.parse().ok()?;
        let thread = File::open(format!("/proc/{tid}")).ok()?;
        // Another process may have got the id before the open, so the check comes after it, and
        // goes through this process's own directory.
        let link = readlinkat(process, &*format!("task/{tid}/exe"));
        (tid != stat.pid && matches!(link, Ok(_) | Err(Errno::EACCES))).then_some(thread)
    };
    let threads = fs::read_dir(path_of(process).join("task")).ok()?;
    threads.flatten().find_map(living)
}

/// Opens a resource of the process whose `/proc` directory is `process`.
pub fn open_resource(process: &File, resource: &ProcResource) -> io::Result<File> {
    let stand_in = stand_in(process);
    let process = stand_in.as_ref().unwrap_or(process);
    match resource {
        ProcResource::Proc(entry) if is_readable(entry) => open_at(process, entry, OFlag::O_RDONLY),
        ProcResource::Proc(entry) => Err(io::Error::other(format!("{entry:?} is not offered"))),
        ProcResource::Mapping { start, end } => {
            open_mapped(process, &format!("map_files/{start:x}-{end:x}"))
        }
        ProcResource::Executable => open_regular(&open_at(process, "exe", OFlag::O_PATH)?),
        ProcResource::Root => open_at(process, "root", OFlag::O_PATH),
        ProcResource::SocketList => memory_file(own_sockets(process)?.as_bytes()),
        ProcResource::Socket(kind) => Ok(kind
            .open_in(&open_at(process, "ns/net", OFlag::O_RDONLY)?)?
            .into()),
    }
}

/// Opens the file behind a mapping, as the process's user if its file system refuses this one.
fn open_mapped(process: &File, link: &str) -> io::Result<File> {
    let file = open_at(process, link, OFlag::O_PATH)?;
    open_regular(&file).or_else(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => {
            let owner = process.metadata()?;
            let account = Account {
                uid: owner.uid(),
                gid: owner.gid(),
                groups: Vec::new(),
            };
            open_regular_as(&account, &file).or(Err(error))
        }
        _ => Err(error),
    })
}

/// Finds the path in the text of `/proc/PID/cgroup`: that of version 2, or else systemd's own.
pub fn cgroup_path(text: &str) -> Option<&str> {
    let hierarchy = |name| (text.lines()).find_map(|it| it.split_once(':')?.1.strip_prefix(name));
    hierarchy(":").or_else(|| hierarchy("name=systemd:"))
}

fn is_readable(entry: &str) -> bool {
    let of_thread = entry
        .strip_prefix("task/")
        .and_then(|rest| rest.split_once('/'));
    match of_thread {
        Some((tid, entry)) => tid.parse::<u32>().is_ok() && READABLE.contains(&entry),
        None => READABLE.contains(&entry),
    }
}

/// Opens any entry of a process's directory, unlike [`open_resource`].
pub fn open_at(process: &File, entry: &str, flags: OFlag) -> io::Result<File> {
    Ok(openat(process, entry, flags | OFlag::O_CLOEXEC, Mode::empty())?.into())
}

fn read_stat(process: &File) -> io::Result<Stat> {
    Stat::from_read(open_at(process, "stat", OFlag::O_RDONLY)?).map_err(io::Error::other)
}

/// Lists the inodes of the sockets that a process holds and its parent does not.
pub fn own_sockets(process: &File) -> io::Result<Vec<u64>> {
    let parent = format!("/proc/{}", read_stat(process)?.ppid);
    let inherited = sockets(parent.as_ref()).unwrap_or_default();
    let held = sockets(&path_of(process))?;
    Ok(held.difference(&inherited).copied().collect())
}

/// Lists the inodes of all sockets of the process that has this directory.
pub fn sockets(process: &Path) -> io::Result<BTreeSet<u64>> {
    let inode = |link: PathBuf| {
        link.to_str()?
            .strip_prefix("socket:[")?
            .strip_suffix(']')?
            .parse()
            .ok()
    };
    let entries = fs::read_dir(process.join("fd"))?.flatten();
    Ok(entries
        .filter_map(|entry| inode(fs::read_link(entry.path()).ok()?))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_entry_leads_out_of_the_process_directory() {
        for entry in ["maps", "task", "task/12/comm"] {
            assert!(is_readable(entry), "{entry}");
        }
        for entry in [
            "root/etc/shadow",
            "../1/mem",
            "task/../comm",
            "task/1/root",
            "/etc/passwd",
            "fd/0",
        ] {
            assert!(!is_readable(entry), "{entry}");
        }
    }
}
