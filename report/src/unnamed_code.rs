//! Finds the processes that spend much of their time in JIT code without names, and says how to get
//! the names.

use std::collections::BTreeMap;

use foldhash::HashMap;
use tracyd_common::text::BY_FRAME_POINTERS;
use tracyd_recording::{FrameId, JitRuntime, ModuleKind, ProcessId, Recording, Stack};

/// A process gets a hint from this share of its samples on.
const MIN_PERCENT: u64 = 10;
/// Fewer samples say little about a process.
const MIN_SAMPLES: u64 = 20;

/// Counts each process's samples, and those of them that ran in unnamed JIT code.
#[derive(Default)]
pub(crate) struct UnnamedCode {
    totals: HashMap<ProcessId, u64>,
    unnamed: BTreeMap<(JitRuntime, ProcessId), u64>,
    /// The kind of each frame's module. The marker of frame pointers has none.
    kinds: HashMap<FrameId, Option<ModuleKind>>,
}

impl UnnamedCode {
    pub fn add(&mut self, recording: &Recording, process: ProcessId, stack: &Stack, count: u64) {
        *self.totals.entry(process).or_default() += count;
        let mut frames = stack.frames.iter().filter_map(|&id| {
            let find = || {
                let module = recording.module(recording.frame(id)?.module)?;
                (&*module.path != BY_FRAME_POINTERS).then_some(module.kind)
            };
            Some((id, (*self.kinds.entry(id).or_insert_with(find))?))
        });
        let innermost = frames.find(|it| it.1 != ModuleKind::Kernel);
        let Some((id, ModuleKind::Generated { runtime, .. })) = innermost else {
            return;
        };
        // An interpreter that is linked into its program shows only by the frames of its scripts.
        if recording.symbol(id).is_none_or(|it| it.frames.is_empty())
            && !(runtime == JitRuntime::Unknown && frames.any(|it| it.1 == ModuleKind::Script))
        {
            *self.unnamed.entry((runtime, process)).or_default() += count;
        }
    }

    /// Returns one hint for each runtime, about the process with the most unnamed samples.
    pub fn hints(&self, recording: &Recording) -> Vec<String> {
        let mut worst = BTreeMap::new();
        for (&(runtime, process), &count) in &self.unnamed {
            let percent = count.saturating_mul(100) / self.totals[&process].max(1);
            if count >= MIN_SAMPLES && percent >= MIN_PERCENT {
                let found = (count, percent, process);
                let kept = worst.entry(runtime).or_insert(found);
                *kept = found.max(*kept);
            }
        }
        let hint = |(runtime, (_, percent, process))| {
            let (process, fix) = (recording.process(process)?, fix(runtime)?);
            Some(format!(
                "{percent}% of the samples of {} (process {}) are in JIT code without names; {fix}",
                process.name, process.pid
            ))
        };
        worst.into_iter().filter_map(hint).collect()
    }
}

fn fix(runtime: JitRuntime) -> Option<&'static str> {
    Some(match runtime {
        JitRuntime::Jvm => {
            "start the JVM with -XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions \
             -XX:+DumpPerfMapAtExit. If it still runs, `jcmd PID Compiler.perfmap` writes a map for \
             `tracyd symbolize --perf-map`"
        }
        JitRuntime::DotNet => {
            "start it with DOTNET_PerfMapEnabled=3, and add DOTNET_ReadyToRun=0 for precompiled code"
        }
        JitRuntime::Node => "start node with --perf-basic-prof --interpreted-frames-native-stack",
        JitRuntime::Wasmtime => {
            "start wasmtime with --profile=jitdump, or set the profiler in its Config to jitdump"
        }
        JitRuntime::Unknown => "have its runtime write a perf map or a jitdump, if it can",
        JitRuntime::Interpreter => return None,
    })
}
