//! From a [`Split`] to a [`Graph`]: roots become values or state, and views become strides.

use std::cell::RefCell;
use std::cmp::Reverse;

use vkgraph::{
    DType, Error, Graph, Options, Precision, Result, Specialization, Tensor, TensorInfo,
};

use crate::ops::{self, Call};
use crate::require;
use crate::split::{Form, Root, Split, View};

/// The input that holds a split's variable integers.
pub const INTEGERS: &str = "integers";

/// Builds a split's graph. It has so many variable integers.
pub fn split(graph: &Graph, split: &Split, integers: usize) -> Result<()> {
    let values = vec![Value::default(); split.roots.len()].into();
    let translator = Translator { graph, split, values, integers };
    // ggml leaves an index out of range undefined, and a check would cost a read-back.
    graph.without_index_checks(|| {
        for (at, node) in split.nodes.iter().enumerate() {
            let built = Call::new(&translator, at).build();
            let cause = |error| format!("{}: {error}", node.operation.name);
            graph.check().and(built).map_err(|error| Error::Unsupported(cause(error)))?;
        }
        for root in split.roots.iter().filter(|root| root.form == Form::Stored) {
            let value = translator.whole(root.whole.root)?;
            translator.bound(root).reshape(value.shape()).assign(value);
        }
        graph.check()
    })
}

pub fn options(split: &Split, defaults: &Options) -> Options {
    let mut options = defaults.clone();
    if split.nodes.iter().any(ops::forbids_rounding) {
        options.precision = Precision::Exact;
    }
    // A step of one token keeps all its sizes once its keys are counted at run time.
    let mut masks = split.roots.iter().filter(|root| root.is_padded()).peekable();
    if masks.peek().is_some() && masks.all(|mask| mask.whole.shape[..3] == [1; 3]) {
        options.specialization = Specialization::Always;
    }
    options
}

/// How a program names and types a root that has memory.
pub fn binding(root: &Root) -> TensorInfo {
    let name = format!("tensor {}", root.whole.root);
    match (root.form, root.whole.matrix()) {
        (Form::Packed(_), Some(matrix)) => TensorInfo::new(name, matrix.dtype, matrix.shape),
        _ => {
            let dtype = storage(root.whole.dtype);
            TensorInfo::new(name, dtype, [root.bytes / dtype.block_bytes()])
        }
    }
}

/// The shapes of its weights tell a model's graphs from others, so inputs are state.
pub fn is_weight(root: &Root) -> bool {
    matches!(root.form, Form::Packed(_)) || root.is_weight && !root.is_written()
}

/// The type in which elements are moved: their own if graphs compute on it, and otherwise bytes.
pub fn storage(dtype: DType) -> DType {
    if dtype.is_float() || matches!(dtype, DType::I32 | DType::I64) { dtype } else { DType::U8 }
}

pub struct Translator<'g> {
    pub graph: &'g Graph,
    pub split: &'g Split,
    values: RefCell<Vec<Value<'g>>>,
    integers: usize,
}

/// What a computed root holds now: tensors of any shapes, one after another.
type Value<'g> = Vec<Tensor<'g>>;

/// A view, counted in elements of its storage type. One of bytes has a fifth axis, within a block.
pub struct Strided {
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    pub offset: usize,
}

impl Strided {
    pub fn of(view: &View) -> Result<Self> {
        let dtype = storage(view.dtype);
        let size = dtype.block_bytes();
        let is_aligned =
            view.strides.iter().chain([&view.offset]).all(|step| step.is_multiple_of(size));
        require!(is_aligned, "a view of {dtype} is not aligned to its elements");
        let (mut shape, mut strides) =
            (view.blocks().to_vec(), view.strides.map(|it| it / size).to_vec());
        if dtype != view.dtype {
            shape.push(view.dtype.block_bytes());
            strides.push(1);
        }
        Ok(Self { shape, strides, offset: view.offset / size })
    }

    fn apply<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        x.as_strided(&self.shape[..], &self.strides, self.offset)
    }
}

