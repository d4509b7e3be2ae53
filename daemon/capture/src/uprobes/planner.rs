//! The thread that opens files and plans their probes. Symbols and debug files make that slow.

use std::fs::File;
use std::io::{self, Read};
use std::mem;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use procfs::FromRead;
use procfs::process::{MMPermissions, MemoryMaps};
use tracyd_broker::Broker;
use tracyd_program::{ProcessAccess, Target};
use tracyd_symbolize::{FileOffset, Image, Symbols};
use tracyd_sys::fs::open_in_root;
use tracyd_sys::fs_timeout::{FILE_TIMEOUT, FsTimeout};
use tracyd_sys::mapping::mapped_as;
use tracyd_sys::procfs::ProcResource;

use super::findings::Findings;
use super::graphics::{Library, VULKAN_PRESENT, present_probe, vulkan_present_slot};
use super::messages::{Mapping, ToLinker, ToPlanner};
use super::plan::{Plan, Plans, Probe};
use super::search::{SearchedFile, Searcher};
use super::vulkan;
use crate::files::root::{Root, is_on_lasting_mount};
use crate::input::mapped_code::{FileId, MappedCode};
use crate::process::mapped_file::{Audience, FileVersion, open_file};
use crate::process::program::Program;
use crate::symbols::debug_files::DebugFiles;

/// The work that only serves the user's information waits until no file has come for this long.
const QUIET_TIME: Duration = Duration::from_millis(100);
/// The files that wait for that work stay open. Further ones give no near names.
const MAX_UNREVIEWED: usize = 256;
/// Past this many files without probes, all are forgotten, and searched again if they come back.
const MAX_FRUITLESS: usize = 65_536;

/// A program that imports none of these gets no code but that which it starts with.
const LOADS_OR_STARTS: [&str; 15] = [
    "dlopen",
    "dlmopen",
    "execl",
    "execle",
    "execlp",
    "execv",
    "execve",
    "execveat",
    "execvp",
    "execvpe",
    "fexecve",
    "posix_spawn",
    "posix_spawnp",
    "system",
    "popen",
];

/// The state of the planner's thread.
pub struct Planner {
    broker: Arc<dyn Broker>,
    debug_files: Arc<DebugFiles>,
    plans: Arc<Plans>,
    findings: Arc<Mutex<Findings>>,
    linker: Sender<ToLinker>,
    searcher: Searcher,
    wants_default_frames: bool,
    /// The files in which nothing was found.
    fruitless: HashMap<FileId, FileVersion>,
    unreviewed: Vec<OpenFile>,
    /// The symbols of the files with matches, which may show inlined calls, with each file's path.
    with_matches: Vec<(Symbols, String)>,
    timeout: FsTimeout<(u32, u32)>,
}

/// A file that a program maps, or is about to.
struct OpenFile {
    id: FileId,
    file: Arc<File>,
    version: FileVersion,
    is_on_lasting_mount: bool,
    searched: SearchedFile,
    program: Arc<Program>,
}

impl Planner {
    pub fn new(
        broker: Arc<dyn Broker>,
        debug_files: Arc<DebugFiles>,
        (plans, findings): (Arc<Plans>, Arc<Mutex<Findings>>),
        linker: Sender<ToLinker>,
        wants_default_frames: bool,
    ) -> Self {
        Self {
            broker,
            debug_files,
            plans,
            searcher: Searcher::new(findings.clone()),
            findings,
            linker,
            wants_default_frames,
            fruitless: HashMap::default(),
            unreviewed: Vec::new(),
            with_matches: Vec::new(),
            timeout: FsTimeout::default(),
        }
    }

