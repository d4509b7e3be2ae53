//! PE images, as mingw and clang build them from `windows.c`.

use nix::sys::ptrace;
use tracyd_symbolize::{
    AddressSpace, End, FileOffset, Image, Mapping, ModuleOffset, ProcessAddress, Symbols, Unwinder,
};

use crate::build::{Binary, load};
use crate::tracee::{Tracee, registers};
use crate::words::{Fixture, STACK, Words, registers_at};

const MINGW: &str = "x86_64-w64-mingw32-gcc -nostdlib -Wl,-e,RtlUserThreadStart";
const CLANG: &str = "clang --target=x86_64-pc-windows-msvc -fuse-ld=lld -nostdlib \
    -Wl,/entry:RtlUserThreadStart,/subsystem:console";

fn build(compiler: &str, flags: &str) -> Binary {
    Binary::build_as("windows.exe", &format!("{compiler} {flags}"), "windows.c")
}

#[test]
fn each_instruction_has_the_callers_that_really_led_to_it() {
    let loader = Binary::build("gcc", "pe_loader.c");
    for (compiler, flags) in [
        (MINGW, "-O0"),
        (MINGW, "-O2"),
        (CLANG, "-O0"),
        (CLANG, "-O2"),
    ] {
        let binary = build(compiler, flags);
        let mut tracee = Tracee::start(&loader.path, &[binary.path.to_str().unwrap()]);
        ptrace::cont(tracee.pid, None).unwrap();
        tracee.wait();
        let image = binary.image();
        let code = image.segments().iter().find(|it| it.executable).unwrap();
        let start = ProcessAddress(code.module_offset.0);
        let end = start.wrapping_add(code.size);
        tracee.space.map(Mapping {
            start,
            end,
            file_offset: code.file_offset,
            image: Some(image.clone()),
            anonymous: false,
            module: 0,
        });
        let (mut returns, mut checked) = (Vec::new(), 0);
        loop {
            let before = registers(tracee.pid).unwrap().0;
            ptrace::step(tracee.pid, None).unwrap();
            tracee.wait();
            let now = registers(tracee.pid).unwrap().0;
            match ((start..end).contains(&now.ip()), checked) {
                (false, 0) => continue,
                (false, _) => break,
                (true, _) => checked += 1,
            }
            let top = tracee.word(now.sp()).unwrap();
            let has_pushed = now.sp() == before.sp().wrapping_sub(8);
            if has_pushed && (2..8).contains(&top.wrapping_sub(before.ip().0)) && checked > 1 {
                returns.push(top);
            }
            returns.pop_if(|it| *it == now.ip().0);
            let (frames, end) = tracee.unwind(now);
            let callers = Vec::from_iter(frames[1..].iter().rev().map(|it| it.offset.0 + 1));
            let place = format!("{compiler} {flags} at {:?}", now.ip());
            assert_eq!((&callers, end), (&returns, End::Complete), "{place}");
        }
        assert!(checked > 100);
    }
}

#[test]
fn a_machine_frame_leads_to_the_interrupted_instruction() {
    let (binary, mut space) = (build(MINGW, "-O2"), AddressSpace::new());
    load(&mut space, &binary.image(), 0, 'w');
    let [handler, split, root] =
        ["handler", "split", "RtlUserThreadStart"].map(|it| binary.symbol(it).0);
    let stack = [0, 0, split, 0x33, 0, STACK + 64, 0x2b, 0, root + 1];
    let (registers, mut frames) = (registers_at(handler, &[]), Vec::new());
    let end = Unwinder::new().unwind(&space, registers, &Words(&stack), &mut frames);
    let offsets = Vec::from_iter(frames.iter().map(|it| it.offset.0));
    assert_eq!((offsets, end), (vec![handler, split, root], End::Complete));
}

#[test]
fn both_of_wines_dispatchers_lead_to_the_windows_stack() {
    const RBP: usize = 6;
    let it = Fixture::of(Binary::build("gcc -shared -nostdlib", "dispatchers.s"));
    let (thunk, root) = (it.at("thunk_return"), it.at("root_return"));
    // The return address into the dispatcher, its record, and then the other stack.
    let stack = |dispatcher, ip| {
        let mut words = [0; 32];
        (words[0], words[1 + 14], words[1 + 17]) = (dispatcher, ip, STACK + 8 * 30);
        words[30] = root;
        words
    };
    let (system, unix) = (it.at("after_system_call"), it.at("after_unix_call"));
    assert_eq!(
        it.unwind(thunk, &[(RBP, STACK + 8 + 0x98)], &stack(system, thunk)),
        (vec![thunk, system - 1, thunk, root - 1], End::Complete)
    );
    assert_eq!(
        it.unwind(thunk, &[], &stack(unix, root)),
        (vec![thunk, unix - 1, root - 1], End::Complete)
    );
}

#[test]
fn names_come_from_dwarf_symbols_or_exports_and_never_from_a_neighbour() {
    let binary = build(MINGW, "-O2 -g");
    let functions = ["leaf", "unexported", "grows", "large", "split"];
    let mut offsets = functions.map(|it| binary.symbol(it).wrapping_add(1));
    // This is in the chained part.
    offsets[4] = binary.symbol("handler").wrapping_sub(1);
    let resolve = |binary: &Binary| {
        let mut symbols = Symbols::new(&binary.image());
        offsets.map(|it: ModuleOffset| symbols.resolve(it)?.frames.pop())
    };
    let names = |binary: &Binary| resolve(binary).map(|it| it.map_or("?".into(), |it| it.function));
    assert_eq!(names(&binary), functions);
    let file = resolve(&binary)[0].clone().and_then(|it| it.file);
    assert!(file.unwrap().ends_with("windows.c"));
    let binary = binary.edit("x86_64-w64-mingw32-strip --strip-debug");
    assert_eq!(names(&binary), functions);
    let binary = binary.edit("x86_64-w64-mingw32-strip");
    assert_eq!(names(&binary), ["leaf", "?", "grows", "?", "?"]);
}

#[test]
fn an_image_has_its_codeview_id_and_one_for_another_machine_is_none() {
    let binary = build(MINGW, "-Wl,--build-id");
    assert_eq!(binary.image().build_id().map(<[u8]>::len), Some(20));
    assert!(binary.image().has_code_in(FileOffset(0), 4096));
    let mut bytes = binary.bytes();
    let machine = usize::from(bytes[60]) + 4;
    bytes[machine] ^= 0x79;
    let error = Image::from_bytes(bytes).unwrap_err();
    assert_eq!(error.to_string(), "not an ELF file");
}
