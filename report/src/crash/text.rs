//! Crashes and stacks for a person to read.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use foldhash::HashMap;
use tracyd_common::text::{counted, printable};

use super::recursion::runs;
use super::{CrashFrame, CrashReport, SourceReport, ThreadReport, ThreadsReport};

const REGISTERS_PER_LINE: usize = 3;
const THREADS_PER_LINE: usize = 4;
/// A list of variables goes on in a new line past this width.
const WIDTH: usize = 100;
/// A stack that has more lines than these two, with its recursion collapsed, is shown without its
/// middle, which is counted.
const INNER_LINES: usize = 96;
const OUTER_LINES: usize = 32;

/// Writes a time such as `2025-03-01T17:04:09Z`.
pub fn utc_time(unix_seconds: u64) -> String {
    let time = UNIX_EPOCH + Duration::from_nanos(unix_seconds.saturating_mul(1_000_000_000));
    humantime::format_rfc3339_seconds(time).to_string()
}

impl CrashReport {
    pub fn unix_seconds(&self) -> u64 {
        Duration::from_nanos(self.unix_ns).as_secs()
    }

    /// Returns whole lines that are safe to print on a terminal.
    pub fn text(&self) -> String {
        let mut page = CrashPage::new(&self.threads);
        page.line(self.headline());
        let address = (self.address).map_or(String::new(), |it| format!(", address {:#x}", it.0));
        let (signal, code, time) = (&self.signal, &self.code, utc_time(self.unix_seconds()));
        page.line(format!("  {signal}, {code}{address}, at {time}"));
        if let Some(message) = &self.message {
            for (index, line) in message.sentence().lines().enumerate() {
                page.line(format!("{}{line}", if index == 0 { "  " } else { "    " }));
            }
        }
        if let Some(aftermath) = self.aftermath() {
            page.line(format!("  {aftermath}"));
        }
        if let Some(fix) = self.fix() {
            page.line(format!("  fix: {fix}"));
        }
        if let Some(growth) = &self.growth {
            page.text.push('\n');
            page.text += &crate::page::growth_text(&growth.paths, growth.bytes);
        }
        page.deadlocks(&self.deadlocks);
        let (crashed, others): (Vec<_>, _) = self.threads.iter().partition(|it| it.crashed);
        let frames = crashed.first().map(|it| &it.frames);
        page.groups(crashed);
        if let Some(source) = &self.source
            && let Some(frame) = frames.and_then(|it| it.get(source.frame))
        {
            page.source(source, frame);
        }
        if !self.registers.is_empty() {
            page.heading("registers:".into());
        }
        for row in self.registers.chunks(REGISTERS_PER_LINE) {
            let cells = (row.iter()).map(|it| format!("  {:>6} {:#018x}", it.name, it.value.0));
            page.line(cells.collect());
        }
        page.groups(others);
        if !self.modules.is_empty() {
            page.heading("modules, with their addresses and build ids:".into());
        }
        for module in &self.modules {
            let line = format!(
                "  {:#014x} {} {}",
                module.base.0, module.path, module.build_id
            );
            page.line(line.trim_end().into());
        }
        page.text
    }
}

impl ThreadsReport {
    /// Returns whole lines that are safe to print on a terminal.
    pub fn text(&self) -> String {
        let mut page = CrashPage::new(&self.threads);
        page.deadlocks(&self.deadlocks);
        page.groups(self.threads.iter().collect());
        page.text
    }
}

struct CrashPage<'a> {
    text: String,
    by_tid: HashMap<u32, &'a ThreadReport>,
}

impl<'a> CrashPage<'a> {
    fn new(threads: &'a [ThreadReport]) -> Self {
        Self {
            text: String::new(),
            by_tid: threads.iter().map(|thread| (thread.tid, thread)).collect(),
        }
    }

    fn line(&mut self, line: String) {
        self.text += &printable(&line);
        self.text.push('\n');
    }

    fn heading(&mut self, line: String) {
        if !self.text.is_empty() {
            self.text.push('\n');
        }
        self.line(line);
    }

    fn deadlocks(&mut self, cycles: &[Vec<u32>]) {
        for cycle in cycles {
            self.heading(format!(
                "deadlock of {}:",
                counted(cycle.len() as u64, "thread")
            ));
            for tid in cycle {
                if let Some(thread) = self.by_tid.get(tid)
                    && let Some(wait) = self.wait(thread)
                {
                    self.line(format!("  thread {} {wait}", label(thread)));
                }
            }
        }
    }

    fn wait(&self, thread: &ThreadReport) -> Option<String> {
        let wait = thread.waits_for?;
        let owner = match wait.owner {
            None => "a thread that is gone".into(),
            Some(tid) if tid == thread.tid => "itself".into(),
            Some(tid) => match self.by_tid.get(&tid) {
                Some(owner) => format!("thread {}", label(owner)),
                None => format!("thread {tid}"),
            },
        };
        let mutex = wait.mutex.0;
        Some(format!("waits for mutex {mutex:#x}, held by {owner}"))
    }

