//! Stacks and script frames in pages that NUMA balancing has hidden.

use tracyd_test_support::{FoldedStack, Kernel, Machine};

use crate::helpers::crashes::{functions, threads};
use crate::helpers::guest::{profile, with_programs};
use crate::helpers::profile::passes_through;

/// Counts the pages that the balancer has hidden so far.
const HIDDEN: &str = "awk '/^numa_pte_updates/ { print $2 }' /proc/vmstat";

fn cold_pages_are_read(kernel: Kernel) {
    let machine = Machine::quick()
        .kernel(kernel)
        .two_nodes()
        .file("/usr/bin/lua5.4");
    let mut guest = with_programs(machine, &["other_stacks.c"]).boot();
    let is_whole = |it: &FoldedStack| passes_through(it, &["caller", "padding", "work"]);
    // While the kernel moves the stack's own page to another node, nothing maps it.
    let is_moving = |it: &FoldedStack| it.frames.iter().any(|it| it.ends_with("_numa_page"));
    let doctor = guest.run("./tracyd doctor").stdout;
    assert!(doctor.contains("ok    eBPF probes"), "{doctor}");
    guest.success("echo 1 >/proc/sys/kernel/numa_balancing");
    for (mode, seconds) in [("hidden", 0.5), ("balanced", 6.0)] {
        let status = guest
            .run(&format!(
                "CRASH=1 ./tracyd run -F 99 -o {mode} -- ./other_stacks {mode} {seconds}"
            ))
            .status;
        assert_eq!(status.code(), Some(139));
        let profile = profile(&mut guest, mode);
        assert!(
            profile.count(is_whole) > 10
                && profile.count(|it| it.has("work") && !is_whole(it) && !is_moving(it)) == 0,
            "{:?}",
            profile.stacks
        );
        assert!(functions(&threads(&profile.report["crashes"][0])[0]).contains(&"caller"));
    }
    assert_ne!(guest.success(HIDDEN).trim(), "0");

    // The program moves to the other node, so that its pages are worth hiding.
    let before = guest.success(HIDDEN);
    guest.success(
        r#"echo 'local function hot() while os.clock() < 6 do end end os.execute("taskset -p 2 $PPID") hot()' >a.lua
        ./tracyd run -F 99 -o lua -- taskset 1 ./lua5.4 a.lua"#,
    );
    assert_ne!(guest.success(HIDDEN), before);
    let lua = profile(&mut guest, "lua");
    assert!(lua.count(|it| passes_through(it, &["a.lua:0", "a.lua:1"])) > 100);
    assert_eq!(lua.report["notes"], serde_json::json!([]));
    assert_eq!(lua.count(|it| it.has("?:1")), 0);
}

#[test]
#[ignore = "long: boots a guest"]
fn hidden_pages_are_read_on_the_oldest_kernel() {
    cold_pages_are_read(Kernel::Oldest);
}

#[test]
#[ignore = "long: boots a guest"]
fn hidden_pages_are_read_on_the_newest_kernel() {
    cold_pages_are_read(Kernel::Newest);
}
