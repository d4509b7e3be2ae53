//! Reads and writes the file: a header, then a ring of segments that each stand alone.

mod reader;
mod stream;
mod writer;

pub(crate) use self::stream::UNLIMITED_SIZE;
