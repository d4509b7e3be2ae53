//! The thread that plans the probes of each file. Symbols and debug files make that slow.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, mem};

use tracyd_program::Target;
use tracyd_symbolize::{Pattern, Symbols};

use super::graphics::{Library, VULKAN_PRESENT, present_probe};
use super::messages::{Mapping, ToLinker, ToPlanner};
use super::opener::{OpenFile, Opener};
use super::plan::Probe;
use super::search::Searcher;
use super::shared::Shared;
use super::vulkan;
use crate::process::program::Program;
use crate::symbols::debug_files::DebugFiles;

/// The work that only serves the user's information waits until no file has come for this long.
const QUIET_TIME: Duration = Duration::from_millis(100);
/// The files that wait for that work stay open. Further ones give no near names.
const MAX_UNREVIEWED: usize = 256;

/// With one of these, a program can get code besides that which it starts with.
#[rustfmt::skip]
const LOADS_OR_STARTS: [&str; 15] = [
    "dlopen", "dlmopen", "execl", "execle", "execlp", "execv", "execve", "execveat", "execvp",
    "execvpe", "fexecve", "posix_spawn", "posix_spawnp", "system", "popen",
];
const GO_LOADS_OR_STARTS: [&str; 3] = ["plugin.open", "syscall.Exec", "syscall.forkExec"];

/// The state of the planner's thread.
pub struct Planner {
    shared: Arc<Shared>,
    opener: Opener,
    searcher: Searcher,
    linker: Sender<ToLinker>,
    wants_default_frames: bool,
    unreviewed: Vec<OpenFile>,
    /// The symbols of the files with matches, which may show inlined calls, with each file's path.
    with_matches: Vec<(Symbols, String)>,
}

impl Planner {
    pub fn new(
        shared: &Arc<Shared>,
        debug_files: Arc<DebugFiles>,
        linker: Sender<ToLinker>,
        wants_default_frames: bool,
    ) -> Self {
        Self {
            shared: shared.clone(),
            opener: Opener::new(shared.broker.clone(), debug_files),
            searcher: Searcher::new(shared.clone()),
            linker,
            wants_default_frames,
            unreviewed: Vec::new(),
            with_matches: Vec::new(),
        }
    }

