//! The executable mappings of one process.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::address::{FileOffset, ModuleOffset, ProcessAddress};
use crate::elf::Image;

/// A range of executable memory. `M` is the caller's name for its module.
#[derive(Clone, Debug)]
pub struct Mapping<M> {
    pub start: ProcessAddress,
    pub end: ProcessAddress,
    pub file_offset: FileOffset,
    pub image: Option<Arc<Image>>,
    /// Whether no file is behind it, as with JIT code. Stacks cross such code by frame pointers. A
    /// mapping that has no `image` and is not anonymous is an unreadable file, and stacks stop
    /// there.
    pub anonymous: bool,
    pub module: M,
}

/// What remains of a mapping after later ones have replaced parts of it.
#[derive(Clone, Debug)]
pub(crate) struct Region<M> {
    start: ProcessAddress,
    end: ProcessAddress,
    /// The difference between an address and its offset in the module.
    bias: u64,
    pub image: Option<Arc<Image>>,
    pub anonymous: bool,
    pub module: M,
}

impl<M> Region<M> {
    pub fn contains(&self, address: ProcessAddress) -> bool {
        self.start <= address && address < self.end
    }

    pub fn offset(&self, address: ProcessAddress) -> ModuleOffset {
        ModuleOffset(address.0.wrapping_sub(self.bias))
    }
}

/// The executable mappings of one process. Clone it for a fork, and start a new one for an exec.
#[derive(Clone, Debug)]
pub struct AddressSpace<M> {
    /// The regions are sorted and disjoint.
    regions: Vec<Region<M>>,
    version: u64,
}

impl<M> Default for AddressSpace<M> {
    fn default() -> Self {
        Self {
            regions: Vec::new(),
            version: 0,
        }
    }
}

impl<M: Copy> AddressSpace<M> {
    pub fn new() -> Self {
        Self::default()
    }

    /// Spaces with the same version have the same mappings.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Adds a mapping in place of all that it overlaps. Returns the modules that this leaves
    /// without any mapping.
    pub fn map(&mut self, mapping: Mapping<M>) -> Vec<M>
    where
        M: PartialEq,
    {
        let Mapping {
            start,
            end,
            file_offset,
            image,
            anonymous,
            module,
        } = mapping;
        if start >= end {
            return Vec::new();
        }
        self.version = new_version();
        let offset = image
            .as_ref()
            .and_then(|image| image.mapping_offset(file_offset, end.0 - start.0));
        // A loader maps all of a file as code, and then unmaps the gaps between its segments unseen.
        let code_bytes =
            (image.as_ref().zip(offset)).and_then(|(image, offset)| image.code_bytes_from(offset));
        let new = Region {
            start,
            end: code_bytes.map_or(end, |it| end.min(start.saturating_add(it))),
            bias: (start.0).wrapping_sub(offset.map_or(file_offset.0, |it| it.0)),
            // The image says nothing about a part of the file that it does not load.
            image: image.filter(|_| offset.is_some()),
            anonymous,
            module,
        };
        let first = self.regions.partition_point(|old| old.end <= start);
        let after = self.regions.partition_point(|old| old.start < end);
        let overlapped = &self.regions[first..after];
        let head = overlapped.first().filter(|old| old.start < start);
        let head = head.map(|old| Region {
            end: start,
            ..old.clone()
        });
        let tail = overlapped.last().filter(|old| old.end > end);
        let tail = tail.map(|old| Region {
            start: end,
            ..old.clone()
        });
        let pieces = head.into_iter().chain([new]).chain(tail);
        let replaced = self.regions.splice(first..after, pieces);
        let mut gone: Vec<_> = replaced
            .map(|old| old.module)
            .filter(|it| *it != module)
            .collect();
        gone.retain(|module| self.regions.iter().all(|it| it.module != *module));
        gone
    }

    /// Removes the mappings whose ranges are not to be kept.
    pub fn retain(&mut self, mut is_kept: impl FnMut(Range<ProcessAddress>, M) -> bool) {
        self.version = new_version();
        (self.regions).retain(|it| is_kept(it.start..it.end, it.module));
    }

    pub fn mapping_count(&self) -> usize {
        self.regions.len()
    }

    /// Returns the module at `address`, and the offset in it. That is the ELF virtual address if
    /// there is an image, and otherwise the mapping's `file_offset` plus the distance from its
    /// start.
    pub fn locate(&self, address: ProcessAddress) -> Option<(M, ModuleOffset)> {
        self.region(address)
            .map(|region| (region.module, region.offset(address)))
    }

    /// Whether an image is mapped anywhere in `range`.
    pub fn has_image_in(&self, range: Range<ProcessAddress>) -> bool {
        let first = self.regions.partition_point(|it| it.end <= range.start);
        let mut overlapped = self.regions[first..]
            .iter()
            .take_while(|it| it.start < range.end);
        overlapped.any(|it| it.image.is_some())
    }

    pub(crate) fn images(&self) -> impl Iterator<Item = &Image> {
        self.regions.iter().filter_map(|it| it.image.as_deref())
    }

    pub(crate) fn region(&self, address: ProcessAddress) -> Option<&Region<M>> {
        let index = self.regions.partition_point(|region| region.end <= address);
        self.regions
            .get(index)
            .filter(|region| region.start <= address)
    }
}

fn new_version() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
