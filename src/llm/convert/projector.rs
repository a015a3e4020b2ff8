//! The vision tower of a checkpoint, as the `mmproj` file that llama.cpp would write for it.

use std::path::Path;

use super::config::Config;
use super::model::Model;
use super::nested::{DEEPSTACK, is_of_vision};
use super::recipe::Change;
use crate::files::Safetensors;
use crate::{Error, Result};

/// Is given the checkpoint's settings, with those of the tower as the model's, and the processor's.
type Describe = fn(&mut Model, &Config, &Config) -> Result<()>;

/// By the checkpoint's `model_type`.
const TOWERS: &[(&str, Describe)] = &[
    ("gemma3", gemma3),
    ("gemma4", gemma4),
    ("idefics3", idefics3),
    ("qwen3_5", qwen3),
    ("qwen3_5_moe", qwen3),
    ("qwen3_vl", qwen3),
    ("qwen3_vl_moe", qwen3),
    ("smolvlm", idefics3),
];

/// Pillow's numbers for its filters.
const LANCZOS: u32 = 1;
const BILINEAR: u32 = 2;
const BICUBIC: u32 = 3;

pub(super) fn describe<'a>(
    folder: &Path,
    whole: &Config,
    tower: &'a Config,
    weights: &'a Safetensors,
) -> Result<Model<'a>> {
    let model_type: String = whole.required("model_type")?;
    let (_, describe) = TOWERS.iter().find(|known| known.0 == model_type).ok_or_else(|| {
        let known = Vec::from_iter(TOWERS.iter().map(|known| known.0)).join(", ");
        whole.unsupported("model_type", format!("{model_type:?}"), format!("the towers of {known}"))
    })?;
    let newer = Config::open_optional(&folder.join("processor_config.json"))?;
    let older = folder.join("preprocessor_config.json");
    let processor = match newer.get("image_processor") {
        Some(_) => newer.section("image_processor")?,
        None if older.exists() => Config::open(&older)?,
        None => return Err(Error::format(folder, "there is no preprocessor_config.json")),
    };

    let mut model = Model::new("clip", "model.", tower, Some(weights));
    model.metadata.insert("general.type", "mmproj");
    model.set("has_vision_encoder", true);
    model.set("use_gelu", true);
    let output = whole.section("text_config")?.size("hidden_size", None)?;
    model.set_size("vision.projection_dim", output);
    tower.get("model_type");
    tower.assume("num_channels", 3)?;
    processor.assume("do_resize", true)?;
    processor.assume("do_rescale", true)?;
    processor.assume("rescale_factor", 1.0 / 255.0)?;
    let normalizes = processor.flag("do_normalize", model_type != "gemma4")?;
    for (key, neutral) in [("image_mean", 0.0), ("image_std", 1.0)] {
        let values: [f32; 3] = if normalizes { processor.required(key)? } else { [neutral; 3] };
        model.set(&format!("vision.{key}"), values.to_vec());
    }

    describe(&mut model, whole, &processor)?;
    model.leave_out_if(|name| !is_of_vision(name));
    model.check_all_used()?;
    tower.check_all_read()?;
    Ok(model)
}

#[derive(Clone, Copy)]
struct Sizes {
    layers: usize,
    width: usize,
    inner: usize,
    heads: usize,
    patch: usize,
    output: usize,
}

/// Copies the first five, each from a setting or else from its default in transformers.
fn sizes(model: &mut Model, settings: [(&str, usize); 5]) -> Result<Sizes> {
    const KEYS: [&str; 5] = [
        "vision.block_count",
        "vision.embedding_length",
        "vision.feed_forward_length",
        "vision.attention.head_count",
        "vision.patch_size",
    ];
    for (key, (setting, default)) in KEYS.into_iter().zip(settings) {
        model.set_size(key, model.config.size(setting, Some(default))?);
    }
    let [layers, width, inner, heads, patch] = KEYS.map(|key| model.size(key));
    Ok(Sizes { layers, width, inner, heads, patch, output: model.size("vision.projection_dim") })
}

fn usual_sizes(model: &mut Model, defaults: [usize; 5]) -> Result<Sizes> {
    let settings = [
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "patch_size",
    ];
    sizes(model, std::array::from_fn(|index| (settings[index], defaults[index])))
}

fn biased(model: &mut Model, name: &str, source: &str, shape: &[usize]) -> Result<()> {
    model.module(name, source, shape, Change::None, true)
}

