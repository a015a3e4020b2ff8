//! Gemma 4: one view that fills a budget of tokens and keeps its proportions, and layers like
//! those of the language model.

use crate::llm::settings::Settings;
use crate::llm::vision::layout::{Layout, size_within};
use crate::llm::vision::resample::Filter;
use crate::llm::vision::sizes::{SCALE_FACTOR, Sizes};
use crate::llm::vision::tower::Tower;
use crate::{Attention, Error, Pairing, Result, Rope, Tensor};

pub fn read(settings: &Settings) -> Result<Sizes> {
    let mut sizes = Sizes::read(settings, (SCALE_FACTOR, 3))?;
    sizes.read_tokens(settings, [1, 280]).map(|()| sizes)
}

pub fn layout(sizes: &Sizes, size: [usize; 2]) -> Layout {
    let (most, unit) = (sizes.tokens[1], sizes.token_side());
    let scale = ((most * unit * unit) as f64 / (size[0] as f64 * size[1] as f64)).sqrt();
    let tokens = size.map(|side| (scale * side as f64 / unit as f64).floor());
    Layout::whole(size_within(tokens, most, unit), Filter::Bicubic, ["<|image>", "<image|>"])
}

pub fn build<'g>(tower: &Tower<'g>) -> Result<Tensor<'g>> {
    const TABLES: &str = "v.position_embd.weight";
    let (&Sizes { width, epsilon, output, .. }, [rows, columns]) = (tower.sizes, tower.grid);
    let (known, longest) = (tower.rows(TABLES), rows.max(columns));
    let [of_columns, of_rows] = tower.weight(TABLES, [2, known, width])?.chunk(0);
    if longest > known {
        return Err(Error::Invalid(format!(
            "the projector has positions for {known} patches on a side, so an image may have at \
             most {} tokens",
            known / tower.sizes.merge
        )));
    }
    let places = of_rows.slice(1, ..rows).permute([1, 0, 2]) + of_columns.slice(1, ..columns);
    let mut x = tower.embed("v.patch_embd.weight", tower.patches * 2.0 - 1.0)?
        + places.reshape([rows * columns, width]);

    let positions = tower.positions();
    for layer in tower.layers() {
        let norm = |part, x| tower.rms_norm(&format!("{layer}.{part}"), x);
        x = x + norm("attn_post_norm", attention(tower, &layer, norm("ln1", x)?, positions)?)?;
        x = x + norm("ffn_post_norm", feed_forward(tower, &layer, norm("ln2", x)?)?)?;
    }

    x = tower.grouped(x).mean(1) * (width as f32).sqrt();
    if tower.has("v.std_bias") {
        x = (x - tower.weight("v.std_bias", [width])?) * tower.weight("v.std_scale", [width])?;
    }
    tower.linear("mm.input_projection", x.rms_norm(epsilon), output)
}

fn attention<'g>(
    tower: &Tower<'g>,
    layer: &str,
    x: Tensor<'g>,
    [row, column]: [Tensor<'g>; 2],
) -> Result<Tensor<'g>> {
    let name = |part: &str| format!("{layer}.{part}");
    let outputs = |part| tower.rows(&name(&format!("{part}.weight")));
    let len = outputs("attn_q") / tower.sizes.heads;
    let project = |part| tower.linear(&name(part), x, outputs(part)).map(|x| tower.heads(x, len));
    // The first half of a head turns with the column, and the second with the row.
    let rope = Rope::new(Pairing::Halves, len / 2, 100.0);
    let rotated = |part| -> Result<_> {
        let normed = tower.rms_norm(&name(&format!("{part}_norm")), project(part)?)?;
        let [first, second] = normed.chunk(-1);
        Ok(x.graph().concat(&[first.rope(column, &rope), second.rope(row, &rope)], -1))
    };
    let values = project("attn_v")?.rms_norm(tower.sizes.epsilon);
    tower.attend(
        layer,
        [rotated("attn_q")?, rotated("attn_k")?, values],
        Attention::new().scale(1.0),
    )
}

fn feed_forward<'g>(tower: &Tower<'g>, layer: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let &Sizes { width, inner, .. } = tower.sizes;
    let linear = |part, x, outputs| tower.linear(&format!("{layer}.{part}"), x, outputs);
    linear("ffn_down", linear("ffn_gate", x, inner)?.gelu() * linear("ffn_up", x, inner)?, width)
}
