//! Arithmetic on `I64`, built of `I32` ops on its low and high words. It wraps at 64 bits.

use super::builder::{Graph, Tensor};
use super::checked::Checked;
use super::func::Func;
use super::ir::{Role, ValueType};
use super::prim::Map;
use super::term::Term;
use crate::dtype::DType::{self, Bool, F32, I32, I64};

/// The low words and the high words.
type Words<'g> = [Tensor<'g>; 2];

const TWO_TO_THE_31: f32 = 2_147_483_648.0;
const TWO_TO_THE_32: f32 = 2.0 * TWO_TO_THE_31;
const TWO_TO_THE_63: f32 = TWO_TO_THE_31 * TWO_TO_THE_32;

impl Graph {
    /// An elementwise function of which some operand is `I64`.
    pub(super) fn apply_to_i64<'g>(
        &'g self,
        name: &'static str,
        func: Func,
        terms: &[Term<'g>],
    ) -> Checked<Tensor<'g>> {
        let converted = |term: Term<'g>, dtype| match term {
            Term::Tensor(tensor) if term.is_i64() => tensor.cast(dtype).into(),
            _ => term,
        };
        let values = &terms[usize::from(func == Func::Select)..];
        if let (Func::Select, Term::Tensor(condition)) = (func, terms[0])
            && terms[0].is_i64()
        {
            return Ok(condition.cast(Bool).select(values[0], values[1]));
        }
        let as_i64 = |term: &Term<'g>| match *term {
            Term::Tensor(tensor) => tensor.dtype().is_integer().then(|| tensor.to(I64)),
            Term::Int(number) => Some(self.constant(&[i64::from(number)], [])),
            Term::Float(_) => None,
        };
        let integers = func.on_ints().and_then(|_| values.iter().map(as_i64).collect());
        let Some::<Vec<_>>(integers) = integers else {
            let floats: Vec<_> = terms.iter().map(|&term| converted(term, F32)).collect();
            return Ok(self.apply(name, func, &floats));
        };

        let (x, y) = (integers[0], integers[integers.len() - 1]);
        let (a, b) = (x.words()?, y.words()?);
        let of_both = |func| self.apply(name, func, &[a[0], a[1], b[0], b[1]].map(Term::from));
        Ok(match (func, terms[0]) {
            (Func::Add, _) => join([a[0] + b[0], of_both(Func::WideSumHigh)]),
            (Func::Sub, _) => join([a[0] - b[0], of_both(Func::WideDifferenceHigh)]),
            (Func::Mul, _) => join([a[0] * b[0], of_both(Func::WideProductHigh)]),
            (Func::FloorDiv, _) => {
                join([Func::WideQuotientLow, Func::WideQuotientHigh].map(of_both))
            }
            (Func::Remainder, _) => y.select(x - x.floor_div(y) * y, 0),
            (Func::Fmod, _) => {
                let rest = x.remainder(y);
                (rest.cast(Bool) & (x.lt(0) ^ y.lt(0))).select(rest - y, rest)
            }
            (Func::Less, _) => of_both(Func::WideLess),
            (Func::LessEqual, _) => !y.lt(x),
            (Func::Equal, _) => a[0].equals(b[0]) & a[1].equals(b[1]),
            (Func::Select, Term::Tensor(condition)) => {
                join([0, 1].map(|word| condition.select(a[word], b[word])))
            }
            (Func::Min, _) => x.lt(y).select(x, y),
            (Func::Max, _) => x.lt(y).select(y, x),
            (Func::Neg, _) => self.apply(name, Func::Sub, &[0.into(), x.into()]),
            (Func::Abs, _) => a[1].lt(0).select(-x, x),
            (Func::Relu, _) => x.maximum(0),
            (Func::Floor | Func::RoundEven | Func::Detach, _) => x,
            _ => return Err("it does not take I64; cast to I32 or to a float type".to_owned()),
        })
    }
}

