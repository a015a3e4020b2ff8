//! Mamba-2: state space layers and nothing else.

use crate::llm::blocks::Scope;
use crate::{Result, Tensor};

pub(super) fn mamba2(model: Scope<'_>) -> Result<Tensor<'_>> {
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        x = layer.keep_wanted(x + layer.state_space(layer.rms_norm("attn_norm", x)?)?);
    }
    model.logits(model.rms_norm("output_norm", x)?)
}
