//! A machine of its own, for tests of older kernels, of systemd and of all that is host-wide.
//!
//! It has no network beyond loopback. The first use downloads qemu, the kernel and the root into
//! the test cache.

mod arm64;
mod channel;
mod container;
mod packages;
mod root;
mod share;

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use tempfile::TempDir;

pub use self::arm64::Arm64;
use self::channel::{Channel, Reply};
use self::container::Cgroups;
pub use self::packages::Kernel;
pub(crate) use self::packages::{Apt, DEBIAN_12};
use self::packages::{DEBIAN_13, Tools};
use self::root::{Debian, Tree};
use crate::timing::poll;
use crate::{Output, Process};

/// How long a boot or a step may take. Emulation is many times slower than the host.
const STEP_DEADLINE: Duration = Duration::from_secs(1200);
/// Ends a guest whose test was killed.
const MAX_LIFE: &str = "4h";

#[derive(Clone, Copy, PartialEq)]
enum Root {
    BusyBox,
    /// It has this suite.
    Debian(&'static str),
    Host,
    /// It has this model of CPU.
    Arm64(&'static str),
}

/// What to boot. By default: Linux 6.1, two CPUs and 1 GiB.
pub struct Machine {
    root: Root,
    kernel: Kernel,
    cpus: u32,
    spare_cpus: u32,
    has_two_nodes: bool,
    memory_mib: u32,
    files: Vec<PathBuf>,
}

impl Machine {
    /// Has only BusyBox, and the given programs with the host's libraries. Boots in seconds.
    pub fn quick() -> Self {
        Self {
            root: Root::BusyBox,
            kernel: Kernel::Oldest,
            cpus: 2,
            spare_cpus: 0,
            has_two_nodes: false,
            memory_mib: 1024,
            files: Vec::new(),
        }
    }

    /// Debian 12 under systemd. Programs run on its libraries, so they may need no newer ones.
    pub fn debian() -> Self {
        Self {
            root: Root::Debian(DEBIAN_12),
            ..Self::quick()
        }
    }

    /// Debian 13, whose systemd is version 257, on the newest kernel.
    pub fn newer_debian() -> Self {
        Self {
            root: Root::Debian(DEBIAN_13),
            ..Self::quick().kernel(Kernel::Newest)
        }
    }

    /// Is like [`like_host`](Self::like_host), but an arm64 machine with the programs of [`Arm64`].
    /// The CPU that authenticates pointers has SVE too. Both slow the emulation down.
    pub fn arm64(authenticates_pointers: bool) -> Self {
        let cpu = match authenticates_pointers {
            true => "max,pauth-impdef=on,sve256=on,sme=off",
            false => "neoverse-n1",
        };
        Self {
            root: Root::Arm64(cpu),
            ..Self::quick()
        }
    }

    /// Has the host's `/usr` and `/etc`, this checkout and the test cache, all read-only.
    pub fn like_host() -> Self {
        Self {
            root: Root::Host,
            ..Self::quick()
        }
    }

    pub fn kernel(self, kernel: Kernel) -> Self {
        Self { kernel, ..self }
    }

    pub fn cpus(self, cpus: u32) -> Self {
        Self { cpus, ..self }
    }

    /// Leaves this many empty CPU sockets for [`Guest::add_cpu`].
    pub fn spare_cpus(self, spare_cpus: u32) -> Self {
        Self { spare_cpus, ..self }
    }

    /// Gives each of two CPUs a NUMA node of its own, with half of the memory.
    pub fn two_nodes(self) -> Self {
        Self {
            has_two_nodes: true,
            cpus: 2,
            ..self
        }
    }

    pub fn memory_mib(self, memory_mib: u32) -> Self {
        Self { memory_mib, ..self }
    }

    /// Copies a file or a directory into `/work`, under its own name.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.files.push(path.into());
        self
    }

    /// Boots it in qemu, under software emulation.
    #[track_caller]
    pub fn boot(&self) -> Guest {
        let (tools, dir, mut command) = prepare();
        let tree = Tree::create(dir.path().join("root"));
        tree.add_work(&self.files);
        let arm64 = matches!(self.root, Root::Arm64(_)).then(Arm64::fetch);
        let mut arguments = self.add_emulator(&mut command, &tools);
        command
            .env(
                "QEMU_MODULE_DIR",
                tools.path("usr/lib/x86_64-linux-gnu/qemu"),
            )
            .args([
                "-nodefaults",
                "-no-user-config",
                "-no-reboot",
                "-display",
                "none",
            ])
            // With a thread for each CPU, one may go on running code that another has patched.
            .args(["-nic", "none", "-accel", "tcg,thread=single,tb-size=256"])
            .args([
                "-smp",
                &format!("{},maxcpus={}", self.cpus, self.cpus + self.spare_cpus),
                "-m",
                &self.memory_mib.to_string(),
            ])
            .args(["-monitor", "unix:monitor,server,nowait"]);
        for node in (0..2).filter(|_| self.has_two_nodes) {
            let memory = format!(
                "memory-backend-ram,id=node{node},size={}M",
                self.memory_mib / 2
            );
            command.args([
                "-object",
                &memory,
                "-numa",
                &format!("node,cpus={node},memdev=node{node}"),
            ]);
        }
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            command.arg("-L").arg(tools.path(firmware));
        }
        // A starved host makes the timers and the lockup detectors of a guest misjudge.
        arguments += " quiet panic=-1 nowatchdog";
        // This saves time.
        arguments += " mitigations=off";
        let server = (self.root == Root::Host || arm64.is_some()).then(|| {
            share::serve(
                &tools,
                dir.path(),
                &tree,
                &mut command,
                self.memory_mib,
                arm64.as_ref(),
            )
        });
        if let Root::Debian(suite) = self.root {
            let disk = Debian::build(&tools, suite)
                .disk()
                .display()
                .to_string()
                .replace(',', ",,");
            let drive = format!("file={disk},format=raw,if=none,id=disk,snapshot=on");
            command.args(["-drive", &drive, "-device", "nvme,drive=disk,serial=disk"]);
            arguments += " systemd.getty_auto=no -- systemd";
        } else if self.root == Root::BusyBox {
            self.files.iter().for_each(|file| tree.add_libraries(file));
        }
        let kernel = (self.kernel).files(if arm64.is_some() { "arm64" } else { "amd64" });
        tree.add_modules(&kernel.join("modules"));
        command
            .arg("-kernel")
            .arg(kernel.join("vmlinuz"))
            .args(["-append", &arguments]);
        let busybox = arm64.map_or(tools.path("bin/busybox"), |it| it.path("/bin/busybox"));
        command
            .arg("-initrd")
            .arg(tree.into_initramfs(&tools, &busybox));
        let channel = Channel::create(&dir.path().join("channel"));
        self.start(&mut command, channel, server, None, dir)
    }

