//! Our answers beside those of gdb and llvm-symbolizer.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::process::Command;

use object::{Object, ObjectSymbol, SymbolKind};
use tracyd_symbolize::{
    AddressSpace, End, FileOffset, Mapping, Memory, ModuleOffset, ProcessAddress, Registers,
    SourceFrame, Symbols, Unwinder, demangle,
};
use tracyd_test_support::large::{Ceph, pants_engine};

use crate::build::{Binary, open, run, source_path};

const RED_ZONE: u64 = 128;
const ADDRESSES: usize = 10_000;

struct Stack {
    start: ProcessAddress,
    hex: String,
}

impl Memory for Stack {
    fn read_u64(&self, address: ProcessAddress) -> Option<u64> {
        let offset = usize::try_from(address.bytes_after(self.start)?.checked_mul(2)?).ok()?;
        Some(number(self.hex.get(offset..)?.get(..16)?).swap_bytes())
    }
}

fn number(hex: &str) -> u64 {
    u64::from_str_radix(hex, 16).unwrap()
}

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
    let (mut space, mut unwinder) = (AddressSpace::new(), Unwinder::new());
    let (mut images, mut symbols) = (HashMap::new(), HashMap::new());
    let (mut frames, mut outcomes) = (Vec::new(), BTreeMap::<_, u32>::new());
    for line in log.lines() {
        if let ["map", start, end, offset, path] = line.splitn(5, ' ').collect::<Vec<_>>()[..] {
            let image = images.entry(path).or_insert_with(|| open(Path::new(path)));
            symbols.entry(path).or_insert_with(|| Symbols::new(image));
            space.map(Mapping {
                start: ProcessAddress(number(start)),
                end: ProcessAddress(number(end)),
                file_offset: FileOffset(number(offset)),
                image: Some(image.clone()),
                anonymous: false,
                module: path,
            });
            continue;
        }
        let parts: Vec<_> = line["step".len()..].split('|').map(str::trim).collect();
        let numbers = |text: &str| text.split(' ').map(number).collect::<Vec<_>>();
        let registers = Registers::new(numbers(parts[0]).try_into().unwrap());
        let stack = Stack {
            start: registers.sp().wrapping_sub(RED_ZONE),
            hex: parts[1].into(),
        };
        let end = unwinder.unwind(&space, registers, &stack, &mut frames);
        // Past the entry point gdb goes on, with words that are no addresses.
        let [theirs, seen] = [parts[2], parts[3]].map(|part| -> Vec<_> {
            let addresses = numbers(part).into_iter();
            addresses
                .map_while(|it| space.locate(ProcessAddress(it)))
                .collect()
        });
        let agrees = |others: &[(&str, ModuleOffset)]| {
            frames.iter().zip(others).all(|(ours, &(module, offset))| {
                ours.module == module
                    && (ours.offset..=ours.offset.wrapping_add(1)).contains(&offset)
            })
        };
        let outcome = match (frames.len().cmp(&theirs.len()), end) {
            _ if !agrees(&theirs) => "other",
            (Ordering::Equal, End::Complete) => "same",
            (Ordering::Less, End::Complete) => "other",
            (Ordering::Less | Ordering::Equal, _) => "cut",
            // gdb stops short in the C runtime's stubs, and in libc until the loader announces it.
            (Ordering::Greater, _) if frames.len() == seen.len() && agrees(&seen) => "further",
            (Ordering::Greater, _) => "other",
        };
        let leaf = symbols
            .get_mut(frames[0].module)
            .unwrap()
            .resolve(frames[0].offset);
        let leaf = leaf.map_or(String::new(), |mut it| it.frames.pop().unwrap().function);
        if outcome == "other" {
            println!("{outcome} in {leaf}: {frames:x?} against {theirs:x?}");
        }
        *outcomes.entry((outcome, leaf)).or_default() += 1;
    }
    let total = |wanted| -> u32 {
        let counts = outcomes.iter().filter(|((it, _), _)| *it == wanted);
        counts.map(|(_, count)| count).sum()
    };
    println!(
        "same {}, further {}, cut {}, other {}",
        total("same"),
        total("further"),
        total("cut"),
        total("other")
    );
    assert_eq!(total("other"), 0);
    assert!(total("cut") * 100 < total("same"));
    for function in [
        "_start",
        "raise@plt",
        "_Unwind_RaiseException",
        "guarded",
        "on_signal",
    ] {
        assert!(
            outcomes.contains_key(&("same", function.into())),
            "{function}"
        );
    }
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
            // Of those, `f.cold` is a part of `f`.
            let is_ours = |name: &String| {
                let rest = name.strip_prefix(&ours.function);
                rest.is_some_and(|it| it.is_empty() || it.starts_with('.'))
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
