//! What a process belongs to: its host, unit, cgroup, container and pod.

use std::path::Path;

use serde::Serialize;
use tracyd_common::cgroup;
use tracyd_recording::{Process, Recording};

/// One way to group and to filter processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Label {
    Host,
    Unit,
    Pod,
    Container,
    Cgroup,
    Program,
}

impl Label {
    pub(crate) const ALL: [Self; 6] = [
        Self::Host,
        Self::Unit,
        Self::Pod,
        Self::Container,
        Self::Cgroup,
        Self::Program,
    ];

    pub(crate) fn noun(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Unit => "unit",
            Self::Pod => "pod",
            Self::Container => "container",
            Self::Cgroup => "cgroup",
            Self::Program => "program",
        }
    }

    pub(crate) fn of(self, recording: &Recording, process: &Process) -> Option<String> {
        let path = process.cgroup.as_deref();
        match self {
            Self::Host => process
                .host
                .as_deref()
                .or(recording.info().host_name())
                .map(String::from),
            Self::Unit => cgroup::unit(path?).map(String::from),
            Self::Pod => cgroup::pod(path?),
            Self::Container => cgroup::container(path?).map(String::from),
            Self::Cgroup => path.map(String::from),
            Self::Program => Some(process.name.to_string()),
        }
    }

    /// Whether the process is what a user means by `wanted`.
    pub(crate) fn matches(self, wanted: &str, recording: &Recording, process: &Process) -> bool {
        let Some(own) = self.of(recording, process) else {
            return false;
        };
        match self {
            Self::Host => own.eq_ignore_ascii_case(wanted),
            Self::Unit => own == wanted || own.strip_suffix(".service") == Some(wanted),
            Self::Pod | Self::Container => {
                own == wanted || (!wanted.is_empty() && own.starts_with(&wanted.to_lowercase()))
            }
            Self::Cgroup => Path::new(&own).starts_with(
                Path::new("/").join(wanted.strip_prefix("/sys/fs/cgroup").unwrap_or(wanted)),
            ),
            Self::Program => own == wanted,
        }
    }
}
