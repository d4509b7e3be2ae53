//! Notices what the heap sampler misses in one program.

use tracyd_ebpf::{HeapMessage, HeapOperation};

/// A program that has grown by this much without one call of `malloc` has an allocator of its own.
const NOTABLE_GROWTH_BYTES: u64 = 4 << 20;

/// What the sampler has said in one program.
#[derive(Default)]
pub(super) struct HeapCoverage {
    is_loaded: bool,
    has_called: bool,
    grown_bytes: u64,
    /// The lowest and the highest number of a message. Those of several threads may come out of order.
    numbers: Option<(u64, u64)>,
    received: u64,
}

impl HeapCoverage {
    pub fn of_child(&self) -> Self {
        Self {
            is_loaded: self.is_loaded,
            has_called: self.has_called,
            ..Self::default()
        }
    }

    pub fn add_message(
        &mut self,
        &HeapMessage {
            operation, number, ..
        }: &HeapMessage,
    ) {
        self.is_loaded = true;
        self.has_called |= operation == HeapOperation::FirstCall;
        let (lowest, highest) = self.numbers.unwrap_or((number, number));
        self.numbers = Some((lowest.min(number), highest.max(number)));
        self.received += 1;
    }

    pub fn lost_messages(&self) -> u64 {
        let sent = self
            .numbers
            .map_or(0, |(lowest, highest)| highest - lowest + 1);
        sent.saturating_sub(self.received)
    }

    pub fn add_growth(&mut self, bytes: u64) {
        self.grown_bytes = self.grown_bytes.saturating_add(bytes);
    }

    /// Says why the program's allocations are missing, if they are. A small program is not worth a
    /// notice unless it `is_wanted` by the user.
    pub fn gap(&self, is_wanted: bool) -> Option<&'static str> {
        let has_grown = self.grown_bytes >= NOTABLE_GROWTH_BYTES;
        match self.is_loaded {
            false if has_grown || is_wanted => Some(
                "it has not loaded the sampler, which a static, setuid or sanitized program cannot, nor one that `system` has started",
            ),
            true if has_grown && !self.has_called => {
                Some("it has an allocator of its own, of which only the calls of mmap are seen")
            }
            _ => None,
        }
    }
}
