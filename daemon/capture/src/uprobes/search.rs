//! Finds the probes for the user's names in one file.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tracyd_common::options::ZoneAt;
use tracyd_common::text::counted;
use tracyd_recording::Location;
use tracyd_symbolize::{
    CallSites, FoundFunction, LandingKind, ModuleOffset, Owner, Pattern, Symbols, UsdtProbe,
    usdt_pairs,
};

use super::findings::{Selector, name_list};
use super::opener::OpenFile;
use super::plan::{Probe, Role, Subject};
use super::shared::Shared;

/// Each function takes time to attach, and adds to what the program pays. A file with more matches is
/// refused.
const MAX_FUNCTIONS: usize = 2000;
/// With more functions than this, no remark lists those that end in a tail call.
const FEW_FUNCTIONS: usize = 20;

/// Searches files for the session's selectors, and tells the findings.
pub struct Searcher {
    selectors: Vec<Selector>,
    patterns: Vec<Pattern>,
    /// For each pattern, the index of its selector.
    pattern_selectors: Vec<usize>,
    shared: Arc<Shared>,
}

impl Searcher {
    pub fn new(shared: Arc<Shared>) -> Self {
        let selectors = shared.findings().selectors.clone();
        let pattern = |(index, selector): (usize, &Selector)| match &selector.target {
            ZoneAt::Functions(text) => Some((Pattern::new(text), index)),
            ZoneAt::Usdt { .. } => None,
        };
        let (patterns, pattern_selectors) =
            selectors.iter().enumerate().filter_map(pattern).unzip();
        Self {
            selectors,
            patterns,
            pattern_selectors,
            shared,
        }
    }

    pub fn has_selectors(&self) -> bool {
        !self.selectors.is_empty()
    }

    /// Returns the probes of all selectors, and those that show which of their calls were left.
    /// `with_lines` is asked only about what matches, since it reads DWARF.
    pub fn probes(
        &self,
        file: &OpenFile,
        mut symbols: Symbols,
        with_lines: &mut Symbols,
    ) -> Vec<Probe> {
        let mut probes = self.function_probes(&file.path, &mut symbols, with_lines);
        probes.extend(self.usdt_probes(file, with_lines));
        if self.selectors.iter().any(|it| !it.is_of_frames) {
            for landing in symbols.landings() {
                let is_go = landing.kind == LandingKind::Panics;
                let subject = Subject::named("the end of an exception or a jump", is_go);
                probes.push(Probe::new(
                    landing.site,
                    Role::Landing(landing.kind),
                    &subject,
                ));
            }
        }
        probes
    }

