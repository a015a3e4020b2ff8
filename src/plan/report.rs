//! A plan for people and tools: as text, JSON and DOT.

use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Write};
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::json;

use super::ranges::RangeMap;
use super::{Dispatch, Plan};

impl Plan {
    /// The plan as JSON: `nodes`, `dispatches`, `barriers`, `pipelines` and `arena_bytes` as
    /// numbers, `fusions` from each rule to its sites, and `segments`, each with its number of
    /// `dispatches`, its `estimated_ms` and its `steps`.
    pub fn to_json(&self) -> String {
        let fingerprints: Vec<String> = self
            .pipelines
            .iter()
            .map(|pipeline| {
                let mut hasher = DefaultHasher::new();
                (&self.modules[pipeline.module], &pipeline.constants).hash(&mut hasher);
                format!("{:016x}", hasher.finish())
            })
            .collect();
        let step = |dispatch: &Dispatch| {
            json!({
                "label": dispatch.label,
                "kernel": self.modules[self.pipelines[dispatch.pipeline].module].name,
                "pipeline": fingerprints[dispatch.pipeline],
                "workgroups": dispatch.groups.len(),
                "grid": dispatch.grid,
                "barrier": dispatch.barrier,
                "flops": dispatch.cost.flops,
                "bytes": dispatch.cost.bytes,
            })
        };
        let segments = self.segments.iter().map(|segment| json!({
            "dispatches": segment.dispatches.len(),
            "estimated_ms": segment.estimated_ms,
            "steps": self.dispatches[segment.dispatches.clone()].iter().map(step).collect::<Vec<_>>(),
        }));
        let report = json!({
            "nodes": self.nodes,
            "dispatches": self.dispatches(),
            "barriers": self.barriers(),
            "pipelines": self.pipelines.len(),
            "arena_bytes": self.arena_bytes(),
            "fusions": self.fusions,
            "segments": segments.collect::<Vec<_>>(),
        });
        format!("{report:#}")
    }

    /// The dispatches and the data that flows between them in Graphviz's DOT language, boxed by
    /// segment.
    pub fn to_dot(&self) -> String {
        let mut dot = String::from("digraph plan {\n  node [shape=box];\n");
        for (number, segment) in self.segments.iter().enumerate() {
            let _ =
                writeln!(dot, "  subgraph cluster_{number} {{\n    label=\"segment {number}\";");
            for index in segment.dispatches.clone() {
                let label = self.dispatches[index].label.replace('\\', "\\\\").replace('"', "\\\"");
                let _ = writeln!(dot, "    d{index} [label=\"{}\"];", label.replace(" at ", "\\n"));
            }
            dot += "  }\n";
        }
        let mut writers: HashMap<_, RangeMap<Option<usize>>> = HashMap::new();
        for (index, Dispatch { bindings, .. }) in self.dispatches.iter().enumerate() {
            let mut sources = BTreeSet::<usize>::new();
            for read in bindings.iter().filter(|binding| !binding.writes) {
                let writers = writers.entry(read.place).or_default();
                writers.for_each_run(&read.bytes, |_, writer| sources.extend(writer));
            }
            for source in sources {
                let _ = writeln!(dot, "  d{source} -> d{index};");
            }
            for write in bindings.iter().filter(|binding| binding.writes) {
                writers.entry(write.place).or_default().update(&write.bytes, |_| Some(index));
            }
        }
        dot + "}\n"
    }
}

impl fmt::Display for Plan {
    /// The figures, the fusions, and each dispatch. A `|` marks one that runs beside the one above.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (nodes, dispatches, barriers) = (self.nodes, self.dispatches(), self.barriers());
        writeln!(
            f,
            "{nodes} nodes, {dispatches} dispatches, {barriers} barriers, {} bytes of arena",
            self.arena_bytes()
        )?;
        for (rule, sites) in self.fusions() {
            writeln!(f, "{sites:6} × {rule}")?;
        }
        for (number, segment) in self.segments.iter().enumerate() {
            writeln!(
                f,
                "segment {number}, estimated at no more than {:.1} ms",
                segment.estimated_ms
            )?;
            for (index, dispatch) in self.dispatches[segment.dispatches.clone()].iter().enumerate()
            {
                let mark = if index == 0 || dispatch.barrier { '-' } else { '|' };
                writeln!(f, "  {mark} {}", dispatch.label)?;
            }
        }
        Ok(())
    }
}
