//! Adds up one run's stacks, by function and by wait.

use std::collections::BTreeMap;

use foldhash::HashMap;
use tracyd_common::text::GIL_HOLDER;
use tracyd_recording::{Event, Loss, Recording, SampleKind, StackEnd, StackId, ThreadId};

use super::Measure;
use super::estimate::Amount;
use super::roles::{ProcessRole, Roles};
use super::schedule::{Schedule, is_compared};
use crate::callers::{is_kernel, runtime_depth};
use crate::functions::{FunctionTable, Identity};
use crate::names::{TRUNCATED, UNKNOWN, root_name, thread_name};
use crate::stacks::stack_of;
use crate::{Callers, ClientPool, Scope, Waker, Weight, WeightedStack};

/// Bounds the work for one stack. So many functions are compared, from the innermost on, and
/// `[truncated]` stands for the rest.
const MAX_PATH: usize = 8192;

/// The time of some samples or waits, and their number.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub amount: Amount,
    pub count: f64,
    /// The blocked time that another of the program's threads ended.
    pub on_own_threads_ns: f64,
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        self.amount += other.amount;
        self.count += other.count;
        self.on_own_threads_ns += other.on_own_threads_ns;
    }
}

/// The sampled or the blocked time of one run.
#[derive(Default)]
pub(super) struct Profile {
    pub all: Tally,
    /// The part of `all` that has no stack, and so may belong to any function.
    pub without_stack_ns: f64,
    pub tallies: BTreeMap<(ProcessRole, Identity, Measure), Tally>,
}

/// The samples or the waits of one run, by stack.
pub(super) struct StackTallies<'a> {
    recording: &'a Recording,
    is_memory: bool,
    tallies: BTreeMap<(ProcessRole, FramePlace), Tally>,
}

/// Where a time was spent, as far as that is known.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum FramePlace {
    Stack(StackId),
    Thread(ThreadId),
    /// A pool is compared as a whole, since its stacks may repeat those of the sampled heap.
    Pool(ClientPool),
}

impl<'a> StackTallies<'a> {
    pub fn read(scope: &Scope<'a>, weight: Weight, schedule: &Schedule, roles: &mut Roles) -> Self {
        let scope = scope.weighing(weight);
        let (mut threads, mut tallies) = (HashMap::default(), BTreeMap::<_, Tally>::new());
        scope.visit_stacks(|it| {
            let role = threads.entry(it.thread).or_insert_with(|| {
                is_compared(&scope, it.thread).then(|| roles.of_thread(it.thread))
            });
            let Some(role) = role else { return };
            let place = match (it.stack, it.pool) {
                (_, Some(pool)) => FramePlace::Pool(pool),
                (Some(stack), None) => FramePlace::Stack(stack),
                (None, None) => FramePlace::Thread(it.thread),
            };
            let tally = tallies.entry((role.clone(), place)).or_default();
            tally.add(&match scope.filter.weight {
                Weight::OffCpu => tally_of_wait(&it, schedule),
                _ => tally_of_sample(&it),
            });
        });
        Self {
            recording: scope.recording,
            is_memory: scope.filter.weight.view().is_some(),
            tallies,
        }
    }

    /// The time in each function itself, and in it and all that it calls.
    pub fn by_function(&self) -> Profile {
        let (mut profile, mut names) = (Profile::default(), FunctionTable::default());
        let mut functions = BTreeMap::<_, Tally>::new();
        for ((role, place), tally) in &self.tallies {
            profile.all.add(tally);
            let Some(mut path) = self.path(*place, &mut names) else {
                profile.without_stack_ns += tally.amount.ns;
                continue;
            };
            let leaf = (path[0], Measure::FunctionSelf);
            path.sort_unstable();
            path.dedup();
            let totals = path.into_iter().map(|it| (it, Measure::FunctionTotal));
            for function in totals.chain([leaf]) {
                functions.entry((role, function)).or_default().add(tally);
            }
        }
        for ((role, (function, measure)), tally) in functions {
            let key = (role.clone(), names.functions[function].clone(), measure);
            profile.tallies.insert(key, tally);
        }
        profile
    }

