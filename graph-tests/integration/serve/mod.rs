//! `vkgraph serve`, as its clients see it.

mod agents;
mod apis;
mod clients;
mod guards;
mod harness;
mod images;
mod lost_device;
mod rerank;
mod structured;
