//! Writes a recording to a file, either all at once or from a thread that follows it.

use std::fs::File;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::thread::{self};
use std::time::Duration;
use std::{io, mem};

use super::writer::Writer;
use crate::chunk_buffer::ChunkBuffer;
use crate::recording::Shared;
use crate::{Error, Recording, SessionInfo, Time, lock, wait_while};

/// How long a new symbol or name may wait for its write.
const CHANGE_DELAY: Duration = Duration::from_millis(150);
const MAX_BACKLOG_BYTES: u64 = 2 << 20;
/// This is large enough for a saved buffer to fit in one segment.
pub(crate) const UNLIMITED_SIZE: u64 = 1 << 60;

impl Recording {
    /// Replaces the content of `file` with the buffer's, and appends from then on, until
    /// [`finish`](Self::finish). At `max_size`, new chunks overwrite old ones.
    pub fn stream_to(&self, file: File, max_size: u64) -> Result<(), Error> {
        let mut stream = lock(&self.shared.stream);
        if stream.is_some() {
            return Err(Error::AlreadyStreaming);
        }
        let writer = Writer::new(file, self, self.info(), max_size)?;
        (self.shared.chunk_bytes).fetch_min(writer.segment_bytes / 4, Ordering::Relaxed);
        let shared = Arc::downgrade(&self.shared);
        let mut store = self.store();
        let thread = thread::Builder::new()
            .name("file-writer".into())
            .spawn(move || follow(&shared, writer))
            .map_err(Error::Write)?;
        let mut write_queue = ChunkBuffer::default();
        (store.chunk_buffer.from(0)).for_each(|chunk| write_queue.push(chunk.clone()));
        store.write_queue = Some(write_queue);
        self.shared.interner.lock().changed = Some(Default::default());
        *stream = Some(thread);
        Ok(())
    }

    /// Waits until the file's writer has nearly caught up, for a source that is faster than the disk.
    pub(crate) fn wait_for_writer(&self) {
        while self
            .store()
            .write_queue
            .as_ref()
            .is_some_and(|it| it.bytes > MAX_BACKLOG_BYTES)
        {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Replaces the content of `file` with what the buffer holds now.
    pub fn save_to(&self, file: File) -> Result<(), Error> {
        self.save_since(file, 0, self.info())
    }

    /// Works like [`save_to`](Self::save_to), but leaves out the chunks that end before `since`.
    /// The file describes the session by `info`, since the wall clock may have been set meanwhile.
    pub fn save_since(&self, file: File, since: Time, info: &SessionInfo) -> Result<(), Error> {
        let mut writer = Writer::new(file, self, info, UNLIMITED_SIZE)?;
        let store = self.store();
        let mut chunks: Vec<_> = store.chunk_buffer.from(0).cloned().collect();
        let tails: Vec<_> = store.tails.values().cloned().collect();
        let (progress, faults) = (store.progress.clone(), store.faults.clone());
        let crashes = store.crashes.clone();
        let sequences = store.next_sequence..;
        drop(store);
        let tails = tails.iter().filter(|tail| tail.head.end_event() > 0);
        chunks.extend((tails.zip(sequences)).map(|(tail, it)| Arc::new(tail.to_last_chunk(it))));
        // A chunk ends where the next one of its lane starts.
        let mut complete_lanes = foldhash::HashSet::default();
        chunks.reverse();
        chunks.retain(|chunk| {
            let is_needed = !complete_lanes.contains(&chunk.head.lane);
            if chunk.head.start < since {
                complete_lanes.insert(chunk.head.lane);
            }
            is_needed
        });
        chunks.reverse();
        let write = || {
            writer.write_progress(progress, faults)?;
            // Chunks that were opened from a file do not know which entries they use.
            if chunks.iter().any(|chunk| chunk.hold().is_none()) {
                let keys = self.shared.interner.lock().keys();
                writer.write_entries(&keys)?;
            }
            chunks.iter().try_for_each(|it| writer.write_chunk(it))?;
            writer.write_crashes(crashes)?;
            writer.close()
        };
        write().map_err(Error::Write)
    }
}

/// Writes the file until the recording is finished, and returns whether it wrote all. It lets go of
/// the recording between rounds, so that dropping the recording ends the thread.
fn follow(shared: &Weak<Shared>, mut writer: Writer) -> bool {
    while let Some(shared) = shared.upgrade() {
        let outcome = match write_pending(&shared, &mut writer) {
            Ok(false) => continue,
            Ok(true) => writer.close(),
            Err(error) => Err(error),
        };
        let mut store = lock(&shared.store);
        store.write_queue = None;
        store.write_error = outcome.err();
        let mut entries = shared.interner.lock();
        let changed = entries.changed.take().unwrap_or_default();
        changed.into_iter().for_each(|key| entries.release(key));
        return store.write_error.is_none();
    }
    false
}

/// Writes what is new, and returns whether the recording is finished.
fn write_pending(shared: &Shared, writer: &mut Writer) -> io::Result<bool> {
    let mut store = wait_while(&shared.sealed, lock(&shared.store), CHANGE_DELAY, |store| {
        !store.finished && store.write_queue.as_ref().is_some_and(|it| it.bytes == 0)
    });
    let write_queue = store
        .write_queue
        .as_mut()
        .map(mem::take)
        .unwrap_or_default();
    let finished = store.finished;
    let crashes = (store.crashes.latest() != writer.latest_crash()).then(|| store.crashes.clone());
    let is_due = finished || write_queue.bytes > 0 || crashes.is_some();
    let progress = is_due.then(|| (store.progress.clone(), store.faults.clone()));
    drop(store);

    if let Some((progress, faults)) = progress {
        writer.write_progress(progress, faults)?;
    }
    write_queue
        .from(0)
        .try_for_each(|it| writer.write_chunk(it))?;
    crashes.map_or(Ok(()), |it| writer.write_crashes(it))?;
    let changed = shared.interner.lock().changed.as_mut().map(mem::take);
    let changed = changed.unwrap_or_default();
    let outcome = writer.write_changes(&changed);
    let mut entries = shared.interner.lock();
    changed.into_iter().for_each(|key| entries.release(key));
    outcome.map(|()| finished)
}
