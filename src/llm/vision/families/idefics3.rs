//! SmolVLM and Idefics3: SigLIP on square tiles, and on the whole image at a tile's size.

use crate::llm::settings::Settings;
use crate::llm::vision::layout::{Layout, View};
use crate::llm::vision::resample::Filter;
use crate::llm::vision::sizes::{SCALE_FACTOR, Sizes};
use crate::llm::vision::tower::Tower;
use crate::{Result, Tensor};

const FENCE: &str = "<fake_token_around_image>";
const MAX_TILES_ON_A_SIDE: usize = 16;

pub fn read(settings: &Settings) -> Result<Sizes> {
    const KEY: &str = "vision.preproc_image_size";
    let mut sizes = Sizes::read(settings, (SCALE_FACTOR, 2))?;
    sizes.check_side(settings)?;
    // Older files lack the key, and every published model has four tiles on a side.
    sizes.longest_side = settings.optional_count(KEY)?.unwrap_or(4 * sizes.side);
    if sizes.longest_side > MAX_TILES_ON_A_SIDE * sizes.side {
        return Err(settings.error(KEY, format!("is more than {MAX_TILES_ON_A_SIDE} tiles")));
    }
    Ok(sizes)
}

pub fn layout(sizes: &Sizes, size: [usize; 2]) -> Layout {
    let (side, [rows, columns]) = (sizes.side, sizes.grid([sizes.side; 2]));
    let most_tiles = (sizes.tokens[1] / (rows * columns)).saturating_sub(1).isqrt().max(1);
    let longest = sizes.longest_side.min(most_tiles * side);
    let scaled = with_longer_side(size, longest, 2);
    let tiled = with_longer_side(scaled, longest.next_multiple_of(side), side);
    let tiled = tiled.map(|len| len.max(side));

    let (mut views, mut opening) = (Vec::new(), String::new());
    if tiled != [side; 2] {
        for row in 0..tiled[0] / side {
            for column in 0..tiled[1] / side {
                opening += &format!("{FENCE}<row_{}_col_{}>", row + 1, column + 1);
                let corner = Some([row * side, column * side]);
                views.push(View { opening: std::mem::take(&mut opening), corner, size: [side; 2] });
            }
            opening.push('\n');
        }
        opening.push('\n');
    }
    opening += &format!("{FENCE}<global-img>");
    views.push(View { opening, corner: None, size: [side; 2] });
    Layout { filter: Filter::Lanczos, steps: vec![scaled, tiled], views, closing: FENCE }
}

/// The shorter side keeps its proportion, and is then raised to a multiple of `step`.
fn with_longer_side([height, width]: [usize; 2], longer: usize, step: usize) -> [usize; 2] {
    let aspect = width as f64 / height as f64;
    let rounded = |side: f64| (side as usize).next_multiple_of(step);
    match width >= height {
        true => [rounded(longer as f64 / aspect), longer],
        false => [longer, rounded(longer as f64 * aspect)],
    }
    .map(|side| side.max(1))
}

pub fn build<'g>(tower: &Tower<'g>) -> Result<Tensor<'g>> {
    tower.linear("mm.model.fc", tower.joined(tower.siglip()?), tower.sizes.output)
}
