//! Follows allocations and touched pages to their releases, and adds them up by call path.
//!
//! It reads a recording once, and keeps only the live blocks and one entry for each call path.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{
    Batch, Event, Hold, LaneId, MemoryEvent, NameId, ProcessId, Recording, SampleKind, Source,
    StackId, ThreadId, Time,
};

use crate::names::UNKNOWN;
use crate::processes::process_of;
use crate::spans::Span;
use crate::{MemoryView, Scope, Waker, Weight, WeightedStack, add, read_all};

/// A pool of a program's own Tracy client. It has no name if it is the default one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ClientPool(Option<NameId>);

impl ClientPool {
    pub(crate) fn label(self, recording: &Recording) -> Arc<str> {
        let name = |id| recording.name(id).unwrap_or_else(|| UNKNOWN.into());
        self.0.map_or("[Tracy's default pool]".into(), |id| {
            format!("[Tracy pool {}]", name(id)).into()
        })
    }
}

/// An estimate of some memory. Its fields are sums over samples, and fall again at a release.
#[derive(Clone, Copy, Default)]
struct Estimate {
    bytes: u128,
    blocks: f64,
    variance: f64,
}

impl Estimate {
    /// `bytes` of a sample that weighs `weight`, and was taken with a chance of `size` in that.
    fn of_sample(bytes: u64, size: u64, weight: u64) -> Self {
        let (part, size) = (bytes as f64, size.clamp(1, weight.max(1)) as f64);
        Self {
            bytes: bytes.into(),
            blocks: part / size,
            variance: part * (weight as f64 - size).max(0.0),
        }
    }

    fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.blocks += other.blocks;
        self.variance += other.variance;
    }

    fn subtract(&mut self, other: Self) {
        self.bytes -= other.bytes;
        self.blocks -= other.blocks;
        self.variance -= other.variance;
    }
}

/// The memory of one kind in one process.
#[derive(Default)]
struct Account {
    held: u128,
    peak: u128,
    /// How often it has reached a new peak.
    peaks: u64,
}

type AccountKey = (Option<ProcessId>, Option<ClientPool>);
type PathKey = (ThreadId, Option<StackId>, Option<ClientPool>);

/// The memory of one call path on one thread.
struct Path {
    key: PathKey,
    account: AccountKey,
    first_time: Time,
    held: Estimate,
    total: Estimate,
    /// What it held at its account's peak number `peaks`. At any later one it held what it does now.
    at_peak: Estimate,
    peaks: u64,
    times_emptied: u32,
}

impl Path {
    /// Call it before `held` changes.
    fn catch_up(&mut self, account: &Account) {
        if std::mem::replace(&mut self.peaks, account.peaks) != account.peaks {
            self.at_peak = self.held;
        }
    }

    fn lifetime(&self, block: &Block, end: Time, bytes: u64) -> Lifetime {
        let (thread, stack, pool) = self.key;
        Lifetime {
            thread,
            stack,
            pool,
            span: Span {
                start: block.time,
                end,
            },
            bytes,
        }
    }

    fn estimate(&self, view: MemoryView) -> Estimate {
        let only_churns = self.held.bytes == 0 && self.times_emptied > 1;
        match view {
            MemoryView::Total => self.total,
            MemoryView::Peak => self.at_peak,
            MemoryView::Kept if !only_churns && self.at_peak.bytes > self.held.bytes => {
                self.at_peak
            }
            MemoryView::Kept | MemoryView::End => self.held,
        }
    }
}

/// Some bytes of one call path, from when they were taken until they were given back.
pub(crate) struct Lifetime {
    pub thread: ThreadId,
    pub stack: Option<StackId>,
    pub pool: Option<ClientPool>,
    pub span: Span,
    pub bytes: u64,
}

struct Block {
    path: usize,
    time: Time,
    bytes_left: u64,
    size: u64,
    weight: u64,
}

