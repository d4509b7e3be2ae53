//! Whatever a binary, the registers and the stack hold, unwinding and naming come to an end.
//!
//! The input is the registers, the words of the stack, and an ELF or PE file.

use std::cell::RefCell;
use std::fs;
use std::process::Command;
use std::sync::Arc;

use tracyd_ebpf::{INSTRUCTION_POINTER as IP, REGISTER_NAMES, STACK_POINTER as SP};
use tracyd_symbolize::{
    AddressSpace, FileOffset, Image, MAX_FRAMES, Mapping, Memory, ModuleOffset, ProcessAddress,
    Registers, Segment, Symbols, Unwinder,
};
use tracyd_test_support::Process;

const REGISTERS: usize = REGISTER_NAMES.len();
const STACK_WORDS: usize = 47;
const STATE_BYTES: usize = 8 * (REGISTERS + STACK_WORDS);
const FP: usize = if cfg!(target_arch = "aarch64") { 29 } else { 6 };
const STACK: u64 = 0x7000_0000;
const JIT: u64 = 0x6000_0000;

struct Stack<'a>(&'a [[u8; 8]]);

impl Memory for Stack<'_> {
    fn read_u64(&self, address: ProcessAddress) -> Option<u64> {
        let word = self.0.get(address.0.checked_sub(STACK)? as usize / 8)?;
        Some(u64::from_le_bytes(*word))
    }
}

fn parse(input: &[u8]) -> Option<([u64; REGISTERS], Stack<'_>, Arc<Image>)> {
    let (state, file) = input.split_at_checked(STATE_BYTES)?;
    let (registers, stack) = state.as_chunks().0.split_first_chunk()?;
    let image = Arc::new(Image::from_bytes(file.to_vec()).ok()?);
    Some((registers.map(u64::from_le_bytes), Stack(stack), image))
}

fn code(image: &Image) -> impl Iterator<Item = &Segment> {
    image.segments().iter().filter(|it| it.executable).take(4)
}

/// `first`, and `count` places spread over the code.
fn places(image: &Image, first: u64, count: u64) -> Vec<u64> {
    let spread = code(image).take(1).flat_map(|segment| {
        let step = segment.size / count + 1;
        (0..count).map(move |index| {
            segment
                .module_offset
                .0
                .wrapping_add(step.wrapping_mul(index))
                .wrapping_add(first % step)
        })
    });
    spread.chain([first]).collect()
}

pub fn unwind(input: &[u8]) -> u64 {
    thread_local!(static UNWINDER: RefCell<Unwinder> = RefCell::default());
    let Some((mut registers, stack, image)) = parse(input) else {
        return 0;
    };
    let mut space = AddressSpace::new();
    space.map(Mapping {
        start: ProcessAddress(JIT),
        end: ProcessAddress(JIT + 0x1000),
        file_offset: FileOffset(JIT),
        image: None,
        anonymous: true,
        module: 'j',
    });
    for segment in code(&image) {
        let start = ProcessAddress(segment.module_offset.0);
        space.map(Mapping {
            start,
            end: start.saturating_add(segment.size),
            file_offset: segment.file_offset,
            image: Some(image.clone()),
            anonymous: false,
            module: 'e',
        });
    }
    let (mut frames, mut callers) = (Vec::new(), 0);
    for place in places(&image, registers[IP], 24) {
        registers[IP] = place;
        UNWINDER.with_borrow_mut(|it| {
            it.unwind(&space, Registers::new(registers), &stack, &mut frames)
        });
        assert!(frames.len() <= MAX_FRAMES);
        callers += frames.len().saturating_sub(1) as u64;
    }
    callers
}

pub fn name(input: &[u8]) -> u64 {
    let Some((registers, _, image)) = parse(input) else {
        return 0;
    };
    image.stated_build_id();
    let (mut symbols, mut named) = (Symbols::new(&image), 0);
    for place in places(&image, registers[IP], 12) {
        if let Some(found) = symbols.resolve(ModuleOffset(place)) {
            assert!(!found.frames.is_empty());
            symbols.function_code(found.function_start, found.function_size.min(256));
            symbols.scopes(ModuleOffset(place));
            named += 1;
        }
    }
    named
}

pub fn unwinding_seeds() -> Vec<Vec<u8>> {
    seeds(&[
        ("gcc -s -Wl,-e,root", "frames.s"),
        ("gcc -Wl,-e,_start", "languages.s"),
        ("gcc -Wl,-e,main", "handwritten.s"),
        ("gcc -O2 -s -Wl,-z,lazy", "tour.c"),
        ("gcc -O2 -s -Wl,--no-eh-frame-hdr", "tour.c"),
        ("gcc -O1 -g1 -fno-asynchronous-unwind-tables", "tour.c"),
        ("x86_64-w64-mingw32-gcc -O2 -s", "windows.c"),
    ])
}

pub fn naming_seeds() -> Vec<Vec<u8>> {
    seeds(&[
        ("gcc -O2 -g1 -gz=zlib", "tour.c"),
        ("gcc -O2 -gdwarf-4", "tour.c"),
        ("gcc -Wl,-e,_start", "languages.s"),
        ("g++ -O2 -g1", "inline.cpp"),
        (
            "clang++ -O2 -gline-tables-only -fdebug-info-for-profiling",
            "inline.cpp",
        ),
        ("gcc -Wa,--defsym,DEPTH=4", "nested.s"),
        ("x86_64-w64-mingw32-gcc -O2 -g1 -Wl,--build-id", "windows.c"),
    ])
}

/// Small libraries, each with stacks that hold addresses of its code and of the stack itself.
fn seeds(builds: &[(&str, &str)]) -> Vec<Vec<u8>> {
    const SMALL_PE: &str = "-shared -nostdlib -Wl,-e,0";
    const SMALL_ELF: &str =
        "-shared -fPIC -nostdlib -Wl,-z,max-page-size=16,-z,common-page-size=16,-z,norelro";
    let programs = tracyd_test_support::checkout().join("symbolize/tests/symbolize/programs");
    let (output, mut seeds) = (tempfile::tempdir().unwrap(), Vec::new());
    let (output, mut random) = (output.path().join("seed.out"), fastrand::Rng::with_seed(0));
    for (command, source) in builds {
        let small = match command.contains("mingw") {
            true => SMALL_PE,
            false => SMALL_ELF,
        };
        let mut words = command.split(' ').chain(small.split(' '));
        let mut command = Command::new(words.next().unwrap());
        Process::spawn(
            command
                .args(words)
                .arg(programs.join(source))
                .arg("-o")
                .arg(&output),
        )
        .success();
        let file = fs::read(&output).unwrap();
        let image = Image::from_bytes(file.clone()).unwrap();
        let segment = code(&image).next().unwrap();
        for _ in 0..4 {
            let mut words = [0; REGISTERS + STACK_WORDS].map(|_| match random.u8(..16) {
                0 => JIT + 16,
                1..4 => STACK + 8 * random.u64(..STACK_WORDS as u64),
                _ => segment.module_offset.0 + random.u64(..segment.size),
            });
            (words[SP], words[FP]) = (STACK + 16, STACK + 64);
            seeds.push([words.map(u64::to_le_bytes).as_flattened(), &file].concat());
        }
    }
    seeds
}
