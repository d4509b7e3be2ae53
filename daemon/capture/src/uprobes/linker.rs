//! The thread that keeps each process's uprobes in line with the plans of the files that it maps.
//!
//! A forked child inherits its parent's breakpoints, and with multi-links their hits are seen from
//! its first instruction. But whenever any link is closed, the kernel takes its breakpoints out of
//! every process that has no link of its own. So a child gets its links once it has lasted, or
//! before the linker closes any, and the links of ended programs are closed at quiet moments.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use nix::libc::ESRCH;
use tracyd_program::Target;
use tracyd_recording::{Event, Hold, ProcessId, Source, Time};

use super::links::{Link, Links};
use super::messages::{ToLinker, ToPlanner};
use super::plan::{Plan, Probe, Role, Subject};
use super::shared::Shared;
use crate::process::mapped_file::FileVersion;
use crate::process::program::Program;

const MILLISECOND: Time = 1_000_000;
const SECOND: Time = 1000 * MILLISECOND;
/// A writer of a probed file waits about this long for its probes to go.
const SWEEP_INTERVAL: Time = 50 * MILLISECOND;
/// Most children are gone or have executed another program by this age.
const CHILD_AGE: Time = SECOND;
/// An ended program is remembered for this long, since word of its forks and its plans may be late.
const ENDED_PROGRAM_MEMORY: Time = 5 * SECOND;
/// A link outlasts its program by this much, since the next program may map the same file.
const UNUSED_LINK_TIME: Time = 300 * MILLISECOND;
/// While processes fork, unused links wait for up to this long, or until there are this many.
const MAX_UNUSED_LINK_TIME: Time = 30 * SECOND;
const MAX_UNUSED_LINKS: usize = 256;
/// A plan keeps its file open. It outlasts the file's programs by this much, for the next run.
const UNUSED_PLAN_TIME: Time = 10 * SECOND;
/// A link's breakpoints are taken out within about this long of its closing.
const REMOVAL_TIME: Time = 50 * MILLISECOND;
/// What was let go is tried again after this long, so that one busy spell does not end its zones.
pub const RETRY_AFTER: Time = 60 * SECOND;
/// A lack of probes is recorded again this often, since old history makes room.
const GAP_INTERVAL: Time = 2 * SECOND;
/// Past this many files, all are forgotten, and the planner looks at each again.
const MAX_KNOWN_FILES: usize = 65_536;
/// The user hears of this many files whose probes came late.
const MAX_LATE_REMARKS: usize = 5;

/// The state of the linker's thread.
pub struct Linker {
    shared: Arc<Shared>,
    planner: Sender<ToPlanner>,
    links: Links,
    /// The key is the pid.
    programs: HashMap<u32, ProbedProgram>,
    /// The files that the planner has been given, each with the last time at which it was in use.
    known_files: HashMap<FileVersion, Time>,
    /// The pids of the programs whose links may be out of date.
    outdated: HashSet<u32>,
    let_go: VecDeque<(Time, Vec<Arc<Subject>>)>,
    /// The session's first probes were in place at this time. Nothing before it counts as missed.
    settled_at: Option<Time>,
    late_files: HashSet<String>,
    last_fork: Time,
    next_gaps: Time,
    is_ending: bool,
}

/// A program that maps files which may have probes.
struct ProbedProgram {
    /// It would otherwise keep the program's files open after its end.
    program: Weak<Program>,
    process: ProcessId,
    files: HashMap<FileVersion, FileState>,
    /// The time of its fork, for as long as it does with the breakpoints that it has inherited.
    inherits_since: Option<Time>,
    ended_at: Option<Time>,
    _process: Hold,
}

/// Whether a program has the probes of one of its files.
#[derive(Clone, Copy, PartialEq)]
enum FileState {
    /// The process has yet to map it, in this program or a later one.
    Expected,
    /// The program could run its code from this time on, and may have no probes in it.
    Unprobed(Time),
    /// It has had them since this time, through a link or from its parent.
    Probed(Time),
    /// They could not be attached, or had to go.
    Failed,
}

