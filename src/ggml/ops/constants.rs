//! The values of ops' parameters, which ggml cannot be asked for by name.

macro_rules! constants {
    ($($name:ident = $value:literal,)*) => {
        $(pub const $name: i32 = $value;)*

        /// For the comparison with the headers, where each name starts with `GGML_`.
        #[cfg(test)]
        pub const ALL: &[(&str, i32)] = &[$((stringify!($name), $name),)*];
    };
}

constants! {
    HINT_SRC0_IS_HADAMARD = 1,
    OP_POOL_MAX = 0,
    OP_POOL_AVG = 1,
    PREC_F32 = 10,
    PREC_BF16 = 15,
    PREC_F16 = 20,
    ROPE_TYPE_NORMAL = 0,
    ROPE_TYPE_NEOX = 2,
    ROPE_TYPE_MROPE = 8,
    ROPE_TYPE_VISION = 24,
    ROPE_TYPE_IMROPE = 40,
    SCALE_MODE_NEAREST = 0,
    SCALE_MODE_BILINEAR = 1,
    SCALE_MODE_BICUBIC = 2,
    SCALE_FLAG_ALIGN_CORNERS = 256,
    SCALE_FLAG_ANTIALIAS = 512,
    SORT_ORDER_DESC = 1,
    TRI_TYPE_UPPER_DIAG = 0,
    TRI_TYPE_UPPER = 1,
    TRI_TYPE_LOWER_DIAG = 2,
    TRI_TYPE_LOWER = 3,
}
