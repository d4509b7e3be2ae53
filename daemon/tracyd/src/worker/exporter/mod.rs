//! The worker that sends profiles to an OTLP backend. It alone has the backend's secrets, and it parses nothing
//! of any program.

mod client;
mod queue;
mod response;

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracyd_common::notifier::Notifier;
use tracyd_control::SessionCommand;
use tracyd_control::otlp::{Backend, ExportCounts};
use tracyd_control::worker::{HEARTBEAT, WorkerEvent};
use tracyd_sys::ipc::{Receiver, Sender};

use self::client::{Client, Outcome};
use self::queue::{Queue, Request};
use super::notifier::ToService;
use crate::session::caller::{Received, read_commands};

/// The pause before a request is sent again doubles from the first of these to the second.
const BACKOFF: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
/// A backend may ask for a pause of at most this long.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// The end of the service waits this long for the queue to be sent.
const FINAL_TIMEOUT: Duration = Duration::from_secs(5);
/// A problem that lasts is logged this often.
const REMINDER_INTERVAL: Duration = Duration::from_secs(600);
/// No session makes a larger request.
const MAX_REQUEST_BYTES: u64 = 128 << 20;
/// A request that is broken off this often lets the others go first. If they are answered meanwhile, it is given up.
const MAX_BREAKS: u32 = 3;

#[derive(PartialEq, Eq, Hash)]
enum Problem {
    NoAnswer,
    Rejection,
    FullQueue,
}

enum Input {
    Command(Received),
    Sent(Outcome),
}

/// The state of the exporter. A request is sent on a thread of its own, so that the queue stays bounded meanwhile.
struct Exporter {
    /// It is an error if the backend's certificates are of no use.
    client: Result<Arc<Client>>,
    queue: Queue,
    sending: Option<Request>,
    next_try: Instant,
    backoff: Duration,
    counts: ExportCounts,
    log: ToService,
    /// When each problem was last logged, while it lasts.
    told: HashMap<Problem, Instant>,
}

pub fn run(backend: &Backend, events: &Sender, commands: Receiver) -> Result<()> {
    let (inbox, inputs) = mpsc::sync_channel(16);
    let from_service = inbox.clone();
    read_commands(commands, move |command| {
        _ = from_service.send(Input::Command(command))
    });
    let mut exporter = Exporter {
        client: Client::new(backend).map(Arc::new),
        queue: Queue::new(backend.queue_bytes),
        sending: None,
        next_try: Instant::now(),
        backoff: BACKOFF[0],
        counts: ExportCounts::default(),
        log: ToService(events.clone()),
        told: HashMap::new(),
    };
    if let Err(error) = &exporter.client {
        exporter.log.tell(&format!(
            "{error:#}; nothing is sent until the configuration is mended"
        ));
    }
    let mut deadline: Option<Instant> = None;
    loop {
        let pause = exporter.send_next(&inbox);
        // The service may have gone, and the queue is still worth sending.
        let _ = events.send(&WorkerEvent::Exported(exporter.counts()));
        if deadline.is_some_and(|it| exporter.counts().queued == 0 || it <= Instant::now()) {
            return Ok(());
        }
        let left = deadline.map_or(HEARTBEAT, |it| it.saturating_duration_since(Instant::now()));
        match inputs.recv_timeout(pause.unwrap_or(HEARTBEAT).min(left)) {
            Ok(Input::Sent(outcome)) => exporter.conclude(outcome),
            Ok(Input::Command(Some((SessionCommand::Export { profiles }, files)))) => {
                files
                    .into_iter()
                    .for_each(|file| exporter.add(file.into(), profiles));
            }
            Ok(Input::Command(Some((SessionCommand::Redirect(backend), _)))) => {
                exporter.client = Client::new(&backend).map(Arc::new);
                exporter.queue.max_bytes = backend.queue_bytes;
                exporter.told.clear();
                (exporter.next_try, exporter.backoff) = (Instant::now(), BACKOFF[0]);
            }
            Ok(Input::Command(None | Some((SessionCommand::Stop {}, _)))) if deadline.is_none() => {
                deadline = Some(Instant::now() + FINAL_TIMEOUT);
                (exporter.next_try, exporter.backoff) = (Instant::now(), BACKOFF[0]);
            }
            Ok(Input::Command(_)) | Err(_) => {}
        }
    }
}

