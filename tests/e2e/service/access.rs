//! Which processes, sessions and files the service lets each user see.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use tracyd_test_support::{Sandbox, Service, StrictViewer, few_samples};

use crate::helpers::profile::{BINARY, Profile, optimized, text, tracyd};
use crate::helpers::refusals::assert_fails_with;
use crate::helpers::users::{FIRST_USER, SECOND_USER, as_user, view_as};

fn is_served(uid: u32, port: u64) -> bool {
    let mut socket = as_user(uid, || {
        std::net::TcpStream::connect(("127.0.0.1", port as u16)).unwrap()
    });
    let mut status = [0];
    let _ = socket.write_all(&[&b"TracyPrf"[..], &83u32.to_le_bytes()].concat());
    socket.read_exact(&mut status).is_ok() && status == [1]
}

#[test]
fn another_users_process_and_session_are_refused_and_logged() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let (_sleeper, pid) = service.spawn(FIRST_USER, "sleep", &["1000"]);
    let id = service
        .tracyd(FIRST_USER, &["attach", "--background", &pid])
        .stdout;
    let port = service.sessions(FIRST_USER)[0]["port"].as_u64().unwrap();

    assert_fails_with(
        &service.tracyd(SECOND_USER, &["attach", &pid]),
        "another user's",
    );
    assert_fails_with(
        &service.tracyd(SECOND_USER, &["attach", "--name", "sleep"]),
        "another user's",
    );
    assert_fails_with(
        &service.tracyd(SECOND_USER, &["stacks", &pid]),
        "another user's",
    );
    assert_fails_with(
        &service.tracyd(SECOND_USER, &["save", id.trim(), "-o", "stolen"]),
        "no session",
    );
    assert_fails_with(
        &service.tracyd(SECOND_USER, &["detach", id.trim()]),
        "no session",
    );
    assert!(service.sessions(SECOND_USER).is_empty() && !sandbox.path("stolen").exists());
    assert_eq!(
        [FIRST_USER, 0, SECOND_USER].map(|uid| is_served(uid, port)),
        [true, true, false]
    );
    let _waiting = as_user(SECOND_USER, || {
        std::net::TcpStream::connect("127.0.0.1:8086").unwrap()
    });
    assert!(is_served(FIRST_USER, 8086) && is_served(0, 8086));
    for logged in [
        "refused user 60002",
        "no session that user 60002 may see",
        "refused a viewer of user 60002",
    ] {
        service.process.wait_for_stderr(logged);
    }
}

#[test]
fn the_group_sees_everything_and_may_be_the_only_one_served() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "access = 'group'");
    // The service has a mount namespace of its own.
    service.shell("echo tracyd:x:60002: >group; mount --bind group /etc/group");
    let (_sleeper, pid) = service.spawn(FIRST_USER, "sleep", &["1000"]);
    assert_fails_with(
        &service.tracyd(FIRST_USER, &["stacks", &pid]),
        "usermod -aG tracyd",
    );
    assert_eq!(
        service.json(SECOND_USER, &["stacks", &pid])["threads"][0]["name"],
        "sleep"
    );
}

#[test]
fn a_change_to_group_access_ends_the_sessions_of_others() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let (_sleeper, pid) = service.spawn(FIRST_USER, "sleep", &["1000"]);
    for user in [FIRST_USER, 0] {
        assert!(
            service
                .tracyd(user, &["attach", "--background", &pid])
                .status
                .success()
        );
    }
    fs::write(sandbox.path("tracyd.toml"), "access = 'group'").unwrap();
    service.signal("HUP");
    service.process.wait_for_stderr("reloaded");
    assert_eq!(
        service
            .sessions(0)
            .iter()
            .map(|session| &session["uid"])
            .collect::<Vec<_>>(),
        [0]
    );
}

