//! The control socket, as programs and other releases use it.

use std::io::{BufRead, BufReader, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg, setsockopt, sockopt};
use serde_json::{Value, json};
use tracyd_sys::process::PidFd;
use tracyd_test_support::{DEADLINE, Sandbox, Service, wait_for};

use crate::helpers::fuse::serve_mount;
use crate::helpers::profile::{BINARY, tracyd};
use crate::helpers::users::FIRST_USER;

/// Writes messages by hand, and not with tracyd's own types.
struct Peer(BufReader<UnixStream>);

impl Peer {
    fn new(socket: UnixStream) -> Self {
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        Self(BufReader::new(socket))
    }

    fn connect(sandbox: &Sandbox) -> Self {
        Self::new(UnixStream::connect(sandbox.path("control.sock")).unwrap())
    }

    fn send(&self, mut message: Value, descriptors: &[BorrowedFd]) {
        message["descriptors"] = descriptors.len().into();
        let bytes = format!("{message}\0");
        let descriptors = Vec::from_iter(descriptors.iter().map(AsRawFd::as_raw_fd));
        let rights = [ControlMessage::ScmRights(&descriptors)];
        let (socket, parts) = (
            self.0.get_ref().as_raw_fd(),
            [IoSlice::new(bytes.as_bytes())],
        );
        sendmsg::<()>(socket, &parts, &rights, MsgFlags::empty(), None).unwrap();
    }

    /// Answers a `Prove`, which must be the next message.
    fn prove(&mut self) {
        let mut files = Vec::new();
        tracyd_sys::descriptors::receive(self.0.get_ref(), &mut [0], &mut files).unwrap();
        self.wait_for("Prove");
        let opened = std::fs::File::open(format!("/proc/self/fd/{}", files[0].as_raw_fd()));
        self.send(json!({"method": "Proof"}), &[opened.unwrap().as_fd()]);
    }

    /// Skips messages until one has `words`.
    #[track_caller]
    fn wait_for(&mut self, words: &str) {
        let mut messages = self.0.by_ref().split(0);
        let is_it = |message: Vec<u8>| String::from_utf8_lossy(&message).contains(words);
        assert!(messages.any(|it| is_it(it.unwrap())), "no {words}");
    }
}

#[test]
fn a_session_outlasts_unknown_methods_and_names_a_malformed_one() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let mut peer = Peer::connect(&sandbox);
    peer.send(json!({"method": "Status"}), &[]);
    peer.wait_for("sessions");

    let (sleeper, _) = service.spawn(0, "sleep", &["1000"]);
    let children = format!("/proc/{0}/task/{0}/children", sleeper.pid());
    let pid = std::fs::read_to_string(children).unwrap();
    let handle = PidFd::open(pid.trim().parse().unwrap()).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let job = json!({
        "name": "sleep", "selection": "listed", "rate": 99, "buffer_bytes": 1 << 24,
        "max_file_bytes": 1 << 24, "client": "off", "background": false, "has_guardian": false,
        "a_later_key": true,
    });
    let mut peer = Peer::connect(&sandbox);
    let call = json!({"method": "Record", "parameters": job});
    peer.send(call, &[listener.as_fd(), handle.as_fd()]);
    peer.prove();
    peer.wait_for("Started");
    peer.send(json!({"method": "Begin"}), &[]);
    let later = json!({"method": "Pause", "parameters": {"seconds": [1]}});
    peer.send(later, &[handle.as_fd()]);
    peer.wait_for("does not know");
    peer.send(json!({"method": "Progress"}), &[]);
    peer.wait_for("viewers");
    peer.send(json!({"method": "Answer", "parameters": {"yes": 7}}), &[]);
    peer.wait_for("expected a boolean");
    peer.wait_for("Recorded");
}

#[test]
fn a_command_skips_the_replies_of_a_later_service() {
    let sandbox = Sandbox::enter();
    let listener = UnixListener::bind(sandbox.path("control.sock")).unwrap();
    let service = thread::spawn(move || {
        let mut peer = Peer::new(listener.accept().unwrap().0);
        peer.wait_for("Detach");
        peer.send(
            json!({"reply": "Closing", "parameters": {"left": [3]}}),
            &[],
        );
        peer.send(json!({"reply": "Closed"}), &[]);
        peer.send(json!({"reply": "Done", "parameters": {"took_ns": 1}}), &[]);
    });
    let output = tracyd(&sandbox).output(&["detach", "3"]);
    assert!(output.status.success(), "{output:?}");
    service.join().unwrap();
}

#[test]
fn a_lingering_socket_in_a_refused_call_holds_up_nobody() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let deaf = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut lingering = TcpStream::connect(deaf.local_addr().unwrap()).unwrap();
    lingering.set_nonblocking(true).unwrap();
    while lingering.write(&[0; 1 << 16]).is_ok() {}
    let an_hour = nix::libc::linger {
        l_onoff: 1,
        l_linger: 3600,
    };
    setsockopt(&lingering, sockopt::Linger, &an_hour).unwrap();

    // So that the last copy of the socket is the one in the call.
    service.signal("STOP");
    let pid = service.process.wait_for_stdout("service ");
    wait_for("the service to stop", || {
        let states = service.shell(&format!("ps -Lo state= {pid}"));
        states.lines().all(|state| state == "T").then_some(())
    });
    let callers = Vec::from_iter((0..17).map(|_| Peer::connect(&sandbox)));
    callers[16].send(json!({"method": "Status"}), &[lingering.as_fd()]);
    drop(lingering);
    service.signal("CONT");
    assert!(service.sessions(FIRST_USER).is_empty());
}

#[test]
fn a_service_that_runs_out_of_descriptors_in_a_call_gets_them_back() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let pid = service.process.wait_for_stdout("service ");
    let count = || service.shell(&format!("ls /proc/{pid}/fd")).lines().count();
    let before = count();
    service.shell(&format!("prlimit --pid {pid} --nofile={}", before + 100));
    let mut peer = Peer::connect(&sandbox);
    peer.send(
        json!({"method": "Status"}),
        &[std::io::stdin().as_fd(); 250],
    );
    peer.wait_for("Too many open files");
    wait_for("the descriptors", || (count() <= before).then_some(()));
}

#[test]
#[ignore = "long: needs FUSE"]
fn a_file_on_a_hung_mount_in_one_call_holds_up_no_other() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let (_mount, server) = serve_mount(&service, "remote");
    let script = "import socket, time
call, file = socket.socket(socket.AF_UNIX), open('remote/held', 'w')
call.connect('control.sock')
socket.send_fds(call, [b' '], [file.fileno()])
time.sleep(1000)";
    let _caller = service.spawn(0, "python3", &["-c", script]);
    let pid = service.process.wait_for_stdout("service ");
    wait_for("the file's arrival", || {
        let held = service.shell(&format!("readlink /proc/{pid}/fd/* || :"));
        held.contains("remote/held").then_some(())
    });
    service.shell(&format!("kill -STOP {server}"));
    let other = service.tracyd(FIRST_USER, &["run", "--no-output", "true"]);
    service.shell(&format!("kill -CONT {server}"));
    assert!(other.status.success(), "{other:?}");
}
