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
#[cfg(feature = "onnx")]
pub mod onnx;
mod ops;
mod options;
mod runtime;
#[cfg(feature = "server")]
pub mod server;

pub use compiler::plan::Plan;
pub use dtype::{DType, Element, Shape, TensorInfo};
pub use error::{Error, Result};
pub use formats::gguf;
#[cfg(feature = "hub")]
pub use formats::hub;
pub use graph::{Attention, CustomOp, Graph, IntoTensor, Pairing, Recurrence, Scalar, Tensor};
pub use half::{bf16, f16};
pub use limits::{Core, DeviceKind, Limits};
pub use llm::convert;
pub use ops::{
    Conv, GridSample, Interpolation, Padding, Pool, Rope, Stft, Unmasking, UpFirDn, Yarn,
};
pub use options::{Cache, Options, Precision, Specialization, Tuning};
pub use runtime::{
    Canceller, Device, DeviceId, DeviceInfo, DeviceOptions, DispatchTime, Divergence,
    KernelStatistics, Peaks, Profile, Program, State, TierCheck, TuningResult, Weights, interop,
};

/// Device memory that the caller divides into tensors, for a program with an allocator of its own.
///
/// ```
/// use vkgraph::{DType, Device, Graph, TensorInfo};
///
/// let device = Device::open("vulkan:0".parse()?)?;
/// let (buffer, mut transfers) = (device.buffer(1024)?, device.transfers()?);
/// let x = TensorInfo::new("x", DType::F32, [2]);
/// let state = device.state(&[])?.beside(&[buffer.place(256, x)?])?;
///
/// let graph = Graph::new();
/// let x = graph.state("x", DType::F32, [2]);
/// x.assign(x * 2.0);
/// let mut program = device.compile_with(&graph, &[], &state)?;
///
/// transfers.write(&buffer, 256, &DType::F32.encode(&[1.0, 2.0])?)?;
/// transfers.submit()?;
/// program.compute()?;
/// let mut second = [0; 4];
/// transfers.read(&buffer, 260, &mut second)?;
/// assert_eq!(f32::from_le_bytes(second), 4.0);
/// # Ok::<(), vkgraph::Error>(())
/// ```
pub mod memory {
    pub use crate::runtime::{Buffer, Placed, Transfers};
}

/// Safetensors, text and JSON files, and writing a file so that nothing is lost.
pub mod files {
    pub use crate::formats::{
        AtomicFile, Safetensors, check_output, decode_text, read_json, read_text, write_atomically,
        write_safetensors,
    };
}

/// Text to token ids and back, conversations to prompts, and answers to messages.
///
/// ```no_run
/// use vkgraph::gguf::Gguf;
/// use vkgraph::tokenizer::{ChatOptions, EncodeOptions, Message, Tokenizer};
///
/// let tokenizer = Tokenizer::from_gguf(&Gguf::open("model.gguf")?)?;
/// let ids = tokenizer.encode("Hello", EncodeOptions::default());
/// assert_eq!(tokenizer.decode(&ids)?, "Hello");
/// let prompt = tokenizer.encode_chat(&[Message::user("Hello")], &ChatOptions::default())?;
/// # Ok::<(), vkgraph::Error>(())
/// ```
#[cfg(feature = "tokenizer")]
pub mod tokenizer {
    pub use crate::llm::chat::{AnswerParser, ChatOptions, Image, Message, Part, ToolCall};
    pub use crate::llm::tokenizer::{Decoder, EncodeOptions, Query, Tokenizer};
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
        Architecture = "../docs/architecture.md",
        Chat = "../docs/chat.md",
        CustomKernels = "../docs/custom-kernels.md",
        Engine = "../docs/engine.md",
        Hub = "../docs/hub.md",
        Images = "../docs/images.md",
        Models = "../docs/models.md",
        Onnx = "../docs/onnx.md",
        PyTorch = "../docs/pytorch.md",
        SavedGraphs = "../docs/saved-graphs.md",
        Sequences = "../docs/sequences.md",
        Signals = "../docs/signals.md",
        Text = "../docs/text.md",
        Training = "../docs/training.md",
    }
}
