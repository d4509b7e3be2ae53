//! Finds out which languages each process can run, and tells the probes and the user.
//!
//! Until the probes are told, they search a process's stacks for every language. So a program loses
//! no script frames at its start, and a native one pays for the search only briefly.

use std::sync::Arc;
use std::sync::mpsc::Receiver;

use foldhash::{HashMap, HashSet};
use tracyd_ebpf::{GO_BIT, LanguageTable};
use tracyd_program::Target;
use tracyd_symbolize::{interpreters, is_go};

use crate::io_pool::{JobQueue, take_result};
use crate::process::open_module::OpenModule;
use crate::process::program::Program;
use crate::process::tasks::Tasks;

/// A few stacks catch an interpreter between two states. The user is told once more than this part
/// of them could not be read, and at least this many. During a session, the numbers are higher.
const MIN_UNREAD: (u64, u64) = (50, 10);
const MIN_UNREAD_SO_FAR: (u64, u64) = (2, 100);
/// No more than this many notices are given.
const MAX_NOTICES: usize = 16;

/// The languages of one program, with what the user should know about them.
struct Finding {
    program: Arc<Program>,
    languages: u32,
    problems: Vec<String>,
}

/// How many stacks have run one language's interpreter, and how many of them lack its frames.
#[derive(Clone, Copy, Default)]
pub struct ReadCount {
    pub stacks: u64,
    pub unread: u64,
}

/// Looks through the files of processes for interpreters, off the capture thread.
pub struct Survey {
    /// This is `None` without the probes.
    table: Option<LanguageTable>,
    queue: Arc<JobQueue>,
    /// The processes that have mapped no file since they were last looked at.
    current: HashSet<u32>,
    findings: Option<Receiver<Vec<Finding>>>,
    told: HashSet<String>,
}

impl Survey {
    pub fn new(table: Option<LanguageTable>, queue: Arc<JobQueue>) -> Self {
        Self {
            table,
            queue,
            current: HashSet::default(),
            findings: None,
            told: HashSet::default(),
        }
    }

    /// The process with this id is new, or has mapped a file.
    pub fn note_change(&mut self, pid: u32) {
        if self.current.remove(&pid) {
            self.table.iter().for_each(|it| it.forget(pid));
        }
    }

    /// Passes on what the last look has found, and starts the next. Returns messages for the user.
    pub fn upkeep(&mut self, tasks: &Tasks) -> Vec<String> {
        let mut problems = Vec::new();
        self.current.retain(|pid| tasks.processes.contains_key(pid));
        for finding in take_result(&mut self.findings).into_iter().flatten() {
            let pid = finding.program.pid();
            if finding.program.is_alive() && self.current.contains(&pid) {
                self.table
                    .iter()
                    .for_each(|it| it.set(pid, finding.languages));
            }
            problems.extend(finding.problems.into_iter().filter(|it| self.is_new(it)));
        }
        if self.findings.is_some() {
            return problems;
        }
        let due = (tasks.processes.iter())
            .filter(|(pid, it)| {
                !it.in_exec
                    && it.has_open_files()
                    && !it.loader.queue.is_busy()
                    && self.current.insert(**pid)
            })
            .map(|(_, it)| (it.program.clone(), it.program.code.read().unwrap().files()));
        let (due, has_probes) = (Vec::from_iter(due), self.table.is_some());
        if !due.is_empty() {
            let look = move || {
                due.into_iter()
                    .map(|(program, files)| look_at(program, &files, has_probes))
                    .collect()
            };
            self.findings = Some(self.queue.call(look));
        }
        problems
    }

    /// Does the last [`upkeep`](Self::upkeep), and waits for its result.
    pub fn finish(&mut self, tasks: &Tasks) -> Vec<String> {
        let mut problems = self.upkeep(tasks);
        self.queue.wait();
        problems.extend(self.upkeep(tasks));
        problems
    }

    /// Returns messages about the languages whose frames are often missing.
    pub fn review(&mut self, counts: &HashMap<&str, ReadCount>, is_last: bool) -> Vec<String> {
        let (divisor, least) = if is_last {
            MIN_UNREAD
        } else {
            MIN_UNREAD_SO_FAR
        };
        let bad = counts
            .iter()
            .filter(|(_, it)| it.unread >= least.max(it.stacks / divisor));
        bad.filter(|(language, _)| self.is_new(language))
            .map(|(language, ReadCount { stacks, unread })| {
                format!(
                    "{unread} of {stacks} stacks in {language} have only native frames, since the \
                     interpreter's memory could not be read or failed the checks; it may be in swap, or \
                     the build may have another layout than the released versions"
                )
            })
            .collect()
    }

    fn is_new(&mut self, subject: &str) -> bool {
        self.told.len() < MAX_NOTICES && self.told.insert(subject.into())
    }
}

/// Returns the languages that these files can run, as the probes' bits. It may block.
pub fn languages_of(files: &[Arc<OpenModule>]) -> u32 {
    let of_file = |file: &Arc<OpenModule>| match &file.image {
        Some(image) => (interpreters(image).iter())
            .filter(|it| it.unsupported_version().is_none())
            .fold(GO_BIT * u32::from(is_go(image)), |bits, it| {
                bits | it.language_bit()
            }),
        None if file.anonymous => 0,
        None => u32::MAX,
    };
    files.iter().map(of_file).fold(0, |bits, it| bits | it)
}

fn look_at(program: Arc<Program>, files: &[Arc<OpenModule>], has_probes: bool) -> Finding {
    let found = files.iter().flat_map(|file| {
        let interpreters = file.image.iter().flat_map(|it| interpreters(it));
        interpreters.map(|it| (&file.path, it.language(), it.unsupported_version()))
    });
    let problems = found.filter_map(|(path, language, version)| match version {
        Some(version) => Some(format!(
            "{path} is {language} {version}, whose frames tracyd cannot read, so its stacks have \
             only native frames; the manual's page on scripts lists the versions that work"
        )),
        None => (!has_probes).then(|| {
            format!("stacks have no {language} functions, since only the eBPF probes can read them")
        }),
    });
    Finding {
        program,
        languages: languages_of(files),
        problems: problems.collect(),
    }
}
