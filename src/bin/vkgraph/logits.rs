//! `vkgraph logits`

use std::path::PathBuf;

use vkgraph::files::{AtomicFile, check_output};
use vkgraph::llm::Logits;

use crate::console::Outcome;
use crate::flags::{AdapterFlag, DeviceFlags, SessionFlags, place};
use crate::source::Source;

/// Writes the logits after each of a list of tokens, as f32 (tokens, vocabulary)
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// Token ids
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', required = true)]
    tokens: Vec<u32>,
    /// The NumPy file to write
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    adapter: AdapterFlag,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        check_output(&self.output, &self.adapter.lora)?;
        let model = self.adapter.apply(self.source.open_for_output(&self.output)?)?;
        let options = self.session.options(Some(self.tokens.len()));
        let mut session = place(&model, &self.device.open()?, &options)?.load()?;
        let mut file = AtomicFile::create(&self.output)?;
        file.write(&npy_header(self.tokens.len(), model.vocabulary()))?;
        session.expect_length(0, self.tokens.len())?;
        for step in self.tokens.chunks(options.batch) {
            file.write(bytemuck::cast_slice(session.feed(step, Logits::All)?))?;
        }
        Ok(file.commit()?)
    }
}

fn npy_header(rows: usize, columns: usize) -> Vec<u8> {
    // With the magic, the version and this length, the data starts at byte 128.
    const LEN: u16 = 118;
    let fields =
        format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns})}}");
    let padded = format!("{fields:<width$}\n", width = usize::from(LEN) - 1);
    [b"\x93NUMPY\x01\x00", &LEN.to_le_bytes()[..], padded.as_bytes()].concat()
}
