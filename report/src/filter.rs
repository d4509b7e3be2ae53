//! The part of a recording that a report, a comparison or an export covers.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{Event, Next, ProcessId, Recording, Source, ThreadId, ThreadKind, Time};

use crate::nesting::{ClosedZone, Nesting};
use crate::read_all;

/// The most names that an error suggests.
const MAX_SUGGESTIONS: usize = 12;

/// What is left empty lets all through. A thread must pass both lists.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Filter {
    /// Each a pid or a name.
    pub processes: Vec<String>,
    /// Each a tid or a name.
    pub threads: Vec<String>,
    /// From the start of the session.
    pub from_ns: Option<u64>,
    pub to_ns: Option<u64>,
    /// Only what threads did while they were in a zone of this name.
    pub zone: Option<String>,
    /// Stacks are those of waits, by their length, and not of samples.
    pub off_cpu: bool,
}

/// A filter asks for something that the recording does not have.
#[derive(Debug, PartialEq)]
pub struct NoMatch(pub(crate) String);

impl NoMatch {
    pub(crate) fn among(what: &str, wanted: &str, known: BTreeSet<String>) -> Self {
        let (count, lowercase) = (known.len(), wanted.to_lowercase());
        let mut known = Vec::from_iter(known);
        known.sort_by_cached_key(|name| !name.to_lowercase().contains(&lowercase));
        let listed = known[..count.min(MAX_SUGGESTIONS)].join(", ");
        Self(match count {
            0 => format!("no {what} matches \"{wanted}\": the recording has none"),
            1..=MAX_SUGGESTIONS => format!("no {what} matches \"{wanted}\"; there are: {listed}"),
            _ => format!("no {what} matches \"{wanted}\"; among the {count} are: {listed}"),
        })
    }
}

impl fmt::Display for NoMatch {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for NoMatch {}

/// From `start` up to, but without, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span {
    pub start: Time,
    pub end: Time,
}

impl Span {
    pub fn length(self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    pub fn within(self, other: Self) -> Self {
        let start = self.start.max(other.start);
        let end = self.end.min(other.end).max(start);
        Self { start, end }
    }

    /// The parts of ordered, disjoint `spans` that lie in this one, each with its index.
    pub fn parts(self, spans: &[Self]) -> impl Iterator<Item = (usize, Self)> {
        let first = spans.partition_point(|span| span.end <= self.start);
        let touching = spans[first..]
            .iter()
            .take_while(move |it| it.start < self.end);
        (first..).zip(touching.map(move |span| span.within(self)))
    }
}

/// A [`Filter`] applied to one recording.
pub struct Scope<'a> {
    pub recording: &'a Recording,
    pub filter: Filter,
    pub(crate) range: Span,
    verdicts: RefCell<HashMap<ThreadId, bool>>,
    /// When each thread or fiber was in the zone, with a zone in one of the same name left out.
    pub(crate) zone_spans: Option<HashMap<ThreadId, Vec<Span>>>,
    /// When each fiber ran, and on which thread.
    pub(crate) fiber_runs: HashMap<ThreadId, Vec<(Span, ThreadId)>>,
}

impl<'a> Scope<'a> {
    pub fn whole(recording: &'a Recording) -> Self {
        Self {
            recording,
            filter: Filter::default(),
            range: Span {
                start: 0,
                end: Time::MAX,
            },
            verdicts: RefCell::default(),
            zone_spans: None,
            fiber_runs: HashMap::default(),
        }
    }

    pub fn new(recording: &'a Recording, filter: &Filter) -> Result<Self, NoMatch> {
        let mut scope = Self::whole(recording);
        scope.filter = filter.clone();
        let at = |offset: u64| recording.info().start.saturating_add(offset);
        scope.range.start = filter.from_ns.map_or(0, at);
        scope.range.end = filter.to_ns.map_or(Time::MAX, at);
        if scope.range.length() == 0 {
            return Err(NoMatch("the time range ends before it begins".into()));
        }
        if scope.range.start > recording.end_time() {
            let seconds = recording.end_time().saturating_sub(at(0)) as f64 / 1e9;
            let text = format!("the time range begins after the recording's {seconds:.3} s");
            return Err(NoMatch(text));
        }
        scope.check_threads()?;
        if let Some(name) = &filter.zone {
            scope.find_zone(name)?;
        }
        Ok(scope)
    }

    pub fn has_process(&self, id: ProcessId) -> bool {
        let process = self.recording.process(id);
        passes(&self.filter.processes, process.map(|it| (it.pid, it.name)))
    }

    /// Never true of a thread outside the session.
    pub fn has_thread(&self, id: ThreadId) -> bool {
        let judge = || match self.recording.thread(id) {
            Some(thread) => {
                thread.kind != ThreadKind::Foreign
                    && self.has_process(thread.process)
                    && passes(&self.filter.threads, Some((thread.tid, thread.name)))
            }
            None => self.filter.processes.is_empty() && self.filter.threads.is_empty(),
        };
        *self.verdicts.borrow_mut().entry(id).or_insert_with(judge)
    }

    pub fn has_time(&self, time: Time) -> bool {
        self.range.start <= time && time < self.range.end
    }

    /// Whether what the thread did at that time passes all of the filter.
    pub fn has(&self, thread: ThreadId, time: Time) -> bool {
        self.overlap(thread, time, time.saturating_add(1)) > 0
    }

