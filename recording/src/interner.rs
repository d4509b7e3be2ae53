//! The dictionary's entries, each kept for as long as something holds it.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, MutexGuard};

use foldhash::{HashMap, HashSet};

use crate::codec::MAX_LIST_LEN;
use crate::entry::Entry;
use crate::key::{EntryKind, Key};
use crate::listing_index::ListingIndex;
use crate::{
    Frame, FrameId, Location, LocationId, ModuleId, NameId, SourceFrame, Stack, StackEnd, StackId,
    Symbol, lock,
};

struct Slot {
    entry: Entry,
    holders: u64,
}

/// The dictionary's entries, with the indexes that find them by content.
#[derive(Default)]
pub(crate) struct Entries {
    slots: HashMap<Key, Slot>,
    frames: HashMap<Frame, Key>,
    stacks: HashMap<Stack, Key>,
    locations: HashMap<Location, Key>,
    names: HashMap<Arc<str>, Key>,
    pub listings: ListingIndex,
    last_ids: [u32; EntryKind::SourceFile as usize + 1],
    /// The entries that their creator has not yet released.
    owned: HashSet<Key>,
    pub unresolved: BTreeSet<FrameId>,
    /// Frames whose symbol stands in for a better one.
    pub interim: HashSet<FrameId>,
    /// While a file is written, these are the entries that changed since its writer last looked.
    /// Each is held once.
    pub changed: Option<HashSet<Key>>,
    pub bytes: u64,
}

impl Entries {
    pub fn get(&self, key: impl Into<Key>) -> Option<&Entry> {
        self.slots.get(&key.into()).map(|slot| &slot.entry)
    }

    /// The entry starts without a holder: the caller adds one before it unlocks.
    pub fn insert(&mut self, entry: Entry) -> Key {
        let kind = entry.kind();
        let key = loop {
            // After 2^32 entries of a kind, only numbers that are long dead come back.
            let id = self.last_ids[kind as usize].checked_add(1).unwrap_or(1);
            self.last_ids[kind as usize] = id;
            if !self.slots.contains_key(&Key { kind, id }) {
                break Key { kind, id };
            }
        };
        entry.parts(|part| {
            self.retain(part);
        });
        self.bytes += entry.bytes();
        self.listings.add(key, &entry);
        self.slots.insert(key, Slot { entry, holders: 0 });
        key
    }

    pub fn keys(&self) -> Vec<Key> {
        self.slots.keys().copied().collect()
    }

    /// Adds or replaces an entry that was read from a file. Such an entry is never dropped.
    pub fn load(&mut self, id: u32, entry: Entry) {
        let (kind, holders) = (entry.kind(), u64::MAX / 2);
        if let Entry::Frame(.., Some(listing)) = entry {
            // The file may lack that listing, and a new one must not take its id.
            let last = &mut self.last_ids[EntryKind::Listing as usize];
            *last = listing.0.max(*last);
        }
        self.bytes += entry.bytes();
        self.listings.add(Key { kind, id }, &entry);
        if let Some(old) = self.slots.insert(Key { kind, id }, Slot { entry, holders }) {
            self.bytes -= old.entry.bytes();
        }
    }

    pub fn add_owned(&mut self, entry: Entry) -> u32 {
        let key = self.insert(entry);
        self.retain(key);
        self.owned.insert(key);
        key.id
    }

    pub fn disown(&mut self, key: Key) {
        if self.owned.remove(&key) {
            self.release(key);
        }
    }

    pub fn retain(&mut self, key: Key) -> bool {
        let slot = self.slots.get_mut(&key);
        slot.map(|slot| slot.holders += 1).is_some()
    }

    pub fn release(&mut self, key: Key) {
        let Some(slot) = self.slots.get_mut(&key) else {
            return;
        };
        slot.holders = slot.holders.saturating_sub(1);
        if slot.holders > 0 {
            return;
        }
        let Some(Slot { entry, .. }) = self.slots.remove(&key) else {
            return;
        };
        self.bytes -= entry.bytes();
        self.listings.remove(key, &entry);
        match &entry {
            Entry::Frame(frame, ..) => {
                self.unresolved.remove(&FrameId(key.id));
                self.interim.remove(&FrameId(key.id));
                self.frames.remove(frame)
            }
            Entry::Stack(stack) => self.stacks.remove(stack),
            Entry::Location(location) => self.locations.remove(location),
            Entry::Name(name) => self.names.remove(name),
            _ => None,
        };
        entry.parts(|part| self.release(part));
    }

    /// `change` leaves alone what identifies the entry. The caller retains any new part.
    pub fn update(&mut self, key: Key, change: impl FnOnce(&mut Entry)) {
        let Some(slot) = self.slots.get_mut(&key) else {
            return;
        };
        self.bytes -= slot.entry.bytes();
        change(&mut slot.entry);
        self.bytes += slot.entry.bytes();
        if self.changed.as_mut().is_some_and(|keys| keys.insert(key)) {
            slot.holders += 1;
        }
    }

