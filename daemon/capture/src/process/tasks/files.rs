//! Decides when the files of each process are opened, and when they are closed.

use std::mem;

use tracyd_ebpf::TaskKey;
use tracyd_recording::Time;

use super::{Process, Tasks};
use crate::input::mapped_code::MappedCode;
use crate::options::Opening;

/// A lazy capture does nothing for a process this young, unless it needs its stack, since most are gone by
/// then. The probes have the same figure.
const SHORT_LIFE: Time = 500_000_000;
/// Past this many mappings, a process's files are opened in any case, to bound the list.
const MAX_UNOPENED: usize = 256;
/// Each upkeep that finds the budget exceeded closes the files of this part of the processes.
const CLOSING_DIVISOR: usize = 4;

impl Opening {
    /// How long a module that nothing maps stays open, for the next run of a short program.
    fn idle_time(self) -> Time {
        match self {
            Self::AtOnce => 10_000_000_000,
            Self::WhenLasting => 0,
            Self::WhenSampled => 120_000_000_000,
        }
    }
}

impl Tasks {
    pub fn map(&mut self, time: Time, pid: u32, mapped: MappedCode) {
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        if let Some(unopened) = &mut process.unopened {
            process.loader.list(&process.program, mapped);
            *unopened += 1;
            if *unopened > MAX_UNOPENED {
                self.open_files(time, pid);
            }
        } else {
            let audience = process.audience(self.scope);
            let is_taken = process.loader.map(&process.program, audience, mapped, time);
            self.dropped_mappings += u64::from(!is_taken);
        }
    }

    /// Call it before a thread's stack is unwound.
    #[inline]
    pub fn note_stack(&mut self, time: Time, key: TaskKey, has_user_frames: bool) {
        if self.opening == Opening::WhenSampled
            && let Some(pid) = self.threads.get(&key).map(|it| it.pid)
            && let Some(process) = self.processes.get_mut(&pid)
        {
            process.last_stack = Some(time);
            if has_user_frames && !process.in_exec {
                self.open_files(time, pid);
            }
        }
    }

    /// Notes that a stack of the process has led to an address in no known mapping.
    pub fn note_unmapped_code(&self, time: Time, process: &Process) {
        (process.loader).find_moved_code(&process.program, process.audience(self.scope), time);
    }

    /// Starts to open the files of one process, if a lazy capture has put that off.
    pub fn open_files(&mut self, time: Time, pid: u32) {
        if let Some(process) = self.processes.get_mut(&pid)
            && process.unopened.take().is_some()
        {
            if !self.gone_by_now.contains(&pid) {
                process.loader.open_root();
            }
            process
                .loader
                .open_listed(&process.program, process.audience(self.scope), time);
        }
    }

    /// Reads every process's mappings anew, after records of them were lost.
    pub fn reread_mappings(&mut self, time: Time) {
        for pid in self.living(|_| true) {
            if self.opening == Opening::WhenLasting {
                self.open_files(time, pid);
            }
            self.read_mappings(time, pid);
        }
    }

    /// Learns the mappings of a process whose start no record shows.
    pub(super) fn find_files(&mut self, time: Time, pid: u32) {
        if let Some(process) = self
            .processes
            .get_mut(&pid)
            .filter(|it| !it.is_kernel_thread)
        {
            process.unopened = (self.opening == Opening::WhenSampled).then_some(0);
            process.loader.open_root();
            self.read_mappings(time, pid);
        }
    }

    pub(super) fn review_files(&mut self, time: Time) {
        let is_lasting = |it: &Process| !it.in_exec && it.start_time + SHORT_LIFE < time;
        // By the time of a crash, the files may have been replaced, or lie in a mount namespace that has ended.
        if self.opening == Opening::WhenLasting {
            for pid in self.living(|it| it.unopened.is_some() && is_lasting(it)) {
                self.open_files(time, pid);
            }
        }
        if self.modules.images.budget.is_exceeded() {
            self.close_least_sampled();
        }
        for (&pid, process) in self
            .processes
            .iter()
            .filter(|(_, it)| !it.exited && it.has_open_files())
        {
            (process.loader).prune(&process.program, || self.tids(pid), time);
        }
        for process in self
            .processes
            .values_mut()
            .filter(|it| !it.exited && !it.is_kernel_thread)
        {
            if (process.has_open_files() || is_lasting(process))
                && !mem::replace(&mut process.has_cgroup, true)
            {
                // Its short children are gone before their own roots could be opened.
                if !process.has_open_files() {
                    process.loader.open_root();
                }
                process.loader.read_cgroup(&process.program);
            }
        }
        if !self.closing_queue.is_busy() {
            let (modules, idle_time) = (self.modules.clone(), self.opening.idle_time());
            (self.closing_queue).push(move || modules.close_idle(time, idle_time));
        }
    }

    fn close_least_sampled(&mut self) {
        let mut open =
            self.living(|it| !it.in_exec && it.last_stack.is_some() && it.has_open_files());
        open.sort_unstable_by_key(|pid| self.processes[pid].last_stack);
        for &pid in &open[..open.len() / CLOSING_DIVISOR] {
            let tids = self.tids(pid);
            if let Some(process) = self.processes.get_mut(&pid) {
                process.unopened = Some(0);
                process.loader.list_all(&process.program, tids);
            }
        }
    }

    fn read_mappings(&self, time: Time, pid: u32) {
        match self.processes.get(&pid) {
            Some(process) if process.has_open_files() => {
                let audience = process.audience(self.scope);
                (process.loader).read_mappings(&process.program, audience, self.tids(pid), time);
            }
            Some(process) => process.loader.list_all(&process.program, self.tids(pid)),
            None => {}
        }
    }

    fn living(&self, is_wanted: impl Fn(&Process) -> bool) -> Vec<u32> {
        let living = self
            .processes
            .iter()
            .filter(|(_, it)| !it.exited && is_wanted(it));
        living.map(|(&pid, _)| pid).collect()
    }

    fn tids(&self, pid: u32) -> Vec<u32> {
        self.threads_of(pid).map(|thread| thread.tid).collect()
    }
}