#[test]
fn a_process_that_becomes_privileged_leaves_the_session() {
    let program = optimized("secretive.c").build();
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let program = sandbox.copy(&program);
    // The scratch directory may be mounted without setuid.
    service.shell("mkdir suid; mount -t tmpfs none suid; install -m 4755 secretive suid/setuid; install secretive suid/capable
        setcap cap_net_raw+p suid/capable");
    let profile = |file: &str, script: &str| {
        let session = service.record(FIRST_USER, "run", file, &["sh", "-c", script]);
        let profile = Profile::read(&tracyd(&sandbox), session.finish());
        assert!(
            session.stdout().contains("done") && session.stderr().contains("has left the session"),
            "{}",
            *session
        );
        profile
    };
    for (file, script) in [
        ("child", "suid/setuid; true"),
        ("same", "exec suid/setuid"),
        ("capabilities", "suid/capable"),
    ] {
        assert_eq!(
            profile(file, script).count(|stack| stack.has("main") && stack.thread != "sh"),
            0
        );
    }
    let undumpable = profile("undumpable", &format!("{} hide", text(&program)));
    assert!(undumpable.count(|stack| stack.has("open_work")) > few_samples(30));
    assert_eq!(undumpable.count(|stack| stack.has("secret_work")), 0);
}

#[test]
fn other_users_tasks_have_no_names() {
    let program = optimized("exec_to.c").build();
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let program = sandbox.copy(&program);
    service.shell("cp /usr/bin/yes rival");
    let _rival = service.spawn(
        SECOND_USER,
        "sh",
        &["-c", "exec taskset -c 0 ./rival >/dev/null"],
    );
    let recording = service
        .record(
            FIRST_USER,
            "run",
            "own",
            &["taskset", "-c", "0", text(&program)],
        )
        .finish();
    let replay = tracyd(&sandbox).replay(&recording);
    let seen = format!("{:?}", view_as(0, &replay.address.to_string()));
    assert!(seen.contains("other") && !seen.contains("rival"));
}

#[test]
fn a_source_file_that_the_user_cannot_read_is_not_served() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let files = ["open.c", "secret.c", "link.c"].map(|name| sandbox.path(name));
    fs::write(&files[0], "open text").unwrap();
    fs::write(&files[1], "secret text").unwrap();
    fs::set_permissions(&files[1], Permissions::from_mode(0o600)).unwrap();
    symlink(&files[1], &files[2]).unwrap();
    let function = |(index, file): (usize, &std::path::PathBuf)| {
        format!(
            "#line 1 {file:?}\nvoid f{index}(void) {{ for (volatile int i = 0; i < 30000000; i++); }}\n"
        )
    };
    let functions: String = files.iter().enumerate().map(function).collect();
    fs::write(
        sandbox.path("liar.c"),
        functions + "int getchar(void); int main(void) { f0(); f1(); f2(); getchar(); }",
    )
    .unwrap();
    sandbox
        .spawn("gcc", &["-g", "-o", "liar", "liar.c"])
        .success();
    let mut session = service.record(FIRST_USER, "run", "own", &["./liar"]);
    let viewer = as_user(FIRST_USER, || {
        StrictViewer::new(83).connect(session.address)
    })
    .finish_in_background();
    session.close_stdin();
    let model = viewer.join().unwrap();
    let served = files.each_ref().map(|file| {
        model
            .sources
            .get(text(file))
            .expect("the viewer asked")
            .is_some()
    });
    assert_eq!(served, [true, false, false]);
}

#[test]
fn a_reused_pid_is_not_the_process_that_was_meant() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let (first, pid) = service.spawn(0, "sleep", &["1000"]);
    let outer = fs::read_to_string(format!("/proc/{0}/task/{0}/children", first.pid())).unwrap();
    let handle = tracyd_sys::process::PidFd::open(outer.trim().parse().unwrap()).unwrap();
    handle.kill();
    first.wait();
    let script = format!(
        "echo $(({pid} - 1)) >/proc/sys/kernel/ns_last_pid; sleep 1000 & echo second $!; wait"
    );
    let (second, _) = service.spawn(0, "sh", &["-c", &script]);
    assert_eq!(second.wait_for_stdout("second "), pid);

    let mut socket = UnixStream::connect(sandbox.path("control.sock")).unwrap();
    let call = [std::io::IoSlice::new(
        b"{\"method\":\"Stacks\",\"parameters\":{},\"descriptors\":1}\0",
    )];
    let descriptors = [std::os::fd::AsFd::as_fd(&handle).as_raw_fd()];
    sendmsg::<()>(
        socket.as_raw_fd(),
        &call,
        &[ControlMessage::ScmRights(&descriptors)],
        MsgFlags::empty(),
        None,
    )
    .unwrap();
    let mut reply = String::new();
    socket.read_to_string(&mut reply).unwrap();
    assert!(
        reply.contains("Failed") && reply.contains("has exited"),
        "{reply}"
    );
}
