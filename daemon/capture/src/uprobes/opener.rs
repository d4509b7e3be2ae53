//! Opens the files whose probes are to be planned.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use tracyd_broker::Broker;
use tracyd_program::Target;
use tracyd_symbolize::{Image, Symbols};
use tracyd_sys::fs::open_in_root;
use tracyd_sys::fs_timeout::{FILE_TIMEOUT, FsTimeout};
use tracyd_sys::procfs::ProcResource;

use super::messages::Mapping;
use super::plan::{Plan, Probe};
use crate::files::root::{Root, is_on_lasting_mount};
use crate::process::mapped_file::{Audience, FileVersion, open_file};
use crate::process::program::Program;
use crate::symbols::debug_files::DebugFiles;

/// Opens programs' files anew, since the modules of the unwinder may be mere copies.
pub struct Opener {
    broker: Arc<dyn Broker>,
    pub debug_files: Arc<DebugFiles>,
    timeout: FsTimeout<(u32, u32)>,
}

/// A file that a program maps, or is about to.
pub struct OpenFile {
    /// The version under which the program's mappings know the file.
    pub key: FileVersion,
    pub path: String,
    pub image: Arc<Image>,
    pub program: Arc<Program>,
    file: Arc<File>,
    version: FileVersion,
    root: Option<Arc<Root>>,
    debug_files: Arc<DebugFiles>,
}

impl Opener {
    pub fn new(broker: Arc<dyn Broker>, debug_files: Arc<DebugFiles>) -> Self {
        Self {
            broker,
            debug_files,
            timeout: FsTimeout::default(),
        }
    }

    pub fn root_of(&self, program: &Program) -> io::Result<Arc<Root>> {
        let root = self.broker.open(program.pid(), &ProcResource::Root)?;
        Root::new(root).map(Arc::new)
    }

    pub fn open_mapped(&self, mapping: &Mapping) -> io::Result<OpenFile> {
        let (broker, owner) = (self.broker.clone(), self.debug_files.owner().clone());
        let (pid, root, code) = (
            mapping.program.pid(),
            mapping.root.clone(),
            mapping.code.clone(),
        );
        let open = move || {
            open_file(
                &*broker,
                &owner,
                pid,
                root.as_deref(),
                Audience::Session,
                &code,
            )
        };
        let file = (self.timeout).wait_for(mapping.code.file.device, FILE_TIMEOUT, open)?;
        let opened = self.describe(
            file,
            mapping.code.label(),
            &mapping.program,
            mapping.root.clone(),
        )?;
        Ok(OpenFile {
            key: mapping.file,
            ..opened
        })
    }

    /// Opens a file that the program has yet to map, with no more rights than the session's user has.
    pub fn open_path(&self, program: &Arc<Program>, path: &Path) -> io::Result<OpenFile> {
        let root = self.root_of(program)?;
        let file =
            (self.debug_files.owner()).with_own_rights(|| open_in_root(&*root.open()?, path))?;
        self.describe(file, path.to_string_lossy().into(), program, Some(root))
    }

    fn describe(
        &self,
        file: File,
        path: String,
        program: &Arc<Program>,
        root: Option<Arc<Root>>,
    ) -> io::Result<OpenFile> {
        let (version, file) = (FileVersion::of(&file)?, Arc::new(file));
        Ok(OpenFile {
            key: version,
            path,
            image: Image::open(file.clone()).map_err(io::Error::other)?.into(),
            program: program.clone(),
            file,
            version,
            root,
            debug_files: self.debug_files.clone(),
        })
    }
}

impl OpenFile {
    /// Its symbols and DWARF. A debuginfod server is asked only if it `downloads`.
    pub fn symbols(&self, downloads: bool) -> Symbols {
        let search = (self.debug_files).search_with(
            &self.path,
            self.root.clone(),
            Arc::default(),
            downloads,
        );
        Symbols::with_search(&self.image, search)
    }

    pub fn plan(&self, probes: Vec<Probe>) -> Plan {
        let is_lasting = is_on_lasting_mount(&self.file, self.root.as_deref());
        Plan::new(
            self.file.clone(),
            self.version,
            self.path.clone(),
            is_lasting,
            probes,
        )
    }
}
