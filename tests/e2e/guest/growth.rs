//! Growth on each kernel, which counts pages in its own way, and at a kill for lack of memory.

use tracyd_test_support::{Kernel, Machine};

use crate::helpers::guest::with_programs;
use crate::helpers::memory::*;

fn growth_is_found_and_leads_the_report_of_a_kill(kernel: Kernel) {
    let mut guest = with_programs(
        Machine::quick().kernel(kernel).file(plain_memory_program()),
        &[],
    )
    .boot();
    let scenes = [&LEAKS[..], &CHURNS].concat().join(" ");
    guest.success(&format!(
        "./tracyd run -F 49 --heap --event syscalls:sys_enter_munmap -o all -- ./memory {scenes}"
    ));
    for view in ["--growth", "--heap"] {
        Weighed::parse(&guest.success(&format!("./tracyd export {view} all")))
            .assert_only_leaks(&LEAKS);
    }

    let killed = guest.run(
        r#"grep -q cgroup2 /proc/mounts || mount -t cgroup2 none /sys/fs/cgroup
        echo +memory >/sys/fs/cgroup/cgroup.subtree_control
        mkdir /sys/fs/cgroup/small; echo 24M >/sys/fs/cgroup/small/memory.max
        ./tracyd run -F 49 -o killed -- sh -c 'echo $$ >/sys/fs/cgroup/small/cgroup.procs; exec ./memory leak_small churn_small'"#,
    );
    assert_eq!(killed.status.code(), Some(137), "{killed:?}");
    for page in [killed.stderr, guest.success("./tracyd report killed")] {
        let (_, growth) = page.split_once("it had grown by 2").expect(&page);
        assert!(
            growth.lines().nth(2).unwrap().contains("leak_small"),
            "{page}"
        );
    }
}

#[test]
#[ignore = "long: boots a guest"]
fn growth_on_the_oldest_kernel() {
    growth_is_found_and_leads_the_report_of_a_kill(Kernel::Oldest);
}

#[test]
#[ignore = "long: boots a guest"]
fn growth_on_the_newest_kernel() {
    growth_is_found_and_leads_the_report_of_a_kill(Kernel::Newest);
}
