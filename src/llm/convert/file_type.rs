//! Which type each tensor of a converted file gets.

use std::fmt;
use std::str::FromStr;

use super::model::Model;
use super::recipe::Recipe;
use crate::{DType, Error, Result};

/// The mix of tensor types in a file, under llama.cpp's name for it.
///
/// Norms, biases, routers, position tables and layers after the pooling are always `F32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(non_camel_case_types, reason = "the names that GGUF uses")]
#[non_exhaustive]
pub enum FileType {
    /// 32 bits a weight.
    F32,
    /// 16 bits a weight.
    #[default]
    F16,
    /// 16 bits a weight, with the range of `F32`.
    BF16,
    /// 8.5 bits a weight.
    Q8_0,
    /// 6.6 bits a weight.
    Q6_K,
    /// 5.5 bits for most weights, and `Q6_K` for the most sensitive.
    Q5_K_M,
    /// 4.5 bits for most weights, and `Q6_K` for the most sensitive.
    Q4_K_M,
    /// 4.5 bits with one scale a block, and `Q6_K` for the output matrix.
    Q4_0,
}

impl FileType {
    /// Every file type, the largest first.
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q8_0,
        Self::Q6_K,
        Self::Q5_K_M,
        Self::Q4_K_M,
        Self::Q4_0,
    ];

    /// The value of `general.file_type`, and the type of most matrices.
    fn facts(self) -> (u32, DType) {
        match self {
            Self::F32 => (0, DType::F32),
            Self::F16 => (1, DType::F16),
            Self::BF16 => (32, DType::BF16),
            Self::Q8_0 => (7, DType::Q8_0),
            Self::Q6_K => (18, DType::Q6_K),
            Self::Q5_K_M => (17, DType::Q5_K),
            Self::Q4_K_M => (15, DType::Q4_K),
            Self::Q4_0 => (2, DType::Q4_0),
        }
    }

    pub(super) fn gguf_id(self) -> u32 {
        self.facts().0
    }

    /// A projector is small and sensitive, so it is never quantized.
    pub(super) fn of_projector(self) -> Self {
        if self.facts().1.is_quantized() { Self::F16 } else { self }
    }

    pub(super) fn choose(self, tensor: &Recipe, model: &Model) -> DType {
        let name = tensor.name.trim_end_matches(".weight");
        let (layer, role) = match name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) {
            Some((layer, role)) => (layer.parse().unwrap_or(0), role),
            None => (0, name),
        };
        if tensor.shape.len() == 1
            || role.starts_with("cls")
            || name.starts_with("v.patch_embd")
            || name == "v.position_embd"
            || ["ffn_gate_inp", "ssm_conv1d", "position_embd", "token_types", "dense_2", "dense_3"]
                .contains(&role)
        {
            return DType::F32;
        }

        let is_mixed = matches!(self, Self::Q4_K_M | Self::Q5_K_M);
        let is_favoured = is_mixed && is_sensitive(layer, model.size("block_count"));
        let is_tied = || model.recipes.iter().all(|other| other.name != "output.weight");
        let makes_logits = role == "output" || role == "token_embd" && is_tied();
        // Beside eight full-sized experts, attention is small enough to keep more of.
        let is_mixtral = model.size("expert_count") == 8;
        let below_six_bits = is_mixed || self == Self::Q4_0;
        let wanted = match role {
            _ if makes_logits && below_six_bits => DType::Q6_K,
            "attn_k" | "attn_v" if is_mixtral && self.facts().1.is_quantized() => DType::Q8_0,
            "attn_output" if is_mixtral && is_mixed => DType::Q5_K,
            "attn_v" | "attn_qkv" | "ffn_down" | "ffn_down_exps" if is_favoured => DType::Q6_K,
            "attn_qkv" if is_mixed => DType::Q5_K,
            _ => self.facts().1,
        };
        fitting(wanted, tensor.shape.row_len())
    }
}

/// The first and the last eighth of the layers, and every third one between them.
fn is_sensitive(layer: usize, layers: usize) -> bool {
    !(layers / 8..7 * layers / 8).contains(&layer) || (layer - layers / 8) % 3 == 2
}

/// `dtype` or, if rows are not whole blocks of it, a type that is at least as exact.
fn fitting(dtype: DType, row_len: usize) -> DType {
    match dtype {
        _ if row_len.is_multiple_of(dtype.block_len()) => dtype,
        DType::Q4_K => fitting(DType::Q5_0, row_len),
        DType::Q5_K => fitting(DType::Q5_1, row_len),
        DType::Q6_K => fitting(DType::Q8_0, row_len),
        _ => DType::F16,
    }
}

impl fmt::Display for FileType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

impl FromStr for FileType {
    type Err = Error;

    /// Reads a file type's name in either case.
    fn from_str(name: &str) -> Result<Self> {
        let names: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
        let found = names.iter().position(|known| known.eq_ignore_ascii_case(name));
        found.map(|index| Self::ALL[index]).ok_or_else(|| {
            Error::Invalid(format!("{name:?} is not one of the file types {}", names.join(", ")))
        })
    }
}
