//! Whisper's encoder and decoder, with the names that transformers gives their weights.

use vkgraph::{Attention, Conv, DType, Result, Tensor};

use crate::common::Module;

#[derive(serde::Deserialize)]
pub struct Config {
    pub num_mel_bins: usize,
    pub max_source_positions: usize,
    pub max_target_positions: usize,
    pub encoder_layers: usize,
    pub decoder_layers: usize,
    /// The decoder has as many.
    pub encoder_attention_heads: usize,
}

pub struct Whisper<'g> {
    root: Module<'g>,
    config: &'g Config,
    /// Of keys and values, which are as precise as the matrices.
    dtype: DType,
}

impl<'g> Whisper<'g> {
    pub fn new(root: Module<'g>, config: &'g Config) -> Result<Self> {
        Ok(Self { dtype: root.get("model.encoder.conv1.weight")?.dtype(), root, config })
    }

    /// Features `(frames, bands)` give `(frames / 2, width)`.
    pub fn encode(&self, features: Tensor<'g>) -> Result<Tensor<'g>> {
        let encoder = self.root.child("model.encoder");
        let mut x = features.transpose(0, 1).unsqueeze(0);
        for stride in [1, 2] {
            let layer = encoder.child(format_args!("conv{stride}"));
            let conv = Conv::new().stride([stride]).padding([1]);
            x = (x.conv(layer.get("weight")?, &conv) + layer.get("bias")?.unsqueeze(1)).gelu_erf();
        }
        let x = x.reshape([x.extent(1), x.extent(2)]).transpose(0, 1);
        let mut x = x + encoder.get("embed_positions.weight")?;
        for index in 0..self.config.encoder_layers {
            let layer = encoder.child(format_args!("layers.{index}"));
            let (block, y) = (layer.child("self_attn"), norm(&layer, "self_attn_layer_norm", x)?);
            x = x + self.attend(&block, y, self.keys_and_values(&block, y)?, Attention::new())?;
            x = x + feed_forward(&layer, x)?;
        }
        norm(&encoder, "layer_norm", x)
    }

    /// Leaves in the state what each layer of the decoder reads of the audio.
    pub fn remember(&self, audio: Tensor<'g>) -> Result<()> {
        for index in 0..self.config.decoder_layers {
            let block = self.root.child(format_args!("model.decoder.layers.{index}.encoder_attn"));
            let caches = self.caches("audio", index, audio.extent(0), audio.extent(1));
            caches
                .into_iter()
                .zip(self.keys_and_values(&block, audio)?)
                .for_each(|(to, x)| to.assign(x));
        }
        Ok(())
    }

    /// The logits that follow `token (1)` at `position (1)`.
    pub fn decode(&self, token: Tensor<'g>, position: Tensor<'g>) -> Result<Tensor<'g>> {
        let decoder = self.root.child("model.decoder");
        let embeddings = decoder.get("embed_tokens.weight")?;
        let mut x =
            embeddings.get_rows(token) + decoder.get("embed_positions.weight")?.get_rows(position);
        let so_far = Attention::new().ranges(self.root.graph.arange(2) * (position + 1));
        for index in 0..self.config.decoder_layers {
            let layer = decoder.child(format_args!("layers.{index}"));
            let text = self.caches("text", index, self.config.max_target_positions, x.extent(1));
            let (block, y) = (layer.child("self_attn"), norm(&layer, "self_attn_layer_norm", x)?);
            for (cache, new) in text.into_iter().zip(self.keys_and_values(&block, y)?) {
                cache.set_rows(position, new);
            }
            x = x + self.attend(&block, y, text, so_far)?;

            let audio = self.caches("audio", index, self.config.max_source_positions, x.extent(1));
            let y = norm(&layer, "encoder_attn_layer_norm", x)?;
            x = x + self.attend(&layer.child("encoder_attn"), y, audio, Attention::new())?;
            x = x + feed_forward(&layer, x)?;
        }
        Ok(norm(&decoder, "layer_norm", x)?.linear(embeddings))
    }

    fn caches(&self, of: &str, layer: usize, len: usize, width: usize) -> [Tensor<'g>; 2] {
        let cache =
            |part| self.root.graph.state(&format!("{of} {part} {layer}"), self.dtype, [len, width]);
        ["keys", "values"].map(cache)
    }

    fn keys_and_values(&self, block: &Module<'g>, x: Tensor<'g>) -> Result<[Tensor<'g>; 2]> {
        Ok([block.linear("k_proj", x)?, block.linear("v_proj", x)?].map(|it| it.cast(self.dtype)))
    }

    fn attend(
        &self,
        block: &Module<'g>,
        x: Tensor<'g>,
        [keys, values]: [Tensor<'g>; 2],
        options: Attention<'g>,
    ) -> Result<Tensor<'g>> {
        let count = self.config.encoder_attention_heads.max(1);
        let heads = |x: Tensor<'g>| x.reshape([x.extent(0), count, x.extent(1) / count]);
        let y = heads(block.linear("q_proj", x)?).attention(heads(keys), heads(values), options);
        block.linear("out_proj", y.reshape(x.shape()))
    }
}

fn norm<'g>(parent: &Module<'g>, name: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let layer = parent.child(name);
    Ok(x.layer_norm(1e-5) * layer.get("weight")? + layer.get("bias")?)
}

fn feed_forward<'g>(layer: &Module<'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    layer.linear("fc2", layer.linear("fc1", norm(layer, "final_layer_norm", x)?)?.gelu_erf())
}