    pub fn run(mut self, inbox: &Receiver<ToPlanner>) {
        loop {
            let message = match self.unreviewed.is_empty() && self.with_matches.is_empty() {
                true => inbox.recv().map_err(RecvTimeoutError::from),
                false => inbox.recv_timeout(QUIET_TIME),
            };
            match message {
                Ok(ToPlanner::Plan(mapping)) => self.plan_mapped(mapping),
                Ok(ToPlanner::PlanAhead { program, paths }) => self.plan_ahead(&program, paths),
                Ok(ToPlanner::FindVulkanDevices(program)) => {
                    if let Err(error) = self.plan_vulkan(&program) {
                        tracing::debug!(pid = program.pid(), "no Vulkan frames: {error}");
                    }
                }
                Ok(ToPlanner::Settle(done)) => {
                    self.review_unmatched();
                    self.tell_linker(ToLinker::Settled(done));
                }
                Ok(ToPlanner::Finish(_done)) => return self.review(),
                Err(RecvTimeoutError::Timeout) => self.review(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn plan_mapped(&mut self, mapping: Mapping) {
        let path = mapping.code.label();
        match self.open_mapped(mapping) {
            Ok(file) => self.plan(file),
            // The user hears of it from the part of capture that unwinds.
            Err(error) => tracing::debug!(path, "cannot open a file to probe it: {error}"),
        }
    }

    fn plan_ahead(&mut self, program: &Arc<Program>, paths: Vec<PathBuf>) {
        let root = self.root_of(program);
        let mut may_load_more = paths.is_empty();
        for path in paths {
            let open = || {
                open_in_root(
                    &*root.as_ref().ok_or(io::ErrorKind::NotFound)?.open()?,
                    &path,
                )
            };
            let opened = self
                .debug_files
                .owner()
                .with_own_rights(open)
                .and_then(|file| {
                    let (device, inode) = mapped_as(&file).ok_or(io::ErrorKind::Unsupported)?;
                    let label = path.to_string_lossy().into();
                    self.describe(FileId { device, inode }, file, label, program, root.clone())
                });
            match opened {
                Ok(file) => {
                    may_load_more |= file.searched.image.imports_any(&LOADS_OR_STARTS);
                    self.plan(file);
                }
                // A script, for one, is no ELF file.
                Err(error) => {
                    tracing::debug!(?path, "cannot plan ahead: {error}");
                    may_load_more = true;
                }
            }
        }
        self.findings.lock().unwrap().may_load_more = may_load_more;
    }

    fn plan(&mut self, file: OpenFile) {
        let known = self.plans.read().unwrap().get(&file.id).cloned();
        if known.is_some_and(|plan| plan.version == file.version) {
            return self.tell_planned(&file);
        }
        if self.fruitless.get(&file.id) == Some(&file.version) {
            return;
        }
        let mut probes = self.default_probes(&file);
        if self.searcher.has_selectors() {
            probes.extend(self.named_probes(&file, file.searched.quick_symbols()));
        }
        if probes.is_empty() {
            if self.fruitless.len() >= MAX_FRUITLESS {
                self.fruitless.clear();
            }
            self.fruitless.insert(file.id, file.version);
        } else {
            self.publish(&file, probes);
        }
        if self.searcher.has_selectors() && self.unreviewed.len() < MAX_UNREVIEWED {
            self.unreviewed.push(file);
        }
    }

    fn default_probes(&self, file: &OpenFile) -> Vec<Probe> {
        let library =
            Library::at(file.searched.path.as_ref()).filter(|_| self.wants_default_frames);
        library.map_or_else(Vec::new, |it| it.probes(&file.searched.image))
    }

    fn named_probes(&mut self, file: &OpenFile, symbols: Symbols) -> Vec<Probe> {
        let mut with_lines = None;
        let probes = self
            .searcher
            .probes(&file.searched, symbols, &mut with_lines);
        (self.with_matches).extend(with_lines.map(|it| (it, file.searched.path.clone())));
        probes
    }

    fn publish(&self, file: &OpenFile, probes: Vec<Probe>) {
        let path = file.searched.path.clone();
        tracing::debug!(path, probes = probes.len(), "planned the probes of a file");
        let plan = Plan::new(
            file.file.clone(),
            file.version,
            path,
            file.is_on_lasting_mount,
            probes,
        );
        self.plans.write().unwrap().insert(file.id, plan.into());
        self.tell_planned(file);
    }

    /// Publishes the file's plan again, with those of `more` whose sites it lacks.
    fn extend(&self, file: &OpenFile, mut more: Vec<Probe>) {
        let known = self.plans.read().unwrap().get(&file.id).cloned();
        let known = known.filter(|plan| plan.version == file.version);
        if let Some(plan) = &known {
            more.retain(|probe| {
                let role = mem::discriminant(&probe.role);
                !(plan.probes_at(probe.site.offset).iter())
                    .any(|it| mem::discriminant(&it.role) == role)
            });
        }
        match (known, more.is_empty()) {
            (Some(_), true) => self.tell_planned(file),
            (None, true) => {}
            (known, false) => {
                more.extend(known.iter().flat_map(|plan| plan.probes()).cloned());
                self.publish(file, more);
            }
        }
    }

    fn review(&mut self) {
        self.review_unmatched();
        for (mut symbols, path) in mem::take(&mut self.with_matches) {
            self.searcher.tell_inlined(&mut symbols, &path);
        }
    }

    /// Tries harder for the names that match nothing, and finds out what to say about them.
    fn review_unmatched(&mut self) {
        let files = mem::take(&mut self.unreviewed);
        let unmatched = |this: &Self| this.findings.lock().unwrap().unmatched();
        for file in &files {
            if self.debug_files.has_servers() && !unmatched(self).is_empty() {
                let probes = self.named_probes(file, file.searched.symbols());
                self.extend(file, probes);
            }
        }
        for file in &files {
            let unmatched = unmatched(self);
            if unmatched.is_empty() {
                break;
            }
            let mut symbols = file.searched.symbols();
            self.searcher.offer_near_names(&mut symbols, &unmatched);
            self.searcher
                .tell_inlined(&mut symbols, &file.searched.path);
        }
    }

    fn plan_vulkan(&mut self, program: &Arc<Program>) -> io::Result<()> {
        let mut text = Vec::new();
        program.open_proc("maps")?.read_to_end(&mut text)?;
        let maps = MemoryMaps::from_read(String::from_utf8_lossy(&text).as_bytes());
        let maps = maps.map_err(io::Error::other)?.0;
        let code = Vec::from_iter(maps.iter().filter_map(MappedCode::of));
        let (memory, root) = (program.open_proc("mem")?, self.root_of(program));
        let open = |code: &MappedCode| {
            self.open_mapped(Mapping {
                program: program.clone(),
                root: root.clone(),
                code: code.clone(),
            })
        };
        let is_writable = |index: usize| {
            maps.get(index)
                .is_some_and(|it| it.perms.contains(MMPermissions::WRITE))
        };
        // A mapping of a device may act when it is read.
        let is_heap = |address: u64| {
            let index = maps.partition_point(|it| it.address.1 <= address);
            is_writable(index) && maps[index].address.0 <= address && maps[index].inode == 0
        };
        for loader in code
            .iter()
            .filter(|it| Library::at(&it.path) == Some(Library::VulkanLoader))
        {
            let slot = vulkan_present_slot(&open(loader)?.searched.image);
            let slot = slot.ok_or_else(|| io::Error::other("the loader has an unknown form"))?;
            let is_data = |&index: &usize| {
                is_writable(index)
                    && maps[index].inode == loader.file.inode
                    && maps[index].address.0 >= loader.end
            };
            let data = (0..maps.len())
                .find(is_data)
                .ok_or(io::ErrorKind::NotFound)?;
            // Its zeroed variables go on in memory without a file.
            let (start, end) = maps[data].address;
            let end = if is_heap(end) {
                maps[data + 1].address.1
            } else {
                end
            };
            for address in vulkan::present_functions(&memory, start..end, slot, is_heap) {
                let is_around =
                    |it: &&MappedCode| (it.start..it.end).contains(&address) && it.has_file();
                let Some(driver) = code.iter().find(is_around) else {
                    continue;
                };
                let file = open(driver)?;
                let image = &file.searched.image;
                let function =
                    image.module_offset(FileOffset(driver.file_offset + (address - driver.start)));
                match function.map(|it| image.entry_site(it)) {
                    Some(Ok(site)) => self.extend(&file, vec![present_probe(site, "Vulkan", VULKAN_PRESENT)]),
                    Some(Err(cause)) => self.findings.lock().unwrap().remark(format!(
                        "there are no frames from Vulkan, since the present function of {} cannot be probed safely: {cause}; use --frame-at",
                        file.searched.path
                    )),
                    None => {}
                }
            }
        }
        Ok(())
    }

    fn root_of(&self, program: &Program) -> Option<Arc<Root>> {
        let root = self.broker.open(program.pid(), &ProcResource::Root);
        root.and_then(Root::new).ok().map(Arc::new)
    }

    fn open_mapped(
        &self,
        Mapping {
            program,
            root,
            code,
        }: Mapping,
    ) -> io::Result<OpenFile> {
        let (id, path, pid) = (code.file, code.label(), program.pid());
        let (broker, owner, own_root) = (
            self.broker.clone(),
            self.debug_files.owner().clone(),
            root.clone(),
        );
        let file = self.timeout.wait_for(id.device, FILE_TIMEOUT, move || {
            open_file(
                &*broker,
                &owner,
                pid,
                own_root.as_deref(),
                Audience::Session,
                &code,
            )
        })?;
        self.describe(id, file, path, &program, root)
    }

    fn describe(
        &self,
        id: FileId,
        file: File,
        path: String,
        program: &Arc<Program>,
        root: Option<Arc<Root>>,
    ) -> io::Result<OpenFile> {
        let (file, debug_files, own_path) =
            (Arc::new(file), self.debug_files.clone(), path.clone());
        Ok(OpenFile {
            id,
            version: FileVersion::of(&file)?,
            is_on_lasting_mount: is_on_lasting_mount(&file, root.as_deref()),
            searched: SearchedFile {
                image: Image::open(file.clone()).map_err(io::Error::other)?.into(),
                path,
                debug_search: Box::new(move || {
                    debug_files.search(&own_path, root.clone(), Arc::default())
                }),
            },
            file,
            program: program.clone(),
        })
    }

    fn tell_planned(&self, file: &OpenFile) {
        self.tell_linker(ToLinker::Planned {
            file: file.id,
            program: file.program.clone(),
        });
    }

    fn tell_linker(&self, message: ToLinker) {
        // A linker that has stopped attaches nothing more.
        let _ = self.linker.send(message);
    }
}
