//! An `mmproj` file that has been checked to fit a model, and the prompts that it allows.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::families::{FAMILIES, Family};
use super::layout::Layout;
use super::picture::Picture;
use super::sizes::{MAX_TOKENS, Sizes};
use super::tower::Tower;
use crate::gguf::Gguf;
use crate::llm::chat::{ChatOptions, Image, ImageTokens, Message, Segment};
use crate::llm::model::Model;
use crate::llm::settings::Settings;
use crate::llm::tokenizer::Tokenizer;
use crate::{Error, Graph, Result};

pub(super) const OUTPUT: &str = "vectors";

/// What the keys and the tensors of a file's encoder of sound start with.
const OF_SOUND: [&str; 4] = ["audio.", "gen.", "a.", "mm.a."];
/// An image so wide that its view has as many tokens as any can.
const WIDEST: [usize; 2] = [1, 1 << 30];

/// The vision encoder of a model, in a GGUF file as llama.cpp reads them. It holds no device
/// memory, and clones share the file. An [`ImageEncoder`](super::ImageEncoder) runs it.
#[derive(Clone, Debug)]
pub struct Projector {
    pub(super) file: Gguf,
    family: &'static Family,
    pub(super) sizes: Sizes,
    pub(super) weights: Arc<HashSet<String>>,
}

/// The tokens of a conversation, in which placeholders stand for its images.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// The ids, placeholders included.
    pub tokens: Vec<u32>,
    /// Each image, with the index in `tokens` at which each of its views starts.
    pub images: Vec<(Image, Vec<usize>)>,
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, images: Vec::new() }
    }
}

impl Projector {
    /// Opens the projector of `model`.
    ///
    /// # Errors
    /// Those of [`Gguf::open`]. Others if the kind of projector is not supported, if it was made for
    /// a model of another width, or if a key or a tensor is wrong or would be ignored.
    pub fn open(path: impl AsRef<Path>, model: &Model) -> Result<Self> {
        let file = Gguf::open(path)?;
        let refuse = |message: String| Err(Error::format(file.path(), message));
        if file.metadata().optional("general.architecture")? != Some("clip") {
            return refuse(format!("this is a {} model, and no projector", file.architecture()?));
        }
        let settings = Settings::new(file.metadata(), "clip");
        let family = find_family(&settings)?;
        let sizes = (family.read)(&settings)?;
        let is_inert = |key: &String| key.starts_with("has_") || is_of_sound(key);
        if let Some(key) = settings.unread().iter().find(|key| !is_inert(key)) {
            return Err(settings.error(key, format!("is not supported for {}", family.name)));
        }
        if sizes.output != model.sizes.width {
            return refuse(format!(
                "this projector is for a model of width {}, but {} has {}",
                sizes.output,
                model.file().path().display(),
                model.sizes.width
            ));
        }

        let mut projector = Self { file: file.clone(), family, sizes, weights: Arc::default() };
        projector.weights = projector.build(projector.layout_of([1, 1]).views[0].size)?.1.into();
        let mut names = file.tensors().iter().map(|info| &info.name);
        match names.find(|name| !projector.weights.contains(*name) && !is_of_sound(name)) {
            Some(name) => refuse(format!("tensor {name:?} has no place in {}", family.name)),
            None => Ok(projector),
        }
    }

    /// The projector with another limit on the tokens of an image, which is resized to fit.
    ///
    /// # Errors
    /// [`Error::Invalid`] if that is above 16,384, or if no image can have so few.
    pub fn with_max_tokens(&self, tokens: usize) -> Result<Self> {
        let mut projector = self.clone();
        projector.sizes.tokens[1] = tokens.clamp(1, MAX_TOKENS);
        let fewest: usize = projector.sizes.grid(projector.largest_view()).iter().product();
        if !(fewest..=MAX_TOKENS).contains(&tokens) {
            return Err(Error::Invalid(format!(
                "this projector's limit on an image's tokens cannot be {tokens}, only {} to \
                 {MAX_TOKENS}",
                if tokens < fewest { fewest } else { 1 }
            )));
        }
        Ok(projector)
    }

    /// Like [`Tokenizer::encode_chat`], for messages that may have images. It reads only the header
    /// of each image, so it is quick.
    ///
    /// # Errors
    /// Those of `encode_chat`. [`Error::Invalid`] for an image that is damaged, too large or in
    /// another format, and [`Error::Unsupported`] if the vocabulary or the template has no place
    /// for one.
    pub fn encode_chat(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<Prompt> {
        let images = Vec::from_iter(messages.iter().flat_map(Message::images));
        if images.is_empty() {
            return Ok(tokenizer.encode_chat(messages, options)?.into());
        }
        let Family { marker, in_text, placeholder, name, .. } = *self.family;
        let tokens = ImageTokens {
            marker: tokenizer.control_token(marker).ok_or_else(|| {
                Error::Unsupported(format!(
                    "the model has no control token {marker}, so this {name} projector is not its own"
                ))
            })?,
            in_text,
            // Some of Gemma 3's files end before it.
            placeholder: tokenizer.control_token(placeholder).unwrap_or(0),
            expansions: images.iter().map(|image| self.expansion(image)).collect::<Result<_>>()?,
        };
        let (tokens, starts) = tokenizer.encode_with_images(messages, options, Some(&tokens))?;
        Ok(Prompt { tokens, images: images.into_iter().cloned().zip(starts).collect() })
    }

    fn expansion(&self, image: &Image) -> Result<Vec<Segment>> {
        let Layout { views, closing, .. } = self.layout_of(Picture::size_of(image)?);
        let segments = views.into_iter().flat_map(|view| {
            [Segment::Text(view.opening), Segment::Run(self.sizes.grid(view.size).iter().product())]
        });
        Ok(segments.chain([Segment::Text(closing.into())]).collect())
    }

    pub(super) fn layout_of(&self, size: [usize; 2]) -> Layout {
        (self.family.layout)(&self.sizes, size)
    }

    pub(super) fn largest_view(&self) -> [usize; 2] {
        self.layout_of(WIDEST).views[0].size
    }

    /// The graph for a view of this size, and the names of its weights.
    pub(super) fn build(&self, size: [usize; 2]) -> Result<(Graph, HashSet<String>)> {
        let graph = Graph::new();
        let tower = Tower::new(&graph, &self.file, &self.sizes, size);
        graph.output(OUTPUT, (self.family.build)(&tower)?);
        let weights = tower.finish();
        graph.check().map_err(|cause| Error::format(self.file.path(), cause.to_string()))?;
        Ok((graph, weights))
    }
}

/// A file that also has an encoder of sound names each kind under its own key.
fn find_family(settings: &Settings) -> Result<&'static Family> {
    const KEYS: [&str; 2] = ["vision.projector_type", "projector_type"];
    let (key, name): (_, &str) = match [settings.optional(KEYS[0])?, settings.optional(KEYS[1])?] {
        [Some(name), _] => (KEYS[0], name),
        [None, Some(name)] => (KEYS[1], name),
        [None, None] => return Err(settings.error(KEYS[1], "is missing")),
    };
    FAMILIES.iter().find(|family| family.name == name).ok_or_else(|| {
        let known = Vec::from_iter(FAMILIES.iter().map(|family| family.name)).join(", ");
        settings.error(key, format!("is {name:?}; only {known} are supported"))
    })
}

fn is_of_sound(name: &str) -> bool {
    OF_SOUND.iter().any(|start| name.starts_with(start))
}