/// The memory within a filter, by call path.
pub(crate) struct MemoryProfile {
    paths: Vec<Path>,
    indexes: HashMap<PathKey, usize>,
    accounts: HashMap<AccountKey, Account>,
    /// The live blocks of each pool, by their numbers or addresses.
    live: HashMap<(LaneId, Option<ClientPool>), HashMap<u64, Block>>,
    /// When processes exited, if that was before the end of the filter's time range.
    exits: HashMap<ProcessId, Time>,
    /// The time of the event that is being added.
    now: Time,
    /// The lifetimes that have ended in the current batch.
    ended: Vec<Lifetime>,
    hold: Hold,
}

impl MemoryProfile {
    /// Reads the heap if that is the scope's weight, and otherwise the growth. Only blocks whose
    /// allocation passes the filter count.
    pub fn read(scope: &Scope) -> Self {
        Self::visit_lifetimes(scope, |_| {})
    }

    /// Works like [`read`](Self::read). What the session's own process never gives back lasts for ever,
    /// so that its leaks are held at the end.
    pub fn visit_lifetimes(scope: &Scope, mut visit: impl FnMut(Lifetime)) -> Self {
        let mut profile = Self {
            paths: Vec::new(),
            indexes: HashMap::default(),
            accounts: HashMap::default(),
            live: HashMap::default(),
            exits: HashMap::default(),
            now: 0,
            ended: Vec::new(),
            hold: scope.recording.empty_hold(),
        };
        let is_heap = matches!(scope.filter.weight, Weight::Heap(_));
        let is_wanted =
            move |it| it == Source::Resources || (is_heap && matches!(it, Source::Client { .. }));
        read_all(scope.recording.cursor().only(is_wanted), |batch| {
            let is_in_time = |it: &&Event| it.time().is_some_and(|time| time < scope.range.end);
            (batch.events.iter().filter(is_in_time))
                .for_each(|it| profile.add(scope, is_heap, batch, it));
            profile.ended.drain(..).for_each(&mut visit);
        });
        let is_first = |id| {
            scope
                .recording
                .process(id)
                .is_some_and(|it| it.pid == scope.recording.info().pid)
        };
        for block in std::mem::take(&mut profile.live)
            .into_values()
            .flat_map(HashMap::into_values)
        {
            let path = &profile.paths[block.path];
            let exit = path
                .account
                .0
                .and_then(|id| profile.exits.get(&id).filter(|_| !is_first(id)));
            visit(path.lifetime(&block, exit.copied().unwrap_or(Time::MAX), block.bytes_left));
        }
        let has_end = scope.range.end <= scope.recording.end_time();
        for path in &mut profile.paths {
            path.catch_up(&profile.accounts[&path.account]);
            if has_end
                && path
                    .account
                    .0
                    .is_some_and(|it| profile.exits.contains_key(&it))
            {
                path.held = Estimate::default();
            }
        }
        profile
    }

    /// The sampled heap or the growth comes first, as `None`, and then a client's pools from the largest
    /// on. There is always one.
    pub fn pools(&self) -> Vec<Option<ClientPool>> {
        let mut totals = BTreeMap::new();
        (self.stacks(MemoryView::Total))
            .for_each(|it| add(totals.entry(it.pool).or_default(), it.weight));
        let mut pools = Vec::from_iter(totals.keys().copied());
        pools.sort_by_key(|pool| (pool.is_some(), Reverse(totals[pool])));
        if pools.is_empty() { vec![None] } else { pools }
    }

    /// Yields each call path that has memory in this view. Its count is the number of blocks.
    pub fn stacks(&self, view: MemoryView) -> impl Iterator<Item = WeightedStack> {
        self.paths.iter().filter_map(move |path| {
            let ((thread, stack, pool), estimate) = (path.key, path.estimate(view));
            (estimate.bytes > 0).then(|| WeightedStack {
                thread,
                stack,
                pool,
                time: path.first_time,
                count: estimate.blocks.round().max(1.0) as u64,
                weight: estimate.bytes.try_into().unwrap_or(u64::MAX),
                variance: estimate.variance.max(0.0),
                waker: Waker::Unseen,
            })
        })
    }

