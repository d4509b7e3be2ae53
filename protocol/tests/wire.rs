//! The codec against itself, against bytes assembled by hand, and against noise. Stock clients and
//! Tracy's capture tool check it in the end-to-end tests.

use std::cell::RefCell;
use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tracyd_protocol::*;

/// Makes a runner of so many cases, which are the same in every run.
fn runner(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 2000,
        ..Config::default()
    })
}

fn decode(version: Version, bytes: &[u8]) -> Result<Vec<Item<'_>>, DecodeError> {
    Decoder::new(version).items(bytes).collect()
}

fn encode(version: Version, items: &[Item]) -> Result<Vec<u8>, EncodeError> {
    let (mut encoder, mut bytes) = (Encoder::new(version), Vec::new());
    items
        .iter()
        .try_for_each(|item| encoder.encode(item, &mut bytes))?;
    Ok(bytes)
}

#[test]
fn each_version_has_tracys_number_of_types() {
    let known = |version, tag| decode(version, &[tag]) != Err(DecodeError::UnknownTag(tag));
    let counts = Version::ALL.map(|version| (0..=255).filter(|&tag| known(version, tag)).count());
    assert_eq!(counts, [111, 112, 113, 115, 117, 132, 132]);
}

#[test]
fn every_item_of_every_version_survives_a_round_trip() {
    // Most bytes are 0, so that lengths are short enough to be met.
    let noise = prop::collection::vec(prop_oneof![2 => Just(0), 1 => 0..64u8], 400);
    let decoded = RefCell::new(BTreeSet::new());
    let outcome = runner(300).run(&noise, |noise| {
        for version in Version::ALL {
            for tag in 0..=255 {
                let bytes = [&[tag], &noise[..]].concat();
                let Some(Ok(item)) = Decoder::new(version).items(&bytes).next() else {
                    continue;
                };
                let again = encode(version, &[item]).unwrap();
                assert_eq!(again[0], tag, "{version}: {item:?}");
                assert_eq!(decode(version, &again), Ok(vec![item]), "{version}");
                assert!(again.len() == 1 || decode(version, &again[..again.len() - 1]).is_err());
                decoded.borrow_mut().insert((version.number(), tag));
            }
        }
        Ok(())
    });
    outcome.unwrap();
    for version in Version::ALL {
        let tags = (0..=255).filter(|&tag| !decoded.borrow().contains(&(version.number(), tag)));
        let never_decoded = Vec::from_iter(tags.filter_map(|tag| match decode(version, &[tag]) {
            Err(DecodeError::Malformed(kind)) => Some(kind),
            _ => None,
        }));
        let internal = [
            Kind::ExternalNameMetadata,
            Kind::SymbolCodeMetadata,
            Kind::SourceCodeMetadata,
        ];
        assert_eq!(never_decoded, internal, "{version}");
    }
}

#[test]
fn packed_times_start_where_the_narrower_form_ends() {
    let cases: [(i64, &[u8]); 6] = [
        (0xffff, &[27, 0xff, 0xff]),
        (0x1_0000, &[26, 0, 0, 0, 0]),
        (0x1_0000_ffff, &[26, 0xff, 0xff, 0xff, 0xff]),
        (0x1_0001_0000, &[25, 0, 0, 0, 0, 0, 0, 0, 0]),
        (0x1_0001_0001, &[25, 1, 0, 0, 0, 0, 0, 0, 0]),
        (-1, &[25, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff]),
    ];
    for (time, bytes) in cases {
        assert_eq!(
            encode(Version::V82, &[Item::ZoneEnd { time }]).unwrap(),
            bytes
        );
        assert_eq!(
            decode(Version::V82, bytes).unwrap(),
            [Item::ZoneEnd { time }]
        );
    }
}

#[test]
fn a_thread_context_restarts_only_the_thread_reference() {
    let items = [
        Item::ZoneEnd { time: 1000 },
        Item::LockRelease { id: 1, time: 2000 },
        Item::ThreadContext { thread: 7 },
        Item::ZoneEnd { time: 1001 },
        Item::LockRelease { id: 1, time: 2001 },
    ];
    let bytes = encode(Version::V64, &items).unwrap();
    assert_eq!(bytes[28..36], 1001_i64.to_le_bytes());
    assert_eq!(bytes[41..], 1_i64.to_le_bytes());
    assert_eq!(decode(Version::V64, &bytes).unwrap(), items);
}

