//! The one validator between a client and the recording.
//!
//! What leaves it meets every invariant of Tracy's viewer, which would otherwise end the capture.
//! An event that does not is mended or dropped, and counted against its rule and its place.
//! Limits that only a viewer has are left to the viewer's stream: the recording keeps everything.

mod frames;
mod gpu;
mod locks;
mod memory;
mod output;
mod rule;
mod sections;
mod zones;

use tracyd_protocol::OnDemand;
use tracyd_recording::{Lane, Time};

pub use self::output::Output;
pub use self::rule::Rule;
pub use self::zones::Actor;

/// Each module adds the methods for its kind of event. Events that no rule concerns go straight
/// to `out.lane`.
pub struct Validator {
    pub out: Output,
    zones: zones::Zones,
    frames: frames::Frames,
    locks: locks::Locks,
    memory: memory::Memory,
    sections: sections::Sections,
    gpu: gpu::Gpu,
}

impl Validator {
    pub fn new(lane: Lane, on_demand: Option<OnDemand>, now: Time) -> Self {
        Self {
            out: Output::new(lane, on_demand.is_some(), now),
            zones: Default::default(),
            frames: frames::Frames::after(on_demand.map_or(0, |start| start.frames)),
            locks: Default::default(),
            memory: Default::default(),
            sections: Default::default(),
            gpu: Default::default(),
        }
    }

    pub fn flush(&mut self, now: Time) {
        self.zones.forget_idle_threads();
        self.gpu.expire(&mut self.out, now);
        self.out.flush(now);
    }

    /// Ends the lane. The zones that are open end at `now`.
    pub fn finish(mut self, now: Time) {
        self.out.now = now;
        self.close_zones(now);
        self.gpu.finish(&mut self.out);
        self.sections.finish(&mut self.out);
        self.out.record_repeats();
        self.out.note_forgiven();
    }
}
