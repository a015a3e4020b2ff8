//! A plan as a drawing, in Graphviz's DOT language.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;

use super::ranges::RangeMap;
use super::{Binding, Dispatch, Place, Plan, Port};
use crate::dtype::{TensorInfo, planar};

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

fn extent(place: Place, offset: u64, info: &TensorInfo) -> Binding {
    Binding { place, bytes: offset..offset + planar::tensor_bytes(info), writes: false }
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

        let inputs = self.inputs.iter().enumerate().map(|(i, Port { info, buffer, offset })| {
            (Vertex("input", i), info, Place::Buffer(*buffer), *offset)
        });
        let weights = (self.weights.iter().enumerate())
            .map(|(i, info)| (Vertex("weight", i), info, Place::Weight(i), 0));
        let state = (self.state.iter().enumerate())
            .map(|(i, info)| (Vertex("state", i), info, Place::State(i), 0));
        for (vertex, info, place, offset) in inputs.chain(weights).chain(state) {
            draw(&mut dot, vertex, info);
            connect(&mut dot, vertex, &[Binding { writes: true, ..extent(place, offset, info) }]);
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
        for (index, Port { info, buffer, offset }) in self.outputs.iter().enumerate() {
            let vertex = Vertex("output", index);
            draw(&mut dot, vertex, info);
            connect(&mut dot, vertex, &[extent(Place::Buffer(*buffer), *offset, info)]);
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
