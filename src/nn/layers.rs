//! The usual layers, with PyTorch's parameter names, shapes and initial values.

use super::init::Init;
use super::module::{Kind, Module};
use crate::dtype::{DType, Shape, TensorInfo};
use crate::graph::{Attention, Checked, Tensor, require};
use crate::ops::Conv;

const ZEROS: Init = Init::Constant(0.0);
const ONES: Init = Init::Constant(1.0);

impl<'g> Module<'g> {
    /// `nn.Linear`: `(..., K)` gives `(..., outputs)`.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// # let net = vkgraph::nn::Module::new(&g);
    /// let y = net.at("head").linear(g.full([8, 32], 0.0), 10);
    /// assert_eq!(y.shape()[..], [8, 10]);
    /// ```
    #[track_caller]
    pub fn linear(&self, x: Tensor<'g>, outputs: usize) -> Tensor<'g> {
        self.graph().composite("linear", || {
            let inputs = x.checked_shape()?.row_len();
            let y = x.linear(self.parameter("weight", [outputs, inputs], Init::fan_in(inputs)));
            Ok(self.biased(y, &[outputs], Init::fan_in(inputs)))
        })
    }

    /// `nn.Conv1d`, `Conv2d` or `Conv3d`, by the number of `taps`: `(N, C, ...)` gives
    /// `(N, outputs, ...)`.
    ///
    /// ```
    /// use vkgraph::Conv;
    /// # let g = vkgraph::Graph::new();
    /// # let net = vkgraph::nn::Module::new(&g);
    /// let y = net.at("stem").conv(g.full([1, 3, 32, 32], 0.0), 16, [3, 3], &Conv::new().padding([1]));
    /// assert_eq!(y.shape()[..], [1, 16, 32, 32]);
    /// ```
    #[track_caller]
    pub fn conv(
        &self,
        x: Tensor<'g>,
        outputs: usize,
        taps: impl AsRef<[usize]>,
        conv: &Conv,
    ) -> Tensor<'g> {
        self.graph().composite("conv", || {
            let shape =
                [&[outputs, per_group(x.channel_shape()?[0], conv)?], taps.as_ref()].concat();
            Ok(self.filtered(shape, outputs, |filters| x.conv(filters, conv)))
        })
    }

