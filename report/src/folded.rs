//! Folded stacks, as flame graph tools read them.

use std::io::{self, BufWriter, Write};
use std::rc::Rc;

use tracyd_recording::{Event, Recording, Source, StackEnd};

use crate::names::{Names, thread_name};
use crate::samples::SampleCounts;
use crate::{printable, read_all};

/// Stands where the outer frames of a cut stack would.
const CUT_ROOT: &str = "[truncated]";

struct Line {
    /// The numbers of the names, all innermost first, with the thread's last.
    frames: Vec<Rc<[usize]>>,
    count: u64,
}

impl Line {
    fn names(&self) -> impl Iterator<Item = usize> {
        let outermost_first = self.frames.iter().rev();
        outermost_first.flat_map(|names| names.iter().rev().copied())
    }
}

/// Writes `thread;outermost;...;innermost COUNT` for each distinct stack. The counts add up to
/// the report's `samples.total`.
pub fn folded(recording: &Recording, out: &mut impl Write) -> io::Result<()> {
    let mut counts = SampleCounts::new(recording);
    let cursor = recording.cursor();
    read_all(cursor.only(|it| it == Source::Kernel), |batch| {
        for event in &batch.events {
            if let Event::Sample { thread, stack, .. } = *event {
                counts.add(thread, stack);
            }
        }
    });

    let mut names = Names::default();
    let mut lines = Vec::new();
    for (thread, stack, count) in counts.stacks(recording) {
        if stack.end == StackEnd::NoUserContext {
            continue;
        }
        let frames = stack.frames.iter();
        let mut frames: Vec<_> = frames.map(|&it| names.of_frame(recording, it)).collect();
        if stack.end != StackEnd::Complete {
            frames.push([names.number(CUT_ROOT.into())].into());
        }
        frames.push([names.number(thread_name(recording, thread))].into());
        lines.push(Line { frames, count });
    }
    lines.sort_unstable_by(|a, b| a.names().cmp(b.names()));

    let escape = |name: &str| printable(name).replace(';', ":");
    let texts: Vec<_> = names.texts.iter().map(|name| escape(name)).collect();
    let mut out = BufWriter::new(out);
    for same in lines.chunk_by(|a, b| a.names().eq(b.names())) {
        for (depth, name) in same[0].names().enumerate() {
            let separator = if depth == 0 { "" } else { ";" };
            write!(out, "{separator}{}", texts[name])?;
        }
        writeln!(out, " {}", same.iter().map(|it| it.count).sum::<u64>())?;
    }
    out.flush()
}
