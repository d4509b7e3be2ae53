//! The page of a comparison, whose flame graph is coloured by what changed.

use std::sync::Arc;

use foldhash::HashMap;

use super::findings::sections;
use super::profiles::ProfileData;
use super::tree::{CallTree, Kind, TreeFunction, TreeOptions, TreeStack, shown};
use super::{HtmlPage, PageData};
use crate::names::session_name;
use crate::{Diff, Scope, add};

/// Each run's tree has so many nodes, and the joined tree takes no further ones past `MAX_JOINED_NODES`.
const NODES: usize = 20_000;
const MAX_JOINED_NODES: usize = 80_000;
/// Bounds the size of the page, with the nodes.
const MAX_FUNCTIONS: usize = 12_000;

/// The call tree of one run. It takes little memory, and the recording may be closed.
pub struct RunTree {
    title: String,
    tree: CallTree,
}

impl RunTree {
    pub fn read(scope: &Scope) -> Self {
        let scope = &scope.where_all_is_held();
        let stacks = scope
            .stacks_of_first_pool()
            .into_iter()
            .map(TreeStack::from)
            .collect();
        let options = TreeOptions {
            most_nodes: NODES,
            names_processes: false,
        };
        let tree = CallTree::of(scope.recording, &scope.filter.weight, stacks, &options);
        Self {
            title: shown(&session_name(scope.recording)),
            tree: CallTree {
                leaves: HashMap::default(),
                ..tree
            },
        }
    }
}

/// The trees of all runs in one, whose functions are matched by name.
#[derive(Default)]
struct Joined {
    tree: CallTree,
    functions: HashMap<Arc<str>, u32>,
    children: HashMap<(Option<u32>, u32), u32>,
    sides: [Vec<u64>; 2],
}

impl Joined {
    fn add(&mut self, side: usize, tree: &CallTree, factor: f64) {
        let mut nodes = Vec::with_capacity(tree.weights.len());
        for (node, &weight) in tree.weights.iter().enumerate() {
            let function =
                &tree.functions[tree.places[tree.node_places[node] as usize][0] as usize];
            let own = match tree.parent(node) {
                Some(parent) => self
                    .child(Some(nodes[parent]), function)
                    .unwrap_or(nodes[parent]),
                // Threads are not matched, since a main thread has the name of its build.
                None => {
                    let root = TreeFunction {
                        name: "[all threads]".into(),
                        kind: Kind::Thread,
                        ..function.clone()
                    };
                    self.child(None, &root).unwrap_or_default()
                }
            };
            add(
                &mut self.sides[side][own as usize],
                (weight as f64 * factor).round() as u64,
            );
            nodes.push(own);
        }
    }

    /// Returns `None` if the node is new, and there is no room for it.
    fn child(&mut self, parent: Option<u32>, function: &TreeFunction) -> Option<u32> {
        let tree = &mut self.tree;
        if !self.functions.contains_key(&function.name) && tree.functions.len() < MAX_FUNCTIONS {
            let index = tree.functions.len() as u32;
            tree.functions.push(TreeFunction {
                label: shown(&function.name),
                own: 0,
                total: 0,
                ..function.clone()
            });
            tree.places.push([index, 0, 0, 0]);
            self.functions.insert(function.name.clone(), index);
        }
        let key = (parent, *self.functions.get(&function.name)?);
        if !self.children.contains_key(&key) && tree.parents.len() < MAX_JOINED_NODES {
            self.children.insert(key, tree.push_node(parent, key.1));
            self.sides.iter_mut().for_each(|it| it.push(0));
        }
        self.children.get(&key).copied()
    }
}

impl HtmlPage {
    /// `sides` has a tree for each run that `diff` was given, before the change and after it.
    pub fn of_diff(diff: &Diff, sides: [&[RunTree]; 2]) -> Self {
        let mut joined = Joined::default();
        joined.tree.texts.push(String::new());
        for (index, (trees, units)) in sides.iter().zip(&diff.units).enumerate() {
            let runs = Vec::from_iter(
                units
                    .iter()
                    .zip(*trees)
                    .filter_map(|(&units, tree)| Some((units?, tree))),
            );
            for (units, it) in &runs {
                joined.add(index, &it.tree, 1.0 / units / runs.len() as f64);
            }
        }
        let profile = |title: &str, weights: &[u64]| ProfileData {
            title: title.into(),
            unit: diff.filter.weight.unit(),
            tree: CallTree {
                weights: weights.into(),
                ..joined.tree.clone()
            },
            series: None,
            sides: Some(joined.sides.clone()),
        };
        let [before, after] = sides
            .each_ref()
            .map(|it| it.first().map_or("", |it| &it.title));
        let mut summaries = vec![format!(
            "A box is the mean of its side's runs for one {}. Its colour shows any difference, even one within the noise.",
            diff.basis.noun()
        )];
        if sides
            .into_iter()
            .flatten()
            .any(|it| it.tree.skipped_weight > 0)
            || joined.tree.parents.len() == MAX_JOINED_NODES
            || joined.tree.functions.len() == MAX_FUNCTIONS
        {
            summaries.push("Rare stacks lack some of their calls.".into());
        }
        Self::new(&PageData {
            title: if before == after {
                format!("{after}, before and after")
            } else {
                format!("{before} and {after}")
            },
            facts: Vec::new(),
            findings: sections(diff.page()),
            slowest: Vec::new(),
            timeline: None,
            profiles: vec![
                profile("After", &joined.sides[1]),
                profile("Before", &joined.sides[0]),
            ],
            first_profile: 0,
            summaries,
        })
    }
}
