//! CPUs that go offline and come back. perf drops a CPU's events with it, as it does at a suspend.

use serde_json::Value;
use tracyd_test_support::{Guest, Kernel, Machine};

use crate::helpers::crashes::{functions, threads};
use crate::helpers::guest::{WAITS, profile, with_programs};

/// CPU 0 stays, CPU 1 leaves and returns, and CPU 2 is offline until then.
const CPUS: [&str; 3] = ["steady", "returned", "late"];

/// `plug CPU 0|1` switches a CPU. `replug` makes the changes above, and `crash_on_each` works and
/// crashes on each CPU from exec on, under that CPU's name.
const STEPS: &str = r#"
plug() { echo $2 >/sys/devices/system/cpu/cpu$1/online; }
replug() { plug 1 0; plug 1 1; plug 2 1; }
crash_on_each() {
    cpu=0
    for name in steady returned late; do
        taskset -c $cpu ./$name null 3 0.5 || :
        cpu=$((cpu + 1))
    done
}
"#;

/// Many times what tracyd may take to notice a CPU.
const SETTLE: &str = "sleep 5";

fn boot(kernel: Kernel) -> Guest {
    let machine = Machine::quick().kernel(kernel).cpus(3);
    let mut guest = with_programs(machine, &["crash.c"]).boot();
    guest.success(&format!(
        "cat >steps <<'END'{WAITS}{STEPS}END
        for name in {}; do cp crash $name; done",
        CPUS.join(" ")
    ));
    guest
}

/// The names of the programs whose crash has its stacks.
fn whole_crashes(crashes: &Value) -> Vec<&str> {
    let has = |thread, function| functions(thread).contains(&function);
    let whole = crashes.as_array().unwrap().iter().filter(|crash| {
        matches!(threads(crash), [main, others @ ..] if has(main, "write_to_null")
            && others.iter().filter(|it| has(it, "bystander")).count() == 2)
    });
    let mut names = Vec::from_iter(whole.map(|it| threads(it)[0]["name"].as_str().unwrap()));
    names.sort_by_key(|name| CPUS.iter().position(|it| it == name));
    names
}

fn a_session_covers_each_cpu(guest: &mut Guest) {
    let printed = guest.success(&format!(
        ". ./steps; plug 2 0
        ./tracyd run -F 199 -o out -- sh -c '. ./steps; replug; {SETTLE}; crash_on_each' 2>&1"
    ));
    let profile = profile(guest, "out");
    let threads = profile.report["threads"].as_array().unwrap();
    for name in CPUS {
        let samples = profile.count(|it| it.thread == name && it.has("warm_up"));
        assert!(samples >= 20, "{name} has {samples} samples: {printed}");
        let mut own = threads.iter().filter(|it| it["name"] == name);
        assert!(own.all(|it| it["switches"].as_u64() > Some(0)), "{name}");
    }
    assert_eq!(whole_crashes(&profile.report["crashes"]), CPUS, "{printed}");
}

/// Work that starts at once may come before tracyd has noticed the CPU.
fn a_gap_is_named(guest: &mut Guest) {
    let printed = guest.success(
        "./tracyd run -F 199 -o out -- sh -c '. ./steps; kill -STOP $PPID; plug 1 0; plug 1 1
            taskset -c 1 ./returned null 3 0.5; kill -CONT $PPID' 2>&1",
    );
    let report = profile(guest, "out").report;
    let is_counted = !report["losses"].as_object().unwrap().is_empty();
    assert!(is_counted && printed.contains("CPU 1"), "{printed}");
}

#[test]
#[ignore = "long: boots a guest"]
fn a_session_takes_up_each_cpu_and_names_its_gaps() {
    let mut guest = boot(Kernel::Oldest);
    a_session_covers_each_cpu(&mut guest);
    a_gap_is_named(&mut guest);
}

#[test]
#[ignore = "long: boots a guest"]
fn the_crash_monitor_and_the_services_sessions_take_up_each_cpu() {
    let mut guest = boot(Kernel::Newest);
    let crashes = guest.success(&format!(
        r#". ./steps; plug 2 0
        printf '[[rule]]\ncrashes = true\n' >rules.toml
        ./tracyd serve --config rules.toml --state-dir state 2>serve.err &
        await 'tracyd: ready' serve.err
        replug; {SETTLE}; crash_on_each
        until [ $(grep -c 'tracyd crashes ' serve.err) -ge 3 ]; do sleep 0.5; done
        ./tracyd crashes --json"#
    ));
    let parsed = serde_json::from_str(&crashes).unwrap();
    assert_eq!(whole_crashes(&parsed), CPUS, "{crashes}");
    a_session_covers_each_cpu(&mut guest);
}

#[test]
#[ignore = "long: boots a guest"]
fn a_cpu_that_is_added_is_named_and_a_new_session_covers_it() {
    let machine = Machine::quick().cpus(1).spare_cpus(1);
    let mut guest = with_programs(machine, &["crash.c"]).boot();
    let work = "taskset -c 1 ./crash null 3 0.5 || :";
    guest.success(&format!(
        "{WAITS}./tracyd run -F 199 -o old -- sh -c 'until [ -e go ]; do sleep 1; done; {work}' 2>said &
        await 'viewers can connect' said"
    ));
    guest.add_cpu(1);
    guest.success(&format!(
        "{WAITS}await 'only a new session' said; touch go; await saved said
        ./tracyd run -F 199 -o new -- sh -c '{work}'"
    ));
    let [old, new] = ["old", "new"].map(|name| profile(&mut guest, name));
    assert_eq!(old.report["losses"]["mappings"], 1);
    assert_eq!(whole_crashes(&old.report["crashes"]), ["crash"]);
    assert!(new.count(|it| it.has("warm_up")) >= 20);
}
