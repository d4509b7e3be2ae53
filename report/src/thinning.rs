//! Gives the waits that have no stack to the stacks that stand for them.
//!
//! Every wait's length and waker are known, but a thread that blocks very often has stacks for only
//! some. The time of the others is shared among the stacks of the same thread and waker whose waits
//! were of similar length, by weight times length. So the sums by thread and by waker stay exact.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use tracyd_recording::{StackId, ThreadId, Time};

use crate::activity::{Block, Stretch, Waker};
use crate::add;

/// Lengths within a factor of 16 are similar. Up to this class, 17 ms, a busy machine alone can
/// stretch a short wait, so any short wait stands in where no similar one has a stack.
const LAST_SHORT_CLASS: u32 = 5;

/// Blocked time of one thread.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocked {
    pub thread: ThreadId,
    pub waker: Waker,
    /// Waits of one class are of similar length.
    pub class: u32,
    pub stack: Option<StackId>,
    /// When it, or the first of its kind, began.
    pub time: Time,
    pub count: u64,
    pub total_ns: u64,
    /// Whether these waits had no stack of their own.
    pub is_estimate: bool,
}

/// The waits that can stand for one another.
pub(crate) type Stratum = (ThreadId, Waker, u32);

pub(crate) fn stratum(stretch: &Stretch, block: Block) -> Stratum {
    let class = (stretch.end - stretch.start).max(1).ilog2() / 4;
    (stretch.thread, block.waker, class)
}

/// Collects the waits that have no stack, and the stacks that stand for them.
#[derive(Default)]
pub(crate) struct Thinning {
    /// The first time, the count and the total of the waits without a stack.
    bare: BTreeMap<Stratum, (Time, u64, u64)>,
    /// The first time, and the time in other waits that the stack stands for.
    claims: BTreeMap<Stratum, BTreeMap<StackId, (Time, f64)>>,
}

impl Thinning {
    /// `total_ns` is the part of the stretch that counts. What is not returned comes at the finish.
    pub fn add(&mut self, stretch: &Stretch, block: Block, total_ns: u64) -> Option<Blocked> {
        let Stretch { thread, start, .. } = *stretch;
        let stratum = stratum(stretch, block);
        match block.stack {
            None if !block.was_found => {
                let (_, count, total) = self.bare.entry(stratum).or_insert((start, 0, 0));
                *count += 1;
                add(total, total_ns);
                return None;
            }
            Some(stack) if block.weight > 1 => {
                let claims = self.claims.entry(stratum).or_default();
                let (_, claim) = claims.entry(stack).or_insert((start, 0.0));
                *claim += f64::from(block.weight - 1) * total_ns.max(1) as f64;
            }
            _ => {}
        }
        Some(Blocked {
            thread,
            waker: block.waker,
            class: stratum.2,
            stack: block.stack,
            time: start,
            count: 1,
            total_ns,
            is_estimate: false,
        })
    }

    pub fn finish(self, mut visit: impl FnMut(Blocked)) {
        for (&(thread, waker, class), &(time, count, total_ns)) in &self.bare {
            let of_classes = |classes: RangeInclusive<u32>| -> Vec<(&StackId, &(Time, f64))> {
                let strata = (thread, waker, *classes.start())..=(thread, waker, *classes.end());
                self.claims.range(strata).flat_map(|(_, it)| it).collect()
            };
            let mut claims = of_classes(class..=class);
            if claims.is_empty() && class <= LAST_SHORT_CLASS {
                claims = of_classes(0..=LAST_SHORT_CLASS);
            }
            let mut left = Blocked {
                thread,
                waker,
                class,
                stack: None,
                time,
                count,
                total_ns,
                is_estimate: false,
            };
            let mut claimed: f64 = claims.iter().map(|it| it.1.1).sum();
            for (index, &(&stack, &(time, claim))) in claims.iter().enumerate() {
                let part = |whole: u64| match index + 1 == claims.len() {
                    true => whole,
                    false => whole.min((whole as f64 * claim / claimed).round() as u64),
                };
                let (count, total_ns) = (part(left.count), part(left.total_ns));
                visit(Blocked {
                    stack: Some(stack),
                    time,
                    count,
                    total_ns,
                    is_estimate: true,
                    ..left
                });
                (left.count, left.total_ns) = (left.count - count, left.total_ns - total_ns);
                claimed -= claim;
            }
            if claims.is_empty() {
                visit(left);
            }
        }
    }
}
