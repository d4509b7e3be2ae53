//! Real processes. Most are single-stepped, and at each instruction the unwinder's callers are
//! compared with the calls that were seen to happen.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::time::Duration;

use nix::libc::SYS_mmap;
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::WaitStatus;
use tracyd_symbolize::{End, ProcessAddress, Registers};

use crate::build::Binary;
use crate::tracee::{Tracee, registers};

const MAX_INSTRUCTION: u64 = 15;

/// The frames that a thread has yet to go back to.
#[derive(Default)]
struct ShadowStack {
    /// The stack pointer at which each is left, and the address that its frame should show.
    callers: Vec<(ProcessAddress, ProcessAddress)>,
    previous: Option<Registers>,
    entering_handler: bool,
}

impl ShadowStack {
    fn advance(&mut self, tracee: &Tracee, now: Registers) {
        let Some(before) = self.previous.replace(now) else {
            return;
        };
        let top = || ProcessAddress(tracee.word(now.sp()).unwrap());
        if std::mem::take(&mut self.entering_handler) {
            self.callers.extend([
                (before.sp(), before.ip()),
                (now.sp().wrapping_add(8), top()),
            ]);
        } else if now.sp() == before.sp().wrapping_sub(8)
            && (1..=MAX_INSTRUCTION).contains(&top().0.wrapping_sub(before.ip().0))
        {
            self.callers.push((before.sp(), top().wrapping_sub(1)));
        } else {
            // The alternate signal stack lies below the usual one.
            self.callers.retain(|&(sp, _)| sp > now.sp());
        }
    }
}

#[derive(Default)]
struct Steps {
    /// The functions in which a stack stopped short.
    cut: BTreeSet<String>,
    /// Names joined by spaces, innermost first.
    complete: BTreeSet<String>,
}

impl Steps {
    /// Fails at the first wrong frame.
    fn through(binary: &Binary) -> Self {
        let mut tracee = Tracee::start(&binary.path, &[]);
        let mut threads = HashMap::<_, ShadowStack>::new();
        let mut stacks = HashSet::new();
        ptrace::step(tracee.pid, None).unwrap();
        loop {
            let (thread, signal) = match tracee.wait() {
                WaitStatus::Exited(pid, status) if pid == tracee.pid => {
                    break assert_eq!(status, 0);
                }
                WaitStatus::Exited(..) => continue,
                WaitStatus::Stopped(thread, signal) => {
                    (thread, Some(signal).filter(|&it| it != Signal::SIGTRAP))
                }
                WaitStatus::PtraceEvent(thread, ..) => (thread, None),
                other => panic!("{other:?}"),
            };
            let Some((registers, system_call)) = registers(thread) else {
                continue;
            };
            if system_call == SYS_mmap {
                tracee.read_mappings();
            }
            let shadow = threads.entry(thread).or_default();
            shadow.advance(&tracee, registers);
            shadow.entering_handler = signal.is_some();
            let (frames, end) = tracee.unwind(registers);
            let leaf = [(registers.sp(), registers.ip())];
            let expected: Vec<_> = (leaf.iter().chain(shadow.callers.iter().rev()))
                .filter_map(|&(sp, address)| Some((sp, tracee.space.locate(address)?)))
                .collect();
            let found: Vec<_> = (frames.iter())
                .map(|it| (it.stack_pointer, (it.module, it.offset)))
                .collect();
            assert!(
                expected.starts_with(&found) && (end != End::Complete || found == expected),
                "{end}: {:?} is {found:x?}, not {expected:x?}",
                tracee.names(&frames),
            );
            stacks.insert((frames, end));
            // The process may exit under a stopped thread.
            ptrace::step(thread, signal).ok();
        }
        let mut steps = Self::default();
        for (frames, end) in stacks {
            let names = tracee.names(&frames);
            if end == End::Complete {
                steps.complete.insert(names.join(" "));
            } else {
                steps.cut.insert(names.last().cloned().unwrap_or_default());
            }
        }
        steps
    }

