//! Every instruction has gdb's callers, with and without pointer authentication.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use tracyd_test_support::{Arm64, Machine, Process, checkout};

use crate::steps::Outcomes;

const SIGNED: &str = "-mbranch-protection=standard";
const BARE: &str =
    "-O2 -ffreestanding -nostdlib -static -fasynchronous-unwind-tables -Wl,-z,max-page-size=4096";
/// Each recording's name, and how its program is built.
pub const RECORDINGS: [(&str, [&str; 2]); 4] = [
    ("gcc", ["gcc -fomit-frame-pointer", ""]),
    ("gcc-signed", ["gcc", SIGNED]),
    ("clang", ["clang", ""]),
    ("clang-signed", ["clang -fomit-frame-pointer", SIGNED]),
];
const IN_BARE: &[&str] = &[
    "leaf",
    "tail_call",
    "realign",
    "large_frame",
    "on_signal",
    "system_call",
    "leave",
];

/// The recordings are kept here. `RECORD=1` has the long test replace them.
pub fn recorded(name: &str) -> PathBuf {
    checkout()
        .join("symbolize/aarch64/tests/recorded")
        .join(name)
}

pub fn recorded_log(name: &str) -> String {
    let packed = File::open(recorded(name).with_extension("gz")).unwrap();
    std::io::read_to_string(GzDecoder::new(packed)).unwrap()
}

fn assert_whole(outcomes: &Outcomes, functions: &[&str]) {
    outcomes.assert_agree(functions);
    assert_eq!(outcomes.total("cut"), 0);
}

#[test]
fn recorded_stacks_have_the_callers_that_gdb_gave() {
    for (name, _) in RECORDINGS {
        let outcomes = Outcomes::of(&recorded_log(name), |_| recorded(name));
        assert_whole(&outcomes, IN_BARE);
    }
}

/// Builds each program, and has gdb step through it from `main` on. Returns the logs, and their folder.
fn record(programs: &[(&str, String)]) -> (Vec<String>, tempfile::TempDir) {
    let (root, dir) = (Arm64::fetch(), tempfile::tempdir().unwrap());
    let script = checkout().join("symbolize/tests/symbolize/programs/callers.py");
    let mut machine = Machine::arm64(true).cpus(1).file(script);
    for (name, command) in programs {
        let words = root.cross(command.split_whitespace().map(String::from).collect());
        let mut compiler = Command::new(&words[0]);
        compiler.current_dir(checkout().join("symbolize"));
        Process::spawn(
            compiler
                .args(&words[1..])
                .arg("-o")
                .arg(dir.path().join(name)),
        )
        .success();
        machine = machine.file(dir.path().join(name));
    }
    let mut guest = machine.boot();
    guest.success("grep -qw paca /proc/cpuinfo");
    let mut log = |name| {
        guest.success(&format!(
            "FIRST=main STEPS=/work/steps gdb -nx -batch -x callers.py ./{name} >&2; gzip -f steps"
        ));
        let packed = dir.path().join("steps.gz");
        guest.fetch("steps.gz", &packed);
        guest.fetch("steps.vdso", &dir.path().join("steps.vdso"));
        std::io::read_to_string(GzDecoder::new(File::open(packed).unwrap())).unwrap()
    };
    (programs.iter().map(|it| log(it.0)).collect(), dir)
}

#[test]
#[ignore = "long: boots a guest"]
fn a_bare_program_has_the_callers_that_gdb_gives() {
    let programs = RECORDINGS.map(|(name, words)| {
        (
            name,
            format!("{} {BARE} aarch64/tests/aarch64/bare.c", words.join(" ")),
        )
    });
    let (logs, dir) = record(&programs);
    for (log, (name, _)) in logs.iter().zip(programs) {
        let log = String::from_iter(log.split_inclusive('\n').filter(|it| !it.contains(".vdso")));
        let (log, program) = (log.replace("/work/", ""), dir.path().join(name));
        if std::env::var_os("RECORD").is_some() {
            fs::write(recorded(name), fs::read(&program).unwrap()).unwrap();
            let packed = File::create(recorded(name).with_extension("gz")).unwrap();
            (GzEncoder::new(packed, Compression::best()).write_all(log.as_bytes())).unwrap();
        }
        assert_whole(&Outcomes::of(&log, |_| program.clone()), IN_BARE);
    }
}

#[test]
#[ignore = "long: boots a guest, where gdb single-steps whole programs"]
fn programs_on_glibc_have_the_callers_that_gdb_gives() {
    let tour = "gcc -O2 -fomit-frame-pointer -fno-optimize-sibling-calls -Wl,-z,lazy tests/symbolize/programs/tour.c";
    let throw = "g++ -O2 -Wl,-z,now,--as-needed -static-libstdc++ -static-libgcc tests/symbolize/programs/throw.cpp";
    let programs = [
        ("tour", tour.into()),
        ("tour-signed", format!("{tour} {SIGNED}")),
        ("throw", throw.into()),
        ("throw-signed", format!("{throw} {SIGNED}")),
    ];
    let ((logs, dir), root) = (record(&programs), Arm64::fetch());
    let locate = |path: &Path| {
        path.strip_prefix("/work")
            .map_or_else(|_| root.path(path), |it| dir.path().join(it))
    };
    let all = Vec::from_iter(logs.iter().map(|log| Outcomes::of(log, locate)));
    for (outcomes, (name, _)) in all.iter().zip(programs) {
        match name.starts_with("tour") {
            true => assert_whole(
                outcomes,
                &["compare", "realign", "on_signal", "on_null_call", "leave"],
            ),
            false => assert_whole(
                outcomes,
                &["_Unwind_RaiseException", "guarded", "on_signal"],
            ),
        }
    }
}
