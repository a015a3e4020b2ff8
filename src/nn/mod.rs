//! Layers, optimizers and checkpoints, for training on the device. See `docs/training.md`.
//!
//! A [`Module`] names parameters and applies layers to them. An [`Optimizer`] adds the backward
//! pass and the update to the same graph, so that one `compute()` is one step of training.

mod checkpoint;
mod init;
mod layers;
mod module;
mod optimizer;
mod pretrained;
mod progress;

pub use checkpoint::{load_checkpoint, save_checkpoint};
pub use init::Init;
pub use module::Module;
pub use optimizer::Optimizer;
pub use pretrained::Pretrained;
