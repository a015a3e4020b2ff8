//! `vkgraph exec`

use std::path::PathBuf;

use vkgraph::tools::exec::Job;

use crate::console::{Failure, Outcome, note};
use crate::flags::{DeviceFlags, above_zero};

/// Runs a saved graph once
#[derive(clap::Args)]
pub struct Arguments {
    /// A file that Graph::to_json wrote
    #[arg(value_name = "GRAPH.json")]
    graph: PathBuf,
    /// The inputs. It may hold weights and state too
    #[arg(short, long, value_name = "IN.safetensors")]
    input: Option<PathBuf>,
    /// A safetensors or GGUF file with more tensors; may be repeated. State that no file holds
    /// starts as zeros
    #[arg(short, long, value_name = "FILE")]
    weights: Vec<PathBuf>,
    /// Where the outputs go
    #[arg(short, long, value_name = "OUT.safetensors", required_unless_present = "compare")]
    output: Option<PathBuf>,
    /// Where the state goes, as the run leaves it
    #[arg(long, value_name = "FILE", requires = "output")]
    save_state: Option<PathBuf>,
    /// First compares every node with the CPU, and fails at the first that differs or gives NaN
    #[arg(long)]
    compare: bool,
    /// How far an element may be off, as a share of the largest in its tensor
    #[arg(long, value_name = "X", requires = "compare", value_parser = above_zero,
        default_value_t = 0.02)]
    tolerance: f64,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let files: Vec<PathBuf> = self.input.into_iter().chain(self.weights).collect();
        let job = Job::open(&self.graph, &files)?;
        let device = job.placed_on(&self.device.open()?)?;
        if self.compare {
            if let Some(divergence) = job.compare(&device, self.tolerance)? {
                return Err(Failure::Error(divergence.to_string()));
            }
            note("every node agrees with the CPU");
        }
        if let Some(output) = &self.output {
            job.run(&device, output, self.save_state.as_deref())?;
        }
        Ok(())
    }
}
