//! Elementwise ops and casts.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::builder::{Graph, Tensor};
use super::expr::{Expr, Reads, Real, Step};
use super::func::Func;
use super::ir::{Role, ValueType};
use super::prim::Map;
use super::term::{IntoTensor, Term, result_type};
use crate::dtype::{DType, Shape};

impl Graph {
    #[track_caller]
    pub(super) fn apply<'g>(
        &'g self,
        name: &'static str,
        func: Func,
        terms: &[Term<'g>],
    ) -> Tensor<'g> {
        if terms.iter().any(|term| term.is_i64()) {
            return self.composite(name, || self.apply_to_i64(name, func, terms));
        }
        self.build(name, |at| {
            let dtype = result_type(func, terms);
            let on_ints = dtype.is_integer();
            let mut expr = Expr::default();
            let tensors = terms.iter().filter(|term| matches!(term, Term::Tensor(_)));
            let (mut inputs, mut args) = (Vec::with_capacity(tensors.count()), Reads::default());
            for term in terms {
                args.push(match *term {
                    Term::Int(value) if on_ints => expr.push(Step::Int(value)),
                    Term::Int(value) => expr.push(Step::Float(Real::new(value as f32))),
                    Term::Float(value) => expr.push(Step::Float(Real::new(value))),
                    Term::Tensor(tensor) => {
                        let (number, operand) = (inputs.len() as u8, self.operand(tensor)?);
                        let needs_cast = operand.dtype.is_integer() && !on_ints;
                        inputs.push((Role::Arg(number), operand));
                        let arg = expr.push(Step::Arg(number));
                        if needs_cast { expr.push(Step::Cast(DType::F32, arg)) } else { arg }
                    }
                });
            }
            expr.push(Step::Apply(func, args));

            let shape = inputs.iter().try_fold(Shape::default(), |shape, (_, operand)| {
                let other = operand.shape();
                shape
                    .broadcast(other)
                    .ok_or_else(|| format!("{shape} and {other} do not broadcast"))
            })?;
            for (_, operand) in inputs.iter_mut().filter(|(_, it)| *it.shape() != shape) {
                *operand = operand.broadcast(&shape)?;
            }
            self.add_as(Map(expr), inputs, ValueType { dtype, shape }, at)
        })
    }

    /// An `F32` tensor with `value` everywhere.
    #[track_caller]
    pub fn full(&self, shape: impl Into<Shape>, value: f32) -> Tensor<'_> {
        self.build("full", |at| {
            let fill = Map(Expr::fill(DType::F32, value));
            self.add_as(fill, Vec::new(), ValueType::new(DType::F32, shape), at)
        })
    }
}

macro_rules! unary_methods {
    ($($(#[$doc:meta])* $method:ident => $func:ident;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(self) -> Self {
            self.graph.apply(stringify!($method), Func::$func, &[self.into()])
        }
    )*};
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $method:ident($x:ident, $y:ident) => $func:ident($a:ident, $b:ident);)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(self, $y: impl IntoTensor<'g>) -> Self {
            let $x = self;
            self.graph.apply(stringify!($method), Func::$func, &[$a.into(), $b.into()])
        }
    )*};
}

impl<'g> Tensor<'g> {
    unary_methods! {
        /// The absolute value.
        abs => Abs;
        /// Rounds towards negative infinity.
        floor => Floor;
        /// Rounds to the nearest integer, and halves to the even one, as PyTorch does. A
        /// gradient passes straight through.
        round_even => RoundEven;
        /// The same values, through which no gradient flows.
        detach => Detach;
        /// `max(x, 0)`.
        relu => Relu;
        /// The square root.
        sqrt => Sqrt;
        /// `1 / sqrt(x)`.
        rsqrt => Rsqrt;
        /// `e` to the power of `x`.
        exp => Exp;
        /// `exp(x) - 1`, precise near 0.
        expm1 => Expm1;
        /// The error function.
        erf => Erf;
        /// The natural logarithm.
        log => Log;
        /// The sine of an angle in radians.
        sin => Sin;
        /// The cosine of an angle in radians.
        cos => Cos;
        /// The hyperbolic tangent.
        tanh => Tanh;
        /// `1 / (1 + exp(-x))`.
        sigmoid => Sigmoid;
        /// `x * sigmoid(x)`.
        silu => Silu;
        /// GELU in its tanh form, as in ggml.
        gelu => Gelu;
        /// GELU in its exact form, PyTorch's default.
        gelu_erf => GeluErf;
        /// `log(1 + exp(x))`, and `x` itself above 20.
        softplus => Softplus;
    }

    binary_methods! {
        /// The quotient, rounded down. For integers it is exact, and 0 where `other` is 0.
        floor_div(x, other) => FloorDiv(x, other);
        /// What [`floor_div`](Self::floor_div) leaves, which has the sign of `other`, as in Python
        /// and PyTorch. Where `other` is 0 it is NaN, and 0 for integers.
        ///
        /// ```
        /// # let g = vkgraph::Graph::new();
        /// assert_eq!(g.constant(&[7, -7], [2]).remainder(3).evaluate::<i32>()?, [1, 2]);
        /// # Ok::<(), vkgraph::Error>(())
        /// ```
        remainder(x, other) => Remainder(x, other);
        /// Like [`remainder`](Self::remainder), with the sign of `self`, as `%` has in Rust. It is
        /// exact however large the quotient is.
        ///
        /// ```
        /// # let g = vkgraph::Graph::new();
        /// assert_eq!(g.constant(&[7.5_f32, -7.5], [2]).fmod(3).evaluate::<f32>()?, [1.5, -1.5]);
        /// # Ok::<(), vkgraph::Error>(())
        /// ```
        fmod(x, other) => Fmod(x, other);
        /// The angle of the point `(other, self)`, from `-π` to `π`.
        atan2(x, other) => Atan2(x, other);
        /// The smaller of the two, or NaN if either is.
        minimum(x, other) => Min(x, other);
        /// The larger of the two, or NaN if either is.
        maximum(x, other) => Max(x, other);
        /// `Bool`: whether `self < other`.
        lt(x, other) => Less(x, other);
        /// `Bool`: whether `self <= other`.
        le(x, other) => LessEqual(x, other);
        /// `Bool`: whether `self > other`.
        gt(x, other) => Less(other, x);
        /// `Bool`: whether `self >= other`.
        ge(x, other) => LessEqual(other, x);
        /// `Bool`: whether the two are equal.
        equals(x, other) => Equal(x, other);
    }

