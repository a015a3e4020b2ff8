//! Random graphs with views, broadcasting, shared intermediates and state writes, under random
//! limits. They test the passes and the planner more than any kernel.
//!
//! Every op is continuous and keeps values near 1, so that rounding errors stay small.

use vkgraph::DType::{F32, I32};
use vkgraph::{Attention, Conv, Pairing, Recurrence, Rope, Shape, Tensor};

use crate::case::Suite;
use crate::data::{Fill, Rng};
use crate::ops::RANDOM;
use crate::scene::Scene;

const QUICK: usize = 12;
const FULL: usize = 300;
const EXTENTS: &[usize] = &[1, 2, 3, 4, 6, 8, 17];
const MAX_ELEMENTS: usize = 2000;
/// The least that a device may bind. Most graphs then have tensors that must be split.
const TIGHT: &str = "max_binding_bytes=1024";
/// What always fits in that, for the pieces that no op can split.
const TIGHT_ELEMENTS: usize = 96;

pub fn add(suite: &mut Suite) {
    for seed in 0..FULL {
        let mut rng = Rng::new(&format!("limits {seed}"));
        let limits = [
            rng.pick(&[TIGHT, TIGHT, "max_binding_bytes=65536", ""]),
            rng.pick(&["max_buffer_bytes=32768", "", ""]),
            rng.pick(&["max_workgroups=1", "max_workgroups=5", ""]),
            rng.pick(&["max_bindings=8", "max_bindings=11", ""]),
            rng.pick(&["max_workgroup_size=128", ""]),
            rng.pick(&["max_shared_bytes=16384", ""]),
            rng.pick(&["no_subgroups", "no_f16", "no_coopmat", "no_int_dot", "", ""]),
        ];
        let is_tight = limits.contains(&TIGHT);
        let limits: Vec<&str> = limits.into_iter().filter(|limit| !limit.is_empty()).collect();
        let case = suite.case(RANDOM, format!("graph {seed}"), move |scene| {
            let rng = Rng::new(&format!("graph {seed}"));
            Builder { scene, rng, is_tight, tensors: Vec::new(), state: Vec::new() }.build();
        });
        case.terms(1.0)
            .segments(rng.pick(&[1, 4, usize::MAX]), rng.pick(&[1e-4, f64::INFINITY]))
            .quick_if(seed < QUICK);
        if !limits.is_empty() {
            case.limits(&limits.join(","));
        }
    }
}

struct Builder<'g> {
    scene: &'g Scene,
    rng: Rng,
    is_tight: bool,
    /// Everything so far: any of it may be read again.
    tensors: Vec<Tensor<'g>>,
    state: Vec<Tensor<'g>>,
}

impl<'g> Builder<'g> {
    fn build(mut self) {
        let (rank, extents) = match self.is_tight {
            true => (3, &[6, 8, 9][..]),
            false => (2 + self.rng.below(2), &EXTENTS[1..6]),
        };
        let shape: Shape = (0..rank).map(|_| self.rng.pick(extents)).collect();
        self.state = vec![self.scene.state(F32, &shape), self.scene.state(F32, &shape)];
        self.tensors = [&self.state[..], &[self.scene.floats(&shape)]].concat();
        for _ in 0..8 + self.rng.below(16) {
            let x = self.operand();
            let result = match self.rng.below(14) {
                0..=3 => self.elementwise(x),
                4 | 5 => self.view(x),
                6 | 7 => self.by_rows(x),
                8 => self.product(x),
                9 => self.rearrange(x),
                10 | 11 => self.mix_along(x),
                _ => self.write(x),
            };
            if result.shape().elements() <= MAX_ELEMENTS && result.shape().len() <= 4 {
                self.tensors.push(result);
                if self.rng.one_in(6) {
                    self.scene.output(result);
                }
            }
        }
        self.tensors.iter().rev().take(2).for_each(|&x| self.scene.output(x));
    }