    fn function_probes(
        &self,
        path: &str,
        symbols: &mut Symbols,
        with_lines: &mut Symbols,
    ) -> Vec<Probe> {
        let functions = symbols.find_functions(&self.patterns, MAX_FUNCTIONS);
        if functions.len() > MAX_FUNCTIONS {
            self.refuse_too_many(&functions, path);
            return Vec::new();
        }
        let (mut probes, mut subjects, mut refusals) = (Vec::new(), BTreeMap::new(), Vec::new());
        let (mut tail_calls, mut namesakes) = (BTreeSet::new(), BTreeMap::new());
        for function in &functions {
            *namesakes.entry(function.qualified_name()).or_insert(0) += 1;
        }
        for function in &functions {
            let name = function.qualified_name();
            let selectors = || {
                function
                    .patterns
                    .iter()
                    .map(|&it| self.pattern_selectors[it])
            };
            let mut sites = match symbols.call_sites(function) {
                Ok(sites) => sites,
                Err(cause) => {
                    let text = format!("{name} in {path} cannot be probed safely: {cause}");
                    for selector in selectors() {
                        let outcome = &mut self.shared.findings().outcomes[selector];
                        outcome.obstacle.get_or_insert_with(|| text.clone());
                    }
                    refusals.push((name, text));
                    continue;
                }
            };
            let location = Location {
                name: name.into(),
                function: function.name.as_str().into(),
                ..location_of(with_lines, function.start)
            };
            let new_subject = || Subject::new(location.clone(), sites.is_goroutine_code);
            let subject = subjects.entry(name).or_insert_with(new_subject);
            let is_alone = namesakes[name] == 1;
            if is_alone {
                sites.owner = Owner::default();
            }
            if selectors().any(|it| self.selectors[it].is_of_frames) {
                // A function may go on in its clone, so only the one that is called first counts.
                let source = match sites.entry_repeats && !is_alone {
                    true => format!("{name} [clone]").into(),
                    false => name.into(),
                };
                let is_default = false;
                probes.push(Probe::new(
                    sites.entry,
                    Role::Frame { source, is_default },
                    subject,
                ));
            }
            if selectors().any(|it| !self.selectors[it].is_of_frames) {
                tail_calls.extend(
                    sites
                        .tail_callees
                        .iter()
                        .map(|callee| (name, callee.clone())),
                );
                probes.extend(zone_probes(sites, location, subject));
            }
            for selector in selectors() {
                self.shared.findings().outcomes[selector].is_probed = true;
            }
        }
        self.tell_refusals(&refusals, probes.is_empty());
        if functions.len() <= FEW_FUNCTIONS {
            self.tell_tail_calls(&tail_calls);
        }
        probes
    }

    fn refuse_too_many(&self, functions: &[FoundFunction], path: &str) {
        let mut counts = vec![0; self.patterns.len()];
        (functions.iter().flat_map(|it| &it.patterns)).for_each(|&it| counts[it] += 1);
        let widest = (0..counts.len()).max_by_key(|&it| counts[it]).unwrap_or(0);
        let text = format!(
            "{} matches too many functions in {path}: at most {MAX_FUNCTIONS} of one file are timed; \
             narrow the pattern",
            self.selectors[self.pattern_selectors[widest]].text()
        );
        let mut findings = self.shared.findings();
        for pattern in (0..counts.len()).filter(|&it| counts[it] > 0) {
            findings.outcomes[self.pattern_selectors[pattern]].obstacle = Some(text.clone());
        }
        findings.fail(text);
    }

    fn tell_refusals(&self, refusals: &[(&str, String)], are_all: bool) {
        let mut findings = self.shared.findings();
        // The error for a name without any probes says the same.
        let is_explained = |text: &String| {
            (findings.outcomes.iter()).any(|it| !it.is_probed && it.obstacle.as_ref() == Some(text))
        };
        let text = match refusals {
            [] => return,
            [(_, text), ..] if are_all && is_explained(text) => return,
            [(_, text)] => text.clone(),
            [(_, text), others @ ..] => {
                format!(
                    "{text}; nor can {}",
                    name_list(others.iter().map(|it| it.0))
                )
            }
        };
        findings.remark(text);
    }

    fn tell_tail_calls(&self, tail_calls: &BTreeSet<(&str, String)>) {
        let is_timed = |name: &str| self.patterns.iter().any(|it| it.matches(name));
        let untimed = Vec::from_iter(tail_calls.iter().filter(|(_, callee)| !is_timed(callee)));
        for calls in untimed.chunk_by(|a, b| a.0 == b.0) {
            self.shared.findings().remark(format!(
                "{} can end with a tail call to {}, and its zone then ends there; add --zone-at to time the rest",
                calls[0].0,
                name_list(calls.iter().map(|(_, callee)| &**callee)),
            ));
        }
    }