    /// Some complete stack has these functions in this order, the first as its leaf.
    fn assert_saw(&self, functions: &[&str]) {
        let matches = |stack: &String| {
            let mut names = stack.split(' ');
            stack.starts_with(functions[0])
                && functions.iter().all(|it| names.any(|name| name == *it))
        };
        assert!(
            self.complete.iter().any(matches),
            "no stack has {functions:?}"
        );
    }
}

fn tour(command: &str) -> Steps {
    let command =
        format!("{command} -O2 -g -fomit-frame-pointer -fno-optimize-sibling-calls -pthread");
    let steps = Steps::through(&Binary::build(&command, "tour.c"));
    steps.assert_saw(&["compare", "sort", "main", "_start"]);
    steps.assert_saw(&["touch", "realign", "main"]);
    steps.assert_saw(&["touch", "on_signal", "interrupt", "main"]);
    steps.assert_saw(&["touch", "worker"]);
    steps.assert_saw(&[
        "touch",
        "leave",
        "last_call",
        "on_null_call",
        "call_null",
        "main",
    ]);
    steps
}

fn complete_tour(command: &str) -> Steps {
    let steps = tour(command);
    assert_eq!(steps.cut, BTreeSet::new());
    steps
}

#[test]
fn glibc_with_lazy_binding() {
    let steps = complete_tour("gcc -fuse-ld=bfd -Wl,-z,lazy");
    steps.assert_saw(&["qsort@plt", "sort", "main"]);
    steps.assert_saw(&["__vdso_clock_gettime", "clock_gettime", "main"]);
    steps.assert_saw(&["__do_global_dtors_aux", "exit", "leave"]);
}

#[test]
fn lld_whose_plt_has_no_tables() {
    complete_tour("clang -fuse-ld=lld -Wl,-z,lazy").assert_saw(&["qsort@plt", "sort", "main"]);
}

#[test]
fn mold_without_pie() {
    complete_tour("gcc -fuse-ld=mold -no-pie -Wl,-z,lazy").assert_saw(&[
        "qsort@plt",
        "sort",
        "main",
    ]);
}

#[test]
fn static_without_a_table_header() {
    complete_tour("gcc -static -Wl,--no-eh-frame-hdr");
}

#[test]
fn static_pie_with_debug_frame_only() {
    complete_tour("gcc -static-pie -fno-asynchronous-unwind-tables");
}

#[test]
fn musl_which_has_no_tables() {
    complete_tour("musl-gcc -static");
}

#[test]
fn musl_as_a_library() {
    let steps = tour("musl-gcc");
    steps.assert_saw(&["compare", "qsort_r", "sort"]);
    steps.assert_saw(&["_Exit", "exit", "leave", "main"]);
}

#[test]
fn assembly_without_symbols_whose_tables_are_missing_or_wrong() {
    let steps = Steps::through(&Binary::build("gcc -s", "handwritten.s"));
    assert_eq!(steps.cut, BTreeSet::new());
}

/// Stops a program 500 times as it runs.
fn assert_complete_samples(program: &str, arguments: &[&str]) {
    const SAMPLES: usize = 500;
    let mut tracee = Tracee::start(Path::new(program), arguments);
    let mut cut = Vec::new();
    for _ in 0..SAMPLES {
        ptrace::cont(tracee.pid, None).unwrap();
        std::thread::sleep(Duration::from_micros(500));
        ptrace::interrupt(tracee.pid).unwrap();
        tracee.wait();
        tracee.read_mappings();
        let (frames, end) = tracee.unwind(registers(tracee.pid).unwrap().0);
        if end != End::Complete {
            cut.push((end, tracee.names(&frames)));
        }
    }
    assert!(cut.len() * 100 < SAMPLES, "{cut:#?}");
}

#[test]
fn perl() {
    let script =
        r#"while (1) { my %h = map { ("k$_" =~ s/1/x/gr, $_) } 1..999; @s = sort keys %h }"#;
    assert_complete_samples("/usr/bin/perl", &["-e", script]);
}

#[test]
fn xz() {
    // Far more input than the samples leave it time for.
    let mut arguments = vec!["-T1", "-c", "-9"];
    arguments.extend(["/usr/bin/perl"; 1000]);
    assert_complete_samples("/usr/bin/xz", &arguments);
}
