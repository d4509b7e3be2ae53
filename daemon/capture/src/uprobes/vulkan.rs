//! Finds the present functions of a running program's Vulkan devices.
//!
//! The loader's data points to its instances, those to their drivers, and those to their devices,
//! each of which begins with its dispatch table. The layouts change from one release to the next, so
//! every pointer is tried. Instances and devices carry magic numbers, and a driver points back to
//! its instance.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use zerocopy::IntoBytes;

const INSTANCE_MAGIC: u64 = 0x10ad_ed01_0110_aded;
const DEVICE_MAGIC: u64 = 0x10ad_ed04_0410_aded;
/// An object shows what it is within this many words.
const HEAD_WORDS: usize = 4;
/// None of the objects is larger.
const OBJECT_BYTES: u64 = 16 << 10;
/// These bound the search in a program that forges such objects. Later devices are not found.
const MAX_DATA_BYTES: u64 = 256 << 10;
const MAX_OBJECTS: usize = 256;

/// Returns the addresses in the slot at offset `slot` of every dispatch table. `data` is the
/// loader's writable memory, and `is_heap` tells whether an address may hold an object.
pub fn present_functions(
    memory: &File,
    data: Range<u64>,
    slot: u64,
    is_heap: impl Fn(u64) -> bool,
) -> BTreeSet<u64> {
    let mut to_scan = VecDeque::from([(data.start, (data.end - data.start).min(MAX_DATA_BYTES))]);
    let (mut tried, mut instances, mut functions) =
        (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for _ in 0..MAX_OBJECTS {
        let Some((start, bytes)) = to_scan.pop_front() else {
            break;
        };
        for pointer in read_words(memory, start, bytes as usize / size_of::<u64>()) {
            if pointer % 8 != 0 || !is_heap(pointer) || !tried.insert(pointer) {
                continue;
            }
            let head = read_words(memory, pointer, HEAD_WORDS);
            let is_device = head.first() == Some(&DEVICE_MAGIC);
            let is_instance = head.get(1) == Some(&INSTANCE_MAGIC);
            if is_device {
                functions.extend(read_words(memory, pointer.wrapping_add(slot), 1));
            } else if is_instance {
                instances.insert(pointer);
            }
            if is_device || is_instance || head.get(1).is_some_and(|it| instances.contains(it)) {
                to_scan.push_back((pointer, OBJECT_BYTES));
            }
        }
    }
    // A device without swapchains has none.
    functions.remove(&0);
    functions
}

/// Reads up to `count` words, as far as the memory goes.
fn read_words(memory: &File, address: u64, count: usize) -> Vec<u64> {
    let mut words = vec![0; count];
    let bytes = memory.read_at(words.as_mut_bytes(), address).unwrap_or(0);
    words.truncate(bytes / size_of::<u64>());
    words
}
