//! `vkgraph serve`, as its clients see it.

mod apis;
mod clients;
mod guards;
mod harness;
mod lost_device;
