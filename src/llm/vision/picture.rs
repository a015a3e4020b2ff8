//! Decoding an image file into upright RGB pixels.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use crate::llm::chat::Image;
use crate::{Error, Result};

/// Above the 108 million of a phone's largest sensors in common use.
const MAX_PIXELS: u64 = 1 << 27;
/// JPEG's own limit. It bounds the tables of a resampling filter.
const MAX_SIDE: u32 = 65_535;
/// With four channels of 16 bits.
const MAX_PIXEL_BYTES: u64 = 8;

/// Rows of RGB pixels. Sizes are `[height, width]`, here and in all of this module.
#[derive(Clone)]
pub(super) struct Picture {
    pub size: [usize; 2],
    pub pixels: Vec<[u8; 3]>,
}

impl Picture {
    /// The size that [`Self::decode`] gives, from the file's header alone.
    pub fn size_of(image: &Image) -> Result<[usize; 2]> {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let (decoder, orientation) = open(image)?;
        let (width, height) = decoder.dimensions();
        let is_turned =
            matches!(orientation, Rotate90 | Rotate90FlipH | Rotate270 | Rotate270FlipH);
        Ok(if is_turned { [width, height] } else { [height, width] }.map(|side| side as usize))
    }

    /// Of an animation it takes the first frame. What is transparent is laid over white, since the
    /// colour under it is often the black of the drawing itself.
    pub fn decode(image: &Image) -> Result<Self> {
        let (decoder, orientation) = open(image)?;
        let mut decoded = DynamicImage::from_decoder(decoder).map_err(damaged(image))?;
        decoded.apply_orientation(orientation);
        let size = [decoded.height(), decoded.width()].map(|side| side as usize);
        let pixels = match decoded.color().has_alpha() {
            true => decoded.into_rgba8().as_chunks().0.iter().map(over_white).collect(),
            false => decoded.into_rgb8().as_chunks().0.to_vec(),
        };
        Ok(Self { size, pixels })
    }

    pub fn cropped(&self, [top, left]: [usize; 2], size: [usize; 2]) -> Self {
        let rows = self.pixels.chunks(self.size[1]).skip(top).take(size[0]);
        Self { size, pixels: rows.flat_map(|row| &row[left..][..size[1]]).copied().collect() }
    }

    /// The whole square patches, row by row, each as `(3, side, side)`. `levels` has each channel's
    /// value for each byte.
    pub fn patches(&self, side: usize, levels: &[[f32; 256]; 3]) -> Vec<f32> {
        let width = self.size[1];
        let mut values = Vec::with_capacity(3 * self.pixels.len());
        for band in self.pixels.chunks_exact(side * width) {
            for left in (0..width / side).map(|column| column * side) {
                for (channel, levels) in levels.iter().enumerate() {
                    let pixels = band.chunks(width).flat_map(|row| &row[left..][..side]);
                    values.extend(pixels.map(|pixel| levels[usize::from(pixel[channel])]));
                }
            }
        }
        values
    }
}

fn open(image: &Image) -> Result<(impl ImageDecoder, Orientation)> {
    use ImageFormat::{Gif, Jpeg, Png, WebP};
    let bytes = image.bytes();
    let Ok(format @ (Png | Jpeg | WebP | Gif)) = image::guess_format(bytes) else {
        return Err(image.error("is no PNG, JPEG, WebP or GIF"));
    };
    if format == Jpeg && !has_end_marker(bytes) || format == WebP && !has_stated_length(bytes) {
        return Err(image.error("is cut short"));
    }
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(MAX_PIXELS * MAX_PIXEL_BYTES);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(damaged(image))?;
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    if !(1..=MAX_PIXELS).contains(&pixels) || width.max(height) > MAX_SIDE {
        return Err(image.error(format!(
            "has {width} by {height} pixels, but may have 1 to {MAX_PIXELS}, and {MAX_SIDE} on a side"
        )));
    }
    // Viewers show an image whose EXIF data is damaged, and so does this.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

fn damaged(image: &Image) -> impl Fn(ImageError) -> Error {
    move |cause| image.error(format!("is damaged or cut short: {cause}"))
}

/// `image` fills the rest of a cut JPEG with grey, and has no way to refuse one. Segments are
/// skipped, because a thumbnail in one has an end marker of its own.
fn has_end_marker(mut jpeg: &[u8]) -> bool {
    loop {
        jpeg = match jpeg {
            [0xff, 0xd9, ..] => return true,
            [0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => {
                jpeg.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, rest @ ..] => rest,
            [] => return false,
        };
    }
}

/// A RIFF file states how many bytes follow its first eight.
fn has_stated_length(webp: &[u8]) -> bool {
    let Some((&[.., a, b, c, d], rest)) = webp.split_first_chunk::<8>() else { return false };
    rest.len() as u64 >= u32::from_le_bytes([a, b, c, d]).into()
}

fn over_white(&[red, green, blue, alpha]: &[u8; 4]) -> [u8; 3] {
    let darkness = |level: u8| (u32::from(255 - level) * u32::from(alpha) + 127) / 255;
    [red, green, blue].map(|level| 255 - darkness(level) as u8)
}
