//! Serves a scene on a real socket.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use nix::unistd::{Uid, setfsuid};
use tracyd_protocol::{HandshakeStatus, Hello};
use tracyd_test_support::{DEADLINE, wait_for};
use tracyd_tracy_server::{Options, Server};

use crate::scene::*;

/// The user whom the server allows, beside root.
pub const OWNER: u32 = 1000;

/// A user whom the server refuses.
pub const OTHER_USER: u32 = 1001;

/// A running server, with its address and the notices that it has given.
pub struct Port {
    pub server: Server,
    pub address: SocketAddr,
    pub notices: Notifier,
}

/// Collects the notices that a server would print for its user.
#[derive(Clone, Default)]
pub struct Notifier(Arc<Mutex<Vec<String>>>);

impl Notifier {
    pub fn count(&self, text: &str) -> usize {
        self.0
            .lock()
            .unwrap()
            .iter()
            .filter(|notice| notice.contains(text))
            .count()
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        wait_for(text, || (self.count(text) > 0).then_some(()));
    }
}

/// Starts a server for the scene at `address`.
pub fn open(scene: &Scene, address: &str) -> Port {
    let (listener, notices) = (TcpListener::bind(address).unwrap(), Notifier::default());
    let (address, log) = (listener.local_addr().unwrap(), notices.clone());
    let options = Options {
        allows: Arc::new(|uid| uid == 0 || uid == OWNER),
        sources: sources(),
        notify: Arc::new(move |notice| log.0.lock().unwrap().push(notice.into())),
        announce: true,
        awaited_clients: Arc::new(1.into()),
    };
    Port {
        server: Server::start(listener, scene.recording.clone(), options).unwrap(),
        address,
        notices,
    }
}

/// A socket belongs to the file-system user of the thread that makes it.
pub fn connect_as(uid: u32, address: SocketAddr) -> TcpStream {
    let connect = thread::spawn(move || {
        setfsuid(Uid::from_raw(uid));
        TcpStream::connect(address).unwrap()
    });
    connect.join().unwrap()
}

/// Sends a viewer's hello, and returns the server's answer.
pub fn greet(mut socket: &TcpStream, protocol: u32) -> Option<HandshakeStatus> {
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    socket.write_all(&Hello { protocol }.encode()).unwrap();
    let mut status = [0];
    socket.read_exact(&mut status).unwrap();
    HandshakeStatus::decode(status[0])
}
