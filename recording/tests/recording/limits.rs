//! What is too large for a file's segments, or to move along as they rotate.

use std::time::Duration;

use tracyd_recording::*;

use crate::eviction::flood;
use crate::file::{eventually, open, streaming};
use crate::program::{self, add_module, add_process, add_thread, symbol};

fn gather<T>(recording: &Recording, pick: impl Fn(&Event) -> Option<T>) -> Vec<T> {
    let (mut cursor, mut found) = (recording.cursor(), Vec::new());
    while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
        found.extend(batch.events.iter().filter_map(&pick));
    }
    found
}

pub fn notes(recording: &Recording) -> Vec<String> {
    gather(recording, |event| match *event {
        Event::Note { text, .. } => Some(text.to_owned()),
        _ => None,
    })
}

fn lost_history(recording: &Recording) -> u64 {
    let counts = gather(recording, |event| match *event {
        Event::Loss {
            cause: Loss::History,
            count,
            ..
        } => Some(count),
        _ => None,
    });
    counts.iter().sum()
}

#[test]
fn a_chunk_that_no_segment_holds_is_counted() {
    let (recording, file) = streaming(1 << 24, MIN_FILE_SIZE);
    let (mut lane, mut random) = (recording.lane(Source::Daemon), fastrand::Rng::with_seed(1));
    let noise = String::from_iter((0..MIN_FILE_SIZE).map(|_| random.alphanumeric()));
    for text in [&*noise, "after"] {
        assert!(lane.push(&Event::Note { time: 1, text }));
    }
    drop(lane);
    recording.finish().unwrap();
    let opened = open(&file);
    assert_eq!(
        (notes(&opened), lost_history(&opened)),
        (vec!["after".into()], 1)
    );
}

#[test]
fn later_app_info_goes_with_its_history() {
    let recording = program::recording(1 << 20);
    let (mut lane, text) = (recording.lane(Source::Daemon), &*"x".repeat(1000));
    (0..400).for_each(|time| assert!(lane.push(&Event::AppInfo { time, text })));
    flood(&mut lane, 4 << 20);
    let kept = gather(&recording, |it| {
        matches!(it, Event::AppInfo { .. }).then_some(())
    });
    assert!((240..=256).contains(&kept.len()), "{}", kept.len());
    assert!(lost_history(&recording) >= 400);
}

#[test]
#[ignore = "long: 270,000 frames"]
fn frames_that_wait_too_long_for_names_keep_their_addresses() {
    let (recording, file) = streaming(1 << 28, 32 << 20);
    let module = add_module(&recording);
    let thread = add_thread(&recording, add_process(&recording), "main");
    let mut lane = recording.lane(Source::Kernel);
    for time in 0..270 {
        let frames = Vec::from_iter((0..1000).map(|it| Frame {
            module,
            offset: time * 1000 + it,
        }));
        let stack = lane.intern_stack(&frames, StackEnd::Complete);
        lane.push(&Event::cpu_sample(time, thread, stack, None));
    }
    flood(&mut lane, 8 << 20);
    eventually(|| (file.as_file().metadata().unwrap().len() > 6 << 20).then_some(()));
    let frames = recording.take_unresolved_frames();
    frames
        .iter()
        .for_each(|&(id, _)| recording.set_symbol(id, symbol("f")));
    drop(lane);
    recording.finish().unwrap();
    let opened = open(&file);
    assert!(
        frames
            .iter()
            .all(|&(id, frame)| opened.frame(id) == Some(frame))
    );
    assert_eq!(
        frames
            .iter()
            .filter(|it| opened.symbol(it.0).is_some())
            .count(),
        1 << 18
    );
}
