//! Language models, against llama.cpp's answers from `golden/logits.py`.

mod architectures;
mod engine;
#[cfg(feature = "tokenizer")]
mod generation;
mod long_rope;
mod lora;
mod overflow;
pub mod plans;
mod refusals;
mod sessions;
pub mod tiny;

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use vkgraph::Device;
use vkgraph::llm::{Session, SessionOptions};

use crate::devices::{cpu, vulkan};
use tiny::Tiny;

/// llama.cpp's CPU attention sums in f16, which moves logits of deviation 1.5 by up to 0.01.
pub const PEER_TOLERANCE: f32 = 0.02;

/// The tokens that the golden logits are for.
pub fn tokens() -> Vec<u32> {
    (0..21).map(|i| (7 * i * i + 3 * i + 1) % 40).collect()
}

pub fn golden(name: &str) -> Vec<f32> {
    read_npy(
        &Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(format!("graph-tests/golden/logits/{name}.npy")),
    )
}

pub fn read_npy(path: &Path) -> Vec<f32> {
    let bytes = fs::read(path).unwrap();
    let start = 10 + usize::from(u16::from_le_bytes([bytes[8], bytes[9]]));
    bytes[start..].as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect()
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let errors = actual.iter().zip(expected).map(|(a, b)| (a - b).abs());
    let worst = errors.max_by(f32::total_cmp).unwrap();
    assert!(worst <= tolerance, "{what}: off by {worst}");
}

/// Shared, because lavapipe takes longer to build a pipeline than to run a tiny model.
fn devices() -> Vec<Device> {
    static DEVICES: LazyLock<[Device; 2]> = LazyLock::new(|| [cpu(), vulkan()]);
    DEVICES.to_vec()
}

fn options(change: impl FnOnce(&mut SessionOptions)) -> SessionOptions {
    let mut options = SessionOptions::default();
    change(&mut options);
    options
}

fn session(name: &str, device: &Device, change: impl FnOnce(&mut SessionOptions)) -> Session {
    Session::new(&Tiny::named(name).open().unwrap(), device, &options(change)).unwrap()
}
