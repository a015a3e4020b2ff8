// Models that are built anew for each size of their input. The library's tests include this file.

use std::cell::RefCell;

use vkgraph::DType::{F16, F32, I32};
use vkgraph::{Attention, Conv, DType, Graph, Recurrence, Tensor, TensorInfo};

pub struct Model {
    pub name: &'static str,
    /// Its sizes are from 1 to this.
    pub largest: usize,
    /// From a size and a number of layers.
    pub build: fn(usize, usize) -> Net,
}

#[derive(Default)]
pub struct Net {
    pub graph: Graph,
    pub weights: RefCell<Vec<TensorInfo>>,
}

impl Net {
    fn weight(&self, name: &str, dtype: DType, shape: &[usize]) -> Tensor<'_> {
        self.graph.weight(self.weights.borrow_mut().push_mut(TensorInfo::new(name, dtype, shape)))
    }
}

pub const ALL: [Model; 6] = [
    Model { name: "encoder", largest: 256, build: |len, layers| encoder(1, len, layers, F32) },
    Model { name: "encoder_f16", largest: 256, build: |len, layers| encoder(1, len, layers, F16) },
    Model { name: "batches", largest: 32, build: |batch, layers| encoder(batch, 48, layers, F16) },
    Model { name: "images", largest: 192, build: images },
    Model { name: "recurrence", largest: 256, build: recurrence },
    Model { name: "ranking", largest: 20_000, build: |len, _| ranking(len) },
];

/// Random sizes from 1 to `largest`, the same in every run.
pub fn sizes(largest: usize, count: usize) -> impl Iterator<Item = usize> {
    let mut state = 1_u64;
    (0..count).map(move |_| {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        1 + (state >> 33) as usize % largest
    })
}

/// BERT with the sizes of all-MiniLM-L6-v2, and the mean of the tokens that are not padding.
fn encoder(batch: usize, len: usize, layers: usize, dtype: DType) -> Net {
    const WIDTH: usize = 384;
    const HEADS: usize = 12;
    let net = Net::default();
    let graph = &net.graph;
    let vector = |name: String, len| net.weight(&name, F32, &[len]);
    let linear = |x, name: String, outputs| {
        let matrix = net.weight(&name, dtype, &[outputs, Tensor::extent(x, -1)]);
        Tensor::linear(x, matrix) + vector(name + ".bias", outputs)
    };
    let norm = |x, name: String| {
        Tensor::layer_norm(x, 1e-12) * vector(name.clone(), WIDTH) + vector(name + ".bias", WIDTH)
    };
    let lookup = |name: &str, entries| {
        let table = net.weight(&format!("{name}.table"), dtype, &[entries, WIDTH]);
        table.get_rows(graph.input(name, I32, [batch, len]))
    };
    let positions = net.weight("positions", F32, &[512, WIDTH]).slice(0, ..len);
    let is_token = graph.input("mask", F32, [batch, len]);
    let mask = ((1.0 - is_token) * -1e4).reshape([batch, 1, 1, len]);

    let mut x = norm(lookup("ids", 30_522) + lookup("types", 2) + positions, "norm".to_owned());
    for layer in 0..layers {
        let name = |part: &str| format!("{layer}.{part}");
        let [queries, keys, values] = ["queries", "keys", "values"]
            .map(|part| linear(x, name(part), WIDTH).reshape([batch, len, HEADS, WIDTH / HEADS]));
        let attended = queries.attention(keys, values, Attention::new().mask(mask));
        let attended = linear(attended.reshape([batch, len, WIDTH]), name("output"), WIDTH);
        x = norm(x + attended, name("first_norm"));
        let hidden = linear(x, name("up"), 4 * WIDTH).gelu_erf();
        x = norm(x + linear(hidden, name("down"), WIDTH), name("second_norm"));
    }
    let is_token = is_token.unsqueeze(-1);
    graph.output("embedding", (x * is_token).sum(1) / is_token.sum(1));
    net
}

/// Convolutions, plain and depthwise, on an image whose sides are 32 more than `size` and 3/4 of that.
fn images(size: usize, layers: usize) -> Net {
    let net = Net::default();
    let graph = &net.graph;
    let image = graph.input("image", F32, [1, 3, (size + 32) * 3 / 4, size + 32]);
    let same = Conv::new().padding([1]);
    let mut x =
        image.conv(net.weight("stem", F16, &[64, 3, 3, 3]), &same.clone().stride([2])).relu();
    for layer in 0..layers {
        let filters = net.weight(&format!("{layer}.plain"), F16, &[64, 64, 3, 3]);
        let depthwise = net.weight(&format!("{layer}.depthwise"), F32, &[64, 1, 3, 3]);
        x = x + x.conv(filters, &same).relu().conv(depthwise, &same.clone().groups(64));
    }
    graph.output("features", x.reshape([64, x.shape().elements() / 64]).mean(-1));
    net
}

/// Layers of gated linear attention.
fn recurrence(len: usize, layers: usize) -> Net {
    let net = Net::default();
    let graph = &net.graph;
    let mut x = graph.input("x", F32, [len, 256]);
    let start = graph.input("start", F32, [1, 4, 64, 64]);
    for layer in 0..layers {
        let [queries, keys, values, gates] = ["queries", "keys", "values", "gates"].map(|part| {
            let matrix = net.weight(&format!("{layer}.{part}"), F16, &[256, 256]);
            x.rms_norm(1e-5).linear(matrix).reshape([1, len, 4, 64])
        });
        let (y, _) =
            queries.gated_linear_attn(keys, values, gates.sigmoid(), 0.125, Recurrence::new(start));
        x = x + y.reshape([len, 256]);
    }
    graph.output("y", x);
    net
}

/// Scores, with their order, their running sum and the best of them.
fn ranking(len: usize) -> Net {
    let net = Net::default();
    let graph = &net.graph;
    let scores = graph.input("scores", F32, [4, len]).softmax();
    graph.output("order", scores.argsort());
    graph.output("sums", scores.cumsum(-1));
    graph.output("best", scores.max(-1));
    net
}
