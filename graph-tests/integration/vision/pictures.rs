//! Image files of each kind, whole and damaged.

use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, GrayImage, ImageEncoder, ImageFormat, Luma, LumaA};
use vkgraph::tokenizer::{Image, Message};

use super::{Case, encoded};
use crate::devices::cpu;
use crate::llm::assert_close;

/// 32 by 16 pixels, with a black square at the top left.
fn drawing() -> GrayImage {
    GrayImage::from_fn(32, 16, |x, y| Luma([if x < 8 && y < 8 { 0 } else { 255 }]))
}

/// It is to be turned clockwise, and its EXIF data ends as a thumbnail does.
fn photograph() -> Image {
    let exif = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0\xff\xd9";
    let mut file = Vec::new();
    let mut encoder = JpegEncoder::new_with_quality(&mut file, 100);
    encoder.set_exif_metadata(exif.into()).unwrap();
    drawing().write_with_encoder(encoder).unwrap();
    Image::new("it", file)
}

#[test]
fn every_kind_of_file_gives_the_same_picture() {
    let encoder = Case::new("gemma3").encoder(&cpu());
    let vectors = |image: Image| encoder.encode(&image, 0).unwrap();
    let grey = DynamicImage::from(drawing());
    let expected = vectors(encoded(grey.to_rgb8(), ImageFormat::Png));
    let transparent = image::ImageBuffer::from_fn(32, 16, |x, y| LumaA([0, !drawing()[(x, y)][0]]));
    for (kind, image) in [
        ("grey", encoded(drawing(), ImageFormat::Png)),
        ("16 bits", encoded(grey.to_rgb16(), ImageFormat::Png)),
        ("black on transparent black", encoded(transparent, ImageFormat::Png)),
        ("WebP", encoded(grey.to_rgb8(), ImageFormat::WebP)),
        ("GIF", encoded(grey.to_rgba8(), ImageFormat::Gif)),
    ] {
        assert!(vectors(image) == expected, "{kind}");
    }
}

#[test]
fn a_photograph_is_turned_upright() {
    let case = Case::new("idefics3");
    let upright = encoded(DynamicImage::from(drawing()).rotate90(), ImageFormat::Png);
    let encoder = case.encoder(&cpu());
    let [turned, upright] = [photograph(), upright].map(|image| {
        let prompt = case.encode(&[Message::user("").with_image(image)]).unwrap();
        let views = encoder.request(&prompt).unwrap().images;
        (prompt.tokens, Vec::from_iter(views.iter().flat_map(|view| view.1.values()).copied()))
    });
    assert_eq!(turned.0, upright.0);
    assert_close(&turned.1, &upright.1, 0.05, "the vectors");
}

#[test]
fn a_cut_file_is_refused() {
    let encoder = Case::new("gemma3").encoder(&cpu());
    let rgba = DynamicImage::from(drawing()).to_rgba8();
    let formats = [ImageFormat::Png, ImageFormat::WebP, ImageFormat::Gif];
    for whole in formats.map(|it| encoded(rgba.clone(), it)).into_iter().chain([photograph()]) {
        let (bytes, expected) = (whole.bytes(), encoder.encode(&whole, 0).unwrap());
        for len in 0..bytes.len() {
            match encoder.encode(&Image::new("cut.img", &bytes[..len]), 0) {
                // Only what follows the last pixel is missing.
                Ok(vectors) => assert!(vectors == expected && len + 24 > bytes.len(), "{len}"),
                Err(error) => assert!(error.to_string().starts_with("cut.img is "), "{error}"),
            }
        }
        // Phones put a video after a photograph.
        let longer = Image::new("it", [bytes, b"a video"].concat());
        assert!(encoder.encode(&longer, 0).unwrap() == expected);
    }
}

#[test]
fn a_foreign_or_huge_file_is_refused_by_its_header() {
    let case = Case::new("gemma3");
    let mut huge =
        encoded(DynamicImage::from(drawing()).to_rgba8(), ImageFormat::Gif).bytes().to_vec();
    huge[6..10].copy_from_slice(&[20_000_u16, 7000].map(u16::to_le_bytes).concat());
    for (bytes, words) in [
        (&b"%PDF-1.7"[..], "it is no PNG, JPEG, WebP or GIF"),
        (b"BM is a bitmap", "it is no PNG"),
        (&huge, "it has 20000 by 7000 pixels, but may have 1 to 134217728"),
    ] {
        let error =
            case.encode(&[Message::user("").with_image(Image::new("it", bytes))]).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}
