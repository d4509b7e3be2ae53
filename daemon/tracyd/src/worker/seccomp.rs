//! The system calls that a worker may make. It cannot start a program, load a probe, open a perf
//! event, enter a namespace, or debug or signal another process.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use nix::libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use tracyd_sys::arch::{DUP2, OLDER_SYSTEM_CALLS};

/// These calls are allowed with any arguments. Some are only for the C library and the modules that
/// it loads.
#[rustfmt::skip]
const FOR_WORK: &[c_long] = &[
    // Memory.
    SYS_brk, SYS_madvise, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap,
    // Threads, their signals and their ends.
    SYS_exit, SYS_exit_group, SYS_futex, SYS_get_robust_list, SYS_getpriority, SYS_restart_syscall,
    SYS_rseq, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sched_getaffinity,
    SYS_sched_yield, SYS_set_robust_list, SYS_setpriority, SYS_sigaltstack,
    // Time and waiting.
    SYS_clock_getres, SYS_clock_gettime, SYS_clock_nanosleep, SYS_epoll_create1, SYS_epoll_ctl,
    SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd2, SYS_gettimeofday, SYS_nanosleep, SYS_ppoll,
    SYS_pselect6, SYS_timer_create, SYS_timer_delete, SYS_timer_settime, SYS_timerfd_create,
    SYS_timerfd_settime,
    // Facts about the process and the host.
    SYS_getcpu, SYS_getcwd, SYS_getegid, SYS_geteuid, SYS_getgid, SYS_getgroups, SYS_getpid,
    SYS_getppid, SYS_getrandom, SYS_getresgid, SYS_getresuid, SYS_getrusage, SYS_gettid, SYS_getuid,
    SYS_pidfd_open, SYS_sysinfo, SYS_uname,
    // Descriptors.
    SYS_close, SYS_dup, SYS_dup3, SYS_fcntl, SYS_fdatasync, SYS_flock, SYS_fsync, SYS_ftruncate,
    SYS_lseek, SYS_memfd_create, SYS_pipe2, SYS_pread64, SYS_preadv, SYS_pwrite64, SYS_pwritev,
    SYS_read, SYS_readv, SYS_write, SYS_writev,
    // Programs, sources and perf maps.
    SYS_faccessat, SYS_faccessat2, SYS_fstat, SYS_fstatfs, SYS_getdents64, SYS_inotify_add_watch,
    SYS_inotify_init1, SYS_inotify_rm_watch, SYS_newfstatat, SYS_openat, SYS_openat2,
    SYS_readlinkat, SYS_statfs, SYS_statx,
    // debuginfod's cache.
    SYS_fchmod, SYS_linkat, SYS_mkdirat, SYS_renameat, SYS_renameat2, SYS_unlinkat, SYS_utimensat,
    // Viewers, Tracy clients, debuginfod and name services.
    SYS_accept4, SYS_bind, SYS_connect, SYS_getpeername, SYS_getsockname, SYS_getsockopt,
    SYS_recvfrom, SYS_recvmsg, SYS_sendmmsg, SYS_sendmsg, SYS_sendto, SYS_setsockopt, SYS_shutdown,
    SYS_socketpair,
];

/// aya asks for a map's size in this way.
const BPF_OBJ_GET_INFO_BY_FD: u64 = 15;
/// rustix learns the page size in this way.
const PR_GET_AUXV: c_int = 0x4155_5856;

/// A call is allowed if it has no rule, or if one of its rules holds.
type Allowed = BTreeMap<c_long, Vec<SeccompRule>>;

/// Applies the filter of every role that does any work. Call it before starting a thread.
pub fn restrict_to_work() -> Result<()> {
    let own_pid = [u64::from(std::process::id())];
    let families = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK].map(|it| it as u64);
    let options = [PR_SET_NAME, PR_GET_NAME, PR_GET_AUXV].map(|it| it as u64);
    let requests = [FIONBIO, FIONREAD, FIOCLEX, TIOCOUTQ];
    let thread = CLONE_THREAD as u64;
    let mut allowed = with_any_arguments(&[FOR_WORK, OLDER_SYSTEM_CALLS].concat());
    allowed.extend([
        (SYS_bpf, one_of(0, &[BPF_OBJ_GET_INFO_BY_FD])?),
        (
            SYS_clone,
            vec![rule(0, SeccompCmpOp::MaskedEq(thread), thread)?],
        ),
        (SYS_ioctl, one_of(1, &requests)?),
        (SYS_prctl, one_of(0, &options)?),
        (SYS_prlimit64, one_of(0, &[0])?),
        (SYS_process_vm_readv, one_of(0, &own_pid)?),
        (SYS_socket, one_of(0, &families)?),
        (SYS_tgkill, one_of(0, &own_pid)?),
    ]);
    apply(allowed)
}

/// Applies the filter of a worker that its user may debug, and that only has to wait for its end.
pub fn restrict_to_waiting() -> Result<()> {
    let mut allowed = with_any_arguments(&[SYS_close, DUP2, SYS_exit_group, SYS_read, SYS_write]);
    allowed.insert(SYS_prctl, one_of(0, &[PR_SET_DUMPABLE as u64])?);
    // A debug build checks each descriptor that it closes.
    allowed.insert(SYS_fcntl, one_of(1, &[F_GETFD as u64])?);
    apply(allowed)
}

fn with_any_arguments(calls: &[c_long]) -> Allowed {
    calls.iter().map(|&call| (call, Vec::new())).collect()
}

fn one_of(argument: u8, values: &[u64]) -> Result<Vec<SeccompRule>> {
    let equals = |&value| rule(argument, SeccompCmpOp::Eq, value);
    values.iter().map(equals).collect()
}

fn rule(argument: u8, comparison: SeccompCmpOp, value: u64) -> Result<SeccompRule> {
    // The kernel ignores the upper half of all these arguments.
    let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value)?;
    Ok(SeccompRule::new(vec![condition])?)
}

fn apply(allowed: Allowed) -> Result<()> {
    // With this error, a library falls back from a new call to an older one, as from `clone3`.
    let refusal = SeccompAction::Errno(ENOSYS as u32);
    let machine = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(allowed, refusal, SeccompAction::Allow, machine)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
        .context("cannot filter system calls; add `seccomp` to the service's `SystemCallFilter`")
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::thread;

    use nix::errno::Errno;
    use nix::sched::{CloneFlags, unshare};
    use nix::sys::signal::kill;
    use nix::unistd::Pid;

    use super::restrict_to_work;
    use tracyd_sys::perf;

    #[test]
    fn a_worker_starts_threads_but_no_program_probe_or_event() {
        // A filter binds only the thread that applies it, and that one's descendants.
        let filtered = thread::spawn(|| {
            restrict_to_work().unwrap();
            thread::spawn(|| ()).join().unwrap();
            assert!(Command::new("true").status().is_err());
            let map = aya::maps::MapData::from_id(u32::MAX).unwrap_err();
            assert!(format!("{map:?}").contains("not implemented"), "{map:?}");
            let refusals = [
                perf::open_carrier(0).err(),
                unshare(CloneFlags::CLONE_FS).err(),
                kill(Pid::this(), None).err(),
            ];
            assert_eq!(refusals, [Some(Errno::ENOSYS); 3]);
        });
        filtered.join().unwrap();
    }
}
