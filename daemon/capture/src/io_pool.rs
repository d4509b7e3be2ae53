//! Threads for the calls that may block: those to the broker, and those that open files.
//!
//! The capture thread only puts such jobs in a [`JobQueue`]. Each queue runs its jobs in order, and
//! a job that hangs holds up no other queue.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use nix::sys::eventfd::{EfdFlags, EventFd};

/// A queue whose job has run for this long is overdue. Nothing waits for it until it moves again.
pub const OVERDUE_AFTER: Duration = Duration::from_secs(2);

/// Each job that hangs takes a thread. Further queues wait for a free one.
const MAX_THREADS: usize = 64;
/// The threads' stacks are small, since a worker's memory limit counts them in full.
const STACK_BYTES: usize = 512 << 10;
const IDLE_THREAD_LIFE: Duration = Duration::from_secs(5);

type Job = Box<dyn FnOnce() + Send>;

/// The threads that serve all queues of one capture. They start on demand.
pub struct IoPool {
    state: Mutex<PoolState>,
    has_work: Condvar,
    busy_queues: AtomicUsize,
    waker: EventFd,
}

#[derive(Default)]
struct PoolState {
    /// These queues have jobs and no thread.
    waiting: VecDeque<Arc<JobQueue>>,
    threads: usize,
    idle_threads: usize,
    /// When a thread last took a queue from `waiting`.
    last_taken: Option<Instant>,
}

/// Jobs that run one after another on an [`IoPool`].
pub struct JobQueue {
    pool: Arc<IoPool>,
    state: Mutex<QueueState>,
    /// Repeats whether `state.progressed` is set, so that a sample needs no lock.
    is_busy: AtomicBool,
    became_idle: Condvar,
}

#[derive(Default)]
struct QueueState {
    jobs: VecDeque<Job>,
    /// When the queue last moved on, or `None` while it is idle.
    progressed: Option<Instant>,
    waits_for_thread: bool,
    wakes_when_idle: bool,
}

/// The first place in a queue, kept for a job that is not known yet. The queue counts as busy, but
/// takes no thread until this is dropped.
pub struct Reservation(Arc<JobQueue>);

impl IoPool {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            state: Mutex::default(),
            has_work: Condvar::new(),
            busy_queues: AtomicUsize::new(0),
            waker: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
        }))
    }

    pub fn queue(self: &Arc<Self>) -> Arc<JobQueue> {
        Arc::new(JobQueue {
            pool: self.clone(),
            state: Mutex::default(),
            is_busy: AtomicBool::new(false),
            became_idle: Condvar::new(),
        })
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.busy_queues.load(Ordering::Acquire) == 0
    }

    /// Each [`wake`](Self::wake) gives an event on this descriptor, for edge-triggered epoll.
    pub fn waker(&self) -> BorrowedFd<'_> {
        self.waker.as_fd()
    }

    /// Ends the capture thread's sleep.
    pub fn wake(&self) {
        // It fails only if the counter overflows.
        let _ = self.waker.write(1);
    }

    fn schedule(self: &Arc<Self>, queue: Arc<JobQueue>) {
        queue.state.lock().unwrap().waits_for_thread = true;
        let mut state = self.state.lock().unwrap();
        state.waiting.push_back(queue);
        if state.waiting.len() <= state.idle_threads || state.threads == MAX_THREADS {
            drop(state);
            return self.has_work.notify_one();
        }
        let pool = self.clone();
        let builder = thread::Builder::new().name("io".into());
        match builder.stack_size(STACK_BYTES).spawn(move || pool.serve()) {
            Ok(_) => state.threads += 1,
            Err(error) => {
                tracing::debug!("cannot start a thread to open files: {error}");
                // At a limit on tasks or memory, a capture that waits is better than none.
                let has_no_thread = state.threads == 0;
                let queue = state.waiting.pop_back_if(|_| has_no_thread);
                drop(state);
                queue.inspect(|queue| queue.run_jobs());
            }
        }
    }

    fn serve(&self) {
        // A short program's files must be opened before it is gone.
        tracyd_sys::process::favour_this_thread();
        loop {
            let mut state = self.state.lock().unwrap();
            state.idle_threads += 1;
            let (mut state, _) = (self.has_work)
                .wait_timeout_while(state, IDLE_THREAD_LIFE, |it| it.waiting.is_empty())
                .unwrap();
            state.idle_threads -= 1;
            let Some(queue) = state.waiting.pop_front() else {
                state.threads -= 1;
                return;
            };
            state.last_taken = Some(Instant::now());
            drop(state);
            queue.run_jobs();
        }
    }
}

impl JobQueue {
    pub fn push(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock().unwrap();
        state.jobs.push_back(Box::new(job));
        if state.progressed.is_none() {
            self.become_busy(&mut state);
            drop(state);
            self.pool.schedule(self.clone());
        }
    }

    /// Only a queue that has had no job yet can be reserved.
    pub fn reserve(self: &Arc<Self>) -> Reservation {
        self.become_busy(&mut self.state.lock().unwrap());
        Reservation(self.clone())
    }

