//! The variables of a crash, against those that gdb reads from the core file of the same death.

use std::fs;
use std::time::{Duration, SystemTime};

use tracyd_report::VariableReport;
use tracyd_test_support::{Program, Sandbox, checkout};

use crate::helpers::crashes::crash_with_core;
use crate::helpers::profile::{text, tracyd};

/// A frame's address, and the name and the value of each of its variables.
type GdbFrame = (u64, Vec<(String, String)>);

fn agree(ours: &VariableReport, gdb: &str) -> bool {
    match (ours.value.as_deref(), ours.missing.as_deref()) {
        // gdb qualifies enumerators, and adds an escape to the code of a character.
        (Some(value), _) => {
            value == gdb
                || gdb.ends_with(&format!("::{value}"))
                || gdb.starts_with(&format!("{value} '"))
        }
        (_, Some("optimized_out")) => gdb == "<optimized out>",
        _ => true,
    }
}

/// No value disagrees with gdb's, and these variables are among those that have one.
#[track_caller]
fn compare(program: Program, args: &[&str], expected: &[&str]) {
    let (binary, sandbox) = (program.build(), Sandbox::enter());
    let (crash, core) = crash_with_core(&sandbox, &binary, args);
    let script = checkout().join("tests/programs/crash_values_gdb.py");
    let options = [
        "-nx",
        "-batch",
        "-iex",
        "set auto-load off",
        "-ex",
        "set backtrace past-main",
    ];
    let files = ["-x", text(&script), text(&binary), text(&core)];
    let output = sandbox
        .spawn("gdb", &[&options[..], &files].concat())
        .success();
    let (_, frames) = output.stdout.split_once("frames:").expect(&output.stderr);
    let frames: Vec<GdbFrame> = serde_json::from_str(frames).unwrap();
    let (mut frames, mut known, mut wrong) = (frames.iter(), Vec::new(), Vec::new());
    for ours in crash.threads[0].frames.iter() {
        let module = crash.modules.iter().find(|it| it.path == ours.module);
        let address = module.unwrap().base.0 + ours.offset;
        let (_, gdb) = frames.find(|it| it.0.wrapping_sub(address) <= 1).unwrap();
        for variable in &ours.variables {
            let mut values = gdb.iter().filter(|it| it.0 == variable.name);
            if !values.any(|it| agree(variable, &it.1)) {
                wrong.push(format!("{}: {variable:?} in {gdb:?}", ours.function));
            }
            known.extend(
                variable
                    .value
                    .iter()
                    .map(|it| format!("{}={it}", variable.name)),
            );
        }
    }
    let missing = Vec::from_iter(
        expected
            .iter()
            .filter(|it| !known.iter().any(|known| known == *it)),
    );
    assert!(
        wrong.is_empty() && missing.is_empty(),
        "{wrong:#?} {missing:?}\n{}",
        crash.text()
    );
}

#[test]
fn unoptimized_c_has_every_scalar() {
    let expected = [
        "doubled=12",
        "below=-2",
        "mood=GONE",
        "grade=98 'b'",
        "ratio=0.10000000000000001",
        "aborts=false",
        "third=0.333333343",
        "huge=1.0000000000000001e+300",
        "level=65535",
        "seventh=49",
        "wide=-57848989415153153867776",
    ];
    for compiler in ["gcc", "clang"] {
        compare(
            Program::new("crash_values.c").compiler(compiler),
            &[],
            &expected,
        );
    }
}

#[test]
fn optimized_c_has_what_its_callers_still_know() {
    let program = Program::new("crash_values.c").flags(&["-O2"]);
    for flags in [&[][..], &["-gdwarf-4"], &["-flto"]] {
        compare(
            program.clone().flags(flags),
            &[],
            &["damage=4", "limit=-3", "passed=41"],
        );
    }
    compare(program.clone(), &["abort"], &["limit=-3", "passed=41"]);
    compare(program.compiler("clang"), &[], &["limit=-3", "level=65535"]);
}

#[test]
fn cpp_has_the_values_of_methods_templates_and_lambdas() {
    let program = Program::new("crash_values.cpp");
    compare(
        program.clone(),
        &[],
        &["negative=-5", "visited=1", "team=Blue", "doubled=82"],
    );
    compare(program.flags(&["-O2"]), &[], &["doubled=82", "frame=41"]);
}

#[test]
fn rust_has_the_values_of_a_fault_and_of_a_panic() {
    let program = Program::new("crash_values.rs").flags(&["-Cpanic=abort"]);
    let expected = [
        "total=-4000",
        "mood=Angry",
        "grade=98 'b'",
        "byte=200",
        "is_calm=false",
    ];
    for args in [&[][..], &["panic"]] {
        compare(program.clone(), args, &expected);
        compare(program.clone().flags(&["-O"]), args, &["total=-4000"]);
    }
}

#[test]
fn the_source_is_shown_while_it_is_current_and_no_file_holds_it_or_a_string() {
    let sandbox = Sandbox::enter();
    let source = sandbox.copy(Program::new("crash_values.c").source());
    sandbox
        .spawn("gcc", &["-g", text(&source), "-o", "game"])
        .success();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&[], sandbox.path("game"), &[]);
    let printed = session.wait().stderr;
    assert!(
        printed.contains(">    22      *target = doubled;"),
        "{printed}"
    );
    let crash = tracyd.report(&session.recording)["crashes"][0].take();
    assert_eq!(crash["source"]["lines"][2], "\t*target = doubled;");

    let edited = SystemTime::now() + Duration::from_secs(5);
    fs::File::open(&source)
        .unwrap()
        .set_modified(edited)
        .unwrap();
    let report = tracyd.report(&session.recording).to_string();
    assert!(
        report.contains("doubled") && !report.contains("*target") && !report.contains("swordfish")
    );
}
