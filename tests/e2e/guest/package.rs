//! The package's whole life on Debian 12, with its own kernel and systemd. It is one test, since
//! a boot is slow. A part of it also runs on Debian 13.

use serde_json::Value;
use tracyd_test_support::{CaptureTool, Guest, Machine, Package, Program, StockClient};

use crate::helpers::profile::{BINARY, optimized};

const CONFIG: &str = "/etc/tracyd/tracyd.toml";

const CRASH_MESSAGE_ID: &str = "7c1f0e6b5d9a4b3f8e2a41c6d07b95e3";

fn boot(machine: Machine) -> Host {
    let packages = ["0.1", "0.2"].map(|version| Package::build(BINARY, version));
    let files = [
        packages[0].file.clone(),
        packages[1].file.clone(),
        Program::new("package_steps.sh").source().into(),
        optimized("crash.c").build(),
        optimized("clock_loop.c").build(),
        optimized("zones.cpp").client(StockClient::latest()).build(),
        CaptureTool::new(83).iree_program("iree-tracy-capture"),
    ];
    Host(files.into_iter().fold(machine, Machine::file).boot())
}

#[test]
#[ignore = "long: builds a Debian root, and boots it in a guest"]
fn the_package_serves_under_a_newer_systemd() {
    let host = &mut boot(Machine::newer_debian());
    let version = host.step("systemctl --version | awk 'NR == 1 { print $2 }'");
    assert!(version.trim().parse::<u32>().unwrap() >= 253, "{version}");
    install(host);
    a_user_attaches_and_opens_a_viewer(host);
    a_crashing_unit_is_stored_and_logged(host);
    a_bad_file_fails_the_reload(host);
    stopping_closes_recordings_and_leaves_the_socket(host);
}

#[test]
#[ignore = "long: builds a Debian root, and boots it in a guest"]
fn the_package_serves_from_its_installation_to_its_removal() {
    let host = &mut boot(Machine::debian());
    install(host);
    a_user_attaches_and_opens_a_viewer(host);
    programs_in_tmp_and_in_containers_get_names(host);
    let crash = a_crashing_unit_is_stored_and_logged(host);
    watchdog_and_oom_kills_are_kept(host);
    the_service_outlives_its_workers(host);
    a_bad_file_fails_the_reload(host);
    a_rule_covers_a_unit_across_its_restarts(host);
    stopping_closes_recordings_and_leaves_the_socket(host);
    assert_eq!(host.crash_of("null"), crash);
    upgrade(host);
    assert_eq!(host.crash_of("null"), crash);
    yama_level_two_leaves_only_the_group(host);
    remove_and_purge(host);
}

struct Host(Guest);

impl Host {
    #[track_caller]
    fn step(&mut self, script: &str) -> String {
        let log = "trap '[ $? = 0 ] || journalctl --lines 40 >&2' EXIT";
        let script = format!(". ./package_steps.sh\n{log}\nset -x\n{script}");
        self.0.success(&script)
    }

    #[track_caller]
    fn json(&mut self, script: &str) -> Value {
        serde_json::from_str(&self.step(script)).unwrap()
    }

    /// This is what the user alice sees, who must also be able to read the recording.
    #[track_caller]
    fn crash_of(&mut self, unit: &str) -> Value {
        let crashes = self.json("as alice tracyd crashes --json");
        let is_wanted = |it: &&Value| it["unit"] == format!("{unit}.service");
        let crash = crashes.as_array().unwrap().iter().find(is_wanted);
        let crash = crash.unwrap_or_else(|| panic!("no crash of {unit} in {crashes:#}"));
        let report = self.json(&format!(
            "as alice tracyd report --json {}",
            crash["recording"]
        ));
        assert_eq!(report["crashes"][0]["pid"], crash["pid"]);
        crash.clone()
    }
}

#[track_caller]
fn assert_crashed_in(crash: &Value, signal: &str, function: &str) {
    let threads = crash["threads"].as_array().unwrap();
    let crashed = threads.iter().find(|it| it["crashed"] == true);
    let frames = crashed.unwrap_or(&threads[0])["frames"].as_array().unwrap();
    assert_eq!((crash["signal"].as_str(), threads.len()), (Some(signal), 3));
    assert!(
        frames.iter().any(|it| it["function"] == function),
        "{crash:#}"
    );
}

