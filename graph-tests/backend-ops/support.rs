//! `backend-ops support`: for each op, how many of its cases the device can compile.

use rayon::iter::{IntoParallelRefIterator, ParallelIterator};
use serde_json::{Map, Value, json};
use vkgraph::{Device, DeviceId, Plan};

use crate::case::{Case, Set};
use crate::{Common, Outcome, ops, print};

pub fn run(common: &Common) -> Outcome {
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
