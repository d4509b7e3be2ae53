//! Loads and attaches the probes. This is the part of the crate that needs privilege.

use std::fs;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::panic::resume_unwind;
use std::thread::{self, Scope, ScopedJoinHandle};

use aya::maps::{Array, HashMap, Map};
use aya::programs::{BtfTracePoint, Iter, Program, RawTracePoint, UProbe};
use aya::{Btf, Ebpf, EbpfLoader, Endianness};
use object::{Object, ObjectSection, ObjectSymbol};
use zerocopy::IntoBytes;

use crate::btf::KernelTypes;
use crate::config::ProbeConfig;
use crate::rings::{RINGS_PER_CPU, ring_stride};
use crate::{Config, Members, Task, host};

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probes.o"));

/// The scheduler's probes are attached last, so that they never meet a task whose start was not
/// recorded.
const TRACEPOINTS: [&str; 9] = [
    "task_newtask",
    "sched_process_exec",
    "sched_process_exit",
    "signal_generate",
    "signal_deliver",
    "sched_switch",
    "sched_waking",
    "sched_wakeup_new",
    "sched_migrate_task",
];
/// These are loaded only with [`Config::samples`].
const FOR_PROFILES: [&str; 5] = [
    "sample",
    "sched_switch",
    "sched_waking",
    "sched_wakeup_new",
    "sched_migrate_task",
];

/// These report the hits of uprobes. One of them is loaded once a session needs it.
const FOR_HITS: [&str; 2] = ["notifier_run", "consumer"];

/// The size of the `wanted` map.
const WANTED_PER_PASS: usize = 1024;
/// Each pass reaches at least one more generation of descendants. The limit keeps a program that
/// forks without end from holding up the call; the caller then searches again later.
const ADOPTION_PASSES: usize = 64;
/// The probes' maps have a fixed size, and remember handled faults for this many threads and as
/// many processes. Past that the oldest is forgotten, and is not named as a crash's cause.
const REMEMBERED_FAULTS: usize = 1024;
/// On Linux 6.1 each CPU sets this many entries aside, and a CPU that finds none evicts live ones.
const LRU_RESERVE_PER_CPU: usize = 128;
/// A read takes half of the kernel's buffer, since the iterator would run twice for a record that
/// overflows it.
const ITERATOR_READ_SIZE: usize = 16 << 10;

/// The reason why the probes could not be loaded or used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "this kernel has no BTF type information ({0}); use Linux 6.1 or later, built with \
         CONFIG_DEBUG_INFO_BTF, as Debian's, Ubuntu's and Fedora's kernels are"
    )]
    NoBtf(String),
    #[error(
        "not permitted to load eBPF probes; run tracyd with sudo, or give it CAP_BPF and CAP_PERFMON"
    )]
    NotPermitted,
    #[error(
        "this kernel can lock up when an eBPF probe copies a stack; update it to Linux 6.1.36 or \
         a later 6.1, or to 6.4 or later"
    )]
    LocksUp,
    #[error(
        "the kernel's lockdown keeps eBPF probes from reading its memory; boot with \
         lockdown=integrity in place of lockdown=confidentiality"
    )]
    LockedDown,
    #[error("cannot start a thread ({0}); raise the limit on tasks")]
    NoThread(io::Error),
    #[error("cannot {action} (tracyd needs Linux 6.1 or later on x86-64)")]
    Kernel { action: String, source: Cause },
}

impl Error {
    /// Whether the kernel itself is the cause, so that no privilege or higher limit would help.
    pub fn is_of_kernel(&self) -> bool {
        !matches!(self, Self::NotPermitted | Self::NoThread(_))
    }
}

type Cause = Box<dyn std::error::Error + Send + Sync>;

