//! Opens one program's perf map, decides which lines are its own, and dates them.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::mem;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use nix::time::{ClockId, clock_gettime};
use procfs::FromRead;
use procfs::process::{Stat, Status};
use tracyd_broker::Broker;
use tracyd_recording::Time;
use tracyd_symbolize::{JitFunctions, MapTail, PerfMap};
use tracyd_sys::fs::open_in_root;
use tracyd_sys::procfs::ProcResource;
use tracyd_sys::user::Owner;

use super::leftovers::{DIRECTORY, FileIdentity, Leftovers, MapState};
use crate::files::root::Root;

/// A file's times come from a clock that lags by up to a few ticks of the scheduler.
const FILE_CLOCK_LAG: Duration = Duration::from_millis(20);
/// If a line's time is more uncertain than this, its addresses have no name during that interval.
const MAX_DOUBT: Time = 50_000_000;
/// A rewrite counts as complete when the file has not changed for this long.
const REWRITE_PAUSE: Time = 100_000_000;
/// How often the path is tried for another file, while the open one still has a name.
const REOPEN_INTERVAL: Time = 250_000_000;
/// The pause between two comparisons of a whole map, which keeps them to about 1% of a CPU.
const COMPARISON_NS_PER_BYTE: u64 = 100;
/// A large map is read in several steps, so that other maps have their turn.
const PIECES_PER_STEP: usize = 16;
/// A program can write a map without end, so a larger one is read no further, with a notice.
const MAX_MAP_BYTES: u64 = 2 << 30;

/// The program that may write a map.
pub struct MapWriter {
    root: Option<Arc<Root>>,
    pub path: PathBuf,
    /// Its pid in its own pid namespace.
    pub own_pid: u32,
    uid: u32,
    pub start: Time,
    /// `start` on the clock of files.
    start_date: SystemTime,
    /// Whether the program started during the session.
    is_new: bool,
}

impl MapWriter {
    /// `start` is the time of the program's fork or exec.
    pub fn new(
        broker: &dyn Broker,
        owner: &Owner,
        pid: u32,
        root: Option<&Arc<Root>>,
        start: Time,
        session_start: Time,
    ) -> Self {
        let open = |name: &str| broker.open(pid, &ProcResource::Proc(name.into())).ok();
        let status = open("status").and_then(|file| Status::from_read(file).ok());
        let own_pid = (status.as_ref()).and_then(|it| it.nstgid.as_ref()?.last().copied());
        let own_pid = own_pid.map_or(pid, i32::cast_unsigned);
        let is_new = start >= session_start;
        // The clock of `start` stands still while the machine sleeps, and that of `/proc` does not.
        let age_with_sleep = || {
            let ticks = Stat::from_read(open("stat")?).ok()?.starttime;
            let start = Duration::from_millis(ticks * 1000 / procfs::ticks_per_second());
            Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?).checked_sub(start)
        };
        let age = (!is_new).then(age_with_sleep).flatten();
        let age = age.unwrap_or(Duration::from_nanos(
            tracyd_sys::now().saturating_sub(start),
        ));
        Self {
            root: root.cloned(),
            path: Path::new(DIRECTORY).join(format!("perf-{own_pid}.map")),
            own_pid,
            uid: status.map_or(owner.uid(), |it| it.fuid),
            start,
            start_date: SystemTime::now() - age,
            is_new,
        }
    }

    /// Makes a writer whose map is never found.
    #[cfg(test)]
    pub fn without_root() -> Self {
        Self {
            root: None,
            path: PathBuf::new(),
            own_pid: 0,
            uid: 0,
            start: 0,
            start_date: SystemTime::now(),
            is_new: false,
        }
    }

    fn open_map(&self, owner: &Owner) -> io::Result<(File, Metadata)> {
        let root = self.root.as_ref().ok_or(ErrorKind::NotFound)?.open()?;
        let file = owner.with_own_rights(|| open_in_root(&root, &self.path))?;
        let metadata = file.metadata()?;
        // Anyone can write to /tmp.
        if ![0, self.uid].contains(&metadata.uid()) {
            return Err(io::Error::other("it belongs to another user"));
        }
        Ok((file, metadata))
    }

    fn started_after(&self, date: SystemTime) -> bool {
        date < self.start_date - FILE_CLOCK_LAG
    }

    /// The end of the lines that earlier programs wrote, or may have written.
    fn foreign_lines(
        &self,
        file: &File,
        metadata: &Metadata,
        leftovers: Option<&Leftovers>,
    ) -> io::Result<MapTail> {
        if self.started_after(metadata.modified()?) {
            return MapTail::read(file, metadata.len());
        }
        let Some(leftovers) = leftovers.filter(|_| self.is_new) else {
            return Ok(MapTail::default());
        };
        let before_start = leftovers.find(FileIdentity::of(metadata), |it| {
            it.taken < self.start || self.started_after(it.modified)
        });
        match before_start {
            Some(snapshot) if snapshot.tail.is_in(file) => Ok(snapshot.tail),
            None if metadata.created().is_ok_and(|it| self.started_after(it)) => {
                MapTail::before_last_line(file, metadata.len())
            }
            _ => Ok(MapTail::default()),
        }
    }
}

