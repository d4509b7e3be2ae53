//! Makes the probes' maps, and has the kernel verify their programs. That takes far longer than all
//! else in a session's start, so one set of programs can serve session after session.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::panic::resume_unwind;
use std::{fs, thread};

use aya_obj::btf::{Btf, BtfFeatures};
use aya_obj::generated::bpf_attach_type::{BPF_TRACE_ITER, BPF_TRACE_RAW_TP};
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_ARRAY_OF_MAPS;
use aya_obj::generated::bpf_prog_type::*;
use aya_obj::{EbpfSectionKind, Function, Map as Definition, Object, ProgramSection};
use zerocopy::IntoBytes;

use crate::bpf::{self, Map, ProgramKind};
use crate::btf::{KERNEL_TYPES, KernelTypes};
use crate::config::ProbeConfig;
use crate::error::{Cause, attempt};
use crate::rings::{RINGS_PER_CPU, ring_stride};
use crate::{Config, Error, host};

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probes.o"));

/// Every session has these tracepoints.
pub(crate) const FOR_LIFECYCLE: [&str; 5] = [
    "task_newtask",
    "sched_process_exec",
    "sched_process_exit",
    "signal_generate",
    "signal_deliver",
];
/// These are loaded only with [`Config::traces_switches`].
const FOR_SWITCHES: [&str; 4] = [
    "sched_switch",
    "sched_waking",
    "sched_wakeup_new",
    "sched_migrate_task",
];
/// These are loaded only with [`Config::samples_growth`].
const FOR_GROWTH: [&str; 2] = ["rss_stat", "vm_unmapped_area"];
/// So are these, where the kernel has them and counts pages by CPU.
const FOR_FAULTS: [&str; 2] = ["page_fault_user", "page_fault_kernel"];
const TASK_ITERATOR: &str = "bpf_iter_task";

/// Other processes and threads get the descriptors of these maps, so each session has its own. The
/// programs reach each through a map of maps.
const BUFFERS: [&str; 6] = [
    "rings",
    "events",
    "last_stacks",
    "hits",
    "languages",
    "members",
];

/// The probes' maps have a fixed size, and remember handled faults for this many threads and as
/// many processes. Past that the oldest is forgotten, and is not named as a crash's cause.
const REMEMBERED_FAULTS: usize = 1024;
/// On Linux 6.1 each CPU sets this many entries aside, and a CPU that finds none evicts live ones.
const LRU_RESERVE_PER_CPU: usize = 128;

/// Maps by their names.
pub(crate) type Maps = BTreeMap<String, Map>;

/// Verified programs that belong to no session. They are not attached, and have no buffers.
pub struct Programs {
    pub(crate) config: Config,
    present_cpus: usize,
    pub(crate) traces_faults: bool,
    pub(crate) maps: Maps,
    buffers: Vec<(String, Definition)>,
    types: OwnedFd,
    verified: BTreeMap<String, OwnedFd>,
    /// Each of these is verified once a session needs it.
    unverified: BTreeMap<String, (Function, ProgramKind)>,
}

impl Programs {
    /// Also returns the buffers of a first session, since the verifier has to see some.
    pub(crate) fn load(config: &Config) -> Result<(Self, Maps), Error> {
        if host::can_lock_up() {
            return Err(Error::LocksUp);
        }
        let mut object = attempt("read the probes", || Ok(Object::parse(OBJECT)?))?;
        let kernel = Kernel::read(&object).map_err(|error| Error::NoBtf(error.to_string()))?;
        let (mut programs, buffers) = attempt("create the probes' maps", || {
            Self::link(&mut object, config, &kernel)
        })?;
        let mut wanted = programs.tracepoints();
        wanted.extend(["adopt", "inspect"]);
        wanted.extend(config.samples.then_some("sample"));
        let verified = in_parallel(
            &wanted,
            |name| programs.verify(name),
            || programs.plug_in(&buffers),
        )?;
        for (name, program) in wanted.into_iter().zip(verified) {
            programs.unverified.remove(name);
            programs.verified.insert(name.into(), program);
        }
        Ok((programs, buffers))
    }

