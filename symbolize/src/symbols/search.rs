//! Searches for separate debug files, and checks that they belong to the module's build.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gimli::{EndianSlice, LittleEndian, Reader as _};

use super::problems::Problems;
use crate::elf::Image;
use crate::error::{Error, Result};
use crate::limit::Limit;

const SYSTEM_DIRECTORY: &str = "/usr/lib/debug";
/// A link holds a path and an id. A larger one is not followed, and a notice says so.
const MAX_LINK: Limit = Limit::new("debug link", 8 << 10);

/// The caller's access to files, servers and memory, through which debug files are found. Any call
/// may take long.
pub trait DebugFileSource: Send + Sync {
    /// Opens what is at `path`. For a program in a container there are two places to look, inside
    /// and outside.
    fn open(&self, path: &Path) -> Vec<io::Result<File>>;

    /// Asks debuginfod servers for the debug file with this build id.
    fn download(&self, build_id: &[u8]) -> io::Result<Option<File>>;

    /// How many more bytes this process may allocate.
    fn memory_left(&self) -> u64;

    /// This is called before a read that may take seconds, with an estimate.
    fn expect_delay(&self, estimate: Duration);

    /// This is called for each file that is going to be used, which may then stay open for long.
    fn keep(&self, _image: &mut Image) {}
}

/// How to find the debug files of one module.
#[derive(Clone)]
pub struct Search {
    /// The path of the module, as its process saw it.
    pub path: PathBuf,
    /// These are searched before `/usr/lib/debug`.
    pub directories: Vec<PathBuf>,
    pub source: Arc<dyn DebugFileSource>,
}

/// A file that passed the check, and where it was found.
pub(super) struct DebugFile {
    pub image: Image,
    /// This is `None` for a download.
    pub path: Option<PathBuf>,
}

impl Search {
    /// Finds the file or the debug file of a module that is no longer open. Adds to `refusals` why
    /// files of other builds were not used.
    pub fn module(&self, build_id: &[u8], refusals: &mut Vec<String>) -> Option<Image> {
        let problems = Problems::default();
        let mut paths = vec![self.path.clone()];
        paths.extend(self.by_build_id(build_id));
        paths.extend(self.by_own_name());
        let check = |file: &Image| check_build_id(file, build_id);
        let found = (self.first(paths, &problems, check))
            .or_else(|| self.download(build_id, &problems, check));
        refusals.extend(problems.0.take());
        found.map(|file| file.image)
    }

    /// Finds a file with the machine code of a module that is no longer open.
    pub fn program(&self, build_id: &[u8]) -> Option<Image> {
        let mut paths = vec![self.path.clone()];
        paths.extend(self.by_own_name());
        // A debug file has the build id too, and may keep segments that lead to other bytes.
        let has_code = |file: &Image| {
            let text = file.sections().ok().and_then(|it| it.addresses_of(".text"));
            text.is_none() || file.section(".text").is_some()
        };
        let problems = Problems::default();
        let found = self.all(paths, &problems, |file| check_build_id(file, build_id));
        found.map(|file| file.image).find(has_code)
    }

    /// Finds the file that holds what was stripped from `image`. One with DWARF is preferred.
    pub(super) fn separate(
        &self,
        image: &Image,
        may_download: bool,
        problems: &Problems,
    ) -> Option<DebugFile> {
        let link = problems.or_note(DebugLink::read(image));
        let check = |file: &Image| match (image.build_id(), &link) {
            (Some(id), _) => check_build_id(file, id).and_then(|()| check_layout(file, image)),
            (None, Some(link)) if file.checksum()? == link.checksum => Ok(()),
            _ => Err(Error::OtherBuild(
                "its checksum is not the debug link's".into(),
            )),
        };
        let mut paths = Vec::new();
        if let Some(id) = image.build_id() {
            paths.extend(self.by_build_id(id));
            paths.extend(self.by_own_name());
        }
        paths.extend(link.iter().flat_map(|link| self.by_link(&link.name)));
        let mut without_dwarf = None;
        for file in self.all(paths, problems, check) {
            if file.image.has_dwarf() {
                return Some(file);
            }
            if without_dwarf.is_none() && file.image.section(".symtab").is_some() {
                without_dwarf = Some(file);
            }
        }
        let id = image.build_id().filter(|_| may_download);
        id.and_then(|id| self.download(id, problems, check))
            .or(without_dwarf)
    }

