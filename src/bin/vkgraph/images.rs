//! The flags that choose a model's projector.

use std::path::{Path, PathBuf};

use vkgraph::llm::{Model, Projector};

use crate::console::Outcome;
use crate::flags::at_least_one;
use crate::source::Source;

#[derive(clap::Args)]
#[command(next_help_heading = "Images")]
pub struct ProjectorFlags {
    /// The model's projector, which lets it see images [default: that of a hub model or a
    /// checkpoint]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// The most tokens of an image, which is resized to fit [default: the projector's]
    #[arg(long, value_name = "N", value_parser = at_least_one())]
    image_tokens: Option<usize>,
}

impl ProjectorFlags {
    pub fn are_given(&self) -> bool {
        self.mmproj.is_some() || self.image_tokens.is_some()
    }

    /// The projector that is named, or else the one that comes with the model.
    pub fn open(&self, source: &Source, model: &Model) -> Outcome<Option<Projector>> {
        let open = |path: &Path| {
            let projector = Projector::open(path, model)?;
            self.image_tokens.map_or(Ok(projector.clone()), |most| projector.with_max_tokens(most))
        };
        let path = if self.mmproj.is_some() { self.mmproj.clone() } else { source.projector()? };
        Ok(path.as_deref().map(open).transpose()?)
    }
}