impl<'g> Translator<'g> {
    pub fn integers(&self, start: usize, count: usize) -> Tensor<'g> {
        self.graph.input(INTEGERS, DType::I32, [self.integers]).slice(0, start..start + count)
    }

    fn bound(&self, root: &Root) -> Tensor<'g> {
        let info = binding(root);
        if is_weight(root) {
            self.graph.weight(&info)
        } else {
            self.graph.state(&info.name, info.dtype, info.shape)
        }
    }

    /// A root in memory. The short rows of a padded one arrive end to end, and are spread out here.
    /// What follows each is undefined.
    fn padded(&self, root: &Root) -> Tensor<'g> {
        let (bound, [a, b, c, len]) = (self.bound(root), root.whole.shape);
        let (Form::Padded(variable), rows @ 2..) = (root.form, a * b * c) else { return bound };
        let starts = self.graph.arange(rows).unsqueeze(1) * self.integers(variable, 1);
        bound.get_rows(starts + self.graph.arange(len)).cast(root.whole.dtype)
    }

    fn joined(&self, parts: &[Tensor<'g>]) -> Tensor<'g> {
        let flat = || parts.iter().map(|part| part.flatten(0, -1)).collect::<Vec<_>>();
        if let [only] = parts { *only } else { self.graph.concat(&flat(), 0) }
    }

    /// A root's elements, in any shape.
    pub fn whole(&self, root: usize) -> Result<Tensor<'g>> {
        let (parts, root) = (&self.values.borrow()[root], &self.split.roots[root]);
        match &parts[..] {
            _ if !root.is_computed() => Ok(self.padded(root)),
            [] => Err(Error::Unsupported("a node is read before it is computed".to_owned())),
            parts => Ok(self.joined(parts)),
        }
    }

    /// A view's elements in their own type, in four axes.
    pub fn read(&self, view: &View) -> Result<Tensor<'g>> {
        let (root, dtype) = (&self.split.roots[view.root], view.dtype);
        if let (Form::Packed(_), 1..) = (root.form, view.elements()) {
            let elements = |bytes: usize| bytes / dtype.block_bytes() * dtype.block_len();
            let [a, b, c, _] = view.strides.map(elements);
            return Ok(self.bound(root).as_strided(
                view.shape,
                [a, b, c, 1],
                elements(view.offset),
            ));
        }
        let stored = self.read_storage(view)?;
        Ok(if storage(dtype) == dtype { stored } else { stored.from_blocks(dtype) })
    }

    /// The same in their storage type.
    pub fn read_storage(&self, view: &View) -> Result<Tensor<'g>> {
        let (root, dtype) = (&self.split.roots[view.root], storage(view.dtype));
        let [a, b, c, _] = view.shape;
        let shape = [a, b, c, view.row_bytes() / dtype.block_bytes()];
        if view.elements() == 0 {
            return Ok(self.graph.full(shape, 0.0).cast(dtype));
        }
        if let Form::Packed(_) = root.form {
            return Ok(self.read(view)?.to_blocks());
        }
        let mut strided = Strided::of(view)?;
        let end = view.end() / dtype.block_bytes();
        let mut start = 0;
        // A view within one part does not need them joined.
        let parts = self.values.borrow()[view.root].clone();
        let within = parts.into_iter().find_map(|part| {
            let range = start..start + part.shape().elements();
            start = range.end;
            (range.start <= strided.offset && end <= range.end).then_some((part, range.start))
        });
        let (value, start) = within.map_or_else(|| self.whole(view.root).map(|it| (it, 0)), Ok)?;
        strided.offset -= start;
        let is_all =
            view.is_contiguous() && value.shape().elements() == shape.iter().product::<usize>();
        Ok(if is_all && strided.offset == 0 { value } else { strided.apply(value) }.reshape(shape))
    }

    /// Gives a view new elements of its storage type, which are those of `parts` in turn.
    pub fn write(&self, view: &View, parts: &[Tensor<'g>]) -> Result<()> {
        let (root, strided) = (&self.split.roots[view.root], Strided::of(view)?);
        let count: usize = parts.iter().map(|part| part.shape().elements()).sum();
        require!(
            count == strided.shape.iter().product::<usize>(),
            "its result is not {:?}",
            view.shape
        );
        let is_all = root.is_computed() && view.covers(root);
        if is_all && view.is_contiguous() {
            self.values.borrow_mut()[view.root] = parts.to_vec();
            return Ok(());
        }
        let values = self.joined(parts).reshape(&strided.shape[..]);
        let new = if is_all {
            let mut order = Vec::from_iter(0..strided.shape.len());
            order.sort_by_key(|&axis| Reverse(strided.strides[axis]));
            values.permute(order)
        } else if root.is_computed() {
            self.whole(view.root)?.as_strided_scatter(values, &strided.strides, strided.offset)
        } else {
            strided.apply(self.bound(root)).assign(values);
            return Ok(());
        };
        self.values.borrow_mut()[view.root] = vec![new];
        Ok(())
    }
}
