//! What the commands do with their input, their files and their signals.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;

use nix::sys::signal::Signal;
use tracyd_test_support::{Process, Sandbox, wait_for};

use crate::helpers::profile::{BINARY, Profile, optimized, start, text, tracyd};
use crate::helpers::refusals::assert_refused;
use crate::helpers::users::NOBODY;

#[test]
fn bad_input_gets_one_message_and_destroys_nothing() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    fs::write(sandbox.path("old"), "precious").unwrap();
    let _taken = TcpListener::bind("127.0.0.1:9000").unwrap();
    let cases: [(&[&str], &[&str]); 12] = [
        (
            &["attach", "-o", "old", "4194303"],
            &["no process 4194303", "ps -e"],
        ),
        (
            &["attach", "-o", "old", "--name", "no-such-name"],
            &["no process is named"],
        ),
        (
            &["attach", "--unit", "no-such-unit"],
            &["no-such-unit.service", "systemctl"],
        ),
        (&["attach", "--cgroup", "/no/such"], &["no cgroup"]),
        (
            &["run", "-o", "old", "--", "no-such-command"],
            &["no-such-command", "full path"],
        ),
        (&["run", "--", "no-such-command"], &["no-such-command"]),
        (
            &["run", "-o", "old", "--", "./old"],
            &["Permission denied", "execute"],
        ),
        (
            &[
                "run",
                "-o",
                "old",
                "--listen",
                "127.0.0.1:9000",
                "--",
                "touch",
                "ran",
            ],
            &["9000 is taken", "--listen"],
        ),
        (
            &["run", "-o", "missing/new", "--", "touch", "ran"],
            &["missing/new", "-o"],
        ),
        (&["report", "--json", "old"], &["old", "recording"]),
        (&["replay", "missing"], &["missing", "No such file"]),
        (
            &["export", "--format", "folded", "-o", "old", "."],
            &["no regular file"],
        ),
    ];
    for (args, words) in cases {
        assert_refused(&tracyd.output(args), words);
    }
    assert_eq!(fs::read_to_string(sandbox.path("old")).unwrap(), "precious");
    assert_eq!(fs::read_dir(sandbox.dir()).unwrap().count(), 1);
}

#[test]
fn missing_privilege_is_named() {
    let sandbox = Sandbox::enter();
    let (binary, pid) = (
        sandbox.copy(BINARY.as_ref()),
        std::process::id().to_string(),
    );
    for verb in ["attach", "stacks"] {
        let mut command = sandbox.command(&binary);
        command.args([verb, &pid]).uid(NOBODY).gid(NOBODY);
        let output = Process::spawn(&mut command).wait();
        assert_refused(&output, &["not permitted", "sudo"]);
    }
}

#[test]
fn run_leaves_input_output_and_status_to_the_program() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&[], "sh", &["-c", "read line; echo got $line; exit 7"]);
    session.send_line("this");
    let output = session.wait();
    assert_eq!(
        (output.status.code(), &*output.stdout),
        (Some(7), "got this\n")
    );
    let killed = tracyd.run(&[], "sh", &["-c", "kill -TERM $$"]).wait();
    assert_eq!(killed.status.code(), Some(128 + 15));
}

#[test]
fn defaults_step_aside() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    fs::write(sandbox.path("true.tracyd"), "precious").unwrap();
    let _taken = TcpListener::bind("0.0.0.0:8086").unwrap();
    let output = tracyd.output(&["run", "true"]);
    assert!(
        output.stderr.contains("8086 is taken") && output.stderr.contains("127.0.0.1:8087"),
        "{output:?}"
    );
    assert_eq!(
        fs::read_to_string(sandbox.path("true.tracyd")).unwrap(),
        "precious"
    );
    assert_eq!(
        tracyd.report(&sandbox.path("true-2.tracyd"))["threads"][0]["name"],
        "true"
    );

    let exposed = tracyd.output(&["run", "--no-output", "--listen", "0.0.0.0:9000", "true"]);
    assert!(
        exposed.stderr.contains("anyone who can reach 0.0.0.0:9000"),
        "{exposed:?}"
    );
    assert_eq!(fs::read_dir(sandbox.dir()).unwrap().count(), 2);
}

#[test]
fn under_sudo_the_program_and_the_file_are_the_users() {
    let sandbox = Sandbox::enter();
    let mut command = tracyd(&sandbox).command(&[
        "run",
        "--",
        "grep",
        "-E",
        "^(Uid|Gid|Groups|CapEff)",
        "/proc/self/status",
    ]);
    let output =
        Process::spawn(command.env("SUDO_UID", "65534").env("SUDO_GID", "65534")).success();
    let numbers = output
        .stdout
        .split_whitespace()
        .filter(|word| !word.ends_with(':'));
    assert_eq!(
        numbers.collect::<Vec<_>>(),
        [vec!["65534"; 9], vec!["0000000000000000"]].concat()
    );
    assert_eq!(
        fs::metadata(sandbox.path("grep.tracyd")).unwrap().uid(),
        NOBODY
    );
}

#[test]
fn under_sudo_a_link_in_place_of_the_output_reaches_no_file_of_roots() {
    let sandbox = Sandbox::enter();
    fs::write(sandbox.path("roots"), "kept").unwrap();
    std::os::unix::fs::symlink("roots", sandbox.path("link")).unwrap();
    let sudo = |line: &str| {
        let mut command = tracyd(&sandbox).command(&Vec::from_iter(line.split(' ')));
        Process::spawn(command.env("SUDO_UID", "65534").env("SUDO_GID", "65534")).wait()
    };
    assert!(sudo("run -o own true").status.success());
    for line in ["run -o link true", "export own --format pprof -o link"] {
        assert_refused(&sudo(line), &["link", "Permission denied"]);
    }
    assert_eq!(fs::read(sandbox.path("roots")).unwrap(), b"kept");
    assert!(sudo("run -o roots true").status.success());
}

#[test]
fn ctrl_c_leaves_a_whole_recording() {
    let program = optimized("shares.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&[], program, &[]);
    wait_for("samples in the file", || {
        (tracyd.report(&session.recording)["samples"]["total"].as_u64() > Some(100)).then_some(())
    });
    session.interrupt();
    assert_eq!(
        session.wait().status.code(),
        Some(128 + Signal::SIGINT as i32)
    );
    assert_eq!(
        tracyd
            .output(&["report", "--json", text(&session.recording)])
            .stderr,
        ""
    );
    let profile = Profile::read(&tracyd, session.recording.clone());
    assert!(profile.share(|stack| stack.has("descend")) > 0.9);
}

#[test]
fn attach_by_name_ends_at_its_duration() {
    let program = optimized("shares.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let name = format!("a-long-and-unique-name-{}", std::process::id());
    fs::rename(sandbox.copy(&program), sandbox.path(&name)).unwrap();
    let twins = [(); 2].map(|()| start(&sandbox, &sandbox.path(&name), &[]));
    Process::spawn(&mut tracyd.command(&["attach", "--name", &name, "-d", "300ms"])).success();
    let report = tracyd.report(&sandbox.path(&format!("{name}.tracyd")));
    let mut pids: Vec<_> = report["threads"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["pid"].as_u64().unwrap() as u32)
        .collect();
    let mut expected = twins.each_ref().map(Process::pid);
    pids.sort();
    expected.sort();
    assert_eq!(pids, expected);
    assert!(twins.iter().all(Process::is_running));
}