    /// How much of the thread's time from `start` to `end` passes all of the filter.
    pub fn overlap(&self, thread: ThreadId, start: Time, end: Time) -> u64 {
        if !self.has_thread(thread) {
            return 0;
        }
        let span = Span { start, end }.within(self.range);
        let Some(spans) = &self.zone_spans else {
            return span.length();
        };
        let spans = spans.get(&thread).map_or(&[][..], Vec::as_slice);
        let lengths = span.parts(spans).map(|(_, part)| part.length());
        lengths.fold(0, u64::saturating_add)
    }

    /// Reads only until each name in the filter has been seen.
    fn check_threads(&self) -> Result<(), NoMatch> {
        let Filter {
            processes, threads, ..
        } = &self.filter;
        let mut missing = [processes.clone(), threads.clone()];
        let mut known = [BTreeSet::new(), BTreeSet::new()];
        let mut seen = foldhash::HashSet::default();
        let mut cursor = self.recording.cursor();
        while missing.iter().any(|it| !it.is_empty())
            && let Next::Batch(batch) = cursor.next(Duration::ZERO)
        {
            let ids = batch.events.iter().filter_map(subject);
            let new = ids.filter(|&id| seen.insert(id));
            for thread in new.filter_map(|id| self.recording.thread(id)) {
                let process = self.recording.process(thread.process);
                let Some(process) = process.filter(|_| thread.kind != ThreadKind::Foreign) else {
                    continue;
                };
                let mut note = |list: usize, id: u32, name: &str| {
                    missing[list].retain(|wanted| !names(wanted, id, name));
                    known[list].insert(format!("{name} ({id})"));
                };
                note(0, process.pid, &process.name);
                if self.has_process(thread.process) {
                    note(1, thread.tid, &thread.name);
                }
            }
        }
        for ((what, missing), known) in ["process", "thread"].into_iter().zip(missing).zip(known) {
            if let Some(wanted) = missing.first() {
                return Err(NoMatch::among(what, wanted, known));
            }
        }
        Ok(())
    }

    fn find_zone(&mut self, name: &str) -> Result<(), NoMatch> {
        let recording = self.recording;
        let mut nesting = Nesting::default();
        let wanted = nesting.names.number(name.into());
        let mut spans: HashMap<ThreadId, Vec<Span>> = HashMap::default();
        let mut keep = |zone: ClosedZone| {
            if zone.name == wanted {
                let ClosedZone { start, end, .. } = zone;
                let spans = spans.entry(zone.thread).or_default();
                while spans.pop_if(|inner| inner.end > start).is_some() {}
                spans.push(Span { start, end });
            }
        };
        let mut entered = HashMap::default();
        let cursor = recording.cursor();
        read_all(
            cursor.only(|it| matches!(it, Source::Client { .. })),
            |batch| {
                for event in &batch.events {
                    let (left, thread, end) = match *event {
                        Event::FiberEnter {
                            time,
                            thread,
                            fiber,
                            ..
                        } => (entered.insert(thread, (fiber, time)), thread, time),
                        Event::FiberLeave { time, thread } => {
                            (entered.remove(&thread), thread, time)
                        }
                        _ => {
                            let closed = nesting.add(recording, batch.lane, batch.origin, event);
                            closed.map(&mut keep);
                            continue;
                        }
                    };
                    if let Some((fiber, start)) = left {
                        let runs = self.fiber_runs.entry(fiber).or_default();
                        runs.push((Span { start, end }, thread));
                    }
                }
            },
        );
        nesting
            .close_all(recording.end_time())
            .into_iter()
            .for_each(keep);
        if spans.is_empty() {
            let others = nesting.names.texts.iter().skip(1).map(Arc::to_string);
            return Err(NoMatch::among("zone", name, others.collect()));
        }

        // Samples and switches are those of the threads that ran a fiber.
        let mut hosted: HashMap<ThreadId, Vec<Span>> = HashMap::default();
        for (fiber, runs) in &mut self.fiber_runs {
            runs.sort_unstable();
            let spans = spans.get(fiber).map_or(&[][..], Vec::as_slice);
            for &(run, host) in runs.iter() {
                let parts = run.parts(spans).map(|(_, part)| part);
                hosted.entry(host).or_default().extend(parts);
            }
        }
        for (host, parts) in hosted {
            let spans = spans.entry(host).or_default();
            spans.extend(parts);
            spans.sort_unstable();
            spans.dedup_by(|later, earlier| {
                let overlaps = later.start < earlier.end;
                if overlaps {
                    earlier.end = earlier.end.max(later.end);
                }
                overlaps
            });
        }
        self.zone_spans = Some(spans);
        Ok(())
    }
}

fn names(wanted: &str, id: u32, name: &str) -> bool {
    wanted == name || wanted.parse() == Ok(id)
}

fn passes(wanted: &[String], subject: Option<(u32, Arc<str>)>) -> bool {
    wanted.is_empty()
        || subject.is_some_and(|(id, name)| wanted.iter().any(|it| names(it, id, &name)))
}

fn subject(event: &Event) -> Option<ThreadId> {
    match *event {
        Event::Sample { thread, .. }
        | Event::ThreadStart { thread, .. }
        | Event::ZoneBegin { thread, .. } => Some(thread),
        Event::Switch { to, .. } => to,
        _ => None,
    }
}