    /// The numbers of its functions, innermost first, and at least one. `None` if it has no stack.
    fn path(&self, place: FramePlace, names: &mut FunctionTable) -> Option<Vec<usize>> {
        let (recording, id) = match place {
            FramePlace::Stack(id) => (self.recording, id),
            FramePlace::Pool(pool) => {
                return Some(vec![
                    names.number(Identity::named(pool.label(self.recording))),
                ]);
            }
            FramePlace::Thread(_) => return None,
        };
        let stack = Some(stack_of(recording, id)).filter(|it| it.end != StackEnd::Unknown)?;
        // Interrupts land anywhere, so the kernel's time goes to the function that it served.
        let user = (stack.frames.iter()).skip_while(|&&it| is_kernel(recording, it));
        let path = user.flat_map(|&it| names.of_frame(recording, it).to_vec());
        let skipped = if self.is_memory {
            runtime_depth(recording, &stack.frames)
        } else {
            0
        };
        let mut path: Vec<_> = path.skip(skipped).take(MAX_PATH + 1).collect();
        path.retain(|&it| holds_across_runs(&names.functions[it].name));
        if let Some(rest) = path.get_mut(MAX_PATH) {
            *rest = names.number(Identity::named(TRUNCATED));
        }
        if path.is_empty() {
            path.push(names.number(Identity::named(root_name(stack.end).unwrap_or(UNKNOWN))));
        }
        Some(path)
    }

    /// The time of each wait, which goes by the frames that a report shows for it.
    pub fn by_wait(&self) -> Profile {
        let mut profile = Profile::default();
        for ((role, place), tally) in &self.tallies {
            profile.all.add(tally);
            let key = (
                role.clone(),
                Identity::named(self.wait_name(*place)),
                Measure::Wait,
            );
            profile.tallies.entry(key).or_default().add(tally);
        }
        profile
    }

    fn wait_name(&self, place: FramePlace) -> String {
        let callers = match place {
            FramePlace::Stack(id) => Callers::of(self.recording, Some(id)),
            FramePlace::Pool(pool) => return pool.label(self.recording).to_string(),
            FramePlace::Thread(id) => return format!("thread {}", thread_name(self.recording, id)),
        };
        let user = (callers.outline.iter()).filter(|&&it| it >= callers.kernel_frames);
        let names = user.map(|&it| &*callers.frames[it].function);
        let names = Vec::from_iter(names.filter(|it| holds_across_runs(it)));
        match names.is_empty() {
            true => UNKNOWN.into(),
            false => names.join(" < "),
        }
    }
}

/// The holder of the GIL goes by its thread id.
fn holds_across_runs(function: &str) -> bool {
    !function.starts_with(GIL_HOLDER)
}

fn tally_of_sample(sample: &WeightedStack) -> Tally {
    Tally {
        amount: Amount {
            ns: sample.weight as f64,
            variance: sample.variance,
            ..Amount::default()
        },
        count: sample.count.max(1) as f64,
        on_own_threads_ns: 0.0,
    }
}

fn tally_of_wait(wait: &WeightedStack, schedule: &Schedule) -> Tally {
    let mut tally = tally_of_sample(wait);
    // A wait is timed exactly, but one run cannot show that it would happen again.
    tally.amount.assumed_variance = tally.amount.ns.powi(2) / tally.count;
    let thread = |id| schedule.threads.get(&id);
    let lengthening = match (wait.waker, thread(wait.thread)) {
        // A thread that got a CPU late sleeps that much less, if it sleeps until a deadline.
        (Waker::Interrupt, Some(own)) => -own.ready.total_ns / own.blocked.total_ns.max(1.0),
        _ => schedule.contention,
    };
    tally.amount.delay_ns = tally.amount.ns * lengthening;
    if matches!(wait.waker, Waker::Thread(id) if thread(id).is_some_and(|it| it.is_compared)) {
        tally.on_own_threads_ns = tally.amount.ns;
    }
    tally
}

/// The CPU time of the lost samples, in a recording that only counts them.
#[derive(Default)]
pub(super) struct LostSamples {
    /// A loss is reported late, so the period that it had is not known.
    longest_period_ns: u64,
    ns: f64,
    /// Whether the recording has samples that stand for the lost ones.
    are_replaced: bool,
    seen: foldhash::HashSet<StackId>,
}

impl LostSamples {
    pub fn add(&mut self, scope: &Scope, event: &Event) {
        match *event {
            Event::SamplingPeriod { period_ns, .. } => {
                self.longest_period_ns = self.longest_period_ns.max(period_ns);
            }
            Event::Loss {
                time,
                cause: Loss::Samples,
                count,
            } if time >= scope.range.start => {
                let period_ns = scope.recording.info().sampling_period_ns;
                self.ns += count as f64 * period_ns.max(self.longest_period_ns) as f64;
            }
            Event::Sample {
                stack,
                kind: SampleKind::CpuTime,
                ..
            } if !self.are_replaced && self.seen.insert(stack) => {
                self.are_replaced = stack_of(scope.recording, stack).end == StackEnd::Unknown;
            }
            _ => {}
        }
    }

    pub fn ns(&self) -> f64 {
        if self.are_replaced { 0.0 } else { self.ns }
    }
}
