//! Whatever a client sends, a viewer accepts what tracyd makes of it.
//!
//! The input is the client's version, the viewer's, options, three words of the welcome, and frames.
//! A frame's first byte says what happens after it.

use tracyd_protocol::{Decoder, Encoder, FrameWriter, OnDemand, Version, Welcome};
use tracyd_recording::Loss;
use tracyd_sys::ticks::{Anchor, Clock};
use tracyd_test_simulation::chaos::Chaos;
use tracyd_test_simulation::client::{Client, START, recording, view};
use tracyd_tracy_ingest::decode::{AddressSpace, Ids, IngestConfig};

use super::input::split;

const FRAME_MARKER: &[u8] = b"<F>";

const ON_DEMAND: u8 = 1;
const SMALL_BUFFER: u8 = 2;
/// Names are read from the program's memory, as a stock client's are.
const READS_MEMORY: u8 = 4;
/// Frames are taken as they come from the socket, with their lengths and LZ4.
const COMPRESSED: u8 = 8;
/// Otherwise a frame stops short of an undecodable item, so that the later frames still count.
const KEEPS_JUNK: u8 = 16;

struct Memory(Vec<u8>);

impl AddressSpace for Memory {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<usize> {
        let mut there = self.0.get(address as usize..).unwrap_or_default();
        std::io::Read::read(&mut there, buffer).ok()
    }
}

pub fn run(input: &[u8]) -> u64 {
    let Some((&[from, to, options], rest)) = input.split_first_chunk() else {
        return 0;
    };
    let Some((words, frames)) = rest.split_first_chunk::<24>() else {
        return 0;
    };
    let [version, viewer] = [from, to].map(|it| Version::ALL[it as usize % Version::ALL.len()]);
    let word = |index: usize| u64::from_le_bytes(words.as_chunks().0[index]);
    let has = |option: u8| options & option != 0;
    Welcome::decode(version, frames);

    let (ticks, time) = (word(0) as i64, START);
    let tick_ns = Some(f64::from_bits(word(1))).filter(|it| it.is_finite() && *it > 0.0);
    let setup = IngestConfig {
        version,
        on_demand: has(ON_DEMAND).then_some(OnDemand {
            frames: word(2),
            current_time: ticks,
        }),
        clock: Clock::new(Anchor { ticks, time }, tick_ns.unwrap_or(1.0)),
        space: match has(READS_MEMORY) {
            true => Box::new(Memory(input.to_vec())),
            false => Box::new(Ids),
        },
    };
    let recording = recording(if has(SMALL_BUFFER) { 8 << 10 } else { 16 << 20 });
    let mut client = Client::set_up(&recording, setup);
    let mut decoder = Decoder::new(version);
    for (&then, frame) in split(frames, FRAME_MARKER).filter_map(<[u8]>::split_first) {
        let bytes = if has(COMPRESSED) {
            frame
        } else {
            (client.writer).push_frame(match has(KEEPS_JUNK) {
                true => frame,
                false => decodable(&mut decoder, frame),
            });
            client.writer.output()
        };
        if client.ingest.receive(bytes, client.now).is_err() {
            break;
        }
        client.writer.consume(usize::MAX);
        client.asked.extend(client.ingest.take_queries());
        // An answer would land in the middle of a frame.
        if then & 1 != 0 && !has(COMPRESSED) {
            client.answer();
        }
        if then & 2 != 0 {
            client.wait(u64::from(then >> 2).pow(6));
        }
    }
    client.ingest.finish(client.now);
    recording.finish().unwrap();

    let totals = recording.totals();
    assert_eq!(
        totals.lost(Loss::ClientEvents),
        0,
        "the lane refused checked events"
    );
    view(&recording, viewer).unwrap();
    totals.events
}

fn decodable<'a>(decoder: &mut Decoder, frame: &'a [u8]) -> &'a [u8] {
    let (mut rest, mut len) = (frame, 0);
    while let Some(Ok(_)) = decoder.decode(&mut rest) {
        len = frame.len() - rest.len();
    }
    &frame[..len]
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |number: u8| {
        let mut chaos = Chaos::new(number.into());
        let version = Version::ALL[number as usize % Version::ALL.len()];
        let options = [
            0,
            ON_DEMAND,
            SMALL_BUFFER,
            READS_MEMORY,
            COMPRESSED,
            KEEPS_JUNK,
        ];
        let options = options[number as usize % options.len()];
        let mut input = vec![number, number / 3, options];
        input.extend([0, 1f64.to_bits(), 2].map(u64::to_le_bytes).concat());
        let (mut encoder, mut writer) = (Encoder::new(version), FrameWriter::new(version));
        for _ in 0..chaos.random.usize(5..50) {
            let mut frame = Vec::new();
            // Versions lack some of the items.
            (chaos.events(2).iter()).for_each(|item| _ = encoder.encode(item, &mut frame));
            if options == COMPRESSED {
                writer.push_frame(&frame);
                frame = writer.output().into();
                writer.consume(usize::MAX);
            }
            input.extend([FRAME_MARKER, &[chaos.random.u8(..128)], &frame].concat());
        }
        input
    };
    (0..84).map(seed).collect()
}
