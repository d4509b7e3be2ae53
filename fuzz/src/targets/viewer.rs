//! Whatever a viewer asks, it gets one answer for each query, and no file that it was not told of.
//!
//! The input is a byte of options, the hello, and queries.

use std::sync::{Arc, LazyLock};

use tracyd_protocol::{Decoder, FrameReader, Hello, Item, KeyedString, Query, Version, Welcome};
use tracyd_recording::Recording;
use tracyd_test_simulation::scene::{SECOND, SOURCE_FILE, START};
use tracyd_test_support::StrictViewer;
use tracyd_tracy_server::Stream;

use super::scene;

/// A finished one, and a live one that holds queries back for the names that it lacks.
static RECORDINGS: LazyLock<[Recording; 2]> = LazyLock::new(|| {
    [
        scene::finished(1, 1 << 20),
        scene::unnamed(1, 1 << 20).recording,
    ]
});

fn open(options: u8, version: Version) -> Stream {
    let sources = Arc::new(|path: &str| {
        assert_eq!(path, SOURCE_FILE);
        Some(b"int x;\n".into())
    });
    Stream::new(RECORDINGS[options as usize % 2].clone(), version, sources)
}

pub fn run(input: &[u8]) -> u64 {
    let greeted = || {
        let (&options, rest) = input.split_first()?;
        let (hello, queries) = rest.split_first_chunk()?;
        Some((
            options,
            Version::from_number(Hello::decode(hello)?.protocol)?,
            queries,
        ))
    };
    let Some((options, version, queries)) = greeted() else {
        return 0;
    };
    let (mut stream, mut output, mut now) = (open(options, version), Vec::new(), START);
    let mut turn = |arrived: &[u8], pause: u64| {
        stream.receive(arrived);
        now += pause;
        loop {
            let is_busy = stream.advance(now);
            output.extend(stream.output());
            stream.consume(stream.output().len());
            if !is_busy.ok()? {
                return (!stream.is_done()).then_some(());
            }
        }
    };
    let stays = (queries.chunks(1 + 4 * usize::from(options >> 1)))
        .try_for_each(|piece| turn(piece, SECOND / 10))
        .and_then(|()| turn(&[], 1000 * SECOND));

    let answers = count_answers(version, &output[1 + Welcome::size(version)..]);
    let asked = queries.len() / Query::SIZE;
    assert!(
        answers == asked || stays.is_none() && answers < asked,
        "{answers} of {asked}"
    );
    answers as u64
}

fn count_answers(version: Version, output: &[u8]) -> usize {
    let (mut frames, mut decoder, mut count) = (FrameReader::new(), Decoder::new(version), 0);
    frames.feed(output);
    while let Some(frame) = frames.next_frame().unwrap() {
        let is_answer = |item: &Item| match item {
            // That is the first half of an answer.
            Item::String { kind, .. } => *kind != KeyedString::ExternalThreadName,
            Item::SourceLocation { .. }
            | Item::CallstackFrameSize { .. }
            | Item::SymbolInformation { .. }
            | Item::SymbolCode { .. }
            | Item::SourceCode { .. }
            | Item::AckNoop
            | Item::AckSourceCodeNotAvailable { .. }
            | Item::AckSymbolCodeNotAvailable => true,
            _ => false,
        };
        count += decoder
            .items(frame)
            .map(Result::unwrap)
            .filter(is_answer)
            .count();
    }
    assert_eq!(frames.unread().len(), 0);
    count
}

/// What a real viewer asks, short of its goodbye.
pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = Version::ALL.into_iter().flat_map(|version| {
        let (mut viewer, mut stream) = (StrictViewer::new(version.number()), open(0, version));
        let mut said = viewer.take_output();
        let mut now = START;
        while !viewer.is_done() {
            now += SECOND;
            stream.advance(now).unwrap();
            viewer.feed(stream.output()).unwrap();
            stream.consume(stream.output().len());
            let queries = viewer.take_output();
            stream.receive(&queries);
            said.extend(queries);
        }
        said.truncate(said.len() - Query::SIZE);
        let file = Query::transfer(SOURCE_FILE.as_bytes()).chain([Query::SourceCode(1)]);
        said.extend(file.flat_map(|query| query.encode(version)));
        [40, 41].map(|options| [&[options], &said[..]].concat())
    });
    seeds.collect()
}
