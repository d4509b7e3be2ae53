//! Corrects the frames that capture made before a jitdump's record arrived.
//!
//! node writes its dump through a buffer, so a record can come seconds after its function began to
//! run. If that function took another's place, its samples have got the keys of the old one.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;

use foldhash::HashMap;
use tracyd_recording::Time;
use tracyd_symbolize::{JitFunctions, JitKey, ProcessAddress};

/// This bounds the memory for one program. Further frames are never corrected.
pub const MAX_SIGHTINGS: usize = 1 << 18;
/// A key that has stood for two functions loses its name, unless it stood for the second only this
/// briefly.
const MAX_OVERLAP: Time = 20_000_000;

/// The times at which each key was given out.
#[derive(Default)]
pub struct Sightings {
    /// The first and the last time, by address and key.
    times: BTreeMap<(ProcessAddress, JitKey), (Time, Time)>,
    /// The key that should have been given out in place of each wrong one, if there is just one.
    corrections: HashMap<JitKey, Option<JitKey>>,
    /// The keys whose frames have yet to be named anew.
    revised: Vec<JitKey>,
}

impl Sightings {
    pub fn note(&mut self, address: ProcessAddress, key: JitKey, time: Time) {
        if let Some((first, last)) = self.times.get_mut(&(address, key)) {
            (*first, *last) = (time.min(*first), time.max(*last));
        } else if self.times.len() < MAX_SIGHTINGS {
            self.times.insert((address, key), (time, time));
        }
    }

    /// Call it once `functions` has learnt that `addresses` got new code at `time`.
    pub fn revise(
        &mut self,
        addresses: Range<ProcessAddress>,
        time: Time,
        functions: &JitFunctions,
    ) {
        let range = (addresses.start, JitKey(0))..(addresses.end, JitKey(0));
        for (&(address, key), &(first, last)) in self.times.range(range) {
            if last < time || (first < time && last - time <= MAX_OVERLAP) {
                continue;
            }
            let right = functions.key_throughout(address, first..=last);
            if functions.key(address, last) != key && right != self.correct(key) {
                self.corrections.insert(key, right);
                self.revised.push(key);
            }
        }
    }

    /// Returns the key that names the frame of `key`, or `None` if that stands for several functions.
    pub fn correct(&self, key: JitKey) -> Option<JitKey> {
        self.corrections.get(&key).copied().unwrap_or(Some(key))
    }

    pub fn has_revised(&self) -> bool {
        !self.revised.is_empty()
    }

    pub fn take_revised(&mut self) -> Vec<JitKey> {
        mem::take(&mut self.revised)
    }
}
