//! When the service has port 8086, and what a viewer meets there.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use tracyd_protocol::{HandshakeStatus, Hello};
use tracyd_test_support::{Process, Sandbox, Service, wait_for};

use crate::helpers::profile::BINARY;
use crate::helpers::users::{FIRST_USER, SECOND_USER, as_user};

const SHARED: &str = "127.0.0.1:8086";

fn knock(uid: u32, address: &str) -> TcpStream {
    let mut socket = as_user(uid, || TcpStream::connect(address).unwrap());
    socket.write_all(&Hello { protocol: 83 }.encode()).unwrap();
    socket
}

fn answer(mut socket: &TcpStream) -> Option<HandshakeStatus> {
    let mut status = [0];
    socket.set_nonblocking(true).unwrap();
    wait_for("an answer", || socket.read(&mut status).ok());
    HandshakeStatus::decode(status[0])
}

#[test]
fn the_default_port_is_the_services_only_while_it_has_a_session() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let address = || {
        service.json(0, &["status"])["address"]
            .as_str()
            .map(String::from)
    };
    let client = TcpListener::bind(SHARED).unwrap();
    let mut first = service.record(FIRST_USER, "run", "first", &["cat"]);
    assert!(!first.stderr().contains(SHARED) && address().is_none());
    drop(client);
    assert_eq!(wait_for("the port", address), SHARED);
    first.close_stdin();
    first.success();
    wait_for("a free port", || TcpListener::bind(SHARED).ok());

    let second = service.record(FIRST_USER, "run", "second", &["cat"]);
    assert!(second.stderr().contains(SHARED));
    assert_eq!(
        answer(&knock(FIRST_USER, SHARED)),
        Some(HandshakeStatus::Welcome)
    );
}

#[test]
fn a_viewer_waits_for_its_users_session_however_many_others_wait() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let _roots = service.record(0, "run", "roots", &["cat"]);
    let viewer = knock(FIRST_USER, SHARED);
    let others: Vec<_> = (0..64).map(|_| knock(SECOND_USER, SHARED)).collect();
    assert_eq!(answer(&others[0]), Some(HandshakeStatus::NotAvailable));
    assert!(viewer.set_nonblocking(true).is_ok() && viewer.peek(&mut [0]).is_err());

    let _own = service.record(FIRST_USER, "run", "own", &["cat"]);
    assert_eq!(answer(&viewer), Some(HandshakeStatus::Welcome));
}

#[test]
fn a_given_port_must_be_free_and_stays_open() {
    const GIVEN: &str = "127.0.0.1:9000";
    let sandbox = Sandbox::enter();
    let serve = [
        "serve",
        "--config=/dev/null",
        "--state-dir=state",
        "--listen",
        GIVEN,
    ];
    let start = || Process::spawn(sandbox.command(BINARY).args(serve));
    let taken = TcpListener::bind(GIVEN).unwrap();
    assert!(start().wait().stderr.contains("choose another address"));
    drop(taken);
    // A child that another test is just starting holds it too.
    wait_for("the port to close", || TcpStream::connect(GIVEN).err());

    let service = start();
    service.wait_for_stderr("tracyd: ready");
    let viewer = knock(0, GIVEN);
    service.wait_for_stderr("a viewer waits");
    let _session = sandbox.spawn(BINARY, &["run", "--no-output", "cat"]);
    assert_eq!(answer(&viewer), Some(HandshakeStatus::Welcome));
}
