//! Draws a box around each object that DETR finds in a picture:
//! `cargo run --release --example detect -- detr.onnx street.jpg -o boxes.png`.
//!
//! `docs/onnx.md` says how to export the model.

#[path = "common/onnx.rs"]
mod common;
#[path = "common/picture.rs"]
mod picture;

use std::collections::HashMap;
use std::io::Cursor;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use common::Outcome;
use image::imageops::{FilterType, resize};
use image::{ImageFormat, Rgb, RgbImage};
use vkgraph::DeviceId;
use vkgraph::files::{check_output, read_json, write_atomically};
use vkgraph::onnx::{Model, Session};

#[derive(Parser)]
struct Arguments {
    /// An ONNX file, or owner/repo:PATH.onnx on the hub
    model: PathBuf,
    /// A PNG or a JPEG
    image: PathBuf,
    /// The PNG file to write
    #[arg(short, long)]
    output: PathBuf,
    /// The model's config.json, which names the classes
    #[arg(long)]
    config: Option<PathBuf>,
    /// The least probability of an object
    #[arg(long, default_value_t = 0.9)]
    threshold: f32,
    /// cpu or vulkan:N [default: the best GPU, else the CPU]
    #[arg(long)]
    device: Option<DeviceId>,
}

#[derive(Default, serde::Deserialize)]
struct Config {
    id2label: HashMap<usize, String>,
}

/// Brings the shorter side to 800, or else the longer one to 1,333, and normalizes the colours.
fn set_pixels(session: &mut Session, image: &RgbImage) -> Outcome {
    const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
    const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];
    let sides = [image.width(), image.height()].map(f64::from);
    let scale = (800.0 / sides[0].min(sides[1])).min(1333.0 / sides[0].max(sides[1]));
    let [width, height] = sides.map(|side| ((side * scale + 1e-6) as u32).max(1));
    let resized = resize(image, width, height, FilterType::Triangle);
    let plane = |c: usize| {
        resized.pixels().map(move |it| (f32::from(it[c]) / 255.0 - MEAN[c]) / DEVIATION[c])
    };
    let shape = [1, 3, height as usize, width as usize];
    Ok(session.set("pixel_values", shape, &Vec::from_iter((0..3).flat_map(plane)))?)
}

/// The likeliest class and its probability. The last logit stands for no object.
fn best_class(logits: &[f32]) -> Option<(usize, f32)> {
    let classes = logits[..logits.len() - 1].iter().enumerate();
    let (class, best) = classes.max_by(|a, b| a.1.total_cmp(b.1))?;
    Some((class, logits.iter().map(|logit| (logit - best).exp()).sum::<f32>().recip()))
}

fn draw(image: &mut RgbImage, [left, top, right, bottom]: [u32; 4], class: usize) {
    const COLOURS: [[u8; 3]; 5] =
        [[230, 25, 75], [60, 180, 75], [0, 130, 200], [245, 130, 48], [240, 50, 230]];
    let thickness = 1 + image.width().max(image.height()) / 300;
    for (x, y) in (top..bottom).flat_map(|y| (left..right).map(move |x| (x, y))) {
        if (x - left).min(y - top).min(right - 1 - x).min(bottom - 1 - y) < thickness {
            image.put_pixel(x, y, Rgb(COLOURS[class % COLOURS.len()]));
        }
    }
}

fn detect(
    Arguments { model, image: path, output, config, threshold, device }: Arguments,
) -> Outcome {
    let open = || picture::decode(&std::fs::read(&path)?);
    let mut image = open().map_err(|error| format!("{}: {error}", path.display()))?;
    let Config { id2label } = config.as_ref().map(read_json).transpose()?.unwrap_or_default();
    let model = Model::open(common::fetch(&model, |path| Model::external_files(path))?)?;
    check_output(&output, model.paths().iter().chain([&path]).chain(&config))?;

    let mut session = common::load(&model, device)?;
    set_pixels(&mut session, &image)?;
    // Some exports take a mask of the padding, of any size.
    if model.inputs().iter().any(|input| input.name == "pixel_mask") {
        session.set("pixel_mask", [1, 64, 64], &[1_i64; 64 * 64])?;
    }
    session.compute()?;

    let (logits, boxes) = (session.get::<f32>("logits")?, session.get::<f32>("pred_boxes")?);
    let classes = session.output("logits")?.shape.last().map_or(1, |&len| len.max(1));
    for (logits, &[x, y, width, height]) in logits.chunks(classes).zip(boxes.as_chunks().0) {
        let Some((class, probability)) = best_class(logits).filter(|it| it.1 >= threshold) else {
            continue;
        };
        let edge = |share: f32, len: u32| (share.clamp(0.0, 1.0) * len as f32).round() as u32;
        let [left, right] = [x - width / 2.0, x + width / 2.0].map(|it| edge(it, image.width()));
        let [top, bottom] = [y - height / 2.0, y + height / 2.0].map(|it| edge(it, image.height()));
        let label = id2label.get(&class).map_or("", String::as_str).escape_debug();
        println!(
            "{:6.2}% {left:5} {top:5} {right:5} {bottom:5} {class:4} {label}",
            100.0 * probability
        );
        draw(&mut image, [left, top, right, bottom], class);
    }
    let mut file = Cursor::new(Vec::new());
    image.write_to(&mut file, ImageFormat::Png)?;
    Ok(write_atomically(output, file.get_ref())?)
}

fn main() -> ExitCode {
    common::exit_code(detect(Arguments::parse()))
}
