//! The command that a session reports to. A stopped or vanished one holds nothing up.

use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use crate::client::Notices;
use crate::control::{self, Order, Receiver, Reply};

/// Past this many unread replies, notices are dropped. They are in the recording too.
const OUTBOX: usize = 1024;
const LARGEST_ORDER: usize = 1 << 20;

/// `None` when the channel has closed.
pub type Received = Option<(Order, Vec<OwnedFd>)>;

pub struct Caller {
    outbox: SyncSender<Reply>,
    answers: Mutex<mpsc::Receiver<Option<bool>>>,
    writer: Mutex<Option<JoinHandle<()>>>,
}

impl Caller {
    pub fn new(socket: OwnedFd, on_order: impl Fn(Received) + Send + 'static) -> Arc<Self> {
        let (sender, receiver) = control::channel(socket);
        let (outbox, replies) = mpsc::sync_channel(OUTBOX);
        let (answer, answers) = mpsc::sync_channel(1);
        read_orders(receiver, move |order| match order {
            Some((Order::Answer { yes }, _)) => _ = answer.try_send(yes),
            other => on_order(other),
        });
        let writer = thread::spawn(move || {
            let _ = sender.set_patience(None);
            for reply in replies {
                if sender.send(&reply).is_err()
                    || matches!(reply, Reply::Done {} | Reply::Failed { .. })
                {
                    break;
                }
            }
        });
        Arc::new(Self {
            outbox,
            answers: Mutex::new(answers),
            writer: Mutex::new(Some(writer)),
        })
    }

    pub fn send(&self, reply: Reply) {
        let _ = self.outbox.try_send(reply);
    }

    /// For a reply that must not be dropped.
    pub fn deliver(&self, reply: Reply) {
        let _ = self.outbox.send(reply);
    }

    /// Sends the last reply, and waits until all have left.
    pub fn conclude(&self, outcome: anyhow::Result<()>) {
        self.deliver(Reply::from(outcome));
        if let Some(writer) = self.writer.lock().unwrap().take() {
            let _ = writer.join();
        }
    }
}

impl From<anyhow::Result<()>> for Reply {
    fn from(outcome: anyhow::Result<()>) -> Self {
        outcome.map_or_else(
            |error| Self::Failed {
                message: format!("{error:#}"),
            },
            |()| Self::Done {},
        )
    }
}

impl Notices for Caller {
    fn tell(&self, text: &str) {
        self.send(Reply::Notice { text: text.into() });
    }

    fn ask(&self, question: &str) -> Option<bool> {
        let answers = self.answers.lock().unwrap();
        self.outbox
            .try_send(Reply::Question {
                text: question.into(),
            })
            .ok()?;
        answers.recv().ok()?
    }
}

/// Passes on each order from a thread of its own, and then `None`.
pub fn read_orders(receiver: Receiver, on_order: impl Fn(Received) + Send + 'static) {
    let mut receiver = receiver.limit(LARGEST_ORDER, 64, None);
    thread::spawn(move || {
        while let Ok(Some(order)) = receiver.receive() {
            on_order(Some(order));
        }
        on_order(None);
    });
}
