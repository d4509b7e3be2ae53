//! Peers and files that misbehave, beside a session that must not notice.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tracyd_protocol::{
    Encoder, FrameMarkKind, FrameWriter, HandshakeStatus, Hello, Item, Query, Version, Welcome,
};
use tracyd_test_support::{
    Process, Program, Sandbox, Service, Session, StockClient, StrictViewer, wait_for,
};

use crate::helpers::clients::{count, faults};
use crate::helpers::fuse::serve_mount;
use crate::helpers::ledger::{checked_rounds, ledger};
use crate::helpers::profile::{BINARY, Profile, optimized, text, tracyd};
use crate::helpers::users::{FIRST_USER, SECOND_USER};

/// A worker that grew without bound would end at this.
const LIMITS: &str = "[limits]\nmemory = '768MiB'\n";

const SMALL: [&str; 2] = ["--buffer", "16MiB"];

/// Does `work` while another user records a stock client, and checks that this lost no zone.
fn beside_a_healthy_session(config: &str, work: impl FnOnce(&Sandbox, &Service, &Session)) {
    let program = ledger(Some(StockClient::latest()));
    let sandbox = Sandbox::enter();
    let program = sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, &format!("{LIMITS}{config}"));
    let healthy = service.record(
        SECOND_USER,
        "run",
        "healthy",
        &[SMALL[0], SMALL[1], text(&program)],
    );
    work(&sandbox, &service, &healthy);
    healthy.send_line("");
    let rounds = checked_rounds(&healthy);
    let report = tracyd(&sandbox).report(&healthy.finish());
    assert_eq!(count(&report, "zones", "round"), rounds);
    assert!(!service.process.stderr().contains("its worker"));
}

fn send(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket
        .set_write_timeout(Some(Duration::from_millis(300)))
        .unwrap();
    // A peer that hangs up or stops reading is within its rights.
    let _ = socket.write_all(bytes);
    socket
}

#[test]
fn junk_floods_and_a_thousand_idle_connections_disturb_nobody() {
    tracyd_sys::process::raise_descriptor_limit();
    beside_a_healthy_session("", |sandbox, service, healthy| {
        let mut random = fastrand::Rng::with_seed(1);
        let junk = Vec::from_iter((0..2 << 20).map(|_| random.u8(1..)));
        let hello = Hello { protocol: 83 }.encode();
        let queries = (0..1_000_000).map(|id| Query::String(id).encode(Version::V83));
        let flood = Vec::from_iter(hello.into_iter().chain(queries.flatten()));
        let after_hello = [&hello, &junk[..]].concat();
        let shared: SocketAddr = "127.0.0.1:8086".parse().unwrap();
        let mut held = Vec::new();
        for address in [healthy.address, shared] {
            for bytes in [&junk[..], &hello[..5], &hello, &after_hello, &flood] {
                held.push(send(address, bytes));
            }
        }
        healthy.wait_for_stderr("did not come from a Tracy viewer");
        healthy.wait_for_stderr("dropped the viewer");
        // In turns that a listener's backlog holds, so that no attempt must be repeated.
        for _ in 0..10 {
            for address in [healthy.address, shared] {
                held.extend((0..50).map(|_| send(address, &[])));
                send(address, &junk[..12]).read_to_end(&mut Vec::new()).ok();
            }
        }
        let call = |bytes: &[u8]| {
            let mut socket = UnixStream::connect(sandbox.path("control.sock")).unwrap();
            let _ = socket.write_all(bytes);
            socket
        };
        for (bytes, words) in [(&junk[..], "longer than"), (b"\xff{]\0", "not one that")] {
            let mut reply = Vec::new();
            let _ = call(bytes).read_to_end(&mut reply);
            assert!(String::from_utf8_lossy(&reply).contains(words));
        }
        let _idle_callers = Vec::from_iter((0..1000).map(|_| call(&[])));

        assert_eq!(service.sessions(SECOND_USER).len(), 1);
        let mut viewer = StrictViewer::new(83).connect(shared);
        viewer.read_until(|model| model.counts.zones > 10);
        let worker = &service.sessions(SECOND_USER)[0]["worker_pid"];
        let pids = [
            worker.to_string(),
            service.process.wait_for_stdout("service "),
        ];
        for pid in pids {
            let descriptors = service.shell(&format!("ls /proc/{pid}/fd | wc -l"));
            let most = 250 + 4 * tracyd_sys::host::online_cpus().unwrap().len();
            assert!(
                descriptors.trim().parse::<usize>().unwrap() < most,
                "{descriptors}"
            );
        }
    });
}

