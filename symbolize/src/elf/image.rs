//! One ELF or PE file. Its identity and layout are read at once, and all else at first use.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};

use super::build_id;
use super::pe_headers::PeHeaders;
use super::sections::{Section, Sections};
use super::source::{Source, records, string_at};
use super::type_map::TypeMap;
use crate::address::{FileOffset, ModuleOffset};
use crate::arch::{self, MachineCode};
use crate::error::{Error, Result};
use crate::limit::Limit;

/// These are searched on the capture path. An image with more is taken to have none.
const MAX_DYNAMIC_NAMES: Limit = Limit::new("symbols", 16 << 20);
const FILE_HEADER: Limit = Limit::new("ELF header", 64);
/// The kernel refuses to run a program with more, and such a file is not opened.
const MAX_PROGRAM_HEADERS: Limit = Limit::new("program headers", 64 << 10);
/// This bounds one read of machine code. A larger read gives no bytes.
const MAX_CODE: Limit = Limit::new("code", 16 << 20);
/// The kernel refuses to run a program with a longer path, and such a file has no interpreter.
const MAX_INTERPRETER: Limit = Limit::new("path of the interpreter", 4096);
/// A checksum reads the whole file. A larger file is not used, with a notice.
const MAX_CHECKSUMMED: Limit = Limit::new("a debug file without a build id", 4 << 30);

/// The header of an embedded file is looked for this far before its code, with one read for each
/// page. Code that lies further from it counts as generated.
const MAX_EMBEDDED_DISTANCE: u64 = 128 << 20;
/// The search ends after this many headers of other files, since each takes several reads.
const MAX_EMBEDDED_HEADERS: usize = 8;
const PAGE: u64 = 4096;

/// A part of the file that the loader maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub file_offset: FileOffset,
    pub module_offset: ModuleOffset,
    /// The number of bytes that it takes in the file.
    pub size: u64,
    pub executable: bool,
}

impl Segment {
    fn new(header: &ProgramHeader64<LE>) -> Self {
        Self {
            file_offset: FileOffset(header.p_offset.get(LE)),
            module_offset: ModuleOffset(header.p_vaddr.get(LE)),
            size: header.p_filesz.get(LE),
            executable: header.p_flags.get(LE) & elf::PF_X != 0,
        }
    }
}

enum Headers {
    Elf(FileHeader64<LE>),
    Pe(PeHeaders),
}

/// An open ELF or PE file: a program, a library, a debug file or the vDSO.
pub struct Image {
    id: u64,
    source: Source,
    /// Where the image begins in the file that is mapped. Its own file offsets count from there.
    start: FileOffset,
    headers: Headers,
    segments: Vec<Segment>,
    /// The offsets that hold code. A debug file knows them without holding any.
    code: Vec<Range<u64>>,
    /// This is an error if a limit may hide the build id.
    build_id: Result<Option<Vec<u8>>>,
    eh_frame_hdr: Option<Segment>,
    interpreter: Option<Segment>,
    sections: OnceLock<Result<Sections>>,
    derived: TypeMap,
}

/// Something that is read from an image at first use and kept with it, such as its unwind tables.
pub(crate) trait Derived: Send + Sync + 'static {
    fn read(image: &Image) -> Self;
}

impl Image {
    /// Reads the headers only, and keeps the file for the rest.
    pub fn open(file: impl Into<Arc<File>>) -> Result<Self> {
        Self::open_at(file.into(), FileOffset(0))
    }

    /// Opens the image that begins at `start` of another file, such as an archive.
    pub fn open_at(file: Arc<File>, start: FileOffset) -> Result<Self> {
        let image = Self::new(Source::of_file(file, start)?)?;
        Ok(Self { start, ..image })
    }

    /// Returns the start of the ELF file inside `file` whose code is in `size` bytes at `offset`.
    /// It begins at a page, or else it could not be mapped.
    pub fn find_embedded(file: &Arc<File>, offset: FileOffset, size: u64) -> Option<FileOffset> {
        let lowest = offset.0.saturating_sub(MAX_EMBEDDED_DISTANCE);
        let has_magic = |start: &FileOffset| {
            let mut magic = [0; 4];
            file.read_exact_at(&mut magic, start.0).is_ok() && magic == elf::ELFMAG
        };
        let has_code = |start: &FileOffset| {
            Self::open_at(file.clone(), *start).is_ok_and(|it| it.has_code_in(offset, size))
        };
        let pages = (lowest / PAGE..=offset.0 / PAGE).rev();
        let headers = pages.map(|it| FileOffset(it * PAGE)).filter(has_magic);
        headers.take(MAX_EMBEDDED_HEADERS).find(has_code)
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::new(Source::Bytes(bytes.into(), None))
    }

