//! Records which function a JIT had at each address, at each time.
//!
//! The code at an address goes through versions. The first version's key is the address itself,
//! and a later one's is an *alias*: a number above all addresses that no other code ever gets. So
//! a key means one function for good, and it does not change while that function stays.
//!
//! A version may begin before its function is listed. It then gets the name of the next line that
//! covers it.

use std::collections::BTreeMap;
use std::mem;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::address::ProcessAddress;
use crate::error::Result;
use crate::jitdump::{DumpRecord, DumpedCode, JitLine};
use crate::limit::Limit;
use crate::symbols::SourceFrame;

/// This bounds the memory for the live functions of one process. Past it, further lines only end
/// the functions that they overlap.
/// A notice says so. Each function counts as 192 bytes plus its name and its lines.
const MAX_FUNCTIONS: Limit = Limit::new("JIT names", 64 << 20);
/// After this much change, the versions that had ended by the previous compaction are forgotten. A
/// sample from before then gets no name.
const HISTORY_BYTES: usize = 8 << 20;
const EXTENT_BYTES: usize = 96;
const FUNCTION_BYTES: usize = 96;
const ALIASES: Range<u64> = 1 << 60..1 << 62;
/// The key of code that can never be named.
const UNKNOWN: u64 = ALIASES.start;
/// Larger functions are ignored, so that aliases do not run out.
const MAX_FUNCTION_BYTES: u64 = 1 << 32;

/// Identifies one version of the generated code at one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JitKey(pub u64);

impl JitKey {
    /// Returns whether it stands for a later version of an address than the first.
    #[inline]
    pub fn is_alias(self) -> bool {
        ALIASES.contains(&self.0)
    }
}

impl From<ProcessAddress> for JitKey {
    /// Returns the key of the first code that was at `address`.
    #[inline]
    fn from(address: ProcessAddress) -> Self {
        Self(address.0)
    }
}

/// The history of one program's generated code. Times are on any one clock, and never fall.
#[derive(Default)]
pub struct JitFunctions {
    /// The extents are disjoint, and keyed by their first address.
    extents: BTreeMap<u64, Extent>,
    /// Maps the first alias of each run to its distance from the address that it stands for.
    shifts: BTreeMap<u64, u64>,
    aliases_used: u64,
    /// How often the map has been rewritten.
    listing: u64,
    changes: u64,
    compaction: Compaction,
    is_full: bool,
}

/// The size and the time of the last compaction, and the bytes that were added since.
#[derive(Default)]
struct Compaction {
    bytes: usize,
    time: u64,
    added_bytes: usize,
}

/// A range of addresses that share a history.
#[derive(Clone)]
struct Extent {
    end: u64,
    /// The oldest version is first, and there is always one.
    versions: Vec<Version>,
}

#[derive(Clone)]
struct Version {
    since: u64,
    /// The difference between a key and its address.
    shift: u64,
    code: JitCode,
}

#[derive(Clone)]
enum JitCode {
    Listed(Arc<JitFunction>),
    /// The next line that covers it names it.
    Unlisted,
    /// One function replaced another here, and it is not known when.
    Unknown,
}

struct JitFunction {
    addresses: Range<u64>,
    name: Box<str>,
    /// Only a function from a jitdump has this, even if it is empty.
    lines: Option<Arc<[JitLine]>>,
    /// The earliest time at which its line may have been written.
    listed: u64,
    /// The latest listing that has it.
    listing: AtomicU64,
}

impl JitFunctions {
    /// Returns the key of the code that was at `address` at `time`.
    pub fn key(&self, address: ProcessAddress, time: u64) -> JitKey {
        let Some(Extent { versions, .. }) = self.extent(address.0) else {
            return address.into();
        };
        match versions[..versions.partition_point(|it| it.since <= time)].last() {
            Some(version) if !matches!(version.code, JitCode::Unknown) => {
                JitKey(address.0 + version.shift)
            }
            _ => JitKey(UNKNOWN),
        }
    }

