//! The names by which ops are selected: ggml's, where it has the op.

/// Selects the random graphs, which belong to no single op.
pub const RANDOM: &str = "random";

/// Each family with its ops. An op that has no case yet is reported as such.
const FAMILIES: &[(&str, &str)] = &[
    (
        "elementwise",
        "add sub mul div add1 scale axpby clamp sqr sqrt rsqrt log exp expm1 sin cos abs sgn \
         neg step floor ceil trunc round round_even fill arange masked_fill threshold pow atan \
         remainder fmod is_nan is_inf",
    ),
    (
        "activation",
        "relu leaky_relu elu tanh sigmoid hardsigmoid hardswish silu gelu gelu_erf gelu_quick \
         softplus xielu snake bias_act",
    ),
    ("glu", "reglu geglu geglu_erf geglu_quick swiglu swiglu_oai swiglu_clamp"),
    (
        "shape",
        "view reshape permute transpose slice cpy cont dup dequantize to_blocks from_blocks \
         quantize_q8_1 concat repeat pad pad_reflect_1d roll diag tri nchw_to_sequence sequence_to_nchw squeeze flatten \
         stack split flip",
    ),
    (
        "index",
        "get_rows set_rows set acc gather scatter scatter_add index_tensor nonzero read_scalar \
         slot_mask",
    ),
    (
        "reduce",
        "sum sum_rows sum_cols mean var std max min any all cumsum argmax argmin count_equal \
         count_above segment_softmax_stats",
    ),
    ("sort", "sort argsort top_k"),
    (
        "norm",
        "norm layer_norm rms_norm l2_norm l2_norm_additive_eps group_norm batch_norm_train \
         batch_norm soft_max log_softmax",
    ),
    ("matmul", "mul_mat linear out_prod solve_tri dsv4_hc_comb dsv4_hc_pre dsv4_hc_post"),
    (
        "attention",
        "flash_attn_ext flash_attn_varlen flash_attn_packed_qkv multi_head_attention \
         attention_with_map attention_with_bias attention_decomposed_rel_pos rel_pos_bias_xl \
         attention_token_moments lightning_indexer diag_mask_inf causal_mask_row \
         kv_cache_append",
    ),
    ("rope", "rope rope_multi rope_vision rope_table rope_table_multi"),
    ("moe", "mul_mat_id add_id count_experts topk_moe"),
    (
        "conv",
        "conv_2d conv_2d_dw conv_3d conv_transpose_1d conv_transpose_2d im2col im2col_3d \
         col2im_1d unfold_2d deform_conv_2d modulated_conv_2d ssm_conv causal_conv_1d_update",
    ),
    ("pool", "pool_1d pool_2d adaptive_avg_pool_2d masked_mean_pool"),
    ("resample", "upscale resample_1d grid_sample_2d convex_upsample upfirdn_2d filtered_lrelu"),
    ("recurrent", "ssm_scan rwkv_wkv6 rwkv_wkv7 gated_linear_attn gated_delta_net lstm gru"),
    (
        "spectral",
        "fwht fft ifft rfft irfft stft istft complex_mul complex_abs complex_angle \
         complex_from_polar",
    ),
    ("audio", "vq_encode fsq_quantize"),
    ("random", "rand_uniform randn rand_bernoulli randn_truncated xavier_init"),
    ("sampling", "sample_logits masked_diffusion_scores masked_diffusion_commit"),
    ("diffusion", "timestep_embedding modulate resblock ddim_step euler_step dpmpp_2m_step"),
    (
        "vision",
        "ms_deform_attn window_partition window_reverse pixel_unshuffle pixel_shuffle \
         patch_unpack image_normalize image_u8_to_f32",
    ),
    ("loss", "cross_entropy_loss softmax_xent mse_loss half_squared_error bce_with_logits"),
    ("optimizer", "opt_step_adamw opt_step_sgd opt_step_sgd_momentum"),
    (
        "backward",
        "get_rows_back repeat_back silu_back rms_norm_back soft_max_back rope_back \
         cross_entropy_loss_back",
    ),
];

/// The ops that must have a gradient, and a golden case that checks it.
#[cfg(test)]
pub const DIFFERENTIABLE: &str = "add sub mul div add1 scale sqr sqrt rsqrt log exp expm1 sin cos abs sgn neg step round_even \
     relu leaky_relu elu tanh sigmoid silu gelu gelu_erf gelu_quick softplus snake bias_act geglu \
     geglu_erf swiglu view reshape permute transpose slice cpy cont dup concat repeat pad \
     get_rows set acc sum sum_rows mean layer_norm rms_norm l2_norm_additive_eps group_norm \
     batch_norm_train soft_max mul_mat linear flash_attn_ext flash_attn_varlen \
     flash_attn_packed_qkv multi_head_attention diag_mask_inf rope rope_multi rope_vision \
     rope_table conv_2d conv_transpose_1d conv_transpose_2d im2col modulated_conv_2d pool_2d \
     adaptive_avg_pool_2d masked_mean_pool upscale resample_1d upfirdn_2d filtered_lrelu lstm \
     rfft irfft stft istft complex_mul complex_abs vq_encode fsq_quantize resblock \
     cross_entropy_loss softmax_xent mse_loss half_squared_error bce_with_logits repeat_back \
     squeeze flatten stack split flip scatter scatter_add var std max min sort log_softmax gru \
     pow atan remainder fmod";

/// Whether the op's gradient is not its slope: it passes straight through, or ignores a step.
pub fn has_surrogate_gradient(op: &str) -> bool {
    ["sgn", "step", "round_even", "vq_encode", "fsq_quantize"].contains(&op)
}

/// Every op, as its family and its name.
pub fn all() -> impl Iterator<Item = (&'static str, &'static str)> {
    FAMILIES.iter().flat_map(|(family, names)| names.split(' ').map(move |name| (*family, name)))
}

/// How the op is written with vkgraph, as Markdown. `spellings.tsv` has a line for each op.
pub fn spelling(op: &str) -> &'static str {
    let mut rows = include_str!("spellings.tsv").lines().filter_map(|line| line.split_once('\t'));
    rows.find(|(name, _)| *name == op).map_or("", |(_, spelling)| spelling)
}

pub fn parse(name: &str) -> Result<&'static str, String> {
    let found = all().map(|(_, op)| op).chain([RANDOM]).find(|op| op.eq_ignore_ascii_case(name));
    found.ok_or_else(|| "there is no such op; `backend-ops support` lists them".to_owned())
}