/// The tower whose names start with `prefix`. Gives its sizes, and the pixels on a view's side.
fn siglip(model: &mut Model, prefix: &str, defaults: [usize; 5]) -> Result<(Sizes, usize)> {
    let sizes @ Sizes { width, inner, patch, .. } = usual_sizes(model, defaults)?;
    let side = model.config.size("image_size", Some(224))?;
    model.set_size("vision.image_size", side);
    model.copy_number("vision.attention.layer_norm_epsilon", "layer_norm_eps", 1e-6)?;
    model.config.assume("hidden_act", "gelu_pytorch_tanh")?;

    let source = |name: &str| format!("{prefix}{name}");
    biased(
        model,
        "v.patch_embd",
        &source("embeddings.patch_embedding"),
        &[width, 3, patch, patch],
    )?;
    let table = [(side / patch).pow(2), width];
    model.weight("v.position_embd", &source("embeddings.position_embedding"), &table)?;
    for layer in 0..sizes.layers {
        for (name, part, shape) in [
            ("ln1", "layer_norm1", &[width][..]),
            ("attn_q", "self_attn.q_proj", &[width, width]),
            ("attn_k", "self_attn.k_proj", &[width, width]),
            ("attn_v", "self_attn.v_proj", &[width, width]),
            ("attn_out", "self_attn.out_proj", &[width, width]),
            ("ln2", "layer_norm2", &[width]),
            ("ffn_up", "mlp.fc1", &[inner, width]),
            ("ffn_down", "mlp.fc2", &[width, inner]),
        ] {
            let part = source(&format!("encoder.layers.{layer}.{part}"));
            biased(model, &format!("v.blk.{layer}.{name}"), &part, shape)?;
        }
    }
    biased(model, "v.post_ln", &source("post_layernorm"), &[width])?;
    Ok((sizes, side))
}

fn idefics3(model: &mut Model, whole: &Config, processor: &Config) -> Result<()> {
    let (sizes, side) = siglip(model, "vision_model.", [12, 1152, 3072, 16, 32])?;
    // Left from training: what counts is in the processor's settings.
    for key in ["use_base_siglip", "max_image_size", "size"] {
        model.config.get(key);
    }
    processor.assume("resample", LANCZOS)?;
    processor.assume("do_image_splitting", true)?;
    processor.section("max_image_size")?.assume("longest_edge", side)?;
    let merge = whole.size("scale_factor", Some(2))?;
    model.set("projector_type", "idefics3");
    model.set_size("vision.projector.scale_factor", merge);
    let longest = processor.section("size")?.size("longest_edge", None)?;
    model.set_size("vision.preproc_image_size", longest);
    let shape = [sizes.output, sizes.width.saturating_mul(merge * merge)];
    model.weight("mm.model.fc", "connector.modality_projection.proj", &shape)
}

fn gemma3(model: &mut Model, whole: &Config, processor: &Config) -> Result<()> {
    let is_nested = model.has("vision_tower.vision_model.post_layernorm.weight");
    let prefix = if is_nested { "vision_tower.vision_model." } else { "vision_tower." };
    let (Sizes { width, patch, output, .. }, side) =
        siglip(model, prefix, [12, 768, 3072, 12, 16])?;
    // Gemma takes the patches, and not what this head makes of them.
    model.config.get("vision_use_head");
    model.leave_out_if(|name| name.contains(".head."));
    processor.assume("resample", BILINEAR)?;
    processor.assume("do_pan_and_scan", false)?;
    for key in ["height", "width"] {
        processor.section("size")?.assume(key, side)?;
    }
    let (patches, tokens) = (side / patch, whole.size("mm_tokens_per_image", Some(256))?);
    let merge = patches / tokens.isqrt();
    if merge.pow(2) * tokens != patches.pow(2) {
        let complaint = format!("must cut {patches} by {patches} patches into equal squares");
        return Err(whole.error("mm_tokens_per_image", complaint));
    }
    model.set("projector_type", "gemma3");
    model.set_size("vision.projector.scale_factor", merge);
    let (norm, matrix) = ("mm_soft_emb_norm", "mm_input_projection_weight");
    let source = |name| format!("multi_modal_projector.{name}");
    model.module("mm.soft_emb_norm", &source(norm), &[width], Change::AddOne, false)?;
    model.tensor("mm.input_projection.weight", &source(matrix), &[width, output], Change::None)
}

