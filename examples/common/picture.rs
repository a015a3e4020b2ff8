//! Reading a picture.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};

use crate::common::Outcome;

/// Reads a PNG or a JPEG, and turns it upright.
pub fn decode(file: &[u8]) -> Outcome<RgbImage> {
    let format = image::guess_format(file).map_err(|_| "this is no PNG or JPEG")?;
    if format == ImageFormat::Jpeg && !has_end_marker(file) {
        return Err("this JPEG is cut short".into());
    }
    let mut decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder()?;
    Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    if image.width() == 0 || image.height() == 0 {
        return Err("it is empty".into());
    }
    Ok(image.to_rgb8())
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
        let image = decode(&jpeg()).unwrap();
        assert_eq!(image.dimensions(), (16, 32));
        let pixels = Vec::from_iter(image.pixels());
        let (top, bottom) = pixels.split_at(256);
        assert!(top.iter().all(|it| it[0] > 250) && bottom.iter().all(|it| it[2] < 5));
    }

    #[test]
    fn a_cut_jpeg_is_an_error_but_one_with_more_after_it_is_not() {
        let file = jpeg();
        for len in 0..file.len() {
            assert!(decode(&file[..len]).is_err(), "{len}");
        }
        assert!(decode(&[&file[..], b"a video"].concat()).is_ok());
    }
}
