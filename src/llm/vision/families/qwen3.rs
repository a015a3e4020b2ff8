//! Qwen3-VL and Qwen3.5: one view of about the image's own size, with rotary positions on both
//! axes. Some layers give "deepstack" features, which the language model adds to its first layers.

use crate::llm::settings::Settings;
use crate::llm::vision::layout::{Layout, size_within};
use crate::llm::vision::resample::Filter;
use crate::llm::vision::sizes::Sizes;
use crate::llm::vision::tower::Tower;
use crate::{Interpolation, Result, Rope, Tensor};

/// The published processors allow 16,384, which few contexts and devices have room for.
const USUAL_MOST_TOKENS: usize = 4096;

pub fn read(settings: &Settings) -> Result<Sizes> {
    let mut sizes = Sizes::read(settings, ("vision.spatial_merge_size", 2))?;
    sizes.read_tokens(settings, [64, USUAL_MOST_TOKENS])?;
    sizes.tokens[1] = sizes.tokens[1].min(USUAL_MOST_TOKENS);
    // The tensors say the same.
    settings.dismiss("vision.is_deepstack_layers");
    Ok(sizes)
}

pub fn layout(sizes: &Sizes, size: [usize; 2]) -> Layout {
    let [fewest, most] = sizes.tokens.map(|tokens| tokens as f64);
    let (size, unit) = (size.map(|side| side as f64), sizes.token_side() as f64);
    let (area, nearest) = (size[0] * size[1], size.map(|side| (side / unit).round_ties_even()));
    let tokens = if nearest[0] * nearest[1] > most {
        size.map(|side| (side / (area / (most * unit * unit)).sqrt() / unit).floor())
    } else if nearest[0] * nearest[1] < fewest {
        size.map(|side| (side * (fewest.min(most) * unit * unit / area).sqrt() / unit).ceil())
    } else {
        nearest
    };
    let size = size_within(tokens, sizes.tokens[1], sizes.token_side());
    Layout::whole(size, Filter::Bicubic, ["", ""])
}

pub fn build<'g>(tower: &Tower<'g>) -> Result<Tensor<'g>> {
    let &Sizes { width, heads, output, side, patch, .. } = tower.sizes;
    let (graph, [rows, columns]) = (tower.patches.graph(), tower.grid);
    // An image is a video of two equal frames, each with its own filters.
    let frame = |name| tower.embed(name, tower.patches);
    let x = frame("v.patch_embd.weight")? + frame("v.patch_embd.weight.1")?;
    let table = tower.weight("v.position_embd.weight", [(side / patch).pow(2), width])?;
    let planes = table.reshape([side / patch, side / patch, width]).permute([2, 0, 1]);
    let planes = planes.interpolate([rows, columns], Interpolation::Linear { align_corners: true });
    let mut x = tower.biased("v.patch_embd", x)?
        + planes.permute([1, 2, 0]).reshape([rows * columns, width]);

    let positions = graph.concat(&tower.positions().map(|along| along.unsqueeze(0)), 0);
    let rope = Rope::vision(width / heads / 4, width / heads / 4, 1e4);
    let project = |[first, second]: [&str; 2], x: Tensor<'g>| {
        tower.linear(second, tower.linear(first, x, x.extent(-1))?.gelu_erf(), output)
    };
    let mut features = Vec::new();
    for (index, layer) in tower.layers().enumerate() {
        x = tower.layer(&layer, x, |x| x.rope(positions, &rope))?;
        let name = |part| format!("v.deepstack.{index}.{part}");
        if tower.has(&name("fc1.weight")) {
            let normed = tower.layer_norm(&name("norm"), tower.joined(x))?;
            features.push(project([&name("fc1"), &name("fc2")], normed)?);
        }
    }
    features.insert(0, project(["mm.0", "mm.2"], tower.joined(tower.layer_norm("v.post_ln", x)?))?);
    Ok(graph.concat(&features, -1))
}