    /// Raises to a power, as C's `powf` does: a negative base needs a whole exponent, and
    /// anything to the power of 0 is 1.
    ///
    /// Powers of `I32` by `I32` are `I32`, and wrap. A negative exponent then gives 0 unless the
    /// base is 1 or -1. Integer powers of `I64` are a building error.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.constant(&[-2.0_f32, 0.5], [2]).pow(3).evaluate::<f32>()?, [-8.0, 0.125]);
    /// assert_eq!(g.full([], 4.0).pow(g.arange(3) * 0.5).evaluate::<f32>()?, [1.0, 2.0, 4.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn pow(self, exponent: impl IntoTensor<'g>) -> Self {
        match exponent.into() {
            // The commonest power, at a fraction of the work.
            Term::Int(2) | Term::Float(2.0) if self.dtype().is_float() => self * self,
            exponent => self.graph.apply("pow", Func::Pow, &[self.into(), exponent]),
        }
    }

    /// `then` where this tensor is not 0, else `otherwise`. The other value has no effect, even
    /// if it is infinite or NaN.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.input("x", DType::F32, [2, 3, 4]);
    /// let leaky = x.gt(0.0).select(x, x * 0.01);
    /// assert_eq!(leaky.shape()[..], [2, 3, 4]);
    /// ```
    #[track_caller]
    pub fn select(self, then: impl IntoTensor<'g>, otherwise: impl IntoTensor<'g>) -> Self {
        let terms = [self.into(), then.into(), otherwise.into()];
        if result_type(Func::Select, &terms).is_integer() && !self.stored_dtype().is_integer() {
            let is_zero = self.equals(0).cast(DType::I32);
            return self.graph.apply("select", Func::Select, &[is_zero.into(), terms[2], terms[1]]);
        }
        self.graph.apply("select", Func::Select, &terms)
    }

    /// Converts to another type. Quantized tensors are decoded.
    ///
    /// | To | Rule |
    /// |---|---|
    /// | a float type | rounds to nearest. Integers go through `F32` |
    /// | `I32`, `I64`, `U8` | rounds towards zero and saturates. NaN becomes 0 |
    /// | `Bool` | true for all but 0 |
    /// | `Q4_0`, `Q4_1`, `Q5_0`, `Q5_1`, `Q8_0`, `IQ4_NL` | quantizes, as caches do |
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.constant(&[-1.5_f32, 7.9, 5e9], [3]);
    /// assert_eq!(x.cast(DType::U8).evaluate::<u8>()?, [0, 7, 255]);
    /// assert_eq!((x.cast(DType::I64) + 1).evaluate::<i64>()?, [0, 8, 5_000_000_001]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        if dtype == DType::Bool {
            return self.graph.composite("cast", || Ok(!self.equals(0)));
        }
        if [self.stored_dtype(), dtype].contains(&DType::I64) {
            return self.graph.composite("cast", || Ok(self.cast_i64(dtype)?.to(dtype)));
        }
        self.graph.build("cast", |at| {
            let numbers = self.graph.converted(self.operand()?, dtype, at)?;
            self.graph.builder.borrow_mut().booleans.remove(&numbers.value);
            Ok(numbers)
        })
    }

    /// The tensor held in this type, which it may be already. `Bool` stays `Bool`, except in `I64`
    /// and `U8`.
    #[track_caller]
    pub(crate) fn to(self, dtype: DType) -> Self {
        match (self.stored_dtype(), dtype) {
            (from, to) if from == to => self,
            (DType::I64, _) | (_, DType::I64 | DType::U8) => self.cast(dtype),
            _ => self.graph.build("cast", |at| self.graph.converted(self.operand()?, dtype, at)),
        }
    }

    /// `I64` and `U8` as the `I32` that kernels take for ids. Saturation keeps an id that is out of
    /// range so. Any other tensor stays as it is.
    #[track_caller]
    pub(crate) fn to_ids(self) -> Self {
        if self.holds_ids() { self.to(DType::I32) } else { self }
    }

    /// Whether lookups take its type for ids.
    pub(crate) fn holds_ids(self) -> bool {
        matches!(self.stored_dtype(), DType::I32 | DType::I64 | DType::U8)
    }
}

macro_rules! operators {
    ($($operator:ident::$method:ident),*) => {$(
        impl<'g, T: IntoTensor<'g>> $operator<T> for Tensor<'g> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: T) -> Self {
                self.graph.apply(stringify!($method), Func::$operator, &[self.into(), other.into()])
            }
        }

        impl<'g> $operator<Tensor<'g>> for f32 {
            type Output = Tensor<'g>;

            #[track_caller]
            fn $method(self, other: Tensor<'g>) -> Tensor<'g> {
                other.graph.apply(stringify!($method), Func::$operator, &[self.into(), other.into()])
            }
        }
    )*};
}

operators!(Add::add, Sub::sub, Mul::mul, Div::div);

impl Neg for Tensor<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.graph.apply("neg", Func::Neg, &[self.into()])
    }
}
