//! Profiles over OTLP, read with the protocol's own generated package.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;
use tracyd_test_support::{Process, Sandbox, Service, wait_for};

use crate::helpers::memory::{LEAK_BYTES, assert_near};
use crate::helpers::otlp::{
    EXPORT, METRICS, backend, decoded, frame, metric, profiles, requests, samples, sum,
};
use crate::helpers::profile::{BINARY, optimized, text, tracyd};
use crate::helpers::users::FIRST_USER;

const SHARES: &str =
    "[[rule]]\nname = 'shares'\nprofile = true\nrate = 1000\nswitches = false\ngrowth = false\n";
const SECRET: &str = "hunter2-of-the-backend";

fn with_shares() -> Sandbox {
    let (program, sandbox) = (optimized("shares.c").build(), Sandbox::enter());
    sandbox.copy(&program);
    sandbox
}

fn outcome(sandbox: &Sandbox, name: &str) -> u64 {
    metric(
        sandbox,
        &format!("otlp_profiles_total{{outcome=\"{name}\"}}"),
    )
}

fn ids(request: &Value) -> Vec<&str> {
    request["profiles"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["id"].as_str().unwrap())
        .collect()
}

#[test]
fn an_exported_file_has_the_reports_time_with_names_lines_and_build_ids() {
    let program = optimized("three_jobs.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let recording = tracyd.run(&[], &program, &["100", "100"]).finish();
    Process::spawn(&mut tracyd.command(&[
        "export",
        "--format",
        "otlp",
        "-o",
        "it",
        text(&recording),
    ]))
    .success();
    let (report, request) = (tracyd.report(&recording), [decoded(&sandbox, "it")]);
    let [profile] = Vec::from_iter(profiles(&request, "cpu"))[..] else {
        panic!("{request:?}")
    };
    assert_eq!(
        sum(samples(profile)),
        report["groups"]["program"][0]["cpu_ns"]
    );
    assert_eq!(
        [&profile["process.pid"], &profile["start_ns"]],
        [
            &report["session"]["pid"],
            &report["session"]["start_unix_ns"]
        ]
    );
    assert_eq!(
        [&profile["service.name"], &profile["unit"]],
        ["three_jobs", "nanoseconds"]
    );
    let physics = samples(profile)
        .iter()
        .find_map(|it| frame(it, "physics"))
        .unwrap();
    let source = fs::read_to_string(physics["file"].as_str().unwrap()).unwrap();
    assert!(
        source
            .lines()
            .nth(physics["line"].as_u64().unwrap() as usize - 1)
            .unwrap()
            .contains("void physics")
    );
    let notes = sandbox
        .spawn("readelf", &["-n", text(&program)])
        .success()
        .stdout;
    assert!(notes.contains(&format!(
        "Build ID: {}",
        physics["process.executable.build_id.gnu"].as_str().unwrap()
    )));
    assert_eq!(physics["profile.frame.type"], "native");
}

#[test]
fn the_totals_of_a_host_arrive_across_an_outage_in_requests_of_bounded_size() {
    let sandbox = with_shares();
    let config = format!(
        "[[rule]]\nall = true\nprofile = true\nrate = 1000\n{METRICS}{EXPORT}max_request = '16KiB'"
    );
    let environment = [(
        "OTEL_RESOURCE_ATTRIBUTES",
        "deployment.environment.name=on%20stage",
    )];
    let service = Service::start_in(BINARY, &sandbox, &config, &environment);
    let id = wait_for("the rule's session", || service.sessions(0).pop())["id"].to_string();
    let (program, pid) = service.spawn(FIRST_USER, "./shares", &[]);
    service.shell("for _ in $(seq 300); do /bin/true; done");
    wait_for("retries", || {
        (metric(&sandbox, "otlp_retries_total") > 1).then_some(())
    });
    let _backend = backend(&sandbox, &["503"]);
    requests(&sandbox, 4);
    service.shell(&format!("kill {pid}; sleep 2"));
    program.wait();
    service.tracyd(0, &["save", &id, "-o", "saved"]);
    service.stop();

    let (report, requests) = (
        tracyd(&sandbox).report(&sandbox.path("saved")),
        requests(&sandbox, 0),
    );
    for name in ["shares", "true"] {
        let recorded = report["groups"]["program"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == name);
        let exported =
            profiles(&requests, "cpu").filter(|it| it["process.executable.name"] == name);
        assert_eq!(
            sum(exported.flat_map(samples)),
            recorded.unwrap()["cpu_ns"],
            "{name}"
        );
    }
    assert!(profiles(&requests, "cpu").all(|it| it["deployment.environment.name"] == "on stage"));
    for request in &requests {
        assert!(request["bytes"].as_u64() <= Some(16 << 10));
        assert_eq!(
            [&request["path"], &request["headers"]["content-encoding"]],
            ["/v1development/profiles", "gzip"]
        );
    }
    service
        .process
        .wait_for_stderr("the backend answers again; 0 profiles");
}

#[test]
fn waits_and_memory_are_exported_too() {
    let sandbox = Sandbox::enter();
    let _backend = backend(&sandbox, &[]);
    let service = Service::start(
        BINARY,
        &sandbox,
        &format!("[[rule]]\nname = 'python3*'\nprofile = true\n{EXPORT}"),
    );
    let script = "import time\ndef rest(): time.sleep(2)\ndef hoard(): return b'x' * (32 << 20)\ntime.sleep(1); kept = hoard(); rest(); time.sleep(600)";
    fs::write(sandbox.path("job.py"), script).unwrap();
    let _program = service.spawn(FIRST_USER, "/usr/bin/python3", &["job.py"]);
    let under = |profile: &Value, function: &str| {
        sum(samples(profile)
            .iter()
            .filter(|it| frame(it, function).is_some()))
    };
    let (requests, waited) = wait_for("the wait", || {
        let requests = requests(&sandbox, 1);
        let waited = profiles(&requests, "off_cpu")
            .map(|it| under(it, "rest"))
            .find(|&it| it > 0)?;
        Some((requests, waited))
    });
    assert!((1_900_000_000..2_500_000_000).contains(&waited), "{waited}");
    let held = profiles(&requests, "inuse_space").last().unwrap();
    assert_near(under(held, "hoard"), LEAK_BYTES, "hoard");
    let hoard = samples(held)
        .iter()
        .find_map(|it| frame(it, "hoard"))
        .unwrap();
    assert_eq!(
        (&hoard["profile.frame.type"], &hoard["line"]),
        (&"cpython".into(), &3.into())
    );
}

#[test]
fn each_answer_is_handled_as_the_specification_says() {
    let sandbox = with_shares();
    let _backend = backend(&sandbox, &["429 3", "200 1", "400", "none", "200"]);
    let environment = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4318"),
        (
            "OTEL_EXPORTER_OTLP_HEADERS",
            &format!("Authorization=Bearer%20{SECRET}"),
        ),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "2000"),
        ("TRACYD_LOG", "trace"),
    ];
    let service = Service::start_in(
        BINARY,
        &sandbox,
        &format!("{SHARES}{METRICS}[otlp]\ninterval = '1s'"),
        &environment,
    );
    let _program = service.spawn(FIRST_USER, "./shares", &[]);
    let requests = requests(&sandbox, 6);
    let time = |index: usize| requests[index]["time"].as_f64().unwrap();
    assert!(time(1) - time(0) >= 3.0);
    // Only the request that was put off and the one without an answer come again.
    let ids = Vec::from_iter(requests[..6].iter().map(ids));
    assert_eq!(
        (&ids[0], &ids[3], BTreeSet::from_iter(&ids).len()),
        (&ids[1], &ids[4], 4)
    );
    assert_eq!(
        [outcome(&sandbox, "rejected"), outcome(&sandbox, "dropped")],
        [2, 0]
    );
    assert_eq!(
        requests[0]["headers"]["authorization"],
        format!("Bearer {SECRET}")
    );

    service.process.wait_for_stderr("too old for");
    assert!(!service.process.stderr().contains(SECRET));
    fs::write(sandbox.path("secret"), SECRET).unwrap();
    let holders = service.shell(&format!(
        "/usr/bin/python3 -c '{HOLDERS}' $(pgrep -f 'tracyd worke[r]')"
    ));
    assert_eq!(
        holders.lines().filter(|it| *it == "True").count(),
        1,
        "only the exporter has it: {holders}"
    );
    assert_eq!(holders.lines().count(), 3);
}

