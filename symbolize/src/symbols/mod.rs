//! From an offset to functions, files and lines.

mod budget;
mod demangle;
mod dwarf;
mod lines;
pub(crate) mod listing;
mod plt;
mod reader;
mod search;
mod split;
mod table;
mod units;

use std::cell::{OnceCell, RefCell};
use std::fmt::Display;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use object::elf;

use self::demangle::Demangler;
pub use self::demangle::demangle;
use self::dwarf::DebugInfo;
use self::plt::{Plt, Target};
use self::search::DebugFile;
pub use self::search::{DebugFileSource, Search, hex};
pub(crate) use self::table::SymbolTable;
use crate::address::ModuleOffset;
use crate::image::Limit;
use crate::{Error, Image, Result};

/// A damaged file can fail in a new way at every address.
const MAX_PROBLEMS: usize = 8;
const MINI_DEBUG_INFO: Limit = Limit::new("MiniDebugInfo", 128 << 20);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolved {
    /// The offset of the function that holds the address, or of the part of it that does.
    pub function_start: ModuleOffset,
    pub function_size: u64,
    /// Never empty. The innermost inlined function is first, and the real function last.
    pub frames: Vec<SourceFrame>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFrame {
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// The names of one image. Each source of names is read at first use, which can take seconds.
pub struct Symbols {
    image: Arc<Image>,
    search: Option<Search>,
    wants_lines: bool,
    debug_file: OnceCell<Option<DebugFile>>,
    debug_info: OnceCell<Option<DebugInfo>>,
    /// In the order of `Table::ALL`.
    tables: [OnceCell<SymbolTable>; Table::ALL.len()],
    plt_sections: OnceCell<Vec<Range<u64>>>,
    plt: OnceCell<Plt>,
    demangler: Demangler,
    problems: Problems,
}

#[derive(Clone, Copy)]
enum Table {
    Own,
    DebugFile,
    Dynamic,
    MiniDebugInfo,
}

impl Table {
    const ALL: [Self; 4] = [
        Self::Own,
        Self::DebugFile,
        Self::Dynamic,
        Self::MiniDebugInfo,
    ];
}

impl Symbols {
    /// Uses only what the image itself holds.
    pub fn new(image: &Arc<Image>) -> Self {
        Self {
            image: Arc::clone(image),
            search: None,
            wants_lines: true,
            debug_file: OnceCell::new(),
            debug_info: OnceCell::new(),
            tables: Default::default(),
            plt_sections: OnceCell::new(),
            plt: OnceCell::new(),
            demangler: Demangler::default(),
            problems: Problems::default(),
        }
    }

    pub fn with_search(image: &Arc<Image>, search: Search) -> Self {
        Self {
            search: Some(search),
            ..Self::new(image)
        }
    }

    /// Reads no DWARF and asks no server, and so is quick.
    pub fn without_lines(self) -> Self {
        Self {
            wants_lines: false,
            ..self
        }
    }

    /// Returns what is at `offset`, or `None` if the image has no name for it.
    pub fn resolve(&mut self, ModuleOffset(offset): ModuleOffset) -> Option<Resolved> {
        let (search, problems) = (self.search.as_ref(), &self.problems);
        if let Err(error) = self.image.sections() {
            problems.note(error);
        }
        if let Some(error) = self.image.build_id_problem() {
            problems.note(format_args!("its build id is not used: {error}"));
        }
        if let Some((stub, name)) = self.plt_stub(offset) {
            return Some(Resolved::new(stub, vec![SourceFrame::named(name)]));
        }
        let (range, name) = self.symbol(offset).unzip();
        let debug_info = self.debug_info().filter(|_| self.image.is_code(offset));
        let mut frames = debug_info.map_or_else(Vec::new, |it| {
            problems.or_note(it.frames(offset, name, search, problems))
        });
        if frames.is_empty() {
            frames.push(SourceFrame::named(self.demangler.demangle(name?)));
        }
        let range = range.or_else(|| self.image.function_range(offset));
        Some(Resolved::new(
            range.unwrap_or(offset..offset.saturating_add(1)),
            frames,
        ))
    }

    /// Why names or lines that the file seems to have were not used, so far. Each is listed once.
    pub fn problems(&mut self) -> &[String] {
        self.problems.0.get_mut()
    }

    fn debug_file(&self) -> Option<&DebugFile> {
        let search = self.search.as_ref().filter(|_| !self.image.has_dwarf())?;
        let find = || search.separate(&self.image, self.wants_lines, &self.problems);
        self.debug_file.get_or_init(find).as_ref()
    }

    fn debug_info(&self) -> Option<&DebugInfo> {
        (self.debug_info.get_or_init(|| self.load_debug_info())).as_ref()
    }

    fn load_debug_info(&self) -> Option<DebugInfo> {
        let (file, path) = match self.debug_file() {
            Some(file) => (&file.image, file.path.as_deref()),
            None => (&*self.image, None),
        };
        if !self.wants_lines || !file.has_dwarf() {
            return None;
        }
        let search = self.search.as_ref();
        let supplement = search.and_then(|it| it.supplement(file, path, &self.problems));
        (self.problems).or_note(DebugInfo::load(file, supplement.as_ref(), search).map(Some))
    }

    fn symbol(&self, offset: u64) -> Option<(Range<u64>, &[u8])> {
        let mut tables = Table::ALL.into_iter().zip(&self.tables);
        let found = tables.find_map(|(kind, table)| {
            let table = table.get_or_init(|| self.problems.or_note(self.load_table(kind)));
            table.find(&self.image, offset)
        });
        found.or_else(|| {
            let function = self.image.go_table()?.find(offset)?;
            Some((function.range, function.name))
        })
    }

    fn load_table(&self, table: Table) -> Result<SymbolTable> {
        let image = &*self.image;
        let room = || {
            self.search
                .as_ref()
                .map_or(u64::MAX, |it| it.source.memory_left() / 2)
        };
        let symtab = |file: Option<&Image>| match file {
            Some(file) => SymbolTable::load(image, file, elf::SHT_SYMTAB, room),
            None => Ok(SymbolTable::default()),
        };
        match table {
            Table::Own => symtab(Some(image)),
            Table::DebugFile => symtab(self.debug_file().map(|file| &file.image)),
            Table::Dynamic => SymbolTable::load(image, image, elf::SHT_DYNSYM, room),
            Table::MiniDebugInfo => symtab(mini_debug_info(image)?.as_ref()),
        }
    }

    fn plt_stub(&self, offset: u64) -> Option<(Range<u64>, String)> {
        let sections = self.plt_sections.get_or_init(|| plt::sections(&self.image));
        sections.iter().find(|section| section.contains(&offset))?;
        let plt = self
            .plt
            .get_or_init(|| self.problems.or_note(Plt::load(&self.image)));
        let (stub, target) = plt.find(offset)?;
        let name = match target {
            Target::Symbol(name) => name,
            Target::Resolver(address) => self.symbol(address)?.1,
        };
        Some((stub, demangle(name) + "@plt"))
    }
}

/// The ELF file in `.gnu_debugdata`, which holds the symbols that are not exported.
fn mini_debug_info(image: &Image) -> Result<Option<Image>> {
    let Some(section) = image.section(".gnu_debugdata") else {
        return Ok(None);
    };
    let packed = image.read_section(section, MINI_DEBUG_INFO)?;
    let kibibytes = (MINI_DEBUG_INFO.bytes >> 10) as u32;
    let mut bytes = Vec::new();
    lzma_rust2::XzReader::new_mem_limit(&packed[..], false, kibibytes)
        .take(MINI_DEBUG_INFO.bytes + 1)
        .read_to_end(&mut bytes)
        .map_err(|_| Error::Malformed(MINI_DEBUG_INFO.what))?;
    MINI_DEBUG_INFO.check(bytes.len() as u64)?;
    Image::from_bytes(bytes).map(Some)
}

#[derive(Default)]
struct Problems(RefCell<Vec<String>>);

impl Problems {
    fn or_note<T: Default>(&self, result: Result<T>) -> T {
        result
            .inspect_err(|error| self.note(error))
            .unwrap_or_default()
    }

    fn refuse(&self, file: &Path, reason: &Error) {
        self.note(format_args!("not using {}: {reason}", file.display()));
    }

    fn note(&self, problem: impl Display) {
        let (mut problems, text) = (self.0.borrow_mut(), problem.to_string());
        match problems.len() {
            _ if problems.contains(&text) => {}
            ..MAX_PROBLEMS => problems.push(text),
            MAX_PROBLEMS => problems.push("it has further problems, which are not listed".into()),
            _ => {}
        }
    }
}

impl Resolved {
    pub(crate) fn new(function: Range<u64>, frames: Vec<SourceFrame>) -> Self {
        let function_size = function.end.saturating_sub(function.start);
        Self {
            function_start: ModuleOffset(function.start),
            function_size,
            frames,
        }
    }
}

impl SourceFrame {
    pub(crate) fn named(function: impl Into<String>) -> Self {
        Self {
            function: function.into(),
            file: None,
            line: None,
        }
    }
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn the_last_problem_says_that_there_are_more() {
        let problems = Problems::default();
        (0..100).for_each(|number| problems.note(number));
        let problems = problems.0.into_inner();
        assert!(problems.len() == 9 && problems[8].contains("further problems"));
    }
}