    /// Adds qemu with its board and two serial ports, and returns what the kernel must be told of them.
    fn add_emulator(&self, command: &mut Command, tools: &Tools) -> String {
        let Root::Arm64(cpu) = self.root else {
            command.args(tools.words("usr/bin/qemu-system-x86_64"));
            command.args(["-serial", "stdio", "-serial", "pipe:channel"]);
            // The last keeps the clock in the vDSO.
            return "console=ttyS0 no_timer_check tsc=reliable".into();
        };
        command
            .args(tools.words("usr/bin/qemu-system-aarch64"))
            .args([
                "-machine",
                "virt,gic-version=3",
                "-cpu",
                cpu,
                "-serial",
                "stdio",
            ])
            .args(["-chardev", "pipe,id=channel,path=channel"])
            .args(["-device", "pci-serial,chardev=channel"]);
        "console=ttyAMA0 CHANNEL=ttyS0".into()
    }

    /// Boots the Debian root with systemd-nspawn, at the host's speed. It shares the host's kernel,
    /// CPUs and memory, has a pid namespace of its own, and may load probes.
    #[track_caller]
    pub fn boot_container(&self) -> Guest {
        let Root::Debian(suite) = self.root else {
            panic!("only a Debian root boots as a container");
        };
        let (tools, dir, mut command) = prepare();
        let tree = Tree::create(dir.path().join("guest"));
        Debian::build(&tools, suite).unpack(&tree.0);
        tree.add_work(&self.files);
        let channel = Channel::create(&tree.0.join("guest/channel"));
        let cgroups = Cgroups::create(dir.path().file_name().unwrap().to_str().unwrap());
        cgroups.add_boot_words(&mut command, &tools, &tree.0);
        self.start(&mut command, channel, None, Some(cgroups), dir)
    }

