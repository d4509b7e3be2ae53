//! Symbolizes one module's frames on a thread that lasts only while there is work. So a slow disk,
//! a large file or a silent server delays no other module.

use std::mem;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::batch::FrameBatch;

/// Runs the batches of one module, one at a time. `T` is the state that is kept between them.
pub struct ModuleWorker<T> {
    pub waiting: FrameBatch,
    kept: Arc<Mutex<T>>,
    job: Option<JoinHandle<()>>,
    last_busy: Instant,
}

impl<T: Send + 'static> ModuleWorker<T> {
    pub fn new(kept: T) -> Self {
        Self {
            waiting: FrameBatch::new(),
            kept: Arc::new(Mutex::new(kept)),
            job: None,
            last_busy: Instant::now(),
        }
    }

    pub fn is_busy(&mut self) -> bool {
        if self.job.is_some() {
            self.last_busy = Instant::now();
        }
        self.job.take_if(|job| job.is_finished());
        self.job.is_some()
    }

    pub fn has_work(&mut self) -> bool {
        self.is_busy() || !self.waiting.is_empty()
    }

    pub fn idle_time(&self) -> Duration {
        self.last_busy.elapsed()
    }

    /// Gives the waiting frames to `work`, which takes one of the `free_threads`. Does nothing
    /// while there is none, or the last batch is not done.
    pub fn start(
        &mut self,
        free_threads: &mut usize,
        work: impl Fn(&mut T, FrameBatch) + Send + Sync + 'static,
    ) {
        if self.is_busy() || *free_threads == 0 {
            return;
        }
        *free_threads -= 1;
        let (kept, batch) = (self.kept.clone(), mem::take(&mut self.waiting));
        let run = Arc::new(move || {
            work(
                &mut kept.lock().unwrap_or_else(PoisonError::into_inner),
                batch.clone(),
            );
        });
        let on_thread = run.clone();
        match thread::Builder::new()
            .name("names".into())
            .spawn(move || on_thread())
        {
            Ok(job) => self.job = Some(job),
            // At a limit on tasks or memory, symbolizing on this thread is better than not at all.
            Err(_) => run(),
        }
        self.last_busy = Instant::now();
    }

    /// Passes the kept state to `look`, unless a batch is running.
    pub fn peek<R>(&mut self, look: impl FnOnce(&mut T) -> R) -> Option<R> {
        let is_idle = !self.is_busy();
        is_idle.then(|| look(&mut self.kept.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}
