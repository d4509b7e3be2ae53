//! A two-way set-associative cache of fixed size.

use crate::address::ModuleOffset;

const SET_BITS: u32 = 14;

/// A place in an image. The default matches none, as no image has the id 0.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct CacheKey {
    pub image: u64,
    pub offset: ModuleOffset,
}

/// Maps places in images to small values. A new entry evicts the older one of its set.
pub(super) struct Cache<T> {
    sets: Box<[[(CacheKey, T); 2]]>,
}

impl<T: Copy + Default> Cache<T> {
    pub fn new() -> Self {
        Self {
            sets: vec![Default::default(); 1 << SET_BITS].into(),
        }
    }

    #[inline]
    pub fn get_or_insert(&mut self, key: CacheKey, compute: impl FnOnce() -> T) -> &T {
        let hash = (key.offset.0 ^ key.image.rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let set = &mut self.sets[(hash >> (u64::BITS - SET_BITS)) as usize];
        if set[0].0 != key {
            set.swap(0, 1);
            if set[0].0 != key {
                set[0] = (key, compute());
            }
        }
        &set[0].1
    }
}
