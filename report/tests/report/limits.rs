//! What a report or an export leaves out of more than it holds.

use tracyd_recording::*;
use tracyd_report::{Export, Format, Scope};

use crate::{MS, Session, begin, place, push_all};

fn with_thread() -> (Session, ThreadId) {
    let session = Session::new(1 << 24);
    let thread = session.thread(8, "main", ThreadKind::Profiled);
    (session, thread)
}

fn export(session: &Session, format: Format) -> String {
    session.recording.finish().unwrap();
    let (scope, mut out) = (Scope::whole(&session.recording), Vec::new());
    Export::new(&scope, format)
        .unwrap()
        .write(&mut out)
        .unwrap();
    String::from_utf8_lossy(&out).into()
}

#[test]
fn notes_functions_and_inlining_are_cut() {
    let (session, thread) = with_thread();
    let mut lane = session.recording.lane(Source::Kernel);
    let names = Vec::from_iter((0..300).map(|it| format!("f{it}")));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    let stack = session.stack(&mut lane, &[(1, &names[..])], StackEnd::Complete);
    let (time, text) = (1, &*"x".repeat(5000));
    push_all(&mut lane, [Event::cpu_sample(time, thread, stack, None)]);
    push_all(&mut lane, vec![Event::Note { time, text }; 1001]);

    let report = session.report();
    let length = |key: &str| report[key].as_array().unwrap().len();
    assert_eq!((length("functions"), length("notes")), (100, 1000));
    assert_eq!(report["counts"]["notes"], 1001);
    assert_eq!(report["notes"][0]["text"], text[..4096]);
    let folded = export(&session, Format::Folded);
    assert!(folded.matches(';').count() == 255 && folded.contains("f46;[truncated] 1"));
}

#[test]
fn a_stack_with_too_many_functions_counts_as_cut() {
    let (session, thread) = with_thread();
    let mut lane = session.recording.lane(Source::Kernel);
    let stack = session.stack(&mut lane, &[(1, &["f"; 200][..]); 700], StackEnd::Complete);
    push_all(&mut lane, [Event::cpu_sample(1, thread, stack, None)]);
    let samples = &session.report()["samples"];
    assert_eq!(
        (&samples["complete"], &samples["cut"][0]["reason"]),
        (&0.into(), &"too_deep".into())
    );
}

#[test]
fn zones_past_the_last_name_go_by_their_place_and_are_counted() {
    let (session, thread) = with_thread();
    let mut lane = session.client();
    let location = place(&mut lane, "request", 1);
    for time in 0..17_000 {
        let name = &format!("request {time}");
        let (rename, end) = (
            Event::ZoneName { thread, name },
            Event::ZoneEnd { time, thread },
        );
        push_all(&mut lane, [begin(time, thread, location), rename, end]);
    }
    let report = session.report();
    let zones = report["zones"].as_array().unwrap();
    let rest = zones.iter().find(|it| it["name"] == "request").unwrap();
    assert_eq!((zones.len(), &rest["count"]), (16_384, &617.into()));
    let note = report["notes"][0]["text"].as_str().unwrap();
    assert!(note.starts_with("617 "), "{note}");
}

#[test]
fn a_zones_texts_end_in_an_ellipsis_in_perfetto() {
    let (session, thread) = with_thread();
    let mut lane = session.client();
    let (location, text) = (place(&mut lane, "chatty", 1), &*"x".repeat(1000));
    push_all(&mut lane, [begin(1, thread, location)]);
    push_all(&mut lane, vec![Event::ZoneText { thread, text }; 500]);
    push_all(&mut lane, [Event::ZoneEnd { time: 2, thread }]);
    let trace = export(&session, Format::Perfetto);
    assert!(trace.len() < 128 << 10 && trace.contains('…'));
}

#[test]
#[rustfmt::skip]
fn gpu_zones_past_perfettos_last_row_are_counted() {
    let (session, thread) = with_thread();
    let mut lane = session.client();
    let (time, location) = (1, place(&mut lane, "draw", 1));
    let context = GpuEvent::Context { time, gpu_time: 0, tick_ns: 1.0, thread: None, api: 2, calibrated: false };
    let zone = [
        GpuEvent::ZoneBegin { time, thread, query: 0, location, stack: None },
        GpuEvent::ZoneEnd { time, thread, query: 1 },
        GpuEvent::Time { query: 0, gpu_time: 10 },
        GpuEvent::Time { query: 1, gpu_time: 20 },
    ];
    let events = [context].into_iter().chain(zone.repeat(260));
    push_all(&mut lane, events.map(|event| Event::Gpu { context: 0, event }));
    let trace = export(&session, Format::Perfetto);
    assert!(trace.contains("4 GPU zones are left out, since over 256") && !trace.contains("usable times"));
}

#[test]
#[rustfmt::skip]
fn the_shortest_groups_of_waits_are_counted() {
    let session = Session::new(1 << 24);
    let mut lane = session.recording.lane(Source::Kernel);
    for tid in 1..=1003 {
        let thread = Some(session.thread(tid, "sleeper", ThreadKind::Profiled));
        let (time, cpu, state) = (u64::from(tid) * 10, 0, TaskState::Sleeping);
        let switch = |time, from, to| Event::Switch { time, cpu, from, to, state };
        push_all(&mut lane, [switch(time, None, thread), switch(time + 1, thread, None)]);
    }
    push_all(&mut lane, [Event::Note { time: 20_000, text: "end" }]);
    let report = session.report();
    assert_eq!((report["waits"].as_array().unwrap().len(), &report["waits_omitted"]), (1000, &3.into()));
}

#[test]
#[rustfmt::skip]
fn a_place_with_ever_new_names_takes_no_name_from_another() {
    let (session, thread) = with_thread();
    let mut lane = session.client();
    for time in 0..17_001 {
        let location = if time < 17_000 { place(&mut lane, &format!("job {time}"), 1) } else { place(&mut lane, "draw", 2) };
        push_all(&mut lane, [begin(time, thread, location), Event::ZoneEnd { time, thread }]);
    }
    let report = session.report();
    let zones = report["zones"].as_array().unwrap();
    let count = |name: &str| zones.iter().find(|it| it["name"] == name).map(|it| it["count"].clone());
    assert_eq!((zones.len(), count("update"), count("draw")), (16_386, Some(616.into()), Some(1.into())));
}

#[test]
#[rustfmt::skip]
fn pictures_of_many_distinct_stacks_stay_small_and_keep_the_total() {
    const STACKS: u64 = 10_000;
    let (session, thread) = with_thread();
    let mut lane = session.recording.lane(Source::Kernel);
    let names = Vec::from_iter((0..500).map(|it| format!("engine::{}::step_{it}", "module".repeat(10))));
    let names = Vec::from_iter(names.iter().map(|it| [it.as_str()]));
    let mut random = fastrand::Rng::with_seed(1);
    for time in 0..STACKS {
        let frames = [(); 30].map(|()| random.usize(..names.len())).map(|it| (it as u64, &names[it][..]));
        let stack = session.stack(&mut lane, &frames, StackEnd::Complete);
        push_all(&mut lane, [Event::cpu_sample(time * MS, thread, stack, None)]);
    }
    let (svg, page) = (export(&session, Format::Svg), export(&session, Format::Html));
    assert!(svg.len() < 4_000_000 && svg.contains("all (10,000 samples"), "{}", svg.len());
    assert!(page.len() < 10_000_000 && page.contains("[more calls] stands for"), "{}", page.len());
}
