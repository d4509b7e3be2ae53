//! One function's callers and callees, the modules, and code without names.

use tracyd_report::FunctionDetail;

use super::*;

#[test]
#[rustfmt::skip]
fn a_recursive_function_counts_once_for_each_caller_and_callee() {
    let session = Session::new(1 << 20);
    let thread = session.thread(8, "main", ThreadKind::Profiled);
    let mut lane = session.recording.lane(Source::Kernel);
    let [main, walk, visit, load]: [(u64, &[&str]); 4] = [(1, &["main"]), (2, &["tree::walk"]), (3, &["visit"]), (4, &["load"])];
    for (frames, count) in [(&[visit, walk, walk, walk, main][..], 5), (&[walk, load, main], 2), (&[load, main], 3)] {
        let stack = session.stack(&mut lane, frames, StackEnd::Complete);
        push_all(&mut lane, vec![Event::cpu_sample(1, thread, stack, None); count]);
    }
    session.recording.finish().unwrap();
    let scope = Scope::whole(&session.recording);

    let detail = serde_json::to_value(FunctionDetail::of(&scope, "walk").unwrap()).unwrap();
    assert_eq!(columns(&json!([detail]), &["functions", "all", "self", "total"]), json!([[["tree::walk"], 10 * MS, 2 * MS, 7 * MS]]));
    assert_eq!(columns(&detail["callers"], &["function", "total"]), json!([["tree::walk", 5 * MS], ["main", 5 * MS], ["load", 2 * MS]]));
    assert_eq!(columns(&detail["callees"], &["function", "total"]), json!([["visit", 5 * MS], ["tree::walk", 5 * MS]]));
    assert_eq!(detail["lines"], json!([{"file": "game.cpp", "line": 5, "self": 2 * MS, "total": 7 * MS}]));
    let refusal = FunctionDetail::of(&scope, "Wal").unwrap_err().to_string();
    assert!(refusal.contains("tree::walk"), "{refusal}");
}

#[test]
#[rustfmt::skip]
fn unnamed_code_has_a_row_for_each_function_and_one_for_its_module() {
    let session = Session::new(1 << 20);
    let thread = session.thread(8, "main", ThreadKind::Profiled);
    let mut lane = session.recording.lane(Source::Kernel);
    for (offset, function_start) in [(0x104, 0x100), (0x108, 0x100), (0x10c, 0x100), (0x204, 0x200)] {
        let stack = session.stack(&mut lane, &[(offset, &[])], StackEnd::Complete);
        let frame = session.recording.stack(stack).unwrap().frames[0];
        session.recording.set_symbol(frame, Symbol { function_start, function_size: 16, ..Symbol::default() });
        push_all(&mut lane, [Event::cpu_sample(1, thread, stack, None)]);
    }
    let report = session.report();
    assert_eq!(columns(&report["functions"], &["function", "self_samples"]), json!([["libgame.so+0x100", 3], ["libgame.so+0x200", 1]]));
    assert_eq!(report["modules"], json!([{"name": "libgame.so", "path": "/opt/libgame.so", "self_samples": 4, "self_ns": 4 * MS}]));
}
