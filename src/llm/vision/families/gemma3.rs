//! Gemma 3: SigLIP on one square view, whose patches are averaged in groups.

use crate::llm::settings::Settings;
use crate::llm::vision::layout::Layout;
use crate::llm::vision::resample::Filter;
use crate::llm::vision::sizes::{SCALE_FACTOR, Sizes};
use crate::llm::vision::tower::Tower;
use crate::{Result, Tensor};

pub fn read(settings: &Settings) -> Result<Sizes> {
    let sizes = Sizes::read(settings, (SCALE_FACTOR, 4))?;
    sizes.check_side(settings).map(|()| sizes)
}

pub fn layout(sizes: &Sizes, _: [usize; 2]) -> Layout {
    Layout::whole([sizes.side; 2], Filter::Bilinear, ["\n\n<start_of_image>", "<end_of_image>\n\n"])
}

pub fn build<'g>(tower: &Tower<'g>) -> Result<Tensor<'g>> {
    let &Sizes { width, output, .. } = tower.sizes;
    let x = tower.rms_norm("mm.soft_emb_norm", tower.grouped(tower.siglip()?).mean(1))?;
    Ok(x.matmul(tower.weight("mm.input_projection.weight", [width, output])?))
}
