//! Looks an offset up in each of an image's sources of names.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::fs::Metadata;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use object::elf;

use super::cold_parts::ColdParts;
use super::demangle::{Demangler, demangle};
use super::dwarf::{DebugInfo, Symbol};
use super::inlined::InlinedCalls;
use super::merged::{self, Linker, MAX_ALIASES};
use super::namesakes::Namesakes;
use super::plt::{self, Plt, Target};
use super::problems::Problems;
use super::resolved::{Definition, FunctionCode, Resolved, SourceFrame};
use super::search::{DebugFile, Search};
use super::split_functions::SplitFunctions;
use super::suffix::{source_function, split_count};
use super::variables::Scopes;
use crate::address::ModuleOffset;
use crate::arch::{self, MachineCode};
use crate::cfi;
use crate::elf::{Image, RawSymbols};
use crate::error::{Error, Result};
use crate::limit::Limit;
use crate::runtimes::RUNTIMES;
use crate::symbol_table::SymbolTable;

/// This is unpacked in memory. A larger one is not read, and a notice says so.
const MAX_MINI_DEBUG_INFO: Limit = Limit::new("MiniDebugInfo", 128 << 20);

/// The names of one image. Each source of names is read at first use, which can take seconds.
pub struct Symbols {
    image: Arc<Image>,
    search: Option<Search>,
    wants_lines: bool,
    debug_file: OnceCell<Option<DebugFile>>,
    debug_info: OnceCell<Option<DebugInfo>>,
    /// These are in the order of `TableKind::ALL`.
    tables: [OnceCell<SymbolTable>; TableKind::ALL.len()],
    namesakes: [OnceCell<Namesakes>; TableKind::ALL.len()],
    plt: OnceCell<Plt>,
    cold_parts: OnceCell<ColdParts>,
    split_functions: OnceCell<SplitFunctions>,
    linker: OnceCell<Linker>,
    demangler: Demangler,
    problems: Problems,
}

/// One of the symbol tables that an image may have.
#[derive(Clone, Copy)]
pub(crate) enum TableKind {
    Own,
    DebugFile,
    Dynamic,
    MiniDebugInfo,
}

