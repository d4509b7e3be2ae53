//! What the planner, the linker and the capture thread all have of a session's uprobes.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, RwLock};

use foldhash::HashMap;
use tracyd_broker::{Broker, UprobeFacts};
use tracyd_recording::Recording;

use super::findings::Findings;
use super::plan::Plan;
use crate::process::mapped_file::FileVersion;

/// The shared state of a session's uprobes.
pub struct Shared {
    pub broker: Arc<dyn Broker>,
    pub recording: Recording,
    /// A plan is here before any of its probes is attached.
    pub plans: RwLock<HashMap<FileVersion, Arc<Plan>>>,
    /// This is set before the first probe is attached.
    pub facts: OnceLock<UprobeFacts>,
    findings: Mutex<Findings>,
}

impl Shared {
    pub fn new(broker: Arc<dyn Broker>, recording: Recording, findings: Findings) -> Arc<Self> {
        Arc::new(Self {
            broker,
            recording,
            plans: RwLock::default(),
            facts: OnceLock::new(),
            findings: findings.into(),
        })
    }

    pub fn plan(&self, file: FileVersion) -> Option<Arc<Plan>> {
        self.plans.read().unwrap().get(&file).cloned()
    }

    pub fn findings(&self) -> MutexGuard<'_, Findings> {
        self.findings.lock().unwrap()
    }
}
