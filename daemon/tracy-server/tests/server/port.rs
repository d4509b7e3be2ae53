//! The viewer port, over real sockets.

use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use tracyd_protocol::{Broadcast, HandshakeStatus, Hello, Query, Version};
use tracyd_recording::*;
use tracyd_test_simulation::port::{OTHER_USER, OWNER, connect_as, greet, open};
use tracyd_test_simulation::scene::*;
use tracyd_test_support::{CaptureTool, Captured, DEADLINE, Sandbox, StrictViewer, wait_for};
use tracyd_tracy_server::MAX_VIEWERS;

#[test]
fn tracys_own_capture_tool_gets_every_kind_of_event() {
    let tools = CaptureTool::PROTOCOLS.map(CaptureTool::new);
    let (sandbox, scene) = (Sandbox::enter(), Scene::new());
    let (mut kernel, mut client) = (scene.kernel(), scene.client());
    let fiber = scene.thread(0, "fiber", ThreadKind::Fiber);
    let port = open(&scene, "127.0.0.1:8086");
    let mut captures = Vec::new();
    for round in 0..2000 {
        every_kind(
            &scene,
            &mut kernel,
            &mut client,
            fiber,
            START + round * 1000,
            round == 0,
        );
        if round == 1000 {
            captures.extend(tools.iter().map(|tool| tool.start(&sandbox, port.address)));
        }
    }
    scene.finish([kernel, client]);
    port.server.finish();

    for capture in captures {
        assert_eq!(
            capture.finish(),
            Captured {
                zones: 4000,
                frame_marks: 2000
            }
        );
    }
    assert_eq!(
        port.notices
            .count("viewer of Tracy 0.11.0 (protocol 66): 4001 section events"),
        1
    );
}

#[test]
fn a_stalled_viewer_holds_up_no_other_and_is_given_up() {
    let (_sandbox, scene) = (Sandbox::enter(), Scene::new());
    let mut client = scene.client();
    let port = open(&scene, "127.0.0.1:8086");
    let stalled = StrictViewer::new(83).connect(port.address);
    let mut live = StrictViewer::new(82).connect(port.address);
    assert_eq!(port.server.viewers(), 2);

    // More than the sockets hold.
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..400 {
        let text = String::from_iter((0..50_000).map(|_| rng.alphanumeric()));
        push(
            &mut client,
            &[Event::Note {
                time: START,
                text: &text,
            }],
        );
    }
    client.flush();
    live.read_until(|model| model.messages.len() == 400);
    zone(&mut client, START, scene.main, "live");
    client.flush();
    live.read_until(|model| model.counts.zones == 1);

    let live = live.finish_in_background();
    scene.finish([client]);
    port.server.finish();
    assert_eq!(live.join().unwrap().zones_named("live").len(), 1);
    assert_eq!(port.notices.count("gave up on a viewer"), 1);
    assert!(stalled.try_finish().is_err());
}

#[test]
#[ignore = "long: waits out the two minutes that a viewer may ask at the end"]
fn a_viewer_that_asks_past_the_limits_on_time_is_given_up() {
    const MAX_QUERIES: u32 = 2000;
    let (_sandbox, scene) = (Sandbox::enter(), Scene::new());
    let port = open(&scene, "127.0.0.1:8086");
    let mut socket = connect_as(OWNER, port.address);
    let protocol = Version::LATEST.number();
    assert_eq!(greet(&socket, protocol), Some(HandshakeStatus::Welcome));
    let asker = thread::spawn(move || {
        let query = Query::ThreadString(100).encode(Version::LATEST);
        let is_heard = |_: &u32| {
            thread::sleep(Duration::from_millis(100));
            socket.write_all(&query).is_ok()
        };
        (0..MAX_QUERIES).take_while(is_heard).count()
    });
    scene.finish([]);
    port.server.finish();
    assert_eq!(port.notices.count("gave up on a viewer"), 1);
    // It had far longer than a silent viewer, and did not stop by itself.
    assert!((600..MAX_QUERIES as usize).contains(&asker.join().unwrap()));
}

#[test]
fn a_connection_from_elsewhere_gets_the_same_checks() {
    let (_sandbox, scene) = (Sandbox::enter(), Scene::new());
    let (port, service) = (
        open(&scene, "127.0.0.1:0"),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let hand_over = || port.server.adopt(service.accept().unwrap().0).unwrap();
    let owner = connect_as(OWNER, service.local_addr().unwrap());
    hand_over();
    assert_eq!(greet(&owner, 83), Some(HandshakeStatus::Welcome));

    // The kernel says that a closed socket is root's.
    let mut closed = connect_as(OTHER_USER, service.local_addr().unwrap());
    closed.write_all(&Hello { protocol: 83 }.encode()).unwrap();
    drop(closed);
    hand_over();
    port.notices.wait_for("its user is unknown");
    assert_eq!(port.server.viewers(), 1);
}

#[test]
fn an_unsupported_viewer_is_told_and_so_is_the_user() {
    let (_sandbox, scene) = (Sandbox::enter(), Scene::new());
    let port = open(&scene, "127.0.0.1:8086");
    assert_eq!(
        greet(&connect_as(OWNER, port.address), 72),
        Some(HandshakeStatus::ProtocolMismatch)
    );
    port.notices
        .wait_for("protocol 72, and tracyd speaks 64, 66, 69, 74, 76, 82, 83");
}

#[test]
fn idle_and_foreign_connections_keep_no_viewer_out() {
    let (_sandbox, scene) = (Sandbox::enter(), Scene::new());
    let port = open(&scene, "127.0.0.1:8086");
    let idle = Vec::from_iter((0..100).map(|_| TcpStream::connect(port.address).unwrap()));
    (&idle[98]).write_all(b"Tracy").unwrap();
    (&idle[99]).write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    port.notices.wait_for("did not come from a Tracy viewer");

    let mut viewers =
        Vec::from_iter((0..MAX_VIEWERS).map(|_| StrictViewer::new(83).connect(port.address)));
    assert_eq!(
        greet(&connect_as(OWNER, port.address), 83),
        Some(HandshakeStatus::NotAvailable)
    );
    viewers.pop();
    wait_for("room for a viewer", || {
        (port.server.viewers() < MAX_VIEWERS).then_some(())
    });
    StrictViewer::new(83).connect(port.address);
}

#[test]
fn the_session_is_announced_in_the_likeliest_version() {
    let (_sandbox, scene) = (Sandbox::enter(), Scene::new());
    let list = UdpSocket::bind("0.0.0.0:8086").unwrap();
    list.set_read_timeout(Some(DEADLINE)).unwrap();
    let hear = |wanted: &dyn Fn(&Broadcast) -> bool| {
        wait_for("an announcement", || {
            let mut datagram = [0; 128];
            let (size, sender) = list.recv_from(&mut datagram).unwrap();
            assert_eq!(sender.ip().to_string(), "127.0.0.1");
            Broadcast::decode(&datagram[..size]).filter(wanted)
        })
    };
    let port = open(&scene, "127.0.0.1:9000");
    let first = hear(&|_| true);
    assert_eq!(
        (first.port, first.pid, first.protocol, &*first.program_name),
        (9000, 100, 83, "game (tracyd)")
    );

    let mut client = scene.client();
    zone(&mut client, START, scene.main, "work");
    client.flush();
    hear(&|entry| entry.protocol == 76);
    StrictViewer::new(69).connect(port.address);
    hear(&|entry| entry.protocol == 69);
    drop(port);
    hear(&|entry| entry.active_seconds.is_none());
}
