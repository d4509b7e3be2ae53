//! Executable mappings, from perf's records or from `/proc`.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use procfs::FromRead;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps};

pub const VDSO: &str = "[vdso]";

/// The device and inode numbers by which the kernel identifies a mapped file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: (u32, u32),
    pub inode: u64,
}

/// An executable mapping, as the kernel describes it.
#[derive(Clone, Debug)]
pub struct MappedCode {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    pub file: FileId,
    pub path: PathBuf,
}

impl MappedCode {
    /// Reads `/proc/PID/maps`.
    pub fn list(maps: File) -> io::Result<impl Iterator<Item = Self>> {
        // procfs takes only UTF-8, and a path is just a label here: the range opens the file.
        let mut bytes = Vec::new();
        io::Read::read_to_end(&mut &maps, &mut bytes)?;
        let maps = MemoryMaps::from_read(String::from_utf8_lossy(&bytes).as_bytes())
            .map_err(io::Error::other)?;
        Ok(maps.into_iter().filter_map(|map| Self::of(&map)))
    }

    /// Returns `None` for a mapping that is not executable.
    pub fn of(map: &MemoryMap) -> Option<Self> {
        map.perms.contains(MMPermissions::EXECUTE).then(|| Self {
            start: map.address.0,
            end: map.address.1,
            file_offset: map.offset,
            file: FileId {
                device: (map.dev.0 as u32, map.dev.1 as u32),
                inode: map.inode,
            },
            path: match &map.pathname {
                MMapPath::Path(path) => path.clone(),
                MMapPath::Vdso => VDSO.into(),
                _ => PathBuf::new(),
            },
        })
    }

    pub fn label(&self) -> String {
        let path = self.path.to_string_lossy();
        path.strip_suffix(" (deleted)").unwrap_or(&path).into()
    }

    /// Whether an ELF image may be behind the mapping. It is false for anonymous memory, such as a
    /// JIT's.
    pub fn has_file(&self) -> bool {
        self.file.inode != 0 || self.is_vdso()
    }

    pub fn is_vdso(&self) -> bool {
        self.path == Path::new(VDSO)
    }
}
