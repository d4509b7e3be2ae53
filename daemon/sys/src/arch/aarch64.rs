//! What is particular to arm64.

use std::arch::naked_asm;

use nix::libc::{self, c_long};

/// seccomp's number for the architecture.
pub(crate) const AUDIT_ARCH: u32 = 0xc000_00b7;
/// The DWARF numbers of the registers that have a system call's first arguments.
pub const SYSTEM_CALL_ARGUMENTS: [usize; 3] = [0, 1, 2];
/// `mov x6, x7; svc #0`, in glibc's `syscall` function.
pub const GENERIC_SYSTEM_CALL: [u8; 8] = [0xe6, 0x03, 0x07, 0xaa, 0x01, 0x00, 0x00, 0xd4];
/// The call that the C library makes for `dup2`.
pub const DUP2: c_long = libc::SYS_dup3;
/// The older forms of a worker's system calls, which the C library may still use.
pub const OLDER_SYSTEM_CALLS: &[c_long] = &[];

/// Returns the number of the system call that a stopped thread will repeat with its next instruction.
pub fn pending_system_call(registers: &[u64], next: [u8; 4]) -> Option<i64> {
    (GENERIC_SYSTEM_CALL.ends_with(&next)).then(|| registers[8].cast_signed())
}

/// Reads the processor's cycle counter, with which some programs stamp their events.
pub fn cycle_counter() -> i64 {
    let ticks;
    // SAFETY: it touches no memory, and Linux lets every program read the virtual counter. The
    // barriers keep the reading between those of the clock that it is compared with.
    unsafe {
        std::arch::asm!("isb", "mrs {}, cntvct_el0", "isb", out(reg) ticks, options(nostack))
    };
    ticks
}

/// The kernel emulates the first instruction of this function when it is probed.
// SAFETY: the function keeps the calling convention.
#[unsafe(naked)]
pub extern "C" fn emulated() {
    naked_asm!("ret");
}

/// The kernel single-steps the first instruction of this function when it is probed.
// SAFETY: the function keeps the calling convention.
#[unsafe(naked)]
pub extern "C" fn stepped() {
    naked_asm!("mov x9, x9", "ret");
}

/// The names of the system calls, from number 0 on. A dash stands for an unused number.
pub(crate) const SYSTEM_CALLS: &str = "\
    io_setup io_destroy io_submit io_cancel io_getevents setxattr lsetxattr fsetxattr getxattr \
    lgetxattr fgetxattr listxattr llistxattr flistxattr removexattr lremovexattr fremovexattr \
    getcwd lookup_dcookie eventfd2 epoll_create1 epoll_ctl epoll_pwait dup dup3 fcntl \
    inotify_init1 inotify_add_watch inotify_rm_watch ioctl ioprio_set ioprio_get flock mknodat \
    mkdirat unlinkat symlinkat linkat renameat umount2 mount pivot_root nfsservctl statfs \
    fstatfs truncate ftruncate fallocate faccessat chdir fchdir chroot fchmod fchmodat fchownat \
    fchown openat close vhangup pipe2 quotactl getdents64 lseek read write readv writev pread64 \
    pwrite64 preadv pwritev sendfile pselect6 ppoll signalfd4 vmsplice splice tee readlinkat \
    newfstatat fstat sync fsync fdatasync sync_file_range timerfd_create timerfd_settime \
    timerfd_gettime utimensat acct capget capset personality exit exit_group waitid \
    set_tid_address unshare futex set_robust_list get_robust_list nanosleep getitimer setitimer \
    kexec_load init_module delete_module timer_create timer_gettime timer_getoverrun \
    timer_settime timer_delete clock_settime clock_gettime clock_getres clock_nanosleep syslog \
    ptrace sched_setparam sched_setscheduler sched_getscheduler sched_getparam sched_setaffinity \
    sched_getaffinity sched_yield sched_get_priority_max sched_get_priority_min \
    sched_rr_get_interval restart_syscall kill tkill tgkill sigaltstack rt_sigsuspend \
    rt_sigaction rt_sigprocmask rt_sigpending rt_sigtimedwait rt_sigqueueinfo rt_sigreturn \
    setpriority getpriority reboot setregid setgid setreuid setuid setresuid getresuid setresgid \
    getresgid setfsuid setfsgid times setpgid getpgid getsid setsid getgroups setgroups uname \
    sethostname setdomainname getrlimit setrlimit getrusage umask prctl getcpu gettimeofday \
    settimeofday adjtimex getpid getppid getuid geteuid getgid getegid gettid sysinfo mq_open \
    mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr msgget msgctl msgrcv msgsnd \
    semget semctl semtimedop semop shmget shmctl shmat shmdt socket socketpair bind listen \
    accept connect getsockname getpeername sendto recvfrom setsockopt getsockopt shutdown \
    sendmsg recvmsg readahead brk munmap mremap add_key request_key keyctl clone execve mmap \
    fadvise64 swapon swapoff mprotect msync mlock munlock mlockall munlockall mincore madvise \
    remap_file_pages mbind get_mempolicy set_mempolicy migrate_pages move_pages \
    rt_tgsigqueueinfo perf_event_open accept4 recvmmsg - - - - - - - - - - - - - - - - wait4 \
    prlimit64 fanotify_init fanotify_mark name_to_handle_at open_by_handle_at clock_adjtime \
    syncfs setns sendmmsg process_vm_readv process_vm_writev kcmp finit_module sched_setattr \
    sched_getattr renameat2 seccomp getrandom memfd_create bpf execveat userfaultfd membarrier \
    mlock2 copy_file_range preadv2 pwritev2 pkey_mprotect pkey_alloc pkey_free statx \
    io_pgetevents rseq kexec_file_load";
