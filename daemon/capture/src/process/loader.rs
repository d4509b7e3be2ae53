//! Keeps one process's address space up to date, off the capture thread.
//!
//! Each change is a job in the process's queue, in the order of the kernel's records. So whenever
//! the queue is idle, the address space is that of the last record that capture has handled.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};

use tracyd_program::Target;
use tracyd_recording::Time;
use tracyd_sys::process::{MORE_DESCRIPTORS, is_out_of_descriptors};
use tracyd_sys::procfs::{ProcResource, cgroup_path};

use super::mapped_file::Audience;
use super::mappings::Code;
use super::modules::Modules;
use super::open_module::OpenModule;
use super::program::Program;
use crate::files::root::Root;
use crate::input::mapped_code::MappedCode;
use crate::io_pool::JobQueue;

/// Past this many waiting jobs, a process's further mappings count as lost, and are read later.
const MAX_WAITING_JOBS: usize = 100_000;

/// Opens the files that one process maps. Its methods return at once.
pub struct Loader {
    pub queue: Arc<JobQueue>,
    pid: u32,
    modules: Arc<Modules>,
    /// The root directory as last seen, which still serves when the process is gone.
    root: Mutex<Option<Arc<Root>>>,
}

impl Loader {
    pub fn new(pid: u32, modules: Arc<Modules>) -> Arc<Self> {
        Arc::new(Self {
            queue: modules.context.pool.queue(),
            pid,
            modules,
            root: Mutex::new(None),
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
            match root.and_then(Root::new) {
                Ok(root) => *this.root.lock().unwrap() = Some(root.into()),
                Err(error) => tracing::trace!(pid = this.pid, "cannot open its root: {error}"),
            }
        });
    }

    /// Puts the process's cgroup in the recording.
    pub fn read_cgroup(&self, program: &Arc<Program>) {
        let (context, program) = (self.modules.context.clone(), program.clone());
        self.queue.push(move || {
            let file = (context.broker).open(program.pid(), &ProcResource::Proc("cgroup".into()));
            if let Some(cgroup) = file
                .and_then(io::read_to_string)
                .as_deref()
                .ok()
                .and_then(cgroup_path)
            {
                (context.recording).set_process_cgroup(program.process(), cgroup);
            }
        });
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
            if let Some(cgroup) = recording.process(parent.process()).and_then(|it| it.cgroup) {
                recording.set_process_cgroup(program.process(), &cgroup);
            }
            if let Some(observer) = &source.modules.observer {
                observer.forked(&parent, &program, start);
            }
            let (code, root) = (parent.code.read().unwrap().clone(), source.root());
            let take_over = move || {
                let generate = |base| this.modules.generated(this.pid, root.as_ref(), start, base);
                let code = Code::forked(code, start, generate);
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
        let may_block = mapped.has_file() || !program.code.read().unwrap().has_generated();
        let (this, program) = (self.clone(), program.clone());
        let add = move || this.add(&program, audience, &mapped, time);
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
                this.add(&program, audience, &mapped, time);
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

    fn root(&self) -> Option<Arc<Root>> {
        self.root.lock().unwrap().clone()
    }

    /// The capture thread reads the address space, so no call that may block holds its lock.
    fn add(&self, program: &Arc<Program>, audience: Audience, mapped: &MappedCode, time: Time) {
        let (pid, root) = (program.pid(), self.root());
        let module = self
            .modules
            .open(pid, root.as_ref(), audience, mapped, time);
        let module = module.filter(|module| !module.anonymous);
        let needed = (module.is_none())
            .then(|| program.code.read().unwrap().needs_generated(mapped))
            .flatten();
        let generated =
            needed.map(|(start, base)| self.modules.generated(pid, root.as_ref(), start, base));
        if let Some(module) = &module {
            self.tell_of_mapping(program, module, mapped, time);
        }
        program.map(mapped, module, generated);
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
