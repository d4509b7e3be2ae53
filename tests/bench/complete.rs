//! The share of samples whose stack reaches the thread's entry point, on programs as they ship.

use std::fs;

use tracyd_test_support::{Process, Program, Sandbox, Tracyd, Wine};

use crate::measure::BINARY;
use crate::samply;

const RATE: &str = "499";

/// Each is a script for `sh`, which runs for a few seconds.
const PROGRAMS: &[(&str, &str)] = &[
    (
        "perl",
        r#"exec perl -e 'for (1..2000) { my %h = map { ("k$_" =~ s/1/x/gr, $_) } 1..999; @s = sort keys %h }'"#,
    ),
    (
        "xz",
        "exec xz -T2 --block-size=1MiB -c /usr/bin/perl /usr/bin/perl >/dev/null",
    ),
    (
        "sqlite3",
        "exec sqlite3 :memory: 'with recursive n(i) as (select 1 union all select i + 1 from n limit 1500000) select count(distinct hex(i * 7919)) from n'",
    ),
    (
        "node",
        "exec node -e 'for (let i = 0; i < 15000; i++) JSON.stringify([...Array(999).keys()].map(String).sort((a, b) => b - a))'",
    ),
    (
        "python3, deep C callbacks",
        "exec /usr/bin/python3 -c 'f = lambda n: sorted([n], key=lambda it: f(it - 1)) if n else sum(range(9999))\nfor i in range(12000): f(i % 40)'",
    ),
    (
        "ffmpeg",
        "exec ffmpeg -v error -nostdin -f lavfi -i testsrc2=d=4:s=1280x720 -c:v libx264 -preset veryfast -f null -",
    ),
    (
        "PostgreSQL",
        "exec setpriv --reuid nobody /usr/lib/postgresql/*/bin/postgres --single -D database postgres <query >/dev/null",
    ),
    (
        "rustc",
        "exec $(rustc --print sysroot)/bin/rustc -O --test --edition 2024 tests.rs",
    ),
    ("Go", "exec ./trees 200"),
    ("Go, with C between", "exec ./cgo 60"),
    ("OpenSSL, AES-GCM", "exec ./assembly_libraries seal 2"),
    (
        "OpenBLAS, dgemm",
        "OPENBLAS_NUM_THREADS=1 OPENBLAS_CORETYPE=Haswell exec ./assembly_libraries multiply 2",
    ),
    ("Boost.Context fibers", "exec ./fibers boost 2"),
    ("Wine", "exec ./wine windows_game.exe 4"),
    ("200 KB stack", "exec ./deep 200 2"),
];

/// Where threads and fibers begin. A peer's stack counts as complete if one of its outermost frames
/// is here or in libc's start-up code: perf often stops a frame or two short of the entry point.
const ENTRIES: &[&str] = &[
    "start",
    "dl_start",
    "dl_start_user",
    "clone",
    "clone3",
    "start_thread",
    "make_fcontext",
    "runtime.goexit",
    "runtime.mstart",
    "runtime.mcall",
    "runtime.morestack",
    "runtime.systemstack",
    "runtime.rt0_go",
    "RtlUserThreadStart",
    "LdrInitializeThunk",
];
const OUTER_FRAMES: usize = 3;

#[derive(Default)]
struct Share {
    complete: u64,
    total: u64,
}

impl Share {
    /// `frames` are the user frames, outermost first. A sample without any is not counted.
    fn add<'a>(&mut self, frames: impl Iterator<Item = &'a str>) {
        let names: Vec<_> = frames.take(OUTER_FRAMES).collect();
        if !names.is_empty() {
            self.total += 1;
            self.complete += u64::from(names.iter().any(|it| is_entry(it)));
        }
    }

    fn text(&self) -> String {
        let percent = 100.0 * self.complete as f64 / self.total as f64;
        format!("{percent:.2}% of {}", self.total)
    }
}

/// glibc has many names for each function, such as `__GI___clone3` and `__libc_start_main_alias_2`.
fn is_entry(name: &str) -> bool {
    let name = name.split(['@', ' ']).next().unwrap();
    let name = name.trim_start_matches('_').trim_start_matches("GI_");
    let name = name.trim_start_matches('_').trim_end_matches(".abi0");
    name.starts_with("libc_start_") || ENTRIES.contains(&name)
}

