//! The handle on the threads that plan and attach a session's uprobes.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use tracyd_common::options::FrameAt;
use tracyd_recording::Time;

use super::findings::{Findings, Selector};
use super::graphics::Library;
use super::linker::Linker;
use super::messages::{Mapping, ToLinker, ToPlanner};
use super::planner::Planner;
use super::shared::Shared;
use crate::files::root::Root;
use crate::input::mapped_code::MappedCode;
use crate::options::UprobeOptions;
use crate::process::mapped_file::FileVersion;
use crate::process::observer::MappingObserver;
use crate::process::program::{Program, SessionContext};
use crate::symbols::debug_files::DebugFiles;

/// A session's end waits this long for what the planner still has to say.
const MAX_FINISH_TIME: Duration = Duration::from_secs(5);

/// What the search for the user's names has come to at the start of a session.
pub enum ProbeStart {
    Ready,
    /// Some names match nothing so far. `is_final` if the program cannot load more code.
    Unmatched {
        explanation: String,
        is_final: bool,
    },
    Failed(String),
}

/// Keeps uprobes on what the user has named, and on the graphics libraries.
pub struct Prober {
    pub(super) shared: Arc<Shared>,
    linker: Sender<ToLinker>,
    pub(super) has_selectors: bool,
    /// Whether the linker has been told of any mapping.
    is_in_use: AtomicBool,
}

impl Prober {
    /// Returns `None` if there is nothing to probe.
    pub fn start(
        context: &SessionContext,
        debug_files: &Arc<DebugFiles>,
        options: &UprobeOptions,
    ) -> io::Result<Option<Arc<Self>>> {
        let selectors = Selector::all(&options.zone_at, &options.frame_at);
        let (has_selectors, wants_default_frames) =
            (!selectors.is_empty(), options.frame_at == FrameAt::Auto);
        if !has_selectors && !wants_default_frames {
            return Ok(None);
        }
        let shared = Shared::new(
            context.broker.clone(),
            context.recording.clone(),
            Findings::new(selectors),
        );
        let ((to_linker, linker_inbox), (to_planner, planner_inbox)) =
            (mpsc::channel(), mpsc::channel());
        let planner = Planner::new(
            &shared,
            debug_files.clone(),
            to_linker.clone(),
            wants_default_frames,
        );
        let linker = Linker::new(&shared, to_planner);
        let named = |name: &str| thread::Builder::new().name(name.into());
        named("planner").spawn(move || planner.run(&planner_inbox))?;
        named("linker").spawn(move || linker.run(&linker_inbox))?;
        Ok(Some(Arc::new(Self {
            shared,
            linker: to_linker,
            has_selectors,
            is_in_use: AtomicBool::new(false),
        })))
    }

    /// Probes the files that a held child will map, so that not even its first call is missed.
    pub fn plan_ahead(&self, program: Arc<Program>, paths: Vec<PathBuf>) {
        if self.has_selectors {
            self.send(ToLinker::ForPlanner(ToPlanner::PlanAhead {
                program,
                paths,
            }));
        }
    }

    /// Returns once the user's names are probed in all the files that are known so far.
    pub fn settle(&self) -> ProbeStart {
        if !self.has_selectors {
            return ProbeStart::Ready;
        }
        self.wait_for_planner(ToPlanner::Settle, Duration::MAX);
        let mut findings = self.shared.findings();
        match (findings.start(), findings.explain_unmatched()) {
            (Some(failure), _) => ProbeStart::Failed(failure),
            (None, Some(explanation)) => ProbeStart::Unmatched {
                explanation,
                is_final: !findings.may_load_more,
            },
            (None, None) => ProbeStart::Ready,
        }
    }

    /// Says why some of the user's names have had no probes, if any has had none.
    pub fn explain_unmatched(&self) -> Option<String> {
        self.shared.findings().explain_unmatched()
    }

    /// Has the probes of a process detached, since it has left the session.
    pub fn expel(&self, pid: u32) {
        self.send(ToLinker::Left(pid));
    }

    pub fn take_remarks(&self) -> Vec<String> {
        self.shared.findings().take_remarks()
    }

    /// Has all probes detached, and waits for what the planner and the linker still have to say.
    pub fn finish(&self) {
        self.send(ToLinker::DetachAll);
        if self.has_selectors {
            self.wait_for_planner(ToPlanner::Settle, MAX_FINISH_TIME);
            self.wait_for_planner(ToPlanner::Finish, MAX_FINISH_TIME);
        }
        self.send(ToLinker::Stop);
    }

    fn wait_for_planner(&self, message: fn(Sender<()>) -> ToPlanner, limit: Duration) {
        let (done, is_done) = mpsc::channel();
        self.send(ToLinker::ForPlanner(message(done)));
        // The answer is that the sender has been dropped.
        let _ = is_done.recv_timeout(limit);
    }

    pub(super) fn send(&self, message: ToLinker) {
        // A linker that has stopped attaches nothing more.
        let _ = self.linker.send(message);
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        self.send(ToLinker::Stop);
    }
}

impl MappingObserver for Prober {
    fn mapped(
        &self,
        program: &Arc<Program>,
        root: Option<&Arc<Root>>,
        file: FileVersion,
        code: &MappedCode,
        time: Time,
    ) {
        if self.has_selectors || Library::at(&code.path).is_some() {
            self.is_in_use.store(true, Ordering::Relaxed);
            let mapping = Mapping {
                program: program.clone(),
                root: root.cloned(),
                code: code.clone(),
                file,
            };
            self.send(ToLinker::Mapped { mapping, time });
        }
    }

    fn forked(&self, parent: &Arc<Program>, child: &Arc<Program>, time: Time) {
        if self.is_in_use.load(Ordering::Relaxed) {
            let (parent, child) = (parent.clone(), child.clone());
            self.send(ToLinker::Forked {
                parent,
                child,
                time,
            });
        }
    }
}
