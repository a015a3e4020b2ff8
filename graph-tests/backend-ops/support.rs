//! `backend-ops support`: for each op, how many of its cases the device can compile. With
//! `--manual`, the text of `docs/ops.md`, which depends on no device.

use clap::Args;
use rayon::iter::{IntoParallelRefIterator, ParallelIterator};
use serde_json::{Map, Value, json};
use vkgraph::{Device, DeviceId, Limits, Plan};

use crate::case::{Case, Set};
use crate::{Common, Outcome, cases, ops, print};

const COMMAND: &str = "cargo run --bin backend-ops -- support --manual > docs/ops.md";

const INTRODUCTION: &str = "\
Each op under the name that `backend-ops -o` takes, which is ggml's where it has one. `x` is the
input and `g` the graph. Shapes are outermost first: see [Coming from ggml](ggml.md).

- **Vulkan** says which devices have kernels for all of the op's quick cases: `any`, down to the
  baseline of [Devices](devices.md), or only a `full` one that has every optional feature.
- **Golden** says that the CPU reference is compared with recorded answers of PyTorch or ggml.
- **Gradient** says that its gradients are, too.
";

#[derive(Args)]
#[group(id = "support")]
pub struct Options {
    /// Prints the manual's page of ops instead, for no device in particular
    #[arg(long, conflicts_with_all = ["json", "op", "case", "device", "limits"])]
    manual: bool,
}

pub fn run(common: &Common, options: &Options) -> Outcome {
    if options.manual {
        return print(manual());
    }
    let (device, cases) = (common.open_device()?, common.select(&[Set::Quick, Set::Full]));
    let mut entries = Map::new();
    let mut table = String::from("| Family | Op | Cases | Supported |\n|---|---|--:|--:|");
    for (family, op) in ops::all().filter(|(_, op)| common.wants(op)) {
        let cases: Vec<&Case> = cases.iter().filter(|case| case.op == op).collect();
        let supported = cases.par_iter().filter(|case| compiles(case, &device).is_ok()).count();
        entries.insert(op.to_owned(), json!({ "cases": cases.len(), "supported": supported }));
        table += &format!("\n| {family} | `{op}` | {} | {supported} |", cases.len());
    }
    if common.json { print(Value::Object(entries)) } else { print(table) }
}

fn compiles(case: &Case, device: &Device) -> vkgraph::Result<()> {
    let (scene, device) = (case.scene(), case.restrict(device)?);
    match device.info().id {
        DeviceId::Cpu => scene.graph.check(),
        _ => Plan::new(&scene.graph, device.limits(), device.options()).map(drop),
    }
}

/// A device with every optional feature.
pub fn ample_limits() -> Limits {
    let mut limits = Limits::default();
    (limits.max_bindings, limits.max_workgroup_size, limits.max_shared_bytes) = (64, 1024, 49_152);
    (limits.subgroup_size, limits.coopmat) = (Some(32), Some(16));
    (limits.f16, limits.int_dot) = (true, true);
    limits
}

fn manual() -> String {
    let all = cases::all();
    let mut page = format!("# Ops\n\n<!-- Written by: {COMMAND} -->\n\n{INTRODUCTION}");
    let mut heading = "";
    for (family, op) in ops::all() {
        if std::mem::replace(&mut heading, family) != family {
            page += &format!("\n## {family}\n\n| Op | In vkgraph | Vulkan | Golden | Gradient |\n");
            page += "|---|---|---|---|---|\n";
        }
        let cases = || all.iter().filter(|case| case.op == op);
        let quick: Vec<&Case> = cases().filter(|case| case.set == Set::Quick).collect();
        let runs_under = |limits: Limits| {
            let options = vkgraph::Options::default();
            let plans = |case: &&Case| Plan::new(&case.scene().graph, &limits, &options).is_ok();
            !quick.is_empty() && quick.par_iter().all(plans)
        };
        let vulkan = match (runs_under(Limits::default()), runs_under(ample_limits())) {
            (true, true) => "any",
            (false, true) => "full",
            (_, false) => "",
        };
        let goldens = || cases().filter_map(|case| case.golden.as_ref());
        let [golden, gradient] =
            [goldens().next().is_some(), goldens().any(|it| !it.gradients.is_empty())]
                .map(|has| if has { "yes" } else { "" });
        page += &format!("| `{op}` | {} | {vulkan} | {golden} | {gradient} |\n", ops::spelling(op));
    }
    page.trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_is_current() {
        let (written, current) = (include_str!("../../docs/ops.md"), super::manual());
        let stale = current.lines().find(|line| !written.lines().any(|it| it == *line));
        assert!(written.trim_end() == current, "at {stale:?}, run: {}", super::COMMAND);
    }
}
