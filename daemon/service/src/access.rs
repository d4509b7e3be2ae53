//! Decides which processes, sessions and crashes a user may see.

use std::fs;

use anyhow::{Result, bail};
use nix::unistd::User;
use tracyd_ebpf::Ids;
use tracyd_sys::credentials::Account;
use tracyd_sys::user::{GROUP, group_id, sees_everything};

use crate::config::Access;

/// The extent of what a user may see through the service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rights {
    Everything,
    /// Only what this user and group could ptrace.
    Own(Ids),
}

impl Rights {
    pub fn of(account: &Account, access: Access) -> Result<Self> {
        let in_group = |group| account.gid == group || account.groups.contains(&group);
        if sees_everything(account.uid) || group_id().is_some_and(in_group) {
            return Ok(Self::Everything);
        }
        if !is_open_to_all(access) {
            let reason = if access == Access::Group {
                "its configuration says `access = \"group\"`"
            } else {
                "kernel.yama.ptrace_scope is 2 or higher"
            };
            bail!(
                "the service serves only root and the {GROUP} group, since {reason}; an administrator can run `usermod -aG {GROUP} USER`"
            );
        }
        Ok(Self::Own(Ids {
            uid: account.uid,
            gid: account.gid,
        }))
    }

    /// Whether these rights extend to what `owner` owns.
    pub fn cover(self, owner: u32) -> bool {
        self.only().is_none_or(|own| own.uid == owner)
    }

    /// Returns the user that the rights are limited to, if they are limited.
    pub fn only(self) -> Option<Ids> {
        match self {
            Self::Everything => None,
            Self::Own(ids) => Some(ids),
        }
    }
}

/// Whether ordinary users are served. Yama's higher levels keep them from debugging even their own
/// processes.
pub fn is_open_to_all(access: Access) -> bool {
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope")
        .ok()
        .and_then(|text| text.trim().parse().ok());
    access == Access::User && yama.unwrap_or(0u8) < 2
}

/// Returns the user who may read `owner`'s files. Where users may not debug even their own
/// processes, that is root.
pub fn reader(access: Access, owner: u32) -> u32 {
    if is_open_to_all(access) { owner } else { 0 }
}

/// Returns the account of the workers that watch every process. It is not in the tracyd group, since that reads every
/// stored crash.
pub fn watcher_account() -> Account {
    let user = User::from_name("tracyd-watcher").ok().flatten();
    user.map_or(Account::NOBODY, |user| Account {
        uid: user.uid.as_raw(),
        gid: user.gid.as_raw(),
        groups: Vec::new(),
    })
}
