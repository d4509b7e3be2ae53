//! Finds the file whose code a program has copied into other memory, at the code's own address.
//!
//! Servers do that to run from huge pages. Wine does it for each section of a PE image that does
//! not begin at a page of the file. The file's other parts stay mapped around the copy, and show
//! where the file is loaded.

use std::io;
use std::os::unix::fs::FileExt;

use foldhash::HashMap;
use tracyd_broker::Broker;
use tracyd_recording::Time;
use tracyd_symbolize::{FileOffset, Image, Segment};
use tracyd_sys::procfs::ProcResource;

use super::mapped_file::list_file_mappings;
use crate::input::mapped_code::{FileId, MappedCode};

/// This many mappings on each side of a copy are tried. The nearest may be another copy, of data.
const NEIGHBOURS: usize = 2;

/// The mappings of files that a process had at one time.
#[derive(Default)]
pub struct MappedFiles {
    read_at: Time,
    /// These are in the order of their addresses.
    mappings: Vec<MappedCode>,
    layouts: HashMap<FileId, Option<Layout>>,
}

/// How an image is loaded.
pub struct Layout {
    segments: Vec<Segment>,
    is_pe: bool,
}

/// A file whose code belongs where a copy is.
pub struct Original {
    /// A mapping through which the file can be opened.
    pub neighbour: MappedCode,
    /// The mappings of the file that the copy stands for.
    pub parts: Vec<MappedCode>,
}

impl MappedFiles {
    /// Reads the mappings anew, unless they were read after `time`. Returns false if the process has
    /// gone.
    pub fn update(&mut self, broker: &dyn Broker, pid: u32, time: Time) -> bool {
        if self.read_at <= time {
            *self = Self {
                read_at: tracyd_sys::now(),
                mappings: list_file_mappings(broker, pid).unwrap_or_default(),
                layouts: HashMap::default(),
            };
            self.mappings.retain(|it| it.is_private);
        }
        !self.mappings.is_empty()
    }

    /// Lists the ways in which a neighbouring file would have its code in `copy`.
    pub fn originals(
        &mut self,
        copy: &MappedCode,
        read_layout: impl Fn(&MappedCode) -> Option<Layout>,
    ) -> Vec<Original> {
        let index = self.mappings.partition_point(|it| it.start < copy.start);
        let (below, above) = self.mappings.split_at(index);
        let is_other = |it: &&MappedCode| it.file != copy.file;
        let neighbours = (below.iter().rev().filter(is_other).take(NEIGHBOURS))
            .chain(above.iter().filter(is_other).take(NEIGHBOURS));
        let mut originals = Vec::new();
        for neighbour in neighbours {
            let layout =
                (self.layouts.entry(neighbour.file)).or_insert_with(|| read_layout(neighbour));
            let Some(layout) = layout else { continue };
            let of_file = || self.mappings.iter().filter(|it| it.file == neighbour.file);
            for bias in layout.biases(neighbour) {
                let mut parts = layout.code_in(copy, neighbour, bias);
                // The file itself may have been mapped there since the record of `copy`.
                parts
                    .retain(|part| !of_file().any(|it| it.start < part.end && part.start < it.end));
                let agrees = |mapping| layout.biases(mapping).any(|it| it == bias);
                if !parts.is_empty() && of_file().filter(|it| it.is_executable).all(agrees) {
                    let neighbour = neighbour.clone();
                    originals.push(Original { neighbour, parts });
                }
            }
        }
        originals
    }
}

impl Layout {
    /// Real files have a few segments or some dozen sections. Later ones are not looked at, since
    /// the search takes a step for each pair of them.
    const MAX_SEGMENTS: usize = 96;

    pub fn of(image: &Image) -> Self {
        Self {
            segments: Vec::from_iter(image.segments().iter().copied().take(Self::MAX_SEGMENTS)),
            is_pe: image.is_pe(),
        }
    }

    /// Returns what may have been added to the image's offsets, if `mapping` is a part of it. One
    /// page of a file can belong to several segments.
    fn biases(&self, mapping: &MappedCode) -> impl Iterator<Item = u64> {
        let page = procfs::page_size();
        self.segments.iter().filter_map(move |segment| {
            let (first, offset) = (segment.file_offset.0, mapping.file_offset);
            let pages = first - first % page..first.saturating_add(segment.size);
            let loaded = segment
                .module_offset
                .wrapping_add(offset.wrapping_sub(first));
            let bias = mapping.start.wrapping_sub(loaded.0);
            // Wine makes the headers executable while it loads an image.
            let may_be_of_it = segment.executable || !mapping.is_executable || self.is_pe;
            (may_be_of_it && pages.contains(&offset) && bias.is_multiple_of(page)).then_some(bias)
        })
    }

    fn code_in(&self, copy: &MappedCode, file: &MappedCode, bias: u64) -> Vec<MappedCode> {
        let part = |segment: &Segment| {
            let loaded = bias.wrapping_add(segment.module_offset.0);
            let (start, end) = (loaded.max(copy.start), loaded.checked_add(segment.size)?);
            (start < end.min(copy.end)).then(|| MappedCode {
                start,
                end: end.min(copy.end),
                file_offset: segment.file_offset.saturating_add(start - loaded).0,
                ..file.clone()
            })
        };
        let code = self.segments.iter().filter(|it| it.executable);
        code.filter_map(part).collect()
    }
}

impl Original {
    /// Whether the process has put other code in the place of the file's. Only Wine writes to the
    /// place of a PE image's code, which a game's own protection may then decrypt.
    pub fn is_replaced(&self, image: &Image, broker: &dyn Broker, pid: u32) -> bool {
        let differs = |part: &MappedCode| -> io::Result<bool> {
            let mut bytes = vec![0; part.size().min(procfs::page_size()) as usize];
            let memory = broker.open(pid, &ProcResource::Proc("mem".into()))?;
            memory.read_exact_at(&mut bytes, part.start)?;
            Ok(!image.may_be_copied_to(FileOffset(part.file_offset), &bytes))
        };
        !image.is_pe() && self.parts.iter().any(|it| differs(it).unwrap_or(false))
    }
}
