//! What the threads that plan and attach uprobes are asked to do.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use tracyd_recording::Time;

use super::plan::Subject;
use crate::files::root::Root;
use crate::input::mapped_code::MappedCode;
use crate::process::mapped_file::FileVersion;
use crate::process::program::Program;

/// A mapping of a file by a program.
pub struct Mapping {
    pub program: Arc<Program>,
    pub root: Option<Arc<Root>>,
    pub code: MappedCode,
    pub file: FileVersion,
}

/// A message to the linker. All that concerns programs passes through it, and so stays in order.
pub enum ToLinker {
    Mapped {
        mapping: Mapping,
        time: Time,
    },
    Forked {
        parent: Arc<Program>,
        child: Arc<Program>,
        time: Time,
    },
    /// A file has a new plan. `program` maps the file, or is about to.
    Planned {
        file: FileVersion,
        program: Arc<Program>,
    },
    /// The file could not be opened, so its next mapping is worth another try.
    Unopened(FileVersion),
    /// These were called too often.
    LetGo(Vec<Arc<Subject>>),
    /// The program's Tracy client has turned out to mark frames.
    OwnFrames(Arc<Program>),
    /// The process with this pid has become one that the session's user may not probe.
    Left(u32),
    /// This is passed on, after all that came before it.
    ForPlanner(ToPlanner),
    /// All that came before this has been attached. The sender is dropped to say so.
    Settled(Sender<()>),
    /// The session is ending. The linker attaches nothing more, but still accounts for what it lacked.
    DetachAll,
    Stop,
}

/// A message to the planner.
pub enum ToPlanner {
    Plan(Mapping),
    /// The held child `program` will map the files at these paths.
    PlanAhead {
        program: Arc<Program>,
        paths: Vec<PathBuf>,
    },
    FindVulkanDevices(Arc<Program>),
    /// The sender is dropped once all that came before has been planned and attached, and the names
    /// that match nothing are explained.
    Settle(Sender<()>),
    /// The sender is dropped once there is nothing more to tell the user.
    Finish(Sender<()>),
}
