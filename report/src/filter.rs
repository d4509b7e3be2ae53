//! The part of a recording that a report, a comparison or an export covers.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{
    Event, Next, Origin, ProcessId, Recording, Source, ThreadId, ThreadKind, Time,
};

use crate::spans::{Span, Spans};
use crate::{Label, NoMatch, Weight, add, read_all};

/// A filter chooses a part of a recording. A field that is left empty lets all through, and a
/// thread must pass every list.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Filter {
    /// Each item is a pid or a name.
    pub processes: Vec<String>,
    /// Each item is a tid or a name.
    pub threads: Vec<String>,
    /// A process must have one of the values of each of these labels.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<Label, Vec<String>>,
    /// A scope turns this time before the end into `from_ns`.
    #[serde(skip)]
    pub last_ns: Option<u64>,
    /// Both times count from the start of the session.
    pub from_ns: Option<u64>,
    pub to_ns: Option<u64>,
    /// This keeps only what threads did while they were in a zone of this name.
    pub zone: Option<String>,
    #[serde(flatten)]
    pub weight: Weight,
}

impl Filter {
    pub(crate) fn is_off_cpu(&self) -> bool {
        self.weight == Weight::OffCpu
    }
}

/// A [`Filter`] applied to one recording.
#[derive(Clone)]
pub struct Scope<'a> {
    pub recording: &'a Recording,
    pub filter: Filter,
    pub(crate) range: Span,
    verdicts: RefCell<HashMap<ThreadId, bool>>,
    /// Whether nothing is filtered out.
    pub(crate) is_whole: bool,
    pub(crate) zone_spans: Option<Spans>,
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
            is_whole: true,
        }
    }

    pub fn new(recording: &'a Recording, filter: &Filter) -> Result<Self, NoMatch> {
        let mut scope = Self::whole(recording);
        scope.filter = filter.clone();
        scope.is_whole = *filter
            == Filter {
                weight: filter.weight.clone(),
                ..Filter::default()
            };
        let at = |offset: u64| recording.info().start.saturating_add(offset);
        let before_end = |ns| {
            recording
                .end_time()
                .saturating_sub(at(0))
                .saturating_sub(ns)
        };
        scope.filter.from_ns = filter.last_ns.map(before_end).or(filter.from_ns);
        scope.range.start = scope.filter.from_ns.map_or(0, at);
        scope.range.end = filter.to_ns.map_or(Time::MAX, at);
        if scope.range.length() == 0 {
            return Err(NoMatch("the time range ends before it begins".into()));
        }
        if scope.range.start > recording.end_time() {
            let seconds = recording.end_time().saturating_sub(at(0)) as f64 / 1e9;
            let text = format!("the time range begins after the recording's {seconds:.3} s");
            return Err(NoMatch(text));
        }
        scope.check_weight()?;
        scope.check_labels()?;
        scope.check_threads()?;
        if let Some(name) = &filter.zone {
            scope.zone_spans = Some(Spans::of_zone(recording, name)?);
        }
        Ok(scope)
    }

    pub fn has_process(&self, id: ProcessId) -> bool {
        let process = self.recording.process(id);
        let has_label = |(label, wanted): (&Label, &Vec<String>)| {
            process.as_ref().is_some_and(|process| {
                wanted
                    .iter()
                    .any(|it| label.matches(it, self.recording, process))
            })
        };
        self.filter.labels.iter().all(has_label)
            && passes(&self.filter.processes, process.map(|it| (it.pid, it.name)))
    }

    /// Whether the thread passes the filter, which one outside the session never does.
    pub fn has_thread(&self, id: ThreadId) -> bool {
        let judge = || match self.recording.thread(id) {
            Some(thread) => {
                thread.kind != ThreadKind::Foreign
                    && self.has_process(thread.process)
                    && passes(&self.filter.threads, Some((thread.tid, thread.name)))
            }
            None => {
                self.filter.processes.is_empty()
                    && self.filter.labels.is_empty()
                    && self.filter.threads.is_empty()
            }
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
        let mut total = 0;
        spans.visit(thread, span, |_, _, part| add(&mut total, part.length()));
        total.min(span.length())
    }

    /// The part of `span` from the first to the last moment that passes the time range and the zone.
    pub(crate) fn extent(&self, thread: ThreadId, span: Span) -> Span {
        let span = span.within(self.range);
        let Some(spans) = &self.zone_spans else {
            return span;
        };
        let (mut start, mut end) = (span.end, span.start);
        spans.visit(thread, span, |_, _, part| {
            (start, end) = (start.min(part.start), end.max(part.end));
        });
        Span { start, end }.within(span)
    }

    /// A zone counts whole if it begins in the time range, and lies within the filter's zone.
    #[inline]
    pub fn has_zone(&self, thread: ThreadId, start: Time, end: Time) -> bool {
        let is_within = |spans: &Spans| {
            let spans = spans.of(thread);
            let begun = &spans[..spans.partition_point(|it| it.start <= start)];
            begun.last().is_some_and(|it| end <= it.end)
        };
        self.is_whole
            || (self.has_thread(thread)
                && self.has_time(start)
                && self.zone_spans.as_ref().is_none_or(is_within))
    }

    /// The part of the session within the time range.
    pub(crate) fn covered(&self) -> Span {
        let (start, end) = (self.recording.info().start, self.recording.end_time());
        Span { start, end }.within(self.range)
    }

    /// Leaves out the time of which only some sources have events. A client's events may begin
    /// before the session, and each source's history is evicted at its own pace.
    pub(crate) fn where_all_is_held(&self) -> Self {
        // Memory that was taken earlier is still held.
        if self.filter.weight.is_held() {
            return self.clone();
        }
        let start = self.range.start.max(history_start(self.recording));
        Self {
            range: Span {
                start,
                ..self.range
            },
            is_whole: false,
            ..self.clone()
        }
    }

    /// The same scope with another weight.
    pub(crate) fn weighing(&self, weight: Weight) -> Self {
        let mut scope = self.clone();
        scope.filter.weight = weight;
        scope
    }

    fn check_weight(&self) -> Result<(), NoMatch> {
        let sampled = &self.recording.info().sampled;
        let problem = match &self.filter.weight {
            Weight::OffCpu if sampled.without_switches => {
 "the recording has no waits; record it without --no-switches, or give its rule `switches = true`".into()
}
            Weight::Growth(_) if !sampled.growth => {
                "the recording has no growth; record it anew with the probes and without --no-growth, or give its rule `growth = true`".into()
            }
            Weight::Heap(_) if !sampled.heap && !self.has_client_allocations() => {
                "the recording has no allocations; record it with `tracyd run --heap`, or use --growth".into()
            }
            Weight::Event(name) if sampled.events.is_empty() => {
                format!("the recording has no perf events; record it with --event {name}")
            }
            Weight::Event(name) if !sampled.events.contains(name) => {
                return Err(NoMatch::among("event", name, sampled.events.iter().cloned().collect()));
            }
            _ => return Ok(()),
        };
        Err(NoMatch(problem))
    }

    pub(crate) fn has_client_allocations(&self) -> bool {
        let mut cursor = self
            .recording
            .cursor()
            .only(|it| matches!(it, Source::Client { .. }));
        while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
            if batch
                .events
                .iter()
                .any(|it| matches!(it, Event::Memory { .. }))
            {
                return true;
            }
        }
        false
    }

    fn check_labels(&self) -> Result<(), NoMatch> {
        for (label, values) in &self.filter.labels {
            let processes = self.recording.processes();
            if let Some(wanted) = values.iter().find(|wanted| {
                !processes
                    .iter()
                    .any(|it| label.matches(wanted, self.recording, it))
            }) {
                return Err(NoMatch::among(
                    label.noun(),
                    wanted,
                    processes
                        .iter()
                        .filter_map(|it| label.of(self.recording, it))
                        .collect(),
                ));
            }
        }
        Ok(())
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

/// Returns the time from which a recording has the events of all its sources.
pub fn history_start(recording: &Recording) -> Time {
    let mut start = recording.info().start;
    if recording.has_dropped_history() {
        let mut is_trimmed = HashMap::default();
        let cursor = recording.cursor().only(|it| it != Source::Daemon);
        read_all(cursor, |batch| {
            let begins_with_gap = is_trimmed
                .entry(batch.lane)
                .or_insert(batch.origin == Origin::Gap);
            if *begins_with_gap
                && !batch.is_synthetic()
                && let Some(first) = batch.events.iter().find_map(Event::time)
            {
                (start, *begins_with_gap) = (start.max(first), false);
            }
        });
    }
    start
}
