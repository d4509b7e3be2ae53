//! The bpf system call, for what aya does not offer. aya's loader parses all of the kernel's types
//! for each object, and cannot make a map of maps whose size is chosen at run time.

#![expect(unsafe_code, reason = "it makes the bpf system call")]

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::generated::bpf_cmd::{self, *};
use aya_obj::generated::bpf_map_type::{BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_PERCPU_ARRAY};
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_prog_type};
use aya_obj::{Function, Map as Definition};
use nix::errno::Errno;
use nix::libc;

pub(crate) const LICENSE: &CStr = c"Dual MIT/GPL";
/// Before Linux 6.4 the verifier keeps the start of its log, and only the end says why it refused.
const LOG_BYTES: usize = 16 << 20;
const LOG_LINES: usize = 6;

/// # Safety
///
/// What the attributes point to must have the size that the command takes it to have.
unsafe fn call(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<i32> {
    let (command, attributes) = (command as libc::c_int, std::ptr::from_mut(attributes));
    // SAFETY: the kernel keeps within the size of the attributes, and the caller vouches for the rest.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<bpf_attr>()) };
    Ok(Errno::result(result)? as i32)
}

/// # Safety
///
/// As for [`call`], and the command must return a descriptor.
pub(crate) unsafe fn open(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the call. The descriptor is new, and has no other owner.
    unsafe { Ok(OwnedFd::from_raw_fd(call(command, attributes)?)) }
}

pub(crate) fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

pub(crate) fn zeroed() -> bpf_attr {
    // SAFETY: it consists of integers.
    unsafe { std::mem::zeroed() }
}

pub(crate) fn number(descriptor: &impl AsFd) -> u32 {
    descriptor.as_fd().as_raw_fd() as u32
}

pub(crate) fn short_name(name: &str) -> [libc::c_char; 16] {
    let mut bytes = name.bytes().take(15);
    std::array::from_fn(|_| bytes.next().unwrap_or(0) as libc::c_char)
}

/// A map in the kernel, with the definition by which accesses are checked.
pub(crate) struct Map {
    descriptor: OwnedFd,
    pub definition: Definition,
    /// A per-CPU map has a value for each possible CPU.
    value_bytes: usize,
}

impl Map {
    /// A map of maps takes only maps that are like `inner`.
    pub fn create(name: &str, definition: Definition, inner: Option<&Map>) -> io::Result<Self> {
        let mut value_bytes = definition.value_size() as usize;
        if definition.map_type() == BPF_MAP_TYPE_PERCPU_ARRAY as u32 {
            let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
            value_bytes = value_bytes.next_multiple_of(size_of::<u64>()) * cpus;
        }
        let mut attributes = zeroed();
        attributes.__bindgen_anon_1.map_name = short_name(name);
        attributes.__bindgen_anon_1.map_type = definition.map_type();
        attributes.__bindgen_anon_1.key_size = definition.key_size();
        attributes.__bindgen_anon_1.value_size = definition.value_size();
        attributes.__bindgen_anon_1.max_entries = definition.max_entries();
        attributes.__bindgen_anon_1.map_flags = definition.map_flags();
        attributes.__bindgen_anon_1.inner_map_fd = inner.map_or(0, number);
        Ok(Self {
            // SAFETY: the attributes suit the command, and have no pointers.
            descriptor: unsafe { open(BPF_MAP_CREATE, &mut attributes) }?,
            definition,
            value_bytes,
        })
    }

    /// # Safety
    ///
    /// `value` must be what the command reads or writes, or null if it takes none.
    unsafe fn access(&self, command: bpf_cmd, key: &[u8], value: *const u8) -> io::Result<()> {
        assert!(key.is_empty() || key.len() == self.definition.key_size() as usize);
        let mut attributes = zeroed();
        attributes.__bindgen_anon_2.map_fd = number(self);
        attributes.__bindgen_anon_2.key = key.first().map_or(0, |_| address(key.as_ptr()));
        attributes.__bindgen_anon_2.__bindgen_anon_1.value = address(value);
        // SAFETY: the key has the map's size, and the caller vouches for the value.
        unsafe { call(command, &mut attributes) }.map(drop)
    }

    pub fn get(&self, key: u32) -> io::Result<Vec<u8>> {
        let mut value = vec![0; self.value_bytes];
        // SAFETY: the value has the map's size.
        unsafe { self.access(BPF_MAP_LOOKUP_ELEM, &key.to_ne_bytes(), value.as_mut_ptr()) }?;
        Ok(value)
    }

    /// In a map of maps, this and [`remove`](Self::remove) wait until no probe sees the old value.
    pub fn set(&self, key: u32, value: &[u8]) -> io::Result<()> {
        assert_eq!(value.len(), self.value_bytes);
        // SAFETY: the value has the map's size.
        unsafe { self.access(BPF_MAP_UPDATE_ELEM, &key.to_ne_bytes(), value.as_ptr()) }
    }

    pub fn remove(&self, key: &[u8]) -> io::Result<()> {
        // SAFETY: the command takes no value.
        unsafe { self.access(BPF_MAP_DELETE_ELEM, key, std::ptr::null()) }
    }

    /// Lets the verifier take the values for constants.
    pub fn freeze(&self) -> io::Result<()> {
        // SAFETY: the command takes no value.
        unsafe { self.access(BPF_MAP_FREEZE, &[], std::ptr::null()) }
    }

    /// Makes an array or a hash table as it was when it was new.
    pub fn clear(&self) -> io::Result<()> {
        let arrays = [BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_PERCPU_ARRAY].map(|it| it as u32);
        if arrays.contains(&self.definition.map_type()) {
            let keys = Vec::from_iter(0..self.definition.max_entries());
            let values = vec![0u8; keys.len() * self.value_bytes];
            let mut attributes = zeroed();
            attributes.batch.map_fd = number(self);
            attributes.batch.count = keys.len() as u32;
            attributes.batch.keys = address(keys.as_ptr());
            attributes.batch.values = address(values.as_ptr());
            // SAFETY: both lists have `count` items of the map's sizes.
            return unsafe { call(BPF_MAP_UPDATE_BATCH, &mut attributes) }.map(drop);
        }
        let mut key = vec![0; self.definition.key_size() as usize];
        loop {
            // SAFETY: the command writes a key in the place of the value.
            match unsafe { self.access(BPF_MAP_GET_NEXT_KEY, &[], key.as_mut_ptr()) } {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                found => found.and_then(|()| self.remove(&key))?,
            }
        }
    }
}

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

pub(crate) fn load_types(btf: &[u8]) -> io::Result<OwnedFd> {
    let mut attributes = zeroed();
    attributes.__bindgen_anon_7.btf = address(btf.as_ptr());
    attributes.__bindgen_anon_7.btf_size = btf.len() as u32;
    // SAFETY: the types have that size.
    unsafe { open(BPF_BTF_LOAD, &mut attributes) }
}

/// What a program is loaded as.
#[derive(Clone, Copy)]
pub(crate) struct ProgramKind {
    pub kind: bpf_prog_type,
    /// How it is attached, and the kernel's number of the type to which it is.
    pub hook: Option<(bpf_attach_type, u32)>,
}

/// A refusal by the verifier.
#[derive(Debug, thiserror::Error)]
#[error("the verifier's log ends with: {log}")]
pub(crate) struct Refusal {
    log: String,
    source: io::Error,
}

/// Has the verifier check a function that is linked with all that it calls.
pub(crate) fn load_program(
    code: &Function,
    ProgramKind { kind, hook }: ProgramKind,
    types: &OwnedFd,
) -> Result<OwnedFd, Refusal> {
    let functions = code.func_info.func_info_bytes();
    let lines = code.line_info.line_info_bytes();
    let load = |log: &mut [u8]| {
        let mut attributes = zeroed();
        // SAFETY: each member of the union consists of integers.
        let program = unsafe { &mut attributes.__bindgen_anon_3 };
        program.prog_name = short_name(&code.name);
        program.prog_type = kind as u32;
        (program.expected_attach_type, program.attach_btf_id) =
            hook.map_or((0, 0), |(how, id)| (how as u32, id));
        program.license = address(LICENSE.as_ptr());
        program.insns = address(code.instructions.as_ptr());
        program.insn_cnt = code.instructions.len() as u32;
        program.prog_btf_fd = number(types);
        program.func_info = address(functions.as_ptr());
        program.func_info_cnt = code.func_info.len() as u32;
        program.func_info_rec_size = code.func_info_rec_size as u32;
        if !log.is_empty() {
            (program.log_buf, program.log_size) = (address(log.as_mut_ptr()), log.len() as u32);
            program.log_level = 1;
            program.line_info = address(lines.as_ptr());
            program.line_info_cnt = code.line_info.len() as u32;
            program.line_info_rec_size = code.line_info_rec_size as u32;
        }
        // SAFETY: each list has the stated number of items, and the log has its stated size.
        unsafe { open(BPF_PROG_LOAD, &mut attributes) }
    };
    load(&mut []).or_else(|source| {
        // Logging slows the verifier down, so only a second try has a log.
        let mut log = vec![0; LOG_BYTES];
        load(&mut log).map_err(|_| Refusal {
            log: end_of_log(&log),
            source,
        })
    })
}

fn end_of_log(log: &[u8]) -> String {
    let log = String::from_utf8_lossy(log.split(|&byte| byte == 0).next().unwrap_or_default());
    // Newer kernels add a line of statistics for each function.
    let lines = Vec::from_iter(log.lines().filter(|it| !it.starts_with("subprog ")));
    lines[lines.len().saturating_sub(LOG_LINES)..].join("; ")
}

/// Returns the link. A program that was loaded for a tracepoint's type needs no `name`.
pub(crate) fn attach(program: BorrowedFd, name: Option<&CStr>) -> io::Result<OwnedFd> {
    let mut attributes = zeroed();
    attributes.raw_tracepoint.prog_fd = number(&program);
    attributes.raw_tracepoint.name = name.map_or(0, |it| address(it.as_ptr()));
    // SAFETY: the name ends in a zero.
    unsafe { open(BPF_RAW_TRACEPOINT_OPEN, &mut attributes) }
}

/// Begins the attributes of a link, to which most kinds of link add more.
pub(crate) fn link_of(program: BorrowedFd, kind: bpf_attach_type) -> bpf_attr {
    let mut attributes = zeroed();
    attributes.link_create.__bindgen_anon_1.prog_fd = number(&program);
    attributes.link_create.attach_type = kind as u32;
    attributes
}

/// Returns a file whose reads run an iterator.
pub(crate) fn iterate(program: BorrowedFd) -> io::Result<OwnedFd> {
    let mut attributes = link_of(program, bpf_attach_type::BPF_TRACE_ITER);
    // SAFETY: the attributes suit the command, and have no pointers.
    let link = unsafe { open(BPF_LINK_CREATE, &mut attributes) }?;
    let mut attributes = zeroed();
    attributes.iter_create.link_fd = number(&link);
    // SAFETY: as above.
    unsafe { open(BPF_ITER_CREATE, &mut attributes) }
}

/// Runs a program of a raw tracepoint once, on this thread.
pub(crate) fn run(program: BorrowedFd, argument: u64) -> io::Result<()> {
    let mut attributes = zeroed();
    attributes.test.prog_fd = number(&program);
    attributes.test.ctx_in = address(&argument);
    attributes.test.ctx_size_in = size_of_val(&argument) as u32;
    // SAFETY: the context has that size.
    unsafe { call(BPF_PROG_TEST_RUN, &mut attributes) }.map(drop)
}
