//! A plan as a drawing, in Graphviz's DOT language.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;

use super::data::{Binding, Dispatch, Place, Plan, Port, PortShard};
use super::ranges::RangeMap;
use crate::compiler::lower::Shard;
use crate::dtype::TensorInfo;

/// What is drawn as a node. Each number is a position in the plan's list of its kind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Vertex(&'static str, usize);

impl std::fmt::Display for Vertex {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.0, self.1)
    }
}

/// Lines of text as a label. Graphviz reads backslashes and HTML entities in it.
fn label<'a>(lines: impl IntoIterator<Item = &'a str>) -> String {
    let escape = |line: &str| {
        let line = line.replace(char::is_control, " ");
        line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
    };
    format!("label=\"{}\"", lines.into_iter().map(escape).collect::<Vec<_>>().join("\\n"))
}

/// An access to all of a shard.
fn whole(place: Place, offset: u64, shard: &Shard, writes: bool) -> Binding {
    Binding { place, bytes: offset..offset + shard.bytes(), writes }
}

fn all_shards(port: &Port, writes: bool) -> Vec<Binding> {
    let access = |it: &PortShard| whole(Place::Buffer(it.buffer), it.offset, &it.shard, writes);
    port.shards.iter().map(access).collect()
}

impl Plan {
    /// The plan in Graphviz's DOT language: the named tensors, the dispatches boxed by segment, and
    /// the data that flows between them. A fused dispatch is filled, and lists its rules.
    pub fn to_dot(&self) -> String {
        let mut dot = String::from("digraph plan {\n  node [shape=box];\n");
        self.draw_segments(&mut dot);

        let mut writers: HashMap<Place, RangeMap<Option<Vertex>>> = HashMap::new();
        let mut connect = |dot: &mut String, vertex: Vertex, bindings: &[Binding]| {
            let mut sources = BTreeSet::<Vertex>::new();
            for read in bindings.iter().filter(|binding| !binding.writes) {
                let writers = writers.entry(read.place).or_default();
                writers.for_each_run(&read.bytes, |_, writer| sources.extend(writer));
            }
            for source in sources {
                let _ = writeln!(dot, "  {source} -> {vertex};");
            }
            for write in bindings.iter().filter(|binding| binding.writes) {
                writers.entry(write.place).or_default().update(&write.bytes, |_| Some(vertex));
            }
        };
        let draw = |dot: &mut String, vertex: Vertex, info: &TensorInfo| {
            let label = label([vertex.0, &info.to_string()]);
            let _ = writeln!(dot, "  {vertex} [shape=ellipse, {label}];");
        };

        for (index, port) in self.inputs.iter().enumerate() {
            draw(&mut dot, Vertex("input", index), &port.info);
            connect(&mut dot, Vertex("input", index), &all_shards(port, true));
        }
        let weights =
            self.weights.iter().zip(0..).map(|(it, i)| (it, Vertex("weight", i), Place::Weight(i)));
        let state =
            self.state.iter().zip(0..).map(|(it, i)| (it, Vertex("state", i), Place::State(i)));
        for (shard, vertex, place) in weights.chain(state) {
            draw(&mut dot, vertex, &shard.info);
            connect(&mut dot, vertex, &[whole(place, 0, shard, true)]);
        }
        for (index, Dispatch { bindings, .. }) in self.dispatches.iter().enumerate() {
            connect(&mut dot, Vertex("d", index), bindings);
            for write in bindings.iter().filter(|binding| binding.writes) {
                if let Place::State(state) = write.place {
                    let _ = writeln!(
                        dot,
                        "  d{index} -> state{state} [style=dashed, constraint=false];"
                    );
                }
            }
        }
        for (index, port) in self.outputs.iter().enumerate() {
            draw(&mut dot, Vertex("output", index), &port.info);
            connect(&mut dot, Vertex("output", index), &all_shards(port, false));
        }
        dot + "}\n"
    }

    fn draw_segments(&self, dot: &mut String) {
        for (number, segment) in self.segments.iter().enumerate() {
            let _ =
                writeln!(dot, "  subgraph cluster_{number} {{\n    label=\"segment {number}\";");
            for index in segment.dispatches.clone() {
                let Dispatch { label: text, fusions, .. } = &self.dispatches[index];
                let fused = (!fusions.is_empty()).then(|| format!("fused: {}", fusions.join(", ")));
                let style =
                    if fused.is_some() { ", style=filled, fillcolor=lightblue" } else { "" };
                let label = label(text.splitn(2, " at ").chain(fused.as_deref()));
                let _ = writeln!(dot, "    d{index} [{label}{style}];");
            }
            *dot += "  }\n";
        }
    }
}