    fn link(object: &mut Object, config: &Config, kernel: &Kernel) -> Result<(Self, Maps), Cause> {
        let present_cpus = host::present_cpus()?;
        let traces_faults = config.samples_growth && kernel.can_trace_faults;
        set_sizes(object, config, present_cpus, traces_faults)?;
        // Every kernel that can run the probes has all that these stand for.
        let features = BtfFeatures::new(true, true, true, true, true, true, true, true);
        let types = object.fixup_and_sanitize_btf(&features)?;
        let types = bpf::load_types(&types.ok_or("the object has no types")?.to_bytes())?;
        object.relocate_btf(&kernel.types)?;

        let (mut maps, mut buffers) = (Maps::new(), Maps::new());
        let definitions = std::mem::take(&mut object.maps);
        for (name, definition) in &definitions {
            let mut map = Map::create(name, definition.clone(), None)?;
            if BUFFERS.contains(&&**name) {
                let holder =
                    Definition::new_from_params(BPF_MAP_TYPE_ARRAY_OF_MAPS as u32, 4, 4, 1, 0);
                let holder = Map::create(name, holder, Some(&map))?;
                buffers.insert(name.clone(), std::mem::replace(&mut map, holder));
            } else if definition.section_kind() == EbpfSectionKind::Rodata {
                map.set(0, definition.data())?;
                map.freeze()?;
            }
            maps.insert(name.clone(), map);
        }
        let sections = object.functions.keys().map(|key| key.0).collect();
        let descriptors = (definitions.iter())
            .map(|(name, definition)| (&**name, maps[name].as_fd().as_raw_fd(), definition));
        object.relocate_maps(descriptors, &sections)?;
        object.relocate_calls(&sections)?;

        let unverified = object.programs.iter().filter_map(|(name, program)| {
            let kind = kernel.kind_of(name, &program.section)?;
            let code = object.functions.remove(&program.function_key())?;
            Some((name.clone(), (code, kind)))
        });
        let programs = Self {
            config: config.clone(),
            present_cpus,
            traces_faults,
            maps,
            buffers: Vec::from_iter(
                (buffers.iter()).map(|(name, it)| (name.clone(), it.definition.clone())),
            ),
            types,
            verified: BTreeMap::new(),
            unverified: unverified.collect(),
        };
        Ok((programs, buffers))
    }

    /// Whether a session with this configuration would load the same.
    pub fn suit(&self, config: &Config) -> bool {
        self.config == *config && host::present_cpus().is_ok_and(|it| it == self.present_cpus)
    }

    /// The scheduler's come last, so that they never meet a task whose start was not recorded.
    pub(crate) fn tracepoints(&self) -> Vec<&'static str> {
        let groups: [(&[_], _); 4] = [
            (&FOR_LIFECYCLE, true),
            (&FOR_FAULTS, self.traces_faults),
            (&FOR_GROWTH, self.config.samples_growth),
            (&FOR_SWITCHES, self.config.traces_switches),
        ];
        let wanted = groups.into_iter().filter(|group| group.1);
        wanted.flat_map(|group| group.0).copied().collect()
    }

    fn verify(&self, name: &str) -> Result<OwnedFd, Error> {
        attempt(&format!("load the {name} probe"), || {
            let (code, kind) = self
                .unverified
                .get(name)
                .ok_or("the kernel lacks its hook")?;
            Ok(bpf::load_program(code, *kind, &self.types)?)
        })
    }

    /// Returns a program, if it has been verified.
    pub(crate) fn get(&self, name: &str) -> Option<BorrowedFd<'_>> {
        self.verified.get(name).map(AsFd::as_fd)
    }

    pub(crate) fn get_or_verify(&mut self, name: &str) -> Result<BorrowedFd<'_>, Error> {
        if !self.verified.contains_key(name) {
            self.verified.insert(name.into(), self.verify(name)?);
        }
        Ok(self.verified[name].as_fd())
    }

    /// Makes the buffers of another session.
    pub(crate) fn new_buffers(&self) -> Result<Maps, Error> {
        let buffers = attempt("create the probes' buffers", || {
            let create =
                |(name, it): (String, _)| Map::create(&name, it, None).map(|it| (name, it));
            Ok(self
                .buffers
                .iter()
                .cloned()
                .map(create)
                .collect::<Result<_, _>>()?)
        })?;
        self.plug_in(&buffers)?;
        Ok(buffers)
    }

    fn plug_in(&self, buffers: &Maps) -> Result<(), Error> {
        self.change_buffers(|name, holder| {
            holder.set(0, buffers[name].as_fd().as_raw_fd().as_bytes())
        })
    }

    /// Lets go of the buffers, and clears all that the probes have noted of their last session.
    pub(crate) fn reset(&self) -> Result<(), Error> {
        // After this, no probe is still running that could write to the other maps.
        self.change_buffers(|_, holder| holder.remove(0u32.as_bytes()))?;
        attempt("clear the probes' maps", || {
            let others = self.maps.iter().filter(|(name, map)| {
                !BUFFERS.contains(&&***name)
                    && map.definition.section_kind() != EbpfSectionKind::Rodata
            });
            Ok(others.into_iter().try_for_each(|(_, map)| map.clear())?)
        })
    }

    /// Each change waits for a grace period of RCU, so all are made at once.
    fn change_buffers(
        &self,
        change: impl Fn(&str, &Map) -> std::io::Result<()> + Sync,
    ) -> Result<(), Error> {
        let change = |name: &str| {
            attempt("change the probes' buffers", || {
                Ok(change(name, &self.maps[name])?)
            })
        };
        in_parallel(&BUFFERS, change, || Ok(())).map(drop)
    }
}

