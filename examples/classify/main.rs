//! Names what a picture shows:
//! `cargo run --release --example classify -- microsoft/resnet-50 cat.jpg`.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/picture.rs"]
mod picture;
mod resize;
mod resnet;

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use common::{Checkpoint, Flags, Module, Outcome};
use resize::Picture;
use vkgraph::{DType, Graph};

const SIDE: usize = 224;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    flags: Flags,
    /// A PNG or a JPEG
    image: PathBuf,
    /// How many classes to list, each with its probability and its logit
    #[arg(long, default_value_t = 5)]
    top: usize,
}

#[derive(serde::Deserialize)]
struct Config {
    depths: Vec<usize>,
    id2label: HashMap<i32, String>,
}

fn classify(Arguments { flags, image, top }: Arguments) -> Outcome {
    let open = || picture::decode(&std::fs::read(&image)?).map(|it| Picture::new(&it));
    let picture = open().map_err(|error| format!("{}: {error}", image.display()))?;
    let checkpoint = Checkpoint::open(&flags, &["resnet"])?;
    let Config { depths, id2label } = checkpoint.json("config.json")?;

    let g = Graph::new();
    let pixels = g.input("pixels", DType::F32, [1, SIDE, SIDE, 3]) / 255.0;
    let mean = g.constant(&[0.485_f32, 0.456, 0.406], [3]);
    let deviation = g.constant(&[0.229_f32, 0.224, 0.225], [3]);
    let images = ((pixels - mean) / deviation).permute([0, 3, 1, 2]);
    let logits = resnet::logits(&Module::root(&g, &checkpoint.weights), &depths, images)?;
    let (best, classes) = logits.top_k(top);
    g.output("logits", best);
    g.output("classes", classes);
    g.output("probabilities", logits.softmax().take_along_rows(classes));

    let mut program = checkpoint.device.compile(&g, &checkpoint.weights)?;
    let pixels: Vec<f32> = picture.square(256, SIDE).into_iter().flatten().map(f32::from).collect();
    program.set("pixels", &pixels)?;
    program.compute()?;
    let (probabilities, logits) =
        (program.get::<f32>("probabilities")?, program.get::<f32>("logits")?);
    for (rank, class) in program.get::<i32>("classes")?.into_iter().enumerate() {
        let label = id2label.get(&class).map_or("", String::as_str).escape_debug();
        println!("{:6.2}% {:10.5} {class:4} {label}", 100.0 * probabilities[rank], logits[rank]);
    }
    Ok(())
}

fn main() -> ExitCode {
    common::exit_code(classify(Arguments::parse()))
}
