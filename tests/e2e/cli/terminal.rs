//! What a terminal shows. tmux is the terminal.

use std::fs;

use tracyd_test_support::{Process, Sandbox, wait_for};

use crate::helpers::profile::{BINARY, tracyd};

const ROWS: usize = 12;

struct Terminal<'a> {
    sandbox: &'a Sandbox,
    _server: Process,
}

impl<'a> Terminal<'a> {
    fn run(sandbox: &'a Sandbox, script: &str) -> Self {
        fs::write(
            sandbox.path("script"),
            format!("{script}\necho finished; exec cat"),
        )
        .unwrap();
        let terminal = Self {
            sandbox,
            _server: sandbox.spawn("tmux", &["-S", "tmux", "-f", "/dev/null", "-D"]),
        };
        wait_for("tmux", || sandbox.path("tmux").exists().then_some(()));
        let rows = ROWS.to_string();
        terminal.tmux(&[
            "new-session",
            "-d",
            "-x",
            "200",
            "-y",
            &rows,
            "sh",
            "script",
            BINARY,
        ]);
        terminal
    }

    fn tmux(&self, args: &[&str]) -> String {
        let args = [&["-S", "tmux"], args].concat();
        self.sandbox.spawn("tmux", &args).success().stdout
    }

    /// With what has scrolled away, and with colours as escape sequences.
    fn once_it_shows(&self, text: &str) -> String {
        wait_for(text, || {
            Some(self.tmux(&["capture-pane", "-p", "-e", "-S", "-"])).filter(|it| it.contains(text))
        })
    }
}

#[test]
fn the_status_line_keeps_out_of_the_programs_output_and_leaves_no_trace() {
    const PROGRAM: &str =
        "'seq 30; read x; for n in $(seq 31 60); do printf half-; sleep 0.04; echo $n; done'";
    for (color, has_color) in [("", true), ("1", false)] {
        let sandbox = Sandbox::enter();
        let script = format!("NO_COLOR={color} $1 run --no-output -- sh -c {PROGRAM}; seq 61 80");
        let terminal = Terminal::run(&sandbox, &script);
        let screen = terminal.once_it_shows("viewers 0");
        let last = screen.lines().last().unwrap();
        assert!(
            ["samples ", "zones 0", "lost "]
                .iter()
                .all(|it| last.contains(it)),
            "{screen}"
        );
        assert_eq!(screen.contains('\x1b'), has_color, "{screen}");

        terminal.tmux(&["send-keys", "Enter"]);
        let screen = terminal.once_it_shows("finished");
        let lines: Vec<_> = screen.lines().filter(|line| !line.is_empty()).collect();
        let printed =
            (1..=80).map(|n| format!("{}{n}", if (31..=60).contains(&n) { "half-" } else { "" }));
        let mut rest = lines.iter();
        printed.for_each(|line| assert!(rest.any(|it| *it == line), "{line}: {screen}"));
        assert!(!screen.contains("viewers 0"), "{screen}");
        let region = terminal.tmux(&["display-message", "-p", "#{scroll_region_lower}"]);
        assert_eq!(region.trim(), (ROWS - 1).to_string());
    }
}

#[test]
fn progress_shows_only_on_a_terminal_and_only_while_work_goes_on() {
    let sandbox = Sandbox::enter();
    let run = tracyd(&sandbox).output(&["run", "-o", "it.tracyd", "--", "sleep", "1"]);
    assert!(!run.stderr.contains(['\x1b', '\r']), "{run:?}");

    let terminal = Terminal::run(
        &sandbox,
        "mkfifo slow.pftrace; $1 export it.tracyd -o slow.pftrace",
    );
    terminal.once_it_shows("million events read");
    fs::read(sandbox.path("slow.pftrace")).unwrap();
    assert_eq!(terminal.once_it_shows("finished").trim(), "finished");
}

#[test]
fn man_pages_and_completions_cover_the_public_commands() {
    let sandbox = Sandbox::enter();
    Process::spawn(&mut tracyd(&sandbox).command(&["support-files", "share"])).success();
    let page = fs::read_to_string(sandbox.path("share/man/man1/tracyd-export.1")).unwrap();
    assert!(
        page.contains(r"\-\-off\-cpu") && page.contains("game.svg"),
        "{page}"
    );
    assert!(!sandbox.path("share/man/man1/tracyd-worker.1").exists());

    let complete = r#". share/bash-completion/completions/tracyd
        COMP_WORDS=(tracyd ""); COMP_CWORD=1; _tracyd tracyd "" tracyd; echo "${COMPREPLY[@]}""#;
    let offered = sandbox.spawn("bash", &["-c", complete]).success().stdout;
    assert!(
        offered.contains("doctor") && !offered.contains("worker"),
        "{offered}"
    );
}