    /// Mostly the latest tensor, which makes the chains that fusion looks for.
    fn operand(&mut self) -> Tensor<'g> {
        if self.rng.one_in(3) {
            self.rng.pick(&self.tensors)
        } else {
            self.tensors[self.tensors.len() - 1]
        }
    }

    fn axis(&mut self, x: Tensor<'g>) -> isize {
        self.rng.below(x.shape().len()) as isize
    }

    /// The same with rows that fit a binding: under tight limits, short and packed ones.
    fn with_short_rows(&self, x: Tensor<'g>) -> Tensor<'g> {
        if self.is_tight { x.slice(-1, ..x.extent(-1).min(TIGHT_ELEMENTS)).contiguous() } else { x }
    }

    /// Something that broadcasts to `shape`: a window of an earlier tensor if one is large enough.
    fn fitting(&mut self, shape: &Shape) -> Tensor<'g> {
        let shape: Shape =
            shape.iter().map(|&len| if self.rng.one_in(5) { 1 } else { len }).collect();
        let len = shape.elements();
        let earlier = self.rng.pick(&self.tensors);
        match earlier.shape().elements().checked_sub(len) {
            Some(0) => earlier.reshape(shape),
            Some(spare) => {
                let start = self.rng.below(spare + 1);
                earlier.reshape([len + spare]).slice(0, start..start + len).reshape(shape)
            }
            None => self.scene.floats(shape),
        }
    }

    fn elementwise(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        match self.rng.below(10) {
            0 => x.silu(),
            1 => x.tanh(),
            2 => 0.5 - x.abs(),
            3 => x.maximum(self.fitting(&x.shape())),
            4 => self.fitting(&x.shape()) - x,
            5 => x * self.fitting(&x.shape()).sigmoid(),
            6 => x * self.scene.weight_of(F32, [x.extent(-1)], Fill::uniform(0.5..1.5)),
            7 => x.erf() - self.fitting(&x.shape()).relu(),
            8 => {
                let seed = self.scene.ints([4], Fill::ids(1000));
                x + seed.rand_uniform([if x.extent(-1) > TIGHT_ELEMENTS {
                    1
                } else {
                    x.extent(-1)
                }])
            }
            _ => x + self.fitting(&x.shape()),
        }
    }

    fn window(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let axis = self.axis(x);
        if self.rng.one_in(2) {
            return x.transpose(axis, self.axis(x));
        }
        let start = self.rng.below(x.extent(axis).div_ceil(2));
        x.slice_by(axis, start.., 1 + self.rng.below(2))
    }

    fn view(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let len = x.shape().elements();
        match self.rng.below(5) {
            0 => {
                let divisors: Vec<usize> = (1..=len).filter(|n| len.is_multiple_of(*n)).collect();
                let rows = self.rng.pick(&divisors);
                x.reshape([rows, len / rows])
            }
            1 => x.broadcast_to([&[2], &x.shape()[..]].concat()),
            2 => {
                let axis = self.axis(x);
                x.windows(axis, x.extent(axis).min(3), 1 + self.rng.below(2), 1)
            }
            _ => self.window(x),
        }
    }

    fn by_rows(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let x = self.with_short_rows(x);
        let (len, axis) = (x.extent(-1), if self.is_tight { -1 } else { self.axis(x) });
        match self.rng.below(11) {
            8 => x - x.mean(axis),
            9 => (x - x.max(-1)).exp(),
            0 => x.mean(axis),
            1 => x.max(axis),
            6 => x.cumsum(axis) / x.extent(axis) as f32,
            7 => x.take_along_rows(x.argsort()),
            2 => x.softmax(),
            3 => x.layer_norm(0.5),
            4 => x.top_k(1 + self.rng.below(len.min(8))).0,
            5 if x.shape().len() == 3 && len >= 2 => {
                let rope =
                    Rope::new(self.rng.pick(&[Pairing::Adjacent, Pairing::Halves]), len, 100.0);
                x.rope(self.scene.ints([x.extent(0)], Fill::ids(50)), &rope)
            }
            _ => x.rms_norm(0.5),
        }
    }

    fn product(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let x = self.with_short_rows(x);
        let (scene, shape, len) = (self.scene, x.shape(), x.extent(-1));
        let rows = self.rng.pick(EXTENTS);
        let weight =
            |shape: &[usize]| scene.weight_of(F32, shape, Fill::bell((len as f64).powf(-0.5)));
        match (self.rng.below(4), &shape[..]) {
            (0, &[tokens, slots, _]) => {
                x.expert_linear(weight(&[3, rows, len]), scene.ints([tokens, slots], Fill::ids(4)))
            }
            (1, &[.., _, _, _]) => {
                let options = self.rng.pick(&[Attention::new(), Attention::new().causal()]);
                x.attention(x.tanh(), x, options)
            }
            (2, _) => x.linear(weight(&[rows, len])).sigmoid() * x.linear(weight(&[rows, len])),
            _ => x.linear(weight(&[rows, len])),
        }
    }

    /// Ops in which an element depends on its neighbours along an axis.
    fn mix_along(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let (scene, x) = (self.scene, self.with_short_rows(x));
        let len = x.extent(-1);
        let rows = x.shape().elements() / len;
        // No tight binding holds the matrices of the first two.
        match self.rng.below(4).max(if self.is_tight || len > 17 { 2 } else { 0 }) {
            0 => {
                let x = x.reshape([1, rows, 1, len]).tanh();
                let start = Recurrence::new(scene.floats([1, 1, len, len]));
                let scale = (len as f32).recip();
                let (results, state) = x.gated_linear_attn(x, x, x.sigmoid(), scale, start);
                self.tensors.push(state.tanh());
                results
            }
            1 => {
                let diagonal = Fill::each(move |i, rng| {
                    rng.bell() * 0.2 / len as f64 + f64::from(i % (len + 1) == 0)
                });
                scene.weight_of(F32, [len, len], diagonal).solve_tri(x.reshape([len, rows]))
            }
            2 => {
                let channels = self.rng.pick(&[1, x.extent(0).min(rows)]);
                let deviation = (3.0 * channels as f64).powf(-0.5);
                let filters = scene.weight_of(F32, [2, channels, 3], Fill::bell(deviation));
                let conv = Conv::new().padding([1]).stride([1 + self.rng.below(2)]);
                x.reshape([rows / channels, channels, len]).conv(filters, &conv)
            }
            _ => {
                let count = if self.is_tight { rows.min(TIGHT_ELEMENTS / len) } else { rows };
                let entries = x.reshape([rows, len]).slice(0, ..count);
                entries.index_add(scene.ints([count], Fill::ids(count + 1)), count)
            }
        }
    }

    fn rearrange(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        if self.rng.one_in(2) {
            let other = self.fitting(&x.shape()).broadcast_to(x.shape());
            return self.scene.graph.concat(&[other, x], self.axis(x));
        }
        x.get_rows(self.scene.input(I32, [self.rng.pick(EXTENTS)], Fill::ids(x.extent(0) + 1)))
    }

    /// Returns the window that was written, so that later ops read the new contents.
    fn write(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let state = self.rng.pick(&self.state);
        let window = if self.rng.one_in(3) { state } else { self.window(state) };
        let mut shape = window.shape().to_vec();
        let entries = shape[0];
        let ids = self.rng.one_in(2).then(|| {
            shape[0] = 1 + self.rng.below(entries);
            self.scene.ints([shape[0]], Fill::distinct_ids(shape[0], entries + 1))
        });
        let shape = Shape::from(shape);
        let fits = x.shape().elements() == shape.elements();
        let values = if fits { x.reshape(shape) } else { self.fitting(&shape) };
        match ids {
            Some(ids) => window.set_rows(ids, values),
            None => window.assign(values),
        }
        if self.rng.one_in(3) {
            let (next, earlier) = (self.rng.pick(&self.state), self.rng.pick(&self.state));
            state.assign(state * 0.5);
            next.assign(next.tanh() - earlier);
        }
        window
    }
}
