//! The kinds of projector. Each file says how one cuts an image up, and builds its graph.

mod gemma3;
mod gemma4;
mod idefics3;
mod qwen3;

use super::layout::Layout;
use super::sizes::Sizes;
use super::tower::Tower;
use crate::llm::settings::Settings;
use crate::{Result, Tensor};

#[derive(Debug)]
pub(super) struct Family {
    /// Its `projector_type` in a file.
    pub name: &'static str,
    /// The control token that a chat template writes for an image.
    pub marker: &'static str,
    /// The marker with what the template writes round it.
    pub in_text: &'static str,
    /// The token at the places of the vectors.
    pub placeholder: &'static str,
    pub read: fn(&Settings) -> Result<Sizes>,
    pub layout: fn(&Sizes, [usize; 2]) -> Layout,
    /// Gives a row for each token.
    pub build: for<'g> fn(&Tower<'g>) -> Result<Tensor<'g>>,
}

pub(super) const FAMILIES: &[Family] = &[
    Family {
        name: "gemma3",
        marker: "<start_of_image>",
        in_text: "<start_of_image>",
        placeholder: "<image_soft_token>",
        read: gemma3::read,
        layout: gemma3::layout,
        build: gemma3::build,
    },
    Family {
        name: "gemma4v",
        marker: "<|image|>",
        in_text: "<|image|>",
        // An image's tokens take this one's embeddings for each layer.
        placeholder: "<pad>",
        read: gemma4::read,
        layout: gemma4::layout,
        build: gemma4::build,
    },
    Family {
        name: "idefics3",
        marker: "<image>",
        in_text: "<image>",
        placeholder: "<image>",
        read: idefics3::read,
        layout: idefics3::layout,
        build: idefics3::build,
    },
    Family {
        name: "qwen3vl_merger",
        marker: "<|image_pad|>",
        in_text: "<|vision_start|><|image_pad|><|vision_end|>",
        placeholder: "<|image_pad|>",
        read: qwen3::read,
        layout: qwen3::layout,
        build: qwen3::build,
    },
];
