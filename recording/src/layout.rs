//! The constants that identify a file and bound its layout.

pub(crate) const MAGIC: &[u8; 8] = b"\x89TRACYD\n";
/// The version that this release writes. It rises only when an older reader would misread a file,
/// and not for an addition that such a reader can skip.
pub const FORMAT_VERSION: u32 = 2;
/// The least `max_size` of a file.
pub const MIN_FILE_SIZE: u64 = 256 << 10;
pub(crate) const MAX_SEGMENTS: u64 = 16;
