//! What the search for the user's functions has come to, and the words for that.

use std::collections::BTreeSet;
use std::mem;

use tracyd_common::options::{FrameAt, ZoneAt};

const SHOWN_NAMES: usize = 5;
/// Each remark is told once. A session with more than this many tells no further ones.
const MAX_REMARKS: usize = 1000;

/// One value of `--zone-at` or `--frame-at`.
#[derive(Clone)]
pub struct Selector {
    pub target: ZoneAt,
    pub is_of_frames: bool,
}

impl Selector {
    pub fn all(zone_at: &[ZoneAt], frame_at: &FrameAt) -> Vec<Self> {
        let zones = zone_at.iter().map(|target| (target.clone(), false));
        let frames = match frame_at {
            FrameAt::Function(pattern) => Some((ZoneAt::Functions(pattern.clone()), true)),
            FrameAt::Auto | FrameAt::None => None,
        };
        let selector = |(target, is_of_frames)| Self {
            target,
            is_of_frames,
        };
        zones.chain(frames).map(selector).collect()
    }

    pub fn text(&self) -> String {
        self.target.clone().into()
    }
}

/// What has been found for one selector.
#[derive(Default)]
pub struct Outcome {
    pub is_probed: bool,
    /// Why a function that matches has no probes.
    pub obstacle: Option<String>,
    /// The nearest names, each with its distance.
    near: BTreeSet<(u32, String)>,
}

impl Outcome {
    pub fn add_near(&mut self, names: Vec<(u32, String)>) {
        self.near.extend(names);
        while self.near.len() > SHOWN_NAMES {
            self.near.pop_last();
        }
    }
}

/// The results that the threads which plan and attach probes have for the user.
pub struct Findings {
    pub selectors: Vec<Selector>,
    /// These are in the order of `selectors`.
    pub outcomes: Vec<Outcome>,
    /// Whether a file that was planned ahead can load libraries or start programs.
    pub may_load_more: bool,
    /// Until the session has started, a failure keeps it from starting.
    has_started: bool,
    first_failure: Option<String>,
    remarks: BTreeSet<String>,
    untold: Vec<String>,
}

impl Findings {
    pub fn new(selectors: Vec<Selector>) -> Self {
        Self {
            outcomes: selectors.iter().map(|_| Outcome::default()).collect(),
            has_started: selectors.is_empty(),
            selectors,
            may_load_more: false,
            first_failure: None,
            remarks: BTreeSet::new(),
            untold: Vec::new(),
        }
    }

    /// Tells the user something, once.
    pub fn remark(&mut self, text: String) {
        if self.remarks.len() < MAX_REMARKS && self.remarks.insert(text.clone()) {
            self.untold.push(text);
        }
    }

    /// Notes why something that the user named cannot be probed.
    pub fn fail(&mut self, text: String) {
        match self.has_started {
            true => self.remark(text),
            false => _ = self.first_failure.get_or_insert(text),
        }
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    /// Returns the first failure so far. Later ones become remarks.
    pub fn start(&mut self) -> Option<String> {
        self.has_started = true;
        self.first_failure.take()
    }

    pub fn take_remarks(&mut self) -> Vec<String> {
        mem::take(&mut self.untold)
    }

    /// The indexes of the selectors for which nothing has been found.
    pub fn unmatched(&self) -> Vec<usize> {
        let is_unmatched = |&index: &usize| !self.outcomes[index].is_probed;
        (0..self.outcomes.len()).filter(is_unmatched).collect()
    }

    /// Says why the first few selectors have no probes, if any has none.
    pub fn explain_unmatched(&self) -> Option<String> {
        let unmatched = self.unmatched();
        let mut lines = Vec::from_iter(
            unmatched
                .iter()
                .take(SHOWN_NAMES)
                .map(|&it| self.explain(it)),
        );
        if let more @ 1.. = unmatched.len() - lines.len() {
            lines.push(format!("{more} more names match nothing"));
        }
        (!lines.is_empty()).then(|| lines.join(". "))
    }

    fn explain(&self, index: usize) -> String {
        let (selector, outcome) = (&self.selectors[index], &self.outcomes[index]);
        if let Some(obstacle) = &outcome.obstacle {
            return obstacle.clone();
        }
        let near = Vec::from_iter(outcome.near.iter().map(|(_, name)| &**name)).join(", ");
        let (kind, advice) = match selector.target {
            ZoneAt::Functions(_) => (
                "function",
                "if the program is stripped, install its debug files or use --debug-dir",
            ),
            ZoneAt::Usdt { .. } => ("pair of USDT probes", "`readelf -n` lists a file's probes"),
        };
        match near.is_empty() {
            true => format!("no {kind} matches {}; {advice}", selector.text()),
            false => format!(
                "no {kind} matches {}; the nearest are {near}",
                selector.text()
            ),
        }
    }
}

/// Lists the first few names, and counts the rest.
pub fn name_list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names = names.into_iter();
    let shown = Vec::from_iter(names.by_ref().take(SHOWN_NAMES)).join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
