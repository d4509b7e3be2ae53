//! Keeps listings and source files in a recording, within their share of its buffer.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::entry::Entry;
use crate::interner::Entries;
use crate::key::Key;
use crate::listing::{Blob, MAX_SHARE_BYTES};
use crate::{
    FrameId, Hold, Listing, ListingBuilder, ListingId, ModuleId, Recording, SourceFile,
    SourceFileId,
};

/// Listings may take this part of the buffer, and source text as much again.
const BUFFER_DIVISOR: u64 = 16;

impl Entries {
    fn source_file(&self, path: &str) -> Option<(Key, &Arc<SourceFile>)> {
        let key = *self.listings.files.get(path)?;
        match self.get(key)? {
            Entry::SourceFile(file) => Some((key, file)),
            _ => None,
        }
    }

    /// Makes the frame hold the listing, unless it is gone or holds one already.
    fn attach(&mut self, frame: FrameId, listing: Key) {
        // A file's frame may name a listing that the file had no room for.
        if let Some(Entry::Frame(_, _, held)) = self.get(frame)
            && held.is_none_or(|it| self.get(it).is_none())
        {
            self.retain(listing);
            self.update(frame.into(), |entry| {
                if let Entry::Frame(_, _, slot) = entry {
                    *slot = Some(ListingId(listing.id));
                }
            });
        }
    }
}

impl Recording {
    /// Makes the files that are begun from now on include the listings and source files.
    pub fn embed_source(&self) {
        self.shared.embeds_source.store(true, Ordering::Relaxed);
    }

    pub fn has_listings(&self) -> bool {
        !self.shared.interner.lock().listings.functions.is_empty()
    }

    /// Returns the listing of the function that starts at this offset.
    pub fn listing(&self, module: ModuleId, start: u64) -> Option<Arc<Listing>> {
        let entries = self.shared.interner.lock();
        match entries.get(*entries.listings.functions.get(&(module, start))?)? {
            Entry::Listing(listing) => Some(listing.clone()),
            _ => None,
        }
    }

    pub fn source_file(&self, path: &str) -> Option<Arc<SourceFile>> {
        let entries = self.shared.interner.lock();
        entries.source_file(path).map(|(_, file)| file.clone())
    }

    /// How many more bytes listings may take.
    pub fn listing_room(&self) -> u64 {
        let used = self.shared.interner.lock().listings.listing_bytes;
        self.listing_share().saturating_sub(used)
    }

    /// Keeps a function's listing for as long as `frame` is kept. Returns false if it has none.
    pub fn share_listing(&self, frame: FrameId, module: ModuleId, start: u64) -> bool {
        let mut entries = self.shared.interner.lock();
        let listing = entries.listings.functions.get(&(module, start)).copied();
        listing.map(|key| entries.attach(frame, key)).is_some()
    }

    /// Keeps a new listing for as long as `frame` is kept. Returns false for lack of room.
    pub fn add_listing(
        &self,
        frame: FrameId,
        mut builder: ListingBuilder,
        files: Vec<SourceFileId>,
    ) -> bool {
        builder.listing.files = files;
        let fits_lists = builder.fits_lists();
        let entry = Entry::Listing(Arc::new(builder.listing.clone()));
        if !fits_lists || entry.bytes() > self.listing_room() {
            return false;
        }
        let mut entries = self.shared.interner.lock();
        let key = entries.insert(entry);
        entries.retain(key);
        entries.attach(frame, key);
        entries.release(key);
        true
    }

    /// Adds a source file to `hold`, or returns `None` for lack of room. A `text` of `None`
    /// records that the file has changed since the program was built.
    pub fn add_source_file(
        &self,
        path: &Arc<str>,
        text: Option<Vec<u8>>,
        hold: &Hold,
    ) -> Option<SourceFileId> {
        let file = Arc::new(SourceFile {
            path: path.clone(),
            text: text.map(|text| Blob(text.into())),
        });
        let mut entries = self.shared.interner.lock();
        let key = match entries.source_file(path) {
            Some((key, known)) if *known == file => key,
            _ => {
                let entry = Entry::SourceFile(file);
                let fits = entries.listings.file_bytes + entry.bytes() <= self.listing_share();
                fits.then(|| entries.insert(entry))?
            }
        };
        hold.add_locked(&mut entries, [key]);
        Some(SourceFileId(key.id))
    }

    /// Adds a source file to `hold`. Returns false if it is gone.
    pub fn hold_source_file(&self, file: SourceFileId, hold: &Hold) -> bool {
        let mut entries = self.shared.interner.lock();
        hold.add_locked(&mut entries, [file.into()]);
        entries.get(file).is_some()
    }

    fn listing_share(&self) -> u64 {
        (self.shared.buffer_bytes / BUFFER_DIVISOR).min(MAX_SHARE_BYTES)
    }
}