#[test]
fn a_refused_item_leaves_no_trace() {
    let (mut encoder, mut bytes) = (Encoder::new(Version::V76), Vec::new());
    let section = Item::SectionLeave { time: 500, id: 1 };
    assert_eq!(
        encoder.encode(&section, &mut bytes),
        Err(EncodeError::Unsupported(Kind::SectionLeave))
    );
    let long = Item::SingleString(&[b'x'; 65_536]);
    assert_eq!(
        encoder.encode(&long, &mut bytes),
        Err(EncodeError::TooLong(Kind::SingleStringData))
    );
    encoder
        .encode(&Item::ZoneEnd { time: 600 }, &mut bytes)
        .unwrap();
    assert_eq!(
        decode(Version::V76, &bytes).unwrap(),
        [Item::ZoneEnd { time: 600 }]
    );
}

#[test]
fn script_frames_read_back() {
    let frames = [ScriptFrame {
        line: 3,
        function: b"update",
        file: b"ai.lua",
    }; 70];
    let mut buffer = Vec::new();
    let bytes = encode(
        Version::V83,
        &[Item::CallstackAllocPayload(ScriptFrames::build(
            frames,
            &mut buffer,
        ))],
    )
    .unwrap();
    let [Item::CallstackAllocPayload(decoded)] = decode(Version::V83, &bytes).unwrap()[..] else {
        panic!("not one payload");
    };
    assert!(
        decoded
            .iter()
            .eq(frames[..ScriptFrames::MAX].iter().copied())
    );
}

#[test]
fn items_never_span_frames() {
    let mut rng = fastrand::Rng::with_seed(2);
    let text = Vec::from_iter((0..Encoder::MAX_DATA_SIZE).map(|_| rng.u8(..64)));
    let items: Vec<_> = (0..12)
        .map(|id| Item::SourceCode {
            id,
            text: &text[..text.len() >> (id % 4)],
        })
        .collect();
    let mut writer = FrameWriter::new(Version::LATEST);
    items.iter().for_each(|item| writer.push(item).unwrap());
    writer.flush();

    let (mut reader, mut expected) = (FrameReader::new(), items.iter());
    for piece in writer.output().chunks(7001) {
        reader.feed(piece);
        while let Some(frame) = reader.next_frame().unwrap() {
            for item in decode(Version::LATEST, frame).unwrap() {
                assert_eq!(Some(&item), expected.next());
            }
        }
    }
    assert_eq!((expected.next(), reader.unread().len()), (None, 0));
}

#[test]
fn matches_reach_back_across_frames() {
    let mut rng = fastrand::Rng::with_seed(3);
    let period: Vec<u8> = (0..60_000).map(|_| rng.u8(..)).collect();
    let stream = period.repeat(30);
    let mut reader = FrameReader::new();
    for (index, frame) in stream.chunks(25_000).enumerate() {
        let history = &stream[..index * 25_000];
        let mut block = vec![0; 2 * frame.len()];
        let size = lz4_flex::block::compress_into_with_dict(frame, &mut block, history).unwrap();
        assert!(
            index < 3 || size < frame.len() / 2,
            "frame {index} uses no history"
        );
        reader.feed(&(size as u32).to_le_bytes());
        reader.feed(&block[..size]);
        assert_eq!(reader.next_frame().unwrap(), Some(frame));
    }
}

#[test]
fn bad_frames_are_refused() {
    let mut reader = FrameReader::new();
    reader.feed(&263_189_u32.to_le_bytes());
    assert!(matches!(
        reader.next_frame(),
        Err(FrameError::TooLarge(263_189))
    ));

    // One literal, then a match from before the start of the stream.
    let mut reader = FrameReader::new();
    reader.feed(&[5, 0, 0, 0, 0x10, b'a', 9, 0, 0]);
    assert!(matches!(reader.next_frame(), Err(FrameError::Corrupt(_))));
}

