//! Frames: a 32-bit length, then one LZ4 block of whole items.

use lz4_flex::block;

use crate::wire::{MAX_FRAME_SIZE, Reader, put};
use crate::{EncodeError, Encoder, Item, RawZones, Version};

/// LZ4's bound for [`MAX_FRAME_SIZE`], and the size of the viewer's buffer.
const MAX_BLOCK_SIZE: usize = MAX_FRAME_SIZE + MAX_FRAME_SIZE / 255 + 16;
/// How far back a match reaches, across frames.
const DICTIONARY_SIZE: usize = 64 * 1024;
const WINDOW_SIZE: usize = DICTIONARY_SIZE + 2 * MAX_FRAME_SIZE;

/// A frame could not be read, so the rest of the stream cannot be decoded either.
#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("a frame claims {0} bytes, and the protocol allows {MAX_BLOCK_SIZE}")]
    TooLarge(usize),
    #[error("a frame is not valid LZ4: {0}")]
    Corrupt(#[from] block::DecompressError),
}

/// Cuts a byte stream into frames and decompresses them.
///
/// Call [`feed`](Self::feed) with what arrived, then [`next_frame`](Self::next_frame) until it
/// gives `None`.
pub struct FrameReader {
    input: Vec<u8>,
    consumed: usize,
    window: Box<[u8]>,
    filled: usize,
}

impl Default for FrameReader {
    fn default() -> Self {
        Self {
            input: Vec::new(),
            consumed: 0,
            window: vec![0; WINDOW_SIZE].into(),
            filled: 0,
        }
    }
}

impl FrameReader {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.input.drain(..std::mem::take(&mut self.consumed));
        self.input.extend_from_slice(bytes);
    }

    /// The bytes that were fed and are not part of a returned frame.
    pub fn unread(&self) -> &[u8] {
        &self.input[self.consumed..]
    }

    pub fn next_frame(&mut self) -> Result<Option<&[u8]>, FrameError> {
        let mut reader = Reader(&self.input[self.consumed..]);
        let Some(len) = reader.u32().map(|len| len as usize) else {
            return Ok(None);
        };
        if len > MAX_BLOCK_SIZE {
            return Err(FrameError::TooLarge(len));
        }
        let Some(compressed) = reader.bytes(len) else {
            return Ok(None);
        };
        if self.filled + MAX_FRAME_SIZE > WINDOW_SIZE {
            self.window
                .copy_within(self.filled - DICTIONARY_SIZE..self.filled, 0);
            self.filled = DICTIONARY_SIZE;
        }
        let (history, free) = self.window.split_at_mut(self.filled);
        let dictionary = &history[history.len().saturating_sub(DICTIONARY_SIZE)..];
        let size =
            block::decompress_into_with_dict(compressed, &mut free[..MAX_FRAME_SIZE], dictionary)?;
        self.consumed += size_of::<u32>() + len;
        self.filled += size;
        Ok(Some(&free[..size]))
    }
}

/// Encodes items and packs them into frames, each of which decompresses on its own.
///
/// Call [`push`](Self::push) for each item and [`flush`](Self::flush) to close a frame early. Send
/// [`output`](Self::output), and [`consume`](Self::consume) what was sent.
#[derive(Clone)]
pub struct FrameWriter {
    /// Whether frames are compressed. Uncompressed frames are larger, but cost both ends next to
    /// nothing.
    pub compresses: bool,
    encoder: Encoder,
    open: Vec<u8>,
    block: Box<[u8]>,
    output: Vec<u8>,
}

impl FrameWriter {
    pub fn new(version: Version) -> Self {
        Self::after(Vec::new(), version)
    }

    /// A writer whose output starts with the bytes of a handshake.
    pub fn after(handshake: Vec<u8>, version: Version) -> Self {
        Self {
            compresses: true,
            encoder: Encoder::new(version),
            open: Vec::new(),
            block: vec![0; block::get_maximum_output_size(MAX_FRAME_SIZE)].into(),
            output: handshake,
        }
    }

    pub fn version(&self) -> Version {
        self.encoder.version()
    }

    #[inline]
    pub fn push(&mut self, item: &Item) -> Result<(), EncodeError> {
        let before = self.open.len();
        self.encoder.encode(item, &mut self.open)?;
        if self.open.len() > MAX_FRAME_SIZE {
            self.close_frame(before);
        }
        Ok(())
    }

    /// A quicker way to push a zone's begin without a stack or, without a `location`, its end.
    #[inline(always)]
    pub fn push_plain_zone(&mut self, time: i64, location: Option<u64>) {
        let before = self.open.len();
        self.encoder.put_plain_zone(time, location, &mut self.open);
        if self.open.len() > MAX_FRAME_SIZE {
            self.close_frame(before);
        }
    }

    /// Copies zones as they were sent. They must be of this version, and the last item must be the
    /// begin or end that came before them.
    #[inline]
    pub fn push_zones(&mut self, zones: RawZones) {
        if self.open.len() + zones.bytes.len() > MAX_FRAME_SIZE {
            self.flush();
        }
        self.encoder.copy(zones, &mut self.open);
    }

    /// Adds a frame of these bytes as they are, cut to [`MAX_FRAME_SIZE`].
    pub fn push_frame(&mut self, bytes: &[u8]) {
        self.flush();
        self.open.extend(bytes.iter().take(MAX_FRAME_SIZE));
        self.flush();
    }

    pub fn flush(&mut self) {
        if !self.open.is_empty() {
            self.close_frame(self.open.len());
        }
    }

    pub fn output(&self) -> &[u8] {
        &self.output
    }

    /// Drops the first `len` bytes of the output.
    pub fn consume(&mut self, len: usize) {
        self.output.drain(..len.min(self.output.len()));
    }

    fn close_frame(&mut self, len: usize) {
        /// An LZ4 token counts this many literals, and each byte behind it up to 255 more.
        const TOKEN_LITERALS: usize = 15;
        match len.checked_sub(TOKEN_LITERALS) {
            Some(more) if !self.compresses => {
                put!(self.output; (2 + more / 255 + len) as u32, (TOKEN_LITERALS << 4) as u8);
                self.output.resize(self.output.len() + more / 255, u8::MAX);
                self.output.push((more % 255) as u8);
                self.output.extend_from_slice(&self.open[..len]);
            }
            _ => {
                let size = block::compress_into(&self.open[..len], &mut self.block)
                    .expect("the buffer holds the largest block");
                put!(self.output; size as u32);
                self.output.extend_from_slice(&self.block[..size]);
            }
        }
        self.open.drain(..len);
    }
}