#[test]
fn two_rules_export_a_process_once_and_a_request_that_is_always_cut_holds_up_no_other() {
    let sandbox = with_shares();
    let _backend = backend(&sandbox, &["cut"]);
    let second = SHARES.replace("'shares'", "'share*'");
    let config = format!("{SHARES}{second}{METRICS}{EXPORT}");
    let service = Service::start(BINARY, &sandbox, &config);
    let _program = service.spawn(FIRST_USER, "./shares", &[]);
    service
        .process
        .wait_for_stderr("breaks off this request alone");
    assert_eq!(service.sessions(0).len(), 2);
    let requests = requests(&sandbox, 3);
    let figure = |profile: &Value, key: &str| profile[key].as_u64().unwrap();
    let mut starts = Vec::from_iter(profiles(&requests, "cpu").map(|it| figure(it, "start_ns")));
    starts.sort();
    assert!(
        starts.windows(2).all(|it| it[1] - it[0] > 900_000_000),
        "{starts:?}"
    );
}

/// Says for each process whether the secret is in its private memory.
const HOLDERS: &str = r#"
import sys
def parts(pid):
    for words in map(str.split, open(f"/proc/{pid}/maps")):
        start, end = (int(it, 16) for it in words[0].split("-"))
        if words[1] == "rw-p":
            with open(f"/proc/{pid}/mem", "rb", 0) as memory:
                try:
                    memory.seek(start)
                    yield memory.read(end - start)
                except OSError:
                    pass