/// Brings a program's [`JitFunctions`] up to date, in scans of one or more steps each.
#[derive(Default)]
pub struct MapReader {
    open: Option<OpenMap>,
    /// The scan that is under way.
    scan: Option<Scan>,
    /// When the latest complete scan began.
    pub scanned_at: Time,
    pub changed_at: Time,
    next_reopen: Time,
    is_in_rewrite: bool,
}

/// What a step of a scan needs besides the reader.
pub struct ScanContext<'a> {
    pub writer: &'a MapWriter,
    pub owner: &'a Owner,
    pub functions: &'a RwLock<JitFunctions>,
    /// `None` if the map is not followed. Its lines then have no times, and the later one holds.
    pub leftovers: Option<&'a Leftovers>,
    /// When the program ended. Later lines belong to another program.
    pub end: Time,
}

struct OpenMap {
    map: PerfMap,
    identity: FileIdentity,
    /// The size and the time of modification at the last scan.
    stamp: Option<(u64, SystemTime)>,
    /// When to compare the whole file with what was read, if it has changed since the last
    /// comparison.
    comparison_due: Option<Time>,
    compared_at: Time,
}

struct Scan {
    began: Time,
    size: u64,
    /// The interval in which the new lines were written: from the previous scan to the file's last
    /// change.
    written: Range<Time>,
}

impl MapReader {
    pub fn has_map(&self) -> bool {
        self.open.is_some()
    }