impl TableKind {
    pub const ALL: [Self; 4] = [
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
            namesakes: Default::default(),
            plt: OnceCell::new(),
            cold_parts: OnceCell::new(),
            split_functions: OnceCell::new(),
            linker: OnceCell::new(),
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
            let name = demangle(name) + "@plt";
            return Some(Resolved::new(stub, vec![SourceFrame::named(name)]));
        }
        let (range, name) = self.symbol(offset).unzip();
        let start = range.as_ref().map(|it| it.start);
        let definition = || self.definition(start?, name?);
        let symbol = start.zip(name).map(|(start, name)| Symbol {
            start,
            name,
            definition: &definition,
        });
        let symbol_at = |start| {
            self.callee(start)
                .filter(|_| self.merged_names(start).len() < 2)
        };
        let debug_info = self.debug_info().filter(|_| self.image.is_code(offset));
        let mut frames = debug_info.map_or_else(Vec::new, |it| {
            problems.or_note(it.frames(offset, symbol.as_ref(), &symbol_at, search, problems))
        });
        if frames.is_empty() {
            frames.push(SourceFrame {
                definition: definition(),
                ..SourceFrame::named(self.demangler.demangle(self.source_name(offset, name?)))
            });
        }
        if let Some(start) = start {
            let mut names = self.merged_names(start);
            if let Some(debug_info) = debug_info.filter(|_| self.linker() == Linker::Gold) {
                let declared = problems.or_note(debug_info.names_at(start, search));
                names = std::cmp::max_by_key(declared, names, Vec::len);
            }
            merged::rename(&mut frames, names);
        }
        let range = range.or_else(|| cfi::function_range(&self.image, offset));
        Some(Resolved::new(
            range.unwrap_or(offset..offset.saturating_add(1)),
            frames,
        ))
    }

    /// Returns the extent of the function at `offset` by the unwind tables, which code without a name has too.
    pub fn function_range(&self, ModuleOffset(offset): ModuleOffset) -> Option<Range<u64>> {
        cfi::function_range(&self.image, offset)
    }

    /// Returns the variables that are in scope at `offset`, for each function that
    /// [`resolve`](Self::resolve) gives.
    pub fn scopes(&mut self, offset: ModuleOffset) -> Option<Scopes> {
        self.resolve(offset)?;
        let file = self.debug_file().map_or(&*self.image, |it| &it.image);
        let symbol = self.symbol(offset.0).map(|(_, name)| name);
        (self.debug_info()?).scopes(file, offset.0, symbol, self.search.as_ref(), &self.problems)
    }

    /// Returns why names or lines that the file seems to have were not used so far. Each reason is
    /// listed once.
    pub fn problems(&mut self) -> &[String] {
        self.problems.0.get_mut()
    }

    /// Returns the machine code of a function, if the file has all of it.
    pub fn function_code(
        &self,
        ModuleOffset(start): ModuleOffset,
        size: u64,
    ) -> Option<FunctionCode> {
        let bytes = (self.image.is_code(start)).then(|| self.image.code(start, size))?;
        let mut offsets: Vec<_> = arch::instructions_and_targets(&bytes, start).collect();
        if self.debug_info().is_none() {
            offsets.retain(|&it| it == start || it.wrapping_sub(start) >= size);
        }
        offsets.sort_unstable();
        offsets.dedup();
        let offsets = offsets.into_iter().map(ModuleOffset).collect();
        (bytes.len() as u64 == size).then_some(FunctionCode { bytes, offsets })
    }

    /// Returns the metadata of the image's file, if it came from one.
    pub fn file_metadata(&self) -> Option<Metadata> {
        self.image.file_metadata()
    }

    pub(crate) fn image(&self) -> &Image {
        &self.image
    }

    /// Returns the code that the symbols name as cold parts of the function at `start`.
    pub(crate) fn cold_parts(&self, start: u64) -> &[Range<u64>] {
        let tables = TableKind::ALL.into_iter().map(|kind| self.raw_table(kind));
        let find = || ColdParts::find(&self.image, tables);
        self.cold_parts.get_or_init(find).of(start)
    }

    /// Returns the starts of the functions that the one at `start`, whose mangled name is `symbol`,
    /// may have been split from.
    pub(crate) fn possible_owners(&self, start: u64, symbol: &[u8]) -> Vec<u64> {
        if split_count(symbol) == 0 {
            return Vec::new();
        }
        let tables = TableKind::ALL.into_iter().map(|kind| self.raw_table(kind));
        let find = || SplitFunctions::find(&self.image, tables);
        self.split_functions.get_or_init(find).owners(start, symbol)
    }

    /// Counts the places where DWARF shows each function inlined whose name is `wanted`.
    pub(crate) fn inlined_calls(&self, wanted: &dyn Fn(&[u8]) -> bool) -> InlinedCalls {
        let (search, problems) = (self.search.as_ref(), &self.problems);
        let count = |it: &DebugInfo| it.inlined_calls(&self.image, wanted, search, problems);
        self.debug_info().map(count).unwrap_or_default()
    }

    /// Returns the mangled name of the function that a jump to `offset` calls, also through a stub.
    pub(crate) fn callee(&self, offset: u64) -> Option<&[u8]> {
        let function = || self.symbol(offset).filter(|(it, _)| it.start == offset);
        Some(self.plt_stub(offset).or_else(function)?.1)
    }

    /// Returns the mangled name of the function that the loader puts in `slot`.
    pub(crate) fn slot_callee(&self, slot: u64) -> Option<&[u8]> {
        self.name_of(self.plt().target(slot)?)
    }

    /// Returns the name of the function that a symbol is a copy or a part of.
    fn source_name<'a>(&self, offset: u64, symbol: &'a [u8]) -> &'a [u8] {
        // In Go, `main.cold` is a function.
        let is_go =
            (RUNTIMES.iter()).any(|it| it.is_goroutine_code(&self.image, ModuleOffset(offset)));
        if is_go {
            symbol
        } else {
            source_function(symbol)
        }
    }

    fn definition(&self, start: u64, symbol: &[u8]) -> Option<Definition> {
        let (kind, _) = self.table_with(start)?;
        let find = || Namesakes::find(&self.image, &self.raw_table(kind));
        self.namesakes[kind as usize]
            .get_or_init(find)
            .definition(start, symbol)
    }

    /// Returns the functions whose symbols share the code at `start`. There may be none for one.
    fn merged_names(&self, start: u64) -> Vec<String> {
        let aliases = self
            .table_with(start)
            .into_iter()
            .flat_map(|it| it.1.aliases(start));
        let aliases = Vec::from_iter(aliases.take(MAX_ALIASES));
        let names = self.linker().functions(&aliases);
        let names = names.map(|it| self.demangler.demangle(self.source_name(start, it)));
        BTreeSet::from_iter(names).into_iter().collect()
    }

    /// Returns the table in which [`symbol`](Self::symbol) has found the function at `start`.
    fn table_with(&self, start: u64) -> Option<(TableKind, &SymbolTable)> {
        let tables = TableKind::ALL.into_iter().zip(&self.tables);
        (tables.filter_map(|(kind, table)| Some((kind, table.get()?))))
            .find(|(_, table)| table.find(&self.image, start).is_some())
    }

    fn linker(&self) -> Linker {
        *self.linker.get_or_init(|| Linker::of(&self.image))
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

    /// Returns the extent and the mangled name of the function at `offset`.
    pub(crate) fn symbol(&self, offset: u64) -> Option<(Range<u64>, &[u8])> {
        let mut tables = TableKind::ALL.into_iter().zip(&self.tables);
        let found = tables.find_map(|(kind, table)| {
            let table = table.get_or_init(|| SymbolTable::new(&self.image, self.raw_table(kind)));
            table.find(&self.image, offset)
        });
        found.or_else(|| {
            let mut runtimes = RUNTIMES.iter();
            let (range, name) =
                runtimes.find_map(|it| it.function(&self.image, ModuleOffset(offset)))?;
            Some((range.start.0..range.end.0, name))
        })
    }

    /// Reads a table anew on each call, since few callers need more than its sorted form.
    pub(crate) fn raw_table(&self, table: TableKind) -> RawSymbols {
        self.problems.or_note(self.load_table(table))
    }

    fn load_table(&self, table: TableKind) -> Result<RawSymbols> {
        let image = &*self.image;
        let room = || {
            self.search
                .as_ref()
                .map_or(u64::MAX, |it| it.source.memory_left() / 2)
        };
        let symtab = |file: Option<&Image>| match file {
            Some(file) => RawSymbols::load(file, elf::SHT_SYMTAB, room),
            None => Ok(RawSymbols::default()),
        };
        match table {
            TableKind::Own => symtab(Some(image)),
            TableKind::DebugFile => symtab(self.debug_file().map(|file| &file.image)),
            TableKind::Dynamic => RawSymbols::load(image, elf::SHT_DYNSYM, room),
            TableKind::MiniDebugInfo => symtab(mini_debug_info(image)?.as_ref()),
        }
    }

    fn plt_stub(&self, offset: u64) -> Option<(Range<u64>, &[u8])> {
        plt::is_in_plt(&self.image, offset).then_some(())?;
        let (stub, target) = self.plt().find(offset)?;
        Some((stub, self.name_of(target)?))
    }

    fn plt(&self) -> &Plt {
        (self.plt).get_or_init(|| self.problems.or_note(Plt::load(&self.image)))
    }

    fn name_of<'a>(&'a self, target: Target<'a>) -> Option<&'a [u8]> {
        match target {
            Target::Symbol(name) => Some(name),
            Target::Resolver(address) => Some(self.symbol(address)?.1),
        }
    }
}

/// Returns the ELF file in `.gnu_debugdata`, which holds the symbols that are not exported.
fn mini_debug_info(image: &Image) -> Result<Option<Image>> {
    let Some(section) = image.section(".gnu_debugdata") else {
        return Ok(None);
    };
    let packed = image.read_section(section, MAX_MINI_DEBUG_INFO)?;
    let kibibytes = (MAX_MINI_DEBUG_INFO.bytes >> 10) as u32;
    let mut bytes = Vec::new();
    lzma_rust2::XzReader::new_mem_limit(&packed[..], false, kibibytes)
        .take(MAX_MINI_DEBUG_INFO.bytes + 1)
        .read_to_end(&mut bytes)
        .map_err(|_| Error::Malformed(MAX_MINI_DEBUG_INFO.what))?;
    MAX_MINI_DEBUG_INFO.check(bytes.len() as u64)?;
    Image::from_bytes(bytes).map(Some)
}
