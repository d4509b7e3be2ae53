//! The user for whom a session runs. Under sudo, that is the one who typed it.

use std::ffi::CString;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::Path;
use std::{env, thread};

use anyhow::{Context, Result};
use nix::fcntl::OFlag;
use nix::unistd::{Gid, Group, Uid, User, getgrouplist};

use crate::credentials::Account;
use crate::fs::{open_in_root, open_regular};
use crate::open_as::open_in_root_as;
pub use crate::sudo::Environment;
use crate::sudo::{self, Invocation};

/// The members of this group may see every process.
pub const GROUP: &str = "tracyd";

/// No viewer takes a larger source file, so a larger one is left out.
pub const MAX_SOURCE_BYTES: u64 = 256 << 10;

/// The user on whose behalf a command runs programs and accesses files.
#[derive(Clone, Debug)]
pub enum Owner {
    /// The user that this process runs as.
    Current,
    /// Another user, on whose behalf root runs.
    Other(Account),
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
        match id("SUDO_UID")? {
            Some(uid @ 1..) if Uid::current().is_root() => {
                let gid = id("SUDO_GID")?.or_else(|| Some(user(uid)?.gid.as_raw()));
                Ok(Self::Other(account(
                    uid,
                    gid.context("SUDO_UID is set and SUDO_GID is not; set both or neither")?,
                )))
            }
            _ => Ok(Self::Current),
        }
    }

    pub fn other(&self) -> Option<&Account> {
        match self {
            Self::Current => None,
            Self::Other(account) => Some(account),
        }
    }

    pub fn uid(&self) -> u32 {
        self.other()
            .map_or_else(|| Uid::current().as_raw(), |account| account.uid)
    }

    /// Returns the environment that the owner's own commands have.
    pub fn environment(&self) -> Environment {
        let mut environment = Environment::from_iter(env::vars_os());
        let Some(account) = self.other() else {
            return environment;
        };
        if let Some(sudo) = Invocation::find(account.uid) {
            return sudo.environment;
        }
        environment.retain(|name, _| !sudo::is_its_own_variable(name));
        if let Some(user) = user(account.uid) {
            environment.insert("HOME".into(), user.dir.into());
            environment.extend(["USER", "LOGNAME"].map(|it| (it.into(), (&user.name).into())));
        }
        environment
    }

    /// Becomes the owner, and returns the owner's [environment](Self::environment).
    pub fn assume(&self) -> io::Result<Environment> {
        let environment = self.environment();
        if let Some(account) = self.other() {
            Invocation::find(account.uid).inspect(|it| it.restore_limits_and_umask());
            account.assume()?;
        }
        Ok(environment)
    }

    /// Gives the owner a file that tracyd has just created.
    pub fn give(&self, file: &File) -> io::Result<()> {
        self.other().map_or(Ok(()), |account| {
            fchown(file, Some(account.uid), Some(account.gid))
        })
    }

    /// Does `work` with no more access to files than the owner has.
    pub fn with_own_rights<T: Send>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let Some(account) = self.other() else {
            return work();
        };
        let limited = || {
            account.limit_thread_to_files()?;
            work()
        };
        thread::scope(|scope| scope.spawn(limited).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Opens a file as the owner would, even on the owner's FUSE mount.
    pub fn open_in_root(&self, root: &File, path: &Path) -> io::Result<File> {
        match (
            self.with_own_rights(|| open_in_root(root, path)),
            self.other(),
        ) {
            (Err(error), Some(account)) if error.kind() == io::ErrorKind::PermissionDenied => {
                open_in_root_as(account, root, path)
            }
            (opened, _) => opened,
        }
    }

    /// Reads a source file. Its path comes from a program, which could name any file at all. With a
    /// `root`, the path starts there.
    pub fn read_source(&self, root: Option<&File>, path: &Path) -> io::Result<(Vec<u8>, Metadata)> {
        self.with_own_rights(|| {
            let file = match root {
                Some(root) => open_in_root(root, path)?,
                None => open_regular(
                    &File::options()
                        .read(true)
                        .custom_flags(OFlag::O_PATH.bits())
                        .open(path)?,
                )?,
            };
            // The files of /proc claim to be empty, and some of them never end.
            let metadata = file.metadata()?;
            let size = metadata.len();
            if size == 0 {
                return Err(io::ErrorKind::InvalidData.into());
            } else if size > MAX_SOURCE_BYTES {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            let mut text = Vec::new();
            file.take(size).read_to_end(&mut text)?;
            Ok((text, metadata))
        })
    }
}

pub fn user(uid: u32) -> Option<User> {
    User::from_uid(Uid::from_raw(uid)).ok().flatten()
}

/// Returns an account with the groups that the user would get on logging in.
pub fn account(uid: u32, gid: u32) -> Account {
    let groups = user(uid)
        .and_then(|user| getgrouplist(&CString::new(user.name).ok()?, Gid::from_raw(gid)).ok());
    Account {
        uid,
        gid,
        groups: groups.map_or_else(|| vec![gid], |it| it.into_iter().map(Gid::as_raw).collect()),
    }
}

/// Returns the id of the tracyd group, if that exists.
pub fn group_id() -> Option<u32> {
    Group::from_name(GROUP)
        .ok()
        .flatten()
        .map(|group| group.gid.as_raw())
}

/// Whether the user is root, or a member of the tracyd group.
pub fn sees_everything(uid: u32) -> bool {
    let is_member = |group| {
        user(uid).is_some_and(|user| account(uid, user.gid.as_raw()).groups.contains(&group))
    };
    uid == 0 || group_id().is_some_and(is_member)
}

#[cfg(test)]
mod tests {
    use tracyd_test_support::Sandbox;

    use super::*;

    #[test]
    fn no_source_is_read_through_another_users_process() {
        let sandbox = Sandbox::enter();
        let source = sandbox.path("main.c");
        std::fs::write(&source, "int main;").unwrap();
        let roots = sandbox.spawn("sleep", &["1000"]);
        let nobody = Owner::Other(account(65534, 65534));
        assert_eq!(nobody.read_source(None, &source).unwrap().0, b"int main;");
        let detour = format!("/proc/{}/cwd/main.c", roots.pid());
        let refusal = nobody.read_source(None, detour.as_ref()).unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::PermissionDenied);
    }
}
