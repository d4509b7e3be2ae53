//! The probes of one session. This and their loader are the parts of the crate that need privilege.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use zerocopy::{FromBytes, IntoBytes};

use crate::error::attempt;
use crate::load::{FOR_LIFECYCLE, Maps};
use crate::{Audience, Config, Error, Members, Programs, TRACES_TRAPS, Task, bpf};

/// The size of the `wanted` map.
const WANTED_PER_PASS: usize = 1024;
/// Each pass reaches at least one more generation of descendants. The limit keeps a program that
/// forks without end from holding up the call; the caller then searches again later.
const ADOPTION_PASSES: usize = 64;
/// A read takes half of the kernel's buffer, since the iterator would run twice for a record that
/// overflows it.
const ITERATOR_READ_SIZE: usize = 16 << 10;

/// Loaded probes with their buffers. Once they are attached, they follow no process until told to.
pub struct Probes {
    links: Vec<OwnedFd>,
    programs: Programs,
    buffers: Maps,
    /// How many runs the kernel had skipped before the probes were attached.
    skipped_before: u64,
}

impl Probes {
    /// Has the kernel verify the probes, which takes far longer than to attach them.
    pub fn load(config: &Config) -> Result<Self, Error> {
        Programs::load(config).map(Self::new)
    }

    /// Gives programs that have served another session new buffers.
    pub fn reuse(programs: Programs) -> Result<Self, Error> {
        let buffers = programs.new_buffers()?;
        Ok(Self::new((programs, buffers)))
    }

    fn new((programs, buffers): (Programs, Maps)) -> Self {
        Self {
            links: Vec::new(),
            programs,
            buffers,
            skipped_before: 0,
        }
    }

    /// Detaches the probes, and returns their programs if those can serve another session. The perf
    /// events that run them must be closed by now.
    pub fn into_programs(mut self) -> Option<Programs> {
        self.links.clear();
        // The perf events of uprobes are closed in the background, and may still run this one.
        let is_in_use = self.programs.get("consumer").is_some();
        (!is_in_use && self.programs.reset().is_ok()).then_some(self.programs)
    }

    /// See [`Programs::suit`].
    pub fn suit(&self, config: &Config) -> bool {
        self.programs.suit(config)
    }

    pub fn config(&self) -> &Config {
        &self.programs.config
    }

    /// Attaches the probes, until they are dropped.
    pub fn attach(&mut self, audience: Audience) -> Result<(), Error> {
        assert!(self.config().may_restrict || audience.only.is_none());
        attempt("tell the probes whom they serve", || {
            Ok(self.programs.maps[".data.audience"].set(0, audience.words().as_bytes())?)
        })?;
        self.skipped_before = self.skipped_runs().unwrap_or(0);
        for name in self.programs.tracepoints() {
            let program = self.programs.get_or_verify(name)?;
            let attach = || Ok(bpf::attach(program, None)?);
            (self.links).push(attempt(&format!("attach the {name} probe"), attach)?);
        }
        Ok(())
    }

    /// Whether each CPU needs a perf event of [`crate::SampleSource::MinorFaults`].
    pub fn needs_fault_events(&self) -> bool {
        self.config().samples_heap || (self.config().samples_growth && !self.programs.traces_faults)
    }