    /// Returns the key of the code at `address`, if that was the same at all these times.
    pub fn key_throughout(
        &self,
        address: ProcessAddress,
        times: RangeInclusive<u64>,
    ) -> Option<JitKey> {
        let key = self.key(address, *times.start());
        (key == self.key(address, *times.end())).then_some(key)
    }

    pub fn name(&self, key: JitKey) -> Option<&str> {
        Some(&self.locate(key)?.0.name)
    }

    /// Returns the function of a key, with its file and line if a jitdump has given those.
    pub fn source(&self, key: JitKey) -> Option<SourceFrame> {
        let (function, offset) = self.locate(key)?;
        let lines = function.lines.as_deref().unwrap_or_default();
        let line = lines[..lines.partition_point(|it| u64::from(it.offset) <= offset)].last();
        let line = line.filter(|it| it.file.is_some());
        Some(SourceFrame {
            definition: None,
            function: function.name.to_string(),
            file: line.and_then(|it| it.file.as_deref()).map(String::from),
            line: line.map(|it| it.line),
        })
    }

    /// Returns the function of a key, and the offset in it.
    fn locate(&self, key: JitKey) -> Option<(&JitFunction, u64)> {
        let shift = match key.is_alias() {
            true => *self.shifts.range(..=key.0).next_back()?.1,
            false => 0,
        };
        let versions = &self.extent(key.0 - shift)?.versions;
        let version = versions.iter().rfind(|it| it.shift == shift)?;
        let function = version.code.function()?;
        Some((
            function,
            (key.0 - shift).wrapping_sub(function.addresses.start),
        ))
    }

    /// Returns a count that rises whenever a key may have got a name.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// Adds a line that was written at some time within `written`, which is empty if that time is
    /// known. It ends the functions that it overlaps, even when there is no room for its own.
    pub fn insert(
        &mut self,
        addresses: Range<ProcessAddress>,
        name: &str,
        written: Range<u64>,
    ) -> Result<()> {
        self.insert_function(addresses, name, None, written)
    }

    /// Adds a jitdump's record, which was written at `time`. A perf map cannot replace its function.
    pub fn insert_dumped(&mut self, record: DumpRecord, time: u64) -> Result<()> {
        let (name, lines) = match record.code {
            DumpedCode::Loaded { name, lines } => (name.into(), Some(lines.into())),
            DumpedCode::Moved { from } => {
                let live = self
                    .extent(from.0)
                    .and_then(|it| it.latest().code.function());
                let Some(moved) = live.filter(|it| it.addresses.start == from.0).cloned() else {
                    return Ok(());
                };
                self.end(&moved, time);
                (moved.name.clone(), moved.lines.clone())
            }
        };
        self.insert_function(record.addresses, &name, lines, time..time)
    }

    fn insert_function(
        &mut self,
        addresses: Range<ProcessAddress>,
        name: &str,
        lines: Option<Arc<[JitLine]>>,
        written: Range<u64>,
    ) -> Result<()> {
        let addresses = addresses.start.0..addresses.end.0;
        if addresses.is_empty()
            || addresses.end >= ALIASES.start
            || addresses.end - addresses.start > MAX_FUNCTION_BYTES
        {
            return Ok(());
        }
        let overlapped = self.functions_in(&addresses);
        match &overlapped[..] {
            _ if lines.is_none() && overlapped.iter().any(|it| it.lines.is_some()) => return Ok(()),
            [same] if same.addresses == addresses && *same.name == *name && same.lines == lines => {
                same.listing.store(self.listing, Relaxed);
                return Ok(());
            }
            _ if self.is_full => {}
            _ => self.add(addresses, name, lines, &written),
        }
        for function in overlapped {
            self.end(&function, written.start);
        }
        self.compact_if_due(written.start)
    }

    /// Notes that the map is being rewritten. Its functions stay live until
    /// [`end_listing`](Self::end_listing), and those that it lists again keep their keys.
    pub fn begin_listing(&mut self) {
        self.listing += 1;
    }

