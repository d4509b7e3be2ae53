//! How a caller proves to the service that the kernel lets it read a process.
//!
//! The service sends an `O_PATH` descriptor of the process's `auxv`, which grants nothing. The caller
//! opens it anew for reading, and sends that back. AppArmor, SELinux and Landlock check this open as
//! they check a debugger's reads, and Yama does not.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};
use serde::{Deserialize, Serialize};
use tracyd_sys::fs::open_regular;
use tracyd_sys::ipc::{Receiver, Sender};
use tracyd_sys::procfs::stand_in;

use crate::Reply;

const ENTRY: &str = "auxv";

/// The answer to a [`Reply::Prove`].
#[derive(Serialize, Deserialize)]
#[serde(tag = "method", content = "parameters")]
enum Answer {
    /// Carries the open file, unless the kernel refused to open it for the caller.
    Proof {},
}

/// Asks the caller for a proof, and returns whether it may read the process. `process` is that
/// one's directory in `/proc`.
pub fn demand(process: &File, replies: &Sender, answers: &mut Receiver) -> io::Result<bool> {
    let stand_in = stand_in(process);
    let (process, flags) = (
        stand_in.as_ref().unwrap_or(process),
        OFlag::O_PATH | OFlag::O_CLOEXEC,
    );
    let wanted = File::from(openat(process, ENTRY, flags, Mode::empty())?);
    replies.send_with(&Reply::Prove {}, &[wanted.as_fd()])?;
    let (Answer::Proof {}, mut files) = answers.receive()?.ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(files
        .pop()
        .is_some_and(|file| proves(&file.into(), &wanted)))
}

/// Answers a demand, on the caller's side.
pub fn give(wanted: &File, service: &Sender) -> io::Result<()> {
    // Whoever listens on the socket must not get any other file opened with the caller's rights.
    let is_auxv = fstatfs(wanted)?.filesystem_type() == PROC_SUPER_MAGIC
        && path_of(wanted.as_fd()).is_some_and(|path| path.ends_with(ENTRY));
    let opened = is_auxv.then(|| open_regular(wanted).ok()).flatten();
    service.send_with(
        &Answer::Proof {},
        opened.as_ref().map(AsFd::as_fd).as_slice(),
    )
}

fn proves(given: &File, wanted: &File) -> bool {
    let wanted = identity(wanted.as_fd());
    // The kernel checks nothing for `O_PATH`, or for a process without memory. Neither can be read.
    wanted.is_some()
        && identity(given.as_fd()) == wanted
        && given.read_exact_at(&mut [0], 0).is_ok()
}

/// Returns a file's mount and inode, and also its path, since procfs's inode numbers wrap around.
/// The file's own file system is not asked, since it may hang or lie.
fn identity(file: BorrowedFd) -> Option<([u64; 2], PathBuf)> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd())).ok()?;
    let number = |key: &str| {
        let value = info.lines().find_map(|line| line.strip_prefix(key))?;
        value.trim().parse().ok()
    };
    Some(([number("mnt_id:")?, number("ino:")?], path_of(file)?))
}

fn path_of(file: BorrowedFd) -> Option<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::OpenOptionsExt;
    use std::os::unix::net::UnixStream;

    use tracyd_test_support::Sandbox;

    use super::*;
    use tracyd_sys::ipc::channel;

    fn path_only(path: &str) -> File {
        let mut options = File::options();
        options.read(true).custom_flags(OFlag::O_PATH.bits());
        options.open(path).unwrap()
    }

    #[test]
    fn only_the_same_file_opened_for_reading_is_a_proof() {
        let sandbox = Sandbox::enter();
        let sleeper = sandbox.spawn("sleep", &["1000"]);
        let entry = |name| format!("/proc/{}/{name}", sleeper.pid());
        let wanted = path_only(&entry("auxv"));
        let opened = open_regular(&wanted).unwrap();
        assert!(proves(&opened, &wanted));
        let others = [
            path_only(&entry("auxv")),
            File::open(entry("stat")).unwrap(),
            File::open("/proc/self/auxv").unwrap(),
            tracyd_sys::fs::memory_file(&fs::read(entry("auxv")).unwrap()).unwrap(),
        ];
        assert_eq!(others.map(|file| proves(&file, &wanted)), [false; 4]);
    }

    #[test]
    fn a_caller_opens_no_other_file() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let ((service, _), (_, mut answers)) = (channel(ours), channel(theirs));
        let opened = ["/proc/self/auxv", "/proc/self/environ", "/etc/passwd"].map(|path| {
            give(&path_only(path), &service).unwrap();
            answers.receive::<Answer>().unwrap().unwrap().1.len()
        });
        assert_eq!(opened, [1, 0, 0]);
    }
}
