//! Decodes a picture's file to upright RGB, as vLLM does with Pillow.

use std::fmt::Display;
use std::io::Cursor;
use std::panic::{UnwindSafe, catch_unwind};

use image::metadata::Orientation::{self, Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::resize::{Rgb, Size};
use crate::{MediaError, Result, limits, require};

/// A colour profile is compressed, so a small file could hold a huge one.
const METADATA_BYTES: usize = 16 << 20;
const JPEG_END: [u8; 2] = [0xff, 0xd9];
/// This is how a scan writes a byte of ones, so that it is not taken for a marker.
const JPEG_ONES: [u8; 2] = [0xff, 0];

/// What is known of a picture before it is decoded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    format: ImageFormat,
    orientation: Orientation,
    /// This is the size once the picture is upright.
    pub size: Size,
}

pub(crate) fn format(bytes: &[u8]) -> Result<ImageFormat> {
    match image::guess_format(bytes) {
        Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP | ImageFormat::Gif)) => Ok(format),
        _ => Err(MediaError("the image is not a PNG, JPEG, WebP or GIF file".into())),
    }
}

fn damaged(cause: impl Display) -> MediaError {
    MediaError(format!("the image is damaged or truncated ({})", cause.to_string().trim()))
}

/// A fault in a decoder must cost no more than the request that has met it.
fn guarded<T>(work: impl FnOnce() -> Result<T> + UnwindSafe) -> Result<T> {
    catch_unwind(work).unwrap_or_else(|_| Err(damaged("its decoder failed")))
}

/// Besides its output, the decoder may allocate a frame of this many pixels, and room for metadata.
fn decoder(bytes: &[u8], format: ImageFormat, pixels: usize) -> Result<impl ImageDecoder> {
    let mut limits = image::Limits::default();
    limits.max_alloc = Some((4 * pixels + METADATA_BYTES) as u64);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    reader.into_decoder().map_err(damaged)
}

impl Header {
    pub fn read(bytes: &[u8]) -> Result<Self> {
        let format = format(bytes)?;
        let ((width, height), orientation) = guarded(|| {
            let mut decoder = decoder(bytes, format, 0)?;
            Ok((decoder.dimensions(), decoder.orientation().map_err(damaged)?))
        })?;
        let is_turned = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        let [width, height] = if is_turned { [height, width] } else { [width, height] }.map(|side| side as usize);
        let pixels = width.saturating_mul(height);
        require!(
            (1..=limits::PICTURE_PIXELS).contains(&pixels),
            "the image has {width} by {height} pixels, and the limit is from 1 to {} in all",
            limits::PICTURE_PIXELS
        );
        require!(
            width.max(height) <= width.min(height) * limits::ASPECT_RATIO,
            "the image has {width} by {height} pixels, and one side may be at most {} times the other",
            limits::ASPECT_RATIO
        );
        Ok(Self { format, orientation, size: Size { height, width } })
    }

    /// Decodes the file that has this header. Of an animation, this takes the first frame.
    pub fn decode(self, bytes: &[u8]) -> Result<Rgb> {
        guarded(|| {
            let mut image = DynamicImage::from(match self.format {
                ImageFormat::Jpeg => decode_jpeg(bytes)?,
                format => {
                    let decoder = decoder(bytes, format, self.size.pixels())?;
                    flatten(DynamicImage::from_decoder(decoder).map_err(damaged)?)
                }
            });
            image.apply_orientation(self.orientation);
            let size = Size { height: image.height() as usize, width: image.width() as usize };
            require!(size == self.size, "{}", damaged("its size is not the one in its header"));
            Ok(Rgb { size, pixels: image.into_rgb8().into_raw() })
        })
    }
}

/// The `image` crate runs this same decoder in a mode that paints what is missing grey, so it is called directly.
fn jpeg_decoder(bytes: &[u8]) -> Result<JpegDecoder<ZCursor<&[u8]>>> {
    let options = DecoderOptions::default()
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX)
        .jpeg_set_out_colorspace(ColorSpace::RGB);
    // Stray bytes between the headers are common and harmless, so only the pixels are read strictly.
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options.set_strict_mode(false));
    decoder.decode_headers().map_err(damaged)?;
    decoder.set_options(decoder.options().set_strict_mode(true));
    Ok(decoder)
}

fn decode_jpeg(bytes: &[u8]) -> Result<RgbImage> {
    let padded;
    let mut decoder = jpeg_decoder(bytes)?;
    if decoder.info().is_some_and(|info| info.sof.is_progressive()) {
        // The decoder fills a progressive scan that meets the end marker too soon with zeros. So ones are put before
        // that marker, which no Huffman code consists of: a whole scan never reads them, and any other fails there.
        let end = bytes.windows(2).rposition(|pair| pair == JPEG_END).ok_or_else(|| damaged("it has no end marker"))?;
        padded = [&bytes[..end], &JPEG_ONES.repeat(8), &bytes[end..]].concat();
        decoder = jpeg_decoder(&padded)?;
    }
    let pixels = decoder.decode().map_err(damaged)?;
    let image = decoder.info().and_then(|info| RgbImage::from_raw(info.width.into(), info.height.into(), pixels));
    image.ok_or_else(|| damaged("it does not have three colours"))
}

/// Lays a picture over white. Of sixteen bits it keeps the upper eight, as Pillow does for colours.
fn flatten(image: DynamicImage) -> RgbImage {
    if let DynamicImage::ImageRgb8(image) = image {
        return image;
    }
    let color = image.color();
    let channels = usize::from(color.channel_count());
    let sample_len = usize::from(color.bytes_per_pixel()) / channels;
    let upper_byte = if cfg!(target_endian = "little") { sample_len - 1 } else { 0 };
    let colours = if color.has_color() { [0, 1, 2] } else { [0; 3] };
    let mut flat = RgbImage::new(image.width(), image.height());
    for (to, from) in flat.as_chunks_mut().0.iter_mut().zip(image.as_bytes().chunks_exact(channels * sample_len)) {
        let sample = |channel: usize| u32::from(from[channel * sample_len + upper_byte]);
        let alpha = if color.has_alpha() { sample(channels - 1) } else { 255 };
        *to = colours.map(|colour| ((sample(colour) * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
    flat
}