    /// Returns the file that the image keeps open, if any, and its size.
    pub fn file(&self) -> Option<(&Arc<File>, u64)> {
        match &self.source {
            Source::File { file, size, .. } => Some((file, *size)),
            Source::Bytes(..) => None,
        }
    }

    /// Gives up the file for a copy in memory, if that can be made by `deadline`. Returns the copy,
    /// which lasts as long as the image.
    pub fn copy_file(&mut self, deadline: Instant) -> Result<Weak<Vec<u8>>> {
        let bytes = Arc::new(self.source.read_whole(deadline)?);
        self.source = Source::Bytes(bytes.clone(), self.file_metadata());
        Ok(Arc::downgrade(&bytes))
    }

    fn new(source: Source) -> Result<Self> {
        let start = source.read(
            FileOffset(0),
            source.size().min(FILE_HEADER.bytes),
            FILE_HEADER,
        )?;
        if !start.starts_with(&elf::ELFMAG) {
            return Self::of_pe(source);
        }
        let header: FileHeader64<LE> = *records(&start)
            .first()
            .ok_or(Error::Truncated(FILE_HEADER.what))?;
        if header.e_ident.class != elf::ELFCLASS64
            || header.e_ident.data != elf::ELFDATA2LSB
            || header.e_machine.get(LE) != arch::MACHINE
        {
            return Err(Error::OtherMachine);
        }
        let (offset, count) = (FileOffset(header.e_phoff.get(LE)), header.e_phnum.get(LE));
        let programs: Vec<ProgramHeader64<LE>> =
            source.read_array(offset, count.into(), MAX_PROGRAM_HEADERS)?;
        let of_type = |kind| programs.iter().filter(move |it| it.p_type.get(LE) == kind);
        Ok(Self {
            segments: of_type(elf::PT_LOAD).map(Segment::new).collect(),
            code: of_type(elf::PT_LOAD)
                .filter(|it| Segment::new(it).executable)
                .map(|it| (it.p_vaddr.get(LE), it.p_memsz.get(LE)))
                .map(|(start, size)| start..start.saturating_add(size))
                .collect(),
            build_id: build_id::in_segments(&source, of_type(elf::PT_NOTE)),
            eh_frame_hdr: of_type(elf::PT_GNU_EH_FRAME).next().map(Segment::new),
            interpreter: of_type(elf::PT_INTERP).next().map(Segment::new),
            ..Self::with_headers(source, Headers::Elf(header))
        })
    }

    fn of_pe(source: Source) -> Result<Self> {
        let headers = PeHeaders::read(&source)?;
        let of_headers = Segment {
            file_offset: FileOffset(0),
            module_offset: ModuleOffset(headers.base),
            size: headers.size,
            executable: false,
        };
        let of_sections = headers.sections.iter().map(|it| Segment {
            file_offset: it.offset,
            module_offset: ModuleOffset(it.address),
            size: it.size,
            executable: it.executable,
        });
        Ok(Self {
            segments: [of_headers].into_iter().chain(of_sections).collect(),
            code: (headers.sections.iter().filter(|it| it.executable))
                .map(|it| it.address..it.address + it.size)
                .collect(),
            build_id: Ok(headers.build_id(&source)),
            ..Self::with_headers(source, Headers::Pe(headers))
        })
    }