    fn add(&mut self, scope: &Scope, is_heap: bool, batch: &Batch, event: &Event) {
        let lane = batch.lane;
        self.now = event.time().unwrap_or(self.now);
        match *event {
            Event::Sample {
                time,
                thread,
                stack,
                kind,
                weight,
                ..
            } if scope.has(thread, time) => {
                if let (SampleKind::Allocation { block, size }, true)
                | (SampleKind::PageFault { block, size }, false) = (kind, is_heap)
                {
                    self.allocate(
                        scope,
                        time,
                        (thread, Some(stack), None),
                        (lane, block),
                        size,
                        weight,
                    );
                }
            }
            Event::Release { block, bytes, .. } => self.release((lane, None), block, bytes),
            Event::Usage { process, usage, .. } if usage.is_last => {
                self.exits.insert(process, self.now);
            }
            Event::Memory {
                time,
                thread,
                pool,
                event,
                stack,
            } => {
                let pool = Some(ClientPool(pool));
                match event {
                    MemoryEvent::Alloc { address, size } if scope.has(thread, time) => {
                        self.allocate(
                            scope,
                            time,
                            (thread, stack, pool),
                            (lane, address),
                            size,
                            size,
                        );
                    }
                    MemoryEvent::Alloc { address, .. } | MemoryEvent::Free { address } => {
                        self.release((lane, pool), address, u64::MAX);
                    }
                    MemoryEvent::Discard => {
                        for mut block in self
                            .live
                            .remove(&(lane, pool))
                            .unwrap_or_default()
                            .into_values()
                        {
                            self.give_back(&mut block, u64::MAX);
                        }
                    }
                }
            }
            _ => {}
        }
    }

    fn allocate(
        &mut self,
        scope: &Scope,
        time: Time,
        key: PathKey,
        (lane, number): (LaneId, u64),
        size: u64,
        weight: u64,
    ) {
        let (thread, stack, pool) = key;
        // The free of an earlier block at this address was lost.
        self.release((lane, pool), number, u64::MAX);
        let index = *self.indexes.entry(key).or_insert_with(|| {
            self.hold.add(thread);
            stack.inspect(|&it| self.hold.add(it));
            self.paths.push(Path {
                key,
                account: (process_of(scope.recording, thread), pool),
                first_time: time,
                held: Estimate::default(),
                total: Estimate::default(),
                at_peak: Estimate::default(),
                peaks: 0,
                times_emptied: 0,
            });
            self.paths.len() - 1
        });
        let (path, estimate) = (
            &mut self.paths[index],
            Estimate::of_sample(weight, size, weight),
        );
        let account = self.accounts.entry(path.account).or_default();
        path.catch_up(account);
        path.held.add(estimate);
        path.total.add(estimate);
        account.held += estimate.bytes;
        if account.held > account.peak {
            (account.peak, account.peaks) = (account.held, account.peaks + 1);
        }
        let block = Block {
            path: index,
            time,
            bytes_left: weight,
            size,
            weight,
        };
        self.live
            .entry((lane, pool))
            .or_default()
            .insert(number, block);
    }

    fn release(&mut self, pool: (LaneId, Option<ClientPool>), number: u64, bytes: u64) {
        if let Some(mut block) = self.live.get_mut(&pool).and_then(|it| it.remove(&number)) {
            self.give_back(&mut block, bytes);
            if block.bytes_left > 0 {
                self.live.entry(pool).or_default().insert(number, block);
            }
        }
    }

    fn give_back(&mut self, block: &mut Block, bytes: u64) {
        let (path, bytes) = (&mut self.paths[block.path], bytes.min(block.bytes_left));
        let account = self.accounts.entry(path.account).or_default();
        path.catch_up(account);
        path.held
            .subtract(Estimate::of_sample(bytes, block.size, block.weight));
        path.times_emptied = path
            .times_emptied
            .saturating_add((path.held.bytes == 0).into());
        account.held -= u128::from(bytes);
        block.bytes_left -= bytes;
        self.ended.push(path.lifetime(block, self.now, bytes));
    }
}
