//! The handle on the threads that plan and attach a session's uprobes.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use tracyd_broker::{Broker, UprobeFacts};
use tracyd_common::options::FrameAt;
use tracyd_recording::{ModuleId, Time};

use super::findings::{Findings, Selector};
use super::graphics::Library;
use super::linker::Linker;
use super::messages::{Mapping, ToLinker, ToPlanner};
use super::plan::Plans;
use super::planner::Planner;
use crate::files::root::Root;
use crate::input::mapped_code::MappedCode;
use crate::options::UprobeOptions;
use crate::process::observer::MappingObserver;
use crate::process::program::Program;
use crate::symbols::debug_files::DebugFiles;

/// A session's end waits this long for what the planner still has to say.
const MAX_FINISH_TIME: Duration = Duration::from_secs(10);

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
    pub(super) plans: Arc<Plans>,
    pub(super) findings: Arc<Mutex<Findings>>,
    /// This is set before the first probe is attached.
    pub(super) facts: Arc<OnceLock<UprobeFacts>>,
    linker: Sender<ToLinker>,
    pub(super) has_selectors: bool,
    /// Whether the linker has been told of any mapping.
    is_in_use: AtomicBool,
}

impl Prober {
    /// Returns `None` if there is nothing to probe.
    pub fn start(
        broker: &Arc<dyn Broker>,
        debug_files: &Arc<DebugFiles>,
        options: &UprobeOptions,
    ) -> io::Result<Option<Arc<Self>>> {
        let selectors = Selector::all(&options.zone_at, &options.frame_at);
        let (has_selectors, wants_default_frames) =
            (!selectors.is_empty(), options.frame_at == FrameAt::Auto);
        if !has_selectors && !wants_default_frames {
            return Ok(None);
        }
        let (plans, facts) = (Arc::<Plans>::default(), Arc::<OnceLock<_>>::default());
        let findings = Arc::new(Mutex::new(Findings::new(selectors)));
        let shared = || (plans.clone(), findings.clone());
        let ((to_linker, linker_inbox), (to_planner, planner_inbox)) =
            (mpsc::channel(), mpsc::channel());
        let planner = Planner::new(
            broker.clone(),
            debug_files.clone(),
            shared(),
            to_linker.clone(),
            wants_default_frames,
        );
        let linker = Linker::new(broker.clone(), shared(), facts.clone(), to_planner);
        let named = |name: &str| thread::Builder::new().name(name.into());
        named("planner").spawn(move || planner.run(&planner_inbox))?;
        named("linker").spawn(move || linker.run(&linker_inbox))?;
        Ok(Some(Arc::new(Self {
            plans,
            findings,
            facts,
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
        let (done, is_done) = mpsc::channel();
        self.send(ToLinker::ForPlanner(ToPlanner::Settle(done)));
        // The answer is that the sender has been dropped.
        let _ = is_done.recv();
        let mut findings = self.findings.lock().unwrap();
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
        self.findings.lock().unwrap().explain_unmatched()
    }

    pub fn take_remarks(&self) -> Vec<String> {
        self.findings.lock().unwrap().take_remarks()
    }

    /// Detaches all probes, and waits for the last remarks.
    pub fn finish(&self) {
        let (done, is_done) = mpsc::channel();
        self.send(ToLinker::ForPlanner(ToPlanner::Finish(done)));
        self.send(ToLinker::Stop);
        if self.has_selectors {
            // The answer is that the sender has been dropped.
            let _ = is_done.recv_timeout(MAX_FINISH_TIME);
        }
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
        module: ModuleId,
        code: &MappedCode,
        time: Time,
    ) {
        if self.has_selectors || Library::at(&code.path).is_some() {
            self.is_in_use.store(true, Ordering::Relaxed);
            let mapping = Mapping {
                program: program.clone(),
                root: root.cloned(),
                code: code.clone(),
            };
            self.send(ToLinker::Mapped {
                mapping,
                module,
                time,
            });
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
