//! Reading, shrinking and cropping a picture as transformers does.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};

use crate::common::Outcome;

/// Rows of RGB pixels.
pub struct Picture {
    width: usize,
    pixels: Vec<[u8; 3]>,
}

impl Picture {
    /// Reads a PNG or a JPEG, and turns it upright.
    pub fn decode(file: &[u8]) -> Outcome<Self> {
        let format = image::guess_format(file).map_err(|_| "this is no PNG or JPEG")?;
        if format == ImageFormat::Jpeg && !has_end_marker(file) {
            return Err("this JPEG is cut short".into());
        }
        let mut decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder()?;
        Limits::default().reserve(decoder.total_bytes())?;
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);
        let pixels: Vec<_> = image.to_rgb8().pixels().map(|pixel| pixel.0).collect();
        if pixels.is_empty() {
            return Err("it is empty".into());
        }
        Ok(Self { width: image.width() as usize, pixels })
    }

    /// The middle `side × side` pixels, after the shorter side was brought to `shorter`.
    pub fn square(&self, shorter: usize, side: usize) -> Vec<[u8; 3]> {
        let height = self.pixels.len() / self.width;
        let scaled = |len: usize| shorter * len / height.min(self.width);
        self.resized_and_turned(scaled(self.width), side)
            .resized_and_turned(scaled(height), side)
            .pixels
    }

    /// Resizes the rows to `len` with an antialiased cubic, in Pillow's fixed point. The middle
    /// `kept` columns become the rows of the result.
    fn resized_and_turned(&self, len: usize, kept: usize) -> Self {
        const ONE: f64 = (1 << 22) as f64;
        let step = self.width as f64 / len as f64;
        let stretch = step.max(1.0);
        let mut pixels = Vec::new();
        for column in (len - kept) / 2..(len - kept) / 2 + kept {
            let center = (column as f64 + 0.5) * step;
            let [start, end] = [-2.0, 2.0].map(|reach| (center + reach * stretch + 0.5) as usize);
            let taps = start..end.min(self.width);
            let weights =
                taps.clone().map(|tap| cubic((tap as f64 + 0.5 - center).abs() / stretch));
            let total: f64 = weights.clone().sum();
            let weights: Vec<f64> = weights.map(|it| (it / total * ONE).round() / ONE).collect();
            pixels.extend(self.pixels.chunks(self.width).map(|row| {
                let terms = || row[taps.clone()].iter().zip(&weights);
                [0, 1, 2].map(|c| terms().fold(0.5, |sum, (x, w)| sum + f64::from(x[c]) * w) as u8)
            }));
        }
        Self { width: self.pixels.len() / self.width, pixels }
    }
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

fn cubic(distance: f64) -> f64 {
    match distance {
        d @ ..1.0 => (1.5 * d - 2.5) * d * d + 1.0,
        d @ ..2.0 => -0.5 * (d - 1.0) * (d - 2.0) * (d - 2.0),
        _ => 0.0,
    }
}

#[cfg(test)]
mod tests {
    use image::codecs::jpeg::JpegEncoder;
    use image::{ImageEncoder, Luma};

    use super::*;

    /// 32 by 16 pixels, white on the left, to be turned clockwise. The EXIF data ends as a
    /// thumbnail does.
    fn jpeg() -> Vec<u8> {
        let image = image::GrayImage::from_fn(32, 16, |x, _| Luma([if x < 16 { 255 } else { 0 }]));
        let exif = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0\xff\xd9";
        let mut file = Vec::new();
        let mut encoder = JpegEncoder::new(&mut file);
        encoder.set_exif_metadata(exif.into()).unwrap();
        image.write_with_encoder(encoder).unwrap();
        file
    }

    #[test]
    fn a_photograph_is_turned_upright() {
        let Picture { width, pixels } = Picture::decode(&jpeg()).unwrap();
        assert_eq!((width, pixels.len()), (16, 512));
        let (top, bottom) = pixels.split_at(256);
        assert!(top.iter().all(|it| it[0] > 250) && bottom.iter().all(|it| it[2] < 5));
    }

    #[test]
    fn a_cut_jpeg_is_an_error_but_one_with_more_after_it_is_not() {
        let file = jpeg();
        for len in 0..file.len() {
            assert!(Picture::decode(&file[..len]).is_err(), "{len}");
        }
        assert!(Picture::decode(&[&file[..], b"a video"].concat()).is_ok());
    }
}
