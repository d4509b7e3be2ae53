//! Follows one program's jitdump, and puts its times on tracyd's clock.

use std::fs::File;
use std::sync::{Mutex, RwLock};

use anyhow::Result;
use tracyd_recording::Time;
use tracyd_symbolize::{DumpRecord, JitDump, JitFunctions};
use tracyd_sys::arch::cycle_counter;
use tracyd_sys::ticks::{Clock, Timer};

use super::sightings::Sightings;

/// A large dump is read in several steps, so that other programs have their turn.
const RECORDS_PER_STEP: usize = 4096;
/// The cycle counter and the clock are read this often, and the closest pair counts.
const ANCHOR_TRIES: usize = 4;

/// Brings a program's [`JitFunctions`] up to date, in scans of one or more steps each.
pub struct DumpReader {
    /// `None` once it has proved unreadable.
    dump: Option<JitDump>,
    clock: DumpClock,
    /// When the scan that is under way began, and the file's size then.
    scan: Option<(Time, u64)>,
    /// When the latest complete scan began.
    pub scanned_at: Time,
    pub changed_at: Time,
}

struct DumpClock {
    /// How far the monotonic clock of the program's time namespace is ahead.
    offset: i64,
    cycles: Option<Clock>,
    /// The time of the latest record, or else the program's start.
    latest: Time,
}

impl DumpReader {
    /// `start` is the time of the program's fork or exec.
    pub fn new(file: File, start: Time, clock_offset: i64) -> Self {
        Self {
            dump: Some(JitDump::new(file)),
            clock: DumpClock {
                offset: clock_offset,
                cycles: None,
                latest: start,
            },
            scan: None,
            scanned_at: 0,
            changed_at: 0,
        }
    }

    /// Takes one step, and returns whether the scan is complete. Records after `end` belong to
    /// another program.
    pub fn step(
        &mut self,
        functions: &RwLock<JitFunctions>,
        sightings: &Mutex<Sightings>,
        end: Time,
    ) -> (bool, Result<()>) {
        let (began, size) = self.scan.take().unwrap_or_else(|| self.begin());
        let mut result = Ok(());
        for _ in 0..RECORDS_PER_STEP {
            let add = |record: DumpRecord| {
                let time = self.clock.date(&record, self.scanned_at);
                if time > end {
                    return;
                }
                let (addresses, functions) =
                    (record.addresses.clone(), &mut *functions.write().unwrap());
                if let Err(error) = functions.insert_dumped(record, time) {
                    result = Err(error.into());
                }
                (sightings.lock().unwrap()).revise(addresses, time, functions);
            };
            match self
                .dump
                .as_mut()
                .map_or(Ok(false), |it| it.read(size, add))
            {
                Ok(true) => {
                    self.changed_at = began;
                    continue;
                }
                Ok(false) => {}
                Err(error) => (self.dump, result) = (None, Err(error.into())),
            }
            self.scanned_at = began;
            return (true, result);
        }
        self.scan = Some((began, size));
        (false, result)
    }

    fn begin(&mut self) -> (Time, u64) {
        let began = tracyd_sys::now();
        let metadata = self.dump.as_ref().and_then(|it| it.file().metadata().ok());
        if let Some(cycles) = &mut self.clock.cycles {
            cycles.add(Timer::Cycles.anchor(ANCHOR_TRIES));
        }
        (began, metadata.map_or(0, |it| it.len()))
    }
}

impl DumpClock {
    /// Returns a time that never falls. A record whose time cannot be true, as on some other clock,
    /// is dated by the last scan that did not see it.
    fn date(&mut self, record: &DumpRecord, last_scan: Time) -> Time {
        /// Threads stamp their records before they get to write them, so the order is loose.
        const MAX_DISORDER: Time = 1_000_000_000;
        let time = match record.counts_cycles {
            true => (self.cycles)
                .get_or_insert_with(|| Timer::Cycles.calibrate(cycle_counter(), 1.0))
                .convert(record.time.cast_signed()),
            false => record.time.wrapping_sub(self.offset.cast_unsigned()),
        };
        let plausible = self.latest.saturating_sub(MAX_DISORDER)..=tracyd_sys::now();
        let time = Some(time).filter(|it| plausible.contains(it));
        self.latest = self.latest.max(time.unwrap_or(last_scan));
        self.latest
    }
}
