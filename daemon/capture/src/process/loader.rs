//! Keeps one process's address space up to date, off the capture thread.
//!
//! Each change is a job in the process's queue, in the order of the kernel's records. So whenever
//! the queue is idle, the address space is that of the last record that capture has handled.

use std::io::{self, ErrorKind};
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tracyd_program::Target;
use tracyd_recording::Time;
use tracyd_symbolize::{Image, ProcessAddress};
use tracyd_sys::process::{MORE_DESCRIPTORS, is_out_of_descriptors};
use tracyd_sys::procfs::{ProcResource, cgroup_path};

use super::copied_code::{Layout, MappedFiles};
use super::mapped_file::Audience;
use super::mappings::Code;
use super::modules::Modules;
use super::moved_code::Searches;
use super::open_module::OpenModule;
use super::program::Program;
use crate::files::root::Root;
use crate::input::mapped_code::MappedCode;
use crate::io_pool::JobQueue;
use crate::symbols::perf_map::pid_of_dump;

/// Past this many waiting jobs, a process's further mappings count as lost, and are read later.
const MAX_WAITING_JOBS: usize = 100_000;

/// Opens the files that one process maps. Its methods return at once.
pub struct Loader {
    pub queue: Arc<JobQueue>,
    pid: u32,
    modules: Arc<Modules>,
    /// The root directory as last seen, which still serves when the process is gone.
    root: Mutex<Option<Arc<Root>>>,
    files: Mutex<MappedFiles>,
    searches: Mutex<Searches>,
    has_probed_cgroup: AtomicBool,
}

impl Loader {
    pub fn new(pid: u32, modules: Arc<Modules>) -> Arc<Self> {
        Arc::new(Self {
            queue: modules.context.pool.queue(),
            pid,
            modules,
            root: Mutex::new(None),
            files: Mutex::default(),
            searches: Mutex::default(),
            has_probed_cgroup: false.into(),
        })
    }

    pub fn open_root(self: &Arc<Self>) {
        let this = self.clone();
        self.queue.push(move || {
            let root = this
                .modules
                .context
                .broker
                .open(this.pid, &ProcResource::Root);
            match root.and_then(|it| this.modules.root(it)) {
                Ok(root) => *this.root.lock().unwrap() = Some(root),
                Err(error) => tracing::trace!(pid = this.pid, "cannot open its root: {error}"),
            }
        });
    }

    /// Puts the process's cgroup in the recording, unless the probes report it meanwhile.
    pub fn read_cgroup(self: &Arc<Self>, program: &Arc<Program>) {
        let (this, program) = (self.clone(), program.clone());
        self.queue.push(move || {
            let context = &this.modules.context;
            let file = (context.broker).open(program.pid(), &ProcResource::Proc("cgroup".into()));
            if let Some(cgroup) = file
                .and_then(io::read_to_string)
                .as_deref()
                .ok()
                .and_then(cgroup_path)
                && !this.has_probed_cgroup.load(Ordering::Relaxed)
            {
                (context.recording).set_process_cgroup(program.process(), cgroup);
            }
        });
    }

    /// Puts in the recording the cgroup that the probes have reported.
    pub fn set_cgroup(&self, program: &Program, path: &str) {
        // Where only cgroup v1 is used, the probes see every process at the root.
        if path != "/" {
            self.has_probed_cgroup.store(true, Ordering::Relaxed);
        }
        let recording = &self.modules.context.recording;
        if path != "/"
            || recording
                .process(program.process())
                .is_some_and(|it| it.cgroup.is_none())
        {
            recording.set_process_cgroup(program.process(), path);
        }
    }

    /// Gives `program`, which was forked at `start`, the root, cgroup and mappings of its parent.
    pub fn inherit(
        self: &Arc<Self>,
        program: &Arc<Program>,
        (parent_loader, parent): (&Arc<Self>, &Arc<Program>),
        start: Time,
    ) {
        // Making the child's module for generated code takes a call to the broker.
        let may_block =
            parent_loader.queue.is_busy() || parent.code.read().unwrap().has_generated();
        let reservation = may_block.then(|| self.queue.reserve());
        let (source, parent) = (parent_loader.clone(), parent.clone());
        let (this, program) = (self.clone(), program.clone());
        parent_loader.queue.run_in_order(move || {
            let recording = &source.modules.context.recording;
            if let Some(cgroup) = recording.process(parent.process()).and_then(|it| it.cgroup)
                && !this.has_probed_cgroup.load(Ordering::Relaxed)
            {
                recording.set_process_cgroup(program.process(), &cgroup);
            }
            if let Some(observer) = &source.modules.observer {
                observer.forked(&parent, &program, start);
            }
            let (code, root) = (parent.code.read().unwrap().clone(), source.root());
            *program.unopened.lock().unwrap() = parent.unopened.lock().unwrap().clone();
            let take_over = move || {
                let generate = |base| this.modules.generated(this.pid, root.as_ref(), start, base);
                let mut code = Code::forked(code, start, generate);
                code.record_runtime(&this.modules.context.recording);
                *program.code.write().unwrap() = code;
                *this.root.lock().unwrap() = root;
            };
            match reservation {
                Some(reservation) => reservation.fill(take_over),
                None => take_over(),
            }
        });
    }

