//! The user for whom a session runs: under sudo, the one who typed it.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, thread};

use anyhow::{Context, Result};
use nix::fcntl::OFlag;
use nix::unistd::{Gid, Uid, User, getgrouplist, setgid, setgroups, setuid};

use crate::door::open_regular;
use crate::linux::credentials::limit_thread_to_files_of;

/// No viewer takes a larger source file.
const LARGEST_SOURCE: u64 = 256 << 10;

#[derive(Clone, Debug)]
pub enum Owner {
    /// The user that this process runs as.
    Current,
    /// Another user, on whose behalf root runs.
    Other {
        uid: Uid,
        gid: Gid,
        groups: Vec<Gid>,
        account: Option<Box<User>>,
    },
}

impl Owner {
    pub fn of_command() -> Result<Self> {
        let id = |name: &str| -> Result<Option<u32>> {
            let parse = |text: String| {
                text.parse()
                    .with_context(|| format!("{name} is not a number; unset it"))
            };
            env::var(name).ok().map(parse).transpose()
        };
        let uid = match id("SUDO_UID")?.map(Uid::from_raw) {
            Some(uid) if Uid::current().is_root() && !uid.is_root() => uid,
            _ => return Ok(Self::Current),
        };
        let account = User::from_uid(uid)?.map(Box::new);
        let gid = id("SUDO_GID")?
            .map(Gid::from_raw)
            .or(account.as_ref().map(|account| account.gid));
        let gid = gid.context("SUDO_UID is set and SUDO_GID is not; set both or neither")?;
        let groups = match &account {
            Some(account) => getgrouplist(&CString::new(&*account.name)?, gid)?,
            None => vec![gid],
        };
        Ok(Self::Other {
            uid,
            gid,
            groups,
            account,
        })
    }

    pub fn uid(&self) -> Uid {
        match self {
            Self::Current => Uid::current(),
            Self::Other { uid, .. } => *uid,
        }
    }

    /// Replaces this process with `command`, run as the owner.
    pub fn exec(&self, command: &mut Command) -> io::Error {
        if let Self::Other {
            uid,
            gid,
            groups,
            account,
        } = self
        {
            if let Some(account) = account {
                command
                    .env("HOME", &account.dir)
                    .env("USER", &account.name)
                    .env("LOGNAME", &account.name);
            }
            for name in ["SUDO_UID", "SUDO_GID", "SUDO_USER", "SUDO_COMMAND"] {
                command.env_remove(name);
            }
            if let Err(error) = setgroups(groups)
                .and_then(|()| setgid(*gid))
                .and_then(|()| setuid(*uid))
            {
                return error.into();
            }
        }
        command.exec()
    }

    /// Gives the owner a file that tracyd has just created.
    pub fn give(&self, file: &File) -> io::Result<()> {
        match self {
            Self::Current => Ok(()),
            Self::Other { uid, gid, .. } => {
                std::os::unix::fs::fchown(file, Some(uid.as_raw()), Some(gid.as_raw()))
            }
        }
    }

    /// Does `work` with no more access to files than the owner has.
    pub fn with_own_rights<T: Send>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let Self::Other {
            uid, gid, groups, ..
        } = self
        else {
            return work();
        };
        let limited = || {
            limit_thread_to_files_of(*uid, *gid, groups)?;
            work()
        };
        thread::scope(|scope| scope.spawn(limited).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Reads a source file. Its path comes from a program, which could name any file at all.
    pub fn read_source(&self, path: &Path) -> io::Result<Vec<u8>> {
        self.with_own_rights(|| {
            let file = open_regular(
                &File::options()
                    .read(true)
                    .custom_flags(OFlag::O_PATH.bits())
                    .open(path)?,
            )?;
            // The files of /proc claim to be empty, and some of them never end.
            let size = file.metadata()?.len();
            if size == 0 || size > LARGEST_SOURCE {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            let mut text = Vec::new();
            file.take(size).read_to_end(&mut text)?;
            Ok(text)
        })
    }
}