    /// Ends the functions that the map has not listed since it started over.
    pub fn end_listing(&mut self, time: u64) {
        for function in self.functions_in(&(0..u64::MAX)) {
            if function.lines.is_none() && function.listing.load(Relaxed) != self.listing {
                self.end(&function, time);
            }
        }
    }

    fn extent(&self, address: u64) -> Option<&Extent> {
        let (_, extent) = self.extents.range(..=address).next_back()?;
        (address < extent.end).then_some(extent)
    }

    /// Returns the live functions that overlap `addresses`.
    fn functions_in(&self, addresses: &Range<u64>) -> Vec<Arc<JitFunction>> {
        let extents = self.extents.range(..addresses.end).rev();
        let mut functions: Vec<_> = extents
            .take_while(|(_, extent)| extent.end > addresses.start)
            .filter_map(|(_, extent)| extent.latest().code.function().cloned())
            .collect();
        functions.dedup_by(|a, b| Arc::ptr_eq(a, b));
        functions
    }

    fn add(
        &mut self,
        addresses: Range<u64>,
        name: &str,
        lines: Option<Arc<[JitLine]>>,
        written: &Range<u64>,
    ) {
        let function = Arc::new(JitFunction {
            addresses: addresses.clone(),
            name: name.into(),
            lines,
            listed: written.start,
            listing: self.listing.into(),
        });
        self.changes += 1;
        self.compaction.added_bytes += function.bytes();
        self.cover(&addresses);
        let code = JitCode::Listed(function.clone());
        let mut shifts = Vec::new();
        for (_, extent) in self.extents.range_mut(addresses.clone()) {
            match extent.latest().code.clone() {
                JitCode::Unlisted => extent.amend(&code),
                JitCode::Listed(old) if old.listed >= written.end => extent.amend(&code),
                JitCode::Listed(old) if old.listed >= written.start => {
                    extent.amend(&JitCode::Unknown)
                }
                JitCode::Listed(_) if !written.is_empty() => {
                    extent.push(written.start, u64::MAX, JitCode::Unknown)
                }
                JitCode::Listed(_) | JitCode::Unknown => {}
            }
            let latest = extent.latest();
            shifts.push(latest.code.is(&code).then_some(latest.shift));
            self.compaction.added_bytes += EXTENT_BYTES;
        }
        // With one shift for the whole function, its extents can become one again.
        if shifts.iter().any(|it| it.is_none() || *it != shifts[0]) {
            let shift = self.new_shift(&addresses);
            for (_, extent) in self.extents.range_mut(addresses) {
                extent.push(written.end, shift, code.clone());
            }
        }
    }

    /// Ends `function` wherever it is still live.
    fn end(&mut self, function: &Arc<JitFunction>, time: u64) {
        let (code, shift) = (
            JitCode::Listed(function.clone()),
            self.new_shift(&function.addresses),
        );
        for (_, extent) in self.extents.range_mut(function.addresses.clone()) {
            match extent.latest().code.is(&code) {
                true if function.listed >= time => extent.amend(&JitCode::Unlisted),
                true => extent.push(time, shift, JitCode::Unlisted),
                false => {}
            }
            self.compaction.added_bytes += EXTENT_BYTES;
        }
    }

    /// Makes `addresses` a whole number of extents.
    fn cover(&mut self, addresses: &Range<u64>) {
        for boundary in [addresses.start, addresses.end] {
            if let Some((_, head)) = self.extents.range_mut(..boundary).next_back()
                && head.end > boundary
            {
                let tail = head.clone();
                head.end = boundary;
                self.compaction.added_bytes += tail.versions.len() * EXTENT_BYTES;
                self.extents.insert(boundary, tail);
            }
        }
        let mut start = addresses.start;
        while start < addresses.end {
            let next = self.extents.range(start..addresses.end).next();
            let end = next.map_or(addresses.end, |(&next, _)| next);
            let gap = || Extent {
                end,
                versions: vec![Version {
                    since: 0,
                    shift: 0,
                    code: JitCode::Unlisted,
                }],
            };
            start = self.extents.entry(start).or_insert_with(gap).end;
        }
    }