/// Does the work for each name on a thread of its own, and `meanwhile` on this one.
fn in_parallel<T: Send>(
    names: &[&str],
    work: impl Fn(&str) -> Result<T, Error> + Sync,
    meanwhile: impl FnOnce() -> Result<(), Error>,
) -> Result<Vec<T>, Error> {
    thread::scope(|scope| {
        let work = &work;
        let threads =
            (names.iter()).map(|name| thread::Builder::new().spawn_scoped(scope, || work(name)));
        let threads: Vec<_> = threads.collect::<Result<_, _>>().map_err(Error::NoThread)?;
        meanwhile()?;
        let outcomes = threads.into_iter().map(|it| it.join());
        outcomes
            .map(|it| it.unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    })
}

/// What the probes need of the kernel's types.
struct Kernel {
    types: Btf,
    /// The numbers of the types to which programs are attached.
    hooks: HashMap<String, u32>,
    /// Whether the probes of [`FOR_FAULTS`] can serve.
    can_trace_faults: bool,
}

impl Kernel {
    fn read(object: &Object) -> Result<Self, Cause> {
        let all = fs::read(KERNEL_TYPES).map_err(|error| format!("{KERNEL_TYPES}: {error}"))?;
        let all = KernelTypes::parse(&all)
            .ok_or_else(|| format!("{KERNEL_TYPES} has an unknown format"))?;
        let own = object.btf.as_ref().map(Btf::to_bytes).unwrap_or_default();
        let own = KernelTypes::parse(&own).ok_or("the object has no types")?;
        let hooks = Vec::from_iter(object.programs.keys().map(|name| hook_of(name)));
        let names = own.names().chain(hooks.iter().map(String::as_str));
        let found = all.find(&Vec::from_iter(names.chain([TASK_ITERATOR])));
        let kept = all.keeping(found.iter().map(|it| it.1));
        let few = KernelTypes::parse(&kept).ok_or("the kernel's types cannot be cut down")?;
        let hooks = found.into_iter().filter(|it| all.is_hook(it.1));
        let hooks = HashMap::from_iter(hooks.map(|(name, id)| (name.into(), id)));
        Ok(Self {
            types: Btf::parse(&kept, object.endianness)?,
            can_trace_faults: hooks.contains_key(&hook_of(FOR_FAULTS[0]))
                && !few.names().any(|it| it == "task_rss_stat"),
            hooks,
        })
    }

    /// Returns `None` for a program whose hook this kernel lacks.
    fn kind_of(&self, name: &str, section: &ProgramSection) -> Option<ProgramKind> {
        let (kind, hook) = match section {
            ProgramSection::BtfTracePoint => (
                BPF_PROG_TYPE_TRACING,
                Some((BPF_TRACE_RAW_TP, *self.hooks.get(&hook_of(name))?)),
            ),
            ProgramSection::Iter { .. } => (
                BPF_PROG_TYPE_TRACING,
                Some((BPF_TRACE_ITER, *self.hooks.get(TASK_ITERATOR)?)),
            ),
            ProgramSection::PerfEvent => (BPF_PROG_TYPE_PERF_EVENT, None),
            ProgramSection::TracePoint => (BPF_PROG_TYPE_TRACEPOINT, None),
            ProgramSection::RawTracePoint => (BPF_PROG_TYPE_RAW_TRACEPOINT, None),
            _ => (BPF_PROG_TYPE_KPROBE, None),
        };
        Some(ProgramKind { kind, hook })
    }
}

fn hook_of(tracepoint: &str) -> String {
    format!("btf_trace_{tracepoint}")
}

/// Sets the probes' constants, and the sizes of the maps that depend on those.
fn set_sizes(
    object: &mut Object,
    config: &Config,
    present_cpus: usize,
    traces_faults: bool,
) -> Result<(), Cause> {
    let possible_cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
    // Without samples the rings take no room, so CPUs that may be plugged in later get them too.
    let cpus = match config.samples {
        false => possible_cpus,
        true => present_cpus,
    };
    let constants = ProbeConfig::new(config, cpus, traces_faults)?;
    object.patch_map_data([("config", (constants.as_bytes(), true))].into())?;
    let faults = REMEMBERED_FAULTS + cpus * LRU_RESERVE_PER_CPU;
    let unused = if config.follows_all {
        "members"
    } else {
        "sent_cgroups"
    };
    let entries = [
        (unused, 1),
        (
            "hidden_copies",
            if constants.has_hidden_pages == 0 {
                1
            } else {
                present_cpus
            },
        ),
        ("rings", cpus * RINGS_PER_CPU),
        ("cpus", cpus),
        ("script_readers", present_cpus),
        ("kernel_stacks", present_cpus),
        // A crash needs one, also on a CPU that is added later.
        ("stack_plans", possible_cpus),
        ("events", constants.events_bytes as usize),
        ("last_stacks", constants.last_stacks_bytes as usize),
        ("hits", constants.hits_bytes as usize),
        ("fault_budgets", faults),
        ("last_faults", faults),
    ];
    for (name, entries) in entries {
        let map = object.maps.get_mut(name).ok_or("the object lacks a map")?;
        map.set_max_entries(entries as u32);
        if name == "rings" {
            map.set_value_size(ring_stride(constants.ring_bytes as usize) as u32);
        }
    }
    Ok(())
}
