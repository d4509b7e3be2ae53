//! Adds up weighted stacks by the module of their innermost frame.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use tracyd_recording::{FrameId, Recording};

use crate::names::{UNKNOWN, file_name, module_path};
use crate::rows::Sum;

/// Keeps a report short. It lists only so many of the hottest modules.
const MAX_MODULES: usize = 100;

/// The CPU time in one executable, library or script, or in the kernel.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ModuleTime {
    pub name: Arc<str>,
    pub path: Arc<str>,
    pub self_samples: u64,
    pub self_ns: u64,
}

/// The sums of the modules, by their paths.
#[derive(Default)]
pub(crate) struct Modules(BTreeMap<Arc<str>, Sum>);

impl Modules {
    pub fn add(&mut self, recording: &Recording, innermost: Option<FrameId>, sum: Sum) {
        let path = innermost.map_or_else(|| UNKNOWN.into(), |it| module_path(recording, it));
        self.0.entry(path).or_default().add(sum);
    }

    /// The hottest first.
    pub fn finish(self) -> Vec<ModuleTime> {
        let mut modules = Vec::from_iter(self.0.into_iter().map(|(path, sum)| ModuleTime {
            name: file_name(&path).into(),
            path,
            self_samples: sum.count,
            self_ns: sum.weight,
        }));
        modules.sort_by_key(|it| Reverse(it.self_ns));
        modules.truncate(MAX_MODULES);
        modules
    }
}
