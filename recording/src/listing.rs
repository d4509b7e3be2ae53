//! The machine code, lines and source text of sampled functions, for a viewer's symbol view.
//!
//! A frame holds its function's [`Listing`], and that holds the text of its files.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldhash::HashMap;

use crate::codec::{Decoder, Encoder, Field, MAX_LIST_LEN, structs};
use crate::interner::{Entries, Entry, Key};
use crate::*;

/// No viewer asks for the code of a larger function, so such a function gets no listing.
pub const MAX_LISTING_CODE: u64 = 128 << 10;
/// Listings may take this part of the buffer, and source text as much again.
const BUFFER_DIVISOR: u64 = 16;
/// Caps the share of listings, and that of source text, in a large buffer. What finds no room is
/// counted as [`Loss::Listings`].
const MAX_SHARE_BYTES: u64 = 32 << 20;
const MAX_INLINE_DEPTH: usize = 256;

/// One function's machine code, with the names at its instructions and where it branches to.
#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    module: ModuleId,
    start: u64,
    code: Blob,
    texts: Vec<Arc<str>>,
    places: Vec<Place>,
    /// The rows are ordered by offset. A row within the function holds until the next.
    rows: Vec<Row>,
    files: Vec<SourceFileId>,
}

/// A line of a function. `function` and `file` index the texts, and `caller` the places.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Place {
    function: u32,
    file: u32,
    line: u32,
    caller: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Row {
    offset: u64,
    function_start: u64,
    function_size: u64,
    place: Option<u32>,
}

/// The text of a source file that a listing refers to.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceFile {
    pub(crate) path: Arc<str>,
    text: Option<Blob>,
}

/// Bytes that may be more than a list has room for.
#[derive(Clone, Debug, PartialEq)]
struct Blob(Box<[u8]>);

impl Listing {
    pub fn code(&self) -> &[u8] {
        &self.code.0
    }

    /// The names at an instruction of the function, or at one of its [`targets`](Self::targets).
    pub fn symbol(&self, offset: u64) -> Option<Symbol> {
        let row = self.rows[..self.rows.partition_point(|row| row.offset <= offset)].last()?;
        let place = |index: Option<u32>| self.places.get(index? as usize);
        let text = |index: u32| self.texts.get(index as usize).cloned().unwrap_or_default();
        let places = std::iter::successors(place(row.place), |inner| place(inner.caller));
        let frames = places.take(MAX_INLINE_DEPTH).map(|place| SourceFrame {
            function: text(place.function),
            file: text(place.file),
            line: place.line,
        });
        (row.offset == offset || self.contains(offset)).then(|| Symbol {
            function_start: row.function_start,
            function_size: row.function_size,
            frames: frames.collect(),
        })
    }

    /// The offsets outside the function that it calls or jumps to.
    pub fn targets(&self) -> impl Iterator<Item = u64> {
        let offsets = self.rows.iter().map(|row| row.offset);
        offsets.filter(|&offset| !self.contains(offset))
    }

    fn contains(&self, offset: u64) -> bool {
        offset.wrapping_sub(self.start) < self.code().len() as u64
    }

    pub(crate) fn parts(&self, mut visit: impl FnMut(Key)) {
        visit(self.module.into());
        self.files.iter().for_each(|&file| visit(file.into()));
    }

    pub(crate) fn bytes(&self) -> usize {
        let text = |text: &Arc<str>| 2 * size_of_val(text) + text.len();
        size_of::<Self>()
            + self.code().len()
            + self.texts.iter().map(text).sum::<usize>()
            + size_of_val(&*self.places)
            + size_of_val(&*self.rows)
            + size_of_val(&*self.files)
    }
}

impl SourceFile {
    /// Returns `None` if the file had changed since the program was built.
    pub fn text(&self) -> Option<&[u8]> {
        self.text.as_ref().map(|text| &*text.0)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.path.len() + self.text().map_or(0, <[u8]>::len)
    }
}

/// A builder collects the names at a function's instructions into a [`Listing`].
pub struct ListingBuilder {
    listing: Listing,
    texts: HashMap<Arc<str>, u32>,
    places: HashMap<Place, u32>,
    text_bytes: u64,
}