fn attempt<T>(action: &str, work: impl FnOnce() -> Result<T, Cause>) -> Result<T, Error> {
    work().map_err(|source| {
        let first: &dyn std::error::Error = &*source;
        let denied = std::iter::successors(Some(first), |error| error.source())
            .filter_map(|error| error.downcast_ref::<io::Error>())
            .any(|error| error.raw_os_error() == Some(nix::libc::EPERM));
        if denied {
            Error::NotPermitted
        } else if host::is_locked_down() {
            Error::LockedDown
        } else {
            Error::Kernel {
                action: action.to_owned(),
                source,
            }
        }
    })
}

/// Attached probes, which follow no process until told to.
pub struct Probes(Ebpf);

impl Probes {
    pub fn load(config: &Config) -> Result<Self, Error> {
        if host::can_lock_up() {
            return Err(Error::LocksUp);
        }
        // `EbpfLoader::new` reads the kernel's BTF too and does not share it, so the two reads run
        // in parallel.
        let (loader, btf) = thread::scope(|scope| {
            let loader = start(scope, EbpfLoader::new)?;
            let btf = kernel_types();
            Ok::<_, Error>((joined(loader), btf))
        })?;
        let btf = btf.map_err(|error| Error::NoBtf(error.to_string()))?;
        let create = || create_maps(loader, config, &btf);
        let mut ebpf = attempt("create the probes' maps", create)?;
        let is_needed = |name: &str| config.samples || !FOR_PROFILES.contains(&name);
        thread::scope(|scope| {
            let btf = &btf;
            let loads: Vec<_> = (ebpf.programs_mut())
                .filter(|(name, _)| is_needed(name) && !FOR_HITS.contains(name))
                .map(|(name, program)| start(scope, move || verify(name, program, btf)))
                .collect::<Result<_, _>>()?;
            loads.into_iter().try_for_each(joined)
        })?;
        for name in TRACEPOINTS.into_iter().filter(|name| is_needed(name)) {
            attempt(&format!("attach the {name} probe"), || {
                Ok(program::<BtfTracePoint>(&mut ebpf, name)?.attach()?)
            })?;
        }
        Ok(Self(ebpf))
    }

