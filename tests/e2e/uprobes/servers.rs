//! One `report` explains a slow request of Debian's redis and PostgreSQL.

use serde_json::Value;
use tracyd_test_support::{Process, Sandbox, wait_for};

use crate::helpers::profile::{text, tracyd};
use crate::helpers::timed::{assert_whole, zone_at};

fn shell(sandbox: &Sandbox, script: &str) -> String {
    sandbox.spawn("sh", &["-ec", script]).success().stdout
}

fn explain(sandbox: &Sandbox, recording: &str, zone: &str) -> (Value, String) {
    let report = |options: &[&str]| {
        let mut command = tracyd(sandbox).command(&["report", recording, "--zone", zone]);
        Process::spawn(command.args(options)).success().stdout
    };
    (
        serde_json::from_str(&report(&["--json"])).unwrap(),
        report(&[]),
    )
}

#[test]
fn redis_slow_keys_is_explained_and_agrees_with_its_own_log() {
    let sandbox = Sandbox::enter();
    let server = sandbox.spawn(
        "redis-server",
        &["--enable-debug-command", "yes", "--save", ""],
    );
    server.wait_for_stdout("Ready to accept connections");
    shell(
        &sandbox,
        "redis-cli debug populate 500000; redis-cli slowlog reset",
    );
    let tracyd = tracyd(&sandbox);
    let session = tracyd.attach(&zone_at(&["processCommand"]), &[server.pid()]);
    shell(
        &sandbox,
        "redis-cli -r 100 -i 0.002 ping; redis-cli keys '*x'",
    );
    session.interrupt();
    let recording = session.finish();

    let log = shell(&sandbox, "redis-cli slowlog get 1");
    let own_ns = 1000 * log.lines().nth(2).unwrap().parse::<u64>().unwrap();
    let report = tracyd.report(&recording);
    assert_whole(&report, &[("processCommand", 101)]);
    let longest = report["zones"][0]["max_ns"].as_u64().unwrap();
    assert!(
        (own_ns..own_ns * 3 / 2).contains(&longest),
        "{longest} for {own_ns}"
    );
    assert!(
        explain(&sandbox, text(&recording), "processCommand")
            .1
            .contains("keysCommand")
    );
    // Without a name, the same request is the longest stretch between two waits.
    assert!(
        report["busy_stretches"][0]
            .to_string()
            .contains("keysCommand"),
        "{}",
        report["busy_stretches"]
    );
}

#[test]
fn a_slow_postgresql_query_is_explained_by_its_usdt_probes() {
    const AS_NOBODY: &str =
        "exec setpriv --reuid nobody $(ls -d /usr/lib/postgresql/*/bin | tail -n 1)";
    const PSQL: &str = "psql -qXAt -h 127.0.0.1 -U nobody postgres";
    let sandbox = Sandbox::enter();
    shell(
        &sandbox,
        &format!("{AS_NOBODY}/initdb --no-sync --no-locale database"),
    );
    let script = format!(
        "{AS_NOBODY}/postgres -D database -k '' -c fsync=off -c jit=off -c shared_memory_type=mmap -c dynamic_shared_memory_type=mmap"
    );
    let server = sandbox.spawn("sh", &["-c", &script]);
    wait_for("the server", || {
        let answer = sandbox
            .spawn("sh", &["-c", &format!("{PSQL} -c 'select 1'")])
            .wait();
        answer.status.success().then_some(())
    });
    let tracyd = tracyd(&sandbox);
    let session = tracyd.attach(
        &zone_at(&["usdt:postgresql:query__start,query__done"]),
        &[server.pid()],
    );
    // Each connection is a new process, and a query that fails never reaches its second probe.
    let printed = shell(
        &sandbox,
        &format!(
            "for round in 1 2 3 4 5; do {PSQL} -c 'select 1' >/dev/null; done; {PSQL} -c 'select 1/0' -c 'select 2' >/dev/null 2>&1
             {PSQL} -c '\\timing on' -c 'select count(md5(n::text)) from generate_series(1, 500000) n' | grep Time"
        ),
    );
    session.interrupt();
    let recording = session.finish();
    // A clean stop removes its shared memory.
    server.signal(nix::sys::signal::Signal::SIGINT);
    server.wait();

    let (report, explanation) = explain(&sandbox, text(&recording), "postgresql:query");
    assert_whole(&report, &[("postgresql:query", 8)]);
    let own_ns = printed.split(' ').nth(1).unwrap().parse::<f64>().unwrap() * 1e6;
    let longest = report["zones"][0]["max_ns"].as_f64().unwrap();
    assert!(
        (0.7..=1.0).contains(&(longest / own_ns)),
        "{longest} for {own_ns}"
    );
    assert!(explanation.contains("md5"), "{explanation}");
}
