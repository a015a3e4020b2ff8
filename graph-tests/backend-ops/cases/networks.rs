//! Whole blocks of vision models against PyTorch, each as one program with no read-back.

use std::cell::Cell;

use vkgraph::{Attention, Conv, Interpolation, Shape, Tensor};

use crate::case::Suite;
use crate::golden::golden;

pub fn add(suite: &mut Suite) {
    let mut golden = golden!(suite, "networks");
    golden
        .case("window_partition", "swin block", |[x, vector]| vec![swin(x, &Layers::new(vector))])
        .sums()
        .stages(4);
    golden
        .case("ms_deform_attn", "decoder layer", |[memory, scorer, places, at, vector]| {
            let chosen = memory.linear(scorer).max(-1).reshape([memory.extent(1)]).top_k(5).1;
            let centers = places.get_rows(chosen).sigmoid();
            vec![deformable(memory.take(1, chosen), at, centers, memory, &Layers::new(vector))]
        })
        .sums()
        .stages(4);
    golden
        .case("resblock", "u-net step", |[x, time, vector]| {
            let noise = unet(x, time, &Layers::new(vector));
            let clean = (x - 0.5_f32.sqrt() * noise) / 0.5_f32.sqrt();
            vec![0.7_f32.sqrt() * clean + 0.3_f32.sqrt() * noise]
        })
        .sums()
        .stages(4);
}

/// Layers whose parameters are the next of one vector.
struct Layers<'g> {
    vector: Tensor<'g>,
    used: Cell<usize>,
}

impl<'g> Layers<'g> {
    fn new(vector: Tensor<'g>) -> Self {
        Self { vector, used: Cell::new(0) }
    }

    fn next(&self, shape: impl Into<Shape>) -> Tensor<'g> {
        let shape = shape.into();
        let start = self.used.replace(self.used.get() + shape.elements());
        self.vector.slice(0, start..self.used.get()).reshape(shape)
    }

    fn linear(&self, inputs: usize, outputs: usize) -> impl Fn(Tensor<'g>) -> Tensor<'g> + use<'g> {
        let (weight, bias) = (self.next([outputs, inputs]), self.next([outputs]));
        move |x| x.linear(weight) + bias
    }

    fn layer_norm(&self, x: Tensor<'g>) -> Tensor<'g> {
        x.layer_norm(1e-5) * self.next([x.extent(-1)]) + self.next([x.extent(-1)])
    }

    fn group_norm(&self, x: Tensor<'g>) -> Tensor<'g> {
        x.group_norm(2, 1e-5) * self.next([x.extent(1), 1, 1]) + self.next([x.extent(1), 1, 1])
    }

    fn conv(&self, x: Tensor<'g>, filters: usize, taps: usize, stride: usize) -> Tensor<'g> {
        let conv = Conv::new().stride([stride]).padding([taps / 2]);
        x.conv(self.next([filters, x.extent(1), taps, taps]), &conv) + self.next([filters, 1, 1])
    }
}

fn heads(x: Tensor<'_>) -> Tensor<'_> {
    x.reshape([x.extent(0), x.extent(1), 2, x.extent(2) / 2])
}

/// `(1, H, W, 8)`, in windows of 3 that are shifted by 1.
fn swin<'g>(x: Tensor<'g>, layers: &Layers<'g>) -> Tensor<'g> {
    let (g, height, width) = (x.graph(), x.extent(1), x.extent(2));
    let [query, key, value, out] = [(); 4].map(|()| layers.linear(8, 8));
    let tokens = |planes: Tensor<'g>| {
        let windows = planes.roll([-1, -1]).window_partition(3);
        windows.reshape([windows.extent(0), windows.extent(1), 9]).transpose(1, 2)
    };

    let cells = g.arange(9).floor_div(3) * 2 + g.arange(9);
    let bias = layers.next([25, 2]).get_rows(cells.unsqueeze(1) - cells + 12).transpose(1, 2);
    // Pixels that the shift carried around an edge do not see their new neighbours.
    let carried = g.arange(height).lt(1).unsqueeze(1) * 2.0 + g.arange(width).lt(1);
    let carried = tokens(carried.reshape([1, 1, height, width]));
    let mask =
        carried.unsqueeze(3).equals(carried.transpose(1, 2).unsqueeze(1)).select(0.0, -100.0);

    let y = tokens(layers.layer_norm(x).permute([0, 3, 1, 2]));
    let [q, k, v] = [query(y), key(y), value(y)].map(heads);
    let y = out(q.attention(k, v, Attention::new().mask(bias + mask)).reshape(y.shape()));
    let y = y.transpose(1, 2).reshape([y.extent(0), 8, 3, 3]).window_reverse(height, width);
    let x = x + y.roll([1, 1]).permute([0, 2, 3, 1]);
    let hidden = layers.layer_norm(x);
    let hidden = layers.linear(8, 16)(hidden).gelu_erf();
    x + layers.linear(16, 8)(hidden)
}

/// Five queries `(1, 5, 8)` with their embeddings `at` look around `centers (5, 2)` in two maps.
fn deformable<'g>(
    x: Tensor<'g>,
    at: Tensor<'g>,
    centers: Tensor<'g>,
    memory: Tensor<'g>,
    layers: &Layers<'g>,
) -> Tensor<'g> {
    let [key, value, query, out] = [(); 4].map(|()| layers.linear(8, 8));
    let [q, k, v] = [query(x + at), key(x + at), value(x)].map(heads);
    let x = layers.layer_norm(x + out(q.attention(k, v, Attention::new()).reshape(x.shape())));

    let sizes = x.graph().constant(&[5.0_f32, 4.0, 3.0, 2.0], [2, 1, 2]);
    let offsets = layers.linear(8, 24)(x + at).reshape([1, 5, 2, 2, 3, 2]) / sizes;
    let weights = heads(layers.linear(8, 12)(x + at)).softmax().reshape([1, 5, 2, 2, 3]);
    let places = centers.reshape([5, 1, 1, 1, 2]) + offsets;
    let seen =
        heads(layers.linear(8, 8)(memory)).ms_deform_attn(&[[4, 5], [2, 3]], places, weights);
    let x = x + layers.linear(8, 8)(seen);
    let x = layers.layer_norm(x);

    let hidden = layers.linear(8, 12)(x).relu();
    let x = x + layers.linear(12, 8)(hidden);
    layers.layer_norm(x)
}

/// The noise that one level of a U-Net sees in `(1, 2, H, W)`.
fn unet<'g>(x: Tensor<'g>, time: Tensor<'g>, layers: &Layers<'g>) -> Tensor<'g> {
    let shift = layers.linear(8, 12)(time.timestep_embedding(8, 1e4)).reshape([12, 1, 1]);
    let low = layers.conv(x, 4, 3, 2);
    let y = layers.conv(layers.group_norm(low).silu(), 12, 3, 1) + shift;
    let y = layers.conv(layers.group_norm(y).silu(), 12, 3, 1) + layers.conv(low, 12, 1, 1);
    let y = y.interpolate([x.extent(2), x.extent(3)], Interpolation::Nearest);
    layers.conv(x.graph().concat(&[y, x], 1), 2, 3, 1)
}
