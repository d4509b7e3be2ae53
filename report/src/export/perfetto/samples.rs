//! Stacks, as perf's samples. Perfetto counts those, so each is repeated until it has its weight.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tracyd_recording::{Event, ModuleId, SampleKind, StackId, ThreadId, Time};

use super::trace::{PERF_SAMPLE, TIMESTAMP, Trace};
use crate::export::entry::StackEntry;
use crate::export::protobuf::message;
use crate::names::{NameTable, UNKNOWN};
use crate::spans::Span;
use crate::{ClientPool, SampleRepeats, Scope, Weight};

// These are fields of `InternedData`.
const FUNCTION_NAMES: u32 = 5;
const FRAMES: u32 = 6;
const CALLSTACKS: u32 = 7;
const BUILD_IDS: u32 = 16;
const MAPPING_PATHS: u32 = 17;
const MAPPINGS: u32 = 19;

const USER_MODE: u32 = 2;
/// About the most samples for blocked time. Past that, each stands for more than a sampling period.
const MAX_WAIT_SAMPLES: u128 = 1 << 20;
/// The same for memory and for perf events.
const MAX_OTHER_SAMPLES: u128 = 1 << 16;

type StackKey = (Option<StackId>, Option<ClientPool>);

/// Writes samples and waits as perf samples.
pub struct PerfSamples {
    period_ns: u64,
    repeats: SampleRepeats,
    /// Each thread's CPU, and the time of its last sample or of its arrival there.
    threads: HashMap<ThreadId, (u16, Time)>,
    stacks: InternedStacks,
}

impl PerfSamples {
    pub fn new(scope: &Scope) -> Self {
        let period_ns = scope.recording.info().sampling_period_ns;
        Self {
            period_ns,
            repeats: SampleRepeats::new(period_ns),
            threads: HashMap::default(),
            stacks: InternedStacks::default(),
        }
    }

    pub fn add(&mut self, trace: &mut Trace, event: &Event) {
        match *event {
            Event::SamplingPeriod { period_ns, .. } => self.period_ns = period_ns,
            Event::Switch {
                time,
                cpu,
                to: Some(thread),
                ..
            } => _ = self.threads.insert(thread, (cpu, time)),
            Event::Sample {
                time,
                thread,
                stack,
                kind: SampleKind::CpuTime,
                weight,
                cpu,
            } if trace.scope.filter.weight == Weight::Cpu && trace.scope.has(thread, time) => {
                let ns = self.period_ns.saturating_mul(weight);
                let (last_cpu, seen) = self.threads.entry(thread).or_insert((0, time));
                *last_cpu = cpu.unwrap_or(*last_cpu);
                let start = std::mem::replace(seen, time).max(time.saturating_sub(ns));
                let span = Span { start, end: time };
                let copies = self.repeats.copies(ns);
                self.write(trace, thread, (Some(stack), None), span, copies);
            }
            _ => {}
        }
    }

    /// Samples a weight other than CPU time. Returns a remark on what each sample stands for.
    pub fn add_other_weight(&mut self, trace: &mut Trace) -> Option<String> {
        let weight = &trace.scope.filter.weight;
        let unit = match weight {
            Weight::Cpu => return None,
            Weight::OffCpu => format!("{} ns of blocked time", self.add_waits(trace)),
            Weight::Event(name) => format!("{} {name}", self.add_stacks(trace)),
            _ => format!(
                "{} bytes of {}",
                self.add_stacks(trace),
                weight.title().to_lowercase()
            ),
        };
        Some(format!("each sample stands for {unit}"))
    }

    /// Returns the weight that each sample stands for.
    fn add_stacks(&mut self, trace: &mut Trace) -> u64 {
        let (scope, mut total, mut repeats) = (trace.scope, 0, HashMap::default());
        scope.visit_stacks(|it| total += u128::from(it.weight));
        let unit = u64::try_from(total.div_ceil(MAX_OTHER_SAMPLES))
            .unwrap_or(u64::MAX)
            .max(1);
        scope.visit_stacks(|it| {
            let key = (it.stack, it.pool);
            let copies = repeats
                .entry(key)
                .or_insert_with(|| SampleRepeats::new(unit))
                .units(it.weight);
            self.write(
                trace,
                it.thread,
                key,
                Span {
                    start: it.time,
                    end: it.time,
                },
                copies,
            );
        });
        unit
    }

