//! What a capture of every process on the host tells its owner.

use tracyd_ebpf::Ids;
use tracyd_recording::CrashId;

pub enum HostEvent {
    Exec { pid: u32 },
    Crash { id: CrashId, identity: Identity },
}

pub type OnHostEvent = Box<dyn Fn(HostEvent) + Send>;

/// Of a process when it died. Where the kernel's word was lost, it counts as root's.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub exe: String,
    pub cgroup: String,
    pub uid: u32,
    pub real_uid: u32,
    /// The user who could have ptraced it.
    pub plain_user: Option<Ids>,
}