fn install(host: &mut Host) {
    let security = host.step(
        "dpkg --install 0.1.deb
        systemctl is-enabled tracyd.socket tracyd.service
        systemctl is-active tracyd.service
        for user in alice bob; do useradd --create-home --key HOME_MODE=0700 $user; done
        install --owner alice crash zones /home/alice
        [ $(cat /proc/sys/kernel/perf_event_paranoid) -ge 3 ]
        grep 'CapEff:.0*$' /proc/$(watcher)/status
        systemd-analyze security tracyd.service",
    );
    let score = security.split("level for tracyd.service: ").nth(1).unwrap();
    let score: f32 = score.split(' ').next().unwrap().parse().unwrap();
    assert!(score < 4.0, "{security}");
}

fn a_user_attaches_and_opens_a_viewer(host: &mut Host) {
    let captured = host.step(
        "sleep 1000 | as alice env TRACY_NO_INVARIANT_CHECK=1 ./zones 20 wait >zones.out &
        await grep -q done zones.out
        as alice tracyd attach -F 199 -o attached $(pgrep -x zones) 2>attach.err &
        attach=$!
        await grep -q 'viewers can connect' attach.err
        port=$(sed -n 's/.*connect to 127.0.0.1:\\([0-9]*\\).*/\\1/p' attach.err)
        as alice /work/iree-tracy-capture -a 127.0.0.1 -p $port -o seen.tracy &
        viewer=$!
        await prints '\"viewers\": 1' as alice tracyd status --json
        await prints '\"zones\": 60' as alice tracyd status --json
        kill $(pgrep -fx 'sleep 1000')
        wait $attach
        wait $viewer",
    );
    assert!(captured.contains("Zones: 60\n"), "{captured}");
    assert!(!captured.contains("failure"), "{captured}");
    let report = host.json("as alice tracyd report --json attached");
    assert_eq!(report["zones"][0]["count"], 20);
}

fn programs_in_tmp_and_in_containers_get_names(host: &mut Host) {
    let folded = host.step(
        "cp clock_loop /tmp
        as alice tracyd run -F 199 -o clock -- /tmp/clock_loop
        as alice tracyd export --format folded clock",
    );
    assert!(folded.contains(";main;read_clock"), "{folded}");
    let folded = host.step(
        "systemd-run --unit boxed --uid alice --service-type exec \
            -p PrivateNetwork=yes -p IgnoreSIGPIPE=no -p BindPaths=/home/alice:/opt \
            env TRACY_NO_INVARIANT_CHECK=1 /opt/zones 1000000
        session=$(as alice tracyd attach -F 199 --background --unit boxed)
        await prints '\"zones\": [0-9]\\{3\\}' as alice tracyd status --json
        as alice tracyd save $session -o boxed
        systemctl stop boxed
        as alice tracyd export --format folded boxed",
    );
    assert!(folded.contains("game::spin"), "{folded}");
}

fn a_crashing_unit_is_stored_and_logged(host: &mut Host) -> Value {
    let entry = host.json(&format!(
        "crash_unit null null; journalctl --output json MESSAGE_ID={CRASH_MESSAGE_ID}"
    ));
    let crash = host.crash_of("null");
    assert_crashed_in(&crash, "SIGSEGV", "write_to_null");
    assert_eq!(entry["TRACYD_CRASH_ID"], crash["id"]);
    assert_eq!(entry["TRACYD_PID"], crash["pid"].to_string());
    assert_eq!(entry["TRACYD_EXE"], "/home/alice/crash");
    assert_eq!(entry["TRACYD_SIGNAL"], "SIGSEGV");
    assert_eq!(host.step("as bob tracyd crashes --json").trim(), "[]");
    let recording = &crash["recording"];
    host.step(&format!(
        "prints 'Permission denied' as bob cat {recording}
        prints 'Permission denied' runuser --user tracyd-watcher cat {recording}"
    ));
    crash
}

fn watchdog_and_oom_kills_are_kept(host: &mut Host) {
    host.step(
        "crash_unit stuck wait -p WatchdogSec=10
        crash_unit greedy oom -p MemoryMax=32M",
    );
    assert_crashed_in(&host.crash_of("stuck"), "SIGABRT", "wait_for_signal");
    assert_crashed_in(&host.crash_of("greedy"), "SIGKILL", "fill_memory");
}

