//! Attaches and detaches a session's uprobes.

use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::fs::File;
use std::hint::black_box;
use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Instant;

use tracyd_ebpf::{MultiLinker, Probes};
use tracyd_sys::fs::path_of;
use tracyd_sys::mount::MountLocation;
use tracyd_sys::{breakpoints, perf};

use crate::interface::{UprobeFacts, UprobeSite};

/// Each link takes a descriptor. A session gets no more, and is told so.
const MAX_LINKS: usize = 2048;
/// Each probe of a multi-link takes kernel memory. A session gets no more, and is told so.
const MAX_LINKED_SITES: usize = 1 << 18;
/// Without multi-links, each probe takes some 80 ms to detach, one after the other.
const MAX_PERF_EVENTS: usize = 512;
/// Closing waits for the kernel, so it has threads of its own. Past this many, the caller waits.
const MAX_CLOSING_THREADS: usize = 256;
const CLOSING_STACK_BYTES: usize = 64 << 10;

/// The cost of a hit is the median of so many runs of so many hits.
const TIMED_RUNS: usize = 5;
const HITS_PER_RUN: u32 = 16;
/// The probes do not record their own process, which saves about this much of a hit.
const RECORDING_NS: u64 = 400;

/// The uprobes of one session. They are all detached when this is dropped.
pub struct Uprobes {
    method: Method,
    pub facts: UprobeFacts,
    /// The key is a process, and the device and inode of a file.
    attached: HashMap<(u32, (u32, u32), u64), Vec<Link>>,
}

enum Method {
    MultiLinks(MultiLinker),
    /// Each site has a perf event, which runs this program.
    PerfEvents(OwnedFd),
}

/// A descriptor, and the probes that last for as long as it is open.
struct Link {
    sites: Vec<UprobeSite>,
    _descriptor: OwnedFd,
}

impl Uprobes {
    /// Tries the ways to attach a uprobe, the better one first.
    pub fn start(probes: &mut Probes) -> io::Result<Self> {
        let with_multi_links = || Self::measured(Method::MultiLinks(MultiLinker::new()?));
        probes.report_traps(with_multi_links).or_else(|error| {
            tracing::debug!(?error, "each uprobe needs a perf event of its own");
            let program = probes.uprobe_program().map_err(io::Error::other)?;
            Self::measured(Method::PerfEvents(program))
        })
    }

    /// Probes two functions of this process, to see that the method works and what it costs.
    fn measured(method: Method) -> io::Result<Self> {
        let functions = [breakpoints::emulated, breakpoints::stepped];
        let site = |function| Ok(UprobeSite(breakpoints::file_offset(function)?, 0));
        let sites: io::Result<Vec<UprobeSite>> = functions.into_iter().map(site).collect();
        let mut links = Vec::new();
        let program = File::open("/proc/self/exe")?;
        method.attach(std::process::id(), &program, &sites?, &mut links)?;
        let [emulated_ns, stepped_ns] = functions.map(|it| time_per_call(it) + RECORDING_NS);
        let facts = UprobeFacts {
            emulated_ns,
            stepped_ns,
            has_multi_links: matches!(method, Method::MultiLinks(_)).into(),
        };
        tracing::debug!(?facts, "uprobes work");
        close(links, None);
        Ok(Self {
            method,
            facts,
            attached: HashMap::new(),
        })
    }

    /// See [`Broker::set_uprobes`](crate::Broker::set_uprobes). If it fails, the process has no
    /// uprobes in the file.
    pub fn set(&mut self, pid: u32, file: &File, sites: &[UprobeSite]) -> io::Result<File> {
        let (place, (ends, end)) = (MountLocation::of(file)?, io::pipe()?);
        let key = (pid, place.device, place.inode);
        let wanted: HashSet<&UprobeSite> = sites.iter().collect();
        let (mut links, mut unwanted): (Vec<Link>, Vec<Link>) =
            (self.attached.remove(&key).into_iter().flatten())
                .partition(|link| link.sites.iter().all(|site| wanted.contains(site)));
        let mut taken: HashSet<UprobeSite> =
            links.iter().flat_map(|it| &it.sites).copied().collect();
        let missing = Vec::from_iter(sites.iter().copied().filter(|&site| taken.insert(site)));
        // The old link is closed only after the new one is there, so that no call is missed.
        let outcome = match missing.is_empty() {
            true => Ok(()),
            false => (self.check_room(taken.len()))
                .and_then(|()| self.method.attach(pid, file, &missing, &mut links)),
        };
        if outcome.is_err() {
            unwanted.append(&mut links);
        } else if !links.is_empty() {
            self.attached.insert(key, links);
        }
        close(unwanted, Some(end));
        outcome.map(|()| OwnedFd::from(ends).into())
    }

    fn check_room(&self, more_sites: usize) -> io::Result<()> {
        let links = || self.attached.values().flatten();
        let sites = more_sites + links().map(|link| link.sites.len()).sum::<usize>();
        let limit = match self.method {
            Method::PerfEvents(_) if sites > MAX_PERF_EVENTS => {
                format!("{MAX_PERF_EVENTS} probes on arm64 or before Linux 6.6")
            }
            _ if sites > MAX_LINKED_SITES => format!("{MAX_LINKED_SITES} probes"),
            _ if links().count() >= MAX_LINKS => format!("probes in {MAX_LINKS} mapped files"),
            _ => return Ok(()),
        };
        Err(io::Error::other(format!(
            "a session may have {limit}; name fewer functions or processes"
        )))
    }
}

impl Drop for Uprobes {
    fn drop(&mut self) {
        for (_, links) in self.attached.drain() {
            close(links, None);
        }
    }
}

impl Method {
    /// Adds to `links` what it has attached, also if it fails.
    fn attach(
        &self,
        pid: u32,
        file: &File,
        sites: &[UprobeSite],
        links: &mut Vec<Link>,
    ) -> io::Result<()> {
        let path = CString::new(path_of(file).into_os_string().into_vec())?;
        let pair = |&UprobeSite(offset, semaphore): &UprobeSite| (offset, semaphore);
        match self {
            Self::MultiLinks(linker) => links.push(Link {
                _descriptor: linker.link(pid, &path, &Vec::from_iter(sites.iter().map(pair)))?,
                sites: sites.to_vec(),
            }),
            Self::PerfEvents(program) => {
                for site in sites {
                    links.push(Link {
                        _descriptor: perf::open_uprobe(pid, &path, pair(site), program.as_fd())?,
                        sites: vec![*site],
                    });
                }
            }
        }
        Ok(())
    }
}

/// Closes links in the background, and then `end`.
fn close(links: Vec<Link>, end: Option<PipeWriter>) {
    /// Each closing thread of any session holds a clone.
    static CLOSING: LazyLock<Arc<()>> = LazyLock::new(Arc::default);
    if links.is_empty() || Arc::strong_count(&CLOSING) > MAX_CLOSING_THREADS {
        return drop((links, end));
    }
    let held = (links, end, CLOSING.clone());
    let builder = thread::Builder::new().name("detach".into());
    // A thread that cannot start drops what it was given.
    let _ = (builder.stack_size(CLOSING_STACK_BYTES)).spawn(move || {
        tracyd_sys::process::favour_this_thread();
        drop(held);
    });
}

fn time_per_call(function: extern "C" fn()) -> u64 {
    let mut runs = [(); TIMED_RUNS].map(|()| {
        let start = Instant::now();
        (0..HITS_PER_RUN).for_each(|_| black_box(function)());
        start.elapsed() / HITS_PER_RUN
    });
    runs.sort_unstable();
    runs[TIMED_RUNS / 2].as_nanos() as u64
}
