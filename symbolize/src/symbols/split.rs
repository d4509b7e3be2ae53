//! Split DWARF: the functions of a unit are in a `.dwo` file of its own, or in a `.dwp` for all.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use addr2line::SplitDwarfLoad;
use gimli::{Dwarf, DwarfPackage, SectionId};

use super::problems::Problems;
use super::reader::Reader;
use super::search::Search;
use super::units::DwarfSections;
use crate::elf::Image;
use crate::error::{Error, Result};

/// A `.dwo` belongs to one unit, but any number may name it and each would keep a copy. Further
/// units do without it, and a notice says so.
const MAX_READS_OF_A_FILE: u32 = 4;

/// Loads the split units of one image as lookups ask for them.
#[derive(Default)]
pub(super) struct SplitUnits {
    /// How often each file was read, by its device and inode.
    reads: RefCell<HashMap<(u64, u64), u32>>,
    packages: OnceCell<Vec<DwarfPackage<Reader>>>,
    /// Whether a missing unit was noted. A build has thousands, so the first stands for all.
    missing: OnceCell<()>,
}

impl SplitUnits {
    pub fn load(
        &self,
        wanted: &SplitDwarfLoad<Reader>,
        search: &Search,
        problems: &Problems,
    ) -> Option<Dwarf<Reader>> {
        let packages = self.packages.get_or_init(|| {
            let files = search.all(search.package_paths(), problems, |_| Ok(()));
            files
                .filter_map(|file| problems.or_note(read_package(&file.image, search).map(Some)))
                .collect()
        });
        let packaged = packages.iter().find_map(|package| {
            let unit = package.find_cu(wanted.dwo_id, &wanted.parent);
            problems.or_note(unit.map_err(Error::from))
        });
        packaged.or_else(|| self.load_object(wanted, search, problems))
    }

    fn load_object(
        &self,
        wanted: &SplitDwarfLoad<Reader>,
        search: &Search,
        problems: &Problems,
    ) -> Option<Dwarf<Reader>> {
        let as_path = |text: &Reader| PathBuf::from(OsStr::from_bytes(text.bytes()));
        let name = as_path(wanted.path.as_ref()?);
        let built_in = wanted.comp_dir.as_ref().map(as_path).unwrap_or_default();
        let path = built_in.join(&name);
        let mut paths = vec![path.clone()];
        paths.extend(search.directories.iter().map(|it| it.join(&name)));
        paths.extend(search.elsewhere(&name));
        let found = search.all(paths, problems, |_| Ok(())).find_map(|file| {
            let path = file.path.as_deref().unwrap_or(Path::new(""));
            self.count_read(&file.image)
                .and_then(|()| read_object(&file.image, wanted, search))
                .inspect_err(|error| problems.refuse(path, error))
                .ok()
        });
        if found.is_none() {
            (self.missing).get_or_init(|| problems.note(Error::MissingPart(path)));
        }
        found
    }

    fn count_read(&self, file: &Image) -> Result<()> {
        let metadata = file.file_metadata().ok_or(Error::NotAFile)?;
        let mut reads = self.reads.borrow_mut();
        let count = reads.entry((metadata.dev(), metadata.ino())).or_default();
        *count = count.saturating_add(1);
        match *count {
            ..=MAX_READS_OF_A_FILE => Ok(()),
            _ => Err(Error::Malformed("DWARF: too many units name one file")),
        }
    }
}

fn read_package(file: &Image, search: &Search) -> Result<DwarfPackage<Reader>> {
    let sections = DwarfSections::read(file, SectionId::dwo_name, Some(search))?;
    DwarfPackage::load(|id| Ok(sections.get(id)), Reader::default())
}

fn read_object(
    file: &Image,
    wanted: &SplitDwarfLoad<Reader>,
    search: &Search,
) -> Result<Dwarf<Reader>> {
    let mut dwarf = DwarfSections::read(file, SectionId::dwo_name, Some(search))?.dwarf()?;
    dwarf.make_dwo(&wanted.parent);
    let header = dwarf.units().next()?;
    match header.map(|it| dwarf.unit(it)).transpose()? {
        Some(unit) if unit.dwo_id == Some(wanted.dwo_id) => Ok(dwarf),
        _ => Err(Error::OtherBuild("its unit has another id".into())),
    }
}