for pid in sys.argv[1:]:
    print(any(open("secret", "rb").read() in it for it in parts(pid)))"#;

#[test]
fn an_absent_backend_costs_a_bounded_queue_and_counted_losses() {
    let sandbox = with_shares();
    let service = Service::start(
        BINARY,
        &sandbox,
        &format!("{SHARES}{METRICS}{EXPORT}queue = '3KiB'"),
    );
    let _program = service.spawn(FIRST_USER, "./shares", &[]);
    wait_for("losses", || {
        (outcome(&sandbox, "dropped") >= 2).then_some(())
    });
    assert!(metric(&sandbox, "otlp_queued_profiles") <= 4);
    service.process.wait_for_stderr("the queue is full");
    let status = service.json(0, &["status"]);
    assert!(status["export"]["dropped"].as_u64() >= Some(2) && status["sessions"][0].is_object());
    assert!(service.json(FIRST_USER, &["status"])["export"].is_null());
}

#[test]
fn tls_checks_both_ends() {
    const CERTIFICATES: &str = r#"new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
        for name in authority stranger; do $new -subj /CN=$name -keyout $name.key -out $name.pem; done
        for name in server client; do
            $new -subj /CN=$name -keyout $name.key -out $name.pem -CA authority.pem -CAkey authority.key \
                -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
        done"#;
    let sandbox = with_shares();
    sandbox.spawn("sh", &["-ec", CERTIFICATES]).success();
    let _backend = backend(&sandbox, &[]);
    let config = |authority: &str| {
        let export = EXPORT.replace("http:", "https:");
        format!(
            "{SHARES}{export}certificate = '{authority}.pem'\nclient_certificate = 'client.pem'\nclient_key = 'client.key'"
        )
    };
    let service = Service::start(BINARY, &sandbox, &config("stranger"));
    let _program = service.spawn(FIRST_USER, "./shares", &[]);
    assert!(
        service
            .process
            .wait_for_stderr("cannot send profiles")
            .contains("certificate")
    );
    assert!(requests(&sandbox, 0).is_empty());
    fs::write(sandbox.path("tracyd.toml"), config("authority")).unwrap();
    service.signal("HUP");
    assert!(
        profiles(&requests(&sandbox, 1), "cpu")
            .flat_map(samples)
            .any(|it| frame(it, "sixty").is_some())
    );
}
