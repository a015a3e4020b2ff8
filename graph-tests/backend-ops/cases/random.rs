//! Random graphs with views, broadcasting, shared intermediates and state writes, under random
//! limits. They test the passes and the planner more than any kernel.
//!
//! Every op is continuous and keeps values near 1, so that rounding errors stay small.

use vkgraph::DType::{F32, I32};
use vkgraph::{Attention, Pairing, Rope, Shape, Tensor};

use crate::case::Suite;
use crate::data::{Fill, Rng};
use crate::ops::RANDOM;
use crate::scene::Scene;

const QUICK: usize = 12;
const FULL: usize = 300;
const EXTENTS: &[usize] = &[1, 2, 3, 4, 6, 8, 17];
/// With the smallest binding below, a row of any view still fits in one.
const MAX_ELEMENTS: usize = 2000;

pub fn add(suite: &mut Suite) {
    for seed in 0..FULL {
        let mut rng = Rng::new(&format!("limits {seed}"));
        let limits = [
            rng.pick(&["max_binding_bytes=16384", "max_binding_bytes=65536", ""]),
            rng.pick(&["max_workgroups=1", "max_workgroups=5", ""]),
            rng.pick(&["max_bindings=8", "max_bindings=11", ""]),
        ];
        let limits: Vec<&str> = limits.into_iter().filter(|limit| !limit.is_empty()).collect();
        let case = suite.case(RANDOM, format!("graph {seed}"), move |scene| {
            let rng = Rng::new(&format!("graph {seed}"));
            Builder { scene, rng, tensors: Vec::new(), state: Vec::new() }.build();
        });
        case.terms(1.0)
            .segments(rng.pick(&[1, 4, usize::MAX]), f64::INFINITY)
            .quick_if(seed < QUICK);
        if !limits.is_empty() {
            case.limits(&limits.join(","));
        }
    }
}

struct Builder<'g> {
    scene: &'g Scene,
    rng: Rng,
    /// Everything so far: any of it may be read again.
    tensors: Vec<Tensor<'g>>,
    state: Vec<Tensor<'g>>,
}

impl<'g> Builder<'g> {
    fn build(mut self) {
        let shape: Shape =
            (0..2 + self.rng.below(2)).map(|_| self.rng.pick(&EXTENTS[1..6])).collect();
        self.state = vec![self.scene.state(F32, &shape), self.scene.state(F32, &shape)];
        self.tensors = [&self.state[..], &[self.scene.floats(&shape)]].concat();
        for _ in 0..8 + self.rng.below(16) {
            let x = self.operand();
            let result = match self.rng.below(12) {
                0..=3 => self.elementwise(x),
                4 | 5 => self.view(x),
                6 | 7 => self.by_rows(x),
                8 => self.product(x),
                9 => self.rearrange(x),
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
        match self.rng.below(8) {
            0 => x.silu(),
            1 => x.tanh(),
            2 => 0.5 - x.abs(),
            3 => x.maximum(self.fitting(&x.shape())),
            4 => self.fitting(&x.shape()) - x,
            5 => x * self.fitting(&x.shape()).sigmoid(),
            6 => x * self.scene.weight_of(F32, [x.extent(-1)], Fill::uniform(0.5..1.5)),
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
        match self.rng.below(4) {
            0 => {
                let divisors: Vec<usize> = (1..=len).filter(|n| len.is_multiple_of(*n)).collect();
                let rows = self.rng.pick(&divisors);
                x.reshape([rows, len / rows])
            }
            1 => x.broadcast_to([&[2], &x.shape()[..]].concat()),
            _ => self.window(x),
        }
    }

    fn by_rows(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let len = x.extent(-1);
        match self.rng.below(7) {
            0 => x.mean(self.axis(x)),
            1 => x.max(self.axis(x)),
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
        let (scene, shape, len) = (self.scene, x.shape(), x.extent(-1));
        let rows = self.rng.pick(EXTENTS);
        let weight =
            |shape: &[usize]| scene.weight_of(F32, shape, Fill::bell((len as f64).powf(-0.5)));
        match (self.rng.below(4), &shape[..]) {
            (0, &[tokens, slots, _]) => {
                x.expert_linear(weight(&[3, rows, len]), scene.ints([tokens, slots], Fill::ids(4)))
            }
            (1, &[_, _, _]) => x.attention(x.tanh(), x, Attention::new()),
            (2, _) => x.linear(weight(&[rows, len])).sigmoid() * x.linear(weight(&[rows, len])),
            _ => x.linear(weight(&[rows, len])),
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
        window
    }
}
