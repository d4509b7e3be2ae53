//! The stacks of a crash, against those that gdb reads from the core file of the same death.

use std::collections::BTreeMap;
use std::path::Path;

use tracyd_report::{CrashFrame, CrashReport};
use tracyd_test_support::{Program, Sandbox};

use crate::helpers::crashes::crash_with_core;
use crate::helpers::profile::{optimized, text};

/// How far an overflowed stack is compared.
const DEPTH: usize = 300;

#[derive(Debug)]
struct GdbFrame {
    address: u64,
    /// Such as `main (crash.c:7)`.
    place: String,
    inlined: bool,
}

impl GdbFrame {
    /// From the output of `info frame`.
    fn parse(block: &str) -> Self {
        let line = match block
            .split_once("\n rip = 0x")
            .or(block.split_once("\n pc = 0x"))
        {
            Some((_, line)) => line.split_once(" saved ").unwrap().0,
            // On arm64 the command fails for the outermost frame, of which only the address is left.
            None => &block.split_once(" 0x").unwrap().1[..17],
        };
        let (address, place) = line.split_once([' ', ';']).unwrap();
        Self {
            address: u64::from_str_radix(address, 16).unwrap(),
            place: Vec::from_iter(place.split_whitespace()).join(" "),
            inlined: block.contains("inlined into frame"),
        }
    }
}

/// By thread id. tracyd shows the fault and not its handler, and only frames that are on the stack,
/// where gdb adds those of tail calls and a null call's target.
fn gdb_stacks(sandbox: &Sandbox, program: &Path, core: &Path) -> BTreeMap<u32, Vec<GdbFrame>> {
    let frames = format!("thread apply all frame apply {DEPTH} -c info frame");
    let mut args = vec![
        "-nx",
        "-batch",
        "-iex",
        "set auto-load off",
        "-iex",
        "set debug-file-directory",
    ];
    for command in [
        "set backtrace past-main",
        "set print frame-arguments none",
        "set language c",
        &frames,
    ] {
        args.extend(["-ex", command]);
    }
    args.extend([text(program), text(core)]);
    let output = sandbox.spawn("gdb", &args).success().stdout;
    let thread = |block: &str| {
        let tid = block
            .split_once("LWP ")
            .unwrap()
            .1
            .split_once(')')
            .unwrap()
            .0;
        let from_fault = block.rsplit("<signal handler called>").next().unwrap();
        let blocks = from_fault
            .split("\n#")
            .skip(1)
            .filter(|it| !it.contains(" tail call frame"));
        let frames = blocks
            .map(GdbFrame::parse)
            .filter(|frame| frame.address != 0);
        (tid.parse().unwrap(), frames.collect())
    };
    output.split("\nThread ").skip(1).map(thread).collect()
}

/// Every frame has gdb's address. Those in the program have its inlining, file and line too, and
/// outside the standard library its function, which gdb spells in its own way there.
fn agree(ours: &CrashFrame, gdb: &GdbFrame, crash: &CrashReport, source: &str) -> bool {
    let module = crash
        .modules
        .iter()
        .find(|it| it.path == ours.module)
        .unwrap();
    // A caller's offset lies inside its call.
    let is_there = gdb.address.wrapping_sub(module.base.0 + ours.offset) <= 1;
    let file = ours.file.rsplit('/').next().unwrap();
    let gdb_has_line = gdb.place.replace("::", "").contains(':');
    let has_line = !gdb_has_line || gdb.place.contains(&format!("{file}:{})", ours.line));
    let name = ours.function.split(['(', '<', '{']).next().unwrap();
    let has_name = !gdb.place.contains(source) || gdb.place.starts_with(&format!("in {name}"));
    is_there && ours.inlined == gdb.inlined && has_line && has_name
}

fn compare(program: Program, args: &[&str], threads: usize) {
    let (binary, source) = (
        program.build(),
        text(program.source()).rsplit('/').next().unwrap(),
    );
    let sandbox = Sandbox::enter();
    let (crash, core) = crash_with_core(&sandbox, &binary, args);

    let stacks = gdb_stacks(&sandbox, &binary, &core);
    assert_eq!((crash.threads.len(), stacks.len()), (threads, threads));
    for thread in &crash.threads {
        let gdb = &stacks[&thread.tid];
        // Whether a library has debug info differs from host to host, and gdb was given none.
        let ours = thread
            .frames
            .iter()
            .filter(|it| !it.inlined || *it.module == *text(&binary));
        let depth = if gdb.len() > DEPTH / 2 {
            gdb.len()
        } else {
            usize::MAX
        };
        let ours = Vec::from_iter(ours.take(depth));
        let differs = (ours.iter().zip(gdb)).find(|(ours, gdb)| !agree(ours, gdb, &crash, source));
        assert!(
            differs.is_none() && ours.len() == gdb.len(),
            "{args:?}: {differs:x?}\n{}\n{gdb:#x?}",
            crash.text()
        );
        assert!(
            !thread.crashed || gdb.iter().any(|it| it.place.contains(source)),
            "{gdb:#x?}"
        );
    }
}

#[test]
fn faults_and_aborts_in_c() {
    for mode in [
        "null",
        "null-call",
        "abort",
        "divide",
        "trap",
        "bus",
        "overflow",
    ] {
        // gdb chooses otherwise among several statements that begin at one instruction.
        let program = optimized("crash.c").flags(&["-gno-statement-frontiers"]);
        compare(program, &[mode, "4"], 4);
    }
}

#[test]
fn faults_that_a_handler_passes_on() {
    for mode in ["handler-abort", "handler-raise"] {
        compare(optimized("crash.c"), &[mode, "4"], 4);
    }
}

#[test]
fn an_uncaught_exception() {
    compare(optimized("crash_throw.cpp"), &[], 2);
}

#[test]
fn a_rust_panic_and_overflow() {
    let program = Program::new("crash_rust.rs").flags(&["-O", "-Cpanic=abort"]);
    compare(program.clone(), &[], 1);
    compare(program, &["overflow"], 2);
}
