//! GPT-2.

use crate::Result;
use crate::llm::convert::model::Model;
use crate::llm::convert::recipe::Change;

pub(super) fn describe(model: &mut Model) -> Result<()> {
    let config = model.config;
    config.assume("activation_function", "gelu_new")?;
    config.assume("scale_attn_weights", true)?;
    config.assume("scale_attn_by_inverse_layer_idx", false)?;
    config.assume("add_cross_attention", false)?;
    // An older name that transformers no longer reads.
    config.get("n_ctx");

    model.copy_size("block_count", "n_layer")?;
    model.copy_size("attention.head_count", "n_head")?;
    model.copy_number("attention.layer_norm_epsilon", "layer_norm_epsilon", 1e-5)?;
    let vocabulary = model.copy_size("vocab_size", "vocab_size")?;
    let context = model.copy_size("context_length", "n_positions")?;
    let width = model.copy_size("embedding_length", "n_embd")?;
    let inner = config.size("n_inner", Some(4 * width))?;
    model.set_size("feed_forward_length", inner);

    model.weight("token_embd", "wte", &[vocabulary, width])?;
    model.weight("position_embd", "wpe", &[context, width])?;
    model.layers("h", |model| {
        model.module("attn_norm", "ln_1", &[width], Change::None, true)?;
        model.module("attn_qkv", "attn.c_attn", &[3 * width, width], Change::Transpose, true)?;
        model.module("attn_output", "attn.c_proj", &[width, width], Change::Transpose, true)?;
        model.module("ffn_norm", "ln_2", &[width], Change::None, true)?;
        model.module("ffn_up", "mlp.c_fc", &[inner, width], Change::Transpose, true)?;
        model.module("ffn_down", "mlp.c_proj", &[width, inner], Change::Transpose, true)
    })?;
    model.module("output_norm", "ln_f", &[width], Change::None, true)?;
    // Despite their names, these are the causal mask.
    model.leave_out("*.attn.bias");
    model.leave_out("*.attn.masked_bias");
    model.output("wte.weight", &[vocabulary, width], true)
}