    /// The program to set on each sampling perf event. A crash monitor has none.
    pub fn sampler(&self) -> BorrowedFd<'_> {
        self.programs.get("sample").expect("the sampler was loaded")
    }

    /// Does for a tracepoint's perf event what [`sampler`](Self::sampler) does for others.
    pub fn tracepoint_sampler(&mut self) -> Result<BorrowedFd<'_>, Error> {
        self.programs.get_or_verify("sample_tracepoint")
    }

    /// Reports the trap of every breakpoint in the followed processes from now on, whichever process
    /// its uprobe was attached to. `try_out` has to hit a uprobe. If it fails or its trap goes
    /// unseen, so does this, and nothing stays attached.
    pub fn report_traps<T>(&mut self, try_out: impl FnOnce() -> io::Result<T>) -> Result<T, Error> {
        attempt("watch breakpoints", || {
            TRACES_TRAPS
                .then_some(())
                .ok_or("no tracepoint sees them")?;
            let program = self.programs.get_or_verify("notifier_run")?;
            let link = bpf::attach(program, Some(c"notifier_run"))?;
            let outcome = try_out()?;
            let source = self.programs.maps["hit_source"].get(0)?;
            if matches!(u64::read_from_prefix(&source), Ok((0, _))) {
                return Err("no trap was seen".into());
            }
            self.links.push(link);
            Ok(outcome)
        })
    }

    /// The program to set on each uprobe's perf event, where traps cannot be reported.
    pub fn uprobe_program(&mut self) -> Result<OwnedFd, Error> {
        let program = self.programs.get_or_verify("consumer")?;
        attempt("share the probe for functions", || {
            Ok(program.try_clone_to_owned()?)
        })
    }

    /// Has the kernel name its own addresses. Each gets a line, which is `NAME+0xOFFSET/0xSIZE` and
    /// perhaps a module, or else the address.
    pub fn name_in_kernel(&mut self, addresses: &[u64]) -> io::Result<Vec<u8>> {
        let program = self.programs.get_or_verify("name_address");
        let program = program.map_err(io::Error::other)?.try_clone_to_owned()?;
        let mut lines = Vec::new();
        for &address in addresses {
            bpf::run(program.as_fd(), address)?;
            let name = self.programs.maps["kernel_name"].get(0)?;
            lines.extend(name.into_iter().take_while(|&byte| byte != 0));
            lines.push(b'\n');
        }
        Ok(lines)
    }

    /// Returns the descriptor for [`crate::Rings::open`].
    pub fn rings(&self) -> io::Result<OwnedFd> {
        self.buffer("rings")
    }

    /// Returns the descriptors for [`crate::Events::open`].
    pub fn events(&self) -> io::Result<[OwnedFd; 3]> {
        Ok([
            self.buffer("events")?,
            self.buffer("last_stacks")?,
            self.buffer("hits")?,
        ])
    }

    /// Returns the descriptor for [`crate::LanguageTable::open`].
    pub fn languages(&self) -> io::Result<OwnedFd> {
        self.buffer("languages")
    }

    /// Returns the set of followed processes. A crash monitor's is empty.
    pub fn members(&self) -> io::Result<Members> {
        Members::open(self.buffer("members")?)
    }

    fn buffer(&self, name: &str) -> io::Result<OwnedFd> {
        self.buffers[name].as_fd().try_clone_to_owned()
    }

    /// How often the kernel has skipped a probe for a start, an exec, an exit or a signal, of any
    /// task on the host. It does while another task is preempted inside that probe on the same CPU,
    /// which only recent kernels allow.
    pub fn skipped_runs(&self) -> io::Result<u64> {
        let skipped = |name: &str| {
            let program = self.programs.get(name)?.as_raw_fd();
            let info = fs::read_to_string(format!("/proc/self/fdinfo/{program}")).ok()?;
            let count = (info.lines()).find_map(|line| line.strip_prefix("recursion_misses:"))?;
            count.trim().parse::<u64>().ok()
        };
        let sum: Option<u64> = FOR_LIFECYCLE.into_iter().map(skipped).sum();
        let sum =
            sum.ok_or_else(|| io::Error::other("the kernel does not count skipped probes"))?;
        Ok(sum - self.skipped_before)
    }

    /// Follows these processes and all their descendants, present and future, without stopping
    /// them. Returns every followed thread, for [`Task::list`].
    pub fn follow(&mut self, pids: &[u32]) -> Result<Vec<u8>, Error> {
        attempt("list the threads to follow", || {
            for batch in pids.chunks(WANTED_PER_PASS) {
                self.iterate("adopt", batch)?;
            }
            // A child whose id is below its parent's is met before its parent is followed.
            let mut tasks = self.iterate("adopt", &[])?;
            for _ in 0..ADOPTION_PASSES {
                if !Task::list(&tasks).any(|task| task.is_newly_followed()) {
                    break;
                }
                tasks = self.iterate("adopt", &[])?;
            }
            Ok(tasks)
        })
    }

    /// Looks at each thread of one followed process, for [`crate::ThreadSnapshot::list`].
    pub fn inspect(&mut self, pid: u32) -> Result<Vec<u8>, Error> {
        attempt("look at the threads", || {
            Ok(self.iterate("inspect", &[pid])?)
        })
    }

    /// Runs an iterator over all tasks, which acts on the `wanted` processes.
    fn iterate(&self, name: &str, wanted: &[u32]) -> io::Result<Vec<u8>> {
        let table = &self.programs.maps["wanted"];
        table.clear()?;
        wanted.iter().try_for_each(|&pid| table.set(pid, &[1]))?;
        let program = self.programs.get(name).expect("the iterators were loaded");
        let mut file = File::from(bpf::iterate(program)?);
        let (mut tasks, mut piece) = (Vec::new(), [0; ITERATOR_READ_SIZE]);
        loop {
            match file.read(&mut piece) {
                Ok(0) => return Ok(tasks),
                Ok(size) => tasks.extend_from_slice(&piece[..size]),
                // The kernel pauses after a million tasks that gave no record.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
    }
}
