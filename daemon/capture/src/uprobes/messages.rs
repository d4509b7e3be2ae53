//! What the threads that plan and attach uprobes are asked to do.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use tracyd_recording::{ModuleId, Time};

use super::plan::Subject;
use crate::files::root::Root;
use crate::input::mapped_code::{FileId, MappedCode};
use crate::process::program::Program;

/// A mapping of a file by a program.
pub struct Mapping {
    pub program: Arc<Program>,
    pub root: Option<Arc<Root>>,
    pub code: MappedCode,
}

/// A message to the linker. All that concerns programs passes through it, and so stays in order.
pub enum ToLinker {
    Mapped {
        mapping: Mapping,
        module: ModuleId,
        time: Time,
    },
    Forked {
        parent: Arc<Program>,
        child: Arc<Program>,
        time: Time,
    },
    /// A file has a new plan. `program` maps the file, or is about to.
    Planned {
        file: FileId,
        program: Arc<Program>,
    },
    /// These were called too often.
    LetGo(Vec<Arc<Subject>>),
    /// The program's Tracy client has turned out to mark frames.
    OwnFrames(Arc<Program>),
    /// This is passed on, after all that came before it.
    ForPlanner(ToPlanner),
    /// All that came before this has been attached. The sender is dropped to say so.
    Settled(Sender<()>),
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
