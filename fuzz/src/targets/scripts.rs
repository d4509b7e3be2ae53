//! Whatever an interpreter's memory holds, reading its frames comes to an end, within the limits.
//!
//! The input is a thread, and then pieces of its memory, each after its address.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::LazyLock;

use tracyd_ebpf::{MAX_SCRIPT_BYTES, STACK_POINTER, ScriptReader, ScriptThread};
use tracyd_symbolize::{Folding, Frame, Image, Mixed, MixedStack, ModuleFile, ProcessAddress};
use tracyd_test_support::{Process, wait_for};

use super::input::split;

const PIECE_MARKER: &[u8] = b"<PIECE>";
const NATIVE_FRAMES: u64 = 128;
const FRAME_BYTES: u64 = 256;
const STACK_BYTES: u64 = NATIVE_FRAMES * FRAME_BYTES;

/// Native frames are spread over this program's code, so that some lie in its dispatch loop.
static LUA: LazyLock<Image> =
    LazyLock::new(|| Image::open(File::open("/usr/bin/lua5.4").unwrap()).unwrap());

/// The words are the stack pointer, the thread pointer, the futex, and the first registers.
fn thread(words: &[[u8; 8]]) -> ScriptThread {
    let word = |index: usize| words.get(index).map_or(0, |it| u64::from_le_bytes(*it));
    let mut registers = std::array::from_fn(|index| word(3 + index));
    registers[STACK_POINTER] = word(0);
    let top = word(0).wrapping_add(STACK_BYTES);
    ScriptThread {
        registers,
        stack_start: word(0),
        stack_end: top,
        thread_pointer: word(1),
        futex: word(2),
        languages: u64::MAX,
    }
}

pub fn run(input: &[u8]) -> u64 {
    let mut pieces = split(input, PIECE_MARKER);
    let thread = thread(pieces.next().unwrap().as_chunks().0);
    let pieces = Vec::from_iter(pieces.filter_map(<[u8]>::split_first_chunk).take(256));
    let mut reader = ScriptReader::default();
    let output = reader.read(&thread, &mut |address, to| {
        let found = pieces.iter().find_map(|(start, bytes)| {
            let offset = address.checked_sub(u64::from_le_bytes(**start))?;
            bytes.get(usize::try_from(offset).ok()?..)?.get(..to.len())
        });
        found.map(|it| to.copy_from_slice(it)).is_some()
    });
    assert!(output.len() <= MAX_SCRIPT_BYTES);
    // The interpretation must not depend on the readers for its safety either.
    interpret(&thread, input);
    interpret(&thread, output)
}

fn interpret(thread: &ScriptThread, output: &[u8]) -> u64 {
    let code = LUA.segments().iter().find(|it| it.executable).unwrap();
    let native = Vec::from_iter((0..NATIVE_FRAMES).map(|index| {
        Frame {
            module: (),
            offset: code
                .module_offset
                .wrapping_add(code.size / NATIVE_FRAMES * (index * 37 % NATIVE_FRAMES)),
            stack_pointer: ProcessAddress(thread.stack_start.wrapping_add(index * FRAME_BYTES)),
            by_frame_pointer: false,
        }
    }));
    let file = |()| {
        Some(ModuleFile {
            image: &LUA,
            file_name: "engine",
        })
    };
    let Some(stack) = MixedStack::new(&native, false, file, output, Folding::None) else {
        return 0;
    };
    let (mut next_native, mut scripts) = (0, 0);
    for frame in stack.frames {
        match frame {
            Mixed::Native(index) => {
                assert_eq!(index, std::mem::replace(&mut next_native, index + 1))
            }
            Mixed::Script(script) => {
                assert!(!script.names().0.is_empty());
                scripts += 1;
            }
        }
    }
    assert!(stack.is_cut || next_native == native.len());
    scripts
}

/// Each seed is what the readers have read of a real interpreter.
pub fn seeds() -> Vec<Vec<u8>> {
    let python = "import sys, _thread\ndef f(): print(_thread.get_ident(), flush=True); sys.stdin.read()\nsorted([1], key=lambda _: f())";
    let lua =
        "coroutine.wrap(function() pcall(function() print(0) io.flush() io.read() end) end)()";
    let luas = ["lua5.1", "lua5.2", "lua5.3", "lua5.4", "luajit"].map(|it| [it, "-e", lua]);
    luas.into_iter()
        .chain([["/usr/bin/python3", "-c", python]])
        .map(seed)
        .collect()
}

fn seed([program, arguments @ ..]: [&str; 3]) -> Vec<u8> {
    let process = Process::spawn(Command::new(program).args(arguments));
    let thread_pointer: u64 = process.wait_for_stdout("").parse().unwrap();
    let sp = wait_for("the call of read", || {
        let call = fs::read_to_string(format!("/proc/{}/syscall", process.pid())).unwrap();
        u64::from_str_radix(call.strip_prefix("0 ")?.split(" 0x").nth(6)?, 16).ok()
    });
    let memory = File::open(format!("/proc/{}/mem", process.pid())).unwrap();
    let mut seed = [sp, thread_pointer].map(u64::to_le_bytes).concat();
    ScriptReader::default().read(&thread(seed.as_chunks().0), &mut |address, to| {
        let is_read = memory.read_exact_at(to, address).is_ok();
        if is_read {
            seed.extend([PIECE_MARKER, &address.to_le_bytes(), to].concat());
        }
        is_read
    });
    assert!(run(&seed) > 0, "{program} has no frames");
    seed
}
