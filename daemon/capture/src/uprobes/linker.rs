//! The thread that keeps each process's uprobes in line with the plans of the files that it maps.
//!
//! A forked child inherits its parent's breakpoints, and with multi-links their hits are seen from
//! its first instruction. But whenever any link is closed, the kernel takes its breakpoints out of
//! every process that has no link of its own. So a child gets its links once it has lasted, or
//! before the linker closes any, and the links of ended programs are closed at quiet moments.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use nix::libc::ESRCH;
use tracyd_broker::{Broker, UprobeFacts, UprobeSite};
use tracyd_program::Target;
use tracyd_recording::{ModuleId, ProcessId, Time};
use tracyd_sys::lease::ReadLease;
use zerocopy::{FromZeros, IntoBytes};

use super::findings::Findings;
use super::messages::{ToLinker, ToPlanner};
use super::plan::{Plan, Plans, Probe, Role, Subject};
use crate::input::mapped_code::FileId;
use crate::process::program::Program;

const MILLISECOND: Time = 1_000_000;
const SECOND: Time = 1000 * MILLISECOND;
/// A writer of a probed file waits about this long for its probes to go.
const SWEEP_INTERVAL: Time = 50 * MILLISECOND;
/// Most children are gone or have executed another program by this age.
const CHILD_AGE: Time = SECOND;
/// A link outlasts its program by this much, since the next program may map the same file.
const UNUSED_TIME: Time = 300 * MILLISECOND;
/// While processes fork, unused links wait for up to this long, or until there are this many.
const MAX_UNUSED_TIME: Time = 30 * SECOND;
const MAX_UNUSED_LINKS: usize = 256;
/// A link's breakpoints are taken out within about this long of its closing.
const REMOVAL_TIME: Time = 50 * MILLISECOND;
/// What was let go is tried again after this long, so that one busy spell does not end its zones.
pub const RETRY_AFTER: Time = 60 * SECOND;
/// Past this many modules, all are forgotten, and the planner looks at each again.
const MAX_KNOWN_MODULES: usize = 65_536;

/// The state of the linker's thread.
pub struct Linker {
    broker: Arc<dyn Broker>,
    plans: Arc<Plans>,
    findings: Arc<Mutex<Findings>>,
    facts: Arc<OnceLock<UprobeFacts>>,
    planner: Sender<ToPlanner>,
    /// The key is the pid.
    programs: HashMap<u32, ProbedProgram>,
    links: HashMap<(u32, FileId), Link>,
    /// The modules that the planner has been given.
    known_modules: HashMap<ModuleId, FileId>,
    leases: HashMap<FileId, Option<ReadLease>>,
    /// The pids of the programs whose links may be out of date.
    outdated: HashSet<u32>,
    let_go: VecDeque<(Time, Vec<Arc<Subject>>)>,
    /// The session's first probes were in place at this time. Nothing before it counts as missed.
    settled_at: Option<Time>,
    last_fork: Time,
    last_removal: Time,
}

/// A program that maps files which may have probes.
struct ProbedProgram {
    program: Arc<Program>,
    /// Each file has the time since when the program has run it without its probes, if it has.
    files: HashMap<FileId, Option<Time>>,
    /// The time of its fork, for as long as it does with the breakpoints that it has inherited.
    inherits_since: Option<Time>,
}

/// The uprobes that one process has in one file.
struct Link {
    process: ProcessId,
    file: Arc<File>,
    sites: Vec<UprobeSite>,
    unused_since: Option<Time>,
}

impl Linker {
    pub fn new(
        broker: Arc<dyn Broker>,
        (plans, findings): (Arc<Plans>, Arc<Mutex<Findings>>),
        facts: Arc<OnceLock<UprobeFacts>>,
        planner: Sender<ToPlanner>,
    ) -> Self {
        Self {
            broker,
            plans,
            findings,
            facts,
            planner,
            programs: HashMap::default(),
            links: HashMap::default(),
            known_modules: HashMap::default(),
            leases: HashMap::default(),
            outdated: HashSet::default(),
            let_go: VecDeque::new(),
            settled_at: None,
            last_fork: 0,
            last_removal: 0,
        }
    }

