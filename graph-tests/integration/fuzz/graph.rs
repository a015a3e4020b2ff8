//! Mutates saved graphs. Those that load and are small are planned and run.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use serde_json::{Value as Json, json};
use vkgraph::nn::Module;
use vkgraph::{DType, Error, Graph, Limits, Options, Plan, Precision, Result};

use super::{Random, fuzz};
use crate::devices::{cpu, vulkan};
use crate::saved::GRADIENT_OF_VERSION_1;
use crate::saved::samples::{SAMPLES, computed};

/// The most elements in any tensor or view of a graph that is run.
const SMALL: u64 = 1 << 12;

static FILES: LazyLock<Vec<Json>> = LazyLock::new(|| {
    let file = |add: &fn(&Graph)| {
        let graph = Graph::new();
        graph.without_index_checks(|| add(&graph));
        graph.to_json().unwrap()
    };
    let others = [checked().to_json().unwrap(), GRADIENT_OF_VERSION_1.to_owned()];
    SAMPLES
        .iter()
        .map(file)
        .chain(others)
        .map(|json| serde_json::from_str(&json).unwrap())
        .collect()
});

/// A graph with checks of indices, a parameter and `Bool`.
fn checked() -> Graph {
    let g = Graph::new();
    let (net, ids) = (Module::new(&g), g.input("ids", DType::I32, [2, 3]));
    let rows = net.embedding(ids.slice(1, 1..), 6, 4) + net.embedding(ids + 1, 6, 4).slice(1, 1..);
    g.output("y", rows.gt(0) & g.constant(&[true, false, true, true], [4]));
    drop(net);
    g
}

#[test]
fn graphs() {
    let cpu = cpu();
    fuzz(1500, |random, path| {
        let Some((graph, file)) = small_mutant(random, path)? else { return Ok(()) };
        let mut options = Options::default();
        options.precision = random.pick(&[Precision::Exact, Precision::MatchWeights]);
        computed(&graph, &file, &cpu.with_options(options.clone()))?;
        let mut limits = Limits::default();
        if random.one_in(2) {
            (limits.subgroup_size, limits.f16, limits.coopmat) = (Some(32), true, Some(16));
            (limits.int_dot, limits.max_bindings) = (true, 32);
        }
        limits.max_binding_bytes = random.pick(&[1024, limits.max_binding_bytes]);
        Plan::new(&graph, &limits, &options).map(drop)
    });
}

/// Guard bytes show a kernel that writes outside its tensor.
#[test]
fn graphs_on_vulkan() {
    let mut options = Options::default();
    options.guards = true;
    let device = vulkan().with_options(options);
    fuzz(32, |random, path| {
        let Some((graph, file)) = small_mutant(random, path)? else { return Ok(()) };
        computed(&graph, &file, &device).map(drop)
    });
}

fn small_mutant(random: &mut Random, path: &Path) -> Result<Option<(Graph, Json)>> {
    let mut file = random.pick(&FILES);
    for _ in 0..=random.below(3) {
        mutate(&mut file, random);
    }
    let mut bytes = file.to_string().into_bytes();
    if random.one_in(20) {
        random.damage(&mut bytes);
    }
    let mut text = String::from_utf8_lossy(&bytes).into_owned();
    let graph = loop {
        fs::write(path, &text).unwrap();
        match Graph::from_json(&text) {
            Ok(graph) => break graph,
            Err(error) => text = repaired(&text, &error).ok_or(error)?,
        }
    };
    // What loads can be saved, and is then in the usual form.
    let mut file: Json = serde_json::from_str(&graph.to_json().unwrap()).unwrap();
    let mut is_small = true;
    visit(&mut file, "", &mut |key, value| {
        if let ("shape", Some(extents)) = (key, value.as_array()) {
            is_small &= extents.iter().filter_map(Json::as_u64).product::<u64>() <= SMALL;
        }
    });
    Ok(is_small.then_some((graph, file)))
}

/// Gives a node the results that the verifier says it has, so that more mutants get past it.
fn repaired(text: &str, error: &Error) -> Option<String> {
    let message = error.to_string();
    let (start, rest) = message.split_once("): it gives ")?;
    let id: usize = start.split_once("node ")?.1.split_once(' ')?.0.parse().ok()?;
    let result = |text: &str| {
        let (dtype, shape) = text.split_once(' ')?;
        let shape: Json = shape.replace('(', "[").replace(')', "]").parse().ok()?;
        Some(json!({ "type": dtype, "shape": shape }))
    };
    let results =
        rest.split_once(", not ")?.0.split(" and ").map(result).collect::<Option<Json>>()?;
    let mut file: Json = text.parse().ok()?;
    let declared =
        file.pointer_mut(&format!("/nodes/{id}/results")).filter(|it| **it != results)?;
    *declared = results;
    Some(file.to_string())
}

