//! Finds the interpreters that an image holds.

use std::ops::Range;

use super::language::{Build, Language};
use super::own_code::own_code;
use crate::arch::MachineCode;
use crate::elf::{Derived, Image};
use crate::runtimes::languages;

/// An image is searched in pieces of this size, and no further than the limit. An interpreter that
/// only shows beyond that is not found.
const PIECE_BYTES: u64 = 1 << 20;
const MAX_SEARCHED_BYTES: u64 = 512 << 20;
/// Pieces overlap by this much, so nothing shorter is missed between two.
const OVERLAP_BYTES: u64 = 64;

/// An interpreter in an image.
pub struct Interpreter {
    pub(super) language: &'static dyn Language,
    pub(super) build: Build,
    /// Its code as the image's symbols show it, in sorted ranges.
    own_code: Vec<Range<u64>>,
}

impl Interpreter {
    /// The name of its language.
    pub fn language(&self) -> &'static str {
        self.language.name()
    }

    /// Its language's bit in the set that the readers take.
    pub fn language_bit(&self) -> u32 {
        self.language.id()
    }

    /// Returns its version, if that is one whose frames cannot be read.
    pub fn unsupported_version(&self) -> Option<String> {
        (!self.build.is_supported).then(|| match self.build.version {
            Some([major, minor, patch]) => format!("{major}.{minor}.{patch}"),
            None => "of an earlier version".into(),
        })
    }

    pub(super) fn is_dispatch_loop(&self, offset: u64) -> bool {
        (self.build.dispatch_loop.iter()).any(|it| it.contains(&offset))
    }

    /// Whether the code at `offset` is the interpreter's, and not that of a program around it.
    pub(super) fn owns(&self, file_name: &str, offset: u64) -> bool {
        let index = self.own_code.partition_point(|it| it.end <= offset);
        self.language.is_own_file(file_name)
            || self.is_dispatch_loop(offset)
            || (self.own_code.get(index)).is_some_and(|it| it.contains(&offset))
    }
}

impl Derived for Vec<Interpreter> {
    fn read(image: &Image) -> Self {
        let found = languages().filter_map(|language| {
            Some(Interpreter {
                build: language.recognize(image)?,
                own_code: own_code(image, language),
                language,
            })
        });
        found.collect()
    }
}

/// Returns the interpreters in an image. The first call may read much of a large program.
pub fn interpreters(image: &Image) -> &[Interpreter] {
    image.derived::<Vec<Interpreter>>()
}

/// Yields the pieces of a section with their addresses, or those of the whole image if it has none.
pub(crate) fn search_image<'a>(
    image: &'a Image,
    section: &str,
) -> impl Iterator<Item = (u64, Vec<u8>)> + 'a {
    let ranges: Vec<Range<u64>> = match image.section(section) {
        Some(section) => vec![section.addresses()],
        None => (image.segments().iter())
            .map(|it| it.module_offset.0..it.module_offset.0.saturating_add(it.size))
            .collect(),
    };
    let starts = ranges.into_iter().flat_map(|range| {
        let size = move |start: u64| (range.end - start).min(PIECE_BYTES + OVERLAP_BYTES);
        (range.step_by(PIECE_BYTES as usize)).map(move |start| (start, size(start)))
    });
    (starts.take((MAX_SEARCHED_BYTES / PIECE_BYTES) as usize))
        .map(|(start, size)| (start, image.code(start, size)))
}

/// Yields the addresses at which the image's constants have this text.
pub(crate) fn constants<'a>(image: &'a Image, text: &'a [u8]) -> impl Iterator<Item = u64> + 'a {
    search_image(image, ".rodata").flat_map(move |(start, bytes)| {
        let found = memchr::memmem::find_iter(&bytes, text).map(|it| it as u64);
        Vec::from_iter(
            found
                .filter(|&it| it < PIECE_BYTES)
                .map(|it| start.wrapping_add(it)),
        )
    })
}