    /// Returns false if the mapping was dropped, because too many wait.
    pub fn map(
        self: &Arc<Self>,
        program: &Arc<Program>,
        audience: Audience,
        mapped: MappedCode,
        time: Time,
    ) -> bool {
        if self.queue.waiting_jobs() >= MAX_WAITING_JOBS {
            return false;
        }
        // Short programs map the same few files, and a thread's wake-up would cost more than they do.
        if !self.queue.is_busy()
            && let Some(module) =
                (self.modules).find_open(self.root().as_ref(), audience, &mapped, time)
            && !module.anonymous
        {
            self.tell_of_mapping(program, &module, &mapped, time);
            program.map(&mapped, Some(module), None);
            return true;
        }
        // A JIT makes many mappings, and only its first needs any call.
        let may_block = mapped.has_file() || self.queue.is_busy() || {
            let code = program.code.read().unwrap();
            !code.has_generated() || code.may_be_copy(&mapped)
        };
        let (this, program) = (self.clone(), program.clone());
        let add = move || {
            let may_be_copy = program.code.read().unwrap().may_be_copy(&mapped);
            this.add(&program, audience, &mapped, may_be_copy, time);
        };
        match may_block {
            true => self.queue.push(add),
            false => self.queue.run_in_order(add),
        }
        true
    }

    /// Reads the mappings from `/proc`, through any of these threads.
    pub fn read_mappings(
        self: &Arc<Self>,
        program: &Arc<Program>,
        audience: Audience,
        tids: Vec<u32>,
        time: Time,
    ) {
        let (this, program) = (self.clone(), program.clone());
        self.queue.push(move || {
            for mapped in this.list_mappings(&tids) {
                this.add(&program, audience, &mapped, true, time);
                this.queue.note_progress();
            }
        });
    }

    /// Lists a mapping, for [`open_listed`](Self::open_listed).
    pub fn list(&self, program: &Arc<Program>, mapped: MappedCode) {
        let program = program.clone();
        self.queue
            .run_in_order(move || program.unopened.lock().unwrap().push(mapped));
    }

    /// Lists the mappings from `/proc` in the place of those that are open, and so lets go of their files.
    pub fn list_all(self: &Arc<Self>, program: &Arc<Program>, tids: Vec<u32>) {
        let (this, program) = (self.clone(), program.clone());
        self.queue.push(move || {
            let mut mappings = this.list_mappings(&tids);
            // Each process would get a module of generated code for this page.
            mappings.retain(|it| !it.is_vsyscall_page());
            // A process that has just exited may still have stacks in the rings.
            if !mappings.is_empty() {
                mappings.shrink_to_fit();
                *program.unopened.lock().unwrap() = mappings;
                let closed = program.code.write().unwrap().take();
                drop(closed);
            }
        });
    }

    pub fn open_listed(self: &Arc<Self>, program: &Arc<Program>, audience: Audience, time: Time) {
        let (this, program) = (self.clone(), program.clone());
        self.queue.push(move || {
            let listed = mem::take(&mut *program.unopened.lock().unwrap());
            for mapped in listed {
                this.add(&program, audience, &mapped, true, time);
                this.queue.note_progress();
            }
        });
    }

    /// Looks for [code that has moved](super::moved_code), unless the last search was too recent.
    pub fn find_moved_code(
        self: &Arc<Self>,
        program: &Arc<Program>,
        audience: Audience,
        time: Time,
    ) {
        if !self.searches.lock().unwrap().begin(time) {
            return;
        }
        let (this, program) = (self.clone(), program.clone());
        self.queue.push(move || {
            let is_known = |address| {
                let code = program.code.read().unwrap();
                code.space.locate(ProcessAddress(address)).is_some()
            };
            // The kernel joins anonymous mappings, and `mremap` can also make one longer.
            let is_new = |it: &MappedCode| !is_known(it.start) || !is_known(it.end - 1);
            for mapped in this.list_mappings(&[]).into_iter().filter(is_new) {
                this.add(&program, audience, &mapped, true, time);
                this.searches.lock().unwrap().note_success();
                this.queue.note_progress();
            }
        });
    }

    /// Takes the next step in dropping the mappings that the program has unmapped, if one is due.
    pub fn prune(
        self: &Arc<Self>,
        program: &Arc<Program>,
        tids: impl Fn() -> Vec<u32>,
        time: Time,
    ) {
        let mut pruner = program.pruner.lock().unwrap();
        let (is_due, wants_maps) = (pruner.is_due(time), pruner.take_request_for_maps());
        drop(pruner);
        if is_due {
            let program = program.clone();
            self.queue.run_in_order(move || {
                let mut code = program.code.write().unwrap();
                program.pruner.lock().unwrap().finish(&mut code, time);
            });
        } else if wants_maps {
            let (this, program, tids) = (self.clone(), program.clone(), tids());
            self.queue.push(move || {
                let maps = this.list_mappings(&tids);
                program.pruner.lock().unwrap().begin(&maps);
            });
        }
    }

