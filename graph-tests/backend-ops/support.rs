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
input and `g` the graph. Shapes are outermost first: see [Coming from ggml](from-ggml.md).

- **Vulkan** says which devices have kernels for all of the op's quick cases: `any`, down to the
  baseline of [Devices](devices.md), or only a `full` one that has every optional feature.
- **Golden** says that the CPU reference is compared with recorded answers of PyTorch or ggml.
- **Gradient** says that its gradients are, too.
";

/// The methods that only appear within the cases of other ops.
const OTHER_METHODS: &str = "\
## other methods

| Kind | In vkgraph |
|---|---|
| sources | `g.input(name, dtype, shape)`, `g.weight(info)`, `g.state(name, dtype, shape)`, `g.constant(values, shape)` |
| results | `g.output(name, x)`, `g.check()`, `x.evaluate()` |
| views | `x.unsqueeze(axis)`, `x.chunk(axis)`, `x.broadcast_to(shape)` |
| arithmetic | `x.erf()`, `a.floor_div(b)`, `a.minimum(b)`, `a.maximum(b)` |
| truth values | `a.lt(b)`, `a.le(b)`, `a.gt(b)`, `a.ge(b)`, `a.equals(b)`, `x.is_finite()`, and the operators `&`, `\\|`, `^` and `!` |
| lookups | `x.take(axis, ids)`, `x.take_along_rows(ids)`, `g.without_index_checks(build)` |
| gradients | `g.gradients(loss, variables)`, `g.gradients_where_used(loss, variables)`, `x.detach()` |
| noise | `seed.advance_seed(count)` |
| [your own kernel](custom-kernels.md) | `g.custom(op, inputs)` |
| about a tensor | `x.shape()`, `x.extent(axis)`, `x.dtype()`, `x.graph()` |";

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
    page + "\n" + OTHER_METHODS
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    /// The public methods of `Tensor` and `Graph` in the files below `path`.
    fn public_methods(path: &Path) -> Vec<String> {
        if path.is_dir() {
            let entries = fs::read_dir(path).unwrap();
            return entries.flat_map(|entry| public_methods(&entry.unwrap().path())).collect();
        }
        let (source, mut is_inside) = (fs::read_to_string(path).unwrap(), false);
        let method = |line: &str| {
            if line.starts_with(|c: char| !c.is_whitespace()) {
                let owner = line.strip_prefix("impl").and_then(|rest| rest.split(' ').nth(1));
                is_inside = owner.is_some_and(|it| it == "Graph" || it.starts_with("Tensor<"));
            }
            // The macros of elementwise ops have a row `name => Func;` for each.
            let row =
                line.strip_prefix("        ").filter(|it| it.contains(" => ") && it.ends_with(';'));
            let name = line.strip_prefix("    pub fn ").or(row)?.split(['(', '<', ' ']).next()?;
            (is_inside && !name.is_empty()).then(|| name.to_owned())
        };
        source.lines().filter_map(method).collect()
    }

    #[test]
    fn the_manual_names_every_public_op() {
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        let mut methods = ["graph", "ops"].map(|it| public_methods(&sources.join(it))).concat();
        assert!(
            ["gelu", "atan2", "concat", "gru"].iter().all(|it| methods.contains(&(*it).into()))
        );
        let page = include_str!("../../docs/ops.md");
        let is_named = |name: &str| {
            let spellings = [format!(".{name}("), format!("`{name}`:"), format!("`{name}(")];
            name == "new" || spellings.iter().any(|spelling| page.contains(spelling))
        };
        methods.retain(|name| !is_named(name));
        assert!(methods.is_empty(), "add {methods:?} to spellings.tsv or to OTHER_METHODS");
    }

    #[test]
    fn the_manual_is_current() {
        let (written, current) = (include_str!("../../docs/ops.md"), super::manual());
        let stale = current.lines().find(|line| !written.lines().any(|it| it == *line));
        assert!(written.trim_end() == current, "at {stale:?}, run: {}", super::COMMAND);
    }
}
