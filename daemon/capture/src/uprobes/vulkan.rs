//! Finds the present functions of a running program's Vulkan devices.
//!
//! The loader's data points to its instances, those to their drivers, and those to their devices,
//! each of which begins with its dispatch table. The layouts change from one release to the next, so
//! every pointer is tried. Instances and devices carry magic numbers, and a driver points back to
//! its instance.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use procfs::FromRead;
use procfs::process::{MMPermissions, MemoryMap, MemoryMaps};
use tracyd_program::ProcessAccess;
use tracyd_symbolize::ModuleOffset;
use zerocopy::IntoBytes;

use super::graphics::{Library, vulkan_present_slot};
use super::messages::Mapping;
use super::opener::{OpenFile, Opener};
use crate::input::mapped_code::MappedCode;
use crate::process::program::Program;

const INSTANCE_MAGIC: u64 = 0x10ad_ed01_0110_aded;
const DEVICE_MAGIC: u64 = 0x10ad_ed04_0410_aded;
/// An object shows what it is within this many words.
const HEAD_WORDS: usize = 4;
/// None of the objects is larger.
const OBJECT_BYTES: u64 = 16 << 10;
/// These bound the search in a program that forges such objects. Later devices are not found.
const MAX_DATA_BYTES: u64 = 256 << 10;
const MAX_OBJECTS: usize = 256;

/// Returns each present function, with the driver or the layer that it lies in.
pub fn present_functions(
    program: &Arc<Program>,
    opener: &Opener,
) -> io::Result<Vec<(OpenFile, ModuleOffset)>> {
    let mut text = Vec::new();
    program.open_proc("maps")?.read_to_end(&mut text)?;
    let maps = MemoryMaps::from_read(String::from_utf8_lossy(&text).as_bytes());
    let maps = maps.map_err(io::Error::other)?.0;
    let (memory, root) = (program.open_proc("mem")?, opener.root_of(program)?);
    let map_at = |address: u64| {
        let map = maps.get(maps.partition_point(|it| it.address.1 <= address));
        map.filter(|it| it.address.0 <= address)
    };
    let open_at = |address: u64| {
        let locate = || program.code.read().unwrap().locate_in_file(address);
        let (file, offset) = locate().or_else(|| {
            program.wait_for_mappings(tracyd_sys::now());
            locate()
        })?;
        let mapping = Mapping {
            program: program.clone(),
            root: Some(root.clone()),
            code: MappedCode::of(map_at(address)?)?,
            file,
        };
        Some(opener.open_mapped(&mapping).map(|file| (file, offset)))
    };
    let is_writable = |map: &MemoryMap| map.perms.contains(MMPermissions::WRITE);
    // A mapping of a device may act when it is read.
    let heap_at = |address: u64| map_at(address).filter(|it| is_writable(it) && it.inode == 0);
    let mut addresses = BTreeSet::new();
    let code = maps.iter().filter_map(MappedCode::of);
    for loader in code.filter(|it| Library::at(&it.path) == Some(Library::VulkanLoader)) {
        let is_data = |it: &&MemoryMap| {
            is_writable(it) && it.inode == loader.file.inode && it.address.0 >= loader.end
        };
        let Some((file, data)) = open_at(loader.start)
            .transpose()?
            .zip(maps.iter().find(is_data))
        else {
            continue;
        };
        let slot = vulkan_present_slot(&file.0.image);
        let slot = slot.ok_or_else(|| io::Error::other("its loader has an unknown form"))?;
        // Its zeroed variables go on in memory without a file.
        let end = heap_at(data.address.1).unwrap_or(data).address.1;
        addresses.extend(search_tables(&memory, data.address.0..end, slot, |it| {
            heap_at(it).is_some()
        }));
    }
    addresses.into_iter().filter_map(open_at).collect()
}

/// Returns the addresses in the slot at offset `slot` of every dispatch table. `data` is the
/// loader's writable memory, and `is_heap` tells whether an address may hold an object.
fn search_tables(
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
