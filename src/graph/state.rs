//! Writing state, and reading again what a write has replaced.

use super::builder::{Caller, Graph, Tensor};
use super::checked::{Checked, require};
use super::ir::{NodeId, Operand, Role, ValueType};
use super::prim::Map;
use crate::dtype::{DType, Shape};

impl Graph {
    fn write(
        &self,
        destination: Operand,
        rows: Option<Operand>,
        values: Operand,
        shape: Shape,
        at: Caller,
    ) -> Checked<Operand> {
        require!(self.is_state(&destination), "only state and views of it can be written");
        if destination.dtype == DType::I64 {
            for (word, values) in destination.words().into_iter().zip(self.words_of(&values)) {
                self.write(word, rows.clone(), values, shape.clone(), at)?;
            }
            return Ok(destination);
        }
        // Nothing may read what the same dispatch overwrites.
        let detach =
            |x: Operand| if x.value == destination.value { self.copy(x, at) } else { Ok(x) };
        let map = Map::conversion(values.dtype, destination.dtype);
        let mut inputs = vec![(Role::Arg(0), detach(values)?.broadcast(&shape)?)];
        inputs.extend(rows.map(detach).transpose()?.map(|rows| (Role::Rows, rows)));
        inputs.push((Role::Destination, destination.clone()));
        if !inputs.iter().any(|(_, operand)| operand.layout.is_empty()) {
            self.add_as(map, inputs, ValueType { dtype: destination.dtype, shape }, at)?;
        }
        Ok(destination)
    }

    /// A handle for an operand of an earlier node, as the backward pass needs it. If that is a
    /// version of state that has been overwritten since, this is a copy which runs before the write.
    ///
    /// `storage` is the node whose memory holds the value.
    pub(super) fn as_it_was(&self, operand: &Operand, storage: NodeId) -> Tensor<'_> {
        self.build("gradients", |at| {
            let latest = self.builder.borrow().latest_write.get(&storage).copied();
            if latest.is_none_or(|write| write == operand.value.node) {
                return Ok(operand.clone());
            }
            let copy = self.copy(operand.with_layout(operand.layout.distinct()), at)?;
            let builder = &mut *self.builder.borrow_mut();
            builder.ir.edit(copy.value.node, |node| node.inputs[0].1.value = operand.value);
            builder.late_copies.push(copy.value.node);
            copy.broadcast(operand.shape())
        })
    }
}

impl Tensor<'_> {
    /// Overwrites this view of a state tensor with `values`, broadcast and converted.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let steps = g.state("steps", DType::I32, []);
    /// steps.assign(steps + 1);
    /// g.check().unwrap();
    /// ```
    #[track_caller]
    pub fn assign(self, values: Self) {
        let values =
            self.graph.composite_view("assign", || values.fit_to_write(self.stored_dtype()));
        let _ = self.graph.build("assign", |at| {
            self.graph.write(self.operand()?, None, self.graph.operand(values)?, self.shape(), at)
        });
    }

    /// Writes `values (n, inner...)` to the entries `ids (n)` of this view `(R, inner...)` of a
    /// state tensor, converting or quantizing them.
    ///
    /// A negative id writes nothing, which is how padding is skipped, and one past the end fails
    /// the run. Where an id repeats, the contents of that entry are unspecified.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let cache = g.state("cache", DType::F16, [1024, 64]);
    /// let (cells, keys) = (g.input("cells", DType::I32, [2]), g.input("keys", DType::F32, [2, 64]));
    /// cache.set_rows(cells, keys);
    /// g.check().unwrap();
    /// ```
    #[track_caller]
    pub fn set_rows(self, ids: Self, values: Self) {
        // The ids may be state that this write changes, so their check comes first.
        if let (true, Some(&entries)) = (ids.holds_ids(), self.shape().first()) {
            ids.check_below("set_rows", entries);
        }
        let (ids, values) = self.graph.composite_view("set_rows", || {
            Ok((ids.to_ids(), values.fit_to_write(self.stored_dtype())?))
        });
        let _ = self.graph.build("set_rows", |at| {
            let (table, ids) = (self.operand()?, self.graph.operand(ids)?.integers("the ids")?);
            let [count] = ids.extents("the ids")?;
            let least_rank = 1 + usize::from(table.dtype.is_quantized());
            require!(table.shape().len() >= least_rank, "{} has no rows", table.describe());
            let mut shape = table.shape().clone();
            shape.0[0] = count;
            self.graph.write(table, Some(ids), self.graph.operand(values)?, shape, at)
        });
    }

    /// Converts to or from `I64`, which a write of `dtype` cannot do itself. Only a cast may
    /// saturate `I64`.
    #[track_caller]
    pub(crate) fn fit_to_write(self, dtype: DType) -> Checked<Self> {
        match (self.stored_dtype(), dtype) {
            (DType::I64, DType::I32 | DType::U8) => {
                Err(format!("cannot write I64 values into {dtype}; cast them first"))
            }
            (DType::I64, _) | (_, DType::I64) if dtype.is_integer() => Ok(self.to(dtype)),
            (DType::I64, _) => Ok(self.to(DType::F32)),
            _ => Ok(self),
        }
    }
}
