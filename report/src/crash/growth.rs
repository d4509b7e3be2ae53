//! Which code had made a process grow when the kernel killed it for lack of memory.

use std::cell::OnceCell;

use serde::{Deserialize, Serialize};
use tracyd_recording::{Crash, Killer, Recording};

use crate::memory::MemoryProfile;
use crate::processes::process_of;
use crate::{CallPath, MemoryView, Profile, Scope, Weight};

/// The memory that a process had touched during the session and still held.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrowthReport {
    pub bytes: u64,
    pub paths: Vec<CallPath>,
}

/// A recording's growth, which is read at the first crash that needs it.
#[derive(Default)]
pub(super) struct Growth(OnceCell<MemoryProfile>);

impl Growth {
    pub fn at(&self, recording: &Recording, crash: &Crash) -> Option<GrowthReport> {
        (crash.killer == Some(Killer::OutOfMemory)).then_some(())?;
        let weight = Weight::Growth(MemoryView::End);
        let memory = self
            .0
            .get_or_init(|| MemoryProfile::read(&Scope::whole(recording).weighing(weight.clone())));
        let own = memory
            .stacks(MemoryView::End)
            .filter(|it| process_of(recording, it.thread) == Some(crash.process));
        let Profile {
            total: bytes,
            paths,
            ..
        } = Profile::of(recording, weight, own.collect());
        (bytes > 0).then_some(GrowthReport { bytes, paths })
    }
}