fn qwen3(model: &mut Model, _: &Config, processor: &Config) -> Result<()> {
    let config = model.config;
    let settings = [
        ("depth", 27),
        ("hidden_size", 1152),
        ("intermediate_size", 4304),
        ("num_heads", 16),
        ("patch_size", 16),
    ];
    let Sizes { layers, width, inner, patch, output, .. } = sizes(model, settings)?;
    let merge = config.size("spatial_merge_size", Some(2))?;
    let positions = config.size("num_position_embeddings", Some(2304))?;
    let deep: Vec<usize> = config.optional(DEEPSTACK)?.unwrap_or_default();
    if !deep.is_sorted_by(|a, b| a < b) || deep.last() >= Some(&layers) {
        return Err(config.error(DEEPSTACK, "must be layers, in their order"));
    }
    config.assume("hidden_act", "gelu_pytorch_tanh")?;
    config.assume("in_channels", 3)?;
    config.assume("temporal_patch_size", 2)?;
    config.assume("out_hidden_size", output)?;
    axial_rope(config, 1e4)?;
    processor.assume("resample", BICUBIC)?;
    processor.assume("patch_size", patch)?;
    processor.assume("merge_size", merge)?;
    for (bound, edge) in [("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")] {
        let pixels =
            processor.optional::<u32>(bound)?.or(processor.section("size")?.optional(edge)?);
        pixels.into_iter().for_each(|pixels| model.set(&format!("vision.image_{bound}"), pixels));
    }
    model.set("projector_type", "qwen3vl_merger");
    model.set_size("vision.image_size", positions.isqrt() * patch);
    model.set_size("vision.spatial_merge_size", merge);
    model.set("vision.attention.layer_norm_epsilon", 1e-6_f32);

    let filters = model.read("visual.patch_embed.proj.weight", &[width, 3, 2, patch, patch])?;
    for (frame, name) in ["v.patch_embd.weight", "v.patch_embd.weight.1"].into_iter().enumerate() {
        let planes = filters.chunks(patch * patch).skip(frame).step_by(2);
        model.values(name, &[width, 3, patch, patch], planes.flatten().copied().collect());
    }
    model.tensor("v.patch_embd.bias", "visual.patch_embed.proj.bias", &[width], Change::None)?;
    model.weight("v.position_embd", "visual.pos_embed", &[positions, width])?;
    for layer in 0..layers {
        for (name, part, shape) in [
            ("ln1", "norm1", &[width][..]),
            ("attn_qkv", "attn.qkv", &[3 * width, width]),
            ("attn_out", "attn.proj", &[width, width]),
            ("ln2", "norm2", &[width]),
            ("ffn_up", "mlp.linear_fc1", &[inner, width]),
            ("ffn_down", "mlp.linear_fc2", &[width, inner]),
        ] {
            let source = format!("visual.blocks.{layer}.{part}");
            biased(model, &format!("v.blk.{layer}.{name}"), &source, shape)?;
        }
    }
    let flags = Vec::from_iter((0..layers).map(|layer| deep.contains(&layer)));
    model.set("vision.is_deepstack_layers", flags);

    let joined = width.saturating_mul(merge * merge);
    let mut merger = |[norm, first, second]: [String; 3], source: String, normed| {
        biased(model, &norm, &format!("{source}.norm"), &[normed])?;
        biased(model, &first, &format!("{source}.linear_fc1"), &[joined, joined])?;
        biased(model, &second, &format!("{source}.linear_fc2"), &[output, joined])
    };
    for (index, layer) in deep.iter().enumerate() {
        let names = ["norm", "fc1", "fc2"].map(|part| format!("v.deepstack.{layer}.{part}"));
        merger(names, format!("visual.deepstack_merger_list.{index}"), joined)?;
    }
    merger(["v.post_ln", "mm.0", "mm.2"].map(String::from), "visual.merger".into(), width)
}

/// The file has no key for the base, which readers assume.
fn axial_rope(config: &Config, base: f64) -> Result<()> {
    let rope = config.section("rope_parameters")?;
    rope.assume("rope_theta", base)?;
    // Older checkpoints call the same thing `default`.
    if rope.get("rope_type").is_some_and(|kind| kind != "default") {
        rope.assume("rope_type", "axial")?;
    }
    rope.check_all_read()
}

