//! Accepts viewers, and gives each a thread.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use nix::poll::{PollFd, PollFlags, poll};
use tracyd_protocol::HandshakeStatus;
use tracyd_recording::Recording;

use crate::connection::{self, Signals};
use crate::discovery::{self, Announcer};
use crate::handshake::{PendingHandshakes, Viewer};
use crate::{Options, Stream};

/// Bounds the threads and the memory that viewers take. A further viewer is refused, with a notice.
pub const MAX_VIEWERS: usize = 16;
/// `finish` gives up, with a notice, when no viewer has taken anything for this long.
const STALL_TIME: Duration = Duration::from_secs(10);
const FINISH_POLL: Duration = Duration::from_millis(5);
/// So few connections are accepted at a time that each can say hello before it is the oldest.
const ACCEPTS_PER_TURN: usize = 16;
/// The acceptor pauses this long after a failure that would repeat at once, such as a lack of
/// descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// So that peers cannot flood the user, a refusal is told once in each period, and at most
/// `MAX_REFUSALS` different ones are.
const REFUSAL_PERIOD: Duration = Duration::from_secs(60);
const MAX_REFUSALS: usize = 16;

/// Serves a recording to viewers until it is finished or dropped. Dropping it cuts them off.
pub struct Server {
    shared: Arc<ServerState>,
    /// Each viewer's thread holds a clone.
    permits: Arc<()>,
    handovers: mpsc::Sender<TcpStream>,
    /// A byte written here wakes the acceptor, and closing it ends the acceptor.
    acceptor: Option<(UnixStream, JoinHandle<()>)>,
}

struct ServerState {
    recording: Recording,
    options: Options,
    signals: Signals,
}

impl Server {
    pub fn start(
        listener: TcpListener,
        recording: Recording,
        options: Options,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let (wake_receiver, wake_sender) = UnixStream::pair()?;
        wake_receiver.set_nonblocking(true)?;
        let announcer = match options.announce {
            true => Announcer::new(listener.local_addr()?, &recording)?,
            false => None,
        };
        let shared = Arc::new(ServerState {
            recording,
            options,
            signals: Signals::default(),
        });
        let (permits, (handovers, handed_over)) = (Arc::new(()), mpsc::channel());
        let acceptor = Acceptor {
            shared: shared.clone(),
            permits: Arc::downgrade(&permits),
            listener,
            wake_receiver,
            handed_over,
            handshakes: PendingHandshakes::default(),
            announcer,
            refusals: HashMap::default(),
        };
        let thread = thread::Builder::new()
            .name("viewer port".into())
            .spawn(|| acceptor.run())?;
        Ok(Self {
            shared,
            permits,
            handovers,
            acceptor: Some((wake_sender, thread)),
        })
    }

    /// Serves a connection that was accepted elsewhere and not yet read, after the usual checks.
    pub fn adopt(&self, socket: TcpStream) -> io::Result<()> {
        self.handovers
            .send(socket)
            .map_err(|_| ErrorKind::BrokenPipe)?;
        self.acceptor
            .iter()
            .try_for_each(|(wake_sender, _)| (&*wake_sender).write_all(&[0]))
    }

    pub fn viewers(&self) -> usize {
        Arc::strong_count(&self.permits) - 1
    }

    /// Call once the recording is finished. Closes the port, and waits until the viewers have all
    /// of the recording or have stalled.
    pub fn finish(mut self) {
        self.stop_accepting();
        let progress = || self.shared.signals.progress.load(Ordering::Relaxed);
        let (mut seen, mut since) = (progress(), Instant::now());
        while self.viewers() > 0 {
            if progress() != seen {
                (seen, since) = (progress(), Instant::now());
            } else if since.elapsed() > STALL_TIME {
                let seconds = STALL_TIME.as_secs();
                (self.shared.options.notify)(&format!(
                    "gave up on a viewer that took nothing for {seconds} s; `tracyd replay` shows a saved recording again"
                ));
                return;
            }
            thread::sleep(FINISH_POLL);
        }
    }

