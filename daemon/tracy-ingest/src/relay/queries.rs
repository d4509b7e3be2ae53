//! Passes the subscribers' queries to the client, and knows whose each answer is.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::io::{ErrorKind, Write};
use std::net::TcpStream;

use foldhash::HashMap;
use tracyd_protocol::{Item, KeyedString, Query, Version};

/// A session has a few thousand open at most. One that asks past this total is cut off, which is
/// logged.
const MAX_OPEN_QUERIES: usize = 1 << 18;

/// The subject of a query. The answers about source locations have none.
type QuerySubject = Option<(KeyedString, u64)>;

/// The queries that the client has yet to answer.
pub struct Queries {
    version: Version,
    /// The subscribers that wait for each answer, oldest first. Those that have left stay, since
    /// their answers still come.
    askers: HashMap<QuerySubject, VecDeque<u64>>,
    open: usize,
    unsent: Vec<u8>,
    pub has_refused: bool,
}

impl Queries {
    pub fn new(version: Version) -> Self {
        Self {
            version,
            askers: HashMap::default(),
            open: 0,
            unsent: Vec::new(),
            has_refused: false,
        }
    }

    /// Queues a query, or returns false. Only queries for names pass, so that no subscriber ends
    /// the connection for the others.
    pub fn ask(&mut self, subscriber: u64, query: Query) -> bool {
        let key = match query {
            Query::SourceLocation(_) => None,
            Query::String(id) => Some((KeyedString::String, id)),
            Query::ThreadString(id) => Some((KeyedString::ThreadName, id)),
            Query::PlotName(id) => Some((KeyedString::PlotName, id)),
            Query::FrameName(id) => Some((KeyedString::FrameName, id)),
            Query::FiberName(id) => Some((KeyedString::FiberName, id)),
            _ => return false,
        };
        if self.open.max(self.unsent.len() / Query::SIZE) >= MAX_OPEN_QUERIES {
            self.has_refused = true;
            return false;
        }
        self.open += 1;
        self.askers.entry(key).or_default().push_back(subscriber);
        self.push(query);
        true
    }

    pub fn push(&mut self, query: Query) {
        self.unsent.extend(query.encode(self.version));
    }

    /// Returns the subscriber whose query the item answers, if any.
    #[inline(always)]
    pub fn asker(&mut self, item: &Item) -> Option<u64> {
        match *item {
            Item::SourceLocation { .. } => self.settle(None),
            Item::String { kind, id, .. } => self.settle(Some((kind, id))),
            _ => None,
        }
    }

    fn settle(&mut self, key: QuerySubject) -> Option<u64> {
        let Entry::Occupied(mut askers) = self.askers.entry(key) else {
            return None;
        };
        self.open -= 1;
        match askers.get().len() {
            1 => askers.remove().pop_front(),
            _ => askers.get_mut().pop_front(),
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Writes what the socket takes. If that fails the client has gone, which the next read finds
    /// out.
    pub fn send(&mut self, mut client: &TcpStream) {
        if self.has_unsent() {
            match client.write(&self.unsent) {
                Ok(size) => drop(self.unsent.drain(..size)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => self.unsent.clear(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_answer_goes_to_the_subscriber_that_asked() {
        let mut queries = Queries::new(Version::LATEST);
        for subscriber in [2, 1] {
            assert!(queries.ask(subscriber, Query::SourceLocation(subscriber)));
            assert!(queries.ask(subscriber, Query::PlotName(7)));
        }
        assert!(!queries.ask(1, Query::Disconnect));
        let text = |kind| Item::String {
            kind,
            id: 7,
            text: b"",
        };
        let location = Item::SourceLocation {
            name: 0,
            function: 0,
            file: 0,
            line: 0,
            color: 0,
        };
        assert_eq!(queries.asker(&text(KeyedString::String)), None);
        for answer in [location, text(KeyedString::PlotName)] {
            let askers = [(); 3].map(|()| queries.asker(&answer));
            assert_eq!(askers, [Some(2), Some(1), None]);
        }
    }

    #[test]
    fn a_subscriber_that_asks_past_the_limits_is_refused() {
        let mut queries = Queries::new(Version::LATEST);
        assert!((0..MAX_OPEN_QUERIES).all(|_| queries.ask(1, Query::SourceLocation(1))));
        assert!(!queries.has_refused);
        assert!(!queries.ask(1, Query::SourceLocation(1)) && queries.has_refused);
    }
}
