//! A process under ptrace, whose registers and memory feed the unwinder.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use nix::libc::user_regs_struct;
use nix::sys::ptrace::{self, Options};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use procfs::process::{MMPermissions, MMapPath, Process};
use tracyd_symbolize::{
    AddressSpace, End, FileOffset, Frame, Image, Mapping, Memory, ProcessAddress, RegisterWords,
    Registers, Symbols, Unwinder,
};

use crate::build::open;

pub struct Tracee {
    child: Child,
    pub pid: Pid,
    memory: File,
    /// A module is an index into `modules`.
    pub space: AddressSpace<usize>,
    modules: Vec<(MMapPath, Option<Arc<Image>>, Option<Symbols>)>,
    unwinder: Unwinder,
}

impl Tracee {
    /// Starts a program, and leaves it stopped at the end of its exec.
    pub fn start(program: &Path, arguments: &[&str]) -> Self {
        let mut child = Command::new("/bin/sh")
            .args(["-c", "echo; read _; exec \"$@\" >/dev/null", "sh"])
            .arg(program)
            .args(arguments)
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        // The shell's own exec must be over, or it would be taken for the program's.
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        let pid = Pid::from_raw(child.id() as i32);
        let options =
            Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACECLONE | Options::PTRACE_O_EXITKILL;
        ptrace::seize(pid, options).unwrap();
        drop(child.stdin.take());
        assert!(matches!(
            waitpid(pid, None),
            Ok(WaitStatus::PtraceEvent(..))
        ));
        let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
        let (space, modules, unwinder) = Default::default();
        let mut tracee = Self {
            child,
            pid,
            memory,
            space,
            modules,
            unwinder,
        };
        tracee.read_mappings();
        tracee
    }

    /// Waits for any thread of this process, and for no child of another test.
    pub fn wait(&self) -> WaitStatus {
        waitpid(None, Some(WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD)).unwrap()
    }

    pub fn read_mappings(&mut self) {
        self.space = AddressSpace::new();
        for map in Process::new(self.pid.as_raw()).unwrap().maps().unwrap() {
            if !map.perms.contains(MMPermissions::EXECUTE) {
                continue;
            }
            let (start, end) = map.address;
            let known = self
                .modules
                .iter()
                .position(|(path, ..)| *path == map.pathname);
            let module = known.unwrap_or_else(|| {
                let image = match &map.pathname {
                    MMapPath::Path(path) => Some(open(path)),
                    MMapPath::Vdso => {
                        let mut bytes = vec![0; (end - start) as usize];
                        self.memory.read_exact_at(&mut bytes, start).unwrap();
                        Some(Arc::new(Image::from_bytes(bytes).unwrap()))
                    }
                    _ => None,
                };
                let symbols = image.as_ref().map(Symbols::new);
                self.modules.push((map.pathname.clone(), image, symbols));
                self.modules.len() - 1
            });
            let image = self.modules[module].1.clone();
            let (file_offset, anonymous) = (FileOffset(map.offset), image.is_none());
            self.space.map(Mapping {
                start: ProcessAddress(start),
                end: ProcessAddress(end),
                file_offset,
                image,
                anonymous,
                module,
            });
        }
    }

    /// Unwinds with all of the process's memory to read.
    pub fn unwind(&mut self, registers: Registers) -> (Vec<Frame<usize>>, End) {
        let mut frames = Vec::new();
        let end = self
            .unwinder
            .unwind(&self.space, registers, &Live(&self.memory), &mut frames);
        (frames, end)
    }

    /// The image of each module, by its index.
    pub fn images(&self) -> impl Iterator<Item = (usize, &Arc<Image>)> {
        (self.modules.iter().enumerate()).filter_map(|(index, it)| Some((index, it.1.as_ref()?)))
    }

    pub fn word(&self, address: ProcessAddress) -> Option<u64> {
        Live(&self.memory).read_u64(address)
    }

    /// The real function of each frame, or its file and offset.
    pub fn names(&mut self, frames: &[Frame<usize>]) -> Vec<String> {
        let name = |frame: &Frame<usize>| {
            let (path, _, symbols) = &mut self.modules[frame.module];
            let resolved = symbols.as_mut().and_then(|it| it.resolve(frame.offset));
            let function = resolved.and_then(|mut it| it.frames.pop());
            function.map_or_else(
                || format!("{path:?}+{:#x}", frame.offset.0),
                |it| it.function,
            )
        };
        frames.iter().map(name).collect()
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        // Once it is reaped, the id may be another's.
        let flags = WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD;
        if waitpid(self.pid, Some(flags | WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive) {
            self.child.kill().unwrap();
            while waitpid(None, Some(flags)).is_ok() {}
        }
    }
}

/// A stopped thread's registers, and the number of the system call that it has just made.
pub fn registers(thread: Pid) -> Option<(Registers, i64)> {
    let all = ptrace::getregs(thread).ok()?;
    Some((Registers::new(register_words(&all)), all.orig_rax as i64))
}

pub fn register_words(r: &user_regs_struct) -> RegisterWords {
    [
        r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11, r.r12,
        r.r13, r.r14, r.r15, r.rip,
    ]
}

struct Live<'a>(&'a File);

impl Memory for Live<'_> {
    fn read_u64(&self, address: ProcessAddress) -> Option<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, address.0).ok()?;
        Some(u64::from_ne_bytes(bytes))
    }
}