/// Calls `each` on every value, with the key of the innermost object around it.
fn visit(value: &mut Json, key: &str, each: &mut dyn FnMut(&str, &mut Json)) {
    match value {
        Json::Array(items) => items.iter_mut().for_each(|item| visit(item, key, each)),
        Json::Object(fields) => fields.iter_mut().for_each(|(key, field)| visit(field, key, each)),
        _ => {}
    }
    each(key, value);
}

/// Changes one of the values that `suits` accepts.
fn change_one(
    file: &mut Json,
    random: &mut Random,
    suits: impl Fn(&str, &Json) -> bool,
    mut change: impl FnMut(&str, &mut Json, &mut Random),
) {
    let mut count = 0;
    visit(file, "", &mut |key, value| count += usize::from(suits(key, value)));
    let mut before = Some(random.below(count));
    visit(file, "", &mut |key, value| match before {
        Some(0) if suits(key, value) => {
            change(key, value, random);
            before = None;
        }
        Some(left) if suits(key, value) => before = Some(left - 1),
        _ => {}
    });
}

fn mutate(file: &mut Json, random: &mut Random) {
    let dtype = |random: &mut Random| {
        let common = [DType::F32, DType::F16, DType::BF16, DType::I32, DType::I8, DType::Q8_0];
        let types = if random.one_in(4) { DType::ALL } else { &common };
        json!(random.pick(types))
    };
    match random.below(10) {
        0 => change_one(
            file,
            random,
            |_, value| value.is_number(),
            |_, value, random| {
                let odd = [json!(-1), json!(0.5), json!(1e38), json!("nan"), json!("-inf")];
                let near = json!(random.near(value.as_u64().unwrap_or(0)));
                *value = if random.one_in(4) { random.pick(&odd) } else { near };
            },
        ),
        // One extent throughout, which keeps most shape rules.
        1 | 2 => {
            let old = random.pick(&[1, 2, 3, 4, 5, 8, 32]);
            let new =
                if random.one_in(2) { old * random.pick(&[2, 8, 33]) } else { random.near(old) };
            visit(file, "", &mut |key, value| {
                if key == "shape" && *value == old {
                    *value = json!(new);
                }
            });
        }
        3 => change_one(
            file,
            random,
            |key, _| key == "type",
            |_, value, random| *value = dtype(random),
        ),
        // An input gets other strides, or the view that it lacked.
        4 | 5 => {
            let nodes = file["nodes"].clone();
            let is_input =
                |_: &str, value: &Json| value["node"].is_u64() && value["name"].is_null();
            change_one(file, random, is_input, |_, input, random| {
                let whole = &nodes[input["node"].as_u64().unwrap_or(0) as usize]["results"][0];
                let view = if input["view"].is_null() { whole } else { &input["view"] };
                let shape = view["shape"].as_array().cloned().unwrap_or_default();
                let strides: Json =
                    shape.iter().map(|_| random.pick(&[0, 0, 1, 1, 2, 3, 32])).collect();
                let offset = random.pick(&[0, 0, 1, 2, 32]);
                input["view"] = json!({ "shape": shape, "strides": strides, "offset": offset });
            });
        }
        6 => change_one(
            file,
            random,
            |key, _| key == "node",
            |_, value, random| {
                *value =
                    json!(random.below((value.as_u64().unwrap_or(0) as usize).saturating_add(2)));
            },
        ),
        // A part of any sample takes the place of one with the same key.
        7 | 8 => {
            let (mut donor, mut part) = (random.pick(&FILES), (String::new(), Json::Null));
            let is_part =
                |key: &str, _: &Json| ["op", "inputs", "map", "view", "apply"].contains(&key);
            change_one(&mut donor, random, is_part, |key, it, _| part = (key.into(), it.take()));
            let is_alike =
                |key: &str, it: &Json| key == part.0 && it.is_array() == part.1.is_array();
            change_one(file, random, is_alike, |_, value, _| *value = part.1.clone());
        }
        _ => change_one(
            file,
            random,
            |_, it| !it.is_number(),
            |_, value, random| match value {
                Json::Array(items) if !items.is_empty() => {
                    let (a, b) = (random.below(items.len()), random.below(items.len()));
                    match random.below(3) {
                        0 => items.swap(a, b),
                        1 => items.insert(a, items[b].clone()),
                        _ => drop(items.remove(a)),
                    }
                }
                Json::Object(fields) => fields.retain(|_, _| !random.one_in(3)),
                _ => *value = json!(random.text()),
            },
        ),
    }
}