    pub fn run(mut self, inbox: &Receiver<ToPlanner>) {
        // A program's first frames wait for this thread. Without names to search for, it has little to do.
        if !self.searcher.has_selectors() {
            tracyd_sys::process::favour_this_thread();
        }
        loop {
            let message = match self.unreviewed.is_empty() && self.with_matches.is_empty() {
                true => inbox.recv().map_err(RecvTimeoutError::from),
                false => inbox.recv_timeout(QUIET_TIME),
            };
            match message {
                Ok(ToPlanner::Plan(mapping)) => self.plan_mapped(&mapping),
                Ok(ToPlanner::PlanAhead { program, paths }) => self.plan_ahead(&program, &paths),
                Ok(ToPlanner::FindVulkanDevices(program)) => {
                    if let Err(error) = self.plan_vulkan(&program)
                        && program.is_alive()
                    {
                        let text =
                            format!("there are no frames from Vulkan: {error}; use --frame-at");
                        self.shared.findings().remark(text);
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

    fn plan_mapped(&mut self, mapping: &Mapping) {
        match self.opener.open_mapped(mapping) {
            Ok(file) => self.plan(file),
            Err(error) => {
                let text = format!("cannot open {} to probe it: {error}", mapping.code.label());
                match mapping.program.is_alive() {
                    true => self.shared.findings().remark(text),
                    false => tracing::debug!("{text}"),
                }
                self.tell_linker(ToLinker::Unopened(mapping.file));
            }
        }
    }

    /// The first path is the program's own.
    fn plan_ahead(&mut self, program: &Arc<Program>, paths: &[PathBuf]) {
        let mut may_load_more = paths.is_empty();
        for (index, path) in paths.iter().enumerate() {
            match self.opener.open_path(program, path) {
                Ok(file) => {
                    may_load_more = may_load_more || can_get_more_code(&file, index == 0);
                    self.plan(file);
                }
                // A script, for one, is no ELF file.
                Err(error) => {
                    tracing::debug!(?path, "cannot plan ahead: {error}");
                    may_load_more = true;
                }
            }
        }
        self.shared.findings().may_load_more = may_load_more;
    }

    fn plan(&mut self, file: OpenFile) {
        if self.shared.plan(file.key).is_some() {
            return self.tell_planned(&file);
        }
        let library = Library::at(file.path.as_ref()).filter(|_| self.wants_default_frames);
        let mut probes = library.map_or_else(Vec::new, |it| it.probes(&file.image));
        if self.searcher.has_selectors() {
            probes.extend(self.named_probes(&file, file.symbols(false).without_lines()));
        }
        self.add_probes(&file, probes);
        if self.searcher.has_selectors() && self.unreviewed.len() < MAX_UNREVIEWED {
            self.unreviewed.push(file);
        }
    }

    /// A download delays every later file, so it is worth waiting for only before the session starts.
    fn downloads(&self) -> bool {
        self.opener.debug_files.has_servers() && !self.shared.findings().has_started()
    }

    fn named_probes(&mut self, file: &OpenFile, names: Symbols) -> Vec<Probe> {
        let mut with_lines = file.symbols(self.downloads());
        let probes = self.searcher.probes(file, names, &mut with_lines);
        if probes.iter().any(|it| it.role.is_named()) {
            self.with_matches.push((with_lines, file.path.clone()));
        }
        probes
    }

    /// Adds to the file's plan those probes that it lacks.
    fn add_probes(&self, file: &OpenFile, mut probes: Vec<Probe>) {
        let known = self.shared.plan(file.key);
        if let Some(plan) = &known {
            let is_like =
                |a: &Probe, b: &Probe| mem::discriminant(&a.role) == mem::discriminant(&b.role);
            probes.retain(|new| {
                !plan
                    .probes_at(new.site.offset)
                    .iter()
                    .any(|it| is_like(it, new))
            });
        }
        if !probes.is_empty() {
            tracing::debug!(
                path = file.path,
                probes = probes.len(),
                "planned the probes of a file"
            );
            probes.extend(known.iter().flat_map(|plan| plan.probes()).cloned());
            self.shared
                .plans
                .write()
                .unwrap()
                .insert(file.key, file.plan(probes).into());
        }
        self.tell_planned(file);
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
        for file in &files {
            if self.downloads() && !self.shared.findings().unmatched().is_empty() {
                let probes = self.named_probes(file, file.symbols(true));
                self.add_probes(file, probes);
            }
        }
        for file in &files {
            let unmatched = self.shared.findings().unmatched();
            if unmatched.is_empty() {
                break;
            }
            let mut symbols = file.symbols(self.downloads());
            self.searcher.offer_near_names(&mut symbols, &unmatched);
            self.searcher.tell_inlined(&mut symbols, &file.path);
        }
    }

    fn plan_vulkan(&self, program: &Arc<Program>) -> io::Result<()> {
        for (driver, function) in vulkan::present_functions(program, &self.opener)? {
            let site = driver.image.entry_site(function).map_err(|cause| {
                io::Error::other(format!(
                    "the present function of {} cannot be probed safely, since {cause}",
                    driver.path
                ))
            })?;
            self.add_probes(&driver, vec![present_probe(site, "Vulkan", VULKAN_PRESENT)]);
        }
        Ok(())
    }

    fn tell_planned(&self, file: &OpenFile) {
        self.tell_linker(ToLinker::Planned {
            file: file.key,
            program: file.program.clone(),
        });
    }

    fn tell_linker(&self, message: ToLinker) {
        // A linker that has stopped attaches nothing more.
        let _ = self.linker.send(message);
    }
}

/// Whether the file may load libraries or start programs. A static program that is not Go's gives
/// no sure sign.
fn can_get_more_code(file: &OpenFile, is_program: bool) -> bool {
    let has_any = |names: &[&str]| {
        let patterns = Vec::from_iter(names.iter().map(|name| Pattern::new(name)));
        !Symbols::new(&file.image)
            .find_functions(&patterns, 0)
            .is_empty()
    };
    let is_go = is_program && has_any(&["runtime.main"]);
    let is_static = is_program && file.image.interpreter().is_none();
    file.image.imports_any(&LOADS_OR_STARTS)
        || if is_go {
            has_any(&GO_LOADS_OR_STARTS)
        } else {
            is_static
        }
}
