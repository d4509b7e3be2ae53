//! The machine code and source text of sampled functions.

use std::sync::Arc;

use tracyd_recording::*;

use crate::eviction::flood;
use crate::program::{self, add_module, add_process, add_thread, symbol};

/// Samples a function at `start`, and lists it with `size` bytes of code and as many of text.
fn sample_and_list(lane: &mut Lane, module: ModuleId, start: u64, size: usize) -> bool {
    let recording = lane.recording().clone();
    let thread = add_thread(&recording, add_process(&recording), "main");
    let stack = lane.intern_stack(
        &[Frame {
            module,
            offset: start,
        }],
        StackEnd::Complete,
    );
    lane.push(&Event::cpu_sample(
        recording.info().start,
        thread,
        stack,
        None,
    ));
    let frame = recording.stack(stack).unwrap().frames[0];
    recording.set_symbol(frame, symbol("hot"));

    let mut random = fastrand::Rng::with_seed(start);
    let mut noise = || Vec::from_iter(std::iter::repeat_with(|| random.u8(..)).take(size));
    let mut builder = ListingBuilder::new(module, start, noise());
    for (offset, function) in [
        (start, "hot"),
        (start + 2, "hot"),
        (start + 4, "inner"),
        (1 << 40, "callee"),
    ] {
        assert!(builder.add(offset, &symbol(function)));
    }
    let hold = recording.empty_hold();
    let file = recording.add_source_file(&Arc::from(format!("{start}.c")), Some(noise()), &hold);
    recording.add_listing(frame, builder, Vec::from_iter(file))
}

#[test]
fn listings_keep_to_their_share_and_go_with_their_frames() {
    const BUFFER: u64 = 1 << 20;
    let recording = program::recording(BUFFER);
    let (module, mut lane) = (add_module(&recording), recording.lane(Source::Kernel));
    let kept = (1..=10).filter(|number| sample_and_list(&mut lane, module, number << 16, 20_000));
    assert_eq!(kept.count(), 3);
    assert!(recording.source_file("65536.c").is_some());
    flood(&mut lane, 3 * BUFFER as usize);
    drop(lane);
    assert!(recording.listing(module, 1 << 16).is_none());
    assert!(recording.source_file("65536.c").is_none());
    assert_eq!(recording.listing_room(), BUFFER / 16);
}

#[test]
fn a_file_has_the_listings_that_fit_and_all_its_events() {
    for (max_size, is_whole) in [(1 << 30, true), (MIN_FILE_SIZE, false)] {
        let recording = program::recording(64 << 20);
        recording.embed_source();
        let file = tempfile::tempfile().unwrap();
        recording
            .stream_to(file.try_clone().unwrap(), max_size)
            .unwrap();
        let (module, mut lane) = (add_module(&recording), recording.lane(Source::Kernel));
        assert!(sample_and_list(&mut lane, module, 0x100, 64));
        assert!(sample_and_list(&mut lane, module, 0x1000, 100_000));
        drop(lane);
        recording.finish().unwrap();

        let opened = Recording::open(file).unwrap();
        assert!(!opened.has_dropped_history());
        assert_eq!(opened.totals().lost(Loss::Listings), u64::from(!is_whole));
        assert_eq!(opened.listing(module, 0x1000).is_some(), is_whole);
        assert_eq!(opened.source_file("256.c"), recording.source_file("256.c"));
        let listing = opened.listing(module, 0x100).unwrap();
        assert_eq!(listing.symbol(0x103), Some(symbol("hot")));
        assert_eq!(listing.symbol(0x13f), Some(symbol("inner")));
        assert_eq!(listing.symbol(0x140), None);
        assert_eq!(Vec::from_iter(listing.targets()), [1 << 40]);

        let is_added = |(id, frame): (FrameId, Frame)| {
            let builder = ListingBuilder::new(module, frame.offset, vec![0x90]);
            opened.listing(module, frame.offset).is_some()
                || opened.add_listing(id, builder, vec![])
        };
        assert!(opened.frames().into_iter().all(is_added));
        assert!(opened.listing(module, 0x1000).is_some());
    }
}

#[test]
fn no_file_has_code_or_text_unless_asked() {
    let recording = program::recording(64 << 20);
    let streamed = tempfile::tempfile().unwrap();
    (recording.stream_to(streamed.try_clone().unwrap(), 1 << 30)).unwrap();
    let (module, mut lane) = (add_module(&recording), recording.lane(Source::Kernel));
    assert!(sample_and_list(&mut lane, module, 0x100, 100_000));
    drop(lane);
    recording.finish().unwrap();
    let save = |recording: &Recording| {
        let file = tempfile::tempfile().unwrap();
        recording.save_to(file.try_clone().unwrap()).unwrap();
        file
    };
    let saved = save(&recording);
    recording.embed_source();
    let embedded = Recording::open(save(&recording)).unwrap();
    assert!(embedded.has_listings());
    for file in [streamed, saved, save(&embedded)] {
        assert!(file.metadata().unwrap().len() < 10_000);
        let opened = Recording::open(file).unwrap();
        assert!(!opened.has_listings() && opened.source_file("256.c").is_none());
        assert_eq!(opened.totals(), recording.totals());
    }
}