    pub fn run(mut self, inbox: &Receiver<ToLinker>) {
        // The program pays for a function that is too hot until this thread has detached it.
        tracyd_sys::process::favour_this_thread();
        let mut next_sweep = 0;
        loop {
            let first = match self.programs.is_empty() && self.links.is_empty() {
                true => inbox.recv().map_err(RecvTimeoutError::from),
                false => inbox.recv_timeout(Duration::from_nanos(SWEEP_INTERVAL)),
            };
            let is_closed = matches!(first, Err(RecvTimeoutError::Disconnected));
            if is_closed
                || !first
                    .into_iter()
                    .chain(inbox.try_iter())
                    .all(|it| self.handle(it))
            {
                break;
            }
            self.update_outdated();
            if tracyd_sys::now() >= next_sweep {
                self.sweep();
                next_sweep = tracyd_sys::now() + SWEEP_INTERVAL;
            }
        }
        self.detach(|_, _| true);
    }

    /// Returns false if the thread is to end.
    fn handle(&mut self, message: ToLinker) -> bool {
        match message {
            ToLinker::Mapped {
                mapping,
                module,
                time,
            } => {
                let file = mapping.code.file;
                self.add_file(&mapping.program, file, Some(time));
                if self.known_modules.len() >= MAX_KNOWN_MODULES {
                    self.known_modules.clear();
                }
                if self.known_modules.insert(module, file).is_none() {
                    self.tell_planner(ToPlanner::Plan(mapping));
                }
            }
            ToLinker::Forked {
                parent,
                child,
                time,
            } => self.fork(&parent, child, time),
            ToLinker::Planned { file, program } => {
                self.add_file(&program, file, None);
                let users = self
                    .programs
                    .iter()
                    .filter(|(_, it)| it.files.contains_key(&file));
                self.outdated.extend(users.map(|(&pid, _)| pid));
            }
            ToLinker::LetGo(subjects) => {
                self.let_go.push_back((tracyd_sys::now(), subjects));
                self.outdated.extend(self.programs.keys());
            }
            ToLinker::OwnFrames(program) => _ = self.outdated.insert(program.pid()),
            ToLinker::ForPlanner(message) => self.tell_planner(message),
            ToLinker::Settled(_done) => {
                self.update_outdated();
                self.settled_at.get_or_insert_with(tracyd_sys::now);
            }
            ToLinker::Stop => return false,
        }
        true
    }

    fn add_file(&mut self, program: &Arc<Program>, file: FileId, since: Option<Time>) {
        let pid = program.pid();
        if !self
            .programs
            .get(&pid)
            .is_some_and(|it| Arc::ptr_eq(&it.program, program))
        {
            // A plan may be done only after its program has been replaced.
            if since.is_none() && !program.is_alive() {
                return;
            }
            let probed = ProbedProgram {
                program: program.clone(),
                files: HashMap::default(),
                inherits_since: None,
            };
            self.programs.insert(pid, probed);
        }
        if let Some(probed) = self.programs.get_mut(&pid) {
            probed.files.entry(file).or_insert(since);
        }
        self.outdated.insert(pid);
    }

    fn fork(&mut self, parent: &Arc<Program>, child: Arc<Program>, time: Time) {
        let Some(source) =
            (self.programs.get(&parent.pid())).filter(|it| Arc::ptr_eq(&it.program, parent))
        else {
            return;
        };
        let has_multi_links = self.facts.get().is_some_and(|it| it.has_multi_links != 0);
        let inherits = has_multi_links && time > self.last_removal + REMOVAL_TIME;
        let since = |of_parent: Option<Time>| (of_parent.is_some() || !inherits).then_some(time);
        let probed = ProbedProgram {
            files: source
                .files
                .iter()
                .map(|(&file, &it)| (file, since(it)))
                .collect(),
            program: child,
            inherits_since: inherits.then_some(time),
        };
        if !inherits {
            self.outdated.insert(probed.program.pid());
        }
        self.last_fork = time;
        self.programs.insert(probed.program.pid(), probed);
    }

    /// Brings the outdated programs' links up to date, those that only gain probes first.
    fn update_outdated(&mut self) {
        let mut pids = Vec::from_iter(self.outdated.drain());
        pids.sort_by_key(|pid| {
            self.programs
                .get(pid)
                .is_none_or(|it| it.inherits_since.is_none())
        });
        pids.into_iter().for_each(|pid| self.update(pid));
    }

