//! The programs that only start another one, and so are no name for a session.

/// Each runs the command that follows its own options.
const WRAPPERS: [&str; 21] = [
    "choom",
    "chrt",
    "doas",
    "env",
    "gamemoderun",
    "ionice",
    "mangohud",
    "nice",
    "nohup",
    "numactl",
    "prime-run",
    "prlimit",
    "setarch",
    "setpriv",
    "setsid",
    "stdbuf",
    "sudo",
    "taskset",
    "time",
    "timeout",
    "xvfb-run",
];
const SHELLS: [&str; 4] = ["bash", "dash", "sh", "zsh"];

pub fn is_wrapper(name: &str) -> bool {
    WRAPPERS.contains(&name)
}

/// Whether a program of this name is likely to execute the one that the user cares about.
pub fn is_launcher(name: &str) -> bool {
    is_wrapper(name) || SHELLS.contains(&name) || name.ends_with(".sh")
}
