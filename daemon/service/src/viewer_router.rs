//! Passes each viewer on the service's own port to the newest session that its user may see.
//!
//! A viewer tries a closed port again and again, but gives up for good once it is refused. So one
//! that has no session to see yet gets no answer until it has.

use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::Result;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tracing::{debug, warn};
use tracyd_control::SessionCommand;
use tracyd_protocol::HandshakeStatus;
use tracyd_sys::user;

use crate::access::Rights;
use crate::state::Service;

/// The start or the end of a session is noticed within this time, where that matters.
const CHECK_INTERVAL_MS: u16 = 100;
/// Each waiting viewer takes a descriptor. Past this, the user who has the most loses the oldest.
const MAX_WAITING_VIEWERS: usize = 64;
/// The same line is logged at most once in this time.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Only this many different lines are logged in that time. More could crowd crashes out of the
/// journal.
const MAX_LOGGED: usize = 16;

pub fn serve(service: &Arc<Service>) -> Result<()> {
    let mut router = ViewerRouter {
        service: service.clone(),
        waiting: Vec::new(),
        sessions: Vec::new(),
        logged: Vec::new(),
    };
    let builder = thread::Builder::new().name("viewer port".into());
    let router = builder.spawn(move || {
        loop {
            router.step();
        }
    })?;
    let _ = service.port.router.set(router.thread().clone());
    Ok(())
}

struct ViewerRouter {
    service: Arc<Service>,
    /// The viewers that have no session yet, oldest first.
    waiting: Vec<PendingViewer>,
    /// The sessions among which the waiting viewers have found none that they may see.
    sessions: Vec<u64>,
    logged: Vec<(Instant, String)>,
}

struct PendingViewer {
    socket: TcpStream,
    /// This is `None` for a viewer from another machine.
    uid: Option<u32>,
}

impl ViewerRouter {
    fn step(&mut self) {
        let service = self.service.clone();
        let sessions = service.sessions.visible(Rights::Everything);
        let sessions: Vec<u64> = sessions.iter().map(|session| session.id).collect();
        // Another program may have the port, so this is tried at every step.
        if !sessions.is_empty()
            && let Err(error) = service.port.listen()
            && sessions != self.sessions
        {
            tracing::debug!("cannot listen on the shared viewer port: {error}");
        }
        if sessions != self.sessions {
            self.sessions = sessions;
            for pending in std::mem::take(&mut self.waiting) {
                let unrouted = self.route(pending);
                self.waiting.extend(unrouted);
            }
        }
        let mut slot = service.port.listener.lock().unwrap();
        let is_wanted = service.port.is_fixed || !service.sessions.is_empty();
        let listener = if is_wanted { slot.clone() } else { slot.take() };
        drop(slot);
        // A listener that is about to close still accepts a viewer that has just connected.
        match listener.as_ref().map(|listener| listener.accept()) {
            Some(Ok((socket, _))) => match tracyd_sys::netlink::local_user(&socket) {
                Ok(uid) => self.greet(PendingViewer { socket, uid }),
                Err(error) => self.refuse(&socket, &format!("cannot tell whose it is: {error}")),
            },
            Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => {
                thread::sleep(Duration::from_millis(CHECK_INTERVAL_MS.into()));
            }
            _ if is_wanted || !self.waiting.is_empty() => self.wait(listener.filter(|_| is_wanted)),
            _ => {
                drop(listener);
                thread::park();
            }
        }
    }

    /// Waits for a new viewer, and forgets those that hang up meanwhile.
    fn wait(&mut self, listener: Option<Arc<TcpListener>>) {
        let hang_up = PollFlags::from_bits_retain(libc::POLLRDHUP);
        let viewers = (self.waiting.iter()).map(|it| PollFd::new(it.socket.as_fd(), hang_up));
        let newcomers = (listener.iter()).map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN));
        // A port that is not fixed closes with the last session, and so stays open while any one lasts.
        let sessions = self.service.sessions.visible(Rights::Everything);
        let lasting = sessions
            .iter()
            .map(|it| &it.worker.handle)
            .find(|it| !it.has_exited());
        let its_end = lasting.map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN));
        let mut sources: Vec<_> = viewers.chain(newcomers).chain(its_end).collect();
        let stays_open = self.service.port.is_fixed || (listener.is_some() && lasting.is_some());
        let timeout = match stays_open && self.waiting.is_empty() {
            true => PollTimeout::NONE,
            false => CHECK_INTERVAL_MS.into(),
        };
        let _ = poll(&mut sources, timeout);
        let is_there: Vec<_> = sources.iter().map(|it| it.any() == Some(false)).collect();
        let mut is_there = is_there.into_iter();
        self.waiting.retain(|_| is_there.next() == Some(true));
    }

    fn greet(&mut self, pending: PendingViewer) {
        let Some(pending) = self.route(pending) else {
            return;
        };
        let uid = pending.uid.unwrap_or(0);
        self.waiting.push(pending);
        if self.waiting.len() > MAX_WAITING_VIEWERS {
            return self.make_room();
        }
        self.log(format!(
            "a viewer waits: there is no session that user {uid} may see"
        ));
    }

    /// Passes the viewer to a session, or gives it back if it has to wait.
    fn route(&mut self, pending: PendingViewer) -> Option<PendingViewer> {
        match hand_over(&self.service, &pending) {
            Ok(true) => {}
            Ok(false) => return Some(pending),
            Err(error) => self.refuse(&pending.socket, &format!("{error:#}")),
        }
        None
    }

    fn make_room(&mut self) {
        let waiting = &self.waiting;
        let share = |&at: &usize| {
            waiting
                .iter()
                .filter(|it| it.uid == waiting[at].uid)
                .count()
        };
        if let Some(oldest) = (0..waiting.len()).rev().max_by_key(share) {
            let socket = self.waiting.remove(oldest).socket;
            self.refuse(
                &socket,
                &format!("{MAX_WAITING_VIEWERS} others wait for a session"),
            );
        }
    }

    fn refuse(&mut self, socket: &TcpStream, reason: &str) {
        self.log(tracyd_protocol::refuse(
            socket,
            HandshakeStatus::NotAvailable,
            reason,
        ));
    }

    fn log(&mut self, text: String) {
        self.logged
            .retain(|(when, _)| when.elapsed() < LOG_INTERVAL);
        if self.logged.len() < MAX_LOGGED && self.logged.iter().all(|(_, told)| *told != text) {
            warn!("{text}");
            self.logged.push((Instant::now(), text));
        }
    }
}

/// Passes the viewer to the newest session that it may see, and returns whether there was one.
fn hand_over(service: &Service, pending: &PendingViewer) -> Result<bool> {
    let rights = match pending.uid {
        Some(uid) => {
            let gid = user::user(uid).map_or(u32::MAX, |user| user.gid.as_raw());
            Rights::of(&user::account(uid, gid), service.config().access)?
        }
        None => Rights::Everything,
    };
    let Some(newest) = service.sessions.visible(rights).pop() else {
        return Ok(false);
    };
    (newest.worker).command(&SessionCommand::Viewer {}, &[pending.socket.as_fd()])?;
    debug!("passed a viewer to session {}", newest.id);
    Ok(true)
}
