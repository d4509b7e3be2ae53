//! Executable mappings, from perf's records or from `/proc`.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use procfs::FromRead;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps};

pub const VDSO: &str = "[vdso]";
/// .NET maps its generated code from this file in small pieces. The kernel joins them, and a piece
/// that was joined cannot be opened.
const DOTNET_CODE: &str = "/memfd:doublemapper";
/// The kernel makes a file for each anonymous mapping of explicit huge pages.
const HUGE_PAGES: &str = "/anon_hugepage";
const DELETED: &str = " (deleted)";

/// The device and inode numbers by which the kernel identifies a mapped file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: (u32, u32),
    pub inode: u64,
}

/// A mapping as the kernel describes it. All are executable, except where a list says otherwise.
#[derive(Clone, Debug)]
pub struct MappedCode {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    pub file: FileId,
    pub path: PathBuf,
    pub is_executable: bool,
    /// Loaders map privately. A JIT shares the file through which it writes its code.
    pub is_private: bool,
}

impl MappedCode {
    /// Reads `/proc/PID/maps`.
    pub fn list(maps: File) -> io::Result<impl Iterator<Item = Self>> {
        Ok(Self::list_all(maps)?.filter(|it| it.is_executable))
    }

    /// Reads `/proc/PID/maps`, with the mappings of data too.
    pub fn list_all(maps: File) -> io::Result<impl Iterator<Item = Self>> {
        // procfs takes only UTF-8, and a path is just a label here: the range opens the file.
        let mut bytes = Vec::new();
        io::Read::read_to_end(&mut &maps, &mut bytes)?;
        let maps = MemoryMaps::from_read(String::from_utf8_lossy(&bytes).as_bytes())
            .map_err(io::Error::other)?;
        Ok(maps.into_iter().filter_map(|map| Self::accessible(&map)))
    }

    /// Returns `None` for a mapping that is not executable.
    pub fn of(map: &MemoryMap) -> Option<Self> {
        Self::accessible(map).filter(|it| it.is_executable)
    }

    /// Returns `None` for a gap that is only reserved.
    fn accessible(map: &MemoryMap) -> Option<Self> {
        let is_executable = map.perms.contains(MMPermissions::EXECUTE);
        (is_executable || map.perms.contains(MMPermissions::READ)).then(|| Self {
            is_executable,
            is_private: map.perms.contains(MMPermissions::PRIVATE),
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
        path.strip_suffix(DELETED).unwrap_or(&path).into()
    }

    pub fn size(&self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    /// Whether its file has no path any more, or never had one.
    pub fn is_deleted(&self) -> bool {
        self.path.to_string_lossy().ends_with(DELETED)
    }

    /// Whether an image may be behind the mapping. It is false for anonymous memory, such as a
    /// JIT's.
    pub fn has_file(&self) -> bool {
        self.file.inode != 0 && ![DOTNET_CODE, HUGE_PAGES].contains(&&*self.label())
            || self.is_vdso()
    }

    pub fn is_vsyscall_page(&self) -> bool {
        self.start > i64::MAX as u64
    }

    pub fn is_vdso(&self) -> bool {
        self.path == Path::new(VDSO)
    }
}
