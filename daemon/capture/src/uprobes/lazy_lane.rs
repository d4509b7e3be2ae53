//! A lane for one program's probed zones and frames, which is opened at its first use.

use tracyd_recording::{Lane, ProcessId, Recording, Source};

/// A lane that may not be open yet. Readers merge an open one with the lane of the program's Tracy
/// client, which takes time.
pub struct LazyLane {
    recording: Recording,
    process: ProcessId,
    lane: Option<Lane>,
}

impl LazyLane {
    pub fn new(recording: Recording, process: ProcessId) -> Self {
        Self {
            recording,
            process,
            lane: None,
        }
    }

    pub fn get(&mut self) -> &mut Lane {
        let process = self.process;
        (self.lane).get_or_insert_with(|| self.recording.lane(Source::Probes { process }))
    }

    pub fn if_open(&mut self) -> Option<&mut Lane> {
        self.lane.as_mut()
    }

    /// Opens a further lane for the same process.
    pub fn open_another(&self) -> Lane {
        let process = self.process;
        self.recording.lane(Source::Probes { process })
    }
}