    pub fn root(&self) -> Option<Arc<Root>> {
        self.root.lock().unwrap().clone()
    }

    /// The capture thread reads the address space, so no call that may block holds its lock.
    fn add(
        &self,
        program: &Arc<Program>,
        audience: Audience,
        mapped: &MappedCode,
        may_be_copy: bool,
        time: Time,
    ) {
        let (pid, root) = (program.pid(), self.root());
        // A runtime maps its jitdump only to show it to profilers.
        let dump_pid = pid_of_dump(mapped.label().as_ref());
        let open = || (self.modules).open(pid, root.as_ref(), audience, mapped, time);
        let module = dump_pid.is_none().then(open).flatten();
        let raw_file = (module.as_ref())
            .filter(|it| it.anonymous && !mapped.is_deleted())
            .map(|it| it.id);
        let module = module.filter(|module| !module.anonymous);
        // A copy on huge pages may be in a file of its own, even with the ELF header.
        let may_be_copy =
            may_be_copy && !mapped.is_vsyscall_page() && (module.is_none() || mapped.is_deleted());
        let broker = &*self.modules.context.broker;
        // A process that has crashed or exited shows nothing, but its own file was still loaded.
        if may_be_copy
            && !self.files.lock().unwrap().update(broker, pid, time)
            && program.code.read().unwrap().is_in_executable(mapped.start)
        {
            return;
        }
        let needed = (module.is_none())
            .then(|| program.code.read().unwrap().needs_generated(mapped))
            .flatten();
        let generated =
            needed.map(|(start, base)| self.modules.generated(pid, root.as_ref(), start, base));
        if let Some(module) = &module {
            self.tell_of_mapping(program, module, mapped, time);
        }
        program.map(mapped, module, generated);
        if raw_file.is_some() {
            program.code.write().unwrap().set_raw_file(mapped, raw_file);
        }
        if may_be_copy {
            self.map_original(program, audience, mapped, time);
        }
        let map = dump_pid.and_then(|named_for| {
            (program.code.read().unwrap().jit_map()).filter(|it| it.wants_dump(named_for))
        });
        if let Some(map) = map {
            (self.modules).open_dump(pid, root, audience, mapped, &map);
        }
    }

    /// Maps a file's code in the place of `copy`, if that is a copy of it.
    fn map_original(&self, program: &Program, audience: Audience, copy: &MappedCode, time: Time) {
        let (pid, root, broker) = (self.pid, self.root(), &*self.modules.context.broker);
        let read_layout = |mapping: &MappedCode| {
            let read = |file| Ok(Image::open(file).ok().map(|it| Layout::of(&it)));
            let layout = (self.modules).with_file(pid, root.as_ref(), audience, mapping, read);
            layout.ok()?
        };
        let originals = self.files.lock().unwrap().originals(copy, read_layout);
        for original in originals {
            let module =
                (self.modules).open(pid, root.as_ref(), audience, &original.neighbour, time);
            let image = module.as_ref().and_then(|it| it.image.as_deref());
            if image.is_some_and(|image| !original.is_replaced(image, broker, pid)) {
                for part in &original.parts {
                    program.map(part, module.clone(), None);
                }
                break;
            }
        }
    }

    fn tell_of_mapping(
        &self,
        program: &Arc<Program>,
        module: &OpenModule,
        code: &MappedCode,
        time: Time,
    ) {
        if let Some((observer, file)) = self.modules.observer.as_ref().zip(module.file) {
            observer.mapped(program, self.root().as_ref(), file, code, time);
        }
    }

    fn list_mappings(&self, tids: &[u32]) -> Vec<MappedCode> {
        let (pid, broker) = (self.pid, &self.modules.context.broker);
        // The first thread may have exited, and its entry then shows no mappings.
        let entries = tids.iter().map(|tid| format!("task/{tid}/maps"));
        for entry in ["maps".to_owned()].into_iter().chain(entries) {
            let list = (broker.open(pid, &ProcResource::Proc(entry))).and_then(MappedCode::list);
            let problem = match list.map(Vec::from_iter) {
                Ok(mappings) if !mappings.is_empty() => return mappings,
                Err(error) if error.kind() == ErrorKind::PermissionDenied => format!(
                    "not permitted to read the mappings of process {pid}; run tracyd with sudo, \
                     or give it CAP_SYS_PTRACE"
                ),
                Err(error) if is_out_of_descriptors(&error) => format!(
                    "cannot read the mappings of process {pid} ({error}); {MORE_DESCRIPTORS}"
                ),
                // This thread is exiting.
                Ok(_) | Err(_) => continue,
            };
            self.modules.report(problem);
            break;
        }
        Vec::new()
    }
}
