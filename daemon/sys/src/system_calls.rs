//! The names of system calls.

use crate::arch::{AUDIT_ARCH, SYSTEM_CALLS};

/// From this number on, all architectures number their calls alike.
const FIRST_COMMON: usize = 424;
const COMMON: &str = "\
    pidfd_send_signal io_uring_setup io_uring_enter io_uring_register open_tree move_mount \
    fsopen fsconfig fsmount fspick pidfd_open clone3 close_range openat2 pidfd_getfd faccessat2 \
    process_madvise epoll_pwait2 mount_setattr quotactl_fd landlock_create_ruleset \
    landlock_add_rule landlock_restrict_self memfd_secret process_mrelease futex_waitv \
    set_mempolicy_home_node cachestat fchmodat2 map_shadow_stack futex_wake futex_wait \
    futex_requeue statmount listmount lsm_get_self_attr lsm_set_self_attr lsm_list_modules mseal \
    setxattrat getxattrat listxattrat removexattrat open_tree_attr file_getattr file_setattr";

/// Describes the call that has this number in this audit architecture.
pub fn describe(number: u32, architecture: u32) -> String {
    let name = match (number as usize).checked_sub(FIRST_COMMON) {
        Some(index) => COMMON.split(' ').nth(index),
        None => (SYSTEM_CALLS.split(' ').nth(number as usize)).filter(|it| *it != "-"),
    };
    match (name, architecture) {
        (Some(name), AUDIT_ARCH) => format!("{name} (system call {number})"),
        (None, AUDIT_ARCH) => format!("system call {number}"),
        _ => format!("system call {number} of architecture {architecture:#x}"),
    }
}
