//! A plan for people and tools: as text and as JSON.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::json;

use super::data::{Dispatch, Plan};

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
                "fusions": dispatch.fusions,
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