    fn usdt_probes(&self, file: &OpenFile, with_lines: &mut Symbols) -> Vec<Probe> {
        let (mut probes, mut all, mut pairs) = (Vec::new(), None, BTreeSet::new());
        for (index, selector) in self.selectors.iter().enumerate() {
            let ZoneAt::Usdt {
                provider,
                start,
                done,
            } = &selector.target
            else {
                continue;
            };
            let all: &Vec<UsdtProbe> = all.get_or_insert_with(|| file.image.usdt_probes());
            let known = usdt_pairs(all).into_iter().find(|pair| {
                pair.provider == *provider
                    && match done {
                        Some(done) => pair.start == *start && pair.done == *done,
                        None => pair.stem == *start,
                    }
            });
            let (start, done, stem) = match (known, done) {
                (Some(pair), _) => (pair.start, pair.done, pair.stem),
                (None, Some(done)) => (start.clone(), done.clone(), start.clone()),
                (None, None) => continue,
            };
            let named = |name: &str| {
                Vec::from_iter(
                    all.iter()
                        .filter(|it| it.provider == *provider && it.name == name),
                )
            };
            let (starts, dones) = (named(&start), named(&done));
            let Some(first) = starts.first().filter(|_| !dones.is_empty()) else {
                continue;
            };
            self.shared.findings().outcomes[index].is_probed = true;
            if !pairs.insert((provider, start, done)) {
                continue;
            }
            let location = Location {
                name: format!("{provider}:{stem}").into(),
                ..location_of(with_lines, first.site.offset)
            };
            let subject = Subject::new(location, false);
            for (sites, role) in [(starts, Role::Start), (dones, Role::Done)] {
                probes.extend(sites.into_iter().map(|usdt| Probe {
                    semaphore: usdt.semaphore,
                    ..Probe::new(usdt.site, role.clone(), &subject)
                }));
            }
        }
        probes
    }

    /// Tells which of the functions that match are also inlined, since those calls cannot be seen.
    pub fn tell_inlined(&self, symbols: &mut Symbols, path: &str) {
        let inlined = symbols.inlined_functions(&self.patterns);
        let mut findings = self.shared.findings();
        let mut also_inlined = BTreeMap::new();
        for (pattern, name, places) in &inlined {
            let outcome = &mut findings.outcomes[self.pattern_selectors[*pattern]];
            match outcome.is_probed {
                true => _ = also_inlined.insert(&**name, *places as u64),
                false => _ = outcome.obstacle.get_or_insert_with(|| {
                    format!("{name} is inlined wherever {path} calls it, so it has no calls to time; name its caller")
                }),
            }
        }
        match Vec::from_iter(&also_inlined)[..] {
            [] => {}
            [(name, &places)] => findings.remark(format!(
                "{name} is also inlined in {} of {path}, and those calls are not timed",
                counted(places, "place")
            )),
            _ => findings.remark(format!(
                "{} are also inlined in {path}, and those calls are not timed",
                name_list(also_inlined.into_keys())
            )),
        }
    }

    /// Looks for names that the user may have meant.
    pub fn offer_near_names(&self, symbols: &mut Symbols, selectors: &[usize]) {
        const EACH: usize = 5;
        for &index in selectors.iter().take(EACH) {
            let near = symbols.near_names(&self.selectors[index].text(), EACH);
            self.shared.findings().outcomes[index].add_near(near);
        }
    }
}

fn zone_probes(sites: CallSites, location: Location, subject: &Arc<Subject>) -> Vec<Probe> {
    let entry = Role::Entry {
        location: location.into(),
        repeats: sites.entry_repeats,
        owner: sites.owner.into(),
    };
    let exits =
        (sites.exits.into_iter()).map(|it| Probe::new(it.site, Role::Exit(it.into()), subject));
    exits
        .chain([Probe::new(sites.entry, entry, subject)])
        .collect()
}

/// The function and the line at an offset, as far as they are known.
fn location_of(symbols: &mut Symbols, offset: ModuleOffset) -> Location {
    let frame = symbols.resolve(offset).and_then(|mut it| it.frames.pop());
    let (function, file, line) = frame
        .map(|it| (it.function, it.file, it.line))
        .unwrap_or_default();
    Location {
        name: "".into(),
        function: function.into(),
        file: file.unwrap_or_default().into(),
        line: line.unwrap_or(0),
        color: 0,
    }
}