    #[track_caller]
    fn start(
        &self,
        command: &mut Command,
        channel: Channel,
        file_server: Option<Process>,
        cgroups: Option<Cgroups>,
        dir: TempDir,
    ) -> Guest {
        let mut guest = Guest {
            process: Process::spawn(command),
            channel,
            _file_server: file_server,
            _cgroups: cgroups,
            dir,
        };
        guest.await_reply("its boot");
        if let Root::Debian(_) = self.root {
            // A failed unit is for the test to judge.
            guest.run("systemctl is-system-running --wait");
        }
        guest
    }
}

fn prepare() -> (Tools, TempDir, Command) {
    let dir = TempDir::with_prefix("tracyd-guest-").unwrap();
    let mut command = Command::new("timeout");
    command
        .args(["--kill-after=1m", MAX_LIFE])
        .current_dir(&dir);
    (Tools::fetch(), dir, command)
}

/// A running machine. Dropping it ends it, and prints its console if the test has failed.
pub struct Guest {
    // The fields are dropped in this order, which matters.
    process: Process,
    channel: Channel,
    _file_server: Option<Process>,
    _cgroups: Option<Cgroups>,
    dir: TempDir,
}

impl Guest {
    /// Runs a script with `sh -e`, as root in `/work`. What it starts in the background lives on.
    #[track_caller]
    pub fn run(&mut self, script: &str) -> Output {
        let reply = self.exchange(script);
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Output {
            status: ExitStatus::from_raw(reply.status << 8),
            stdout: text(&reply.stdout),
            stderr: text(&reply.stderr),
        }
    }

    /// Runs a script that must end with status 0, and returns its standard output.
    #[track_caller]
    pub fn success(&mut self, script: &str) -> String {
        let Output {
            status,
            stdout,
            stderr,
        } = self.run(script);
        assert!(
            status.success(),
            "{status}: {script}\n--- stdout\n{stdout}--- stderr\n{stderr}"
        );
        stdout
    }

    /// Plugs in a CPU that the machine did not have, and brings it online.
    #[track_caller]
    pub fn add_cpu(&mut self, cpu: u32) {
        let mut monitor = UnixStream::connect(self.dir.path().join("monitor")).unwrap();
        writeln!(
            monitor,
            "device_add qemu64-x86_64-cpu,socket-id=0,core-id={cpu},thread-id=0"
        )
        .unwrap();
        let switch = format!("/sys/devices/system/cpu/cpu{cpu}/online");
        self.success(&format!(
            "until [ -e {switch} ]; do sleep 0.2; done; echo 1 >{switch}"
        ));
    }

    /// Copies a file out of the guest.
    #[track_caller]
    pub fn fetch(&mut self, path: &str, to: &Path) {
        let reply = self.exchange(&format!("cat '{}'", path.replace('\'', r"'\''")));
        assert!(
            reply.status == 0,
            "{}",
            String::from_utf8_lossy(&reply.stderr)
        );
        std::fs::write(to, reply.stdout).unwrap();
    }

    #[track_caller]
    fn exchange(&mut self, script: &str) -> Reply {
        self.channel.send(script);
        self.await_reply(script)
    }

    #[track_caller]
    fn await_reply(&mut self, during: &str) -> Reply {
        let outcome = poll(STEP_DEADLINE, || {
            let has_ended = !self.process.is_running();
            let reply = self.channel.receive();
            (has_ended || reply.is_some()).then_some(reply)
        });
        match outcome {
            Some(Some(reply)) => reply,
            Some(None) => panic!("the guest ended during {during}"),
            None => panic!("the guest took over {STEP_DEADLINE:?} for {during}"),
        }
    }
}