    fn with_headers(source: Source, headers: Headers) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);

        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            source,
            start: FileOffset(0),
            headers,
            segments: Vec::new(),
            code: Vec::new(),
            build_id: Ok(None),
            eh_frame_hdr: None,
            interpreter: None,
            sections: OnceLock::new(),
            derived: TypeMap::default(),
        }
    }

    pub fn is_pe(&self) -> bool {
        self.pe().is_some()
    }

    pub(crate) fn pe(&self) -> Option<&PeHeaders> {
        match &self.headers {
            Headers::Elf(_) => None,
            Headers::Pe(headers) => Some(headers),
        }
    }

    /// Returns a number that is never zero and that no other `Image` has. A build id can be shared.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.build_id.as_ref().ok()?.as_deref()
    }

    pub(crate) fn build_id_problem(&self) -> Option<&Error> {
        self.build_id.as_ref().err()
    }

    /// Returns the build id of a debug file, whose program headers may be missing or out of date.
    pub fn stated_build_id(&self) -> Option<Vec<u8>> {
        let section = self.section(".note.gnu.build-id");
        let notes = section.and_then(|it| self.read_section(it, build_id::MAX_NOTES).ok());
        let stated = notes.and_then(|bytes| build_id::in_notes(&bytes, 4).ok()?);
        stated.or_else(|| self.build_id().map(Vec::from))
    }

    /// Returns the checksum of the whole file, as a debug link states it.
    pub(crate) fn checksum(&self) -> Result<u32> {
        MAX_CHECKSUMMED.check(self.source.size())?;
        let mut file = self
            .source
            .part(FileOffset(0), self.source.size(), MAX_CHECKSUMMED)?;
        let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), vec![0; 256 << 10]);
        while let length @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..length]);
        }
        Ok(hasher.finalize())
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// Returns the distance from `offset` to the end of the last page of an ELF file's code, if that lies ahead.
    pub(crate) fn code_bytes_from(&self, offset: ModuleOffset) -> Option<u64> {
        let code = self
            .segments
            .iter()
            .filter(|it| it.executable && !self.is_pe());
        let end = code
            .map(|it| it.module_offset.0.saturating_add(it.size))
            .max()?;
        (end.checked_next_multiple_of(PAGE)?.checked_sub(offset.0)).filter(|&it| it > 0)
    }

    /// Returns the path of the dynamic loader that the program asks for.
    pub fn interpreter(&self) -> Option<PathBuf> {
        let segment = self.interpreter?;
        let bytes = (self.source).read(segment.file_offset, segment.size, MAX_INTERPRETER);
        let bytes = bytes.ok()?;
        let path = string_at(&bytes, 0, bytes.len());
        (!path.is_empty()).then(|| OsStr::from_bytes(path).into())
    }

    /// Returns where a byte of the file is loaded, if it is in an executable segment.
    pub fn module_offset(&self, offset: FileOffset) -> Option<ModuleOffset> {
        let mut executable = self.segments.iter().filter(|it| it.executable);
        executable.find_map(|segment| {
            let skipped = offset.bytes_after(segment.file_offset)?;
            (skipped < segment.size).then(|| segment.module_offset.wrapping_add(skipped))
        })
    }

    /// Returns where the file holds the byte that is loaded at `offset`.
    pub(crate) fn file_offset(&self, offset: ModuleOffset) -> Option<FileOffset> {
        let (segment, skipped) = self.segment_at(offset)?;
        Some(segment.file_offset.saturating_add(skipped))
    }

    /// Whether a mapping of `size` bytes from `file_offset` holds any of the image's code.
    pub fn has_code_in(&self, file_offset: FileOffset, size: u64) -> bool {
        (self.mapped_segment(file_offset, size)).is_some_and(|(it, _)| it.executable)
    }

    /// Returns where in the module a mapping of `size` bytes of code from `file_offset` begins.
    pub(crate) fn mapping_offset(
        &self,
        file_offset: FileOffset,
        size: u64,
    ) -> Option<ModuleOffset> {
        let (segment, distance) = self.mapped_segment(file_offset, size)?;
        Some(segment.module_offset.wrapping_add(distance))
    }

    /// Returns the segment that such a mapping is of, and how far into it the mapping begins.
    ///
    /// lld and mold do not pad the file, so the first page of code also holds the end of the
    /// read-only data, which is loaded at another address. The offset alone does not tell.
    fn mapped_segment(&self, file_offset: FileOffset, size: u64) -> Option<(&Segment, u64)> {
        let file_offset = FileOffset(file_offset.bytes_after(self.start)?);
        let overlap = |segment: &Segment| {
            let end = segment.file_offset.saturating_add(segment.size);
            let end = end.min(file_offset.saturating_add(size));
            end.bytes_after(segment.file_offset.max(file_offset))
                .unwrap_or(0)
        };
        let segment = (self.segments.iter())
            .filter(|segment| overlap(segment) > 0)
            .max_by_key(|it| (it.executable, it.file_offset >= file_offset, overlap(it)))?;
        Some((segment, file_offset.0.wrapping_sub(segment.file_offset.0)))
    }

    /// Returns the segment that holds `offset`, and how far into it that is.
    fn segment_at(&self, offset: ModuleOffset) -> Option<(&Segment, u64)> {
        self.segments.iter().find_map(|segment| {
            let skipped = offset.bytes_after(segment.module_offset)?;
            (skipped < segment.size).then_some((segment, skipped))
        })
    }

    /// Reads `size` bytes at an ELF virtual address, or fewer where the segment ends.
    pub(crate) fn read_loaded(&self, address: u64, size: u64, limit: Limit) -> Result<Vec<u8>> {
        let (segment, skipped) = self
            .segment_at(ModuleOffset(address))
            .ok_or(Error::Malformed(limit.what))?;
        let offset = segment.file_offset.saturating_add(skipped);
        self.source
            .read(offset, size.min(segment.size - skipped), limit)
    }

    pub(crate) fn read_file(&self, offset: FileOffset, size: u64, limit: Limit) -> Result<Vec<u8>> {
        self.source.read(offset, size, limit)
    }

    /// Whether `bytes` may be a copy of the file from `offset`, which may be patched or unfinished.
    pub fn may_be_copied_to(&self, offset: FileOffset, bytes: &[u8]) -> bool {
        (self.source.read(offset, bytes.len() as u64, MAX_CODE)).is_ok_and(|original| {
            let written = || bytes.iter().zip(&original).filter(|it| *it.0 != 0);
            2 * written().filter(|it| it.0 == it.1).count() >= written().count()
        })
    }

    pub(crate) fn file_metadata(&self) -> Option<std::fs::Metadata> {
        match &self.source {
            Source::File { file, .. } => file.metadata().ok(),
            Source::Bytes(_, metadata) => metadata.clone(),
        }
    }

    pub(crate) fn eh_frame_hdr(&self) -> Option<Segment> {
        self.eh_frame_hdr
    }

    /// Returns the image's `T`, which is read on the first call and shared by all threads.
    pub(crate) fn derived<T: Derived>(&self) -> &T {
        self.derived.get_or_init(|| T::read(self))
    }

    /// Returns the image's `T` if [`derived`](Self::derived) has read it.
    pub(crate) fn derived_if_read<T: Derived>(&self) -> Option<&T> {
        self.derived.get()
    }

    /// False for a shared library, whose dynamic symbols say much of what it holds.
    pub(crate) fn may_be_program(&self) -> bool {
        !self.is_pe() && (self.section(".interp").is_some() || self.section(".dynstr").is_none())
    }

    /// Whether the names of the image's dynamic symbols contain these bytes.
    pub(crate) fn has_dynamic_name(&self, part: &[u8]) -> bool {
        let names = self.section(".dynstr");
        let names = names.and_then(|it| self.read_section(it, MAX_DYNAMIC_NAMES).ok());
        names.is_some_and(|names| memchr::memmem::find(&names, part).is_some())
    }

    pub(crate) fn has_dwarf(&self) -> bool {
        self.section(".debug_info").is_some()
    }

    pub(crate) fn sections(&self) -> std::result::Result<&Sections, &Error> {
        let load = || match &self.headers {
            Headers::Elf(header) => Sections::load(&self.source, header),
            Headers::Pe(headers) => Ok(Sections::of_pe(&self.source, headers)),
        };
        self.sections.get_or_init(load).as_ref()
    }

    pub(crate) fn section(&self, name: &str) -> Option<&Section> {
        self.sections().ok()?.named(name)
    }

    /// Returns a section's contents, decompressed.
    pub(crate) fn read_section(&self, section: &Section, limit: Limit) -> Result<Vec<u8>> {
        section.read(&self.source, limit)
    }

    pub(crate) fn unpacked_size(&self, section: &Section, limit: Limit) -> Result<u64> {
        Ok(section.compression(&self.source, limit)?.1)
    }

    /// Reads a section into a buffer of its [unpacked size](Self::unpacked_size).
    pub(crate) fn read_section_into(
        &self,
        section: &Section,
        contents: &mut [u8],
        limit: Limit,
    ) -> Result<()> {
        section.read_into(&self.source, contents, limit)
    }
}

impl MachineCode for Image {
    fn is_code(&self, address: u64) -> bool {
        self.code.iter().any(|it| it.contains(&address))
    }

    fn code(&self, address: u64, size: u64) -> Vec<u8> {
        self.read_loaded(address, size, MAX_CODE)
            .unwrap_or_default()
    }

    fn code_before(&self, address: u64, size: u64) -> Vec<u8> {
        let Some((segment, _)) = self.segment_at(ModuleOffset(address).wrapping_sub(1)) else {
            return Vec::new();
        };
        let start = address.saturating_sub(size).max(segment.module_offset.0);
        self.code(start, address.saturating_sub(start))
    }

    fn entry_point(&self) -> u64 {
        match &self.headers {
            Headers::Elf(header) => header.e_entry.get(LE),
            // A PE image's entry point is called like any function.
            Headers::Pe(_) => 0,
        }
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image")
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}
