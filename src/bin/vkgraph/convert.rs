//! `vkgraph convert`

use std::path::PathBuf;

use vkgraph::Error;
use vkgraph::convert::{FileType, convert, convert_projector, has_projector};
use vkgraph::files::check_output;

use crate::console::{ByteProgress, Outcome, note};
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
    /// The file for the projector of a model that sees images [default: mmproj-OUT.gguf]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let (checkpoint, mut bar) = (self.source.checkpoint()?, ByteProgress::default());
        let progress = |done, total| bar.report("converting to GGUF", done, total);
        convert(&checkpoint, &self.output, self.file_type, progress)?;
        if self.mmproj.is_none() && !has_projector(&checkpoint)? {
            return Ok(());
        }
        let name = self.output.file_name().unwrap_or_default().to_string_lossy();
        let path =
            self.mmproj.clone().unwrap_or(self.output.with_file_name(format!("mmproj-{name}")));
        check_output(&path, [&self.output])?;
        let mut bar = ByteProgress::default();
        let progress = |done, total| bar.report("converting the projector", done, total);
        match convert_projector(&checkpoint, &path, self.file_type, progress) {
            Ok(()) => note(format_args!("for images, add --mmproj {}", path.display())),
            // The model is whole without it, and nobody asked for it.
            Err(cause) if self.mmproj.is_none() && !matches!(cause, Error::Io { .. }) => {
                note(format_args!("notice: the model was converted for text alone: {cause}"));
            }
            Err(cause) => return Err(cause.into()),
        }
        Ok(())
    }
}
