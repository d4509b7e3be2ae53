//! Crashes and the stacks of live threads, as data that stands alone and as text.

mod cause;
mod details;
mod growth;
mod hex;
mod recursion;
mod signals;
mod signature;
mod source;
mod text;
mod threads;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tracyd_recording::{Crash, Diagnosis, Ending, Killer, ModuleId, ModuleKind, Recording};

pub use details::{MessageReport, VariableReport};
pub use growth::GrowthReport;
pub use hex::Hex;
pub use source::SourceReport;
pub use text::utc_time;
pub use threads::{CrashFrame, MutexReport, ThreadReport, ThreadsReport};

use crate::names::{UNKNOWN, zone_name};
use growth::Growth;
use threads::CrashStacks;

/// Keeps a thread's list of zones readable. The innermost are listed, and the rest are counted as
/// `[N more]`.
const MAX_ZONES: usize = 64;

/// The report of one crash. It serialises to the crash object that the manual describes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CrashReport {
    pub pid: u32,
    pub process: Arc<str>,
    pub unix_ns: u64,
    /// The name of the signal, such as `SIGSEGV`.
    pub signal: String,
    /// The name of the signal's code, such as `SEGV_MAPERR`.
    pub code: String,
    pub address: Option<Hex>,
    pub diagnosis: Option<DiagnosisReport>,
    pub killer: Option<KillerReport>,
    pub ending: EndingReport,
    pub message: Option<MessageReport>,
    /// A kill for lack of memory has this, if a session was sampling the process.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub growth: Option<GrowthReport>,
    /// See [`add_source`](Self::add_source).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<SourceReport>,
    /// See [`Crash::is_routine`].
    #[serde(skip)]
    pub is_routine: bool,
    pub registers: Vec<Register>,
    /// The crashed thread comes first.
    pub threads: Vec<ThreadReport>,
    /// These are cycles of thread ids, as in [`ThreadsReport`].
    pub deadlocks: Vec<Vec<u32>>,
    /// The modules are ordered by address.
    pub modules: Vec<ModuleReport>,
}

/// The likely cause of a fault, as JSON has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DiagnosisReport {
    NullPointer,
    NullCall,
    StackOverflow,
}

/// The sender of the fatal signal, as JSON has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum KillerReport {
    Process { pid: u32, uid: u32, name: String },
    OutOfMemory,
    Kernel,
}

/// What finally became of the process, as JSON has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum EndingReport {
    Signal { signal: String },
    Exit { code: i32 },
    Hung,
}

/// One register of the crashed thread.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Register {
    pub name: String,
    pub value: Hex,
}

/// A binary or a library that the crashed process had loaded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModuleReport {
    pub path: Arc<str>,
    /// The build id is in hexadecimal, and is empty if the module has none.
    pub build_id: String,
    /// Where its offset 0 lay.
    pub base: Hex,
}

impl CrashReport {
    /// Reports a crash with the names and zones that the recording has by now.
    pub fn of(recording: &Recording, crash: &Crash) -> Self {
        Self::sharing(&mut CrashStacks::new(recording), &Growth::default(), crash)
    }

    /// Reports all crashes, oldest first. They share one limit on frames, which the latest use
    /// first.
    pub(crate) fn all(recording: &Recording) -> Vec<Self> {
        let (mut stacks, growth) = (CrashStacks::new(recording), Growth::default());
        let crashes = recording.crashes().into_iter().rev();
        let mut reports: Vec<_> = crashes
            .map(|it| Self::sharing(&mut stacks, &growth, &it))
            .collect();
        reports.reverse();
        reports
    }

    fn sharing(stacks: &mut CrashStacks, growth: &Growth, crash: &Crash) -> Self {
        let recording = stacks.recording;
        let ThreadsReport {
            mut threads,
            deadlocks,
        } = ThreadsReport::sharing(stacks, &crash.threads);
        let zones = recording.zones_at_crash(crash);
        for (report, thread) in threads.iter_mut().zip(&crash.threads) {
            let open = zones.get(&thread.thread).map_or(&[][..], Vec::as_slice);
            let names = open
                .iter()
                .rev()
                .take(MAX_ZONES)
                .map(|zone| match &zone.name {
                    Some(name) => Arc::from(&**name),
                    None => zone_name(recording, zone.location),
                });
            let rest = (open.len() > MAX_ZONES)
                .then(|| format!("[{} more]", open.len() - MAX_ZONES).into());
            report.zones = names.chain(rest).collect();
            if let Some(stack) = thread.stack.ok().filter(|_| thread.crashed) {
                stacks.add_variables(&mut report.frames, stack, &crash.details.variables);
            }
        }
        threads.sort_by_key(|thread| !thread.crashed);
        Self {
            threads,
            deadlocks,
            growth: growth.at(recording, crash),
            ..Self::without_threads(recording, crash)
        }
    }

    /// Reports enough for [`cause`](Self::cause), at little cost.
    pub fn without_threads(recording: &Recording, crash: &Crash) -> Self {
        let (info, process) = (recording.info(), recording.process(crash.process));
        let register = |(name, value): &(String, u64)| Register {
            name: name.clone(),
            value: Hex(*value),
        };
        let module = |&(id, base): &(ModuleId, u64)| {
            let module = (recording.module(id)).filter(|it| it.kind == ModuleKind::Elf)?;
            let bytes = module.build_id.iter();
            Some(ModuleReport {
                path: module.path,
                build_id: bytes.map(|byte| format!("{byte:02x}")).collect(),
                base: Hex(base),
            })
        };
        let mut modules: Vec<_> = crash.modules.iter().filter_map(module).collect();
        modules.sort_by_key(|module| module.base);
        Self {
            pid: process.as_ref().map_or(0, |it| it.pid),
            process: process.map_or_else(|| UNKNOWN.into(), |it| it.name),
            unix_ns: (info.start_unix_ns).wrapping_add(crash.time.wrapping_sub(info.start)),
            signal: signals::name(crash.signal),
            code: signals::code_name(crash.signal, crash.code),
            address: crash.address.map(Hex),
            diagnosis: crash.diagnosis.map(|diagnosis| match diagnosis {
                Diagnosis::NullPointer => DiagnosisReport::NullPointer,
                Diagnosis::NullCall => DiagnosisReport::NullCall,
                Diagnosis::StackOverflow => DiagnosisReport::StackOverflow,
            }),
            killer: crash.killer.clone().map(|killer| match killer {
                Killer::Process { pid, uid, name } => KillerReport::Process { pid, uid, name },
                Killer::OutOfMemory => KillerReport::OutOfMemory,
                Killer::Kernel => KillerReport::Kernel,
            }),
            ending: match crash.ending {
                Ending::Signal(signal) => EndingReport::Signal {
                    signal: signals::name(signal),
                },
                Ending::Exit(code) => EndingReport::Exit { code },
                Ending::Hung => EndingReport::Hung,
            },
            message: crash.details.message.as_ref().map(MessageReport::of),
            source: None,
            growth: None,
            is_routine: crash.is_routine(),
            registers: crash.registers.iter().map(register).collect(),
            threads: Vec::new(),
            deadlocks: Vec::new(),
            modules,
        }
    }
}
