//! Chooses the form in which each event is written: a short form, the long form, or an envelope.

use crate::codec::{self, Decoder, Encoder, Field};
use crate::compact_zone::CompactZoneEvent;
use crate::envelope::Decoded;
use crate::event::{Event, SampleKind};

// These are the short forms of a sample of CPU time with a weight of 1.
/// The CPU is unknown. This is the only sample of format version 1.
const SAMPLE: u8 = 0;
/// The CPU follows the tag.
const SAMPLE_ON_CPU: u8 = 37;
/// Each tag of this range stands for one CPU, from 0 on.
const FIRST_SAMPLE_ON: u8 = 38;
const LAST_SAMPLE_ON: u8 = 60;

impl Encoder {
    #[inline(always)]
    pub fn put_event(&mut self, event: &Event) {
        let (thread, time, location, stack) = match *event {
            Event::ZoneBegin {
                time,
                thread,
                location,
                stack,
            } => (thread, time, Some(location), stack),
            Event::ZoneEnd { time, thread } => (thread, time, None, None),
            Event::Sample {
                time,
                thread,
                stack,
                kind: SampleKind::CpuTime,
                weight: 1,
                cpu,
            } => {
                self.put_sample_tag(cpu);
                self.time(time);
                thread.put(self);
                return stack.put(self);
            }
            Event::Sample { .. }
            | Event::Release { .. }
            | Event::Usage { .. }
            | Event::ZoneCut { .. }
            | Event::Untimed { .. }
            | Event::FrameCut { .. } => {
                return self.put_in_envelope(event);
            }
            _ => return codec::LongForm::put(event, self),
        };
        match self.zone_thread.replace(thread) == Some(thread) && stack.is_none() {
            true => self.put_compact_zone(CompactZoneEvent { time, location }),
            false => codec::LongForm::put(event, self),
        }
    }

    #[inline(always)]
    fn put_sample_tag(&mut self, cpu: Option<u16>) {
        match cpu {
            None => self.columns.fields.push(SAMPLE),
            Some(cpu) if cpu <= (LAST_SAMPLE_ON - FIRST_SAMPLE_ON).into() => {
                self.columns.fields.push(FIRST_SAMPLE_ON + cpu as u8);
            }
            Some(cpu) => {
                self.columns.fields.push(SAMPLE_ON_CPU);
                cpu.put(self);
            }
        }
    }

    #[inline(never)]
    fn put_in_envelope(&mut self, event: &Event) {
        self.put_envelope(|out| codec::LongForm::put(event, out));
    }
}

impl<'a> Decoder<'a> {
    /// Returns `None` at the end of the input, and where it is damaged.
    #[inline(always)]
    pub fn take_event(&mut self) -> Option<Decoded<Event<'a>>> {
        if self.is_at_envelope() {
            return self.take_envelope(codec::LongForm::take);
        }
        if self.is_at_compact_zone() {
            let compact;
            (compact, *self) = self.split_compact_zone()?;
            return Some(Decoded::Whole(compact.on(self.zone_thread?)));
        }
        let event = match self.rest().first()? {
            &SAMPLE | SAMPLE_ON_CPU..=LAST_SAMPLE_ON => self.take_short_sample()?,
            _ => codec::LongForm::take(self)?,
        };
        if let Event::ZoneBegin { thread, .. } | Event::ZoneEnd { thread, .. } = event {
            self.zone_thread = Some(thread);
        }
        Some(Decoded::Whole(event))
    }

    /// Yields the events up to the end or the first damage, without counting unknown ones.
    pub fn known_events(mut self) -> impl Iterator<Item = Event<'a>> {
        std::iter::from_fn(move || self.take_event()).filter_map(Decoded::known)
    }

    #[inline(always)]
    fn take_short_sample(&mut self) -> Option<Event<'a>> {
        let cpu = match self.tag()? {
            SAMPLE => None,
            SAMPLE_ON_CPU => Some(self.take()?),
            tag => Some((tag - FIRST_SAMPLE_ON).into()),
        };
        let (time, thread, stack) = (self.time()?, self.take()?, self.take()?);
        Some(Event::cpu_sample(time, thread, stack, cpu))
    }
}
