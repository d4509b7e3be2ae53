//! Opens the parts of one process, through its `/proc` directory.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat, openat2, readlinkat};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::Mode;
use procfs::FromRead;
use procfs::process::Stat;

use super::Part;

/// What may be read of a process or, under `task/N/`, of one of its threads.
const READABLE: [&str; 8] = [
    "comm",
    "environ",
    "maps",
    "mem",
    "stat",
    "status",
    "task",
    "timens_offsets",
];

/// The kernel gives up on a path with `..` if anything on the host is renamed or mounted meanwhile.
const RESOLVE_RETRIES: usize = 100;

/// The `/proc` directory of another thread, if the first has exited. That one has no memory, files
/// or namespaces to show, and older kernels give its entries to root.
pub fn stand_in(process: &File) -> Option<File> {
    if readlinkat(process, "exe").is_ok() {
        return None;
    }
    let living = |entry: fs::DirEntry| {
        let thread = File::open(Path::new("/proc").join(entry.file_name())).ok()?;
        // Asked of the process, and last, since a stranger may have got the id before the open.
        readlinkat(
            process,
            &*format!("task/{}/exe", entry.file_name().display()),
        )
        .ok()?;
        Some(thread)
    };
    let threads = fs::read_dir(path_of(process).join("task")).ok()?;
    threads.flatten().find_map(living)
}

pub(super) fn open_part(process: &File, part: &Part) -> io::Result<File> {
    let stand_in = stand_in(process);
    let process = stand_in.as_ref().unwrap_or(process);
    match part {
        Part::Proc(entry) if is_readable(entry) => open_at(process, entry, OFlag::O_RDONLY),
        Part::Proc(entry) => Err(io::Error::other(format!("{entry:?} is not offered"))),
        Part::Mapping { start, end } => open_regular(&open_at(
            process,
            &format!("map_files/{start:x}-{end:x}"),
            OFlag::O_PATH,
        )?),
        Part::Executable => open_regular(&open_at(process, "exe", OFlag::O_PATH)?),
        Part::Root => open_at(process, "root", OFlag::O_PATH),
        Part::SocketList => memory_file(&own_sockets(process)?),
        Part::Socket(kind) => Ok(kind
            .open_in(&open_at(process, "ns/net", OFlag::O_RDONLY)?)?
            .into()),
    }
}

/// Opens for reading what an `O_PATH` descriptor names. Opening a FIFO or a device could hang or
/// act, so those are refused.
pub fn open_regular(path_only: &File) -> io::Result<File> {
    if !path_only.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    // Without the flag, a lease that the file's owner holds would block the call.
    File::options()
        .read(true)
        .custom_flags(OFlag::O_NONBLOCK.bits())
        .open(path_of(path_only))
}

/// Opens a regular file as a process with this root directory would, symbolic links included.
pub fn open_in_root(root: &File, path: &Path) -> io::Result<File> {
    let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
        .resolve(resolve);
    let mut retries = 0..RESOLVE_RETRIES;
    loop {
        match openat2(root, path, how) {
            Err(Errno::EAGAIN) if retries.next().is_some() => {}
            opened => return open_regular(&opened?.into()),
        }
    }
}

pub fn memory_file(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(c"tracyd", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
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

fn open_at(process: &File, entry: &str, flags: OFlag) -> io::Result<File> {
    Ok(openat(process, entry, flags | OFlag::O_CLOEXEC, Mode::empty())?.into())
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn own_sockets(process: &File) -> io::Result<Vec<u8>> {
    let stat =
        Stat::from_read(open_at(process, "stat", OFlag::O_RDONLY)?).map_err(io::Error::other)?;
    let inherited = sockets(format!("/proc/{}", stat.ppid).into()).unwrap_or_default();
    let held = sockets(path_of(process))?;
    Ok(held
        .difference(&inherited)
        .flat_map(|inode| inode.to_ne_bytes())
        .collect())
}

fn sockets(process: PathBuf) -> io::Result<BTreeSet<u64>> {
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
    use std::thread;

    use tracyd_test_support::Sandbox;

    use super::*;

    #[test]
    fn a_path_that_goes_up_opens_while_files_are_renamed() {
        let sandbox = Sandbox::enter();
        let root = File::open(sandbox.dir()).unwrap();
        fs::create_dir(sandbox.path("sub")).unwrap();
        let [wanted, old, new] = ["wanted", "old", "new"].map(|name| sandbox.path(name));
        for path in [&wanted, &old] {
            fs::write(path, "").unwrap();
        }
        thread::scope(|scope| {
            let renaming = scope.spawn(|| {
                for _ in 0..1000 {
                    fs::rename(&old, &new).unwrap();
                    fs::rename(&new, &old).unwrap();
                }
            });
            while !renaming.is_finished() {
                open_in_root(&root, "sub/../wanted".as_ref()).unwrap();
            }
        });
    }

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
