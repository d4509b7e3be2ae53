//! The CPU time of each host, unit, cgroup, container, pod and program.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;
use tracyd_recording::{ProcessId, Recording};

use crate::rows::Sum;
use crate::{Label, add};

/// Bounds the size of a report. The groups of each kind past these are added up as one.
const MAX_GROUPS: usize = 1000;
const OTHERS: &str = "[others]";

/// The sampled processes that share a label.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Group {
    pub name: String,
    pub process_count: u64,
    pub samples: u64,
    /// The CPU time that the samples stand for.
    pub cpu_ns: u64,
}

impl Group {
    fn add(&mut self, process_count: u64, samples: u64, cpu_ns: u64) {
        add(&mut self.process_count, process_count);
        add(&mut self.samples, samples);
        add(&mut self.cpu_ns, cpu_ns);
    }
}

/// Returns the groups of each kind, the busiest first. A process without such a label is in none.
pub(crate) fn groups(
    recording: &Recording,
    sums: &BTreeMap<ProcessId, Sum>,
) -> BTreeMap<Label, Vec<Group>> {
    let of_kind = |label: Label| {
        let mut by_name = BTreeMap::<String, Group>::new();
        for (&id, sum) in sums {
            if let Some(name) = recording
                .process(id)
                .and_then(|it| label.of(recording, &it))
            {
                by_name
                    .entry(name)
                    .or_default()
                    .add(1, sum.count, sum.weight);
            }
        }
        let mut groups = Vec::from_iter(by_name.into_iter().map(|(name, it)| Group { name, ..it }));
        groups.sort_by_key(|it| Reverse(it.cpu_ns));
        if groups.len() > MAX_GROUPS {
            let mut others = Group {
                name: OTHERS.into(),
                ..Group::default()
            };
            groups
                .drain(MAX_GROUPS..)
                .for_each(|it| others.add(it.process_count, it.samples, it.cpu_ns));
            groups.push(others);
        }
        (label, groups)
    };
    Label::ALL.into_iter().map(of_kind).collect()
}
