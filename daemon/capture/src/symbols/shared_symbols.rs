//! One module's symbols, shared by the threads that name frames and that annotate code.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use tracyd_symbolize::Symbols;

const GIVE_WAY: Duration = Duration::from_millis(1);

/// A module's debug information, which the symbolizer and the annotator share. The symbolizer gets
/// the lock first.
pub struct SharedSymbols {
    symbols: Mutex<Symbols>,
    is_wanted: AtomicBool,
}

impl SharedSymbols {
    pub fn new(symbols: Symbols) -> Arc<Self> {
        Arc::new(Self {
            symbols: Mutex::new(symbols),
            is_wanted: AtomicBool::new(false),
        })
    }

    pub fn lock(&self) -> MutexGuard<'_, Symbols> {
        self.is_wanted.store(true, Ordering::Relaxed);
        let symbols = self.symbols.lock().unwrap_or_else(PoisonError::into_inner);
        self.is_wanted.store(false, Ordering::Relaxed);
        symbols
    }

    pub fn lock_with_low_priority(&self) -> MutexGuard<'_, Symbols> {
        while self.is_wanted.load(Ordering::Relaxed) {
            thread::sleep(GIVE_WAY);
        }
        self.symbols.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
