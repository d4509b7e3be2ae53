//! The call tree of one weight, in a bounded number of nodes.
//!
//! The heaviest stacks get a node for each call. Any other stack follows the nodes that exist, skips
//! the rest of its calls, and ends in its innermost function.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use serde::Serialize;
use tracyd_common::text::printable;
use tracyd_recording::{FrameId, ModuleKind, Recording, StackId, ThreadId};

use crate::functions::Call;
use crate::modules::Modules;
use crate::names::{TRUNCATED, file_name, frame_lines, module_path, root_name, thread_name};
use crate::processes::{Grouping, ProcessGroup, process_of};
use crate::rows::{Row, Rows};
use crate::stacks::stack_of;
use crate::summary::cut_to;
use crate::{Weight, WeightedStack, add};

/// This stands for the calls of a stack that the tree has no room for.
const SKIPPED: &str = "[more calls]";
/// Bounds the height of the flame graph. A deeper stack keeps half as many calls at each end.
const MAX_DEPTH: usize = 512;
/// Bounds the size of one name on the page.
const MAX_NAME_CHARACTERS: usize = 400;
/// So many of the hottest functions are listed, even if no node has room for them.
const HOTTEST: usize = 100;

/// Returns a name as the page shows it.
pub(super) fn shown(name: &str) -> String {
    printable(&cut_to(name, MAX_NAME_CHARACTERS)).into_owned()
}

/// The name by which the flame graph, the timeline and the findings all know a thread.
pub(super) fn thread_label(thread: &str, process: Option<&ProcessGroup>) -> String {
    shown(&process.map_or_else(|| thread.into(), |it| format!("{thread} ({it})")))
}

/// What kind of box a function has in the flame graph.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Native,
    Kernel,
    Script,
    Thread,
    /// The root of a thread's idle waits.
    Idle,
    /// It stands for calls that are not known or not shown.
    Marker,
}

/// A function with its exact figures for the whole recording, or something that stands in for one.
#[derive(Clone, Serialize)]
pub(super) struct TreeFunction {
    pub label: String,
    /// Another build of the program has this too, whereas a label may hold a line.
    #[serde(skip)]
    pub name: Arc<str>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub process: String,
    pub kind: Kind,
    pub own: u64,
    pub total: u64,
}

/// A call tree as the page gets it. A node comes after its parent.
#[derive(Clone, Default, Serialize)]
pub(super) struct CallTree {
    pub functions: Vec<TreeFunction>,
    /// Each is a function, an index into `texts` for its file, its line, and one for its module.
    pub places: Vec<[u32; 4]>,
    pub texts: Vec<String>,
    /// For each node, how far its parent lies before it. It is 0 for a root.
    pub parents: Vec<u32>,
    pub node_places: Vec<u32>,
    /// The weight of the stacks that end in each node.
    pub weights: Vec<u64>,
    /// The name and the exact weight of each of the hottest modules.
    pub modules: Vec<(String, u64)>,
    /// The weight of the stacks that lack some calls.
    #[serde(skip)]
    pub skipped_weight: u64,
    #[serde(skip)]
    pub leaves: HashMap<(ThreadId, Option<StackId>), u32>,
}

/// A stack to put in a tree.
pub(super) struct TreeStack {
    pub stack: WeightedStack,
    /// Its claim to nodes of its own. A stack that weighs nothing in all may do so in some range.
    pub importance: u64,
    pub is_idle: bool,
}

impl From<WeightedStack> for TreeStack {
    fn from(stack: WeightedStack) -> Self {
        Self {
            stack,
            importance: stack.weight,
            is_idle: false,
        }
    }
}

/// One step of a path from a root. It is a row with a call, or a name that is no function.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Step {
    Call(usize, Option<(FrameId, usize)>),
    Named(Kind, String),
}

/// What a tree is made with.
pub(super) struct TreeOptions {
    /// Whole stacks take up to this many nodes, and the ends of the others as many again.
    pub most_nodes: usize,
    pub names_processes: bool,
}

