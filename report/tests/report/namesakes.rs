//! Functions that share a name.

use tracyd_report::{DEFAULT_NOISE_PERCENT, Diff, Measure, Verdict};

use super::*;

/// A function called `helper`: its module, its file and line, and its number of samples.
type Helper = (&'static str, &'static str, u32, u64);

fn sample(helpers: &[Helper]) -> Session {
    let session = Session::new(16 << 20);
    let (recording, thread) = (
        &session.recording,
        session.thread(7, "game", ThreadKind::Profiled),
    );
    let (mut lane, mut time) = (recording.lane(Source::Kernel), 0);
    for &(path, file, line, samples) in helpers {
        let module = recording.add_module(Module {
            path: path.into(),
            build_id: Vec::new(),
            kind: ModuleKind::Elf,
        });
        let stack = lane.intern_stack(&[Frame { module, offset: 1 }], StackEnd::Complete);
        let frame = SourceFrame {
            function: "helper".into(),
            file: "/usr/include/stdio.h".into(),
            line: 5,
        };
        let definition = (!file.is_empty()).then(|| Definition {
            file: file.into(),
            line,
            number: 0,
        });
        let symbol = Symbol {
            frames: vec![frame],
            definitions: vec![definition],
            ..Symbol::default()
        };
        recording.set_symbol(recording.stack(stack).unwrap().frames[0], symbol);
        let ticks = time..time + samples;
        push_all(
            &mut lane,
            ticks.map(|ms| Event::cpu_sample(ms * MS, thread, stack, None)),
        );
        time += samples;
    }
    session
}

/// Returns the functions whose own time changed.
fn changes(before: &[Helper], after: &[Helper]) -> Vec<(String, Verdict)> {
    let sessions = [before, after].map(sample);
    let [before, after] = sessions.each_ref().map(|it| {
        it.recording.finish().unwrap();
        Scope::whole(&it.recording)
    });
    let changes = Diff::between(&before, &after, DEFAULT_NOISE_PERCENT)
        .changes
        .into_iter();
    let changes =
        changes.filter(|it| it.measure == Measure::FunctionSelf && it.verdict != Verdict::Unclear);
    let mut changes = Vec::from_iter(changes.map(|it| (it.name.to_string(), it.verdict)));
    changes.sort();
    changes
}

#[test]
fn functions_of_one_name_have_a_row_each_with_the_shortest_label_that_differs() {
    let session = sample(&[
        ("/bin/game", "/src/a.c", 3, 60),
        ("/bin/game", "/src/x/b.c", 3, 50),
        ("/bin/game", "/src/y/b.c", 3, 40),
        ("/bin/game", "/src/c.c", 3, 30),
        ("/bin/game", "/src/c.c", 9, 20),
        ("/lib/libx.so", "", 0, 10),
    ]);
    assert_eq!(
        columns(&session.report()["functions"], &["label", "self_samples"]),
        json!([
            ["helper  a.c", 60],
            ["helper  x/b.c", 50],
            ["helper  y/b.c", 40],
            ["helper  c.c:3", 30],
            ["helper  c.c:9", 20],
            ["helper  libx.so", 10],
        ])
    );
    assert!(folded(&session.recording).contains("game;helper  x/b.c 50\n"));
    let alone = sample(&[("/bin/game", "/src/a.c", 3, 60)]).report();
    assert_eq!(
        columns(&alone["functions"], &["function", "label", "file"]),
        json!([["helper", null, null]])
    );
}

#[test]
fn a_diff_tells_functions_of_one_name_apart_though_their_paths_and_lines_change() {
    assert_eq!(
        changes(
            &[("/old", "/1/a.c", 3, 1000), ("/old", "/1/b.c", 3, 3000)],
            &[("/new", "/2/a.c", 7, 3000), ("/new", "/2/b.c", 8, 1000)],
        ),
        [
            ("helper  a.c".into(), Verdict::Slower),
            ("helper  b.c".into(), Verdict::Faster)
        ]
    );
}

#[test]
fn functions_that_only_moved_are_no_change() {
    let before = [
        ("/old", "/a.c", 3, 1000),
        ("/old", "/a.c", 9, 3000),
        ("/x.so", "", 0, 900),
    ];
    let after = [
        ("/new", "/a.c", 4, 1000),
        ("/new", "/a.c", 10, 3000),
        ("/x.so", "", 0, 900),
    ];
    assert_eq!(changes(&before, &after), []);
}
