//! Folded stacks, as flame graph tools read them.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use tracyd_common::text::printable;

use super::entry::{StackEntry, stack_or_cut};
use crate::names::{NameTable, thread_name};
use crate::processes::Grouping;
use crate::{SampleRepeats, Scope, add};

/// The distinct stacks of a recording, each with its weight.
pub(super) struct Folded {
    /// The lines are distinct, and those that begin alike are together.
    pub lines: Vec<Line>,
    /// The names are escaped, so that they can stand between semicolons.
    pub texts: Vec<String>,
}

/// One distinct stack with its weight.
pub(super) struct Line {
    /// The numbers of the names, all innermost first, with the thread's last.
    frames: Vec<Rc<[usize]>>,
    /// Sampling periods of CPU time, or nanoseconds of waiting.
    pub weight: u64,
}

impl Line {
    /// Yields the thread's name, and then the functions from the outermost on.
    pub fn names(&self) -> impl Iterator<Item = usize> {
        let outermost_first = self.frames.iter().rev();
        outermost_first.flat_map(|names| names.iter().rev().copied())
    }
}

impl Folded {
    pub fn of(scope: &Scope) -> Self {
        let recording = scope.recording;
        let mut weights = BTreeMap::new();
        scope.visit_stacks(|it| {
            add(
                weights.entry((it.thread, it.stack)).or_default(),
                it.total_ns,
            )
        });
        let times = weights.iter().map(|(key, &ns)| (key.0, ns));
        let grouping = Grouping::of_threads(recording, times);

        // A thread's name tells the process too, unless another process has such a thread.
        let mut users = HashMap::<_, HashSet<_>>::default();
        for &(thread, _) in weights.keys() {
            let of_name = users.entry(thread_name(recording, thread)).or_default();
            of_name.insert(grouping.label(recording, thread));
        }

        let mut names = NameTable::default();
        let mut lines = Vec::new();
        for ((thread, stack), weight) in weights {
            let stack = stack_or_cut(recording, stack);
            let entries = StackEntry::all_of(&stack);
            let mut frames = Vec::from_iter(entries.map(|it| it.functions(recording, &mut names)));
            let mut root = thread_name(recording, thread);
            if let Some(process) = grouping.label(recording, thread)
                && users[&root].len() > 1
            {
                root = format!("{root} ({process})").into();
            }
            frames.push([names.number(root)].into());
            lines.push(Line { frames, weight });
        }
        lines.sort_unstable_by(|a, b| a.names().cmp(b.names()));
        lines.dedup_by(|later, earlier| {
            let is_same = later.names().eq(earlier.names());
            if is_same {
                add(&mut earlier.weight, later.weight);
            }
            is_same
        });
        if !scope.filter.off_cpu {
            let mut periods = SampleRepeats::new(recording.info().sampling_period_ns);
            lines.retain_mut(|line| {
                line.weight = periods.units(line.weight);
                line.weight > 0
            });
        }
        let escape = |name: &str| printable(name).replace(';', ":");
        let texts = names.texts.iter().map(|name| escape(name)).collect();
        Self { lines, texts }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for line in &self.lines {
            for (depth, name) in line.names().enumerate() {
                let separator = if depth == 0 { "" } else { ";" };
                write!(out, "{separator}{}", self.texts[name])?;
            }
            writeln!(out, " {}", line.weight)?;
        }
        Ok(())
    }
}

#[cfg(test)]
impl Folded {
    /// Each stack is outermost first.
    pub fn from_stacks(names: &[&str], stacks: &[(&[usize], u64)]) -> Self {
        let line = |&(stack, weight): &(&[usize], u64)| Line {
            frames: vec![stack.iter().rev().copied().collect()],
            weight,
        };
        Self {
            lines: stacks.iter().map(line).collect(),
            texts: names.iter().map(|&name| name.into()).collect(),
        }
    }
}