fn gemma4(model: &mut Model, _: &Config, processor: &Config) -> Result<()> {
    let config = model.config;
    let sizes @ Sizes { width, patch, output, .. } = usual_sizes(model, [16, 768, 3072, 12, 16])?;
    let merge = config.size("pooling_kernel_size", Some(3))?;
    config.assume("hidden_activation", "gelu_pytorch_tanh")?;
    config.assume("attention_bias", false)?;
    axial_rope(config, 100.0)?;
    // transformers reads none of these.
    for key in ["max_position_embeddings", "default_output_length", "global_head_dim"] {
        config.get(key);
    }
    processor.assume("resample", BICUBIC)?;
    processor.assume("patch_size", patch)?;
    processor.assume("pooling_kernel_size", merge)?;
    let tokens = processor.size("max_soft_tokens", Some(280))?;
    model.set_size(
        "vision.image_max_pixels",
        tokens.saturating_mul((patch * merge).saturating_pow(2)),
    );
    model.set("vision.projector_type", "gemma4v");
    model.set_size("vision.projector.scale_factor", merge);
    // llama.cpp needs the key, and has no use for its value.
    model.set_size("vision.image_size", 224);
    model.copy_number("vision.attention.layer_norm_epsilon", "rms_norm_eps", 1e-6)?;

    let source = |name| format!("vision_tower.patch_embedder.{name}");
    let filters = model.read(&source("input_proj.weight"), &[width, 3 * patch * patch])?;
    let planes = filters.chunks(3 * patch * patch).flat_map(|filter| {
        (0..3).flat_map(|channel| filter.iter().skip(channel).step_by(3).copied())
    });
    model.values("v.patch_embd.weight", &[width, 3, patch, patch], planes.collect());
    let tables = [2, config.size("position_embedding_size", Some(10_240))?, width];
    let table_source = source("position_embedding_table");
    model.tensor("v.position_embd.weight", &table_source, &tables, Change::None)?;
    (0..sizes.layers).try_for_each(|layer| gemma4_layer(model, layer, sizes))?;
    let standardizes = config.flag("standardize", false)?;
    for name in ["std_bias", "std_scale"].into_iter().filter(|_| standardizes) {
        model.tensor(
            &format!("v.{name}"),
            &format!("vision_tower.{name}"),
            &[width],
            Change::None,
        )?;
    }
    model.weight("mm.input_projection", "embed_vision.embedding_projection", &[output, width])
}

fn gemma4_layer(model: &mut Model, layer: usize, sizes: Sizes) -> Result<()> {
    let (config, Sizes { width, inner, heads, .. }) = (model.config, sizes);
    let len = config.size("head_dim", Some(64))?;
    let (queries, keys) = (heads * len, config.size("num_key_value_heads", Some(12))? * len);
    let is_clipped = config.flag("use_clipped_linears", false)?;
    let names = |name, part| {
        (format!("v.blk.{layer}.{name}"), format!("vision_tower.encoder.layers.{layer}.{part}"))
    };
    for ((name, source), len) in [
        (names("ln1", "input_layernorm"), width),
        (names("attn_q_norm", "self_attn.q_norm"), len),
        (names("attn_k_norm", "self_attn.k_norm"), len),
        (names("attn_post_norm", "post_attention_layernorm"), width),
        (names("ln2", "pre_feedforward_layernorm"), width),
        (names("ffn_post_norm", "post_feedforward_layernorm"), width),
    ] {
        model.weight(&name, &source, &[len])?;
    }
    for ((name, source), shape) in [
        (names("attn_q", "self_attn.q_proj"), [queries, width]),
        (names("attn_k", "self_attn.k_proj"), [keys, width]),
        (names("attn_v", "self_attn.v_proj"), [keys, width]),
        (names("attn_out", "self_attn.o_proj"), [width, queries]),
        (names("ffn_gate", "mlp.gate_proj"), [inner, width]),
        (names("ffn_up", "mlp.up_proj"), [inner, width]),
        (names("ffn_down", "mlp.down_proj"), [width, inner]),
    ] {
        model.weight(&name, &format!("{source}.linear"), &shape)?;
        let bounds = ["input_min", "input_max", "output_min", "output_max"];
        for bound in bounds.into_iter().filter(|_| is_clipped) {
            let value = model.read(&format!("{source}.{bound}"), &[])?;
            // Infinity stands for no bound, and is no damage.
            let value = value.iter().map(|it| it.clamp(f32::MIN, f32::MAX)).collect();
            model.values(&format!("{name}.{bound}"), &[1], value);
        }
    }
    Ok(())
}