    fn update(&mut self, pid: u32) {
        let Some(probed) = self.programs.get_mut(&pid) else {
            return;
        };
        probed.inherits_since = None;
        let program = probed.program.clone();
        let plans = self.plans.read().unwrap();
        let planned = |&file: &FileId| Some((file, plans.get(&file)?.clone()));
        let mut planned = Vec::from_iter(probed.files.keys().filter_map(planned));
        drop(plans);
        let is_of_zone = |probe: &Probe| probe.role.is_of_zone() && !probe.subject.is_let_go();
        let has_zones = planned
            .iter()
            .any(|(_, plan)| plan.probes().iter().any(is_of_zone));
        // What the user has named comes before what only serves it.
        planned.sort_by_key(|(_, plan)| !plan.probes().iter().any(|it| it.role.is_named()));
        for (file, plan) in planned {
            let is_wanted = |probe: &&Probe| match &probe.role {
                _ if probe.subject.is_let_go() => false,
                Role::Landing(_) => has_zones,
                role => !(role.is_of_default_frames() && program.has_own_frames()),
            };
            let mut probes = Vec::from_iter(plan.probes().iter().filter(is_wanted));
            // No call may begin before its end can be seen.
            probes.sort_by_key(|probe| probe.role.begins_zone());
            self.link(&program, file, &plan, &probes);
        }
    }

    fn link(&mut self, program: &Arc<Program>, file: FileId, plan: &Plan, probes: &[&Probe]) {
        let (pid, process) = (program.pid(), program.process());
        if self
            .links
            .get(&(pid, file))
            .is_some_and(|it| it.process != process)
        {
            self.detach(|&key, _| key == (pid, file));
        }
        let probed = self.programs.get_mut(&pid);
        let since = probed.and_then(|it| it.files.get_mut(&file)?.take());
        let sites = Vec::from_iter(probes.iter().map(|probe| probe.uprobe_site()));
        let before = self.links.get(&(pid, file)).map_or(&[][..], |it| &it.sites);
        if before == sites {
            return;
        }
        let (was_linked, is_named) = (
            !before.is_empty(),
            probes.iter().any(|it| it.role.is_named()),
        );
        if sites.len() < before.len() {
            self.last_removal = tracyd_sys::now();
        }
        let outcome = match program.is_alive() {
            true => self.attach(pid, file, plan, &sites),
            false => Err(io::Error::from_raw_os_error(ESRCH)),
        };
        match outcome {
            Err(error) if error.raw_os_error() != Some(ESRCH) => {
                let (path, mut findings) = (&plan.path, self.findings.lock().unwrap());
                match is_named {
                    true => findings.fail(format!("cannot probe {path}: {error}")),
                    false if probes.iter().any(|it| it.role.is_of_default_frames()) => {
                        findings.remark(format!(
                            "there are no frames from {path}, which cannot be probed: {error}"
                        ));
                    }
                    false => tracing::debug!(pid, path, "cannot probe: {error}"),
                }
            }
            _ if is_named && !was_linked => self.note_late(program, plan, since),
            _ => {}
        }
        let link = Link {
            process,
            file: plan.file.clone(),
            sites,
            unused_since: None,
        };
        // A link that has failed is kept too, so that it is not tried again.
        self.links.insert((pid, file), link);
        if !was_linked
            && probes
                .iter()
                .any(|it| matches!(it.role, Role::VulkanDevice))
        {
            self.tell_planner(ToPlanner::FindVulkanDevices(program.clone()));
        }
    }

    fn attach(
        &mut self,
        pid: u32,
        file: FileId,
        plan: &Plan,
        sites: &[UprobeSite],
    ) -> io::Result<()> {
        if self.facts.get().is_none() {
            let mut facts = UprobeFacts::new_zeroed();
            self.broker
                .uprobe_facts()?
                .read_exact(facts.as_mut_bytes())?;
            self.facts.get_or_init(|| facts);
        }
        // If the file were rewritten and loaded again, the probes would land inside its instructions.
        (self.leases.entry(file)).or_insert_with(|| ReadLease::take(&plan.file).ok());
        if !plan.is_current() {
            return Err(io::Error::other("it has changed"));
        }
        self.broker.set_uprobes(pid, &plan.file, sites)?;
        tracing::debug!(
            pid,
            path = plan.path,
            sites = sites.len(),
            "set the uprobes of a file"
        );
        Ok(())
    }

    /// Says that the program could call the file's functions from `since` until now, unseen.
    fn note_late(&self, program: &Program, plan: &Plan, since: Option<Time>) {
        let (Some(since), Some(settled_at)) = (since, self.settled_at) else {
            return;
        };
        let (since, now) = (since.max(settled_at), tracyd_sys::now());
        *program.probed_late.lock().unwrap() = Some(since..now);
        self.findings.lock().unwrap().remark_on(
            format!("late {}", plan.path),
            format!(
                "process {} got the probes of {} only {} ms after it had loaded or inherited the file; any calls in that time are not timed",
                program.pid(),
                plan.path,
                (now - since).div_ceil(MILLISECOND),
            ),
        );
    }

