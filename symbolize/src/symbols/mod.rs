//! From an offset to functions, files and lines.

mod demangle;
mod dwarf;
pub(crate) mod listing;
mod plt;
mod table;

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::sync::Arc;

use object::elf;

use self::demangle::demangle;
use self::dwarf::DebugInfo;
use self::plt::{Plt, Target};
use self::table::SymbolTable;
use crate::{Error, Image, Result};

/// A damaged file can fail in a new way at every address.
const MAX_PROBLEMS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolved {
    /// The offset of the function that holds the address, or of the part of it that does.
    pub function_start: u64,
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
    debug_info: OnceCell<Option<DebugInfo>>,
    symtab: OnceCell<SymbolTable>,
    dynsym: OnceCell<SymbolTable>,
    plt_sections: OnceCell<Vec<Range<u64>>>,
    plt: OnceCell<Plt>,
    problems: RefCell<Vec<String>>,
}

impl Symbols {
    pub fn new(image: &Arc<Image>) -> Self {
        Self {
            image: Arc::clone(image),
            debug_info: OnceCell::new(),
            symtab: OnceCell::new(),
            dynsym: OnceCell::new(),
            plt_sections: OnceCell::new(),
            plt: OnceCell::new(),
            problems: RefCell::default(),
        }
    }

    /// What is at an ELF virtual address, or `None` if the image has no name for it.
    pub fn resolve(&mut self, offset: u64) -> Option<Resolved> {
        if let Err(error) = self.image.sections() {
            self.note(error);
        }
        if let Some((stub, name)) = self.plt_stub(offset) {
            return Some(Resolved::new(stub, vec![SourceFrame::named(name)]));
        }
        let (range, name) = self.symbol(offset).unzip();
        let debug_info = self
            .debug_info
            .get_or_init(|| self.or_note(DebugInfo::load(&self.image)));
        // The debug information of discarded functions claims addresses from zero up.
        let debug_info = debug_info.as_ref().filter(|_| self.image.is_code(offset));
        let mut frames =
            debug_info.map_or_else(Vec::new, |it| self.or_note(it.frames(offset, name)));
        if frames.is_empty() {
            frames.push(SourceFrame::named(demangle(name?)));
        }
        let range = range.or_else(|| self.image.function_range(offset));
        Some(Resolved::new(
            range.unwrap_or(offset..offset.saturating_add(1)),
            frames,
        ))
    }

    /// Why names or lines that the file seems to have were not used, so far. Each is listed once.
    pub fn problems(&mut self) -> &[String] {
        self.problems.get_mut()
    }

    fn symbol(&self, offset: u64) -> Option<(Range<u64>, &[u8])> {
        let tables = [
            (&self.symtab, elf::SHT_SYMTAB),
            (&self.dynsym, elf::SHT_DYNSYM),
        ];
        tables.into_iter().find_map(|(table, kind)| {
            let table = table.get_or_init(|| self.or_note(SymbolTable::load(&self.image, kind)));
            table.find(&self.image, offset)
        })
    }

    fn plt_stub(&self, offset: u64) -> Option<(Range<u64>, String)> {
        let sections = self.plt_sections.get_or_init(|| plt::sections(&self.image));
        sections.iter().find(|section| section.contains(&offset))?;
        let plt = self
            .plt
            .get_or_init(|| self.or_note(Plt::load(&self.image)));
        let (stub, target) = plt.find(offset)?;
        let name = match target {
            Target::Symbol(name) => name,
            Target::Resolver(address) => self.symbol(address)?.1,
        };
        Some((stub, demangle(name) + "@plt"))
    }

    fn or_note<T: Default>(&self, result: Result<T>) -> T {
        result
            .inspect_err(|error| self.note(error))
            .unwrap_or_default()
    }

    fn note(&self, error: &Error) {
        let (mut problems, text) = (self.problems.borrow_mut(), error.to_string());
        if problems.len() < MAX_PROBLEMS && !problems.contains(&text) {
            problems.push(text);
        }
    }
}

impl Resolved {
    fn new(function: Range<u64>, frames: Vec<SourceFrame>) -> Self {
        let function_size = function.end.saturating_sub(function.start);
        Self {
            function_start: function.start,
            function_size,
            frames,
        }
    }
}

impl SourceFrame {
    fn named(function: String) -> Self {
        Self {
            function,
            file: None,
            line: None,
        }
    }
}
