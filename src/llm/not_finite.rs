//! Why a model gave results that are not finite.

use rayon::prelude::*;

use super::placement::Placement;
use crate::gguf::Gguf;
use crate::{DType, Error, TensorInfo};

/// It does not stop early, which lets the compiler use vector instructions.
pub(super) fn are_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & value.is_finite())
}

/// `is_finite_without_cache` is the outcome of a run with unrounded keys and values, if one was made.
pub(super) fn explain(placement: &Placement, is_finite_without_cache: Option<bool>) -> Error {
    let Placement { model, cache, state, .. } = placement;
    if is_finite_without_cache != Some(true) {
        for file in model.adapter.iter().map(|adapter| &adapter.file).chain([model.file()]) {
            if let Some(info) = file.tensors().iter().find(|info| is_damaged(file, info)) {
                let message = format!(
                    "tensor {:?} holds values that are not finite, and so do the results; the \
                     file is damaged, so download or convert it again",
                    info.name
                );
                return Error::format(file.path(), message);
            }
        }
    }
    let is_rounded = state.iter().any(|info| info.dtype != DType::F32);
    Error::NotFinite(if is_rounded && is_finite_without_cache != Some(false) {
        format!(
            "the results are not finite, because this model's keys or values overflow the {} KV \
             cache; use an F32 cache (`--cache-type f32`, or `SessionOptions::cache_type`)",
            cache.dtype
        )
    } else {
        "the results are not finite, because this model's activations overflow F32".to_owned()
    })
}

fn is_damaged(file: &Gguf, info: &TensorInfo) -> bool {
    let holds_damage = |blocks| info.dtype.decode(blocks).is_ok_and(|values| !are_finite(&values));
    let piece = info.dtype.bytes(info.dtype.block_len()) << 12;
    file.data(&info.name).is_ok_and(|bytes| bytes.par_chunks(piece).any(holds_damage))
}
