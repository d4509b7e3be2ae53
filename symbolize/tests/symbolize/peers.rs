//! Our answers beside those of gdb and llvm-symbolizer.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use object::{Object, ObjectSymbol, SymbolKind};
use tracyd_symbolize::{ModuleOffset, SourceFrame, Symbols, demangle};
use tracyd_test_support::large::{Ceph, pants_engine};

use crate::build::{Binary, open, run, source_path};
use crate::steps::Outcomes;

const ADDRESSES: usize = 10_000;

#[test]
#[ignore = "long: gdb single-steps a whole program"]
fn every_instruction_has_the_callers_that_gdb_gives() {
    let binary = Binary::build(
        "g++ -O2 -fomit-frame-pointer -Wl,-z,lazy,--as-needed -static-libstdc++ -static-libgcc",
        "throw.cpp",
    );
    let log = binary.path.with_extension("steps");
    let mut gdb = Command::new("gdb");
    gdb.args(["-nx", "-batch", "-x"])
        .arg(source_path("callers.py"));
    let output = gdb.arg(&binary.path).env("STEPS", &log).output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let log = std::fs::read_to_string(log).unwrap();
    let functions = [
        "_start",
        "raise@plt",
        "_Unwind_RaiseException",
        "guarded",
        "on_signal",
    ];
    let outcomes = Outcomes::of(&log, Path::to_owned);
    outcomes.assert_agree(&functions);
    assert!(outcomes.total("cut") * 100 < outcomes.total("same"));
}

/// Addresses in random functions, each with all the names of its function.
fn random_addresses(path: &Path) -> Vec<(u64, Vec<String>)> {
    let bytes = std::fs::read(path).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let mut functions: Vec<_> = file
        .symbols()
        .filter(|it| it.kind() == SymbolKind::Text)
        .collect();
    functions.retain(|it| it.size() > 0 && it.is_definition());
    functions.sort_by_key(|it| it.address());
    let functions: Vec<_> = functions
        .chunk_by(|a, b| a.address() == b.address())
        .collect();
    let labels: BTreeMap<_, _> = (file.symbols().filter(|it| it.size() == 0))
        .map(|it| (it.address(), it))
        .collect();
    let mut random = fastrand::Rng::with_seed(1);
    let pick = |_| {
        let aliases = functions[random.usize(..functions.len())];
        let start = aliases[0].address();
        let address = start + random.u64(..aliases[0].size());
        // llvm-symbolizer mistakes a label in assembly for a function.
        let symbols = aliases
            .iter()
            .chain(labels.range(start..=address).map(|it| it.1));
        let names = symbols.map(|it| demangle(it.name_bytes().unwrap()));
        (address, names.collect())
    };
    (0..ADDRESSES).map(pick).collect()
}

/// llvm-symbolizer gives mangled names, so that the two demanglers are not what is compared.
fn assert_agrees_with_llvm(path: &Path, least_with_lines: usize) {
    let addresses = random_addresses(path);
    let mut llvm = Command::new("llvm-symbolizer");
    llvm.args(["--no-demangle", "--obj"]).arg(path);
    let output = llvm
        .args(addresses.iter().map(|(it, _)| format!("{it:#x}")))
        .output()
        .unwrap();
    let output = String::from_utf8(output.stdout).unwrap();
    let answers: Vec<_> = output.trim_end().split("\n\n").collect();
    assert_eq!(answers.len(), ADDRESSES);
    let mut symbols = Symbols::new(&open(path));
    let (mut with_lines, mut inlined, mut differences) = (0, 0, Vec::new());
    for ((address, aliases), answer) in addresses.into_iter().zip(answers) {
        let ours = symbols.resolve(ModuleOffset(address)).unwrap().frames;
        let lines: Vec<_> = answer.lines().collect();
        let theirs = lines.as_chunks::<2>().0;
        let agrees = |(ours, [name, place]): (&SourceFrame, &[&str; 2])| {
            let [_column, line, file] = place.rsplitn(3, ':').collect::<Vec<_>>()[..] else {
                panic!("{place}")
            };
            let same_place = ours.line.unwrap_or(0) == line.parse::<u32>().unwrap()
                && (line == "0" || ours.file.as_deref() == Some(file));
            // For the real function, llvm-symbolizer picks any one of its symbols.
            let theirs = demangle(name.as_bytes());
            // Of those, `f.cold` is a part of `f`. Our names add scopes, arguments and numbers.
            let is_ours = |ours: &str, name: &str| {
                let name = name.split('.').next().unwrap();
                ours.contains(name.strip_suffix("{{closure}}").unwrap_or(name))
            };
            let is_ours = |name: &String| {
                let bare = name
                    .split('<')
                    .next()
                    .filter(|it| !it.is_empty() && !it.contains("::"));
                is_ours(&ours.function, bare.unwrap_or(name))
                    || ours.function.ends_with(" or others")
            };
            same_place
                && (is_ours(&theirs) || aliases.contains(&theirs) && aliases.iter().any(is_ours))
        };
        with_lines += usize::from(ours[0].line.is_some());
        inlined += usize::from(ours.len() > 1);
        if ours.len() != theirs.len() || !ours.iter().zip(theirs).all(agrees) {
            differences.push(format!("{address:#x}: {ours:?}\nagainst {answer}"));
        }
    }
    println!("{path:?}: {with_lines} with lines, {inlined} inlined");
    assert!(
        differences.is_empty(),
        "{} differ:\n{}",
        differences.len(),
        differences.join("\n")
    );
    assert!(with_lines >= least_with_lines);
}

#[test]
fn gccs_thread_sanitizer_is_named_as_llvm_names_it() {
    let path = run("gcc -print-file-name=libtsan.so", &[]);
    assert_agrees_with_llvm(Path::new(path.trim()), 0);
}

#[test]
fn this_rust_program_is_named_as_llvm_names_it() {
    assert_agrees_with_llvm(&std::env::current_exe().unwrap(), ADDRESSES / 10);
}

#[test]
#[ignore = "long: downloads and reads 240 MB of debug information"]
fn a_large_cpp_library_is_named_as_llvm_names_it() {
    assert_agrees_with_llvm(&Ceph::fetch().largest_debug_file(), ADDRESSES * 9 / 10);
}

#[test]
#[ignore = "long: downloads and reads 120 MB of debug information"]
fn a_large_rust_library_is_named_as_llvm_names_it() {
    assert_agrees_with_llvm(&pants_engine(), ADDRESSES / 2);
}
