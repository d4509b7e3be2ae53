//! The requests that wait for the backend.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;

use flate2::Compression;
use flate2::write::GzEncoder;

/// The body of one request.
#[derive(Clone)]
pub struct Request {
    pub body: Arc<[u8]>,
    pub is_compressed: bool,
    pub profiles: u64,
    /// How often it was broken off, and how often right after another request had been answered.
    pub breaks: u32,
    pub own_breaks: u32,
}

impl Request {
    pub fn new(mut body: Vec<u8>, profiles: u64, compresses: bool) -> io::Result<Self> {
        if compresses {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(&body)?;
            body = encoder.finish()?;
        }
        Ok(Self {
            body: body.into(),
            is_compressed: compresses,
            profiles: profiles.max(1),
            breaks: 0,
            own_breaks: 0,
        })
    }

    /// What it takes in memory.
    pub fn bytes(&self) -> u64 {
        (self.body.len() + 2 * size_of::<Self>()) as u64
    }
}

/// A queue in which the oldest requests make room.
pub struct Queue {
    requests: VecDeque<Request>,
    pub max_bytes: u64,
    pub bytes: u64,
    pub profiles: u64,
}

impl Queue {
    pub fn new(max_bytes: u64) -> Self {
        Self {
            requests: VecDeque::new(),
            max_bytes,
            bytes: 0,
            profiles: 0,
        }
    }

    /// Returns how many profiles were dropped.
    pub fn push(&mut self, request: Request) -> u64 {
        self.insert(self.requests.len(), request)
    }

    /// Works like [`push`](Self::push), for a request that is to be sent again.
    pub fn put_back(&mut self, request: Request) -> u64 {
        self.insert(0, request)
    }

    pub fn pop(&mut self) -> Option<Request> {
        let request = self.requests.pop_front()?;
        self.bytes -= request.bytes();
        self.profiles -= request.profiles;
        Some(request)
    }

    fn insert(&mut self, index: usize, request: Request) -> u64 {
        self.bytes += request.bytes();
        self.profiles += request.profiles;
        self.requests.insert(index, request);
        let mut dropped = 0;
        // One request always stays, so that a queue that is too small for it still sends.
        while self.bytes > self.max_bytes && self.requests.len() > 1 {
            dropped += self.pop().map_or(0, |it| it.profiles);
        }
        dropped
    }
}
