//! The fused and quantized operators that ONNX Runtime's tools write into models.

use super::activation::swish;
use super::conv::biased_conv;
use super::index::positions;
use super::matmul::{product, scaled};
use super::quantized::{centered_rows, dynamically_quantized, integer_product};
use super::rnn::{Cell, layer_with};
use super::{Op, op};
use crate::onnx::array::{Array, Type};
use crate::onnx::call::{Call, Outputs, axis, typed};
use crate::onnx::value::{Value, held_as};
use crate::onnx::{ensure, refuse};
use crate::{DType, Precision, Result, Tensor, f16};

pub(super) const OPS: &[Op] = &[
    op("com.microsoft.Gelu", 1, "", |c| c.one(c.floats(0)?.gelu_erf())),
    op("com.microsoft.BiasGelu", 2, "", |c| c.one(plus(c, c.floats(0)?, 1)?.gelu_erf())),
    op("com.microsoft.FastGelu", 2, "", |c| c.one(plus(c, c.floats(0)?, 1)?.gelu())),
    op("com.microsoft.QuickGelu", 1, "alpha=1.702", |c| c.one(swish(c)?)),
    op("com.microsoft.SkipLayerNormalization", 5, "epsilon=1e-12", |c| {
        let sum = plus(c, c.floats(0)? + c.input(1)?, 4)?;
        with_sum(c, plus(c, sum.layer_norm(c.float("epsilon")?) * c.input(2)?, 3)?, sum)
    }),
    op("com.microsoft.SkipSimplifiedLayerNormalization", 4, "epsilon=1e-12", |c| {
        let sum = plus(c, c.floats(0)? + c.input(1)?, 3)?;
        with_sum(c, sum.rms_norm(c.float("epsilon")?) * c.input(2)?, sum)
    }),
    op("com.microsoft.EmbedLayerNormalization", 9, "epsilon=1e-12 mask_index_type=1", embed),
    op(
        "com.microsoft.FusedMatMul",
        2,
        "alpha=1.0 transA=0 transB=0 transBatchA=0 transBatchB=0",
        |c| {
            if c.flag("transBatchA")? || c.flag("transBatchB")? {
                refuse!("a transposed batch");
            }
            let x = c.input(0)?;
            let x =
                if c.flag("transA")? && c.shape(0)?.len() > 1 { x.transpose(-1, -2) } else { x };
            c.one(scaled(product(c, x, 1, c.flag("transB")?)?, c.float("alpha")?))
        },
    )
    .refuses("`transBatchA`, `transBatchB`"),
    op(
        "com.microsoft.FusedConv",
        4,
        "auto_pad=NOTSET dilations:ints group=1 kernel_shape:ints pads:ints strides:ints \
         activation:text activation_params:floats",
        fused_conv,
    ),
    op("com.microsoft.DynamicQuantizeMatMul", 5, "", |c| {
        let [x, scale, zero] = dynamically_quantized(c)?;
        let sums = integer_product(c, x - zero, [1, 3])?.cast(DType::F32);
        c.one(plus(c, sums * (scale * c.floats(2)?), 4)?)
    }),
    op("com.microsoft.MatMulIntegerToFloat", 7, "", |c| {
        let sums = integer_product(c, centered_rows(c, 0, 4)?, [1, 5])?.cast(DType::F32);
        ensure!(c.shape(2)?.len() != 1 || c.shape(2)? == [1], "its first scale is a vector");
        typed(plus(c, sums * (c.floats(2)? * c.floats(3)?), 6)?, c.kind(2)?)
    }),
    op(
        "com.microsoft.DynamicQuantizeLSTM",
        12,
        "activations:texts clip:float direction=forward hidden_size:int input_forget=0",
        quantized_lstm,
    )
    .on_host(&[4]),
    op(
        "com.microsoft.MatMulNBits",
        6,
        "K:int N:int accuracy_level=0 bits=4 block_size:int",
        matmul_bits,
    )
    .on_host(&[1, 2, 3])
    .refuses("`g_idx`"),
    op(
        "com.microsoft.GatherBlockQuantized",
        4,
        "bits=4 block_size=128 gather_axis=0 quantize_axis=1",
        gather_blocks,
    )
    .refuses("other than rows of a matrix, in blocks along them"),
];

fn plus<'g>(c: &Call<'_, 'g>, x: Tensor<'g>, input: usize) -> Result<Tensor<'g>> {
    Ok(c.optional(input)?.map_or(x, |bias| x + bias))
}