impl CallTree {
    pub fn of(
        recording: &Recording,
        weight: &Weight,
        mut stacks: Vec<TreeStack>,
        options: &TreeOptions,
    ) -> Self {
        // Light stacks come in a random order, so that a caller which many of them share gets a node.
        stacks.sort_by_cached_key(|it| {
            let chance = FixedState::default().hash_one((it.stack.thread, it.stack.stack)) >> 32;
            u128::MAX - (u128::from(it.importance) << 64) / u128::from(chance + 1)
        });
        let grouping = Grouping::of_threads(
            recording,
            stacks.iter().map(|it| (it.stack.thread, it.stack.weight)),
        );
        let mut builder = Builder::new(recording, options.most_nodes);
        let (mut rows, mut modules) = (Rows::default(), Modules::default());
        for TreeStack {
            stack: it, is_idle, ..
        } in stacks
        {
            let group = grouping.index(process_of(recording, it.thread));
            let calls = rows.names.calls_of(recording, weight, it.stack);
            modules.add(
                recording,
                calls.first().and_then(|it| Some(it.frame?.0)),
                it.into(),
            );

            let process = options.names_processes.then(|| &grouping.groups[group]);
            let thread = thread_label(&thread_name(recording, it.thread), process);
            let mut path = vec![Step::Named(
                if is_idle { Kind::Idle } else { Kind::Thread },
                thread,
            )];
            let end = it.stack.map(|id| stack_of(recording, id).end);
            if it.pool.is_none()
                && end.is_some_and(|end| !end.is_complete() && root_name(end).is_none())
            {
                path.push(Step::Named(Kind::Marker, TRUNCATED.into()));
            }
            let steps = rows
                .add(group, &calls, it.into())
                .into_iter()
                .zip(calls)
                .rev();
            path.extend(steps.map(|(row, Call { frame, .. })| Step::Call(row, frame)));
            let leaf = builder.add(path, it.weight);
            builder.tree.leaves.insert((it.thread, it.stack), leaf);
        }
        let modules = modules
            .finish()
            .into_iter()
            .map(|it| (shown(&it.name), it.self_ns));
        Self {
            modules: modules.collect(),
            ..builder.finish(&rows.named(&grouping), options.names_processes)
        }
    }

    pub fn parent(&self, node: usize) -> Option<usize> {
        Some(node - self.parents[node] as usize).filter(|&it| it != node)
    }

    /// Adds a node without weight.
    pub fn push_node(&mut self, parent: Option<u32>, place: u32) -> u32 {
        let node = self.parents.len() as u32;
        self.parents.push(parent.map_or(0, |it| node - it));
        self.node_places.push(place);
        self.weights.push(0);
        node
    }
}

/// A function before its row has a name.
#[derive(Clone, PartialEq, Eq, Hash)]
enum FunctionKey {
    Row(usize),
    Named(Kind, String),
}

type PlaceKey = (FunctionKey, Arc<str>, u32, Arc<str>);

struct Builder<'a> {
    recording: &'a Recording,
    most_nodes: usize,
    tree: CallTree,
    /// Every place that a stack has, whether or not a node has it, with the kind of its code.
    places: Vec<(PlaceKey, Kind)>,
    place_indexes: HashMap<PlaceKey, u32>,
    step_places: HashMap<Step, u32>,
    children: HashMap<(Option<u32>, u32), u32>,
}

impl<'a> Builder<'a> {
    fn new(recording: &'a Recording, most_nodes: usize) -> Self {
        Self {
            recording,
            most_nodes,
            tree: CallTree::default(),
            places: Vec::new(),
            place_indexes: HashMap::default(),
            step_places: HashMap::default(),
            children: HashMap::default(),
        }
    }

    fn place(&mut self, step: Step) -> u32 {
        if let Some(&index) = self.step_places.get(&step) {
            return index;
        }
        let bare = |function, kind| ((function, Arc::default(), 0, Arc::default()), kind);
        let (key, kind) = match step {
            Step::Named(kind, ref name) => bare(FunctionKey::Named(kind, name.clone()), kind),
            Step::Call(row, None) => bare(FunctionKey::Row(row), Kind::Native),
            Step::Call(row, Some((frame, index))) => {
                let line = frame_lines(self.recording, frame).swap_remove(index);
                let module =
                    (self.recording.frame(frame)).and_then(|it| self.recording.module(it.module));
                let kind = match module.map(|it| it.kind) {
                    Some(ModuleKind::Kernel) => Kind::Kernel,
                    Some(ModuleKind::Script) => Kind::Script,
                    _ => Kind::Native,
                };
                (
                    (
                        FunctionKey::Row(row),
                        line.file,
                        line.line,
                        module_path(self.recording, frame),
                    ),
                    kind,
                )
            }
        };
        let index = *self.place_indexes.entry(key).or_insert_with_key(|key| {
            self.places.push((key.clone(), kind));
            self.places.len() as u32 - 1
        });
        self.step_places.insert(step, index);
        index
    }

