//! A file system unmounts as soon as its programs have gone, and their names stay.

use tracyd_test_support::{Sandbox, Service, StrictViewer, past_the_start, wait_for};

use crate::helpers::profile::{BINARY, Profile, optimized, text, tracyd};
use crate::helpers::users::FIRST_USER;

/// Each test has a mount namespace of its own.
const MOUNT: &str = "mkdir -p disk; mount -t tmpfs none disk";

/// The program spins in `hot` until its input ends.
const RUN: &str = "sleep 1 | disk/listed";

fn sandbox_with(flags: &[&str]) -> Sandbox {
    let program = optimized("listed.c").flags(flags).build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    sandbox
}

/// Runs a script under `tracyd run`, which has to name `function`.
fn assert_named(sandbox: &Sandbox, script: &str, function: &str) {
    let tracyd = tracyd(sandbox);
    let session = tracyd.run(&[], "unshare", &["--mount", "sh", "-ec", script]);
    let profile = Profile::read(&tracyd, session.finish());
    assert!(profile.count(|it| it.has(function)) > 20, "{script}");
}

#[test]
fn a_program_and_its_debug_file_keep_no_mount_busy() {
    let split = "objcopy --only-keep-debug listed disk/listed.debug; strip -o disk/listed listed";
    for install in ["cp listed disk", split] {
        let script = format!("{MOUNT}; {install}; {RUN}; umount disk");
        assert_named(&sandbox_with(&["-Wl,--build-id"]), &script, "hot");
    }
}

#[test]
fn a_chroot_keeps_no_mount_busy() {
    let sandbox = sandbox_with(&["-static", "-Wl,--build-id=0xabcdef12"]);
    let install = "install -D listed disk/usr/lib/debug/.build-id/ab/cdef12.debug
        strip -o disk/listed listed";
    let script = format!("{MOUNT}; {install}; chroot disk /listed; umount disk");
    let shell = sandbox.spawn("unshare", &["--mount", "sh", "-ec", &script]);
    let parent = shell.pid().to_string();
    wait_for("the program", || {
        let found = sandbox.spawn("pgrep", &["-xP", &parent, "listed"]).wait();
        found.status.success().then_some(())
    });
    let session = tracyd(&sandbox).attach(&[], &[shell.pid()]);
    let mut viewer = StrictViewer::new(83).connect(session.address);
    viewer.read_until(|model| model.samples().any(|it| it.stack.mentions("hot")));
    shell.send_line("");
    shell.success();
    viewer.finish();
    session.finish();
}

#[test]
fn another_file_with_the_inode_of_an_unmounted_one_gets_its_own_names() {
    let round = |name| {
        format!("{MOUNT}; objcopy --redefine-sym hot={name} listed disk/listed; {RUN}; umount disk")
    };
    let script = [round("one"), round("two")].join("; ");
    assert_named(&sandbox_with(&["-g0"]), &script, "two");
}

#[test]
fn a_file_that_is_too_large_to_copy_is_closed_soon() {
    let seconds = past_the_start(5);
    let unmount = format!("timeout {seconds} sh -c 'until umount disk; do sleep 0.05; done'");
    let script = format!("{MOUNT}; cp listed disk; truncate -s 65M disk/listed; {RUN}; {unmount}");
    assert_named(&sandbox_with(&[]), &script, "hot");
}

#[test]
fn a_copy_keeps_the_symbol_view_and_its_checks() {
    let sandbox = sandbox_with(&[]);
    for (date, is_current) in [("now", true), ("@1", false)] {
        let install = format!("cp listed disk; touch -d {date} disk/listed");
        let script = format!("{MOUNT}; {install}; {RUN}; umount disk");
        let (tracyd, args) = (tracyd(&sandbox), ["--mount", "sh", "-ec", &script]);
        let recording = tracyd.run(&["--embed-source"], "unshare", &args).finish();
        let replay = tracyd.replay(&recording);
        let model = StrictViewer::new(83).connect(replay.address).finish();
        let source = &model.sources[text(optimized("listed.c").source())];
        assert_eq!(source.is_some(), is_current);
    }
}

#[test]
fn the_service_keeps_no_mount_busy() {
    let sandbox = sandbox_with(&[]);
    let service = Service::start(BINARY, &sandbox, "[[rule]]\ncrashes = true");
    service.shell(&format!("{MOUNT}; cp listed disk"));
    let script = format!("{RUN}; echo gone; read line");
    let session = service.record(FIRST_USER, "run", "own", &["sh", "-c", &script]);
    session.wait_for_stdout("gone");
    // The crash monitor opens the files of a program that lasts.
    let lasting = "ulimit -c 0; mkfifo input; disk/listed <>input & sleep 2.5
        kill -SEGV $!; wait; umount disk";
    service.shell(lasting);
    session.send_line("");
    let profile = Profile::read(&tracyd(&sandbox), session.finish());
    assert!(profile.count(|it| it.has("hot")) > 20);
    let crashes = service.crashes(0, 1);
    assert!(crashes[0].to_string().contains("only_calls"), "{crashes:?}");
}
