//! Opens files whose paths a profiled program may have chosen.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::memfd::{MFdFlags, memfd_create};

/// The kernel gives up on a path with `..` if anything on the host is renamed or mounted meanwhile.
const MAX_RESOLVE_RETRIES: usize = 100;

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
    let mut retries = 0..MAX_RESOLVE_RETRIES;
    loop {
        match openat2(root, path, how) {
            Err(Errno::EAGAIN) if retries.next().is_some() => {}
            opened => return open_regular(&opened?.into()),
        }
    }
}

/// Creates a memfd that holds these bytes.
pub fn memory_file(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(c"tracyd", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}

/// Returns the path under `/proc/self/fd` that leads to an open file.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

#[cfg(test)]
mod tests {
    use std::{fs, thread};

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
}
