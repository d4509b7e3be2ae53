//! Follows how the viewer turns a GPU's ticks into times, to keep from it those that it would put
//! off its timeline. Drivers do report garbage, and the viewer aborts on it.

use super::output::{MAX_SPAN_NS, Ticks};

/// The viewer takes a step back by more than this for a counter that wrapped.
const WRAP_THRESHOLD: i64 = 1 << 31;
/// Below this, none of the viewer's sums overflows.
const MAX_MAGNITUDE: f64 = (1u64 << 62) as f64;

/// A model of the viewer's clock for one GPU context. Its times are relative to the start of the
/// timeline.
#[derive(Clone, Copy, Default)]
pub struct GpuClock {
    tick_ns: f64,
    is_calibrated: bool,
    /// One instant on both clocks, in nanoseconds. `None` if it is absurd.
    anchor: Option<(i64, Ticks)>,
    slope: f64,
    previous_ticks: i64,
    wrap_size: i64,
    wraps: i64,
    /// The last ticks that made sense.
    good_ticks: i64,
}

impl GpuClock {
    pub fn new(tick_ns: f32, is_calibrated: bool, ticks: i64, time: Ticks) -> Self {
        let mut clock = Self {
            tick_ns: tick_ns.into(),
            is_calibrated,
            slope: 1.0,
            ..Self::default()
        };
        clock.set_anchor(ticks, time);
        clock
    }

    pub fn is_calibrated(&self) -> bool {
        self.is_calibrated
    }

    /// Returns `None`, and changes nothing, for a calibration that gives no slope.
    pub fn calibrate(&mut self, ticks: i64, time: Ticks, cpu_delta_ns: i64) -> Option<()> {
        let slope = cpu_delta_ns as f64 / (self.nanoseconds(ticks)? - self.anchor?.0) as f64;
        slope.is_finite().then(|| {
            self.slope = slope;
            self.set_anchor(ticks, time);
        })
    }

    pub fn synchronize(&mut self, ticks: i64, time: Ticks) {
        (self.previous_ticks, self.wrap_size, self.wraps) = (0, 0, 0);
        if !self.is_calibrated {
            self.set_anchor(ticks, time);
        }
    }

    /// What to send for `ticks`: they themselves, or else the last that made sense, if those do.
    pub fn admit(&mut self, ticks: i64) -> Option<i64> {
        let candidates = [ticks, self.good_ticks];
        *self = candidates.into_iter().find_map(|ticks| self.after(ticks))?;
        Some(self.good_ticks)
    }

    fn after(mut self, ticks: i64) -> Option<Self> {
        if ticks < self.previous_ticks.checked_sub(WRAP_THRESHOLD)? {
            if self.wrap_size == 0 {
                self.wrap_size =
                    1_i64.checked_shl(i64::BITS - self.previous_ticks.leading_zeros())?;
            }
            self.wraps += 1;
        }
        (self.previous_ticks, self.good_ticks) = (ticks, ticks);
        let unwrapped = ticks.checked_add(self.wrap_size.checked_mul(self.wraps)?)?;
        let (gpu_ns, cpu_ns) = self.anchor?;
        let time = (self.nanoseconds(unwrapped)? - gpu_ns) as f64 * self.slope + cpu_ns as f64;
        (time.abs() <= MAX_SPAN_NS as f64).then_some(self)
    }

    fn set_anchor(&mut self, ticks: i64, time: Ticks) {
        self.anchor = self.nanoseconds(ticks).map(|gpu_ns| (gpu_ns, time));
        self.good_ticks = ticks;
    }

    fn nanoseconds(&self, ticks: i64) -> Option<i64> {
        let scaled = self.tick_ns * ticks as f64;
        (scaled.abs() < MAX_MAGNITUDE).then_some(if self.tick_ns == 1.0 {
            ticks
        } else {
            scaled as i64
        })
    }
}
