//! Finds the probes for the user's names in one file.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use tracyd_common::options::ZoneAt;
use tracyd_common::text::counted;
use tracyd_recording::Location;
use tracyd_symbolize::{
    CallSites, FoundFunction, Image, ModuleOffset, Pattern, Search, Symbols, UsdtProbe, usdt_pairs,
};

use super::findings::{Findings, Selector, name_list};
use super::plan::{Probe, Role, Subject};

/// Each function takes time to attach, and adds to what the program pays. More matches are refused.
const MAX_FUNCTIONS: usize = 2000;
/// With more functions than this, no remark lists those that end in a tail call.
const FEW_FUNCTIONS: usize = 20;

/// A file, and the way to its debug files.
pub struct SearchedFile {
    pub image: Arc<Image>,
    pub path: String,
    pub debug_search: Box<dyn Fn() -> Search + Send>,
}

impl SearchedFile {
    /// Its symbols, from the files that are on this machine.
    pub fn quick_symbols(&self) -> Symbols {
        self.symbols().without_lines()
    }

    /// Its symbols and DWARF, also from a debuginfod server.
    pub fn symbols(&self) -> Symbols {
        Symbols::with_search(&self.image, (self.debug_search)())
    }
}

/// Searches files for the session's selectors, and tells the findings.
pub struct Searcher {
    selectors: Vec<Selector>,
    patterns: Vec<Pattern>,
    /// For each pattern, the index of its selector.
    pattern_selectors: Vec<usize>,
    /// The number of functions that are probed in each file, by its path.
    counts: BTreeMap<String, usize>,
    findings: Arc<Mutex<Findings>>,
}

impl Searcher {
    pub fn new(findings: Arc<Mutex<Findings>>) -> Self {
        let selectors = findings.lock().unwrap().selectors.clone();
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
            counts: BTreeMap::new(),
            findings,
        }
    }

    pub fn has_selectors(&self) -> bool {
        !self.selectors.is_empty()
    }

    /// Returns the probes of all selectors, and those that show which of their calls were left.
    /// `with_lines` gets the symbols that gave the places in the source, if any were needed.
    pub fn probes(
        &mut self,
        file: &SearchedFile,
        mut symbols: Symbols,
        with_lines: &mut Option<Symbols>,
    ) -> Vec<Probe> {
        let mut places = Places { file, with_lines };
        let mut probes = self.function_probes(&mut symbols, &mut places);
        probes.extend(self.usdt_probes(&mut places));
        if self.selectors.iter().any(|it| !it.is_of_frames) {
            for landing in symbols.landings() {
                let is_go = landing.kind == tracyd_symbolize::LandingKind::Panics;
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

    fn function_probes(&mut self, symbols: &mut Symbols, places: &mut Places) -> Vec<Probe> {
        let path = &places.file.path.clone();
        self.counts.remove(path);
        let room = MAX_FUNCTIONS - self.counts.values().sum::<usize>();
        let functions = symbols.find_functions(&self.patterns, room);
        if functions.len() > room {
            self.refuse_too_many(&functions, path);
            return Vec::new();
        }
        if !functions.is_empty() {
            self.counts.insert(path.clone(), functions.len());
        }
        let (mut probes, mut subjects, mut refusals) = (Vec::new(), BTreeMap::new(), Vec::new());
        let mut tail_calls = BTreeSet::new();
        for function in &functions {
            let name = function.qualified_name();
            let selectors = || {
                function
                    .patterns
                    .iter()
                    .map(|&it| self.pattern_selectors[it])
            };
            let sites = match symbols.call_sites(function) {
                Ok(sites) => sites,
                Err(cause) => {
                    let text = format!("{name} in {path} cannot be probed safely: {cause}");
                    for selector in selectors() {
                        let outcome = &mut self.findings.lock().unwrap().outcomes[selector];
                        outcome.obstacle.get_or_insert_with(|| text.clone());
                    }
                    refusals.push((name, text));
                    continue;
                }
            };
            let location = Location {
                name: name.into(),
                function: function.name.as_str().into(),
                ..places.of(function.start)
            };
            let new_subject = || Subject::new(location.clone(), sites.is_goroutine_code);
            let subject = subjects.entry(name).or_insert_with(new_subject);
            if selectors().any(|it| self.selectors[it].is_of_frames) {
                let (source, is_default) = (name.into(), false);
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
                self.findings.lock().unwrap().outcomes[selector].is_probed = true;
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
            "{} matches too many functions in {path}: a session times at most {MAX_FUNCTIONS}; \
             narrow the pattern",
            self.selectors[self.pattern_selectors[widest]].text()
        );
        let mut findings = self.findings.lock().unwrap();
        for pattern in (0..counts.len()).filter(|&it| counts[it] > 0) {
            findings.outcomes[self.pattern_selectors[pattern]].obstacle = Some(text.clone());
        }
        findings.fail(text);
    }

    fn tell_refusals(&self, refusals: &[(&str, String)], are_all: bool) {
        let mut findings = self.findings.lock().unwrap();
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
            self.findings.lock().unwrap().remark(format!(
                "{} can end with a tail call to {}, and its zone then ends there; add --zone-at to time the rest",
                calls[0].0,
                name_list(calls.iter().map(|(_, callee)| &**callee)),
            ));
        }
    }

    fn usdt_probes(&self, places: &mut Places) -> Vec<Probe> {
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
            let all: &Vec<UsdtProbe> = all.get_or_insert_with(|| places.file.image.usdt_probes());
            let known = usdt_pairs(all).into_iter().find(|pair| {
                pair.0 == *provider
                    && done
                        .as_ref()
                        .map_or(pair.3 == *start, |done| (&pair.1, &pair.2) == (start, done))
            });
            let (start, done, stem) = match (known, done) {
                (Some((_, start, done, stem)), _) => (start, done, stem),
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
            self.findings.lock().unwrap().outcomes[index].is_probed = true;
            if !pairs.insert((provider, start, done)) {
                continue;
            }
            let location = Location {
                name: format!("{provider}:{stem}").into(),
                ..places.of(first.site.offset)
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
        let mut findings = self.findings.lock().unwrap();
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
            self.findings.lock().unwrap().outcomes[index].add_near(near);
        }
    }
}

fn zone_probes(sites: CallSites, location: Location, subject: &Arc<Subject>) -> Vec<Probe> {
    let entry = Role::Entry {
        location: location.into(),
        repeats: sites.entry_repeats,
    };
    let exits =
        (sites.exits.into_iter()).map(|it| Probe::new(it.site, Role::Exit(it.into()), subject));
    exits
        .chain([Probe::new(sites.entry, entry, subject)])
        .collect()
}

/// Finds places in a file's source. Its DWARF is read only if one is needed.
struct Places<'a> {
    file: &'a SearchedFile,
    with_lines: &'a mut Option<Symbols>,
}

impl Places<'_> {
    fn of(&mut self, offset: ModuleOffset) -> Location {
        let symbols = self.with_lines.get_or_insert_with(|| self.file.symbols());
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
}
