//! `vkgraph convert`

use std::path::PathBuf;

use vkgraph::convert::{FileType, convert};

use crate::console::{ByteProgress, Outcome};
use crate::source::Source;

/// Converts a safetensors checkpoint to GGUF
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// The file to write
    #[arg(short, long, value_name = "OUT.gguf")]
    output: PathBuf,
    /// F32, F16, BF16, Q8_0, Q6_K, Q5_K_M, Q4_K_M or Q4_0
    #[arg(long = "type", value_name = "TYPE", default_value_t)]
    file_type: FileType,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let (checkpoint, mut bar) = (self.source.checkpoint()?, ByteProgress::default());
        let progress = |done, total| bar.report("converting to GGUF", done, total);
        Ok(convert(checkpoint, &self.output, self.file_type, progress)?)
    }
}
