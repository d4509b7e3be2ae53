//! Tells functions apart where their names do not.

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tracyd_recording::{Definition, FrameId, ModuleKind, Recording, Stack, StackEnd, StackId};

use crate::Weight;
use crate::callers::runtime_depth;
use crate::names::{file_name, frame_lines, root_name};
use crate::stacks::stack_of;

/// Bounds the work for one stack, at twice as many functions as the deepest stack that is copied
/// has frames. A deeper one is counted in `samples.cut`.
const MAX_DEPTH: usize = 1 << 17;

/// One function. Scripts, static functions and libraries often share names such as `run`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Identity {
    pub name: Arc<str>,
    pub definition: Option<Definition>,
    /// The path of the binary or the library, for a function that is in one.
    pub module: Option<Arc<str>>,
}

impl Identity {
    pub fn named(name: impl Into<Arc<str>>) -> Self {
        Self {
            name: name.into(),
            definition: None,
            module: None,
        }
    }

    /// Its name, with the place of its definition unless the name says that already.
    pub fn label_with_place(&self) -> String {
        with_place(&self.name, self.definition.as_ref())
    }

    /// Returns ever more exact labels. The less one says, the likelier another build has it too.
    fn labels(&self) -> [Label<'_>; 7] {
        let definition = self.definition.as_ref();
        let (line, number) = definition.map_or((0, 0), |it| (it.line, it.number));
        let file = definition.map_or("", |it| &it.file);
        let module = self.module.as_deref().unwrap_or_default();
        let label = |file, (line, number), module| Label {
            name: &self.name,
            file,
            line,
            number,
            module,
        };
        [
            label("", (0, 0), ""),
            label(path_end(file, 1), (0, 0), ""),
            label("", (0, 0), path_end(module, 1)),
            label(path_end(file, 2), (0, 0), ""),
            label(path_end(file, 1), (line, number), ""),
            label(path_end(file, 1), (line, number), path_end(module, 1)),
            label(file, (line, number), module),
        ]
    }
}

pub(crate) fn with_place(name: &str, definition: Option<&Definition>) -> String {
    let definition = definition.filter(|it| !file_name(&it.file).is_empty());
    match definition.map(|it| format!("{}:{}", file_name(&it.file), it.line)) {
        Some(place) if !name.ends_with(&place) => format!("{name}  {place}"),
        _ => name.into(),
    }
}

/// Returns the last `count` components of a path.
fn path_end(path: &str, count: usize) -> &str {
    (path.rmatch_indices('/').nth(count - 1)).map_or(path, |(at, _)| &path[at + 1..])
}

/// A function's name with some of what else is known of it. What is empty or zero is left out.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Label<'a> {
    name: &'a str,
    file: &'a str,
    line: u32,
    number: u32,
    module: &'a str,
}

impl fmt::Display for Label<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let place = match self.line {
            0 => self.file.to_owned(),
            line => format!("{}:{line}", self.file),
        };
        let number = (self.number > 0).then(|| format!("#{:x}", self.number));
        let details = [&place, number.as_deref().unwrap_or_default(), self.module];
        out.write_str(self.name)?;
        (details.iter().filter(|it| !it.is_empty())).try_for_each(|it| write!(out, "  {it}"))
    }
}

/// Chooses for each function the shortest label that no other function has. In a diff, that is
/// among the labels that both sides have.
#[derive(Default)]
pub(crate) struct Labels<'a> {
    /// These stand for several functions of one run.
    shared: HashSet<Label<'a>>,
    /// These are the labels of each side that has a run.
    sides: HashMap<usize, HashSet<Label<'a>>>,
}

impl<'a> Labels<'a> {
    pub fn of(functions: impl IntoIterator<Item = &'a Identity>) -> Self {
        let mut labels = Self::default();
        labels.add_run(0, functions);
        labels
    }

    /// A function may be among `functions` several times.
    pub fn add_run(&mut self, side: usize, functions: impl IntoIterator<Item = &'a Identity>) {
        let mut owners = HashMap::default();
        for function in functions {
            for label in function.labels() {
                if *owners.entry(label).or_insert(function) != function {
                    self.shared.insert(label);
                }
            }
        }
        self.sides
            .entry(side)
            .or_default()
            .extend(owners.into_keys());
    }

