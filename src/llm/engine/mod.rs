//! Serving many requests at once, from one paged cache.
//!
//! The `scheduler` decides what a step holds and the `pool` where it is cached; neither knows the
//! device. The `runner` has the programs, and `draw` is the one that samples. The `worker` joins
//! the two, and gives each request's results to its `job`.

mod chooser;
mod draw;
mod handle;
mod job;
mod layout;
mod options;
mod pool;
mod request;
mod runner;
mod scheduler;
mod snapshots;
mod status;
mod worker;

pub use handle::{Engine, Ticket};
pub use options::EngineOptions;
pub use request::{Event, Request};
pub use status::EngineStats;
