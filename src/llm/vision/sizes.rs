//! The hyperparameters that all projectors have.

use crate::Result;
use crate::llm::settings::Settings;

/// The most tokens of one view. Attention over its patches takes time in their square.
pub(super) const MAX_TOKENS: usize = 16_384;
pub(super) const SCALE_FACTOR: &str = "vision.projector.scale_factor";
/// Real tokens stand for 32 to 64 pixels on a side.
const MAX_TOKEN_SIDE: usize = 256;

#[derive(Clone, Debug)]
pub(super) struct Sizes {
    pub layers: usize,
    pub width: usize,
    /// The width inside the feed-forward networks.
    pub inner: usize,
    pub heads: usize,
    pub epsilon: f32,
    /// The language model's width.
    pub output: usize,
    /// The side in pixels that the table of positions was made for.
    pub side: usize,
    pub patch: usize,
    /// The side of the square of patches that become one token.
    pub merge: usize,
    /// For families whose views vary: the fewest and the most tokens of one.
    pub tokens: [usize; 2],
    /// For families with tiles: the pixels on the longer side of the image that is cut.
    pub longest_side: usize,
    /// The value of each byte of each channel.
    pub levels: Box<[[f32; 256]; 3]>,
}

impl Sizes {
    /// `merge` is that size's key and its default.
    pub fn read(settings: &Settings, merge: (&'static str, usize)) -> Result<Self> {
        if settings.optional("use_gelu")? == Some(false) {
            return Err(settings.error("use_gelu", "is false, but only GELU is supported"));
        } else if settings.optional("use_silu")? == Some(true) {
            return Err(settings.error("use_silu", "is true, but only GELU is supported"));
        }
        let sizes = Self {
            layers: settings.count("vision.block_count")?,
            width: settings.count("vision.embedding_length")?,
            inner: settings.count("vision.feed_forward_length")?,
            heads: settings.count("vision.attention.head_count")?,
            epsilon: settings.positive("vision.attention.layer_norm_epsilon")?,
            output: settings.count("vision.projection_dim")?,
            side: settings.count("vision.image_size")?,
            patch: settings.count("vision.patch_size")?,
            merge: settings.optional_count(merge.0)?.unwrap_or(merge.1),
            tokens: [1, MAX_TOKENS],
            longest_side: 0,
            levels: levels(settings)?,
        };
        if !sizes.width.is_multiple_of(sizes.heads) {
            return Err(settings.error("vision.attention.head_count", "does not divide the width"));
        } else if sizes.token_side() > MAX_TOKEN_SIDE {
            let complaint = format!("makes a token of more than {MAX_TOKEN_SIDE} pixels on a side");
            return Err(settings.error(merge.0, complaint));
        }
        Ok(sizes)
    }

    /// For a family whose views all have the same side: checks that they are whole tokens.
    pub fn check_side(&self, settings: &Settings) -> Result<()> {
        let patches = self.side / self.patch;
        if patches == 0 || !patches.is_multiple_of(self.merge) {
            let complaint = format!("gives {patches} patches, which {} do not divide", self.merge);
            return Err(settings.error("vision.image_size", complaint));
        }
        Ok(())
    }

    /// The range of a view's tokens, from the file's limits on pixels or else from `usual`.
    pub fn read_tokens(&mut self, settings: &Settings, usual: [usize; 2]) -> Result<()> {
        let tokens = |key| -> Result<_> {
            let pixels = settings.optional::<usize>(key)?;
            Ok(pixels.map(|pixels| (pixels / self.token_side().pow(2)).clamp(1, MAX_TOKENS)))
        };
        let (fewest, most) =
            (tokens("vision.image_min_pixels")?, tokens("vision.image_max_pixels")?);
        self.tokens = [fewest.unwrap_or(usual[0]), most.unwrap_or(usual[1])];
        Ok(())
    }

    pub fn token_side(&self) -> usize {
        self.patch * self.merge
    }

    /// The rows and columns of tokens of a view.
    pub fn grid(&self, size: [usize; 2]) -> [usize; 2] {
        size.map(|side| side / self.token_side())
    }
}

fn levels(settings: &Settings) -> Result<Box<[[f32; 256]; 3]>> {
    let triple = |key, is_valid: fn(&f32) -> bool| {
        let values = settings.optional::<Vec<f32>>(key)?.filter(|it| it.iter().all(is_valid));
        let triple = values.and_then(|values| <[f32; 3]>::try_from(values).ok());
        triple.ok_or_else(|| settings.error(key, "must be a usable number for each of 3 channels"))
    };
    let mean = triple("vision.image_mean", |mean| mean.is_finite())?;
    let deviation = triple("vision.image_std", |deviation| deviation.is_normal())?;
    let level = |channel: usize, byte| (byte as f32 / 255.0 - mean[channel]) / deviation[channel];
    Ok(Box::new([0, 1, 2].map(|channel| std::array::from_fn(|byte| level(channel, byte)))))
}