    pub fn has_namesake(&self, function: &Identity) -> bool {
        self.shared.contains(&function.labels()[0])
    }

    /// Functions that nothing tells apart on both sides get one label, and so count as one.
    pub fn label(&self, function: &Identity) -> Arc<str> {
        let is_on_all_sides = |label: &Label| self.sides.values().all(|it| it.contains(label));
        let mut labels = function.labels().into_iter().filter(is_on_all_sides);
        let last = labels.clone().next_back();
        match labels.find(|it| !self.shared.contains(it)).or(last) {
            Some(label) if self.has_namesake(function) => label.to_string().into(),
            _ => function.name.clone(),
        }
    }
}

/// One function of a stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Call {
    /// Its number in a [`FunctionTable`].
    pub function: usize,
    /// Its frame, and its index among that frame's functions. A root such as `[unknown]` has none.
    pub frame: Option<(FrameId, usize)>,
}

/// Gives each distinct function a number, from 0 up.
#[derive(Default)]
pub(crate) struct FunctionTable {
    pub functions: Vec<Identity>,
    numbers: HashMap<Identity, usize>,
    of_frames: HashMap<FrameId, Rc<[usize]>>,
}

impl FunctionTable {
    pub fn number(&mut self, function: Identity) -> usize {
        *self.numbers.entry(function).or_insert_with_key(|function| {
            self.functions.push(function.clone());
            self.functions.len() - 1
        })
    }

    /// Returns a stack's functions, innermost first. Its end is a cut if it is too deep to count whole.
    pub fn calls(&mut self, recording: &Recording, stack: &Stack) -> (Vec<Call>, StackEnd) {
        let mut calls = Vec::with_capacity(stack.frames.len());
        for &frame in stack.frames.iter() {
            let numbers = self.of_frame(recording, frame);
            if calls.len() + numbers.len() > MAX_DEPTH {
                return (calls, StackEnd::Truncated);
            }
            calls.extend(numbers.iter().zip(0..).map(|(&function, index)| Call {
                function,
                frame: Some((frame, index)),
            }));
        }
        calls.extend(root_name(stack.end).map(|root| Call {
            function: self.number(Identity::named(root)),
            frame: None,
        }));
        (calls, stack.end)
    }

    /// Returns the functions that a stack's weight counts for. Memory belongs to the code that asked
    /// the allocator for it.
    pub fn calls_of(
        &mut self,
        recording: &Recording,
        weight: &Weight,
        stack: Option<StackId>,
    ) -> Vec<Call> {
        let unknown = || Stack {
            frames: Arc::default(),
            end: StackEnd::Unknown,
        };
        let stack = stack.map_or_else(unknown, |id| stack_of(recording, id));
        let (mut calls, _) = self.calls(recording, &stack);
        if weight.view().is_some() {
            calls.drain(..runtime_depth(recording, &stack.frames).min(calls.len()));
        }
        calls
    }

    /// Returns a frame's functions, innermost first.
    pub fn of_frame(&mut self, recording: &Recording, frame: FrameId) -> Rc<[usize]> {
        if let Some(numbers) = self.of_frames.get(&frame) {
            return numbers.clone();
        }
        let module = (recording.frame(frame)).and_then(|it| recording.module(it.module));
        let is_script = module
            .as_ref()
            .is_some_and(|it| it.kind == ModuleKind::Script);
        let path = module
            .filter(|it| it.kind == ModuleKind::Elf)
            .map(|it| it.path);
        let (symbol, lines) = (recording.symbol(frame), frame_lines(recording, frame));
        // The innermost of very many frames have no lines.
        let first = (symbol.as_ref()).map_or(0, |it| it.frames.len().saturating_sub(lines.len()));
        let numbers = lines.into_iter().zip(first..).map(|(line, index)| {
            let definition = symbol.as_ref().and_then(|symbol| match is_script {
                true => Some(Definition {
                    file: line.file,
                    line: symbol.function_start as u32,
                    number: 0,
                }),
                false => symbol.definitions.get(index)?.clone(),
            });
            self.number(Identity {
                name: line.function,
                definition,
                module: path.clone(),
            })
        });
        let numbers: Rc<[usize]> = numbers.collect();
        self.of_frames.insert(frame, numbers.clone());
        numbers
    }
}