    fn stop_accepting(&mut self) {
        if let Some((wake_sender, thread)) = self.acceptor.take() {
            // Dropping the socket is not enough, since a forked child holds it too until it
            // executes.
            let _ = wake_sender.shutdown(std::net::Shutdown::Write);
            // A panic has been printed, and the session matters more than its port.
            let _ = thread.join();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop_accepting();
        self.shared.signals.stop.store(true, Ordering::Relaxed);
    }
}

struct Acceptor {
    shared: Arc<ServerState>,
    permits: std::sync::Weak<()>,
    listener: TcpListener,
    wake_receiver: UnixStream,
    handed_over: mpsc::Receiver<TcpStream>,
    handshakes: PendingHandshakes,
    announcer: Option<Announcer>,
    /// When the user was last told of each refusal.
    refusals: HashMap<String, Instant>,
}

impl Acceptor {
    fn run(mut self) {
        loop {
            // Read first, so that a viewer that connected before the end is still served.
            let is_closed = matches!(self.wake_receiver.read(&mut [0; 64]), Ok(0));
            self.accept();
            for verdict in self.handshakes.admit(&self.shared.options) {
                if let Err(refusal) = verdict.and_then(|viewer| self.start_viewer(viewer)) {
                    self.tell_refusal(refusal);
                }
            }
            if is_closed {
                return;
            }
            if let Some(announcer) = &mut self.announcer {
                announcer.announce_if_due(&self.shared.recording);
            }
            self.wait();
        }
    }

    fn accept(&mut self) {
        self.handed_over
            .try_iter()
            .for_each(|socket| self.handshakes.enter(socket));
        for _ in 0..ACCEPTS_PER_TURN {
            match self.listener.accept() {
                Ok((socket, _)) => self.handshakes.enter(socket),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.tell_refusal(format!("cannot accept a viewer: {error}"));
                    return thread::sleep(ACCEPT_PAUSE);
                }
            }
        }
    }

    fn wait(&self) {
        let fds = [self.listener.as_fd(), self.wake_receiver.as_fd()].into_iter();
        let fds = fds.chain(self.handshakes.sockets().map(AsFd::as_fd));
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // Whatever ends the wait, the loop looks at everything.
        let _ = poll(&mut fds, discovery::INTERVAL.as_millis() as u16);
    }

    fn start_viewer(&mut self, viewer: Viewer) -> Result<(), String> {
        let Some(permit) = self
            .permits
            .upgrade()
            .filter(|permit| Arc::strong_count(permit) <= MAX_VIEWERS + 1)
        else {
            let reason = format!("{MAX_VIEWERS} are connected, which is the limit; close one");
            return Err(tracyd_protocol::refuse(
                &viewer.socket,
                HandshakeStatus::NotAvailable,
                &reason,
            ));
        };
        if let Some(announcer) = &mut self.announcer {
            announcer.saw_viewer(viewer.version);
        }
        let shared = self.shared.clone();
        let spawned = thread::Builder::new().name("viewer".into()).spawn(move || {
            serve(viewer, &shared);
            drop(permit);
        });
        spawned
            .map(drop)
            .map_err(|error| format!("cannot start a thread for a viewer: {error}"))
    }

    fn tell_refusal(&mut self, refusal: String) {
        self.refusals
            .retain(|_, told| told.elapsed() < REFUSAL_PERIOD);
        if self.refusals.len() < MAX_REFUSALS && !self.refusals.contains_key(&refusal) {
            (self.shared.options.notify)(&refusal);
            self.refusals.insert(refusal, Instant::now());
        }
    }
}

fn serve(
    Viewer {
        socket,
        address,
        version,
    }: Viewer,
    shared: &ServerState,
) {
    let ServerState {
        recording,
        options,
        signals,
    } = shared;
    tracing::debug!("serving a viewer of {version} at {address}");
    connection::wait_for_welcome(recording, &options.awaited_clients);
    let mut stream = Stream::new(recording.clone(), version, options.sources.clone());
    match connection::run(&socket, &mut stream, signals) {
        Ok(()) => {}
        // Its window was closed.
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
            ) => {}
        Err(error) => (options.notify)(&format!("dropped the viewer at {address}: {error}")),
    }
    tracing::debug!("finished with the viewer at {address}");
    for line in stream.omissions() {
        (options.notify)(&format!("viewer of {version}: {line}"));
    }
}
