//! Queries wait for a credit, and each answer returns one.

use std::collections::VecDeque;

use foldhash::HashMap;
use tracyd_protocol::{Query, Version};

use super::rejection::Checked;

/// From this protocol, all queries wait for the end of the frame, where urgent ones go first.
const BATCHED_SINCE: u32 = 82;

/// The kind of query that an answer belongs to, as far as the answer itself says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Answers {
    Exactly(Query),
    AnyLocation,
    AnyCode,
    AnyTransfer,
}

impl From<Query> for Answers {
    fn from(query: Query) -> Self {
        match query {
            Query::SourceLocation(_) => Self::AnyLocation,
            Query::SymbolCode { .. } => Self::AnyCode,
            Query::DataTransfer(_) | Query::DataTransferPart(_) => Self::AnyTransfer,
            _ => Self::Exactly(query),
        }
    }
}

/// The queries that wait to be sent or to be answered.
pub struct Queries {
    version: Version,
    credits: usize,
    urgent: VecDeque<Query>,
    ordinary: VecDeque<Query>,
    outgoing: Vec<u8>,
    in_flight: HashMap<Answers, usize>,
}

impl Queries {
    pub fn new(version: Version, credits: usize) -> Self {
        Self {
            version,
            credits,
            urgent: VecDeque::new(),
            ordinary: VecDeque::new(),
            outgoing: Vec::new(),
            in_flight: HashMap::default(),
        }
    }

    pub fn ask(&mut self, query: Query) {
        let idle = self.credits > 0 && self.urgent.is_empty() && self.ordinary.is_empty();
        if idle && self.version.number() < BATCHED_SINCE {
            self.send(query);
        } else if query.is_urgent(self.version) {
            self.urgent.push_back(query);
        } else {
            self.ordinary.push_back(query);
        }
    }

    pub fn flush(&mut self, output: &mut Vec<u8>) {
        while self.credits > 0
            && let Some(query) = self
                .urgent
                .pop_front()
                .or_else(|| self.ordinary.pop_front())
        {
            self.send(query);
        }
        output.append(&mut self.outgoing);
    }

    pub fn settle(&mut self, answers: impl Into<Answers>) -> Checked {
        let answers = answers.into();
        let open = self.in_flight.remove(&answers);
        let open = open.ok_or("an answer has no open query")?;
        if open > 1 {
            self.in_flight.insert(answers, open - 1);
        }
        self.credits += 1;
        Ok(())
    }

    /// A query that keeps the viewer from ending. It does not wait for the names of frame sets.
    pub fn blocker(&self) -> Option<Answers> {
        let queued = self.urgent.iter().chain(&self.ordinary);
        let awaited = self.in_flight.keys().copied().filter(|answers| {
            !matches!(
                answers,
                Answers::AnyTransfer | Answers::Exactly(Query::FrameName(_))
            )
        });
        awaited.chain(queued.map(|&query| query.into())).next()
    }

    fn send(&mut self, query: Query) {
        self.credits -= 1;
        *self.in_flight.entry(query.into()).or_default() += 1;
        self.outgoing.extend(query.encode(self.version));
    }
}