    /// Takes one step, and returns whether the scan is complete. A failed read also completes it.
    pub fn step(&mut self, context: &ScanContext) -> (bool, Result<()>) {
        let (scan, mut result) = match self.scan.take() {
            Some(scan) => (scan, Ok(())),
            None => self.begin(context),
        };
        for _ in 0..PIECES_PER_STEP {
            match self.read_piece(&scan, context, &mut result) {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) => result = Err(error.into()),
            }
            self.finish(&scan, context);
            return (true, result);
        }
        self.scan = Some(scan);
        (false, result)
    }

    fn begin(&mut self, context: &ScanContext) -> (Scan, Result<()>) {
        let began = tracyd_sys::now();
        let mut scan = Scan {
            began,
            size: 0,
            written: self.scanned_at..self.scanned_at,
        };
        let result = self.reopen(began, context);
        let checked = self.check(&mut scan, context);
        (scan, result.and(checked).map_err(Into::into))
    }

    /// Opens the file that the path names now. A map that was only removed stays open.
    fn reopen(&mut self, now: Time, context: &ScanContext) -> io::Result<()> {
        if let Some(open) = &self.open
            && now < self.next_reopen
            && open.map.file().metadata()?.nlink() > 0
        {
            return Ok(());
        }
        self.next_reopen = now + REOPEN_INTERVAL;
        let (file, metadata) = match context.writer.open_map(context.owner) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            opened => opened?,
        };
        let identity = FileIdentity::of(&metadata);
        if self.open.as_ref().is_some_and(|it| it.identity == identity) {
            return Ok(());
        }
        let skipped = (context.writer).foreign_lines(&file, &metadata, context.leftovers)?;
        let open = OpenMap {
            map: PerfMap::new(file, skipped),
            identity,
            stamp: None,
            comparison_due: None,
            compared_at: now,
        };
        if self.open.replace(open).is_some() {
            self.begin_rewrite(context);
        }
        Ok(())
    }

    /// Finds what there is to read, and when it was written.
    fn check(&mut self, scan: &mut Scan, context: &ScanContext) -> io::Result<()> {
        let Some(open) = &mut self.open else {
            return Ok(());
        };
        let metadata = open.map.file().metadata()?;
        let (size, date) = (metadata.len(), metadata.modified()?);
        if size > MAX_MAP_BYTES {
            return Err(io::Error::other("it is larger than 2 GiB"));
        }
        let age = date.elapsed().unwrap_or_default().as_nanos();
        let modified = tracyd_sys::now().saturating_sub(age.try_into().unwrap_or(Time::MAX));
        if modified > context.end {
            return Ok(());
        }
        scan.size = size;
        scan.written.end = modified.min(scan.began).max(self.scanned_at);
        let mut is_rewritten = false;
        if open.stamp.replace((size, date)) != Some((size, date)) {
            self.changed_at = scan.began;
            is_rewritten = !open.map.has_same_tail();
            let pause = open.map.bytes_read() * COMPARISON_NS_PER_BYTE;
            (open.comparison_due).get_or_insert(open.compared_at + pause);
        }
        if (open.comparison_due.take_if(|due| *due <= scan.began)).is_some() {
            open.compared_at = scan.began;
            is_rewritten = is_rewritten || !open.map.has_same_content()?;
        }
        // If the program has written to the file without making it longer, it has rewritten an
        // earlier program's lines.
        is_rewritten |= open.map.has_only_skipped(size)
            && date > context.writer.start_date
            && scan.began > self.changed_at + REWRITE_PAUSE;
        if is_rewritten {
            open.map.restart();
            self.begin_rewrite(context);
        }
        Ok(())
    }

    fn begin_rewrite(&mut self, context: &ScanContext) {
        context.functions.write().unwrap().begin_listing();
        self.is_in_rewrite = true;
    }

    /// Reads some lines, and returns whether there are more. If a line finds no room, the error
    /// goes to `result`.
    fn read_piece(
        &mut self,
        scan: &Scan,
        context: &ScanContext,
        result: &mut Result<()>,
    ) -> io::Result<bool> {
        let Some(open) = &mut self.open else {
            return Ok(false);
        };
        let Range { start, end } = scan.written;
        open.map.read(scan.size, |line| {
            let written = match context.leftovers {
                None => 0..0,
                Some(_) if line.is_last => end..end,
                // The first scan reads old lines, whose times do not matter.
                Some(_) if start > 0 && end - start > MAX_DOUBT => start..end,
                // Old code is dead before its place is reused, so an early date does least harm.
                Some(_) => start..start,
            };
            let mut functions = context.functions.write().unwrap();
            if let Err(error) = functions.insert(line.addresses, line.name, written) {
                *result = Err(error.into());
            }
        })
    }

    fn finish(&mut self, scan: &Scan, context: &ScanContext) {
        let previous = mem::replace(&mut self.scanned_at, scan.began);
        // A map that stays open across an exec gives no other sign of where its lines ended.
        if let Some((open, leftovers)) = self.open.as_ref().zip(context.leftovers)
            && let Some((_, modified)) = open.stamp.filter(|_| self.changed_at == scan.began)
        {
            leftovers.add(MapState {
                file: open.identity,
                taken: tracyd_sys::now(),
                modified,
                tail: open.map.tail().clone(),
            });
        }
        if self.is_in_rewrite && scan.size > 0 && scan.began > self.changed_at + REWRITE_PAUSE {
            self.is_in_rewrite = false;
            let time = context.leftovers.map_or(0, |_| previous);
            context.functions.write().unwrap().end_listing(time);
        }
    }
}