impl ListingBuilder {
    pub fn new(module: ModuleId, start: u64, code: Vec<u8>) -> Self {
        let listing = Listing {
            module,
            start,
            code: Blob(code.into()),
            texts: Vec::new(),
            places: Vec::new(),
            rows: Vec::new(),
            files: Vec::new(),
        };
        Self {
            listing,
            texts: HashMap::default(),
            places: HashMap::default(),
            text_bytes: 0,
        }
    }

    /// Takes instructions and branch targets by rising offset. Returns false once it is too large.
    pub fn add(&mut self, offset: u64, symbol: &Symbol) -> bool {
        let mut caller = None;
        for frame in symbol.frames.iter().rev() {
            let place = Place {
                function: self.text(&frame.function),
                file: self.text(&frame.file),
                line: frame.line,
                caller,
            };
            caller = Some(index_of(place, &mut self.places, &mut self.listing.places));
        }
        let listing = &mut self.listing;
        let is_repeat = listing.rows.last().is_some_and(|last| {
            last.place == caller && listing.contains(last.offset) && listing.contains(offset)
        });
        if !is_repeat {
            listing.rows.push(Row {
                offset,
                function_start: symbol.function_start,
                function_size: symbol.function_size,
                place: caller,
            });
        }
        self.fits_lists() && self.text_bytes <= MAX_SHARE_BYTES
    }

    fn text(&mut self, text: &Arc<str>) -> u32 {
        if !self.texts.contains_key(text) {
            self.text_bytes += text.len() as u64;
        }
        index_of(text.clone(), &mut self.texts, &mut self.listing.texts)
    }

    fn fits_lists(&self) -> bool {
        let it = &self.listing;
        let lengths = [
            it.texts.len(),
            it.places.len(),
            it.rows.len(),
            it.files.len(),
        ];
        lengths.iter().all(|&length| length <= MAX_LIST_LEN)
    }
}

fn index_of<T: Clone + Eq + std::hash::Hash>(
    item: T,
    known: &mut HashMap<T, u32>,
    list: &mut Vec<T>,
) -> u32 {
    *known.entry(item).or_insert_with_key(|item| {
        list.push(item.clone());
        list.len() as u32 - 1
    })
}

/// An index that finds listings and source files by what they show, and adds up their sizes.
#[derive(Default)]
pub(crate) struct ListingIndex {
    functions: HashMap<(ModuleId, u64), Key>,
    files: HashMap<Arc<str>, Key>,
    listing_bytes: u64,
    file_bytes: u64,
}

impl ListingIndex {
    pub fn add(&mut self, key: Key, entry: &Entry) {
        match entry {
            Entry::Listing(listing) => {
                self.listing_bytes += entry.bytes();
                self.functions.insert((listing.module, listing.start), key);
            }
            Entry::SourceFile(file) => {
                self.file_bytes += entry.bytes();
                // A viewer has one text for a path. A program that was rebuilt brings a later one.
                let known = self.files.entry(file.path.clone()).or_insert(key);
                if file.text.is_some() {
                    *known = key;
                }
            }
            _ => {}
        }
    }

    pub fn remove(&mut self, key: Key, entry: &Entry) {
        match entry {
            Entry::Listing(listing) => {
                self.listing_bytes -= entry.bytes();
                self.functions.remove(&(listing.module, listing.start));
            }
            Entry::SourceFile(file) => {
                self.file_bytes -= entry.bytes();
                if self.files.get(&file.path) == Some(&key) {
                    self.files.remove(&file.path);
                }
            }
            _ => {}
        }
    }
}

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

structs! {
    Listing { module, start, code, texts, places, rows, files }
    Place { function, file, line, caller }
    Row { offset, function_start, function_size, place }
    SourceFile { path, text }
}

impl Field<'_> for Blob {
    fn put(&self, out: &mut Encoder) {
        (&*self.0).put(out);
    }
    fn take(input: &mut Decoder) -> Option<Self> {
        input.take::<&[u8]>().map(|bytes| Self(bytes.into()))
    }
}
