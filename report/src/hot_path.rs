//! The call path that most of some samples lie under.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{Recording, Stack, StackId};

use crate::add;
use crate::callers::is_kernel;
use crate::functions::{FunctionTable, Identity};
use crate::names::{FrameLine, UNKNOWN, frame_lines, root_name};
use crate::stacks::stack_of;

/// Bounds the size of a path and the work for it. The functions further in are left out.
const MAX_DEPTH: usize = 1024;
/// A path ends where no callee has this part of all the samples.
const MIN_SHARE_DIVISOR: u64 = 5;

/// A hot path leads from a thread's entry into the callee with the most samples, again and again.
/// It names what was done even where the samples' innermost functions all differ.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct HotPath {
    /// The number of all samples, on the path or not.
    pub samples: u64,
    /// The CPU time that they stand for.
    pub sampled_ns: u64,
    /// Innermost first.
    pub frames: Vec<HotFrame>,
    /// How many of `frames`, from the first on, are the kernel's.
    pub kernel_frames: usize,
}

/// One function of a [`HotPath`].
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HotFrame {
    #[serde(flatten)]
    pub place: FrameLine,
    /// The part of `sampled_ns` in this call and in all that it called.
    pub total_ns: u64,
}

/// Some samples, added up by stack.
#[derive(Default)]
pub(crate) struct StackTimes {
    samples: u64,
    pub by_stack: HashMap<StackId, u64>,
}

impl StackTimes {
    pub fn add(&mut self, stack: StackId, ns: u64) {
        self.samples += 1;
        add(self.by_stack.entry(stack).or_default(), ns);
    }

    pub fn merge(&mut self, other: Self) {
        if self.samples == 0 {
            *self = other;
            return;
        }
        self.samples += other.samples;
        for (stack, ns) in other.by_stack {
            add(self.by_stack.entry(stack).or_default(), ns);
        }
    }

    pub fn hot_path(&self, recording: &Recording, names: &mut FunctionTable) -> HotPath {
        let walks = (self.by_stack.iter()).map(|(&id, &ns)| Walk::new(recording, id, ns));
        let mut walks = Vec::from_iter(walks);
        // The heaviest stack gives the lines, and decides between callees that are equal.
        walks.sort_unstable_by_key(|it| (Reverse(it.ns), it.id));
        let mut path = HotPath {
            samples: self.samples,
            sampled_ns: walks.iter().map(|it| it.ns).fold(0, u64::saturating_add),
            ..HotPath::default()
        };
        let mut callees = HashMap::<usize, (u64, Reverse<usize>)>::default();
        while path.frames.len() < MAX_DEPTH {
            walks.retain_mut(|it| it.step(recording, names));
            for (index, walk) in walks.iter().enumerate() {
                let callee = callees.entry(walk.name).or_insert((0, Reverse(index)));
                add(&mut callee.0, walk.ns);
            }
            let Some((name, (total_ns, Reverse(first)))) = callees.drain().max_by_key(|it| it.1)
            else {
                break;
            };
            if total_ns < path.sampled_ns / MIN_SHARE_DIVISOR && !path.frames.is_empty() {
                break;
            }
            let (place, in_kernel) = walks[first].place(recording);
            path.kernel_frames = if in_kernel { path.kernel_frames + 1 } else { 0 };
            path.frames.push(HotFrame { place, total_ns });
            walks.retain(|it| it.name == name);
        }
        path.frames.reverse();
        path
    }
}

/// A position in one stack, which moves from the outermost function inwards.
struct Walk {
    id: StackId,
    stack: Stack,
    ns: u64,
    /// The index of the current frame, and that of the current function among the frame's.
    frame: usize,
    function: usize,
    /// The number of that function.
    name: usize,
    has_begun: bool,
}

impl Walk {
    fn new(recording: &Recording, id: StackId, ns: u64) -> Self {
        let stack = stack_of(recording, id);
        Self {
            id,
            frame: stack.frames.len(),
            stack,
            ns,
            function: 0,
            name: 0,
            has_begun: false,
        }
    }

    /// Returns whether there was another function.
    fn step(&mut self, recording: &Recording, names: &mut FunctionTable) -> bool {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        if is_first && self.stack.frames.is_empty() {
            self.name = names.number(Identity::named(self.place(recording).0.function));
            return true;
        }
        let leaves_frame = self.function == 0;
        if leaves_frame && self.frame == 0 {
            return false;
        }
        self.frame -= usize::from(leaves_frame);
        let functions = names.of_frame(recording, self.stack.frames[self.frame]);
        if leaves_frame {
            self.function = functions.len();
        }
        self.function -= 1;
        self.name = functions[self.function];
        true
    }

    /// Returns the current function, and whether it is the kernel's.
    fn place(&self, recording: &Recording) -> (FrameLine, bool) {
        let found = self.stack.frames.get(self.frame).and_then(|&frame| {
            let line = frame_lines(recording, frame).into_iter().nth(self.function);
            Some((line?, is_kernel(recording, frame)))
        });
        let name = root_name(self.stack.end).unwrap_or(UNKNOWN);
        found.unwrap_or_else(|| (FrameLine::bare(name.into()), false))
    }
}
