//! What the service does unasked: crashes, flight recorders and triggers.

use std::fs;
use std::time::Duration;

use serde_json::Value;
use tracyd_test_support::{Program, Sandbox, Service, StockClient, wait_for};

use crate::helpers::profile::{BINARY, Profile, optimized, tracyd};
use crate::helpers::users::{FIRST_USER, SECOND_USER};

const ALL_CRASHES: &str = "[[rule]]\ncrashes = true\n";

fn has_function(thread: &Value, function: &str) -> bool {
    thread["frames"]
        .as_array()
        .unwrap()
        .iter()
        .any(|frame| frame["function"] == function)
}

#[test]
fn a_crash_is_kept_for_its_owner_across_a_restart() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    let program = sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, ALL_CRASHES);
    service.shell("yes | head -n 1; sleep 9 & kill $!; sleep 9 & kill -KILL $!; wait");
    let (crasher, pid) = service.spawn(FIRST_USER, &program, &["null", "20"]);
    crasher.wait();
    let crashes = service.crashes(0, 1);
    let [crash] = &crashes[..] else {
        panic!("{crashes:?}")
    };
    assert_eq!(
        (crash["pid"].to_string(), &crash["signal"], &crash["exe"]),
        (pid, &"SIGSEGV".into(), &program.to_str().into())
    );
    let threads = crash["threads"].as_array().unwrap();
    assert!(has_function(&threads[0], "write_to_null"));
    assert_eq!(
        threads
            .iter()
            .filter(|thread| has_function(thread, "bystander"))
            .count(),
        19
    );
    let (id, recording) = (
        crash["id"].as_str().unwrap(),
        crash["recording"].as_str().unwrap(),
    );
    service
        .process
        .wait_for_stderr(&format!("tracyd crashes {id}"));

    service.signal("TERM");
    service.process.wait_for_stdout("status ");
    let service = Service::start(BINARY, &sandbox, "");
    assert!(service.tracyd(FIRST_USER, &["crashes"]).stdout.contains(id));
    let shown = service.tracyd(FIRST_USER, &["crashes", id]).stdout;
    assert!(
        shown.contains("write_to_null") && shown.contains(recording),
        "{shown}"
    );
    let replayed = service.json(FIRST_USER, &["report", recording]);
    assert_eq!(replayed["crashes"][0]["threads"], crash["threads"]);
    assert!(
        !replayed.to_string().contains("sleep"),
        "it holds no other process"
    );
    assert_eq!(
        service.json(SECOND_USER, &["crashes"]),
        Value::Array(Vec::new())
    );
    assert!(
        !service
            .tracyd(SECOND_USER, &["crashes", id])
            .status
            .success()
    );
    assert!(
        service
            .tracyd(SECOND_USER, &["report", recording])
            .stderr
            .contains("Permission denied")
    );
}

#[test]
fn a_look_alike_gets_no_names_from_a_file_that_its_user_cannot_read() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, ALL_CRASHES);
    // Both files are the first of a new tmpfs. The crash monitor looks only when the second has gone.
    service.shell(
        r#"mkdir bin; mount -t tmpfs none bin; install -m 600 crash bin/crash
        monitor=$(pgrep -f 'tracyd worke[r]'); kill -STOP $monitor
        unshare --mount sh -ec "mount -t tmpfs none bin; strip -o stripped crash; cp stripped bin/crash
            [ \$(stat -c %i bin/crash) = $(stat -c %i bin/crash) ]; ulimit -c 0
            setpriv --reuid 60001 --regid 60001 --clear-groups bin/crash null || :"
        kill -CONT $monitor"#,
    );
    let crash = &service.crashes(FIRST_USER, 1)[0];
    assert!(!crash.to_string().contains("write_to_null"), "{crash}");
}