    /// Pushes a job whose result is wanted.
    pub fn call<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> mpsc::Receiver<T> {
        let (sender, result) = mpsc::sync_channel(1);
        // The caller may have stopped waiting.
        self.push(move || _ = sender.send(job()));
        result
    }

    /// Runs a job that cannot block: at once if the queue is idle, and otherwise in its turn.
    pub fn run_in_order(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) {
        match self.is_busy() {
            true => self.push(job),
            false => job(),
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.is_busy.load(Ordering::Acquire)
    }

    pub fn waiting_jobs(&self) -> usize {
        self.state.lock().unwrap().jobs.len()
    }

    /// A job of many steps calls this after each, so that it does not count as overdue.
    pub fn note_progress(&self) {
        let mut state = self.state.lock().unwrap();
        state.progressed = state.progressed.map(|_| Instant::now());
    }

    pub fn is_overdue(&self) -> bool {
        self.is_busy() && self.standstill(&self.state.lock().unwrap()) >= Some(OVERDUE_AFTER)
    }

    /// Whether the queue is busy, and has moved on within `timeout`. If so, it wakes the capture
    /// thread when it is done.
    pub fn is_worth_waiting_for(&self, timeout: Duration) -> bool {
        let mut state = self.state.lock().unwrap();
        state.wakes_when_idle = self.standstill(&state).is_some_and(|it| it < timeout);
        state.wakes_when_idle
    }

    /// Blocks until the queue is idle or overdue.
    pub fn wait(&self) {
        let mut state = self.state.lock().unwrap();
        while let Some(left) = self
            .standstill(&state)
            .and_then(|it| OVERDUE_AFTER.checked_sub(it))
        {
            state = self.became_idle.wait_timeout(state, left).unwrap().0;
        }
    }

    fn become_busy(&self, state: &mut QueueState) {
        state.progressed = Some(Instant::now());
        self.is_busy.store(true, Ordering::Release);
        self.pool.busy_queues.fetch_add(1, Ordering::Release);
    }

    /// For how long a busy queue has not moved on. One that waits for a thread moves on with the line.
    fn standstill(&self, state: &QueueState) -> Option<Duration> {
        let line_moved =
            (state.waits_for_thread).then(|| self.pool.state.lock().unwrap().last_taken);
        Some(
            state
                .progressed?
                .max(line_moved.flatten().or(state.progressed)?)
                .elapsed(),
        )
    }

    fn run_jobs(&self) {
        let mut state = self.state.lock().unwrap();
        state.waits_for_thread = false;
        while let Some(job) = state.jobs.pop_front() {
            state.progressed = Some(Instant::now());
            drop(state);
            // A panic has been printed, and the later jobs are still worth running.
            let _ = catch_unwind(AssertUnwindSafe(job));
            state = self.state.lock().unwrap();
        }
        state.progressed = None;
        self.is_busy.store(false, Ordering::Release);
        self.pool.busy_queues.fetch_sub(1, Ordering::Release);
        let wakes = mem::take(&mut state.wakes_when_idle);
        drop(state);
        self.became_idle.notify_all();
        if wakes {
            self.pool.wake();
        }
    }
}

impl Reservation {
    pub fn fill(self, job: impl FnOnce() + Send + 'static) {
        self.0.state.lock().unwrap().jobs.push_front(Box::new(job));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.pool.schedule(self.0.clone());
    }
}

/// Takes the result of a call, if that has returned.
pub fn take_result<T>(call: &mut Option<mpsc::Receiver<T>>) -> Option<T> {
    let result = call.as_ref()?.try_recv();
    call.take_if(|_| !matches!(result, Err(mpsc::TryRecvError::Empty)));
    result.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reserved_queues_take_no_thread_and_run_the_reserved_job_first() {
        let pool = IoPool::new().unwrap();
        let (done, order) = mpsc::channel();
        let queues = Vec::from_iter((0..2 * MAX_THREADS).map(|_| pool.queue()));
        let mut reservations = Vec::from_iter(queues.iter().map(JobQueue::reserve));
        let later = done.clone();
        queues[0].push(move || later.send("second").unwrap());
        assert_eq!(pool.queue().call(|| 7).recv(), Ok(7));
        reservations
            .swap_remove(0)
            .fill(move || done.send("first").unwrap());
        assert!(order.iter().eq(["first", "second"]));
    }

    #[test]
    fn a_job_that_hangs_holds_up_only_its_own_queue() {
        let pool = IoPool::new().unwrap();
        let (hung, healthy) = (pool.queue(), pool.queue());
        let (release, held) = mpsc::channel::<()>();
        let (done, order) = mpsc::channel();
        hung.push(move || _ = held.recv());
        for number in 0..100 {
            let done = done.clone();
            hung.run_in_order(move || done.send(number).unwrap());
        }
        assert_eq!(healthy.call(|| 7).recv(), Ok(7));
        assert!(order.try_recv().is_err() && !hung.is_worth_waiting_for(Duration::ZERO));
        drop((release, done));
        assert!(order.iter().eq(0..100));
        tracyd_test_support::wait_for("the queues", || pool.is_idle().then_some(()));
    }
}
