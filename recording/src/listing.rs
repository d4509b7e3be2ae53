//! The machine code, lines and source text of sampled functions, for a viewer's symbol view.
//!
//! A frame holds its function's [`Listing`], and that holds the text of its files.

use std::sync::Arc;

use foldhash::HashMap;

use crate::codec::{Decoder, Encoder, Field, MAX_LIST_LEN, structs};
use crate::key::Key;
use crate::{ModuleId, SourceFileId, SourceFrame, Symbol};

/// No viewer asks for the code of a larger function, so such a function gets no listing.
pub const MAX_LISTING_CODE: u64 = 128 << 10;
/// Caps the share of listings, and that of source text, in a large buffer. What finds no room is
/// counted as [`Loss::Listings`].
pub(crate) const MAX_SHARE_BYTES: u64 = 32 << 20;
const MAX_INLINE_DEPTH: usize = 256;

/// One function's machine code, with the names at its instructions and where it branches to.
#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    pub(crate) module: ModuleId,
    pub(crate) start: u64,
    code: Blob,
    texts: Vec<Arc<str>>,
    places: Vec<ListedLine>,
    /// The rows are ordered by offset. A row within the function holds until the next.
    rows: Vec<Row>,
    pub(crate) files: Vec<SourceFileId>,
}

/// A line of a function. `function` and `file` index the texts, and `caller` the places.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct ListedLine {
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
    pub(crate) text: Option<Blob>,
}

/// Bytes that may be more than a list has room for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Blob(pub Box<[u8]>);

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
            definitions: Vec::new(),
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
    pub(crate) listing: Listing,
    texts: HashMap<Arc<str>, u32>,
    places: HashMap<ListedLine, u32>,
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
            let place = ListedLine {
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

    pub(crate) fn fits_lists(&self) -> bool {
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

structs! {
    Listing { module, start, code, texts, places, rows, files }
    ListedLine { function, file, line, caller }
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