    /// Finds the file into which dwz moved the DWARF that `file`, found at `path`, shares with
    /// others.
    pub(super) fn supplement(
        &self,
        file: &Image,
        path: Option<&Path>,
        problems: &Problems,
    ) -> Option<Image> {
        let link = problems.or_note(SupplementLink::read(file))?;
        let check = |found: &Image| match SupplementLink::read(found)? {
            Some(own) if own.id == link.id => Ok(()),
            _ => check_build_id(found, &link.id),
        };
        let directory = path.unwrap_or(&self.path).parent()?;
        let mut paths = vec![directory.join(&link.path)];
        paths.extend(self.by_build_id(&link.id));
        paths.extend(self.elsewhere(&link.path));
        if let Ok(rest) = link.path.strip_prefix(SYSTEM_DIRECTORY) {
            paths.extend(self.directories.iter().map(|it| it.join(rest)));
        }
        let found = (self.first(paths, problems, check))
            .or_else(|| self.download(&link.id, problems, check));
        if found.is_none() {
            problems.note(Error::MissingPart(link.path));
        }
        found.map(|file| file.image)
    }

    /// Returns where a `.dwp` file may be.
    pub(super) fn package_paths(&self) -> Vec<PathBuf> {
        self.elsewhere(&self.path.with_added_extension("dwp"))
    }

    /// Returns where a file that the build left at `path` may have been moved to.
    pub(super) fn elsewhere(&self, path: &Path) -> Vec<PathBuf> {
        let directories = (self.path.parent().into_iter()).chain(self.user_directories());
        let moved = directories.filter_map(|directory| Some(directory.join(path.file_name()?)));
        moved.collect()
    }

    /// Returns the files at `paths` that pass `check`. The others are noted, each with its reason.
    pub(super) fn all(
        &self,
        mut paths: Vec<PathBuf>,
        problems: &Problems,
        check: impl Fn(&Image) -> Result<()>,
    ) -> impl Iterator<Item = DebugFile> {
        let mut seen = HashSet::new();
        paths.retain(|path| path.is_absolute() && seen.insert(path.clone()));
        let opened = paths.into_iter().flat_map(|path| {
            let files = self.source.open(&path).into_iter();
            files.map(move |file| (path.clone(), file))
        });
        opened.filter_map(move |(path, file)| {
            let mut image = admit(file, &check)
                .inspect_err(|error| problems.refuse(&path, error))
                .ok()?;
            self.source.keep(&mut image);
            let path = Some(path);
            Some(DebugFile { image, path })
        })
    }

    fn first(
        &self,
        paths: Vec<PathBuf>,
        problems: &Problems,
        check: impl Fn(&Image) -> Result<()>,
    ) -> Option<DebugFile> {
        self.all(paths, problems, check).next()
    }

    fn download(
        &self,
        build_id: &[u8],
        problems: &Problems,
        check: impl Fn(&Image) -> Result<()>,
    ) -> Option<DebugFile> {
        let file = self.source.download(build_id);
        let file = file.inspect_err(|error| problems.note(error)).ok()??;
        let image = admit(Ok(file), check)
            .inspect_err(|error| problems.refuse(Path::new("debuginfod's file"), error))
            .ok()?;
        Some(DebugFile { image, path: None })
    }

    fn user_directories(&self) -> impl Iterator<Item = &Path> {
        self.directories.iter().map(PathBuf::as_path)
    }

    fn all_directories(&self) -> impl Iterator<Item = &Path> {
        self.user_directories().chain([Path::new(SYSTEM_DIRECTORY)])
    }

