//! Images in a step: a projector's vectors stand in for the embeddings of their tokens.

use super::scope::{Builder, Scope};
use crate::llm::step::port;
use crate::{DType, Result, Tensor};

impl<'g> Scope<'g> {
    /// `(T, 1)`: whether each token is an image's, if the step has images.
    pub fn is_image(self) -> Option<Tensor<'g>> {
        Some(self.image_places()?.slice(1, ..1).ge(0))
    }

    /// `(T, width)`, with zeros for text, if the step has images. Part 0 replaces the embeddings,
    /// and a model may add further parts after its first layers.
    pub fn image_vectors(self, part: usize) -> Option<Tensor<'g>> {
        let Builder { graph, step, findings, .. } = self.builder;
        let parts = &mut findings.borrow_mut().image_parts;
        *parts = (part + 1).max(*parts);
        let shape = [step.tokens, self.sizes().width];
        step.has_images.then(|| graph.input(&port::image_vectors(part), DType::F32, shape))
    }

    /// DeepStack: the result of each of the first layers gets a further part of the image vectors.
    pub fn with_deepstack(self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let layers = self.optional_count("n_deepstack_layers")?.unwrap_or(0);
        let part = (self.index() < layers).then(|| self.image_vectors(self.index() + 1)).flatten();
        Ok(part.map_or(x, |part| x + self.wanted(part)))
    }

    pub(super) fn with_images(self, embeddings: Tensor<'g>) -> Tensor<'g> {
        let images = self.image_vectors(0).zip(self.is_image());
        images.map_or(embeddings, |(vectors, is_image)| is_image.select(vectors, embeddings))
    }

    /// See [`port::IMAGE_PLACES`].
    pub(super) fn image_places(self) -> Option<Tensor<'g>> {
        let Builder { graph, step, .. } = self.builder;
        step.has_images.then(|| graph.input(port::IMAGE_PLACES, DType::I32, [step.tokens, 3]))
    }
}