    /// Samples the blocked time. Returns the time that each sample stands for.
    fn add_waits(&mut self, trace: &mut Trace) -> u64 {
        let scope = trace.scope;
        let shares = scope.wait_shares();
        let period_ns = scope.recording.info().sampling_period_ns;
        let least_ns = u64::try_from(shares.total_ns / MAX_WAIT_SAMPLES).unwrap_or(u64::MAX);
        let unit_ns = period_ns.max(least_ns).max(1);
        // Each stack carries its own remainder, or waits that take turns would pass theirs on.
        let mut repeats = HashMap::default();
        scope.visit_each_wait(shares, |thread, stack, span, ns| {
            let new = || SampleRepeats::new(unit_ns);
            let copies = repeats.entry(stack).or_insert_with(new).units(ns);
            self.write(trace, thread, (stack, None), span, copies);
        });
        unit_ns
    }

    /// Spreads the copies over `span`, with the last at its end.
    fn write(
        &mut self,
        trace: &mut Trace,
        thread: ThreadId,
        stack: StackKey,
        span: Span,
        copies: u64,
    ) {
        let (pid, tid) = trace.introduce(thread);
        let cpu = self.threads.get(&thread).map_or(0, |&(cpu, _)| cpu);
        let callstack = self.stacks.callstack(trace, stack);
        for left in (0..copies).rev() {
            let time = trace.clamp(span.end - span.length() / copies * left);
            let sample = message().number(1, cpu).number(2, pid).number(3, tid);
            let sample = sample.number(4, callstack).number(5, USER_MODE);
            trace.packet(
                message()
                    .number(TIMESTAMP, time)
                    .message(PERF_SAMPLE, sample),
            );
        }
    }
}

/// What has been interned. Perfetto's frames are functions, so an inlined one gets its own.
#[derive(Default)]
struct InternedStacks {
    callstacks: HashMap<StackKey, u64>,
    /// Outermost first.
    frames: HashMap<StackEntry, Arc<[u64]>>,
    frame_count: u64,
    modules: HashSet<Option<ModuleId>>,
    names: NameTable,
}

impl InternedStacks {
    fn callstack(&mut self, trace: &mut Trace, key: StackKey) -> u64 {
        let next = self.callstacks.len() as u64 + 1;
        let number = *self.callstacks.entry(key).or_insert(next);
        if number != next {
            return number;
        }
        let mut callstack = message();
        for entry in StackEntry::all_of(trace.recording, key.0, key.1)
            .into_iter()
            .rev()
        {
            let ids = self.frame(trace, entry);
            callstack = ids.iter().fold(callstack, |it, &id| it.number(2, id));
        }
        trace.intern(CALLSTACKS, number, callstack);
        number
    }

    fn frame(&mut self, trace: &mut Trace, entry: StackEntry) -> Arc<[u64]> {
        if let Some(known) = self.frames.get(&entry) {
            return known.clone();
        }
        let known_names = self.names.texts.len();
        let functions = entry.functions(trace.recording, &mut self.names);
        for (number, name) in (1..).zip(&self.names.texts).skip(known_names) {
            trace.intern(FUNCTION_NAMES, number, message().text(2, name));
        }
        let place = entry.place(trace.recording);
        let mapping = self.mapping(trace, place.map(|it| it.module));
        let intern = |&function: &usize| {
            self.frame_count += 1;
            let frame = message().number(2, function as u64 + 1).number(3, mapping);
            let frame = frame.number(4, place.map_or(0, |it| it.offset));
            trace.intern(FRAMES, self.frame_count, frame);
            self.frame_count
        };
        let ids: Arc<[u64]> = functions.iter().rev().map(intern).collect();
        self.frames.insert(entry, ids.clone());
        ids
    }

    fn mapping(&mut self, trace: &mut Trace, id: Option<ModuleId>) -> u64 {
        let number = id.map_or(1, |id| u64::from(id.0) + 2);
        if self.modules.insert(id) {
            let module = id.and_then(|id| trace.recording.module(id));
            let (path, build_id) =
                (module.as_ref()).map_or((UNKNOWN, &[][..]), |it| (&it.path, &it.build_id));
            // Perfetto puts a slash before each part of a path.
            let path = path.trim_start_matches('/');
            trace.intern(MAPPING_PATHS, number, message().text(2, path));
            trace.intern(BUILD_IDS, number, message().bytes(2, build_id));
            trace.intern(
                MAPPINGS,
                number,
                message().number(2, number).number(7, number),
            );
        }
        number
    }
}