    fn by_build_id(&self, id: &[u8]) -> Vec<PathBuf> {
        let Some((first, rest)) = id.split_first() else {
            return Vec::new();
        };
        let name = format!(".build-id/{first:02x}/{}.debug", hex(rest));
        self.all_directories().map(|it| it.join(&name)).collect()
    }

    /// Returns where an unstripped copy of the module may be, or a debug file that is named after
    /// it.
    fn by_own_name(&self) -> Vec<PathBuf> {
        let copies = (self.user_directories())
            .filter_map(|directory| Some(directory.join(self.path.file_name()?)));
        let mut paths: Vec<_> = copies.collect();
        paths.extend(self.by_link(&self.path.with_added_extension("debug")));
        paths
    }

    fn by_link(&self, name: &Path) -> Vec<PathBuf> {
        let (Some(parent), Some(name)) = (self.path.parent(), name.file_name()) else {
            return Vec::new();
        };
        let below = parent.strip_prefix("/").unwrap_or(parent);
        let directories = (self.user_directories().map(Path::to_owned))
            .chain([parent.to_owned(), parent.join(".debug")])
            .chain(self.all_directories().map(|it| it.join(below)));
        let paths = directories.map(|directory| directory.join(name));
        paths.filter(|path| *path != self.path).collect()
    }
}

/// Formats a build id as tools print it.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn admit(file: io::Result<File>, check: impl Fn(&Image) -> Result<()>) -> Result<Image> {
    let image = Image::open(file?)?;
    check(&image)?;
    Ok(image)
}

fn check_build_id(file: &Image, wanted: &[u8]) -> Result<()> {
    let reason = match file.stated_build_id() {
        Some(id) if id == wanted => return Ok(()),
        Some(id) => format!("its build id is {}, not {}", hex(&id), hex(wanted)),
        None => format!("it lacks the build id {}", hex(wanted)),
    };
    Err(Error::OtherBuild(reason))
}

/// A linker can be told any build id, so two builds may share one.
fn check_layout(file: &Image, image: &Image) -> Result<()> {
    let text = |it: &Image| it.sections().ok()?.addresses_of(".text");
    match (text(file), text(image)) {
        (Some(theirs), Some(ours)) if theirs != ours => Err(Error::OtherBuild(
            "it has the same build id, but other code".into(),
        )),
        _ => Ok(()),
    }
}

/// The contents of `.gnu_debuglink`.
struct DebugLink {
    name: PathBuf,
    checksum: u32,
}

impl DebugLink {
    fn read(image: &Image) -> Result<Option<Self>> {
        let Some(section) = image.section(".gnu_debuglink") else {
            return Ok(None);
        };
        let bytes = image.read_section(section, MAX_LINK)?;
        let (name, checksum) = bytes
            .split_last_chunk()
            .ok_or(Error::Malformed(MAX_LINK.what))?;
        Ok(Some(Self {
            name: read_path(&mut EndianSlice::new(name, LittleEndian))?,
            checksum: u32::from_le_bytes(*checksum),
        }))
    }
}

/// The contents of `.gnu_debugaltlink`, or of DWARF 5's `.debug_sup`, which the supplement itself
/// has too.
struct SupplementLink {
    path: PathBuf,
    id: Vec<u8>,
}

impl SupplementLink {
    fn read(image: &Image) -> Result<Option<Self>> {
        let standard = image.section(".debug_sup");
        let Some(section) = standard.or_else(|| image.section(".gnu_debugaltlink")) else {
            return Ok(None);
        };
        let bytes = image.read_section(section, MAX_LINK)?;
        let mut input = EndianSlice::new(&bytes, LittleEndian);
        if standard.is_some() {
            let (_version, _is_supplement) = (input.read_u16()?, input.read_u8()?);
        }
        let path = read_path(&mut input)?;
        if standard.is_some() {
            let _length = input.read_uleb128()?;
        }
        let id = input.to_vec();
        Ok(Some(Self { path, id }))
    }
}

fn read_path(input: &mut EndianSlice<LittleEndian>) -> Result<PathBuf> {
    Ok(OsStr::from_bytes(&input.read_null_terminated_slice()?).into())
}
