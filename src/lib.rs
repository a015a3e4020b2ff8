//! A compute-graph executor on Vulkan.
//!
//! Build a [`Graph`] of [`Tensor`]s, compile it on a [`Device`] with its [`Weights`], and call
//! [`Program::compute`] any number of times. [`Plan`] shows what it became. [`llm`] runs GGUF
//! language models on this same API.

mod backend;
mod compiler;
mod dtype;
mod error;
mod formats;
mod graph;
mod limits;
pub mod llm;
pub mod nn;
mod ops;
mod options;
mod runtime;

pub use compiler::plan::Plan;
pub use dtype::{DType, Element, Shape, TensorInfo};
pub use error::{Error, Result};
pub use formats::gguf;
#[cfg(feature = "hub")]
pub use formats::hub;
pub use graph::{Attention, CustomOp, Graph, IntoTensor, Pairing, Recurrence, Scalar, Tensor};
pub use half::{bf16, f16};
pub use limits::Limits;
pub use llm::convert;
#[cfg(feature = "tokenizer")]
pub use llm::tokenizer;
pub use ops::{
    Conv, GridSample, Interpolation, Padding, Pool, Rope, Stft, Unmasking, UpFirDn, Yarn,
};
pub use options::{Options, Precision, Tuning};
pub use runtime::{
    Cache, Canceller, Device, DeviceId, DeviceInfo, DeviceKind, DeviceOptions, DispatchTime,
    Divergence, Profile, Program, State, TuningResult, Weights, interop,
};

/// Safetensors, text and JSON files, and writing a file so that nothing is lost.
pub mod files {
    pub use crate::formats::{
        AtomicFile, Safetensors, check_output, decode_text, read_json, read_text, write_atomically,
        write_safetensors,
    };
}

/// Compiles and runs the code in the manual.
#[cfg(all(doctest, feature = "cli"))]
mod manual {
    macro_rules! pages {
        ($($name:ident = $path:literal),* $(,)?) => {$(
            #[doc = include_str!($path)]
            struct $name;
        )*};
    }

    pages! {
        Readme = "../README.md",
        Chat = "../docs/chat.md",
        CustomKernels = "../docs/custom-kernels.md",
        Hub = "../docs/hub.md",
        Models = "../docs/models.md",
        PyTorch = "../docs/pytorch.md",
        SavedGraphs = "../docs/saved-graphs.md",
        Sequences = "../docs/sequences.md",
        Signals = "../docs/signals.md",
        Text = "../docs/text.md",
        Training = "../docs/training.md",
    }
}
