//! Folded stacks, as flame graph tools read them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use tracyd_common::text::printable;
use tracyd_recording::{FrameId, Recording};

use super::entry::StackEntry;
use crate::functions::{FunctionTable, Identity, Labels};
use crate::names::{NameTable, thread_name};
use crate::processes::{Grouping, process_of};
use crate::{SampleRepeats, Scope, Weight, add};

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
    /// CPU time is in sampling periods, and any other weight in its own unit.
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
        let stacks = scope.summed_stacks().into_iter();
        let weights =
            BTreeMap::from_iter(stacks.map(|it| ((it.thread, it.stack, it.pool), it.weight)));
        let times = weights.iter().map(|(key, &ns)| (key.0, ns));
        let grouping = Grouping::of_threads(recording, times);

        // A thread's name tells the process too, unless another process has such a thread.
        let mut users = HashMap::<_, HashSet<_>>::default();
        for &(thread, ..) in weights.keys() {
            let of_name = users.entry(thread_name(recording, thread)).or_default();
            of_name.insert(grouping.label(recording, thread));
        }

        let (mut names, mut frames) = (NameTable::default(), BTreeMap::<_, BTreeSet<_>>::new());
        for &(thread, stack, pool) in weights.keys() {
            let of_group = frames.entry(grouping.index(process_of(recording, thread)));
            (of_group.or_default()).extend(
                StackEntry::all_of(recording, stack, pool)
                    .into_iter()
                    .filter_map(StackEntry::frame),
            );
        }
        (frames.values()).for_each(|it| label_namesakes(recording, it, &mut names));

        let mut lines = Vec::new();
        for ((thread, stack, pool), weight) in weights {
            let entries = StackEntry::all_of(recording, stack, pool).into_iter();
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
        if scope.filter.weight == Weight::Cpu {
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

/// Gives labels to the native functions of one process that only their definitions tell apart.
fn label_namesakes(recording: &Recording, frames: &BTreeSet<FrameId>, names: &mut NameTable) {
    let mut table = FunctionTable::default();
    let numbers = Vec::from_iter(frames.iter().map(|&it| table.of_frame(recording, it)));
    let is_defined = |it: &&Identity| it.module.is_some() && it.definition.is_some();
    let labels = Labels::of(table.functions.iter().filter(is_defined));
    let needs_label = |it: &Identity| is_defined(&it) && labels.has_namesake(it);
    for (&frame, numbers) in frames.iter().zip(numbers) {
        let functions = numbers.iter().map(|&it| &table.functions[it]);
        if functions.clone().any(needs_label) {
            let name = |it| match needs_label(it) {
                true => labels.label(it),
                false => it.name.clone(),
            };
            names.rename_frame(frame, functions.map(name));
        }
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
