//! All that a comparison needs of one recording.

use tracyd_recording::{Event, Time};

use super::Basis;
use super::ending::{RunEnding, Status};
use super::estimate::Amount;
use super::functions::{LostSamples, Profile, StackTallies};
use super::roles::Roles;
use super::schedule::Schedule;
use super::timings::Timings;
use crate::spans::Span;
use crate::{Filter, Scope, Weight};

/// The standard deviation that any run is assumed to have, as from one read that misses the cache.
const WALL_DEVIATION_NS: f64 = 20e6;

/// The figures of one recording. They take little memory, and the recording may be closed.
pub struct Run {
    pub(super) name: String,
    pub(super) filter: Filter,
    /// The stacks of the filter's weight.
    pub(super) functions: Profile,
    pub(super) waits: Profile,
    /// The CPU time of lost samples that is missing from `functions`.
    pub(super) lost_ns: f64,
    pub(super) timings: Timings,
    pub(super) ending: RunEnding,
    /// The time that is compared.
    pub(super) covered: Span,
    /// Whether neither a time range nor lost history cuts the run.
    pub(super) is_whole: bool,
    /// The span from the first to the last activity of its threads. It is empty without switches.
    active: Span,
    delay_ns: f64,
}

impl Run {
    /// `name` stands for the recording in messages.
    pub fn read(name: &str, scope: &Scope) -> Self {
        let (recording, scope) = (scope.recording, &scope.where_all_is_held());
        let (mut ending, mut lost) = (RunEnding::default(), LostSamples::default());
        let mut roles = Roles::new(recording);
        let schedule = Schedule::read(scope, |event| {
            ending.add(recording, event);
            lost.add(scope, event);
            if let Event::ThreadStart { thread, .. } = *event {
                roles.of_thread(thread);
            }
        });
        ending.add_crashes(recording);

        let mut read = |weight| StackTallies::read(scope, weight, &schedule, &mut roles);
        let (filter, waits) = (scope.filter.clone(), read(Weight::OffCpu));
        let (functions, lost_ns) = match &filter.weight {
            Weight::OffCpu => (waits.by_function(), 0.0),
            Weight::Cpu => (read(Weight::Cpu).by_function(), lost.ns()),
            other => (read(other.clone()).by_function(), 0.0),
        };
        let active = Span {
            start: schedule.start.unwrap_or(Time::MAX),
            end: schedule.end,
        };
        let is_cut = filter.from_ns.is_some() || filter.to_ns.is_some();
        Self {
            name: name.into(),
            filter,
            functions,
            waits: waits.by_wait(),
            lost_ns,
            timings: Timings::read(scope, &schedule),
            ending,
            covered: scope.covered(),
            is_whole: !is_cut && !recording.has_dropped_history(),
            active: active.within(scope.covered()),
            delay_ns: schedule.delay_ns,
        }
    }

    /// How many units of work it did. `None` if it cannot be measured in these.
    pub(super) fn units(&self, basis: Basis) -> Option<f64> {
        let units = match basis {
            Basis::Zone => self.timings.chosen_zone?.count as f64,
            Basis::Frame => self.timings.main_frames as f64,
            // A program that a signal stopped ran for as long as somebody let it.
            Basis::Run => match self.ending.status()? {
                Status::Code(_) | Status::Unknown if self.is_whole => 1.0,
                _ => return None,
            },
            Basis::Second => self.covered.length().max(1) as f64 / 1e9,
        };
        (units > 0.0).then_some(units)
    }

    /// The wall time of all its units, without the time that it lost to waiting for a CPU.
    pub(super) fn wall(&self, basis: Basis) -> Amount {
        let (ns, delay_ns) = match self.timings.chosen_zone {
            Some(zone) if basis == Basis::Zone => (zone.total_ns as f64, zone.ready_ns as f64),
            _ => {
                let delay_ns = self.delay_ns.min(self.active.length() as f64);
                (self.active.length() as f64 - delay_ns, delay_ns)
            }
        };
        Amount {
            ns,
            assumed_variance: WALL_DEVIATION_NS.powi(2),
            // A program that keeps to a clock makes up for a delay, so too much may be taken out.
            delay_ns: -delay_ns,
            ..Amount::default()
        }
    }

    /// The part of its wall time that it lost to waiting for a CPU.
    pub(super) fn load(&self) -> f64 {
        (self.delay_ns / self.active.length().max(1) as f64).min(1.0)
    }

    /// The time that may belong to any function.
    pub(super) fn unknown_ns(&self) -> f64 {
        self.functions.without_stack_ns + self.lost_ns
    }

    /// A program that mostly sleeps can be judged by its wall time, whatever became of its samples.
    pub(super) fn is_mostly_unknown(&self) -> bool {
        let all_ns = self.functions.all.amount.ns + self.lost_ns;
        let wall_ns = self.active.length() as f64 - self.delay_ns;
        self.filter.weight == Weight::Cpu && 2.0 * self.unknown_ns() > all_ns.max(wall_ns)
    }
}
