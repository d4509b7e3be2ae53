//! Who had the CPU for which a thread waited.

use tracyd_report::{Explanation, Filter};

use super::*;

/// The rivals of thread 0 within a zone from 0 to `end`. The other threads are foreign.
fn rivals(end: Time, events: impl FnOnce([ThreadId; 4]) -> Vec<Event<'static>>) -> Value {
    let session = Session::new(64 << 20);
    let own = session.thread(8, "own", ThreadKind::Profiled);
    let [a, b, c] = ["a", "b", "c"].map(|name| session.thread(9, name, ThreadKind::Foreign));
    push_all(
        &mut session.recording.lane(Source::Kernel),
        events([own, a, b, c]),
    );
    let mut client = session.client();
    let location = place(&mut client, "all", 1);
    let (time, thread) = (end, own);
    push_all(
        &mut client,
        [begin(0, own, location), Event::ZoneEnd { time, thread }],
    );
    session.recording.finish().unwrap();
    let zone = Some("all".into());
    let scope = Scope::new(
        &session.recording,
        &Filter {
            zone,
            ..Filter::default()
        },
    )
    .unwrap();
    let all = serde_json::to_value(Explanation::of_zone(&scope).unwrap().all).unwrap();
    columns(&all["ready"], &["name", "total_ns"])
}

fn switch(
    time: Time,
    cpu: u16,
    from: impl Into<Option<ThreadId>>,
    to: impl Into<Option<ThreadId>>,
) -> Event<'static> {
    let (from, to, state) = (from.into(), to.into(), TaskState::Ready);
    Event::Switch {
        time,
        cpu,
        from,
        to,
        state,
    }
}

#[test]
#[rustfmt::skip]
fn each_is_charged_for_its_own_run_in_the_queue_of_that_moment() {
    let found = rivals(200, |[own, a, b, c]| vec![
        switch(0, 0, None, own), switch(0, 1, None, c),
        switch(10, 0, own, a), switch(11, 0, a, b), switch(61, 0, b, None),
        Event::Migration { time: 68, thread: own, from_cpu: 0, to_cpu: 1 },
        switch(70, 0, None, a), switch(88, 1, c, own),
    ]);
    assert_eq!(found, json!([["b", 50], ["c", 20], ["[unknown]", 7], ["a", 1]]));
}

#[test]
#[rustfmt::skip]
fn a_run_may_be_found_or_withdrawn_afterwards() {
    let found = rivals(200, |[own, a, b, _]| vec![
        Event::Wakeup { time: 10, cpu: 1, thread: own, waker: None },
        Event::FoundRunning { time: 50, cpu: 0, thread: Some(a), since: 12 },
        switch(50, 0, None, a), switch(50, 0, a, b),
        Event::FoundRunning { time: 70, cpu: 0, thread: None, since: 50 },
        switch(70, 0, b, own),
    ]);
    assert_eq!(found, json!([["a", 38], ["[unknown]", 22]]));
}

#[test]
fn the_start_of_a_wait_past_the_limit_on_runs_is_unknown() {
    const KEPT: u64 = 1 << 18;
    let found = rivals(KEPT + 2000, |[own, a, b, _]| {
        let turn = |time| [a, b][time as usize % 2];
        let turns = (1..KEPT + 1000).map(|time| switch(time, 0, turn(time - 1), turn(time)));
        let first = [switch(0, 0, None, own), switch(0, 0, own, a)];
        let last = switch(KEPT + 1000, 0, b, own);
        first.into_iter().chain(turns).chain([last]).collect()
    });
    assert_eq!(
        found,
        json!([["a", KEPT / 2], ["b", KEPT / 2], ["[unknown]", 1000]])
    );
}
