//! `attach --all`, and the rule for the same.

use std::collections::BTreeSet;

use serde_json::Value;
use tracyd_test_support::{Process, Sandbox, Service, few_samples, wait_for};

use crate::helpers::clients::replay;
use crate::helpers::profile::{BINARY, Profile, optimized, tracyd};
use crate::helpers::users::FIRST_USER;

fn samples_of(report: &Value, program: &str) -> u64 {
    let mut programs = report["groups"]["program"].as_array().unwrap().iter();
    programs
        .find(|it| it["name"] == program)
        .map_or(0, |it| it["samples"].as_u64().unwrap())
}

#[test]
fn attach_all_covers_present_and_future_processes_of_every_user() {
    let programs = [
        optimized("shares.c").build(),
        optimized("exec_to.c").build(),
    ];
    let sandbox = Sandbox::enter();
    programs.iter().for_each(|it| drop(sandbox.copy(it)));
    let service = Service::start(BINARY, &sandbox, "");
    let (present, _) = service.spawn(FIRST_USER, "./shares", &[]);
    present.wait_for_stdout("ready");
    let outsider = sandbox.spawn("sh", &["-c", "cp shares outsider; exec ./outsider"]);
    outsider.wait_for_stdout("ready");
    let refusal = service.tracyd(FIRST_USER, &["attach", "--all", "--no-output"]);
    assert!(
        !refusal.status.success() && refusal.stderr.contains("tracyd group"),
        "{refusal:?}"
    );

    let session = service.record(0, "attach", "all", &["--all"]);
    service.shell("for _ in 1 2 3 4 5; do ./exec_to; done; ./tracyd detach 1");
    let profile = Profile::read(&tracyd(&sandbox), session.finish());
    for (program, function) in [("shares", "sixty"), ("exec_to", "after_exec")] {
        let whole = profile.count(|it| it.thread == program && it.has("main") && it.has(function));
        assert!(whole >= few_samples(20), "{program}: {:#?}", profile.stacks);
    }
    assert_eq!(samples_of(&profile.report, "outsider"), 0);
    assert!(replay(&tracyd(&sandbox), &session.recording).counts.samples > 0);
}

#[test]
fn a_rule_records_the_host_and_keeps_the_services_memory_out_of_it() {
    let program = optimized("shares.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    let service = Service::start(
        BINARY,
        &sandbox,
        "[[rule]]\nall = true\nprofile = true\nrate = 100",
    );
    let session = wait_for("the rule's session", || service.sessions(0).pop());
    assert!(service.sessions(FIRST_USER).is_empty());
    let (_program, _) = service.spawn(FIRST_USER, "./shares", &[]);
    let id = session["id"].to_string();
    assert!(
        !service
            .tracyd(FIRST_USER, &["save", &id, "-o", "stolen"])
            .status
            .success()
    );
    let profile = wait_for("samples of the program", || {
        Process::spawn(
            service
                .command(0, &service.binary)
                .args(["save", &id, "-o", "saved"]),
        )
        .success();
        let profile = Profile::read(&tracyd(&sandbox), sandbox.path("saved"));
        (profile.count(|it| it.has("sixty") && it.has("main")) >= few_samples(50))
            .then_some(profile)
    });
    assert_eq!(profile.report["counts"]["wakeups"], 0);
    // The command `save` is no part of the service, and may have samples.
    let is_service = |frame: &String| {
        let modules = ["tracyd_service::", "tracyd_capture::", "tracyd::worker::"];
        modules.iter().any(|it| frame.contains(it))
    };
    assert_eq!(profile.count(|it| it.frames.iter().any(is_service)), 0);
    let waits = tracyd(&sandbox).output(&["report", "--off-cpu", "saved"]);
    assert!(
        !waits.status.success() && waits.stderr.contains("switches"),
        "{waits:?}"
    );
    let last = service.json(0, &["report", "--last", "300ms", "saved"]);
    assert!(samples_of(&last, "shares") < samples_of(&profile.report, "shares"));
}

#[test]
fn hundreds_of_binaries_have_names_within_a_small_limit_on_descriptors() {
    let program = optimized("crowd.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    // It all runs in a pid namespace, without a service.
    let script = r#"for name in $(seq 400); do cp crowd member$name; done
        prlimit --nofile=300 "$0" attach --all --no-switches -o all 2>log & tracyd=$!
        until grep -qs 'viewers can connect' log; do sleep 0.1; done
        for name in $(seq 400); do ./member$name 8 100000 | head -n 1 & sleep 0.01; done >ready
        until [ $(wc -l <ready) = 400 ]; do sleep 0.1; done
        kill -TERM $tracyd; wait $tracyd; cat log"#;
    let args = [
        "--pid",
        "--mount-proc",
        "--kill-child",
        "sh",
        "-ec",
        script,
        BINARY,
    ];
    let log = sandbox.spawn("unshare", &args).success().stdout;
    let stacks = tracyd(&sandbox).folded(&sandbox.path("all"));
    let named = stacks.iter().filter(|it| it.has("main") && it.has("serve"));
    let members = BTreeSet::from_iter(named.map(|it| &it.thread));
    assert!(
        members.len() >= 390 && !log.contains("descriptors"),
        "{}: {log}",
        members.len()
    );
}

#[test]
fn a_rule_covers_the_start_of_its_program() {
    let program = optimized("exec_to.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    // The first run starts the session, and the second joins it. Each takes 200 ms.
    let samples_of_two_runs = || {
        let rule = "[[rule]]\nname = 'exec_to'\nprofile = true\nrate = 1000";
        let service = Service::start(BINARY, &sandbox, rule);
        let [first, both] = [(); 2].map(|()| {
            service.shell("./exec_to; sleep 0.5");
            let Some(session) = service.sessions(0).pop() else {
                return 0;
            };
            service.tracyd(0, &["save", &session["id"].to_string(), "-o", "saved"]);
            let profile = Profile::read(&tracyd(&sandbox), sandbox.path("saved"));
            profile.count(|it| it.has("after_exec") && it.has("main"))
        });
        println!("{first} samples in one run, and {both} in two");
        first >= 170 && both >= first + 170
    };
    // Other tests may keep the service from a CPU. A wait for the verifier would show in every try.
    assert!((0..8).any(|_| samples_of_two_runs()));
}