    fn sweep(&mut self) {
        let now = tracyd_sys::now();
        self.drop_changed_files();
        while let Some((_, subjects)) = self
            .let_go
            .pop_front_if(|(time, _)| *time + RETRY_AFTER <= now)
        {
            subjects
                .iter()
                .for_each(|subject| subject.set_let_go(false));
            self.outdated.extend(self.programs.keys());
        }
        self.programs.retain(|_, it| it.program.is_alive());
        for (&(pid, file), link) in &mut self.links {
            let user = self
                .programs
                .get(&pid)
                .filter(|it| it.program.process() == link.process);
            link.unused_since = match user.is_some_and(|it| it.files.contains_key(&file)) {
                true => None,
                false => link.unused_since.or(Some(now)),
            };
        }
        let is_unused_for =
            |link: &Link, time: Time| link.unused_since.is_some_and(|it| it + time <= now);
        let unused = |time: Time| {
            self.links
                .values()
                .filter(|it| is_unused_for(it, time))
                .count()
        };
        let closes = match unused(UNUSED_TIME) {
            0 => false,
            count => {
                self.last_fork + CHILD_AGE <= now
                    || count >= MAX_UNUSED_LINKS
                    || unused(MAX_UNUSED_TIME) > 0
            }
        };
        let is_due = |it: &ProbedProgram| {
            it.inherits_since
                .is_some_and(|it| closes || it + CHILD_AGE <= now)
        };
        (self.outdated).extend(
            self.programs
                .iter()
                .filter(|(_, it)| is_due(it))
                .map(|(&pid, _)| pid),
        );
        self.update_outdated();
        if closes {
            self.detach(|_, link| is_unused_for(link, UNUSED_TIME));
        }
        self.release_unused_files();
    }

    /// Takes all probes out of the files that are being written to, before the writer goes on.
    fn drop_changed_files(&mut self) {
        let plans = self.plans.read().unwrap();
        let is_changed = |file: &FileId, lease: &Option<ReadLease>| {
            lease.as_ref().is_some_and(ReadLease::is_broken)
                || plans.get(file).is_some_and(|it| !it.is_current())
        };
        let changed = self
            .leases
            .iter()
            .filter(|(file, lease)| is_changed(file, lease));
        let changed = Vec::from_iter(changed.map(|(&file, _)| file));
        drop(plans);
        for file in changed {
            for mut end in self.detach(|key, _| key.1 == file) {
                // The pipe has nothing to read, and ends when the probes are gone.
                let _ = end.read(&mut [0]);
            }
            self.programs
                .values_mut()
                .for_each(|it| _ = it.files.remove(&file));
            if let Some(plan) = self.forget(file) {
                self.findings.lock().unwrap().remark(format!(
                    "{} is being rewritten, so it has no probes until it is loaded again",
                    plan.path
                ));
            }
        }
    }

    /// Gives up the leases of files without probes, and the files that would keep a mount busy.
    fn release_unused_files(&mut self) {
        let linked: HashSet<FileId> = self.links.keys().map(|&(_, file)| file).collect();
        self.leases.retain(|file, _| linked.contains(file));
        let plans = self.plans.read().unwrap();
        let is_mapped =
            |file: &FileId| self.programs.values().any(|it| it.files.contains_key(file));
        let is_unused = |file: &FileId, plan: &Plan| {
            !linked.contains(file)
                && (!plan.is_on_lasting_mount || !plan.is_current())
                && !is_mapped(file)
        };
        let unused = plans.iter().filter(|(file, plan)| is_unused(file, plan));
        let unused = Vec::from_iter(unused.map(|(&file, _)| file));
        drop(plans);
        unused.into_iter().for_each(|file| _ = self.forget(file));
    }

    fn forget(&mut self, file: FileId) -> Option<Arc<Plan>> {
        self.leases.remove(&file);
        self.known_modules.retain(|_, known| *known != file);
        self.plans.write().unwrap().remove(&file)
    }

    /// Closes some links. Returns a pipe for each, which ends when its probes are gone.
    fn detach(&mut self, is_chosen: impl Fn(&(u32, FileId), &Link) -> bool) -> Vec<File> {
        let mut ends = Vec::new();
        for ((pid, _), link) in self.links.extract_if(|key, link| is_chosen(key, link)) {
            if !link.sites.is_empty() {
                self.last_removal = tracyd_sys::now();
                let end = self.broker.set_uprobes(pid, &link.file, &[]);
                ends.extend(
                    end.inspect_err(|error| tracing::debug!(pid, "cannot detach: {error}")),
                );
            }
        }
        ends
    }

    fn tell_planner(&self, message: ToPlanner) {
        // A planner that has finished plans nothing more.
        let _ = self.planner.send(message);
    }
}
