//! One op on several shapes and types, packed and as a strided view.

use std::sync::Arc;

use vkgraph::{DType, Tensor};

use super::dims;
use crate::case::{Case, Suite};
use crate::data::Fill;
use crate::scene::Scene;

/// The inputs of a sweep. Of their product, the quick set takes one case with the first shape, and
/// a different type and layout for each sweep.
#[derive(Clone, Copy)]
pub struct Sweep {
    pub shapes: &'static [&'static [usize]],
    pub types: &'static [DType],
    /// Sets the tolerance.
    pub finish: fn(&mut Case) -> &mut Case,
}

impl Sweep {
    pub fn add(
        self,
        suite: &mut Suite,
        op: &'static str,
        name: &str,
        build: impl for<'g> Fn(&'g Scene, Tensor<'g>) -> Tensor<'g> + Send + Sync + 'static,
    ) {
        let build = Arc::new(build);
        let layouts = |&dtype| [(dtype, false), (dtype, true)];
        let variants: Vec<(DType, bool)> = self.types.iter().flat_map(layouts).collect();
        let turn = op.bytes().chain(name.bytes()).map(usize::from).sum::<usize>() % variants.len();
        for (i, &shape) in self.shapes.iter().enumerate() {
            for (j, &(dtype, is_strided)) in variants.iter().enumerate() {
                let layout = if is_strided { "strided" } else { "packed" };
                let name = format!("{name} {dtype} {} {layout}", dims(shape));
                let build = Arc::clone(&build);
                let case = suite.case(op, name.trim_start(), move |s| {
                    let input = if is_strided { strided } else { packed };
                    s.output(build(s, input(s, dtype, shape)));
                });
                (self.finish)(case).quick_if(i == 0 && j == turn);
            }
        }
    }
}

fn packed<'g>(s: &'g Scene, dtype: DType, shape: &[usize]) -> Tensor<'g> {
    s.input(dtype, shape, Fill::Typical)
}

/// A view with its axes in reverse, at an odd offset, between elements that must not be read.
fn strided<'g>(s: &'g Scene, dtype: DType, shape: &[usize]) -> Tensor<'g> {
    let mut stored: Vec<usize> = shape.iter().rev().copied().collect();
    stored[shape.len() - 1] += 1;
    let len = shape[0] + 1;
    let whole = s.input(dtype, stored, Fill::Typical.with(f64::NAN, move |at| at % len == 0));
    whole.slice(-1, 1..).permute((0..shape.len()).rev().collect::<Vec<_>>())
}