/// The outputs of a norm of a sum. The two between them serve training.
fn with_sum<'g>(c: &Call<'_, 'g>, y: Tensor<'g>, sum: Tensor<'g>) -> Outputs<'g> {
    let mean = if c.op.contains("Simplified") { sum.mean(-1) * 0.0 } else { sum.mean(-1) };
    let spread = (((sum - mean) * (sum - mean)).mean(-1) + c.float("epsilon")?).rsqrt();
    Ok(vec![
        c.like(y)?,
        Value::traced(mean, Type::F32),
        Value::traced(spread, Type::F32),
        c.like(sum)?,
    ])
}

fn embed<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let ([batch, tokens], kind) = (c.dims(0)?, c.kind(2)?);
    let lookup =
        |table, ids| Ok(c.input(table)?.get_rows(positions(c, ids, c.dims::<2>(table)?[0])?));
    let (words, segments, places): (Result<_>, Result<_>, Result<_>) =
        (lookup(2, 0), lookup(4, 1), lookup(3, 8));
    let sum = words? + if c.has(8) { places? } else { c.input(3)?.slice(0, ..tokens) };
    let sum = if c.has(1) { sum + segments? } else { sum };
    let y = sum.layer_norm(c.float("epsilon")?) * c.input(5)? + c.input(6)?;
    let lens = c
        .optional(7)?
        .map_or(c.g.full([batch], 0.0), |mask| mask.equals(1).cast(DType::I32).sum(1).squeeze(1));
    Ok(vec![Value::traced(y, kind), Value::traced(lens, Type::I32), Value::traced(sum, kind)])
}

fn fused_conv<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let y = plus(c, biased_conv(c)?, 3)?;
    c.one(
        match (
            c.text("activation").unwrap_or_default(),
            c.float_list("activation_params").unwrap_or_default(),
        ) {
            ("", _) => y,
            ("Relu", _) => y.relu(),
            ("Tanh", _) => y.tanh(),
            ("Sigmoid", _) => y.sigmoid(),
            ("LeakyRelu", &[slope]) => y.leaky_relu(slope),
            ("Clip", &[low, high]) => y.clamp(low, high),
            ("HardSigmoid", &[alpha, beta]) => (y * alpha + beta).clamp(0.0, 1.0),
            (other, _) => refuse!("the activation {other:?}"),
        },
    )
}

/// The weights are decoded once, and the activations are not rounded.
fn quantized_lstm<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    layer_with(c, Cell::Lstm, |matrix, at| {
        let values = [c.value(1 + matrix)?, c.value(8 + 2 * matrix)?, c.value(9 + 2 * matrix)?];
        c.builder.packed(&format!("decoded gates {at}"), &values, |it| {
            let [weights, scale, zero] =
                [0, 1, 2].map(|part| it[part].slice(0, at..=at).squeeze(0));
            Cell::Lstm.reordered(((weights - zero).cast(DType::F32) * scale).transpose(0, 1))
        })
    })
}

fn bits(c: &Call<'_, '_>) -> Result<usize> {
    match c.int("bits")? {
        bits @ (2 | 4 | 8) => Ok(bits as usize),
        bits => refuse!("bits = {bits}"),
    }
}

/// A matrix of a few bits for each weight, with a scale and a zero point for each block of a row.
struct Blocks<'a> {
    rows: usize,
    len: usize,
    bits: usize,
    block_len: usize,
    quants: &'a [u8],
    scales: Vec<f64>,
    zeros: Vec<f64>,
}

fn field(bytes: &[u8], at: usize, bits: usize) -> u8 {
    (bytes[at * bits / 8] >> (at * bits % 8)) & (u8::MAX >> (8 - bits))
}

impl<'a> Blocks<'a> {
    fn new(c: &Call<'a, '_>) -> Result<Self> {
        let (rows, len, block_len, bits) =
            (c.count("N")?, c.count("K")?, c.count("block_size")?, bits(c)?);
        let (count, quants, scales) = (len.div_ceil(block_len), c.array(1)?, c.array(2)?.floats());
        let is_whole =
            quants.kind == Type::U8 && quants.len() * 8 == rows * count * block_len * bits;
        ensure!(
            is_whole && scales.len() == rows * count,
            "its weights do not suit N, K and block_size"
        );
        let zeros = match c.has(3).then(|| c.array(3)).transpose()? {
            None => vec![f64::from(1 << (bits - 1)); scales.len()],
            Some(zeros) if zeros.kind.is_float() => zeros.floats(),
            Some(zeros) => {
                let packed = zeros.bytes.chunks_exact((count * bits).div_ceil(8));
                packed.flat_map(|row| (0..count).map(|at| field(row, at, bits).into())).collect()
            }
        };
        ensure!(zeros.len() == scales.len(), "its zero points do not suit its scales");
        Ok(Self { rows, len, bits, block_len, quants: &quants.bytes, scales, zeros })
    }

