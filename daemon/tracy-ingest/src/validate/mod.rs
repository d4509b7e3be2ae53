//! The one validator between a client and the recording.
//!
//! What leaves it meets every invariant of Tracy's viewer, which would otherwise end the capture.
//! An event that does not is mended or dropped, and counted against its rule and its place.
//! Limits that only a viewer has are left to the viewer's stream: the recording keeps everything.

mod checker;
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

use self::checker::Checker;
use self::frames::Frames;
use self::gpu::Gpu;
use self::locks::Locks;
use self::memory::Memory;
pub use self::output::Output;
pub use self::rule::Rule;
use self::sections::Sections;
pub use self::zones::Actor;
use self::zones::Zones;

/// The checks of one client's events. It lends out a [`Checker`] for each kind of event. Events
/// that no rule concerns go straight to `out.lane`.
pub struct Validator {
    pub out: Output,
    zones: Zones,
    frames: Frames,
    locks: Locks,
    memory: Memory,
    sections: Sections,
    gpu: Gpu,
}

impl Validator {
    pub fn new(lane: Lane, on_demand: Option<OnDemand>, now: Time) -> Self {
        Self {
            out: Output::new(lane, on_demand.is_some(), now),
            zones: Default::default(),
            frames: Frames::after(on_demand.map_or(0, |start| start.frames)),
            locks: Default::default(),
            memory: Default::default(),
            sections: Default::default(),
            gpu: Default::default(),
        }
    }

    #[inline(always)]
    pub fn zones(&mut self) -> Checker<'_, Zones> {
        Checker {
            out: &mut self.out,
            state: &mut self.zones,
        }
    }

    #[inline(always)]
    pub fn frames(&mut self) -> Checker<'_, Frames> {
        Checker {
            out: &mut self.out,
            state: &mut self.frames,
        }
    }

    #[inline(always)]
    pub fn locks(&mut self) -> Checker<'_, Locks> {
        Checker {
            out: &mut self.out,
            state: &mut self.locks,
        }
    }

    #[inline(always)]
    pub fn memory(&mut self) -> Checker<'_, Memory> {
        Checker {
            out: &mut self.out,
            state: &mut self.memory,
        }
    }

    #[inline(always)]
    pub fn sections(&mut self) -> Checker<'_, Sections> {
        Checker {
            out: &mut self.out,
            state: &mut self.sections,
        }
    }

    #[inline(always)]
    pub fn gpu(&mut self) -> Checker<'_, Gpu> {
        Checker {
            out: &mut self.out,
            state: &mut self.gpu,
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
        self.zones().close_all(now);
        self.gpu.finish(&mut self.out);
        self.sections.finish(&mut self.out);
        self.out.record_repeats();
        self.out.note_forgiven();
    }
}
