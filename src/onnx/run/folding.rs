//! Computes on the host the nodes that read only known values.

use std::collections::HashMap;

use crate::onnx::array::{Array, check_shape};
use crate::onnx::builder::{Builder, Uploaded};
use crate::onnx::call::Call;
use crate::onnx::node::Node;
use crate::onnx::ops::{Op, Translate};
use crate::onnx::value::{Place, Value};
use crate::{Device, Graph, Result};

/// A result that has more elements than this, and than its inputs, is left to the device.
const MAX_GROWN_ELEMENTS: usize = 1 << 24;

/// The results that follow from the file alone, by their node and the ids of its inputs. Keeping
/// them keeps their ids, and so a weight is prepared and uploaded once.
#[derive(Default)]
pub(super) struct Folded(HashMap<(usize, Vec<u64>), Vec<Array>>);

impl Folded {
    /// `None` if the device has to compute the node.
    pub fn fold(
        &mut self,
        host: &Device,
        (node, op, translate): (&Node, &Op, Translate),
        inputs: &[Option<Value<'_>>],
    ) -> Result<Option<Vec<Array>>> {
        let read = inputs.iter().enumerate().filter(|(at, _)| !op.unread.contains(at));
        let arrays = read.filter_map(|(_, value)| value.as_ref()).map(Value::array);
        let Some(arrays) = arrays.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let is_constant = op.unread.is_empty() && arrays.iter().all(|array| array.is_constant);
        let key = is_constant.then(|| (node.number, arrays.iter().map(|array| array.id).collect()));
        if let Some(results) = key.as_ref().and_then(|key| self.0.get(key)) {
            return Ok(Some(results.clone()));
        }

        let (g, none) = (Graph::new(), Uploaded::default());
        let builder = Builder::new(&g, [host; 2], &none);
        let detached = |value: &Value<'_>| {
            let place = value.array().cloned().map_or(Place::Opaque, Place::Known);
            Value { kind: value.kind, shape: value.shape.clone(), place }
        };
        let values = Vec::from_iter(inputs.iter().map(|value| value.as_ref().map(detached)));
        let outputs = translate(&Call { g: &g, builder: &builder, node, values: &values })?;
        g.check()?;
        outputs.iter().try_for_each(|output| check_shape(&output.shape))?;
        let limit = arrays.iter().map(|array| array.len()).sum::<usize>().max(MAX_GROWN_ELEMENTS);
        if outputs.iter().any(|output| output.shape.elements() > limit) {
            return Ok(None);
        }
        let mut results = builder.evaluate(&outputs)?;
        results.iter_mut().for_each(|array| array.is_constant = is_constant);
        self.0.extend(key.map(|key| (key, results.clone())));
        Ok(Some(results))
    }
}
