//! Serving many requests at once, from one paged cache.
//!
//! The `scheduler` decides what a step holds and the `pool` where it is cached; neither knows the
//! device. The `runner` has the programs, and `draw` is the one that samples. The `worker` joins
//! the two, and gives each request's results to its `job`. `speculation` decides what is drafted,
//! and the `drafter` runs a model for that.

mod chooser;
mod drafter;
mod draw;
mod handle;
mod images;
mod job;
mod layout;
mod options;
mod pool;
mod request;
mod runner;
mod scheduler;
mod snapshots;
mod speculation;
mod status;
mod tasks;
mod worker;

pub use handle::{Engine, Ticket};
pub use options::EngineOptions;
pub use request::{Event, Request};
pub use status::EngineStats;
