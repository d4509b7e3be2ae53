//! Real programs, pointer authentication and large pages on arm64. The program `guest_suite` has these
//! tests, since they need the cross-built binary.

use std::process::Command;

use tracyd_test_support::workloads::{PERL_HASHES, SQLITE_INDEX};
use tracyd_test_support::{Arm64, Guest, Kernel, Machine, Process, Program};

use crate::helpers::guest::profile;
use crate::helpers::profile::{Profile, passes_through};
use crate::helpers::unwinding::assert_all_in;
use crate::{assert_probes_work, binary, tests_pass};

const XZ: &[&str] = &["sh", "-c", "exec xz -T2 -1 </dev/urandom >/dev/null"];
/// It imports nothing, since the guest has no compiled modules and would spend the run on compiling them.
const PYTHON: &[&str] = &[
    "python3",
    "-Sc",
    "def rank(it): return sum(map(ord, repr(it) * 50))\nwhile True: sorted(range(9999), key=rank)",
];

/// The host reads the recording, so this also shows that it opens on another architecture.
fn sampled(guest: &mut Guest, words: &[&str]) -> Profile {
    let words = shlex::try_join(words.iter().copied()).unwrap();
    let tracyd = binary(true);
    guest.success(&format!(
        "rm -f out; {tracyd} run -F 399 -o out -- timeout 15 {words} >/dev/null || test $? = 124"
    ));
    profile(guest, "out")
}

fn real_programs_have_whole_stacks(machine: Machine) -> Guest {
    let mut guest = machine.memory_mib(2048).boot();
    assert_probes_work(&mut guest, true);
    for words in [PERL_HASHES, XZ, SQLITE_INDEX, PYTHON] {
        let profile = sampled(&mut guest, words);
        let [complete, total] = ["complete", "total"].map(|it| profile.samples(it));
        println!("{}: {complete} of {total} stacks are whole", words[0]);
        profile.assert_complete(1000, 0.995);
        assert!(total >= 1000);
        if words == PYTHON {
            let ranks = profile.count(|it| passes_through(it, &["_start", "<module>", "rank"]));
            let in_script = profile.count(|it| it.has("<module>"));
            assert!(ranks > in_script / 2, "{:?}", profile.stacks);
        }
    }
    guest
}

#[test]
fn programs_have_whole_stacks() {
    real_programs_have_whole_stacks(Machine::arm64(false));
}

#[test]
fn callers_are_found_beyond_gos_injected_calls_and_scalable_frames() {
    let dir = tempfile::tempdir().unwrap();
    let build = |words: &[String], source| {
        let mut compiler = Command::new(&words[0]);
        compiler.current_dir(&dir).env("GOARCH", "arm64");
        Process::spawn(
            compiler
                .args(&words[1..])
                .arg(Program::new(source).source()),
        )
        .success();
    };
    let words = |line: &str| Vec::from_iter(line.split(' ').map(String::from));
    build(&words("go build -o faults"), "faults.go");
    let gcc = words("gcc -O2 -fomit-frame-pointer -march=armv8.2-a+sve -o scalable");
    build(&Arm64::fetch().cross(gcc), "scalable.c");
    let files = ["faults", "scalable"].map(|it| dir.path().join(it));
    let mut guest = (files.iter().fold(Machine::arm64(true), Machine::file)).boot();

    let faults = sampled(&mut guest, &["./faults"]);
    let chain = ["main.main", "main.middle", "main.leaf", "runtime.sigpanic"];
    assert_all_in(&faults, "runtime.sigpanic", |it| passes_through(it, &chain));
    let scalable = sampled(&mut guest, &["./scalable"]);
    let chain = ["_start", "main", "scalable", "inner"];
    assert_all_in(&scalable, "inner", |it| passes_through(it, &chain));
}

#[test]
fn with_large_pages_and_pointer_authentication() {
    let machine = || Machine::arm64(true).kernel(Kernel::LargePages);
    let mut guest = real_programs_have_whole_stacks(machine());
    assert_eq!(guest.success("getconf PAGESIZE"), "16384\n");
    guest.success("grep -qw paca /proc/cpuinfo");
    drop(guest);
    let depend_on_pages = [
        "memory::growth::",
        "memory::heap::",
        "crash::messages::each_kind",
        "uprobes::calls::",
    ];
    tests_pass(machine(), true, |test| {
        depend_on_pages.iter().any(|it| test.starts_with(it))
    });
}
