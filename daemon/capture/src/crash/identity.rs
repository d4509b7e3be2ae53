//! The credentials, executable and cgroup of a crashed process.

use tracyd_ebpf::Ids;

/// The credentials, executable and cgroup that a process had when it died. If the kernel's record
/// was lost, the process counts as root's.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub exe: String,
    pub cgroup: String,
    pub uid: u32,
    pub real_uid: u32,
    /// The user who could have ptraced it.
    pub plain_user: Option<Ids>,
}
