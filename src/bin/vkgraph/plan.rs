//! `vkgraph plan`

use std::path::Path;

use vkgraph::{DeviceOptions, Graph, Plan, Specialization};

use crate::console::{Failure, Outcome, print_line};
use crate::flags::{DeviceFlags, SessionFlags, at_least_one};
use crate::onnx::InputFlags;
use crate::source::{Source, first_bytes};

const CONTEXT: usize = 4096;

/// Shows how a model's step or a saved graph is fused and scheduled, without running it. An ONNX
/// model is run once, and each of its stages is shown
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// The tokens in the step
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = at_least_one())]
    tokens: usize,
    /// Prints JSON
    #[arg(long, conflicts_with = "dot")]
    json: bool,
    /// Prints a Graphviz drawing
    #[arg(long)]
    dot: bool,
    /// Builds the pipelines, and prints what the driver says of each: registers, spills, occupancy
    #[arg(long, conflicts_with = "dot")]
    statistics: bool,
    #[command(flatten)]
    inputs: InputFlags,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    fn graph(&self) -> Outcome<Graph> {
        if is_graph(&self.source.model) {
            return Ok(Graph::open(&self.source.model)?);
        }
        let model = self.source.open()?;
        let context = CONTEXT.min(model.trained_context()).max(self.tokens);
        let mut options = self.session.options(Some(context));
        options.batch = options.batch.max(self.tokens);
        Ok(model.graph(&options, self.tokens)?)
    }

    pub fn run(self) -> Outcome {
        if let Some(model) = self.source.onnx()? {
            if self.statistics {
                return Err(Failure::Error("--statistics takes no ONNX model".into()));
            }
            let plans = self.inputs.load(&model, &self.device.open()?)?.plans()?;
            return plans.iter().try_for_each(|plan| self.show(plan));
        }
        self.inputs.refuse()?;
        let graph = self.graph()?;
        let mut opening = DeviceOptions::default();
        opening.statistics = self.statistics;
        let device = self.device.open_with(&opening)?;
        let mut options = device.options().clone();
        if !is_graph(&self.source.model) {
            // As in a session.
            options.specialization = Specialization::Always;
        }
        if self.statistics {
            let all = device.with_options(options).statistics(&graph)?;
            if self.json {
                return print_line(serde_json::json!(all));
            }
            return all.iter().try_for_each(|it| print_line(format_args!("{}\n  {it}", it.label)));
        }
        self.show(&Plan::new(&graph, device.limits(), &options)?)
    }

    fn show(&self, plan: &Plan) -> Outcome {
        print_line(match (self.json, self.dot) {
            (true, _) => plan.to_json(),
            (_, true) => plan.to_dot(),
            _ => plan.to_string(),
        })
    }
}

/// Whether a path names a saved graph rather than a model, by its name or its first bytes.
fn is_graph(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "json")
        || first_bytes(path).into_iter().filter(u8::is_ascii_graphic).take(2).eq(*b"{\"")
}
