//! Memory and perf events as weights of stacks.

use tracyd_report::{Diff, Filter, MemoryView, Weight};

use super::*;

const MIB: u64 = 1 << 20;

/// Each step is a function that takes so many MiB, or with 0 gives back its last block. Steps are 1 ms apart.
fn recorded(steps: &[(&str, u64)]) -> Session {
    let session = Session::new(1 << 20);
    let thread = session.thread(7, "main", ThreadKind::Profiled);
    let mut lane = session.recording.lane(Source::Resources);
    let mut live = Vec::new();
    for (step, &(function, mebibytes)) in (1..).zip(steps) {
        let time = step * MS;
        if mebibytes == 0 {
            let last = live
                .iter()
                .rposition(|&(name, _)| name == function)
                .unwrap();
            let step = live.remove(last).1;
            push_all(
                &mut lane,
                [2 * step, 2 * step + 1].map(|block| Event::Release {
                    time,
                    block,
                    bytes: u64::MAX,
                }),
            );
            continue;
        }
        let offset = steps.iter().position(|it| it.0 == function).unwrap() as u64 + 1;
        let stack = session.stack(
            &mut lane,
            &[(0, &["operator new"]), (offset, &[function])],
            StackEnd::Complete,
        );
        let size = mebibytes * MIB;
        let kinds = [
            SampleKind::PageFault {
                block: 2 * step,
                size,
            },
            SampleKind::Allocation {
                block: 2 * step + 1,
                size,
            },
        ];
        push_all(
            &mut lane,
            kinds.map(|kind| Event::Sample {
                time,
                thread,
                stack,
                kind,
                weight: size,
                cpu: None,
            }),
        );
        live.push((function, step));
    }
    session
}

fn scope(session: &Session, weight: Weight, to_ns: Option<u64>) -> Scope<'_> {
    session.recording.finish().unwrap();
    Scope::new(
        &session.recording,
        &Filter {
            weight,
            to_ns,
            ..Filter::default()
        },
    )
    .unwrap()
}

/// The functions of the first profile, with their MiB.
fn holders(scope: &Scope) -> Vec<String> {
    let functions = Report::within(scope).profiles.remove(0).functions;
    functions
        .iter()
        .map(|it| format!("{} {}", it.name.function, it.own / MIB))
        .collect()
}

#[test]
fn each_view_counts_its_own_moment() {
    #[rustfmt::skip]
    let session = recorded(&[
        ("leak", 1), ("churn", 8), ("churn", 0), ("load", 20), ("churn", 8), ("churn", 0), ("load", 0), ("leak", 2),
    ]);
    let of = |weight, to_ns| holders(&scope(&session, weight, to_ns));
    assert_eq!(of(Weight::Heap(MemoryView::End), None), ["leak 3"]);
    assert_eq!(
        of(Weight::Heap(MemoryView::End), Some(2 * MS + 1)),
        ["churn 8", "leak 1"]
    );
    assert_eq!(
        of(Weight::Heap(MemoryView::Peak), None),
        ["load 20", "churn 8", "leak 1"]
    );
    assert_eq!(
        of(Weight::Heap(MemoryView::Total), None),
        ["load 20", "churn 16", "leak 3"]
    );
    assert_eq!(
        of(Weight::Growth(MemoryView::Kept), None),
        ["load 20", "leak 3"]
    );
}

#[test]
fn a_clients_pool_has_a_profile_of_its_own() {
    let session = recorded(&[("leak", 4)]);
    let (thread, mut client) = (
        session.thread(8, "loader", ThreadKind::Profiled),
        session.client(),
    );
    let pool = Some(client.intern_name("textures"));
    let alloc = |address| MemoryEvent::Alloc { address, size: 100 };
    let events = [
        alloc(1),
        MemoryEvent::Discard,
        alloc(2),
        alloc(3),
        MemoryEvent::Free { address: 2 },
    ];
    push_all(
        &mut client,
        events.map(|event| Event::Memory {
            time: MS,
            thread,
            pool,
            event,
            stack: None,
        }),
    );
    let scope = scope(&session, Weight::Heap(MemoryView::End), None);
    let profiles = serde_json::to_value(Report::within(&scope).profiles).unwrap();
    let pool = "[Tracy pool textures]";
    assert_eq!(
        columns(&profiles, &["pool", "view", "total"]),
        json!([
            [null, "end", 4 * MIB],
            [null, "peak", 4 * MIB],
            [null, "total", 4 * MIB],
            [pool, "end", 100],
            [pool, "peak", 200],
            [pool, "total", 300]
        ])
    );
    let mut folded = Vec::new();
    Export::new(&scope, Format::Folded)
        .unwrap()
        .write(&mut folded)
        .unwrap();
    assert_eq!(
        String::from_utf8(folded).unwrap(),
        format!("main;leak;operator new 4194304\nloader;{pool} 100\n")
    );
}

#[test]
fn the_gate_fails_on_more_memory_and_passes_on_the_same() {
    let sessions = [20, 20, 30].map(|size| recorded(&[("steady", 10), ("leak", size)]));
    let weight = Weight::Heap(MemoryView::End);
    let [before, same, more] = sessions
        .each_ref()
        .map(|it| scope(it, weight.clone(), None));
    let failure =
        |after| Diff::between(&before, after, Diff::default_noise_percent(&weight)).failure(20.0);
    assert_eq!(failure(&same), None);
    assert_eq!(
        failure(&more).unwrap(),
        "leak is 50.0% more (20.0 MiB before, 30.0 MiB after), which is over 20%"
    );
}

#[test]
fn cycles_and_instructions_give_their_ratio() {
    let session = Session::new(1 << 20);
    let thread = session.thread(7, "main", ThreadKind::Profiled);
    let mut lane = session.recording.lane(Source::Kernel);
    for (offset, function, counts) in [(1, "stalled", [3000, 750]), (2, "fluent", [1000, 3250])] {
        let stack = session.stack(&mut lane, &[(offset, &[function])], StackEnd::Complete);
        for (name, weight) in ["cycles", "instructions"].into_iter().zip(counts) {
            let kind = SampleKind::PerfEvent {
                name: lane.intern_name(name),
            };
            push_all(
                &mut lane,
                [Event::Sample {
                    time: 1,
                    thread,
                    stack,
                    kind,
                    weight,
                    cpu: None,
                }],
            );
        }
    }
    let report = Report::within(&scope(&session, Weight::Event("cycles".into()), None));
    let functions = serde_json::to_value(&report.profiles[0].functions).unwrap();
    assert_eq!(
        columns(&functions, &["function", "self", "instructions_per_cycle"]),
        json!([["stalled", 3000, 0.25], ["fluent", 1000, 3.25]])
    );
    assert!(report.text(false).contains("1.00 instructions per cycle"));
}
