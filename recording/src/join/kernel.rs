//! Merges the kernel's lanes by time, since readers expect one such lane, in order.

use std::collections::BTreeSet;
use std::time::Duration;

use super::copier::Copier;
use crate::codec::{Columns, Decoder, Encoder, Position};
use crate::{
    Cursor, Event, Lane, Next, Origin, Recording, SampleKind, Source, TaskState, ThreadId, Time,
};

/// The lane of the joined recording.
pub(super) struct KernelLane {
    pub lane: Lane,
    period_ns: u64,
}

impl KernelLane {
    pub fn new(target: &Recording) -> Self {
        Self {
            lane: target.lane(Source::Kernel),
            period_ns: target.info().sampling_period_ns,
        }
    }
}

/// Reads one input's kernel events, a batch ahead.
pub(super) struct KernelReader {
    /// It is `None` at the end of the input.
    cursor: Option<Cursor>,
    /// The batch, with the target's ids and times.
    pending: Columns,
    position: Position,
    /// The time of the next event of the batch, once it has been looked at.
    next: Option<Time>,
    /// The time of the last event that was read.
    time: Time,
    period_ns: u64,
    /// The threads whose state is known. Nothing is known of them in a gap, or after the input's end.
    threads: BTreeSet<ThreadId>,
}

impl KernelReader {
    pub fn new(source: &Recording) -> Self {
        Self {
            cursor: Some(source.cursor().only(|it| it == Source::Kernel)),
            pending: Columns::default(),
            position: Position::default(),
            next: None,
            time: 0,
            period_ns: source.info().sampling_period_ns,
            threads: BTreeSet::new(),
        }
    }

    pub fn next_time(&mut self, copier: &mut Copier) -> Option<Time> {
        while self.next.is_none() {
            let decoder = Decoder::new(&self.pending, self.position);
            self.next = decoder
                .known_events()
                .next()
                .map(|it| it.time().unwrap_or(0));
            if self.next.is_none() {
                self.read_batch(copier)?;
            }
        }
        self.next
    }

    pub fn copy_next(&mut self, copier: &mut Copier, out: &mut KernelLane) {
        let mut decoder = Decoder::new(&self.pending, self.position);
        let event = decoder.take_event().and_then(|it| it.known());
        (self.position, self.next) = (decoder.position_in(&self.pending), None);
        match event {
            Some(Event::SamplingPeriod { period_ns, .. }) => self.period_ns = period_ns,
            Some(event) => {
                if let Event::Sample {
                    time,
                    kind: SampleKind::CpuTime,
                    ..
                } = event
                    && std::mem::replace(&mut out.period_ns, self.period_ns) != self.period_ns
                {
                    out.lane.push(&Event::SamplingPeriod {
                        time,
                        period_ns: self.period_ns,
                    });
                }
                copier.push(&event, &mut out.lane);
            }
            None => {}
        }
    }

    fn read_batch(&mut self, copier: &mut Copier) -> Option<()> {
        let mut out = Encoder::default();
        let forget = |out: &mut Encoder, time, thread| {
            out.put_event(&Event::ThreadStart {
                time,
                thread,
                state: TaskState::Dead,
            })
        };
        let Next::Batch(batch) = self.cursor.as_mut()?.next(Duration::ZERO) else {
            std::mem::take(&mut self.threads)
                .into_iter()
                .for_each(|it| forget(&mut out, copier.end(), it));
            (self.cursor, self.pending, self.position) = (None, out.columns, Position::default());
            return Some(());
        };
        for &event in &batch.events {
            let event = copier.event(event);
            if let (Event::Loss { .. }, Origin::Gap) = (event, batch.origin) {
                std::mem::take(&mut self.threads)
                    .into_iter()
                    .for_each(|it| forget(&mut out, self.time, it));
            }
            out.put_event(&event);
            self.time = self.time.max(event.time().unwrap_or(0));
            match event {
                Event::ThreadStart { thread, .. } | Event::Wakeup { thread, .. } => {
                    _ = self.threads.insert(thread)
                }
                Event::Switch {
                    time,
                    from,
                    to,
                    state,
                    ..
                } => {
                    self.threads.extend(from.into_iter().chain(to));
                    if let Some(thread) =
                        from.filter(|_| batch.is_synthetic() || state == TaskState::Dead)
                    {
                        self.threads.remove(&thread);
                        // The cursor has made this switch up, and the thread did not wait for a CPU after it.
                        if batch.is_synthetic() {
                            forget(&mut out, time, thread);
                        }
                    }
                }
                _ => {}
            }
        }
        (self.pending, self.position) = (out.columns, Position::default());
        Some(())
    }
}