#[test]
fn noise_ends_in_at_most_one_error() {
    let noise = prop::collection::vec(prop_oneof![0..132u8, Just(0x7f), Just(0xff)], 0..200);
    let version = prop::sample::select(Version::ALL.to_vec());
    let outcome = runner(10_000).run(&(version, noise), |(version, bytes)| {
        let mut decoder = Decoder::new(version);
        prop_assert!(decoder.items(&bytes).skip_while(Result::is_ok).count() <= 1);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn queries_survive_a_round_trip() {
    for version in Version::ALL {
        for tag in 0..16 {
            let query =
                Query::decode(version, &[tag, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]).unwrap();
            assert_eq!(query.encode(version)[0], tag);
            assert_eq!(Query::decode(version, &query.encode(version)), Some(query));
        }
        assert_eq!(Query::decode(version, &[16; Query::SIZE]), None);
    }
    assert_eq!(Query::ExternalName(1).encode(Version::V64)[0], 10);
    assert!(Query::ExternalName(1).is_urgent(Version::V66));
    let parts = [
        Query::DataTransfer(13),
        Query::DataTransferPart(*b"src/main.cpp"),
        Query::DataTransferPart([0; 12]),
    ];
    assert!(Query::transfer(b"src/main.cpp").eq(parts));
}

#[test]
fn greetings_survive_a_round_trip() {
    assert_eq!(&Hello { protocol: 83 }.encode(), b"TracyPrf\x53\0\0\0");
    assert_eq!(
        Hello::decode(b"TracyPrf\x53\0\0\0"),
        Some(Hello { protocol: 83 })
    );
    assert_eq!(Hello::decode(b"GET / HTTP/1"), None);

    let welcome = Welcome {
        timer_mul: 0.25,
        pid: 42,
        program_name: "é".repeat(40),
        ..Welcome::default()
    };
    for version in Version::ALL {
        let mut bytes = Vec::new();
        welcome.encode(version, &mut bytes);
        assert_eq!(bytes.len(), Welcome::size(version));
        let cut = Welcome {
            program_name: "é".repeat(31),
            ..welcome.clone()
        };
        assert_eq!(Welcome::decode(version, &bytes), Some(cut));
    }

    for active_seconds in [Some(5), None] {
        let broadcast = Broadcast {
            port: 8087,
            protocol: 83,
            pid: 42,
            active_seconds,
            program_name: "game".into(),
        };
        assert_eq!(Broadcast::decode(&broadcast.encode()), Some(broadcast));
    }
}

#[test]
fn zones_are_the_same_by_every_way_in_and_out_of_a_frame() {
    // The delays have every width, and the longer lists fill several frames.
    let delay = (0..40u32, any::<u64>()).prop_map(|(bits, noise)| (noise % (2 << bits)) as i64 - 1);
    let events = prop::collection::vec((delay, any::<Option<u64>>()), 1..100_000);
    let outcome = runner(4).run(&events, |events| {
        relay_zones(&events);
        Ok(())
    });
    outcome.unwrap();
}

/// Sends each begin or end after its delay, passes them through a relay, and checks what arrives.
fn relay_zones(events: &[(i64, Option<u64>)]) {
    for (version, compresses) in Version::ALL
        .into_iter()
        .zip([true, false].into_iter().cycle())
    {
        let (mut writer, mut relay) = (FrameWriter::new(version), FrameWriter::new(version));
        relay.compresses = compresses;
        let (mut sent, mut time) = (Vec::new(), 0);
        for &(delay, location) in events {
            time += delay;
            writer.push_plain_zone(time, location);
            sent.push(
                location.map_or(Item::ZoneEnd { time }, |location| Item::ZoneBegin {
                    time,
                    location,
                    callstack: false,
                }),
            );
        }
        let for_each_frame =
            |mut writer: FrameWriter, visit: &mut dyn FnMut(&mut Decoder, &[u8])| {
                let (mut frames, mut decoder) = (FrameReader::new(), Decoder::new(version));
                writer.flush();
                frames.feed(writer.output());
                while let Some(frame) = frames.next_frame().unwrap() {
                    visit(&mut decoder, frame);
                }
            };
        for_each_frame(writer, &mut |decoder, mut frame| {
            let first = decoder.decode(&mut frame).unwrap().unwrap();
            relay.push(&first).unwrap();
            relay.push_zones(decoder.raw_zones(&mut frame));
            assert!(frame.is_empty());
        });
        let mut sent = sent.into_iter();
        for_each_frame(relay, &mut |decoder, frame| {
            (decoder.items(frame)).for_each(|item| assert_eq!(item.ok(), sent.next()));
        });
        assert_eq!(sent.next(), None);
    }
}

#[test]
fn a_frame_of_any_size_can_go_uncompressed() {
    for size in (1..600).chain([MAX_FRAME_SIZE]) {
        let (mut writer, mut frames) = (FrameWriter::new(Version::LATEST), FrameReader::new());
        let bytes = vec![7; size];
        writer.compresses = false;
        writer.push_frame(&bytes);
        frames.feed(writer.output());
        assert!(frames.next_frame().unwrap() == Some(&bytes) && frames.unread().is_empty());
    }
}