pub fn stacks_of_real_programs() {
    let sandbox = Sandbox::enter();
    prepare(&sandbox);
    let _wine = Wine::start(&sandbox, "windows_game.c");
    let tracyd = Tracyd::new(BINARY, &sandbox);
    println!("Samples whose stack is complete, at {RATE} Hz. One run each.\n");
    println!(
        "| Program | tracyd | No user context | perf, frame pointers | perf, DWARF 64 KiB | samply |\n|---|---|---|---|---|---|"
    );
    for (name, script) in PROGRAMS {
        let report = tracyd.report(&tracyd.run(&["-F", RATE], "sh", &["-c", script]).finish());
        let count = |key: &str| report["samples"][key].as_u64().unwrap();
        // They have no stack to complete, and the peers' figures leave them out too.
        let ours = Share {
            complete: count("complete") - count("without_user_context"),
            total: count("total") - count("without_user_context"),
        };
        println!(
            "| {name} | {} | {} | {} | {} | {} |",
            ours.text(),
            count("without_user_context"),
            perf(&sandbox, "fp", script).text(),
            perf(&sandbox, "dwarf,65528", script).text(),
            samply(&sandbox, script).text()
        );
    }
}

/// A source file that keeps rustc busy.
pub fn rust_tests(count: usize) -> String {
    let test = |it| {
        format!(
            "#[test] fn t{it}() {{ let mut v: Vec<_> = (0..{it}).map(|it| (it.to_string(), [it; {it}])).collect(); v.sort(); }}\n"
        )
    };
    (1..=count).map(test).collect()
}

fn prepare(sandbox: &Sandbox) {
    for (source, libraries) in [
        ("deep.c", &[][..]),
        ("assembly_libraries.c", &["-lcrypto", "-lopenblas"]),
        ("fibers.cpp", &["-lboost_context"]),
    ] {
        let program = Program::new(source).flags(&["-O2", "-fomit-frame-pointer"]);
        sandbox.copy(&program.flags(libraries).build());
    }
    fs::write(sandbox.path("tests.rs"), rust_tests(5)).unwrap();
    let query = "select count(distinct md5(i::text)) from generate_series(1, 700000) i";
    fs::write(sandbox.path("query"), query).unwrap();
    let script = "for source; do GOCACHE=$PWD/cache go build $source; done
        setpriv --reuid nobody /usr/lib/postgresql/*/bin/initdb --no-sync --no-locale database";
    let mut shell = sandbox.command("sh");
    Process::spawn(
        shell
            .args(["-ec", script, "sh"])
            .arg(Program::new("trees.go").source())
            .arg(Program::new("cgo.go").source()),
    )
    .success();
}

fn perf(sandbox: &Sandbox, method: &str, script: &str) -> Share {
    let record = format!(
        "record -B -N --no-bpf-event -m 8M -e cpu-clock -F {RATE} --call-graph {method} sh -c"
    );
    Process::spawn(sandbox.command("perf").args(record.split(' ')).arg(script)).success();
    let print = "script -i perf.data --no-inline --max-stack 8000 -F ip,sym".split(' ');
    // Its unwinding can outlast the deadline of a `Process`.
    let output = sandbox.command("perf").args(print).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "perf script failed");
    let mut share = Share::default();
    for sample in text.split("\n\n") {
        let frames = sample
            .lines()
            .rev()
            .filter_map(|line| line.trim().split_once(' '));
        let user =
            frames.filter(|(address, _)| !(address.len() == 16 && address.starts_with("ffff")));
        share.add(user.map(|(_, name)| name));
    }
    share
}

fn samply(sandbox: &Sandbox, script: &str) -> Share {
    Process::spawn(samply::record(sandbox, RATE).args(["sh", "-c", script])).success();
    let mut share = Share::default();
    for stack in samply::stacks(sandbox) {
        share.add(stack.iter().map(String::as_str));
    }
    share
}
