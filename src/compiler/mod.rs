//! From a built graph to a plan of dispatches. All of it is a pure function of the graph, the
//! device's limits and the options.

pub(crate) mod fused;
pub(crate) mod lower;
pub(crate) mod passes;
pub(crate) mod plan;
pub(crate) mod shader;
