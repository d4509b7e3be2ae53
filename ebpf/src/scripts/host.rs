//! Runs the probes' readers of script frames in user space, on memory that the caller supplies.

use std::ffi::c_void;
use std::slice;

use crate::arch::RegisterWords;

/// The most that the readers give for one stack. It is `OUTPUT_BYTES` of `reader.h`.
pub const MAX_SCRIPT_BYTES: usize = 256 << 10;

/// The thread whose frames are read. It is `struct script_thread` of `reader.h`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ScriptThread {
    pub registers: RegisterWords,
    pub stack_start: u64,
    pub stack_end: u64,
    pub thread_pointer: u64,
    pub futex: u64,
    pub languages: u64,
}

type Memory<'a> = &'a mut dyn FnMut(u64, &mut [u8]) -> bool;
type ReadFunction = unsafe extern "C" fn(*mut c_void, *mut u8, u64, u64) -> bool;

unsafe extern "C" {
    safe static tracyd_script_reader_bytes: u64;

    fn tracyd_read_scripts(
        state: *mut u64,
        thread: &ScriptThread,
        read: ReadFunction,
        context: *mut c_void,
        size: &mut u32,
    ) -> *const u8;
}

/// The readers' state and output.
pub struct ScriptReader(Box<[u64]>);

impl Default for ScriptReader {
    fn default() -> Self {
        let words = (tracyd_script_reader_bytes as usize).div_ceil(size_of::<u64>());
        Self(vec![0; words].into())
    }
}

impl ScriptReader {
    /// Returns what a probe would append to the thread's stack. `memory` fills a buffer from an
    /// address, and returns whether all of it was readable.
    pub fn read(&mut self, thread: &ScriptThread, mut memory: Memory) -> &[u8] {
        unsafe extern "C" fn read(context: *mut c_void, to: *mut u8, size: u64, from: u64) -> bool {
            // SAFETY: the context is the `memory` below, and the readers pass a buffer of `size`
            // bytes, which is initialized here before a slice is made of it.
            unsafe {
                to.write_bytes(0, size as usize);
                (*context.cast::<Memory>())(from, slice::from_raw_parts_mut(to, size as usize))
            }
        }
        let (context, mut size) = ((&raw mut memory).cast(), 0);
        // SAFETY: the state has the size that the readers ask for, and their output lies within it.
        unsafe {
            let output = tracyd_read_scripts(self.0.as_mut_ptr(), thread, read, context, &mut size);
            slice::from_raw_parts(output, size as usize)
        }
    }
}
