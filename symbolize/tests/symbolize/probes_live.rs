//! Programs are single-stepped between two breakpoints. The hits of their probes are paired by the
//! stack pointer, and compared with the calls that were seen to happen.

use std::collections::{BTreeMap, HashMap, HashSet};

use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::WaitStatus;
use tracyd_symbolize::{Exit, ModuleOffset, Pattern, ProcessAddress, Symbols};

use crate::build::Binary;
use crate::tracee::{Tracee, register_words};

const BREAKPOINT: u8 = 0xcc;
const MAX_INSTRUCTION: u64 = 15;

type Place = (usize, ModuleOffset);

/// The probes of all functions whose names begin with `t_`.
#[derive(Default)]
struct Probes {
    /// Each has the function's name, and whether it repeats.
    entries: HashMap<Place, (String, bool)>,
    exits: HashMap<Place, Exit>,
    landings: HashSet<Place>,
}

impl Probes {
    fn find(tracee: &Tracee) -> Self {
        let mut probes = Self::default();
        for (module, image) in tracee.images() {
            let mut symbols = Symbols::new(image);
            for function in symbols.find_functions(&["t_*", "calls::t_*"].map(Pattern::new), 99) {
                let name = function.qualified_name().trim_start_matches("calls::");
                let sites = symbols.call_sites(&function).expect(name);
                if !name.contains("closure") {
                    let entry = (name.to_owned(), sites.entry_repeats);
                    probes.entries.insert((module, sites.entry.offset), entry);
                    let exits = sites.exits.into_iter();
                    probes
                        .exits
                        .extend(exits.map(|it| ((module, it.site.offset), it)));
                }
            }
            for landing in symbols.landings() {
                assert!(image.are_safe_probes(&[(landing.site.file_offset, None)], false));
                probes.landings.insert((module, landing.site.offset));
            }
        }
        probes
    }
}

/// Returns how many calls of each function an exit ended, and how many a landing did.
fn count_calls(binary: &Binary) -> BTreeMap<String, [u32; 2]> {
    let mut tracee = Tracee::start(&binary.path, &[]);
    ptrace::cont(tracee.pid, None).unwrap();
    let stopped = WaitStatus::Stopped(tracee.pid, Signal::SIGTRAP);
    assert_eq!(tracee.wait(), stopped);
    tracee.read_mappings();
    let probes = Probes::find(&tracee);
    let mut counts = BTreeMap::<String, [u32; 2]>::new();
    // The open calls by the probes, and where the return addresses of the real ones are.
    let (mut open, mut real) = (Vec::<(u64, &str)>::new(), Vec::new());
    let (mut previous_ip, mut previous_sp) = (0, 0);
    loop {
        let registers = ptrace::getregs(tracee.pid).unwrap();
        let (ip, sp) = (registers.rip, registers.rsp);
        let word = |address| tracee.word(ProcessAddress(address)).unwrap();
        if word(ip) as u8 == BREAKPOINT {
            assert_eq!(open, []);
            return counts;
        }
        if sp + 8 == previous_sp
            && (1..=MAX_INSTRUCTION).contains(&word(sp).wrapping_sub(previous_ip))
        {
            real.push(sp);
        }
        real.retain(|&it| it >= sp);
        (previous_ip, previous_sp) = (ip, sp);

        let place = tracee.space.locate(ProcessAddress(ip)).unwrap();
        if let Some((name, repeats)) = probes.entries.get(&place) {
            assert_eq!(real.last(), Some(&sp), "{name} is entered inside its frame");
            if !(*repeats && open.last() == Some(&(sp, name))) {
                assert!(open.last().is_none_or(|it| it.0 > sp), "{open:?} at {name}");
                open.push((sp, name));
            }
        }
        let is_taken = |it: &&Exit| it.is_taken(&register_words(&registers), registers.eflags);
        if probes.exits.get(&place).filter(is_taken).is_some() {
            let (entry_sp, name) = open.pop().expect("an exit has no entry");
            assert_eq!(entry_sp, sp, "{name} is left at {place:?}");
            counts.entry(name.into()).or_default()[0] += 1;
        }
        while let Some((_, name)) = open.pop_if(|it| it.0 <= sp && probes.landings.contains(&place))
        {
            counts.entry(name.into()).or_default()[1] += 1;
        }
        ptrace::step(tracee.pid, None).unwrap();
        assert_eq!(tracee.wait(), stopped);
    }
}

fn assert_counts(command: &str, source: &str, expected: &[(&str, [u32; 2])]) {
    let expected = expected
        .iter()
        .map(|&(name, counts)| (name.to_owned(), counts));
    let counts = count_calls(&Binary::build(command, source));
    assert_eq!(counts, expected.collect(), "{command}");
}

#[test]
fn each_call_in_c_has_one_entry_and_one_end() {
    let plain = "t_leaf t_empty t_tail t_conditional_tail t_pointer_tail t_table_tail t_loop \
        t_cold t_switch t_cold_case t_computed_goto t_large_frame t_catches";
    let mut expected: Vec<_> = plain.split(' ').map(|name| (name, [10, 0])).collect();
    expected.extend([
        ("t_recursive", [30, 0]),
        ("t_jumps", [5, 5]),
        ("t_jumped_over", [5, 5]),
    ]);
    for command in [
        "gcc -O0",
        "gcc -O2",
        "gcc -O2 -fcf-protection -D_FORTIFY_SOURCE=2 -fno-plt -rdynamic -s",
        "gcc -O2 -fno-pie -static",
        "gcc -O2 -fno-asynchronous-unwind-tables",
        "clang -Os",
        "clang -O2 -fuse-ld=lld -fcf-protection",
        "clang -O2 -fno-pie -no-pie",
        "musl-gcc -O2",
        "musl-gcc -O2 -static",
    ] {
        assert_counts(command, "calls.c", &expected);
    }
}

#[test]
fn the_calls_that_an_exception_leaves_end_where_it_is_caught() {
    let expected = [
        ("t_catches", [3, 0]),
        ("t_cleans_up", [2, 1]),
        ("t_throws", [2, 1]),
    ];
    for command in ["g++ -O2 -rdynamic -s", "clang++ -O2 -static-libstdc++"] {
        assert_counts(command, "calls.cpp", &expected);
    }
}

#[test]
fn the_calls_that_a_panic_leaves_end_where_it_is_caught() {
    for command in ["rustc -O", "rustc"] {
        assert_counts(
            command,
            "calls.rs",
            &[("t_catches", [3, 0]), ("t_panics", [2, 1])],
        );
    }
}
