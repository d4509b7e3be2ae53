//! Threads that have nothing to do make room for the waits that hold work up.

use super::explain::{on, wait};
use super::*;

#[test]
#[rustfmt::skip]
fn an_idle_pool_does_not_hide_a_short_wait_for_a_lock() {
    let session = Session::new(1 << 20);
    let mut lane = session.recording.lane(Source::Kernel);
    let [park, lock] = [(1, "pthread_cond_wait"), (2, "pthread_mutex_lock")]
        .map(|(offset, name)| session.stack(&mut lane, &[(offset, &[name]), (9, &["work"])], StackEnd::Complete));
    let mut events = Vec::new();
    for tid in 10..=40 {
        let (name, stack, end) = if tid == 40 { ("render", lock, 30 * MS) } else { ("pool", park, 5000 * MS) };
        let thread = session.thread(tid, name, ThreadKind::Profiled);
        events.push(on(0, thread));
        events.extend(wait(thread, [MS, end], stack, 1, None));
    }
    events.sort_by_key(Event::time);
    push_all(&mut lane, events);

    let report = session.report();
    let waits = columns(&report["waits"], &["thread", "idle"]);
    assert_eq!(waits.as_array().unwrap().iter().filter(|it| it[1] == true && it[0] == "pool").count(), 30, "{waits}");
    let text = Report::of(&session.recording).text(false);
    let (_, longest) = text.split_once("Longest waits").unwrap();
    assert!(longest.lines().nth(1).unwrap().contains("render"), "{text}");
    assert!(longest.contains("30 idle threads") && !longest.contains("pthread_cond_wait"), "{text}");
}