    /// `nn.ConvTranspose1d`, `2d` or `3d`, called like [`conv`](Self::conv).
    #[track_caller]
    pub fn conv_transpose(
        &self,
        x: Tensor<'g>,
        outputs: usize,
        taps: impl AsRef<[usize]>,
        conv: &Conv,
    ) -> Tensor<'g> {
        self.graph().composite("conv_transpose", || {
            let shape =
                [&[x.channel_shape()?[0], per_group(outputs, conv)?], taps.as_ref()].concat();
            Ok(self.filtered(shape, outputs, |filters| x.conv_transpose(filters, conv)))
        })
    }

    /// `nn.Embedding` with `rows` vectors: `I32` ids give `(ids..., width)`.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// # let net = vkgraph::nn::Module::new(&g);
    /// assert_eq!(net.at("words").embedding(g.arange(5), 1000, 64).shape()[..], [5, 64]);
    /// ```
    #[track_caller]
    pub fn embedding(&self, ids: Tensor<'g>, rows: usize, width: usize) -> Tensor<'g> {
        let vectors = self.graph().composite("embedding", || {
            Ok(self.parameter("weight", [rows, width], Init::Normal(1.0)).get_rows(ids))
        });
        ids.check_below("embedding", rows);
        vectors
    }

    /// `nn.LayerNorm` over the last axis.
    #[track_caller]
    pub fn layer_norm(&self, x: Tensor<'g>, eps: f32) -> Tensor<'g> {
        self.graph().composite("layer_norm", || {
            let width = [x.checked_shape()?.row_len()];
            Ok(self.biased(
                x.layer_norm(eps) * self.parameter("weight", width, ONES),
                &width,
                ZEROS,
            ))
        })
    }

    /// `nn.RMSNorm` over the last axis.
    #[track_caller]
    pub fn rms_norm(&self, x: Tensor<'g>, eps: f32) -> Tensor<'g> {
        self.graph().composite("rms_norm", || {
            Ok(x.rms_norm(eps) * self.parameter("weight", [x.checked_shape()?.row_len()], ONES))
        })
    }

    /// `nn.GroupNorm` of `(N, C, ...)`.
    #[track_caller]
    pub fn group_norm(&self, x: Tensor<'g>, groups: usize, eps: f32) -> Tensor<'g> {
        self.graph().composite("group_norm", || {
            let column = x.channel_shape()?;
            let [gain, bias] = self.gain_and_bias(column[0]).map(|it| it.reshape(&column));
            Ok(x.group_norm(groups, eps) * gain + bias)
        })
    }

    /// `nn.BatchNorm1d`, `2d` or `3d` of `(N, C, ...)`. PyTorch's defaults are 0.1 and 1e-5.
    ///
    /// In training it uses the batch's statistics, and each run moves `running_mean` and
    /// `running_var` towards them by `momentum`.
    #[track_caller]
    pub fn batch_norm(&self, x: Tensor<'g>, momentum: f32, eps: f32) -> Tensor<'g> {
        self.graph().composite("batch_norm", || {
            let channels = x.channel_shape()?[0];
            let [mean, variance] =
                [("running_mean", ZEROS), ("running_var", ONES)].map(|(name, init)| {
                    self.model_tensor(name, [channels].into(), Kind::Statistic(init))
                });
            let [gain, bias] = self.gain_and_bias(channels);
            Ok(match self.is_training && !self.is_frozen() {
                true => x.batch_norm_train(mean, variance, gain, bias, momentum, eps),
                false => x.batch_norm(mean, variance, gain, bias, eps),
            })
        })
    }

    /// `nn.MultiheadAttention` of `x (T, E)` over `context (S, E)`, or of batches `(N, T, E)` and
    /// `(N, S, E)`. For self-attention, pass `x` twice.
    ///
    /// A mask broadcasts to `(N, T, heads, S)`.
    ///
    /// ```
    /// use vkgraph::Attention;
    /// # let g = vkgraph::Graph::new();
    /// # let net = vkgraph::nn::Module::new(&g);
    /// let x = g.full([2, 5, 64], 0.0);
    /// let y = net.at("self_attn").attention(x, x, 8, Attention::new().causal());
    /// assert_eq!(y.shape()[..], [2, 5, 64]);
    /// ```
    #[track_caller]
    pub fn attention(
        &self,
        x: Tensor<'g>,
        context: Tensor<'g>,
        heads: usize,
        options: Attention<'g>,
    ) -> Tensor<'g> {
        self.graph().composite("attention", || {
            let (shape, other) = (x.checked_shape()?, context.checked_shape()?);
            let (width, rank) = (shape.row_len(), shape.len());
            require!(
                (2..=3).contains(&rank)
                    && other.len() == rank
                    && (rank == 2 || shape[0] == other[0]),
                "{shape} and {other} do not fit (T, E) and (S, E), or (N, T, E) and (N, S, E)"
            );
            require!(
                heads > 0 && width.is_multiple_of(heads),
                "{shape} does not divide into {heads} heads"
            );
            let samples = if rank == 3 { shape[0] } else { 1 };

            let xavier = Init::Uniform((1.5 / width as f32).sqrt());
            let weight = self.parameter("in_proj_weight", [3 * width, width], xavier);
            let bias = self.has_bias.then(|| self.parameter("in_proj_bias", [3 * width], ZEROS));
            let [queries, keys, values] = [(0, x), (1, context), (2, context)].map(|(part, x)| {
                let (rows, len) = (part * width..(part + 1) * width, x.extent(-2));
                let y = x.linear(weight.slice(0, rows.clone()));
                let y = bias.map_or(y, |bias| y + bias.slice(0, rows));
                y.reshape([samples, len, heads, width / heads])
            });
            let mixed = queries.attention(keys, values, options);

            let out = self.at("out_proj");
            let weight = out.parameter("weight", [width, width], Init::fan_in(width));
            Ok(out.biased(mixed.reshape(&shape).linear(weight), &[width], ZEROS))
        })
    }

    /// `nn.Dropout`: in training, zeroes each element with this probability and scales the others
    /// to make up for it. Its seed is state, which every run advances.
    #[track_caller]
    pub fn dropout(&self, x: Tensor<'g>, probability: f32) -> Tensor<'g> {
        self.graph().composite("dropout", || {
            require!((0.0..1.0).contains(&probability), "the probability is {probability}");
            if !self.is_training || probability == 0.0 {
                return Ok(x);
            }
            let info = TensorInfo::new(self.full_name("dropout_seed"), DType::I32, [4]);
            let seed = self.declare(info, Kind::Seed);
            let is_dropped = seed.rand_uniform(x.shape()).lt(probability);
            // The counter's high word, so that no two draws share a number.
            seed.assign(seed + self.graph().constant(&[0, 0, 0, 1], [4]));
            Ok(is_dropped.select(0.0, x * (1.0 - probability).recip()))
        })
    }

    /// Applies filters of this shape, and adds a bias to each of the `outputs` channels.
    fn filtered(
        &self,
        shape: Vec<usize>,
        outputs: usize,
        apply: impl FnOnce(Tensor<'g>) -> Tensor<'g>,
    ) -> Tensor<'g> {
        let init = Init::fan_in(Shape::from(&shape[1..]).elements());
        let along_outputs = [vec![outputs], vec![1; shape.len() - 2]].concat();
        self.biased(apply(self.parameter("weight", shape, init)), &along_outputs, init)
    }

    /// Adds `bias`, viewed in this shape, if the module has biases.
    fn biased(&self, y: Tensor<'g>, shape: &[usize], init: Init) -> Tensor<'g> {
        if self.has_bias { y + self.parameter("bias", [shape[0]], init).reshape(shape) } else { y }
    }

    fn gain_and_bias(&self, channels: usize) -> [Tensor<'g>; 2] {
        [("weight", ONES), ("bias", ZEROS)]
            .map(|(name, init)| self.parameter(name, [channels], init))
    }
}

fn per_group(channels: usize, conv: &Conv) -> Checked<usize> {
    let groups = conv.groups;
    require!(
        groups > 0 && channels.is_multiple_of(groups),
        "{channels} channels do not divide into {groups} groups"
    );
    Ok(channels / groups)
}
