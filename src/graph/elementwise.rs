//! Elementwise ops and their type rules.
//!
//! Operands of one type keep it. Mixed types give `F32`, and so do integers where the function
//! has no integer form. A plain number never widens a float tensor. `flags` has the rules of `Bool`.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::builder::{Graph, Tensor};
use super::checked::Checked;
use super::expr::{Expr, Real, Step};
use super::func::Func;
use super::ir::{Operand, Role, ValueType};
use super::prim::Map;
use crate::dtype::{DType, Shape};
use sealed::Term;

/// An operand of an elementwise op: a [`Tensor`], an `f32` or an `i32`.
pub trait IntoTensor<'g>: Into<Term<'g>> {}

impl<'g> IntoTensor<'g> for Tensor<'g> {}
impl<'g> IntoTensor<'g> for Term<'g> {}
impl IntoTensor<'_> for f32 {}
impl IntoTensor<'_> for i32 {}

pub(super) mod sealed {
    use super::Tensor;

    #[derive(Clone, Copy)]
    pub enum Term<'g> {
        Tensor(Tensor<'g>),
        Float(f32),
        Int(i32),
    }

    impl<'g> From<Tensor<'g>> for Term<'g> {
        fn from(tensor: Tensor<'g>) -> Self {
            Self::Tensor(tensor)
        }
    }

    impl From<f32> for Term<'_> {
        fn from(value: f32) -> Self {
            Self::Float(value)
        }
    }

    impl From<i32> for Term<'_> {
        fn from(value: i32) -> Self {
            Self::Int(value)
        }
    }
}

fn result_type(func: Func, terms: &[Term<'_>]) -> DType {
    // A condition chooses between values; it has no say in their type.
    let values = &terms[usize::from(func == Func::Select)..];
    let has_fraction = values.iter().any(|term| matches!(term, Term::Float(_)));
    let tensors = values.iter().filter_map(|term| match term {
        Term::Tensor(tensor) if tensor.stored_dtype() == DType::Bool => Some(DType::I32),
        Term::Tensor(tensor) => Some(tensor.stored_dtype()),
        _ => None,
    });
    match tensors.reduce(|a, b| if a == b { a } else { DType::F32 }).unwrap_or(DType::I32) {
        DType::I32 if !has_fraction && func.on_ints().is_some() => DType::I32,
        dtype if dtype.is_float() => dtype,
        _ => DType::F32,
    }
}

impl Graph {
    #[track_caller]
    fn apply<'g>(&'g self, name: &'static str, func: Func, terms: &[Term<'g>]) -> Tensor<'g> {
        self.build(name, |at| {
            let dtype = result_type(func, terms);
            let on_ints = dtype == DType::I32;
            let mut expr = Expr::default();
            let mut operands: Vec<Operand> = Vec::new();
            let mut args = smallvec::SmallVec::new();
            for term in terms {
                args.push(match *term {
                    Term::Int(value) if on_ints => expr.push(Step::Int(value)),
                    Term::Int(value) => expr.push(Step::Float(Real::new(value as f32))),
                    Term::Float(value) => expr.push(Step::Float(Real::new(value))),
                    Term::Tensor(tensor) => {
                        let arg = expr.push(Step::Arg(operands.len() as u8));
                        operands.push(self.operand(tensor)?);
                        match tensor.stored_dtype() {
                            DType::I32 | DType::Bool if !on_ints => {
                                expr.push(Step::Cast(DType::F32, arg))
                            }
                            _ => arg,
                        }
                    }
                });
            }
            expr.push(Step::Apply(func, args));

            let shape = operands.iter().try_fold(Shape::default(), |shape, operand| {
                let other = operand.shape();
                shape
                    .broadcast(other)
                    .ok_or_else(|| format!("{shape} and {other} do not broadcast"))
            })?;
            let broadcast = |(i, x): (u8, &Operand)| Ok((Role::Arg(i), x.broadcast(&shape)?));
            let inputs = (0..).zip(&operands).map(broadcast).collect::<Checked<_>>()?;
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
    /// base is 1 or -1.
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
        if result_type(Func::Select, &terms) == DType::I32 && !self.stored_dtype().is_integer() {
            let is_zero = self.equals(0).cast(DType::I32);
            return self.graph.apply("select", Func::Select, &[is_zero.into(), terms[2], terms[1]]);
        }
        self.graph.apply("select", Func::Select, &terms)
    }

    /// Converts to a float type, rounding to nearest, or to `I32`, rounding towards zero with
    /// saturation and NaN to 0, or to a type of caches: `Q4_0`, `Q4_1`, `Q5_0`, `Q5_1`, `Q8_0` or
    /// `IQ4_NL`. Quantized tensors are decoded.
    ///
    /// `Bool` is true for all but 0. No other op reads `I64`, and this one only to make `I32` of
    /// it, with saturation.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.input("x", DType::F32, [2, 3, 4]);
    /// assert_eq!(x.cast(DType::F16).dtype(), DType::F16);
    /// ```
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        if dtype == DType::Bool {
            return self.graph.composite("cast", || Ok(!self.equals(0)));
        }
        self.graph.build("cast", |at| {
            let numbers = self.graph.converted(self.operand()?, dtype, at)?;
            self.graph.builder.borrow_mut().booleans.remove(&numbers.value);
            Ok(numbers)
        })
    }

    /// The tensor held in this type, which it may be already. `Bool` stays `Bool`.
    #[track_caller]
    pub(crate) fn to(self, dtype: DType) -> Self {
        if self.stored_dtype() == dtype {
            return self;
        }
        self.graph.build("cast", |at| self.graph.converted(self.operand()?, dtype, at))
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
