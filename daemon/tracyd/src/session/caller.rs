//! A session's connection to the command that started it. A stopped or vanished command never
//! blocks the session.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};

use tracing::debug;
use tracyd_common::notifier::Notifier;
use tracyd_control::{Reply, SessionCommand};
use tracyd_sys::ipc::{self, Receiver};

/// This bounds the memory behind a command that does not read. Further notices are only counted,
/// and are in the recording too. As many again are reserved for the crashes that have more to say
/// than a headline.
const MAX_UNREAD_REPLIES: usize = 1024;
const MAX_COMMAND_BYTES: usize = 1 << 20;

/// A command with its descriptors, or `None` when the channel has closed.
pub type Received = Option<(SessionCommand, Vec<OwnedFd>)>;

/// The command that a session reports to, with a thread for each direction.
pub struct Caller {
    outbox: mpsc::Sender<Reply>,
    counts: Arc<Counts>,
    answers: Mutex<mpsc::Receiver<Option<bool>>>,
    writer: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Counts {
    unread: AtomicUsize,
    dropped: AtomicUsize,
}

impl Caller {
    pub fn new(socket: OwnedFd, on_command: impl Fn(Received) + Send + 'static) -> Arc<Self> {
        let (sender, receiver) = ipc::channel(socket);
        let (outbox, replies) = mpsc::channel();
        let counts = Arc::new(Counts::default());
        let shared = counts.clone();
        let (answer, answers) = mpsc::sync_channel(1);
        let writer = thread::spawn(move || {
            let _ = sender.set_timeout(None);
            for reply in replies {
                shared.unread.fetch_sub(1, Relaxed);
                if let dropped @ 1.. = shared.dropped.swap(0, Relaxed) {
                    let text = format!(
                        "{dropped} notices came faster than they were read, and are not shown"
                    );
                    let _ = sender.send(&Reply::Notice { text });
                }
                let report = |error: &io::Error| debug!("cannot reply to the caller: {error}");
                if sender.send(&reply).inspect_err(report).is_err()
                    || matches!(reply, Reply::Done {} | Reply::Failed { .. })
                {
                    break;
                }
            }
        });
        let caller = Arc::new(Self {
            outbox,
            counts,
            answers: Mutex::new(answers),
            writer: Mutex::new(Some(writer)),
        });
        let weak = Arc::downgrade(&caller);
        let tell = move |text: &str| _ = weak.upgrade().inspect(|caller| caller.tell(text));
        read_messages(receiver, move |message| match message {
            Ok(Some((SessionCommand::Answer { yes }, _))) => _ = answer.try_send(yes),
            Ok(Some((SessionCommand::Unknown, _))) => {
                tell("ignored a method that this session does not know")
            }
            Ok(command) => on_command(command),
            Err(error) => {
                tell(&format!("the session takes no further message: {error}"));
                on_command(None);
            }
        });
        caller
    }

    /// Queues a reply, or drops it if too many are unread.
    pub fn send(&self, reply: Reply) {
        let room = match &reply {
            Reply::Crashed { text, hung_in, .. } if text.is_some() || hung_in.is_some() => {
                2 * MAX_UNREAD_REPLIES
            }
            _ => MAX_UNREAD_REPLIES,
        };
        if self.counts.unread.load(Relaxed) < room {
            self.deliver(reply);
        } else if !matches!(reply, Reply::Progress(_)) {
            self.counts.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Queues a reply that must not be dropped.
    pub fn deliver(&self, reply: Reply) {
        self.counts.unread.fetch_add(1, Relaxed);
        let _ = self.outbox.send(reply);
    }

    /// Sends the last reply, and waits until all have been written.
    pub fn conclude(&self, outcome: anyhow::Result<()>) {
        self.deliver(Reply::from(outcome));
        if let Some(writer) = self.writer.lock().unwrap().take() {
            let _ = writer.join();
        }
    }
}

impl Notifier for Caller {
    fn tell(&self, text: &str) {
        self.send(Reply::Notice { text: text.into() });
    }

    fn ask(&self, question: &str) -> Option<bool> {
        let answers = self.answers.lock().unwrap();
        self.deliver(Reply::Question {
            text: question.into(),
        });
        answers.recv().ok()?
    }
}

/// Passes on each command from a thread of its own, and then `None`.
pub fn read_commands(receiver: Receiver, on_command: impl Fn(Received) + Send + 'static) {
    read_messages(receiver, move |message| on_command(message.ok().flatten()));
}

/// Passes on each message from a thread of its own. The last is the channel's end, or an error.
fn read_messages(receiver: Receiver, on_message: impl Fn(io::Result<Received>) + Send + 'static) {
    let mut receiver = receiver.limit(MAX_COMMAND_BYTES, 64, None);
    thread::spawn(move || {
        loop {
            match receiver.receive() {
                Ok(Some(command)) => on_message(Ok(Some(command))),
                last => return on_message(last),
            }
        }
    });
}

#[cfg(test)]
mod limits {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn unread_notices_are_counted_and_a_hung_crash_gets_through() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let caller = Caller::new(ours.into(), |_| {});
        (0..50_000).for_each(|_| caller.tell("1"));
        let (headline, text, hung_in) = (String::new(), None, Some(11));
        caller.send(Reply::Crashed {
            pid: 1,
            headline,
            text,
            hung_in,
            is_routine: false,
        });
        caller.deliver(Reply::Done {});

        let (_commands, mut replies) = ipc::channel(theirs);
        let (mut received, mut accounted, mut crashes) = (0, 0, 0);
        loop {
            match replies.receive().unwrap().unwrap().0 {
                Reply::Notice { text } => {
                    received += 1;
                    accounted += text.split(' ').next().unwrap().parse::<u32>().unwrap();
                }
                Reply::Crashed { .. } => crashes += 1,
                _ => break,
            }
        }
        assert!(received < 50_000);
        assert_eq!((accounted, crashes), (50_000, 1));
    }
}
