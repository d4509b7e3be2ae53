//! The commands and options, as clap parses them.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Parser, Subcommand, value_parser};
use tracyd_common::options::{ClientMode, FrameAt, ZoneAt};
use tracyd_common::perf_event::PerfEvent;
use tracyd_common::units::{parse_address, parse_duration, parse_size};
use tracyd_control::{DEFAULT_RATE, MAX_RATE, MIN_BUDGET};

use super::export::ExportOptions;
use super::merge::MergeOptions;
use super::report::{DiffOptions, ReportOptions};

/// Profiles Linux programs as they are, and shows them in the Tracy viewer
#[derive(Debug, Parser)]
#[command(name = "tracyd", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Log what tracyd does; -vv for more. A filter in TRACYD_LOG overrides it
    #[arg(short, long, global = true, action = ArgAction::Count, display_order = 900)]
    pub verbose: u8,
}

/// The subcommand, with its own options.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Start a program and profile it, with all that it starts
    Run {
        #[command(flatten)]
        options: RecordOptions,
        #[command(flatten)]
        launch: LaunchOptions,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
        command: Vec<OsString>,
    },
    /// Profile running processes and their descendants
    Attach {
        #[command(flatten)]
        options: RecordOptions,
        #[command(flatten)]
        subject: Subject,
    },
    /// Serve a recording to Tracy viewers
    Replay {
        file: PathBuf,
        #[command(flatten)]
        listen: Listen,
        #[command(flatten)]
        debug: DebugDirs,
    },
    /// Summarise a recording, or explain a zone or its slowest frames
    Report(ReportOptions),
    /// Show what got slower or faster between recordings
    Diff(DiffOptions),
    /// Convert a recording for another tool
    Export(ExportOptions),
    /// Join recordings of several hosts or runs into one timeline
    Merge(MergeOptions),
    /// Show where every thread of a process is right now, and any deadlock
    Stacks {
        pid: u32,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Show the native frames of Python and Lua interpreters too
        #[arg(long)]
        interpreter_frames: bool,
        #[command(flatten)]
        debug: DebugDirs,
    },
    /// Copy a recording, with names for the frames that had none
    Symbolize {
        file: PathBuf,
        #[command(flatten)]
        debug: DebugDirs,
        /// Name JIT code from this perf map or jitdump; may be repeated
        #[arg(long, value_name = "FILE")]
        perf_map: Vec<PathBuf>,
        /// Where to write
        #[arg(short, long, value_name = "OUT")]
        output: PathBuf,
        /// Copy the source text and machine code too, if the recording has any
        #[arg(long)]
        embed_source: bool,
    },
    /// Run the service, which lets users profile without root and keeps crashes
    Serve {
        /// [default: /etc/tracyd/tracyd.toml, if it exists]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// The control socket [default: $TRACYD_SOCKET, or /run/tracyd/control.sock]
        #[arg(long, value_name = "PATH")]
        socket: Option<PathBuf>,
        /// Where crashes and saved recordings go
        #[arg(long, value_name = "DIR", default_value = "/var/lib/tracyd")]
        state_dir: PathBuf,
        /// Where a viewer gets its user's newest session [default: 127.0.0.1:8086]
        #[arg(long, value_name = "ADDR:PORT", value_parser = parse_address)]
        listen: Option<SocketAddr>,
        /// Only check the configuration
        #[arg(long)]
        check: bool,
    },
    /// List the service's sessions
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write what one of the service's running sessions has recorded so far
    Save {
        session: u64,
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// End a session of the service
    Detach { session: u64 },
    /// List the crashes that the service has kept, or show one
    Crashes {
        id: Option<String>,
        /// List each stored crash, and not one row for each fault
        #[arg(long, conflicts_with = "id")]
        all: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Try each kernel feature and privilege, the service and the port, and give the fixes
    Doctor,
    /// Write the man pages and shell completions under a directory such as /usr/share
    #[command(hide = true)]
    SupportFiles { share: PathBuf },
    /// Do one job for the service
    #[command(hide = true)]
    Worker,
    /// Release the Tracy clients that a finished `run` left waiting
    #[command(hide = true)]
    ExitHelper {
        /// The inodes of the TCP listeners that are older than the program
        older_listeners: Vec<u64>,
    },
}

/// The options of `run` that change how the program is started.
#[derive(Debug, Args)]
pub struct LaunchOptions {
    /// Do not make node and .NET name the code that they generate
    #[arg(long)]
    pub no_jit_names: bool,
    /// Sample allocations and their frees, for `report --heap`
    #[arg(long, conflicts_with = "no_growth")]
    pub heap: bool,
}

/// The options with which `attach` selects its processes.
#[derive(Debug, Args)]
#[group(required = true, multiple = false)]
pub struct Subject {
    /// Process ids
    #[arg(value_name = "PID")]
    pub pids: Vec<u32>,
    /// Every process of this name
    #[arg(long)]
    pub name: Option<String>,
    /// Every process of this systemd unit
    #[arg(long)]
    pub unit: Option<String>,
    /// Every process in this cgroup and below it
    #[arg(long, value_name = "PATH")]
    pub cgroup: Option<PathBuf>,
    /// Every process and kernel thread of this host, present and future
    #[arg(long)]
    pub all: bool,
}

/// The options that `run` and `attach` share.
#[derive(Debug, Args)]
pub struct RecordOptions {
    /// Samples per second of CPU time
    #[arg(short = 'F', long, value_name = "HZ", default_value_t = DEFAULT_RATE, value_parser = value_parser!(u32).range(1..=i64::from(MAX_RATE)))]
    pub rate: u32,
    /// Stop recording after this long, such as 10, 10s or 2m
    #[arg(short, long, value_name = "TIME", value_parser = parse_duration)]
    pub duration: Option<Duration>,
    /// The recording's file [default: NAME.tracyd]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Write no file, and keep only the buffer
    #[arg(long, conflicts_with = "output")]
    pub no_output: bool,
    /// Past this size, the file's oldest history makes room
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = parse_budget)]
    pub max_size: u64,
    /// Keep source text and machine code in the file, for a replay without the program's files
    #[arg(long)]
    pub embed_source: bool,
    #[command(flatten)]
    pub listen: Listen,
    /// Whether to merge the program's own Tracy events
    #[arg(long, value_enum, ignore_case = true, default_value_t = ClientMode::Auto)]
    pub client: ClientMode,
    /// Time each call of these functions, such as 'physics::*', or usdt:PROVIDER:START,DONE; may be repeated
    #[arg(long, value_name = "PATTERN")]
    pub zone_at: Vec<ZoneAt>,
    /// End a frame at each call of this function; auto is the present call of GLX, EGL or Vulkan
    #[arg(long, value_name = "FUNCTION|auto|none", default_value = "auto")]
    pub frame_at: FrameAt,
    /// Trace no context switches, and so no waits; it costs a busy host less
    #[arg(long)]
    pub no_switches: bool,
    /// Sample no growth of memory
    #[arg(long)]
    pub no_growth: bool,
    /// Also sample this perf event, such as page-faults, cache-misses or sched:sched_switch; may be repeated
    #[arg(long = "event", value_name = "NAME[/PERIOD]")]
    pub events: Vec<PerfEvent>,
    /// Show the native frames of Python and Lua interpreters too
    #[arg(long)]
    pub interpreter_frames: bool,
    /// History kept in memory, for viewers that connect late
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = parse_budget)]
    pub buffer: u64,
    #[command(flatten)]
    pub debug: DebugDirs,
    /// Leave the session in the service and print its id; there is no file without -o
    #[arg(long)]
    pub background: bool,
}

/// The option that names directories of debug files.
#[derive(Debug, Args)]
pub struct DebugDirs {
    /// Look for debug files here too; may be repeated
    #[arg(long = "debug-dir", value_name = "DIR")]
    pub directories: Vec<PathBuf>,
}

/// The option that chooses the viewer port.
#[derive(Debug, Args)]
pub struct Listen {
    /// Where viewers connect [default: 127.0.0.1:8086, or the next free port]
    #[arg(long = "listen", value_name = "ADDR:PORT", value_parser = parse_address)]
    pub address: Option<SocketAddr>,
}

fn parse_budget(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|&bytes| bytes >= MIN_BUDGET)
        .ok_or_else(|| "expected at least 1MiB".to_owned())
}
