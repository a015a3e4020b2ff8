//! The types of tensors' elements.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

macro_rules! dtypes {
    ($($name:ident = $id:literal, $len:literal in $bytes:literal;)*) => {
        /// How a tensor's elements are stored.
        ///
        /// A quantized type packs consecutive elements of the last axis into blocks, exactly as
        /// GGUF does.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[allow(non_camel_case_types, reason = "the names that GGUF uses")]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("GGUF type ", $id, ": ", $len, " in ", $bytes, " bytes.")] $name,)*
            /// False or true, in one byte. It counts as 0 or 1 in arithmetic. GGUF has no such type.
            Bool,
            /// An unsigned byte. It counts as `I32` in arithmetic. GGUF has no such type.
            U8,
        }

        impl DType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$name,)* Self::Bool, Self::U8];

            /// The number of elements in a block: 1 unless the type is quantized.
            pub const fn block_len(self) -> usize {
                match self { $(Self::$name => $len,)* Self::Bool | Self::U8 => 1 }
            }

            /// The size of a block.
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$name => $bytes,)* Self::Bool | Self::U8 => 1 }
            }

            pub(crate) const fn gguf_id(self) -> Option<u32> {
                match self { $(Self::$name => Some($id),)* Self::Bool | Self::U8 => None }
            }
        }
    };
}

dtypes! {
    F32 = 0, 1 in 4;
    F16 = 1, 1 in 2;
    BF16 = 30, 1 in 2;
    F64 = 28, 1 in 8;
    I8 = 24, 1 in 1;
    I16 = 25, 1 in 2;
    I32 = 26, 1 in 4;
    I64 = 27, 1 in 8;
    Q1_0 = 41, 128 in 18;
    Q2_0 = 42, 64 in 18;
    Q4_0 = 2, 32 in 18;
    Q4_1 = 3, 32 in 20;
    Q5_0 = 6, 32 in 22;
    Q5_1 = 7, 32 in 24;
    Q8_0 = 8, 32 in 34;
    Q2_K = 10, 256 in 84;
    Q3_K = 11, 256 in 110;
    Q4_K = 12, 256 in 144;
    Q5_K = 13, 256 in 176;
    Q6_K = 14, 256 in 210;
    IQ1_S = 19, 256 in 50;
    IQ1_M = 29, 256 in 56;
    IQ2_XXS = 16, 256 in 66;
    IQ2_XS = 17, 256 in 74;
    IQ2_S = 22, 256 in 82;
    IQ3_XXS = 18, 256 in 98;
    IQ3_S = 21, 256 in 110;
    IQ4_NL = 20, 32 in 18;
    IQ4_XS = 23, 256 in 136;
    TQ1_0 = 34, 256 in 54;
    TQ2_0 = 35, 256 in 66;
    MXFP4 = 39, 32 in 17;
    NVFP4 = 40, 64 in 36;
}

impl DType {
    /// Whether elements are packed in blocks.
    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Whether this is `F32`, `F16` or `BF16`: a type that ops read and compute on as `f32`.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether a node can store its result in it.
    pub(crate) const fn is_writable(self) -> bool {
        use DType::{Bool, I32, IQ4_NL, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, U8};
        self.is_float()
            || matches!(self, I32 | U8 | Bool | Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | IQ4_NL)
    }

    /// Whether expressions read it as `i32`, or for `I64` as two of them.
    pub(crate) const fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::I64 | Self::U8 | Self::Bool)
    }

    /// The type in which expressions compute on its elements.
    pub(crate) const fn number_type(self) -> Self {
        if self.is_integer() { Self::I32 } else { Self::F32 }
    }

    /// Whether ops read it as `f32`, but do not compute in it.
    pub(crate) const fn is_encoded(self) -> bool {
        self.is_quantized() || matches!(self, Self::I8)
    }

    /// The size of `len` elements, which must be whole blocks.
    pub(crate) const fn bytes(self, len: usize) -> usize {
        len / self.block_len() * self.block_bytes()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Reads a type's name in either case.
    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|dtype| dtype.to_string().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| Error::Invalid(format!("{name:?} is not a tensor type")))
    }
}