#[test]
fn a_look_alike_in_another_btrfs_subvolume_gets_no_names() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, ALL_CRASHES);
    // Each file is the first of its subvolume.
    service.shell(
        r#"truncate -s 128M image; mkfs.btrfs -q image; mkdir disk; mount -o loop image disk; cd disk
        for name in secret fake own; do btrfs subvolume create $name; done
        strip -o ../stripped ../crash; install ../stripped fake/crash
        install -m 700 ../crash secret/crash; install -m 700 -o 60001 ../crash own/crash
        [ $(stat -c %i secret/crash) = $(stat -c %i fake/crash) ]"#,
    );
    // The crash monitor looks only when the process has gone.
    let names_after = |count: usize, setup: &str, program: &str| {
        service.shell(&format!(
            "monitor=$(pgrep -f 'tracyd worke[r]'); kill -STOP $monitor; ulimit -c 0
            unshare --mount sh -ec '{setup}
                exec setpriv --reuid 60001 --regid 60001 --clear-groups env {program} null' || :
            kill -CONT $monitor"
        ));
        let crashes = service.crashes(FIRST_USER, count);
        let is_named = |crash: &&Value| crash.to_string().contains("write_to_null");
        crashes.iter().filter(is_named).count()
    };
    let disguise = "mount --bind disk/fake disk/secret";
    assert_eq!(names_after(1, disguise, "disk/secret/crash"), 0);

    let _roots = service.spawn(0, "disk/secret/crash", &["wait"]);
    // This crash puts the real file into the crash monitor's cache.
    service.shell("ulimit -c 0; disk/secret/crash null || :");
    let of_all = Value::from(service.crashes(0, 2)).to_string();
    assert!(of_all.contains("write_to_null"), "{of_all}");
    assert_eq!(names_after(2, disguise, "disk/secret/crash"), 0);
    assert_eq!(names_after(3, ":", "disk/own/crash"), 1);
}

#[test]
fn a_program_that_was_replaced_or_is_private_keeps_its_names_and_its_secrets() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    let service = Service::start(
        BINARY,
        &sandbox,
        &format!("{ALL_CRASHES}signals = ['TERM']"),
    );
    service.shell("mkdir -m 700 home; cp crash home/; chown -R 60001 home; install -m 711 crash unreadable; cp crash upgraded");
    service.spawn(FIRST_USER, "home/crash", &["null"]).0.wait();
    service.crashes(0, 1);
    service
        .spawn(FIRST_USER, "./unreadable", &["null"])
        .0
        .wait();
    let (old, pid) = service.spawn(FIRST_USER, "./upgraded", &["wait"]);
    old.wait_for_stdout("ready");
    let is_held = || {
        service
            .shell("ls -l /proc/*/fd/ 2>/dev/null || true")
            .contains("upgraded")
    };
    // The idle crash monitor opens a new process's files after a second or two. Before that, it may
    // hold one of them for the program that the process ran first.
    std::thread::sleep(Duration::from_secs(4));
    wait_for("the crash monitor to open the program", || {
        (is_held() && is_held()).then_some(())
    });
    service.shell(&format!("rm upgraded; cp /bin/true upgraded; kill {pid}"));
    old.wait();
    service.crashes(0, 3);
    service.shell("setpriv --reuid 60001 --regid 60077 --clear-groups ./crash null || true");
    let crashes = service.crashes(0, 4);
    assert_eq!(crashes[2]["killer"]["name"], "");
    assert!(
        crashes
            .iter()
            .all(|crash| has_function(&crash["threads"][0], "main")),
        "{crashes:?}"
    );
    assert_eq!(
        crashes
            .iter()
            .map(|crash| &crash["uid"])
            .collect::<Vec<_>>(),
        [FIRST_USER, 0, FIRST_USER, 0]
    );
    wait_for("the crash monitor to let go of it", || {
        (!is_held()).then_some(())
    });
}

#[test]
fn a_crash_loop_is_counted_and_hides_no_other_crash() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, ALL_CRASHES);
    service.shell("ulimit -c 0; cp crash other; for n in $(seq 40); do ./crash null || true; done; ./other abort || true");
    let logged = || service.process.stderr().matches("(pid ").count();
    let deaths = |crash: &Value| 1 + crash["repeats"].as_u64().unwrap();
    let counted = |all: &[Value]| all.iter().map(deaths).sum::<u64>();
    let crashes = wait_for("every crash", || {
        Some(service.crashes(0, 1)).filter(|all| counted(all) >= 41 && logged() >= 41)
    });
    assert_eq!((counted(&crashes), logged()), (41, 41));
    assert!(crashes.len() < 20 && crashes.iter().any(|it| it["signal"] == "SIGABRT"));
}