fn the_service_outlives_its_workers(host: &mut Host) {
    host.step(
        "service=$(main_pid tracyd) old=$(watcher)
        echo 1000 >/proc/$old/oom_score_adj
        echo f >/proc/sysrq-trigger
        await test ! -e /proc/$old
        await watcher
        await prints '\"watching\": true' tracyd status --json
        crash_unit later abort

        as bob sleep 1000 &
        await pgrep --uid bob >/dev/null
        sleeper=$(pgrep --uid bob)
        session=$(as bob tracyd attach --background $sleeper)
        stuck=$(pgrep --uid bob --parent $service)
        kill -STOP $stuck
        as bob tracyd detach $session || true
        await test ! -e /proc/$stuck
        kill $sleeper
        [ $(main_pid tracyd) = $service ]",
    );
}

fn a_bad_file_fails_the_reload(host: &mut Host) {
    let log = host.step(&format!(
        "service=$(main_pid tracyd)
        echo 'crashs = true' >>{CONFIG}
        prints failed systemctl reload tracyd
        [ $(main_pid tracyd) = $service ]
        watcher
        sed -i /crashs/d {CONFIG}
        await prints crashs journalctl --unit tracyd
        journalctl --unit tracyd --grep crashs"
    ));
    assert!(log.contains(CONFIG) && log.contains("line "), "{log}");
}

fn a_rule_covers_a_unit_across_its_restarts(host: &mut Host) {
    host.step(&format!(
        "printf '[[rule]]\\nunit = \"shop\"\\nprofile = true\\n' >>{CONFIG}
        systemctl reload tracyd
        await prints 'reloaded, with 2 rules' journalctl --unit tracyd
        systemd-run --unit shop --uid alice --service-type exec -p Restart=always \
            sh -c 'while :; do :; done'"
    ));
    for restart in [
        "systemctl restart shop",
        "kill -KILL $pid",
        "systemctl stop shop",
    ] {
        host.step(&format!(
            r#"has_samples() {{
                pid=$(main_pid shop)
                as alice tracyd status | awk '/\(rule\)/ {{ print $1 }}' | while read -r session; do
                    as alice tracyd save $session -o shop && as alice tracyd report --json shop
                done | tr -d ' \n' | grep -q "\"pid\":$pid,[^}}]*\"samples\":[1-9]"
            }}
            await has_samples
            pid=$(main_pid shop)
            {restart}
            await test ! -e /proc/$pid"#
        ));
    }
}

fn stopping_closes_recordings_and_leaves_the_socket(host: &mut Host) {
    let complaints = host.step(
        "as bob sh -c 'while :; do :; done' &
        await pgrep --uid bob >/dev/null
        busy=$(pgrep --uid bob)
        as bob tracyd attach -F 199 --background -o open $busy >&2
        await prints '\"samples\": [1-9]' as bob tracyd status --json
        systemctl stop tracyd.service
        kill $busy
        [ $(systemctl show --property Result --value tracyd) = success ]
        as bob tracyd report open 2>&1 >/dev/null",
    );
    assert_eq!(complaints, "");
    let report = host.json("as bob tracyd report --json open");
    assert_ne!(report["samples"]["total"], 0);
    host.step("as bob tracyd status; systemctl is-active tracyd.service");
}

fn upgrade(host: &mut Host) {
    host.step(&format!(
        "old=$(main_pid tracyd)
        dpkg --install 0.2.deb
        systemctl is-active tracyd.service
        [ $(main_pid tracyd) != $old ]
        [ $(readlink /proc/$(main_pid tracyd)/exe) = /usr/bin/tracyd ]
        grep '^unit = \"shop\"' {CONFIG}"
    ));
}

fn yama_level_two_leaves_only_the_group(host: &mut Host) {
    let seen_by_a_member = host.step(
        "echo 2 >/proc/sys/kernel/yama/ptrace_scope
        prints 'ptrace_scope is 2' as alice tracyd run -- true
        usermod --append --groups tracyd bob
        as bob tracyd run -F 199 -o zeros -- dd if=/dev/zero of=/dev/null bs=1M count=2000
        as bob tracyd export --format folded zeros
        as bob tracyd crashes",
    );
    for privileged in ["vfs_read", "alice"] {
        assert!(seen_by_a_member.contains(privileged), "{seen_by_a_member}");
    }
}

fn remove_and_purge(host: &mut Host) {
    host.step(&format!(
        "service=$(main_pid tracyd)
        dpkg --remove tracyd
        [ ! -e /proc/$service ]
        [ ! -e /run/tracyd/control.sock ]
        [ -z \"$(pgrep --full '^tracyd worker')\" ]
        ls {CONFIG} /var/lib/tracyd/crashes/*/recording.tracyd
        dpkg --purge tracyd"
    ));
    assert_eq!(host.step("find /etc /var/lib -name '*tracyd*'"), "");
}
