//! Images to vectors that a language model reads, through the projector in an `mmproj` file.
//!
//! A `picture` is a decoded image. Each of the `families` says how one is cut into views, and
//! builds its graph from the parts of the `tower`. The `projector` is the checked file, which makes
//! prompts, and the `encoder` runs it on a device.

mod encoder;
mod families;
mod layout;
mod picture;
mod projector;
mod resample;
mod sizes;
mod tower;

pub use encoder::ImageEncoder;
pub use projector::{Projector, Prompt};