    fn new_shift(&mut self, addresses: &Range<u64>) -> u64 {
        let first = UNKNOWN + 1 + self.aliases_used;
        self.aliases_used += addresses.end - addresses.start;
        self.shifts.insert(first, first - addresses.start);
        first - addresses.start
    }

    /// Forgets old versions and joins the extents that they kept apart. Fails once, when what is
    /// left is too much.
    fn compact_if_due(&mut self, time: u64) -> Result<()> {
        let Compaction {
            bytes,
            time: horizon,
            added_bytes,
        } = self.compaction;
        // Near the limit it is checked more often.
        let room = (MAX_FUNCTIONS.bytes as usize).saturating_sub(bytes);
        if self.is_full || added_bytes < room.clamp(HISTORY_BYTES / 8, HISTORY_BYTES) {
            return Ok(());
        }
        let mut joined: Vec<(u64, Extent)> = Vec::new();
        let (mut shifts, mut bytes) = (Vec::new(), 0);
        for (start, mut extent) in mem::take(&mut self.extents) {
            let begun = extent.versions.partition_point(|it| it.since <= horizon);
            extent.versions.drain(..begun.saturating_sub(1));
            extent.versions.shrink_to_fit();
            shifts.extend(extent.versions.iter().map(|it| it.shift));
            match joined.last_mut() {
                Some((_, head)) if head.end == start && head.continues_as(&extent) => {
                    head.end = extent.end;
                    head.versions[0].since = head.versions[0].since.max(extent.versions[0].since);
                }
                _ => {
                    let function = extent.latest().code.function();
                    let function = function.filter(|it| it.addresses.start == start);
                    bytes += EXTENT_BYTES + function.map_or(0, |it| it.bytes());
                    joined.push((start, extent));
                }
            }
        }
        self.extents = joined.into_iter().collect();
        shifts.sort_unstable();
        (self.shifts).retain(|_, shift| shifts.binary_search(shift).is_ok());
        self.compaction = Compaction {
            bytes,
            time,
            added_bytes: 0,
        };
        let has_aliases = self.aliases_used < (ALIASES.end - ALIASES.start) / 2;
        let fits = MAX_FUNCTIONS.check(if has_aliases { bytes as u64 } else { u64::MAX });
        self.is_full = fits.is_err();
        fits
    }
}

impl JitFunction {
    fn bytes(&self) -> usize {
        let lines = self.lines.as_deref().unwrap_or_default();
        let files = lines.chunk_by(|a, b| a.file == b.file);
        let file_bytes: usize = files
            .map(|it| it[0].file.as_deref().map_or(0, str::len))
            .sum();
        FUNCTION_BYTES + self.name.len() + size_of_val(lines) + file_bytes
    }
}

impl Extent {
    fn latest(&self) -> &Version {
        &self.versions[self.versions.len() - 1]
    }

    fn push(&mut self, time: u64, shift: u64, code: JitCode) {
        let since = time.max(self.latest().since);
        self.versions.push(Version { since, shift, code });
    }

    /// Corrects the history: what was taken for the latest code has been `code` all along.
    fn amend(&mut self, code: &JitCode) {
        let old = self.latest().code.clone();
        let versions = self.versions.iter_mut().rev();
        for version in versions.take_while(|it| it.code.is(&old)) {
            version.code = code.clone();
        }
    }

    fn continues_as(&self, next: &Self) -> bool {
        matches!((&self.versions[..], &next.versions[..]), ([a], [b]) if a.shift == b.shift && a.code.is(&b.code))
    }
}

impl JitCode {
    fn function(&self) -> Option<&Arc<JitFunction>> {
        match self {
            Self::Listed(function) => Some(function),
            Self::Unlisted | Self::Unknown => None,
        }
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Listed(a), Self::Listed(b)) => Arc::ptr_eq(a, b),
            _ => mem::discriminant(self) == mem::discriminant(other),
        }
    }
}
