//! The images of a prompt, and the places of their tokens.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use crate::llm::image_vectors::ImageVectors;
use crate::llm::not_finite::are_finite;
use crate::llm::placement::Placement;
use crate::{Error, Result};

/// In order, each with the index of its first token.
#[derive(Default)]
pub(super) struct Images(Vec<(usize, Arc<ImageVectors>)>);

/// The tokens of one image in a step.
pub(super) struct ImagePart {
    pub image: Arc<ImageVectors>,
    /// Counted in the image.
    pub tokens: Range<usize>,
    pub first_slot: usize,
}

impl Images {
    /// Checks the images of a prompt of `len` tokens.
    pub fn new(
        images: Vec<(usize, Arc<ImageVectors>)>,
        len: usize,
        Placement { model, buckets, .. }: &Placement,
    ) -> Result<Self> {
        let width = model.findings.image_parts * model.sizes.width;
        // A recurrent layer knows the start of a text by its position, which an image's tokens share.
        let mut free = usize::from(model.is_recurrent());
        for (number, (start, image)) in (1..).zip(&images) {
            let (count, values) = (image.tokens(), image.values.len());
            let complaint = if count == 0 || Some(values) != count.checked_mul(width) {
                format!("has {values} values for {count} tokens, but this model takes {width} each")
            } else if *start < free || start.saturating_add(count) > len {
                format!("has {count} tokens from {start} on, but only {free}..{len} are free")
            } else if model.findings.sees_whole_images && count > buckets.batch {
                format!(
                    "has {count} tokens, which this model needs in one step; raise the batch size"
                )
            } else if !are_finite(&image.values) {
                "has values that are not finite".to_owned()
            } else {
                free = start + count;
                continue;
            };
            return Err(Error::Invalid(format!("image {number} {complaint}")));
        }
        Ok(Self(images))
    }

    /// Those that have a token in `range`, with all of their own.
    fn within(
        &self,
        range: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, &Arc<ImageVectors>)> {
        let spans = self.0.iter().map(|(start, image)| (*start..start + image.tokens(), image));
        spans.filter(move |(span, _)| span.start < range.end && range.start < span.end)
    }

    pub fn are_in(&self, range: Range<usize>) -> bool {
        self.within(range).next().is_some()
    }

    pub fn digest(&self, range: Range<usize>) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.within(range).for_each(|(span, image)| (span, image.digest).hash(&mut hasher));
        hasher.finish()
    }

    /// The last place up to `end` that lies inside no image.
    pub fn boundary(&self, end: usize) -> usize {
        self.within(end..end).next().map_or(end, |(span, _)| span.start)
    }

    /// A token's position on a grid, where an image takes as many as its longer side has tokens.
    pub fn grid_position(&self, index: usize) -> usize {
        let saved = self.within(0..index).map(|(span, image)| match span.end <= index {
            true => span.len() - image.grid[0].max(image.grid[1]),
            false => index - span.start,
        });
        index - saved.sum::<usize>()
    }

    /// The parts in `range`, whose first token is in `slot`.
    pub fn parts(&self, range: Range<usize>, slot: usize) -> impl Iterator<Item = ImagePart> {
        self.within(range.clone()).map(move |(span, image)| {
            let (start, end) = (span.start.max(range.start), span.end.min(range.end));
            let tokens = start - span.start..end - span.start;
            ImagePart { image: image.clone(), tokens, first_slot: slot + start - range.start }
        })
    }
}

impl ImagePart {
    /// Each token's slot, its [place](crate::llm::step::port::IMAGE_PLACES) and its vectors.
    pub fn tokens(&self) -> impl Iterator<Item = (usize, [i32; 3], &[f32])> {
        let (count, columns) = (self.image.tokens(), self.image.grid[1]);
        let width = self.image.values.len() / count;
        (self.first_slot..).zip(self.tokens.clone()).map(move |(slot, at)| {
            let place = [at / columns, at % columns, count - 1 - at].map(|it| it as i32);
            (slot, place, &self.image.values[at * width..][..width])
        })
    }
}