#[test]
fn a_client_that_lies_or_never_answers_costs_only_its_own_zones() {
    let mut handshake = vec![HandshakeStatus::Welcome as u8];
    let welcome = Welcome {
        timer_mul: 1.0,
        ..Welcome::default()
    };
    welcome.encode(Version::V76, &mut handshake);
    let after = |bytes: &[u8]| [&handshake, bytes].concat();
    let stream = |write: &dyn Fn(&mut FrameWriter)| {
        let mut writer = FrameWriter::after(handshake.clone(), Version::V76);
        write(&mut writer);
        writer.flush();
        writer.output().to_vec()
    };
    let unanswered = stream(&|writer| {
        // The start of a program that is not position-independent.
        let (name, kind) = (0x40_0000, FrameMarkKind::Start);
        let items = [
            Item::FrameMark {
                time: 1,
                name,
                kind,
            },
            Item::Terminate,
        ];
        items.iter().for_each(|item| writer.push(item).unwrap());
    });
    let short_string = stream(&|writer| {
        let (mut item, mut encoder) = (Vec::new(), Encoder::new(Version::V76));
        encoder
            .encode(&Item::SingleString(&[b'x'; 500]), &mut item)
            .unwrap();
        writer.push_frame(&item[..20]);
    });
    let program = Program::new("client_homemade.c")
        .flags(&["-no-pie"])
        .build();
    beside_a_healthy_session("", |sandbox, service, _| {
        let program = sandbox.copy(&program);
        let run = |stream: &[u8], duration| {
            fs::write(sandbox.path("stream"), stream).unwrap();
            let options = [SMALL[0], SMALL[1], "--client", "on", "-d", duration];
            let args = [&options[..], &[text(&program), "76", "stream"]].concat();
            let session = service.record(FIRST_USER, "run", "liar", &args);
            tracyd(sandbox).report(&session.finish())
        };
        for (stream, fault) in [
            (after(&[0xff; 100]), "cannot be decoded"),
            (short_string, "cannot be decoded"),
            (unanswered, "name"),
        ] {
            let report = run(&stream, "100");
            assert!(
                faults(&report).iter().any(|it| it.contains(fault)),
                "{report}"
            );
        }
        let half_a_frame = after(&[200, 0, 0, 0, 1, 2, 3]);
        assert!(run(&half_a_frame, "1")["samples"]["total"].as_u64() > Some(0));
    });
}

/// Leaves a program without debug information as `named`, and with it as `whole`.
fn prepare_named(sandbox: &Sandbox, service: &Service) {
    sandbox.copy(&optimized("named.c").flags(&["-DNAME=hidden"]).build());
    service.shell("cp named whole; strip --strip-debug named; strip -o bare named; mkdir debug");
}

/// Profiles a program that waits for a line, after `harm`. Returns also what tracyd said.
fn profile(sandbox: &Sandbox, service: &Service, args: &[&str], harm: &str) -> (Profile, String) {
    let session = service.record(0, "run", "harmed", &[&SMALL, args].concat());
    session.wait_for_stdout("ready");
    service.shell(harm);
    session.send_line("");
    let profile = Profile::read(&tracyd(sandbox), session.finish());
    profile.assert_complete(50, 0.9);
    (profile, session.stderr())
}

#[test]
fn a_truncated_binary_or_a_fifo_costs_only_names() {
    beside_a_healthy_session("", |sandbox, service, _| {
        prepare_named(sandbox, service);
        service.shell("mkfifo debug/named.debug");
        let (named, said) = profile(sandbox, service, &["--debug-dir", "debug", "./named"], ":");
        assert!(
            said.contains("named.debug: cannot read the file: not a regular"),
            "{said}"
        );
        assert!(named.count(|it| it.has("hidden")) > 50);
        assert!(
            named.report["notes"]
                .to_string()
                .contains("not a regular file")
        );

        // Only a program that the loader starts can be written while it runs.
        let args = [crate::helpers::profile::LOADER, "./whole"];
        let (cut, said) = profile(sandbox, service, &args, "truncate -r bare whole");
        let is_named = cut.count(|it| it.has("hidden")) > 50;
        assert!(is_named || said.contains("whole: "), "{said}");
    });
}

#[test]
#[ignore = "long: waits out the timeout for a file system"]
fn a_hung_mount_in_place_of_debug_files_delays_only_their_names() {
    beside_a_healthy_session("", |sandbox, service, _| {
        prepare_named(sandbox, service);
        let server = serve_mount(service, "debug");
        let args = ["--debug-dir", "debug", "./named"];
        let (named, said) = profile(sandbox, service, &args, &format!("kill -STOP {}", server.1));
        assert!(said.contains("its file system does not answer"), "{said}");
        assert!(named.count(|it| it.has("hidden")) > 50);
    });
}

#[test]
#[ignore = "long: waits out the timeout for a file system"]
fn a_program_on_a_hung_mount_keeps_no_other_crash_from_being_stored() {
    let crash = optimized("crash.c").build();
    beside_a_healthy_session("", |sandbox, service, _| {
        sandbox.copy(&crash);
        let server = serve_mount(service, "remote");
        service.shell("cp crash remote");
        let (remote, pid) = service.spawn(0, "remote/crash", &["wait"]);
        remote.wait_for_stdout("ready");
        service.shell(&format!("kill -STOP {}", server.1));

        fs::write(sandbox.path("tracyd.toml"), "[[rule]]\ncrashes = true").unwrap();
        service.signal("HUP");
        let attach = service.tracyd(0, &["attach", "--no-output", "-d", "1", &pid]);
        assert!(attach.status.success(), "{attach:?}");
        assert!(attach.stderr.contains("check its mount"), "{attach:?}");
        wait_for("the crash monitor", || {
            (service.json(0, &["status"])["watching"] == true).then_some(())
        });
        Process::spawn(service.command(0, "./crash").arg("null")).wait();
        assert!(
            service.crashes(0, 1)[0]
                .to_string()
                .contains("write_to_null")
        );
    });
}