    /// The program to set on each sampling perf event. A crash monitor has none.
    pub fn sampler(&self) -> BorrowedFd<'_> {
        let descriptor = self
            .0
            .program("sample")
            .and_then(|program| program.fd().ok());
        descriptor.expect("the sampler was loaded").as_fd()
    }

    /// Reports the trap of every breakpoint in the followed processes from now on, whichever process
    /// its uprobe was attached to. `try_out` has to hit a uprobe. If it fails or its trap goes
    /// unseen, so does this, and nothing stays attached.
    pub fn report_traps<T>(&mut self, try_out: impl FnOnce() -> io::Result<T>) -> Result<T, Error> {
        let outcome = attempt("watch breakpoints", || {
            let probe = program::<RawTracePoint>(&mut self.0, "notifier_run")?;
            probe.load()?;
            probe.attach("notifier_run")?;
            let outcome = try_out()?;
            let map = self.0.map("hit_source").ok_or("the object lacks a map")?;
            let [notifier, ..]: [u64; 3] = Array::try_from(map)?.get(&0, 0)?;
            (notifier != 0)
                .then_some(outcome)
                .ok_or("no trap was seen".into())
        });
        if outcome.is_err() {
            // It may not have been loaded.
            let _ = program::<RawTracePoint>(&mut self.0, "notifier_run").map(|it| it.unload());
        }
        outcome
    }

    /// The program to set on each uprobe's perf event, where traps cannot be reported.
    pub fn uprobe_program(&mut self) -> Result<OwnedFd, Error> {
        attempt("load the probe for functions", || {
            let probe = program::<UProbe>(&mut self.0, "consumer")?;
            if probe.fd().is_err() {
                probe.load()?;
            }
            Ok(probe.fd()?.as_fd().try_clone_to_owned()?)
        })
    }

    /// Returns the descriptor for [`crate::Rings::open`].
    pub fn rings(&self) -> io::Result<OwnedFd> {
        self.map_descriptor("rings")
    }

    /// Returns the descriptors for [`crate::Events::open`].
    pub fn events(&self) -> io::Result<[OwnedFd; 3]> {
        Ok([
            self.map_descriptor("events")?,
            self.map_descriptor("last_stacks")?,
            self.map_descriptor("hits")?,
        ])
    }

    /// Returns the set of followed processes. A crash monitor's is empty.
    pub fn members(&self) -> io::Result<Members> {
        Members::open(self.map_descriptor("members")?)
    }

    /// How often the kernel has skipped a probe for a start, an exec, an exit or a signal, of any
    /// task on the host. It does while another task is preempted inside that probe on the same CPU,
    /// which only recent kernels allow.
    pub fn skipped_runs(&self) -> io::Result<u64> {
        let skipped = |name: &str| {
            let program = self.0.program(name)?.fd().ok()?.as_fd().as_raw_fd();
            let info = fs::read_to_string(format!("/proc/self/fdinfo/{program}")).ok()?;
            let count = (info.lines()).find_map(|line| line.strip_prefix("recursion_misses:"))?;
            count.trim().parse::<u64>().ok()
        };
        let probes = (TRACEPOINTS.into_iter()).filter(|name| !FOR_PROFILES.contains(name));
        let sum: Option<u64> = probes.map(skipped).sum();
        sum.ok_or_else(|| io::Error::other("the kernel does not count skipped probes"))
    }

    /// Follows these processes and all their descendants, present and future, without stopping
    /// them. Returns every followed thread, for [`Task::list`].
    pub fn follow(&mut self, pids: &[u32]) -> Result<Vec<u8>, Error> {
        attempt("list the threads to follow", || {
            for batch in pids.chunks(WANTED_PER_PASS) {
                self.set_wanted(batch, true)?;
                let adopted = self.iterate("adopt");
                self.set_wanted(batch, false)?;
                adopted?;
            }
            // A child whose id is below its parent's is met before its parent is followed.
            let mut tasks = self.iterate("adopt")?;
            for _ in 0..ADOPTION_PASSES {
                if !Task::list(&tasks).any(|task| task.is_newly_followed()) {
                    break;
                }
                tasks = self.iterate("adopt")?;
            }
            Ok(tasks)
        })
    }

    /// Looks at each thread of one followed process, for [`crate::ThreadSnapshot::list`].
    pub fn inspect(&mut self, pid: u32) -> Result<Vec<u8>, Error> {
        attempt("look at the threads", || {
            self.set_wanted(&[pid], true)?;
            let threads = self.iterate("inspect");
            self.set_wanted(&[pid], false)?;
            threads
        })
    }

    fn set_wanted(&mut self, pids: &[u32], present: bool) -> Result<(), Cause> {
        let map = self.0.map_mut("wanted").ok_or("the object lacks a map")?;
        let mut wanted = HashMap::<_, u32, u8>::try_from(map)?;
        for pid in pids {
            if present {
                wanted.insert(pid, 1, 0)?;
            } else if wanted.get(pid, 0).is_ok() {
                wanted.remove(pid)?;
            }
        }
        Ok(())
    }

    fn iterate(&mut self, name: &str) -> Result<Vec<u8>, Cause> {
        let iterator = program::<Iter>(&mut self.0, name)?;
        let link = iterator.attach()?;
        let mut file = iterator.take_link(link)?.into_file()?;
        let (mut tasks, mut piece) = (Vec::new(), [0; ITERATOR_READ_SIZE]);
        loop {
            match file.read(&mut piece) {
                Ok(0) => return Ok(tasks),
                Ok(size) => tasks.extend_from_slice(&piece[..size]),
                // The kernel pauses after a million tasks that gave no record.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn map_descriptor(&self, name: &str) -> io::Result<OwnedFd> {
        match self.0.map(name) {
            Some(Map::Array(map) | Map::RingBuf(map)) => map.fd().as_fd().try_clone_to_owned(),
            _ => Err(io::Error::other(format!(
                "the probes have no map named {name}"
            ))),
        }
    }
}

fn start<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>, Error> {
    (thread::Builder::new().spawn_scoped(scope, work)).map_err(Error::NoThread)
}

fn joined<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

fn kernel_types() -> Result<Btf, Cause> {
    const PATH: &str = "/sys/kernel/btf/vmlinux";
    let kernel = fs::read(PATH).map_err(|error| format!("{PATH}: {error}"))?;
    let kernel =
        KernelTypes::parse(&kernel).ok_or_else(|| format!("{PATH} has an unknown format"))?;
    let object = OBJECT.to_vec();
    let own = object::File::parse(&*object)?
        .section_by_name(".BTF")
        .map(|it| it.data().map(<[u8]>::to_vec));
    let own = own.ok_or("the object has no types")??;
    let own = KernelTypes::parse(&own).ok_or("the object has no types")?;
    let hooks = TRACEPOINTS.map(|name| format!("btf_trace_{name}"));
    let hooks = hooks.iter().map(String::as_str).chain(["bpf_iter_task"]);
    let names: Vec<_> = own.names().chain(hooks).collect();
    Ok(Btf::parse(&kernel.keeping(&names), Endianness::default())?)
}

fn verify(name: &str, program: &mut Program, btf: &Btf) -> Result<(), Error> {
    attempt(&format!("load the {name} probe"), || match program {
        Program::PerfEvent(sampler) => Ok(sampler.load()?),
        Program::Iter(iterator) => Ok(iterator.load("task", btf)?),
        Program::BtfTracePoint(probe) => Ok(probe.load(name, btf)?),
        _ => Err("the object has a program of an unknown kind".into()),
    })
}

fn create_maps(loader: EbpfLoader<'static>, config: &Config, btf: &Btf) -> Result<Ebpf, Cause> {
    // Without samples the rings take no room, so CPUs that may be plugged in later get them too.
    let cpus = match config.samples {
        false => aya::util::nr_cpus().map_err(|(_, error)| error)?,
        true => host::present_cpus()?,
    };
    let follows_all = config.follows_all;
    let config = ProbeConfig::new(config, cpus)?;
    let faults = (REMEMBERED_FAULTS + cpus * LRU_RESERVE_PER_CPU) as u32;
    let object = with_value_size("rings", ring_stride(config.ring_bytes as usize) as u32)?;
    // This shortens the loader's lifetime, so that it can borrow the locals above.
    let mut loader: EbpfLoader = loader;
    if follows_all {
        loader.map_max_entries("members", 1);
    }
    Ok(loader
        .btf(Some(btf))
        .override_global("config", config.as_bytes(), true)
        .map_max_entries("rings", (cpus * RINGS_PER_CPU) as u32)
        .map_max_entries("cpus", cpus as u32)
        .map_max_entries("events", config.events_bytes)
        .map_max_entries("last_stacks", config.last_stacks_bytes)
        .map_max_entries("hits", config.hits_bytes)
        .map_max_entries("fault_budgets", faults)
        .map_max_entries("last_faults", faults)
        .load(&object)?)
}

/// The object with one map's value size changed, which aya has no setting for.
fn with_value_size(map: &str, size: u32) -> Result<Vec<u8>, Cause> {
    const VALUE_SIZE_OFFSET: usize = 8;
    let mut bytes = OBJECT.to_vec();
    let elf = object::File::parse(&*bytes)?;
    let section = elf
        .section_by_name("maps")
        .and_then(|section| section.file_range());
    let ((start, _), symbol) = section
        .zip(elf.symbol_by_name(map))
        .ok_or("the object lacks a map")?;
    let at = (start + symbol.address()) as usize + VALUE_SIZE_OFFSET;
    bytes[at..at + size_of::<u32>()].copy_from_slice(&size.to_ne_bytes());
    Ok(bytes)
}

fn program<'a, P>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut P, Cause>
where
    &'a mut P: TryFrom<&'a mut Program, Error = aya::programs::ProgramError>,
{
    Ok(ebpf
        .program_mut(name)
        .ok_or("the object lacks a program")?
        .try_into()?)
}