impl<'g> Tensor<'g> {
    fn words(self) -> Checked<Words<'g>> {
        Ok(self.graph.words_of(&self.operand()?).map(|word| self.graph.handle(word)))
    }

    /// A cast to or from `I64`, in as far as it needs that type. The result is `I64`, or else
    /// `I32` or `F32` for the caller to convert further.
    pub(super) fn cast_i64(self, dtype: DType) -> Checked<Self> {
        Ok(match (self.stored_dtype(), dtype) {
            (I64, I64) => self.contiguous(),
            (I64, _) if dtype.is_integer() => saturated(self.words()?),
            (I64, _) => nearest_float(self.words()?),
            _ if self.dtype().is_integer() => {
                let low = self.cast(I32);
                join([low, -low.lt(0)])
            }
            _ => join(truncated(self.to(F32))),
        })
    }

    pub(super) fn sum_i64(self, axis: isize) -> Checked<Self> {
        Ok(join(with_carries(self.words()?, axis).map(|word| word.sum(axis))))
    }

    pub(super) fn cumsum_i64(self, axis: isize) -> Checked<Self> {
        Ok(join(with_carries(self.words()?, axis).map(|word| word.cumsum(axis))))
    }

    pub(super) fn max_i64(self, axis: isize) -> Checked<Self> {
        let [low, high] = self.words()?;
        let top = high.max(axis);
        // Adding the least `I32` turns unsigned order into signed order, and back.
        let rest = high.equals(top).select(low + i32::MIN, i32::MIN).max(axis);
        Ok(join([rest + i32::MIN, top]))
    }
}

fn join([low, high]: Words<'_>) -> Tensor<'_> {
    low.graph.build("join_words", |at| low.graph.join_words([low.operand()?, high.operand()?], at))
}

/// Adds to each high word what its low word carries out of the running sum along `axis`. The two
/// can then be summed apart, in wrapping arithmetic.
fn with_carries([low, high]: Words<'_>, axis: isize) -> Words<'_> {
    let before = low.cumsum(axis) - low;
    [
        low,
        low.graph.apply(
            "sum",
            Func::WideSumHigh,
            &[before.into(), 0.into(), low.into(), high.into()],
        ),
    ]
}

fn saturated([low, high]: Words<'_>) -> Tensor<'_> {
    low.graph.build("cast", |at| {
        let inputs = low.graph.operands(&[(Role::Arg(0), low), (Role::Arg(1), high)])?;
        low.graph.add_as(Map::narrowing(), inputs, ValueType::new(I32, low.shape()), at)
    })
}

/// Rounds only once, in the sum of two parts of 24 bits. A number of more than 48 bits first drops
/// its lowest 16, and is made odd unless those are zeros, so that no false tie arises.
fn nearest_float([low, high]: Words<'_>) -> Tensor<'_> {
    let field =
        |word, first: u32, len: u32| Tensor::floor_div(word, 1 << first).remainder(1 << len);
    let is_short = high.clamp(-(1 << 15), (1 << 15) - 1).equals(high);
    let odd_bit = field(low, 0, 17).minimum(1);
    let shortened = field(high, 0, 8) * (1 << 16) + field(low, 17, 15) * 2 + odd_bit;
    let top = is_short.select(high * (1 << 8) + field(low, 24, 8), high.floor_div(1 << 8));
    let bottom = is_short.select(field(low, 0, 24), shortened);
    (top.to(F32) * (1 << 24) + bottom) * is_short.select(1.0, 65_536.0)
}

/// Rounds towards zero, with saturation and NaN to 0. Every step is exact.
fn truncated(x: Tensor<'_>) -> Words<'_> {
    let whole = x.clamp(-TWO_TO_THE_63, TWO_TO_THE_63).trunc();
    let high = (whole * TWO_TO_THE_32.recip()).trunc();
    let rest = whole - high * TWO_TO_THE_32;
    let low = rest - (rest.ge(TWO_TO_THE_31) - rest.lt(-TWO_TO_THE_31)) * TWO_TO_THE_32;
    [whole.equals(TWO_TO_THE_63).select(-1, low.cast(I32)), high.cast(I32) - rest.lt(0).cast(I32)]
}
