//! A ResNet of bottleneck blocks, with the names that transformers gives its weights.

use vkgraph::{Conv, Pool, Result, Tensor};

use crate::common::Module;

/// Normalized images `(N, 3, H, W)` give logits `(N, classes)`. `depths` counts each stage's blocks.
pub fn logits<'g>(model: &Module<'g>, depths: &[usize], images: Tensor<'g>) -> Result<Tensor<'g>> {
    let stem = conv_norm(&model.child("resnet.embedder.embedder"), images, 2)?.relu();
    let (mut x, _) = stem.max_pool(&Pool::new([3, 3]).stride([2]).padding([1]));
    for (stage, &depth) in depths.iter().enumerate() {
        for index in 0..depth {
            let block = model.child(format_args!("resnet.encoder.stages.{stage}.layers.{index}"));
            let stride = if stage > 0 && index == 0 { 2 } else { 1 };
            let y = conv_norm(&block.child("layer.0"), x, 1)?.relu();
            let y = conv_norm(&block.child("layer.1"), y, stride)?.relu();
            if index == 0 {
                x = conv_norm(&block.child("shortcut"), x, stride)?;
            }
            x = (conv_norm(&block.child("layer.2"), y, 1)? + x).relu();
        }
    }
    let (samples, channels) = (x.extent(0), x.extent(1));
    let features = x.reshape([samples, channels, x.extent(2) * x.extent(3)]).mean(-1);
    model.linear("classifier.1", features.reshape([samples, channels]))
}

/// A convolution and its batch norm, which runs in the same kernel.
fn conv_norm<'g>(layer: &Module<'g>, x: Tensor<'g>, stride: usize) -> Result<Tensor<'g>> {
    let (filters, norm) = (layer.get("convolution.weight")?, layer.child("normalization"));
    let scale = norm.get("weight")? * (norm.get("running_var")? + 1e-5).rsqrt();
    let shift = norm.get("bias")? - norm.get("running_mean")? * scale;
    let [scale, shift] = [scale, shift].map(|it| it.reshape([filters.extent(0), 1, 1]));
    let conv = Conv::new().stride([stride]).padding([filters.extent(-1) / 2]);
    Ok(x.conv(filters, &conv) * scale + shift)
}
