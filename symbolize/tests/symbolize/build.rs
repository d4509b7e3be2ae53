use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use object::{Object, ObjectSymbol};
use tempfile::TempDir;
use tracyd_symbolize::{
    AddressSpace, DebugFileSource, FileOffset, Image, Mapping, ModuleOffset, ProcessAddress,
    Search, Symbols,
};

pub struct Binary {
    pub path: PathBuf,
    _directory: TempDir,
}

impl Binary {
    /// Compiles a file of `programs/` with a command such as `gcc -O2`.
    pub fn build(command: &str, source: &str) -> Self {
        Self::build_as("program", command, source)
    }

    pub fn build_as(name: &str, command: &str, source: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join(name);
        run(command, &[Path::new("-o"), &path, &source_path(source)]);
        Self {
            path,
            _directory: directory,
        }
    }

    /// Changes the file in place with a command such as `strip`.
    pub fn edit(self, command: &str) -> Self {
        run(command, &[&self.path]);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        std::fs::read(&self.path).unwrap()
    }

    pub fn image(&self) -> Arc<Image> {
        open(&self.path)
    }

    /// Its names, with those of the debug files beside it.
    pub fn symbols(&self) -> Symbols {
        let search = Search {
            path: self.path.clone(),
            directories: Vec::new(),
            source: Arc::new(Disk {
                memory_left: u64::MAX,
            }),
        };
        Symbols::with_search(&self.image(), search)
    }

    pub fn symbol(&self, name: &str) -> ModuleOffset {
        let bytes = self.bytes();
        let file = object::File::parse(&*bytes).unwrap();
        let symbol = file.symbol_by_name(name);
        ModuleOffset(
            symbol
                .unwrap_or_else(|| panic!("no symbol {name}"))
                .address(),
        )
    }
}

/// Finds debug files on the disk alone.
pub struct Disk {
    pub memory_left: u64,
}

impl DebugFileSource for Disk {
    fn open(&self, path: &Path) -> Vec<io::Result<File>> {
        Vec::from_iter(path.exists().then(|| File::open(path)))
    }

    fn download(&self, _: &[u8]) -> io::Result<Option<File>> {
        Ok(None)
    }

    fn memory_left(&self) -> u64 {
        self.memory_left
    }

    fn expect_delay(&self, _: std::time::Duration) {}
}

pub fn open(path: &Path) -> Arc<Image> {
    Arc::new(Image::open(File::open(path).unwrap()).unwrap())
}

pub fn source_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/symbolize/programs")
        .join(name)
}

/// Runs a command that must succeed, and returns its output.
pub fn run(command: &str, paths: &[&Path]) -> String {
    let mut words = command.split_whitespace();
    let output = Command::new(words.next().unwrap())
        .args(words)
        .args(paths)
        .output();
    let output = output.unwrap_or_else(|error| panic!("{command}: {error}"));
    assert!(
        output.status.success(),
        "{command}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// A mapping without an image.
pub fn bare_mapping(start: u64, end: u64, module: char) -> Mapping<char> {
    Mapping {
        start: ProcessAddress(start),
        end: ProcessAddress(end),
        file_offset: FileOffset(0),
        image: None,
        anonymous: true,
        module,
    }
}

/// Maps an image's code so that its offset 0 is at `base`.
pub fn load(space: &mut AddressSpace<char>, image: &Arc<Image>, base: u64, module: char) {
    for segment in image.segments().iter().filter(|segment| segment.executable) {
        let start = base.wrapping_add(segment.module_offset.0);
        space.map(Mapping {
            file_offset: segment.file_offset,
            image: Some(Arc::clone(image)),
            anonymous: false,
            ..bare_mapping(start, start.wrapping_add(segment.size), module)
        });
    }
}