    pub fn set_symbol(&mut self, frame: FrameId, mut symbol: Symbol) {
        symbol.frames.truncate(MAX_LIST_LEN);
        symbol.definitions.truncate(MAX_LIST_LEN);
        self.unresolved.remove(&frame);
        self.interim.remove(&frame);
        self.update(frame.into(), |entry| {
            if let Entry::Frame(_, slot, _) = entry {
                *slot = Some(Arc::new(symbol));
            }
        });
    }

    pub fn take_unresolved(&mut self) -> Vec<(FrameId, Frame)> {
        let ids = std::mem::take(&mut self.unresolved);
        let with_frame = |id| match self.get(id)? {
            Entry::Frame(frame, ..) => Some((id, *frame)),
            _ => None,
        };
        ids.into_iter().filter_map(with_frame).collect()
    }

    pub fn intern_frame(&mut self, frame: Frame) -> FrameId {
        if let Some(key) = self.frames.get(&frame) {
            return FrameId(key.id);
        }
        let key = self.insert(Entry::Frame(frame, None, None));
        self.frames.insert(frame, key);
        self.unresolved.insert(FrameId(key.id));
        FrameId(key.id)
    }

    /// Interns a named frame of the script module of `frame`, and sets its offset.
    pub fn intern_script_frame(
        &mut self,
        frame: &mut Frame,
        source: &SourceFrame,
        first_line: u32,
    ) -> FrameId {
        frame.offset = u64::from(foldhash::quality::FixedState::default().hash_one(source) as u32);
        let symbol = Symbol {
            function_start: first_line.into(),
            function_size: 0,
            frames: vec![source.clone()],
            definitions: Vec::new(),
        };
        loop {
            let id = self.intern_frame(*frame);
            match self.get(id) {
                Some(Entry::Frame(_, Some(known), _)) if **known == symbol => return id,
                Some(Entry::Frame(_, Some(_), _)) => frame.offset += 1,
                _ => {
                    self.set_symbol(id, symbol);
                    return id;
                }
            }
        }
    }

    pub fn intern_stack(&mut self, frames: &[Frame], end: StackEnd) -> StackId {
        let (frames, end) = match frames.split_at_checked(MAX_LIST_LEN) {
            Some((kept, [_, ..])) => (kept, StackEnd::Truncated),
            _ => (frames, end),
        };
        let frames = frames.iter().map(|&it| self.intern_frame(it)).collect();
        let stack = Stack { frames, end };
        if let Some(key) = self.stacks.get(&stack) {
            return StackId(key.id);
        }
        let key = self.insert(Entry::Stack(stack.clone()));
        self.stacks.insert(stack, key);
        StackId(key.id)
    }

    pub fn intern_location(&mut self, location: &Location) -> LocationId {
        if let Some(key) = self.locations.get(location) {
            return LocationId(key.id);
        }
        let key = self.insert(Entry::Location(location.clone()));
        self.locations.insert(location.clone(), key);
        LocationId(key.id)
    }

    pub fn intern_name(&mut self, name: &str) -> NameId {
        if let Some(key) = self.names.get(name) {
            return NameId(key.id);
        }
        let name = Arc::<str>::from(name);
        let key = self.insert(Entry::Name(name.clone()));
        self.names.insert(name, key);
        NameId(key.id)
    }
}

/// The interner is the dictionary behind its lock.
#[derive(Default)]
pub(crate) struct Interner {
    entries: Mutex<Entries>,
}

impl Interner {
    pub fn lock(&self) -> MutexGuard<'_, Entries> {
        lock(&self.entries)
    }
}

/// Keeps ids valid, with all that they refer to, until it is dropped.
pub struct Hold {
    interner: Arc<Interner>,
    keys: Mutex<Vec<Key>>,
}

impl Hold {
    pub(crate) fn new(interner: &Arc<Interner>) -> Self {
        Self {
            interner: interner.clone(),
            keys: Mutex::default(),
        }
    }

    /// Holds one more id. Each call takes a few bytes, so callers leave out repeats.
    pub fn add(&self, id: impl Into<Key>) {
        self.add_locked(&mut self.interner.lock(), [id.into()]);
    }

    /// Returns a named frame of a [`crate::ModuleKind::Script`] module, and holds it. Its function
    /// is defined at `first_line`.
    pub fn script_frame(&self, module: ModuleId, source: &SourceFrame, first_line: u32) -> Frame {
        let (mut entries, mut frame) = (self.interner.lock(), Frame { module, offset: 0 });
        let id = entries.intern_script_frame(&mut frame, source, first_line);
        self.add_locked(&mut entries, [id.into()]);
        frame
    }

    pub(crate) fn add_locked(&self, entries: &mut Entries, keys: impl IntoIterator<Item = Key>) {
        lock(&self.keys).extend(keys.into_iter().filter(|&key| entries.retain(key)));
    }

    pub(crate) fn keys(&self) -> Vec<Key> {
        lock(&self.keys).clone()
    }

    pub(crate) fn bytes(&self) -> u64 {
        (lock(&self.keys).capacity() * size_of::<Key>()) as u64
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let keys = std::mem::take(&mut *lock(&self.keys));
        let mut entries = self.interner.lock();
        keys.into_iter().for_each(|key| entries.release(key));
    }
}