impl Exporter {
    fn counts(&self) -> ExportCounts {
        let (profiles, bytes) = self
            .sending
            .as_ref()
            .map_or((0, 0), |it| (it.profiles, it.bytes()));
        ExportCounts {
            queued: self.queue.profiles + profiles,
            queued_bytes: self.queue.bytes + bytes,
            ..self.counts
        }
    }

    fn add(&mut self, file: File, profiles: u64) {
        let compresses = self.client.as_ref().is_ok_and(|it| it.backend.compresses);
        let read = || {
            let mut message = Vec::new();
            file.take(MAX_REQUEST_BYTES).read_to_end(&mut message)?;
            Request::new(message, profiles, compresses)
        };
        let dropped = read().map_or(profiles, |request| self.queue.push(request));
        self.count_dropped(dropped);
    }

    fn count_dropped(&mut self, profiles: u64) {
        self.counts.dropped += profiles;
        if profiles > 0 {
            self.remind(Problem::FullQueue, &format!("the queue is full, so the oldest profiles are dropped, {} so far; `otlp.queue` is its size", self.counts.dropped));
        }
    }

    /// Starts to send the oldest request if that is due. Otherwise it returns how long that one has to wait.
    fn send_next(&mut self, inbox: &mpsc::SyncSender<Input>) -> Option<Duration> {
        if self.sending.is_some() || self.queue.profiles == 0 {
            return None;
        }
        if let Some(pause) = self.next_try.checked_duration_since(Instant::now()) {
            return Some(pause);
        }
        let request = self.sending.insert(self.queue.pop()?).clone();
        let (client, inbox) = (
            self.client
                .as_ref()
                .map(Arc::clone)
                .map_err(|it| format!("{it:#}")),
            inbox.clone(),
        );
        thread::spawn(move || {
            let outcome = client.map_or_else(
                |reason| Outcome::Retry {
                    reason,
                    after: None,
                    is_broken_off: false,
                },
                |it| it.send(&request),
            );
            let _ = inbox.send(Input::Sent(outcome));
        });
        None
    }

    fn conclude(&mut self, outcome: Outcome) {
        let Some(mut request) = self.sending.take() else {
            return;
        };
        let follows_answer = self.backoff == BACKOFF[0];
        if let Outcome::Retry {
            is_broken_off: true,
            ..
        } = outcome
        {
            request.breaks += 1;
            request.own_breaks += u32::from(follows_answer);
        }
        let (rejected, remark) = match outcome {
            Outcome::Retry { reason, .. } if request.own_breaks == MAX_BREAKS => (
                request.profiles,
                format!(
                    "it breaks off this request alone ({reason}); lower `otlp.max_request`, or raise `otlp.timeout`"
                ),
            ),
            Outcome::Retry { reason, after, .. } => {
                // The jitter keeps a fleet from returning all at once.
                let pause = self.backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
                self.next_try =
                    Instant::now() + after.unwrap_or_default().min(MAX_RETRY_AFTER).max(pause);
                self.backoff = (self.backoff * 2).min(BACKOFF[1]);
                self.counts.retries += 1;
                self.remind(
                    Problem::NoAnswer,
                    &format!("cannot send profiles ({reason}); they wait in the queue"),
                );
                let dropped = match request.breaks < MAX_BREAKS {
                    true => self.queue.put_back(request),
                    false => self.queue.push(request),
                };
                return self.count_dropped(dropped);
            }
            Outcome::Answered { rejected, remark } => (rejected.min(request.profiles), remark),
        };
        self.counts.rejected += rejected;
        self.counts.delivered += request.profiles - rejected;
        self.backoff = BACKOFF[0];
        if self.told.remove(&Problem::NoAnswer).is_some() {
            self.log.tell(&format!(
                "the backend answers again; {} profiles have been dropped so far",
                self.counts.dropped
            ));
            self.told.remove(&Problem::FullQueue);
        }
        if rejected > 0 || !remark.is_empty() {
            self.remind(
                Problem::Rejection,
                &format!(
                    "the backend has rejected {rejected} of {} profiles: {remark}",
                    request.profiles
                ),
            );
        }
    }

    fn remind(&mut self, problem: Problem, text: &str) {
        if self
            .told
            .get(&problem)
            .is_none_or(|it| it.elapsed() > REMINDER_INTERVAL)
        {
            self.told.insert(problem, Instant::now());
            self.log.tell(text);
        }
    }
}
