//! The examples that end each `--help`, and the man pages and completions made from it.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;

use super::args::Cli;

const OVERVIEW: &[&str] = &[
    "sudo tracyd run -- ./game --level 3",
    "sudo tracyd attach --name postgres -d 30s",
    "tracyd replay game.tracyd",
    "tracyd report game.tracyd",
    "tracyd report game.tracyd --open",
    "tracyd doctor",
];

const EXAMPLES: &[(&str, &[&str])] = &[
    (
        "run",
        &[
            "sudo tracyd run -- ./game --level 3",
            "sudo tracyd run -F 5000 -o build.tracyd -- make -j8",
            "sudo tracyd run --heap --event cache-misses -- ./server",
        ],
    ),
    (
        "attach",
        &[
            "sudo tracyd attach -d 10s 4242",
            "sudo tracyd attach --unit nginx -o nginx.tracyd",
            "sudo tracyd attach --all -F 99 -d 30s",
            "tracyd attach --name game --background",
        ],
    ),
    (
        "replay",
        &[
            "tracyd replay game.tracyd",
            "tracyd replay game.tracyd --listen 127.0.0.1:9000",
        ],
    ),
    (
        "report",
        &[
            "tracyd report game.tracyd",
            "tracyd report game.tracyd --open",
            "tracyd report game.tracyd --slowest-frames 3",
            "tracyd report game.tracyd --function physics::step",
            "tracyd report game.tracyd --zone render --json",
            "tracyd report server.tracyd --growth",
            "tracyd report host.tracyd --unit nginx --last 1m",
        ],
    ),
    (
        "diff",
        &[
            "tracyd diff old.tracyd new.tracyd",
            "tracyd diff old.tracyd new.tracyd -o change.html",
            "tracyd diff old.tracyd new.tracyd --thread render --fail-over 10",
            "tracyd diff --before old-*.tracyd --after new-*.tracyd --fail-over 10",
        ],
    ),
    (
        "export",
        &[
            "tracyd export game.tracyd -o game.html",
            "tracyd export game.tracyd -o game.svg",
            "tracyd export game.tracyd --off-cpu --thread main -o waits.svg",
            "tracyd export game.tracyd -o game.pb.gz",
            "tracyd export game.tracyd -o game.pftrace",
            "tracyd export game.tracyd --format folded -o -",
        ],
    ),
    (
        "merge",
        &[
            "tracyd merge client.tracyd server.tracyd -o both.tracyd",
            "tracyd merge a.tracyd b.tracyd --offset b.tracyd=-12ms -o both.tracyd",
        ],
    ),
    ("stacks", &["sudo tracyd stacks 4242"]),
    (
        "symbolize",
        &[
            "tracyd symbolize game.tracyd --debug-dir symbols -o named.tracyd",
            "tracyd symbolize java.tracyd --perf-map /tmp/perf-4242.map -o named.tracyd",
        ],
    ),
    (
        "serve",
        &[
            "sudo tracyd serve",
            "tracyd serve --check --config new.toml",
        ],
    ),
    ("status", &["tracyd status --json"]),
    ("save", &["tracyd save 3 -o hitch.tracyd"]),
    ("detach", &["tracyd detach 3"]),
    ("crashes", &["tracyd crashes", "tracyd crashes --json"]),
    ("doctor", &["tracyd doctor", "sudo tracyd doctor"]),
];

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "tracyd"),
    (Shell::Zsh, "zsh/vendor-completions", "_tracyd"),
    (Shell::Fish, "fish/vendor_completions.d", "tracyd.fish"),
];

pub fn command() -> Command {
    let with = |command: Command, examples: &[&str]| {
        command.after_help(format!("Examples:\n  {}", examples.join("\n  ")))
    };
    EXAMPLES
        .iter()
        .fold(with(Cli::command(), OVERVIEW), |all, (name, examples)| {
            all.mut_subcommands(|one| match one.get_name() == *name {
                true => with(one, examples),
                false => one,
            })
        })
}

/// Writes the man pages and completions under `share`, which is laid out as `/usr/share` is.
pub fn write_support_files(share: &Path) -> Result<()> {
    let write = || -> io::Result<()> {
        let pages = share.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(command(), &pages)?;
        for (shell, directory, file) in COMPLETIONS {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut public_command(), "tracyd", &mut script);
            fs::create_dir_all(share.join(directory))?;
            fs::write(share.join(directory).join(file), script)?;
        }
        Ok(())
    };
    write().with_context(|| format!("cannot write under {}", share.display()))
}

/// Leaves out the hidden commands, which completions would otherwise offer.
fn public_command() -> Command {
    let all = command();
    let shown = all.get_subcommands().filter(|it| !it.is_hide_set());
    Command::new("tracyd")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments().cloned())
        .subcommands(shown.cloned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_parse() {
        for one in public_command().get_subcommands() {
            assert!(one.get_after_help().is_some(), "{one} has no example");
        }
        let examples = EXAMPLES.iter().flat_map(|(_, examples)| *examples);
        for example in examples.chain(OVERVIEW) {
            let words = example.trim_start_matches("sudo ").split(' ');
            if let Err(error) = command().try_get_matches_from(words) {
                panic!("{example}: {error}");
            }
        }
    }
}
