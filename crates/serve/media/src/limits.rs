//! The limits on pictures, all of which are checked before any is decoded.

use std::time::Duration;

/// The most bytes in one picture's file, and in all of a request's.
pub const PICTURE_BYTES: usize = 32 << 20;
pub const REQUEST_BYTES: usize = 256 << 20;
/// The most pixels in one picture, and in all of a request's. A small file can unpack to very many.
pub const PICTURE_PIXELS: usize = 8192 * 8192;
pub const REQUEST_PIXELS: usize = 16 * PICTURE_PIXELS;
/// One side may be this many times as long as the other. Qwen's processor has the same limit.
pub const ASPECT_RATIO: usize = 200;
/// This is the default of `--limit-mm-per-prompt`, as in vLLM.
pub const DEFAULT_COUNT: usize = 999;
pub const REDIRECTS: usize = 5;
/// A host may be silent for this long.
pub const SILENCE: Duration = Duration::from_secs(5);
/// All of a request's pictures have to arrive within this time.
pub const FETCH_TIME: Duration = Duration::from_secs(30);
