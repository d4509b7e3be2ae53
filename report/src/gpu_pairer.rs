//! Pairs the begin and the end of each GPU zone, and both with the times that the GPU reports later.

use std::cell::Cell;
use std::rc::Rc;

use foldhash::HashMap;
use tracyd_recording::ThreadId;

/// The open zones and the unanswered queries of one GPU context.
///
/// `Z` is what the reader keeps of a zone, and `T` is its unit of time.
pub(crate) struct GpuPairer<Z, T> {
    /// The context belongs to one thread, so its zones form one stack whatever thread they name.
    pub is_bound: bool,
    open: HashMap<Option<ThreadId>, Vec<Wanted<Z, T>>>,
    /// Each query gives the time at this index of its zone.
    queries: HashMap<u16, (Rc<Untimed<Z, T>>, usize)>,
}

/// `None` stands for a zone that the reader leaves out.
type Wanted<Z, T> = Option<Rc<Untimed<Z, T>>>;

struct Untimed<Z, T> {
    zone: Z,
    times: [Cell<Option<T>>; 2],
}

impl<Z, T> Default for GpuPairer<Z, T> {
    fn default() -> Self {
        Self {
            is_bound: false,
            open: HashMap::default(),
            queries: HashMap::default(),
        }
    }
}

impl<Z: Copy, T: Copy> GpuPairer<Z, T> {
    /// Without a `zone`, it only keeps the place of one that the reader leaves out.
    pub fn begin(&mut self, thread: ThreadId, query: u16, zone: Option<Z>) {
        let times = Default::default();
        let zone = zone.map(|zone| Rc::new(Untimed { zone, times }));
        self.queries
            .extend(zone.clone().map(|zone| (query, (zone, 0))));
        self.open_on(thread).push(zone);
    }

    pub fn end(&mut self, thread: ThreadId, query: u16) {
        if let Some(Some(zone)) = self.open_on(thread).pop() {
            self.queries.insert(query, (zone, 1));
        }
    }

    /// Answers a query, with `None` if the time is unusable. Returns the zone that now has both times.
    pub fn time(&mut self, query: u16, time: Option<T>) -> Option<(Z, T, T)> {
        let (untimed, index) = self.queries.remove(&query)?;
        untimed.times[index].set(time);
        Some((
            untimed.zone,
            untimed.times[0].get()?,
            untimed.times[1].get()?,
        ))
    }

    fn open_on(&mut self, thread: ThreadId) -> &mut Vec<Wanted<Z, T>> {
        let thread = (!self.is_bound).then_some(thread);
        self.open.entry(thread).or_default()
    }
}