    /// A weight less its zero point, and its scale.
    fn at(&self, row: usize, column: usize) -> (f64, f64) {
        let at = row * self.len.next_multiple_of(self.block_len) + column;
        let block = at / self.block_len;
        (f64::from(field(self.quants, at, self.bits)) - self.zeros[block], self.scales[block])
    }

    /// The GGUF type that holds the same integers, if there is one and its F16 scales will do.
    fn block_type(&self, may_round: bool) -> Option<DType> {
        let fits = |&scale: &f64| {
            let error = (f16::from_f64(scale).to_f64() - scale).abs();
            error == 0.0 || may_round && error <= scale.abs() / 2048.0
        };
        let holds = |half: f64| {
            let top = f64::from((1 << self.bits) - 1);
            self.zeros.iter().all(|&zero| zero.fract() == 0.0 && zero <= half && top - zero < half)
        };
        let dtype =
            [(DType::Q4_0, 8.0), (DType::Q8_0, 128.0)].into_iter().find(|it| holds(it.1))?.0;
        let is_aligned = self.len.is_multiple_of(32) && self.block_len.is_multiple_of(32);
        (is_aligned && self.scales.iter().all(fits)).then_some(dtype)
    }

    fn to_array(&self, kind: Type, may_round: bool) -> Array {
        let (shape, mut bytes) = ([self.rows, self.len], Vec::new());
        let Some(dtype) = self.block_type(may_round) else {
            for (row, column) in
                (0..self.rows).flat_map(|row| (0..self.len).map(move |it| (row, it)))
            {
                let (quant, scale) = self.at(row, column);
                bytes.extend(((quant * scale) as f32).to_le_bytes());
            }
            return Array::new(kind, DType::F32, shape, bytes);
        };
        for (row, start) in
            (0..self.rows).flat_map(|row| (0..self.len).step_by(32).map(move |it| (row, it)))
        {
            let quant = |i: usize| (self.at(row, start + i).0 as i8).cast_unsigned();
            bytes.extend(f16::from_f64(self.at(row, start).1).to_le_bytes());
            match dtype {
                DType::Q4_0 => bytes.extend(
                    (0..16).map(|i| quant(i).wrapping_add(8) | quant(16 + i).wrapping_add(8) << 4),
                ),
                _ => bytes.extend((0..32).map(quant)),
            }
        }
        Array::new(kind, dtype, shape, bytes)
    }
}

fn matmul_bits<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    if c.has(4) {
        refuse!("the input g_idx");
    }
    let arrays = Vec::from_iter((1..4).filter_map(|input| c.value(input).ok()?.array()));
    let name = format!("blocks {} {:?}", c.number, Vec::from_iter(arrays.iter().map(|it| it.id)));
    let may_round = c.builder.device.options().precision != Precision::Exact;
    let weight = c.builder.weight(name, || {
        let is_constant = arrays.iter().all(|array| array.is_constant);
        Ok(Array { is_constant, ..Blocks::new(c)?.to_array(Type::F32, may_round) })
    })?;
    c.one(plus(c, c.floats(0)?.linear(weight), 5)?)
}

fn gather_blocks<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let ([rows, _], size) = (c.dims(0)?, c.count("block_size")?);
    if (axis(c.int("gather_axis")?, 2)?, axis(c.int("quantize_axis")?, 2)?) != (0, 1) {
        refuse!("this choice of axes");
    }
    // Bytes hold several values each, and their zero point is in the middle unless it is given.
    let (ids, is_packed) = (positions(c, 1, rows)?, c.kind(0)? == Type::U8);
    let bits = if is_packed { bits(c)? } else { 8 };
    let lookup = |input: usize| -> Result<Tensor<'g>> {
        let found = held_as(c.builder.stored(c.value(input)?)?.get_rows(ids), DType::I32);
        let units =
            c.g.constant(&Vec::from_iter((0..8 / bits).map(|at| 1 << (at * bits))), [8 / bits]);
        Ok(if bits == 8 {
            found
        } else {
            found.unsqueeze(-1).floor_div(units).remainder(1 << bits).flatten(-2, -1)
        })
    };
    let quants = lookup(0)?;
    let blocks = c.g.arange(quants.extent(-1)).floor_div(size as i32);
    let centered = match c.has(3) {
        true => quants - lookup(3)?.take(-1, blocks),
        false => quants - if is_packed { 1 << (bits - 1) } else { 0 },
    };
    typed(centered.cast(DType::F32) * c.input(2)?.get_rows(ids).take(-1, blocks), c.kind(2)?)
}
