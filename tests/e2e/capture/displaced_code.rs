//! Code that is not a plain ELF file at a plain path has its names and its callers.

use std::path::{Path, PathBuf};

use tracyd_test_support::{
    FoldedStack, Process, Sandbox, Service, Session, few_samples, is_in_guest, past_the_start,
};

use crate::helpers::profile::{BINARY, Profile, optimized, passes_through, start, text, tracyd};
use crate::helpers::unwinding::run;
use crate::helpers::users::FIRST_USER;

/// The ways of `displaced.c` that leave the code as it is.
const WAYS: [&str; 6] = [
    "copy",
    "copy-to-file",
    "move",
    "memfd",
    "archive",
    "appended",
];

/// A file in memory can be opened only while its program runs.
fn program() -> PathBuf {
    let spin = format!("-DSPIN_MS={}", 300 * past_the_start(1));
    optimized("displaced.c").flags(&[&spin]).build()
}

fn attach(sandbox: &Sandbox, program: &Path, way: &str) -> Profile {
    let (tracyd, process) = (tracyd(sandbox), start(sandbox, program, &[way, "serve"]));
    let session = tracyd.attach(&[], &[process.pid()]);
    spin_once(&process, way);
    session.interrupt();
    Profile::read(&tracyd, session.finish())
}

fn spin_once(process: &Process, round: &str) {
    process.send_line(round);
    process.wait_for_stdout(&format!("done {round}"));
}

/// Leaves out the program's start and end, which take much of a run in a guest. Samples are also lost
/// there while the first files are opened.
fn share_of_run(profile: &Profile, matches: impl Fn(&FoldedStack) -> bool) -> f64 {
    let is_edge = |frame: &String| {
        frame == "displace"
            || (frame == "[unknown]" && is_in_guest())
            || ["[no user", "ld-linux", "_dl_"]
                .iter()
                .any(|it| frame.starts_with(it))
    };
    let in_run = profile.count(|it| matches(it) || !it.frames.iter().any(is_edge));
    profile.count(matches) as f64 / in_run as f64
}

/// Code that was moved is found only after its first sample.
#[track_caller]
fn assert_named(profile: &Profile, case: &str) {
    let is_right = |it: &FoldedStack| passes_through(it, &["_start", "main", "drive", "hot"]);
    assert!(
        profile.count(is_right) > few_samples(20) && share_of_run(profile, is_right) > 0.9,
        "{case}: {:?}",
        profile.stacks
    );
}

#[test]
fn code_that_is_copied_moved_or_embedded_keeps_its_names() {
    let (program, sandbox) = (program(), Sandbox::enter());
    for way in WAYS {
        assert_named(&run(&sandbox, text(&program), &[way]), way);
        assert_named(&attach(&sandbox, &program, way), way);
    }
}

#[test]
fn an_ordinary_user_gets_those_names_from_the_service() {
    let (program, sandbox) = (program(), Sandbox::enter());
    let (program, service) = (sandbox.copy(&program), Service::start(BINARY, &sandbox, ""));
    for way in WAYS {
        let session = service.record(FIRST_USER, "run", way, &[text(&program), way]);
        assert_named(&Profile::read(&tracyd(&sandbox), session.finish()), way);
    }
}

#[test]
fn other_code_in_the_place_of_a_function_does_not_get_its_name() {
    let (program, sandbox) = (program(), Sandbox::enter());
    let ran = run(&sandbox, text(&program), &["other"]);
    for profile in [ran, attach(&sandbox, &program, "other")] {
        let is_anonymous =
            |it: &FoldedStack| it.frames.iter().any(|it| it.starts_with("[anonymous]"));
        assert!(
            share_of_run(&profile, is_anonymous) > 0.9,
            "{:?}",
            profile.stacks
        );
        assert_eq!(profile.count(|it| it.has("hot")), 0);
    }
}

#[test]
fn a_crash_right_after_the_copy_is_named() {
    let (program, sandbox) = (program(), Sandbox::enter());
    let output = tracyd(&sandbox).output(&["run", "-o", "out", text(&program), "crash"]);
    assert!(output.stderr.contains(" hot at "), "{}", output.stderr);
}

#[test]
fn code_in_a_file_of_no_known_format_goes_by_that_file() {
    let (program, sandbox) = (program(), Sandbox::enter());
    let profile = run(&sandbox, text(&program), &["raw"]);
    let in_file = |it: &FoldedStack| it.frames.iter().any(|it| it.starts_with("raw.bin+0x10"));
    assert!(
        share_of_run(&profile, in_file) > 0.9,
        "{:?}",
        profile.stacks
    );
}

#[test]
fn a_program_on_its_users_fuse_mount_is_named_for_that_user_and_for_root() {
    let (program, sandbox) = (program(), Sandbox::enter());
    sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, "[[rule]]\ncrashes = true");
    service.shell(
        "objcopy --only-keep-debug displaced displaced.debug; strip -o stripped displaced
        objcopy --add-gnu-debuglink=displaced.debug stripped
        mkdir mnt; mksquashfs displaced displaced.debug stripped app -quiet -all-root",
    );
    // This does what fusermount does for a user.
    let serve = format!(
        "exec 7<>/dev/fuse
        mount -i -t fuse -o fd=7,rootmode=40000,user_id={0},group_id={0} app mnt
        echo mounted
        exec setpriv --reuid {0} --regid {0} --clear-groups squashfuse -f app /dev/fd/7",
        FIRST_USER
    );
    let (server, _) = service.spawn(0, "sh", &["-ec", &serve]);
    server.wait_for_stdout("mounted");
    let (process, pid) = service.spawn(FIRST_USER, "mnt/displaced", &["copy", "serve"]);
    process.wait_for_stdout("ready");
    let listing = Process::spawn(service.command(0, "ls").arg("mnt")).wait();
    assert!(listing.stderr.contains("Permission denied"));

    let check = |recording, case| assert_named(&Profile::read(&tracyd(&sandbox), recording), case);
    for (user, name, number) in [(FIRST_USER, "own", "1"), (0, "root", "2")] {
        let session = service.record(user, "attach", name, &[&pid]);
        spin_once(&process, name);
        assert!(service.tracyd(user, &["detach", number]).status.success());
        check(session.finish(), name);
    }
    // Under sudo and without the service, even a debug file on the mount is found.
    let mut sudo = service.command(0, &service.binary);
    sudo.env("TRACYD_SOCKET", sandbox.path("none"));
    sudo.envs(["SUDO_UID", "SUDO_GID"].map(|it| (it, FIRST_USER.to_string())));
    sudo.args(["run", "-o", "sudo", "mnt/stripped", "copy"]);
    check(
        Session::start(&mut sudo, sandbox.path("sudo")).finish(),
        "sudo",
    );
    service.shell(&format!("kill -SEGV {pid}"));
    let crashes = service.crashes(0, 1);
    assert!(
        crashes[0].to_string().contains("displaced.c"),
        "{crashes:?}"
    );
}