impl ProbedProgram {
    fn living(&self) -> Option<Arc<Program>> {
        self.program.upgrade().filter(|it| it.is_alive())
    }
}

impl Linker {
    pub fn new(shared: &Arc<Shared>, planner: Sender<ToPlanner>) -> Self {
        Self {
            shared: shared.clone(),
            planner,
            links: Links::new(shared.clone()),
            programs: HashMap::default(),
            known_files: HashMap::default(),
            outdated: HashSet::default(),
            let_go: VecDeque::new(),
            settled_at: None,
            late_files: HashSet::default(),
            last_fork: 0,
            next_gaps: 0,
            is_ending: false,
        }
    }

    pub fn run(mut self, inbox: &Receiver<ToLinker>) {
        // The program pays for a function that is too hot until this thread has detached it.
        tracyd_sys::process::favour_this_thread();
        let mut next_sweep = 0;
        loop {
            let is_idle = self.programs.is_empty() && self.shared.plans.read().unwrap().is_empty();
            let first = match is_idle {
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
            self.drop_rewritten_files();
            self.update_outdated();
            if tracyd_sys::now() >= next_sweep {
                self.sweep();
                next_sweep = tracyd_sys::now() + SWEEP_INTERVAL;
            }
        }
        self.links.detach(|_, _| true);
    }

    /// Returns false if the thread is to end.
    fn handle(&mut self, message: ToLinker) -> bool {
        match message {
            ToLinker::Mapped { mapping, time } => {
                let state = self.program(&mapping.program).files.entry(mapping.file);
                let state = state.or_insert(FileState::Expected);
                if *state == FileState::Expected {
                    *state = FileState::Unprobed(time);
                }
                self.outdated.insert(mapping.program.pid());
                if self.known_files.len() >= MAX_KNOWN_FILES {
                    self.known_files.clear();
                }
                if self
                    .known_files
                    .insert(mapping.file, tracyd_sys::now())
                    .is_none()
                {
                    self.tell_planner(ToPlanner::Plan(mapping));
                }
            }
            ToLinker::Forked {
                parent,
                child,
                time,
            } => self.fork(&parent, &child, time),
            ToLinker::Planned { file, program } => {
                self.known_files.insert(file, tracyd_sys::now());
                if program.is_alive() {
                    self.program(&program)
                        .files
                        .entry(file)
                        .or_insert(FileState::Expected);
                }
                let users = self
                    .programs
                    .iter()
                    .filter(|(_, it)| it.files.contains_key(&file));
                self.outdated.extend(users.map(|(&pid, _)| pid));
            }
            ToLinker::Unopened(file) => _ = self.known_files.remove(&file),
            ToLinker::LetGo(subjects) => {
                self.let_go.push_back((tracyd_sys::now(), subjects));
                self.outdated.extend(self.programs.keys());
                self.next_gaps = 0;
            }
            ToLinker::OwnFrames(program) => _ = self.outdated.insert(program.pid()),
            ToLinker::Left(pid) if self.links.attached.keys().any(|key| key.0 == pid) => {
                self.link_children(Time::MAX);
                self.links.detach(|key, _| key.0 == pid);
            }
            ToLinker::Left(_) => {}
            ToLinker::ForPlanner(message) => self.tell_planner(message),
            ToLinker::Settled(_done) => {
                self.update_outdated();
                self.settled_at.get_or_insert_with(tracyd_sys::now);
            }
            ToLinker::DetachAll => {
                self.update_outdated();
                self.is_ending = true;
                self.links.detach(|_, _| true);
            }
            ToLinker::Stop => return false,
        }
        true
    }

    /// The entry of a program, which takes the place of any earlier one of its pid.
    fn program(&mut self, program: &Arc<Program>) -> &mut ProbedProgram {
        let (pid, process, weak) = (program.pid(), program.process(), Arc::downgrade(program));
        let mut files = HashMap::default();
        if let Some(earlier) = (self.programs.get(&pid)).filter(|it| !it.program.ptr_eq(&weak)) {
            files.clone_from(&earlier.files);
            files.retain(|_, state| *state == FileState::Expected && earlier.process == process);
            self.update(pid);
            self.programs.remove(&pid);
        }
        self.programs.entry(pid).or_insert_with(|| ProbedProgram {
            program: weak,
            process,
            files,
            inherits_since: None,
            ended_at: None,
            _process: self.shared.recording.hold(process),
        })
    }

    fn fork(&mut self, parent: &Arc<Program>, child: &Arc<Program>, time: Time) {
        let source = self.programs.get(&parent.pid());
        let Some(source) = source.filter(|it| it.program.ptr_eq(&Arc::downgrade(parent))) else {
            return;
        };
        let has_multi_links = self
            .shared
            .facts
            .get()
            .is_some_and(|it| it.has_multi_links != 0);
        let keeps_breakpoints = has_multi_links && time > self.links.last_removal + REMOVAL_TIME;
        let state = |(&file, &state): (&FileVersion, &FileState)| {
            let link = self.links.get((parent.pid(), file), source.process);
            let since = match (link, state) {
                (_, FileState::Expected) => return None,
                (Some(link), _) => Some(link.attached_at),
                (None, FileState::Probed(since)) => Some(since),
                (None, _) => None,
            };
            Some(
                match since.filter(|&since| keeps_breakpoints && since < time) {
                    Some(since) => (file, FileState::Probed(since)),
                    None => (file, FileState::Unprobed(time)),
                },
            )
        };
        let files: HashMap<FileVersion, FileState> =
            source.files.iter().filter_map(state).collect();
        let lacks_probes = (files.iter()).any(|(&file, state)| {
            matches!(state, FileState::Unprobed(_)) && self.shared.plan(file).is_some()
        });
        if lacks_probes {
            self.outdated.insert(child.pid());
        }
        self.last_fork = time;
        let probed = self.program(child);
        (probed.files, probed.inherits_since) = (files, Some(time));
    }

    /// Gives links of their own to the children that were forked before this time.
    fn link_children(&mut self, time: Time) {
        let due = self
            .programs
            .iter()
            .filter(|(_, it)| it.inherits_since.is_some_and(|it| it < time));
        self.outdated.extend(due.map(|(&pid, _)| pid));
        self.update_outdated();
    }

    fn update_outdated(&mut self) {
        let mut pids = Vec::from_iter(self.outdated.drain());
        // Children that only have their parents' breakpoints come first, before any link is replaced.
        pids.sort_by_key(|pid| {
            self.programs
                .get(pid)
                .is_none_or(|it| it.inherits_since.is_none())
        });
        pids.into_iter().for_each(|pid| self.update(pid));
    }

    /// Attaches what the plans of a program's files have for it, and detaches the rest.
    fn update(&mut self, pid: u32) {
        let Some(probed) = self.programs.get_mut(&pid) else {
            return;
        };
        probed.inherits_since = None;
        let (program, process) = (probed.living().filter(|_| !self.is_ending), probed.process);
        let has_own_frames = program.as_ref().is_some_and(|it| it.has_own_frames());
        let planned = |(&file, &state): (&FileVersion, &FileState)| {
            (state != FileState::Failed).then_some((file, state, self.shared.plan(file)?))
        };
        let mut planned = Vec::from_iter(probed.files.iter().filter_map(planned));
        let is_timed = |probe: &Probe| probe.role.is_of_zone() && !probe.subject.is_let_go();
        let has_zones = planned
            .iter()
            .any(|(.., plan)| plan.probes().iter().any(is_timed));
        // The files that only have landings can wait.
        planned.sort_by_key(|(.., plan)| !plan.probes().iter().any(|it| it.role.is_named()));
        for (file, state, plan) in planned {
            let is_wanted = |probe: &&Probe| match &probe.role {
                _ if probe.subject.is_let_go() => false,
                Role::Landing(_) => has_zones,
                role => !(role.is_of_default_frames() && has_own_frames),
            };
            let mut probes = Vec::from_iter(plan.probes().iter().filter(is_wanted));
            // No call may begin before its end can be seen.
            probes.sort_by_key(|probe| probe.role.begins_zone());
            let sites = probes.iter().map(|probe| probe.uprobe_site()).collect();
            let was_linked = self.links.get((pid, file), process).is_some();
            let outcome = match &program {
                Some(_) => self.links.set((pid, file), process, &plan, sites),
                None => Err(io::Error::from_raw_os_error(ESRCH)),
            };
            let new_state = self.account(pid, (file, state), &plan, &probes, outcome);
            self.programs
                .entry(pid)
                .and_modify(|it| _ = it.files.insert(file, new_state));
            if let Some(program) = program
                .as_ref()
                .filter(|_| !was_linked && new_state != FileState::Failed)
                && probes
                    .iter()
                    .any(|it| matches!(it.role, Role::VulkanDevice))
            {
                self.tell_planner(ToPlanner::FindVulkanDevices(program.clone()));
            }
        }
    }

    /// Tells the user and the recording of any time for which a program lacks a file's probes.
    /// Returns the file's new state.
    fn account(
        &mut self,
        pid: u32,
        (file, state): (FileVersion, FileState),
        plan: &Plan,
        probes: &[&Probe],
        outcome: io::Result<()>,
    ) -> FileState {
        let (path, probed) = (&plan.path, &self.programs[&pid]);
        let is_named = probes.iter().any(|it| it.role.is_named());
        if let Some(error) = outcome.err().filter(|it| it.raw_os_error() != Some(ESRCH)) {
            match is_named {
                true => self
                    .shared
                    .findings()
                    .fail(format!("cannot probe {path}: {error}")),
                false if probes.iter().any(|it| it.role.is_of_default_frames()) => {
                    let text =
                        format!("there are no frames from {path}, which cannot be probed: {error}");
                    self.shared.findings().remark(text);
                }
                false => tracing::debug!(pid, path, "cannot probe: {error}"),
            }
            self.record_gap(probed.process, plan.zone_subjects());
            return FileState::Failed;
        }
        let FileState::Unprobed(since) = state else {
            return state;
        };
        let attached_at = self
            .links
            .get((pid, file), probed.process)
            .map(|it| it.attached_at);
        let until = attached_at.unwrap_or_else(tracyd_sys::now);
        let since = since.max(self.settled_at.unwrap_or(Time::MAX));
        if is_named && since < until {
            match probed.program.upgrade().filter(|_| attached_at.is_some()) {
                // The capture thread sees from the first hit whether calls were likely in that time.
                Some(program) => *program.probed_late.lock().unwrap() = Some(since..until),
                None => self.record_gap(probed.process, plan.zone_subjects()),
            }
            if self.late_files.len() < MAX_LATE_REMARKS && self.late_files.insert(path.clone()) {
                self.shared.findings().remark(format!(
                    "process {pid} had {path} for {} ms without its probes; any calls in that time are not timed",
                    (until - since).div_ceil(MILLISECOND),
                ));
            }
        }
        FileState::Probed(until)
    }

    /// Marks the process's zones of these subjects as partial.
    fn record_gap(&self, process: ProcessId, subjects: Vec<&Arc<Subject>>) {
        if !subjects.is_empty() {
            let (mut lane, time) = (
                self.shared.recording.lane(Source::Probes { process }),
                tracyd_sys::now(),
            );
            for subject in subjects {
                let location = lane.intern_location(&subject.location);
                lane.push(&Event::Untimed { time, location });
            }
        }
    }

    fn sweep(&mut self) {
        let now = tracyd_sys::now();
        while let Some((_, subjects)) = self
            .let_go
            .pop_front_if(|(time, _)| *time + RETRY_AFTER <= now)
        {
            subjects
                .iter()
                .for_each(|subject| subject.set_let_go(false));
            self.outdated.extend(self.programs.keys());
        }
        self.forget_unused_programs(now);
        let is_unused_for =
            |link: &Link, time: Time| link.unused_since.is_some_and(|it| it + time <= now);
        let unused = |time: Time| {
            self.links
                .attached
                .values()
                .filter(|it| is_unused_for(it, time))
                .count()
        };
        let closes = match unused(UNUSED_LINK_TIME) {
            0 => false,
            count => {
                self.last_fork + CHILD_AGE <= now
                    || count >= MAX_UNUSED_LINKS
                    || unused(MAX_UNUSED_LINK_TIME) > 0
            }
        };
        self.link_children(if closes {
            Time::MAX
        } else {
            now.saturating_sub(CHILD_AGE)
        });
        if closes {
            self.links
                .detach(|_, link| is_unused_for(link, UNUSED_LINK_TIME));
            self.links.release_leases();
        }
        self.forget_unused_plans(now);
        if now >= self.next_gaps {
            self.next_gaps = now + GAP_INTERVAL;
            self.record_lasting_gaps();
        }
    }

    /// Notes which programs have ended, which files they have unmapped, and so which links are unused.
    fn forget_unused_programs(&mut self, now: Time) {
        for (&(pid, file), link) in &mut self.links.attached {
            let user = self
                .programs
                .get_mut(&pid)
                .filter(|it| it.process == link.process);
            let is_used = user.is_some_and(|probed| {
                let (state, program) = (probed.files.get(&file), probed.living());
                let is_unmapped = |it: &Arc<Program>| {
                    matches!(state, Some(&FileState::Probed(since)) if since + CHILD_AGE < now)
                        && !it.code.read().unwrap().has_file(file)
                };
                // From a cold disk, an exec and its libraries can take seconds.
                if state == Some(&FileState::Expected) {
                    return true;
                }
                if program.as_ref().is_some_and(is_unmapped) {
                    probed.files.remove(&file);
                }
                program.is_some() && probed.files.contains_key(&file)
            });
            link.unused_since = if is_used {
                None
            } else {
                link.unused_since.or(Some(now))
            };
        }
        self.programs.retain(|_, it| {
            it.living().is_some() || *it.ended_at.get_or_insert(now) + ENDED_PROGRAM_MEMORY > now
        });
    }

    /// Closes the files that no program maps: at once where they would keep a mount busy.
    fn forget_unused_plans(&mut self, now: Time) {
        let is_used = |file: &FileVersion| {
            self.links.attached.keys().any(|key| key.1 == *file)
                || self
                    .programs
                    .values()
                    .any(|it| it.ended_at.is_none() && it.files.contains_key(file))
        };
        self.shared.plans.write().unwrap().retain(|file, plan| {
            // The linker has yet to hear of a new plan.
            let Some(last_used) = self.known_files.get_mut(file) else {
                return true;
            };
            if is_used(file) {
                *last_used = now;
            }
            let grace = if plan.is_on_lasting_mount {
                UNUSED_PLAN_TIME
            } else {
                UNUSED_LINK_TIME
            };
            *last_used + grace > now || self.known_files.remove(file).is_none()
        });
    }

    fn record_lasting_gaps(&self) {
        for probed in self.programs.values().filter(|it| it.ended_at.is_none()) {
            let lacks = |state: FileState| state == FileState::Failed || !self.let_go.is_empty();
            for (&file, &state) in probed.files.iter().filter(|(_, it)| lacks(**it)) {
                if let Some(plan) = self.shared.plan(file) {
                    let mut subjects = plan.zone_subjects();
                    subjects.retain(|it| state == FileState::Failed || it.is_let_go());
                    self.record_gap(probed.process, subjects);
                }
            }
        }
    }

    /// A program that goes on with a file's old content gets no probes there again.
    fn drop_rewritten_files(&mut self) {
        for file in self.links.detach_rewritten() {
            let Some(plan) = self.shared.plans.write().unwrap().remove(&file) else {
                continue;
            };
            self.known_files.remove(&file);
            let users = self
                .programs
                .values_mut()
                .filter_map(|it| it.files.remove(&file).map(|_| it.living()));
            for program in Vec::from_iter(users.flatten()) {
                self.record_gap(program.process(), plan.zone_subjects());
            }
            self.shared.findings().remark(format!(
                "{} is being rewritten, so it has no probes until it is loaded again",
                plan.path
            ));
        }
    }

    fn tell_planner(&self, message: ToPlanner) {
        // A planner that has finished plans nothing more.
        let _ = self.planner.send(message);
    }
}
