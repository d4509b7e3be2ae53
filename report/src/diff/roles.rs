//! Matches the processes of different recordings, whose pids differ.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{ProcessId, Recording, ThreadId};

use crate::names::UNKNOWN;
use crate::processes::process_of;

/// The first process that runs a program, or all the later ones, such as its forked children.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ProcessRole {
    /// `None` stands for all the programs that only one side has. So a renamed one still matches.
    pub name: Option<Arc<str>>,
    pub is_first: bool,
}

impl ProcessRole {
    /// The role that this is compared in, given the programs that both sides have.
    pub(super) fn among(&self, shared: &BTreeSet<&Arc<str>>) -> Self {
        Self {
            name: self.name.clone().filter(|name| shared.contains(name)),
            is_first: self.is_first,
        }
    }
}

/// Finds the roles of one recording's threads, which it must be given in the order of their start.
pub(super) struct Roles<'a> {
    recording: &'a Recording,
    first: HashMap<Arc<str>, ProcessId>,
}

impl<'a> Roles<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        Self {
            recording,
            first: HashMap::default(),
        }
    }

    pub fn of_thread(&mut self, thread: ThreadId) -> ProcessRole {
        let id = process_of(self.recording, thread);
        let Some((id, process)) = id.and_then(|id| Some((id, self.recording.process(id)?))) else {
            return ProcessRole {
                name: Some(UNKNOWN.into()),
                is_first: true,
            };
        };
        let first = self.first.entry(process.name.clone()).or_insert(id);
        // An attach finds all its processes at once, in no order.
        if process.pid == self.recording.info().pid {
            *first = id;
        }
        ProcessRole {
            name: Some(process.name),
            is_first: *first == id,
        }
    }
}