#[test]
fn a_rule_profiles_each_start_and_gives_a_crash_its_history() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    let program = sandbox.copy(&program);
    let service = Service::start(
        BINARY,
        &sandbox,
        "[[rule]]\nname = 'crash'\nprofile = true\ncrashes = true\nrate = 1000",
    );
    let (first, pid) = service.spawn(FIRST_USER, &program, &["wait"]);
    wait_for("the rule's session", || service.sessions(FIRST_USER).pop());
    service.shell(&format!("kill {pid}"));
    first.wait();
    service
        .spawn(FIRST_USER, &program, &["null", "1", "1"])
        .0
        .wait();
    let recording = service.crashes(FIRST_USER, 1)[0]["recording"]
        .as_str()
        .unwrap()
        .to_owned();
    wait_for("the crash's history", || {
        let profile = Profile::read(&tracyd(&sandbox), recording.clone().into());
        (profile.count(|stack| stack.has("warm_up")) > 100).then_some(())
    });
    assert_eq!(service.sessions(0).len(), 1);
    assert!(service.sessions(SECOND_USER).is_empty());
}

/// A second slow frame comes within the cool-down.
fn assert_one_small_recording(frames: u32, save_when: &str) {
    let program = Program::new("slow_frame.cpp")
        .client(StockClient::latest())
        .build();
    let sandbox = Sandbox::enter();
    let program = sandbox.copy(&program);
    let rule = format!(
        "[[rule]]\nexe = '*/slow_frame'\nprofile = true\nclient = 'on'\nsave_when = {save_when}"
    );
    let service = Service::start(BINARY, &sandbox, &rule);
    let (game, _) = service.spawn(
        FIRST_USER,
        &program,
        &[frames, frames - 250, frames - 80]
            .map(|it| it.to_string())
            .each_ref()
            .map(String::as_str),
    );
    assert!(game.wait_within(Duration::from_secs(600)).status.success());
    service.process.wait_for_stderr("; saved ");
    let saved = service.json(FIRST_USER, &["status"])["saved"]
        .as_array()
        .unwrap()
        .clone();
    assert_eq!(saved.len(), 1);
    let path = saved[0]["recording"].as_str().unwrap();
    let report = service.json(FIRST_USER, &["report", path]);
    assert_eq!(
        (&report["zones"][0]["name"], &report["zones"][0]["count"]),
        (&"hitch".into(), &1.into()),
        "{saved:?}"
    );
    let switches = report["threads"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == "slow_frame" || it["name"] == "Main thread")
        .unwrap()["switches"]
        .as_u64();
    assert!(
        switches > Some(20) && report["counts"]["frames"].as_u64() < Some(450),
        "{report}"
    );
    assert!(fs::metadata(path).unwrap().len() < 1 << 20);
}

#[test]
fn a_slow_zone_is_saved_unasked() {
    assert_one_small_recording(600, "{ zone_over = { name = 'hitch', time = '50ms' } }");
}

#[test]
fn a_slow_frame_is_saved_unasked() {
    assert_one_small_recording(400, "{ frame_over = '800ms' }");
}

#[test]
#[ignore = "long: minutes of frames"]
fn one_slow_frame_among_minutes_is_saved_unasked() {
    assert_one_small_recording(8000, "{ frame_over = '800ms' }");
}

#[test]
fn a_bad_configuration_leaves_the_old_one_in_force() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, "");
    assert_eq!(service.json(0, &["status"])["watching"], false);
    let reload = |config: &str, logged: &str| {
        fs::write(sandbox.path("tracyd.toml"), config).unwrap();
        service.signal("HUP");
        service.process.wait_for_stderr(logged)
    };
    reload("[[rule]]\nname = 'crash'\ncrashes = true", "reloaded");
    assert!(
        reload("[[rule]]\n\ncrashs = true", "line 3, `crashs`")
            .ends_with("the old configuration stays in force")
    );
    assert!(
        !service
            .tracyd(0, &["serve", "--check", "--config", "tracyd.toml"])
            .status
            .success()
    );
    service.shell("ulimit -c 0; cp crash unmatched; ./unmatched null || ./crash abort || true");
    assert_eq!(service.crashes(0, 1)[0]["signal"], "SIGABRT");
}
