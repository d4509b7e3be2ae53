//! Keeps the samples of different processes apart.
//!
//! The viewer knows one address space. It merges samples by the addresses of their functions, so
//! each process gets addresses of its own, and a root frame that names it.

use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{Process, ProcessId, Recording, Time};

use super::names::UNKNOWN;

/// So many processes beside the first get addresses of their own, and the rest share one set. The
/// viewer asks for the names and the code of each anew, which would take hours for the thousands of
/// processes of a build.
const MAX_OWN_SPACES: usize = 16;

/// A set of made-up addresses. A function has a row in the viewer's statistics for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Space {
    /// This is for the session's first process, and for all stacks that are not samples.
    #[default]
    First,
    Own(ProcessId),
    /// This is for the processes that came too late for a space of their own.
    Shared,
}

/// What a stack is sent for.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct StackContext {
    pub space: Space,
    /// The process that the outermost frame names.
    pub root: Option<ProcessId>,
}

/// The sampled processes other than the session's first.
#[derive(Default)]
pub struct Processes {
    sampled: HashMap<ProcessId, Sampled>,
    own_spaces: usize,
}

struct Sampled {
    /// A copy of the process, for when the recording has dropped it.
    first_seen_as: Option<Process>,
    met_at: Time,
    /// This is `None` while the process has only waited.
    space: Option<Space>,
}

impl Processes {
    pub fn meet(&mut self, process: ProcessId, time: Time, recording: &Recording) {
        self.sampled.entry(process).or_insert_with(|| Sampled {
            first_seen_as: recording.process(process),
            met_at: time,
            space: None,
        });
    }

    /// The space of a process that was met. A wait takes none from the limited number.
    pub fn space(&mut self, process: ProcessId, is_wait: bool) -> Space {
        match self.sampled.get_mut(&process).map(|it| &mut it.space) {
            Some(Some(space)) => *space,
            Some(space) if !is_wait && self.own_spaces < MAX_OWN_SPACES => {
                self.own_spaces += 1;
                *space.insert(Space::Own(process))
            }
            _ => Space::Shared,
        }
    }

    pub fn met_at(&self, process: ProcessId) -> Option<Time> {
        Some(self.sampled.get(&process)?.met_at)
    }

    /// `PROGRAM (PID)`, or only the name of what stands for unknown processes.
    pub fn label(&self, process: ProcessId, recording: &Recording) -> String {
        match self.latest(process, recording) {
            Some(Process { pid: 0, name, .. }) => name.to_string(),
            Some(Process {
                pid,
                name,
                host: Some(host),
                ..
            }) => format!("{name} ({pid} on {host})"),
            Some(Process { pid, name, .. }) => format!("{name} ({pid})"),
            None => UNKNOWN.into(),
        }
    }

    /// The module's name in the statistics, which tells whose row it is.
    pub fn image(&self, path: Arc<str>, space: Space, recording: &Recording) -> Arc<str> {
        match space {
            Space::First => path,
            Space::Own(process) => {
                let pid = self.latest(process, recording).map_or(0, |it| it.pid);
                format!("{path} ({pid})").into()
            }
            Space::Shared => format!("{path} (other processes)").into(),
        }
    }

    fn latest(&self, process: ProcessId, recording: &Recording) -> Option<Process> {
        (recording.process(process)).or_else(|| self.sampled.get(&process)?.first_seen_as.clone())
    }
}
