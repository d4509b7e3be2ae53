//! A map from ids that is fast enough to be read for every zone.

use foldhash::HashMap;

const SLOT_BITS: u32 = 10;

/// A hash map with a direct-mapped cache of its latest lookups in front.
pub struct CachedMap<V> {
    all: HashMap<u64, V>,
    latest: Box<[Option<(u64, V)>; 1 << SLOT_BITS]>,
}

impl<V: Copy> Default for CachedMap<V> {
    fn default() -> Self {
        Self {
            all: HashMap::default(),
            latest: Box::new([None; _]),
        }
    }
}

impl<V: Copy> CachedMap<V> {
    #[inline(always)]
    pub fn get(&mut self, key: u64) -> Option<V> {
        match self.latest[slot(key)] {
            Some((known, value)) if known == key => Some(value),
            _ => self.find(key),
        }
    }

    #[cold]
    fn find(&mut self, key: u64) -> Option<V> {
        let value = *self.all.get(&key)?;
        self.latest[slot(key)] = Some((key, value));
        Some(value)
    }

    pub fn insert(&mut self, key: u64, value: V) {
        self.latest[slot(key)] = None;
        self.all.insert(key, value);
    }

    pub fn remove(&mut self, key: u64) {
        self.latest[slot(key)] = None;
        self.all.remove(&key);
    }

    #[expect(clippy::len_without_is_empty, reason = "no caller asks that")]
    pub fn len(&self) -> usize {
        self.all.len()
    }
}

/// Uses Fibonacci hashing, which spreads evenly spaced keys best.
#[inline(always)]
fn slot(key: u64) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SLOT_BITS)) as usize
}