    /// Returns the child of a node, if it exists or the tree has fewer than `most` nodes.
    fn child(&mut self, parent: Option<u32>, place: u32, most: usize) -> Option<u32> {
        let known = self.children.get(&(parent, place)).copied();
        known.or_else(|| {
            let node =
                (self.tree.parents.len() < most).then(|| self.tree.push_node(parent, place))?;
            self.children.insert((parent, place), node);
            Some(node)
        })
    }

    /// Returns the node in which the path ends.
    fn add(&mut self, path: Vec<Step>, weight: u64) -> u32 {
        let skipped = self.place(Step::Named(Kind::Marker, SKIPPED.into()));
        let mut places = Vec::from_iter(path.into_iter().map(|it| self.place(it)));
        let mut is_whole = places.len() <= MAX_DEPTH;
        if !is_whole {
            places.splice(MAX_DEPTH / 2..places.len() - MAX_DEPTH / 2, [skipped]);
        }
        let (mut node, most) = (None, self.most_nodes);
        for (depth, &place) in places.iter().enumerate() {
            let is_end = depth == 0 || depth + 1 == places.len();
            if let Some(child) = self.child(node, place, if is_end { 2 * most } else { most }) {
                node = Some(child);
                continue;
            }
            node = self.child(node, skipped, usize::MAX);
            node = self
                .child(node, places[places.len() - 1], 2 * most)
                .or(node);
            is_whole = false;
            break;
        }
        let leaf = node.unwrap_or_default();
        add(&mut self.tree.weights[leaf as usize], weight);
        add(
            &mut self.tree.skipped_weight,
            if is_whole { 0 } else { weight },
        );
        leaf
    }

    /// Keeps the places and the functions that nodes have.
    fn finish(self, rows: &[Row], names_processes: bool) -> CallTree {
        let mut tree = self.tree;
        let (mut functions, mut texts, mut places) =
            (HashMap::default(), HashMap::default(), HashMap::default());
        let mut function = |key: &FunctionKey, kind| {
            *functions.entry(key.clone()).or_insert_with(|| {
                tree.functions
                    .push(describe(key, kind, rows, names_processes));
                tree.functions.len() as u32 - 1
            })
        };
        let mut text = |path: &str| {
            *texts
                .entry(shown(file_name(path)))
                .or_insert_with_key(|name| {
                    tree.texts.push(name.clone());
                    tree.texts.len() as u32 - 1
                })
        };
        for place in &mut tree.node_places {
            *place = *places.entry(*place).or_insert_with(|| {
                let ((key, file, line, module), kind) = &self.places[*place as usize];
                tree.places
                    .push([function(key, *kind), text(file), *line, text(module)]);
                tree.places.len() as u32 - 1
            });
        }
        let mut hottest = Vec::from_iter(0..rows.len());
        hottest.sort_by_key(|&it| u64::MAX - rows[it].own.weight);
        for &row in hottest.iter().take(HOTTEST) {
            function(&FunctionKey::Row(row), Kind::Native);
        }
        tree
    }
}

fn describe(key: &FunctionKey, kind: Kind, rows: &[Row], names_processes: bool) -> TreeFunction {
    match key {
        FunctionKey::Named(_, name) => TreeFunction {
            label: name.clone(),
            name: name.as_str().into(),
            process: String::new(),
            kind,
            own: 0,
            total: 0,
        },
        FunctionKey::Row(index) => {
            let Row { name, own, total } = &rows[*index];
            let process = names_processes.then(|| shown(&name.process.to_string()));
            TreeFunction {
                label: shown(&name.label()),
                name: name.function.clone(),
                process: process.unwrap_or_default(),
                kind,
                own: own.weight,
                total: total.weight,
            }
        }
    }
}