    /// Threads that are alike in all but their names share one stack, where the first would be.
    fn groups(&mut self, threads: Vec<&ThreadReport>) {
        // Threads share the frames of a stack, so that each stack is hashed once.
        let (mut by_address, mut by_content) = (HashMap::default(), HashMap::default());
        let mut indexes = HashMap::default();
        let mut groups: Vec<Vec<_>> = Vec::new();
        for thread in threads {
            let next = by_content.len();
            let stack = *(by_address.entry(Arc::as_ptr(&thread.frames)))
                .or_insert_with(|| *by_content.entry(&thread.frames).or_insert(next));
            let (state, end) = (&thread.state, &thread.stack_end);
            let key = (stack, state, end, &thread.zones, self.wait(thread));
            let index = *indexes.entry(key).or_insert_with(|| {
                groups.push(Vec::new());
                groups.len() - 1
            });
            groups[index].push(thread);
        }
        groups.iter().for_each(|group| self.group(group));
    }

    fn group(&mut self, group: &[&ThreadReport]) {
        let first = group[0];
        let state = match (first.crashed, &first.state) {
            (true, _) => " (crashed)".into(),
            (_, Some(state)) => format!(" ({state})"),
            (_, None) => String::new(),
        };
        if let [only] = group {
            self.heading(format!("thread {}{state}:", label(only)));
        } else {
            self.heading(format!("{} threads{state}:", group.len()));
            for row in group.chunks(THREADS_PER_LINE) {
                let labels: Vec<_> = row.iter().map(|thread| label(thread)).collect();
                self.line(format!("  {}", labels.join(", ")));
            }
        }
        if let Some(wait) = self.wait(first) {
            self.line(format!("  {wait}"));
        }
        if !first.zones.is_empty() {
            let zones: Vec<_> = first.zones.iter().rev().map(|name| &**name).collect();
            self.line(format!("  last known zones: {}", zones.join(" > ")));
        }
        self.frames(&first.frames);
        if let Some(shortfall) = first.shortfall() {
            self.line(format!("  [{shortfall}]"));
        }
    }

    fn source(&mut self, source: &SourceReport, frame: &CrashFrame) {
        self.heading(format!("source of #{}, {}:", source.frame, frame.file));
        for (number, line) in (u64::from(source.first_line)..).zip(&source.lines) {
            let mark = if number == u64::from(frame.line) {
                '>'
            } else {
                ' '
            };
            let line = format!("  {mark} {number:>5}  {}", line.replace('\t', "    "));
            self.line(line.trim_end().into());
        }
    }

    fn variables(&mut self, frame: &CrashFrame) {
        for (label, is_argument) in [("arguments:", true), ("locals:", false)] {
            let variables = frame
                .variables
                .iter()
                .filter(|it| it.argument == is_argument);
            let mut rows: Vec<String> = Vec::new();
            for text in variables.map(|it| it.text()) {
                match rows.last_mut() {
                    Some(row) if row.len() + text.len() < WIDTH => *row += &format!(", {text}"),
                    Some(_) => rows.push(format!("{:20}{text}", "")),
                    None => rows.push(format!("{:9}{label:11}{text}", "")),
                }
            }
            rows.into_iter().for_each(|row| self.line(row));
        }
    }

    /// A recursion is shown with the variables of its innermost round.
    fn frames(&mut self, frames: &[CrashFrame]) {
        let places = frames
            .iter()
            .map(|it| (it.offset, &it.module, &it.function, it.line, it.inlined));
        let runs: Vec<_> = runs(&Vec::from_iter(places)).collect();
        let hidden = INNER_LINES..runs.len().saturating_sub(OUTER_LINES);
        for (index, run) in runs.iter().enumerate() {
            if hidden.contains(&index) {
                if index == hidden.start {
                    let count = counted((runs[hidden.end].start - run.start) as u64, "frame");
                    self.line(format!("  ...  {count} left out, which --json lists"));
                }
                continue;
            }
            for (number, frame) in (run.start..).zip(&frames[run.start..][..run.period]) {
                self.line(format!("  #{number:<3} {}", describe(frame)));
                self.variables(frame);
            }
            if run.rounds > 1 {
                let (last, rounds) = (run.start + run.len() - 1, run.rounds);
                let what = match run.period {
                    1 => "this frame".into(),
                    period => format!("these {period} frames"),
                };
                self.line(format!(
                    "  ...  {what} {rounds} times in all, up to #{last}"
                ));
            }
        }
    }
}

fn label(thread: &ThreadReport) -> String {
    format!("{} \"{}\"", thread.tid, thread.name)
}

fn describe(frame: &CrashFrame) -> String {
    let module = frame.module.rsplit('/').next().unwrap_or_default();
    let address = format!("{module}+{:#x}", frame.offset);
    let place = match (&*frame.file, frame.line) {
        ("", _) if *frame.function == address => String::new(),
        ("", _) => format!(" in {address}"),
        (file, 0) => format!(" at {file}"),
        (file, line) => format!(" at {file}:{line}"),
    };
    let inlined = if frame.inlined { " (inlined)" } else { "" };
    format!("{}{place}{inlined}", frame.function)
}
