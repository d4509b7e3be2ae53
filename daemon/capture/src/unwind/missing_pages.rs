//! Fetches the pages of a stack that a probe could not read, as when swap has taken them.
//!
//! Such a page holds outer frames that the thread has not touched for long, so it is nearly always the
//! same a moment later. It is used only if the live stack still has the word that the unwinder read just
//! before, and if the stack then reaches its thread's entry.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use foldhash::HashMap;
use tracyd_ebpf::StackCopy;
use tracyd_symbolize::{Memory, ProcessAddress};

use crate::io_pool::{JobQueue, take_result};
use crate::process::live_memory::LiveMemory;
use crate::process::program::SessionContext;

const PAGE_BYTES: u64 = 4096;
/// One request fetches this many pages, and one round of the capture keeps the second number. Stacks
/// that need more stay cut.
const PAGES_PER_REQUEST: u64 = 4;
const MAX_PAGES: usize = 1024;
/// The round waits this long for a page. A later one would say too little about the stack.
const MAX_WAIT: Duration = Duration::from_millis(20);

/// A page that could not be read is `None`.
type Page = Option<Box<[u8]>>;
/// A process and the address of a page.
type PageKey = (u32, u64);

/// The pages that were fetched since the records of this round were written.
pub struct MissingPages {
    context: Arc<SessionContext>,
    queue: Arc<JobQueue>,
    pages: HashMap<PageKey, Page>,
    request: Option<Receiver<Vec<(PageKey, Page)>>>,
}

impl MissingPages {
    pub fn new(context: &Arc<SessionContext>) -> Self {
        Self {
            context: context.clone(),
            queue: context.pool.queue(),
            pages: HashMap::default(),
            request: None,
        }
    }

    /// Call it before each round, since that round's stacks are newer than the pages so far.
    pub fn forget(&mut self) {
        self.pages.clear();
        self.request = None;
    }

    /// Returns whether a request is under way that is worth waiting for.
    pub fn is_fetching(&mut self) -> bool {
        let is_awaited = self.request.is_some() && self.queue.is_worth_waiting_for(MAX_WAIT);
        self.pages
            .extend(take_result(&mut self.request).into_iter().flatten());
        is_awaited && self.request.is_some()
    }

    /// Starts to fetch what a walk has lacked. Returns whether it has.
    pub fn request(&mut self, (pid, tid): (u32, u32), lack: Lack) -> bool {
        if self.request.is_some() || self.queue.is_busy() || self.pages.len() >= MAX_PAGES {
            return false;
        }
        let missing =
            (0..PAGES_PER_REQUEST).map(|it| page_of(lack.missing).wrapping_add(it * PAGE_BYTES));
        let wanted = missing.chain([page_of(lack.last_read)]).map(|it| (pid, it));
        let wanted = Vec::from_iter(wanted.filter(|it| !self.pages.contains_key(it)));
        let broker = self.context.broker.clone();
        self.request = Some(self.queue.call(move || {
            let memory = LiveMemory::open(&*broker, pid, [tid].into_iter()).ok();
            let read = |key: PageKey| {
                let mut page = Box::<[u8]>::from([0; PAGE_BYTES as usize]);
                (
                    key,
                    memory
                        .as_ref()
                        .is_some_and(|it| it.fill(key.1, &mut page))
                        .then_some(page),
                )
            };
            wanted.into_iter().map(read).collect()
        }));
        true
    }

    /// Returns a stack's copy with its holes filled.
    pub fn filling<'a>(&'a self, pid: u32, copy: &'a StackCopy) -> Filled<'a> {
        Filled {
            pages: &self.pages,
            pid,
            copy,
            last_read: Cell::new(None),
            lack: Cell::new(None),
        }
    }
}

fn page_of(address: u64) -> u64 {
    address & !(PAGE_BYTES - 1)
}

/// The address at which a walk has met a page that is yet to be fetched, and the one that it read before.
#[derive(Clone, Copy)]
pub struct Lack {
    missing: u64,
    last_read: u64,
}

/// A copied stack, with fetched pages in its holes.
pub struct Filled<'a> {
    pages: &'a HashMap<PageKey, Page>,
    pid: u32,
    copy: &'a StackCopy<'a>,
    /// The address of the last word that came from the copy.
    last_read: Cell<Option<u64>>,
    pub lack: Cell<Option<Lack>>,
}

impl Filled<'_> {
    fn fetched(&self, address: u64) -> Option<Option<u64>> {
        let page = self.pages.get(&(self.pid, page_of(address)))?;
        let word = page
            .as_ref()
            .and_then(|it| it[(address % PAGE_BYTES) as usize..].first_chunk());
        Some(word.map(|it| u64::from_ne_bytes(*it)))
    }
}

impl Memory for Filled<'_> {
    fn read_u64(&self, ProcessAddress(address): ProcessAddress) -> Option<u64> {
        if let Some(word) = self.copy.read_u64(address) {
            self.last_read.set(Some(address));
            return Some(word);
        }
        // The innermost frames change too quickly to be fetched.
        let last_read = self.last_read.get().filter(|_| self.copy.spans(address))?;
        match self.fetched(address).zip(self.fetched(last_read)) {
            Some((word, witness)) => word.filter(|_| witness == self.copy.read_u64(last_read)),
            None => {
                self.lack.set(Some(Lack {
                    missing: address,
                    last_read,
                }));
                None
            }
        }
    }
}
