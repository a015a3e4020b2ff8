//! The rule of each primitive: its roles, their types and shapes, its parameters and its results.

use std::collections::BTreeMap;

use super::expr;
use crate::dtype::DType::{self, F32, I32};
use crate::dtype::Shape;
use crate::graph::expr::Expr;
use crate::graph::hadamard::MAX_HADAMARD_LEN;
use crate::graph::ir::{Node, Op, Operand, Reduction, Role, Routing, Scoring, Sweep, ValueType};
use crate::graph::solve::MAX_EQUATIONS;
use crate::graph::{Checked, require};

/// The views of the node's operands are known to be sound.
pub(super) fn check(node: &Node) -> Checked<()> {
    let left: BTreeMap<_, _> = node.inputs.iter().map(|(role, operand)| (*role, operand)).collect();
    require!(left.len() == node.inputs.len(), "two inputs have one name");
    require!(node.op == Op::Map || node.expr == Expr::result(), "it is fused");
    let declared = node.outputs.first().ok_or("it has no result")?;
    let mut rule = Rule { node, declared, left };
    let results = rule.results()?;
    if let Some(role) = rule.left.keys().next() {
        return Err(format!("it takes no input {role}"));
    }
    let describe = |all: &[ValueType]| {
        all.iter().map(|of| format!("{} {}", of.dtype, of.shape)).collect::<Vec<_>>().join(" and ")
    };
    require!(
        results[..] == node.outputs[..],
        "it gives {}, not {}",
        describe(&results),
        describe(&node.outputs)
    );
    Ok(())
}

type Results = Checked<Vec<ValueType>>;

fn of(dtype: DType, shape: impl Into<Shape>) -> ValueType {
    ValueType { dtype, shape: shape.into() }
}

/// What an operand's elements may be.
#[derive(Clone, Copy)]
enum Kind {
    Floats,
    /// Floats, or a type that is read as floats.
    Encoded,
    Ints,
    /// Floats or integers.
    Numbers,
    Any,
}

struct Rule<'a> {
    node: &'a Node,
    /// Output 0, for what the operands leave open.
    declared: &'a ValueType,
    /// The operands that the rule has not asked for.
    left: BTreeMap<Role, &'a Operand>,
}

impl<'a> Rule<'a> {
    fn results(&mut self) -> Results {
        let ValueType { dtype, shape } = self.declared;
        match self.node.op {
            Op::Input(_) | Op::Weight(_) | Op::State(_) => Ok(vec![self.declared.clone()]),
            Op::Constant(ref bytes) => {
                require!(!dtype.is_quantized(), "a constant cannot be {dtype}");
                let fits = bytes.len() == dtype.bytes(shape.elements());
                require!(fits, "its values do not fit {shape}");
                Ok(vec![self.declared.clone()])
            }
            Op::Iota => {
                require!(i32::try_from(shape.elements()).is_ok(), "{shape} does not fit in I32");
                Ok(vec![of(I32, [shape.elements()])])
            }
            Op::Custom(_) => Err("a custom kernel cannot be verified".to_owned()),
            Op::Map => self.map(),
            Op::Concat { axis } => self.concat(axis),
            Op::Gather => {
                let (x, [batch, count]) = (self.take(Role::X, Kind::Any)?, self.ids()?);
                let rank = 2 + usize::from(x.dtype.is_quantized());
                let fits = x.shape().len() >= rank && x.shape()[0] == batch;
                require!(fits, "{} is not a batch of {batch} tables", x.describe());
                Ok(vec![of(computed_as(x), with_entries(x, count))])
            }
            Op::SegmentSum => {
                let (x, ids) = (self.take(Role::X, Kind::Floats)?, self.ids()?);
                self.shaped(Role::Order, Kind::Ints, &ids)?;
                require!(x.shape().starts_with(&ids), "{} does not fit the ids", x.shape());
                Ok(vec![of(F32, with_entries(x, shape.get(1).copied().unwrap_or(1)))])
            }
            Op::Reduce(reduction) => {
                let x = self.rows(match reduction {
                    Reduction::Sum => Kind::Numbers,
                    Reduction::Max => Kind::Floats,
                })?;
                Ok(vec![of(computed_as(x), x.shape().with_row_len(1))])
            }
            Op::Cumsum => self.rows(Kind::Numbers).map(|x| vec![of(computed_as(x), x.shape())]),
            Op::Argsort { descending: _ } => Ok(vec![of(I32, self.rows(Kind::Numbers)?.shape())]),
            Op::Philox { word } => {
                require!(word < 4, "a block has no word {word}");
                self.shaped(Role::X, Kind::Ints, &[4])?;
                Ok(vec![of(F32, shape)])
            }
            Op::Conv(ref sweeps) => self.conv(sweeps),
            Op::Norm { kind: _, eps } => {
                require!(eps.get().is_finite() && eps.get() >= 0.0, "eps is {eps:?}");
                Ok(vec![of(F32, self.rows(Kind::Floats)?.shape())])
            }
            Op::Softmax => Ok(vec![of(F32, self.rows(Kind::Floats)?.shape())]),
            Op::Hadamard => {
                let x = self.rows(Kind::Floats)?.shape();
                let fits = x.row_len().is_power_of_two() && x.row_len() <= MAX_HADAMARD_LEN;
                require!(fits, "rows of {x} are not a power of two up to {MAX_HADAMARD_LEN} long");
                Ok(vec![of(F32, x)])
            }
            Op::TopK { k, routing } => {
                require!(routing == Routing::default(), "it is fused");
                let x = self.rows(Kind::Floats)?.shape();
                require!((1..=x.row_len()).contains(&k), "cannot take {k} of {x}");
                Ok([F32, I32].map(|dtype| of(dtype, x.with_row_len(k))).into())
            }
            Op::Rope { pairing: _, norm: None } => {
                let x = self.rows(Kind::Floats)?.shape();
                let pairs = self.left.get(&Role::Cosines).map_or(1, |it| it.shape().row_len());
                require!(2 * pairs <= x.row_len(), "rows of {x} do not hold {pairs} pairs");
                self.shaped(Role::Cosines, Kind::Floats, &x.with_row_len(pairs))?;
                self.shaped(Role::Sines, Kind::Floats, &x.with_row_len(pairs))?;
                Ok(vec![of(F32, x)])
            }
            Op::Matmul { norm: None, rope: None } => self.matmul(),
            Op::Rope { .. } | Op::Matmul { .. } | Op::Sinkhorn { .. } => {
                Err("it is fused".to_owned())
            }
            Op::Attention { scoring, statistics } => {
                let results = self.attention(scoring)?;
                self.optional(Role::Sinks, Kind::Floats, &results.last_axes::<2>()[..1])?;
                let statistics = statistics.then(|| of(F32, results.with_row_len(2)));
                Ok([of(F32, results)].into_iter().chain(statistics).collect())
            }
            Op::AttentionGradient { scoring, of: operand } => {
                let results = self.attention(scoring)?;
                self.shaped(Role::Upstream, Kind::Floats, &results)?;
                self.shaped(Role::Statistics, Kind::Floats, &results.with_row_len(3))?;
                Ok(vec![of(F32, self.node[operand.role()].shape())])
            }
            Op::Recurrence { reads_first: _ } => self.recurrence(),
            Op::SolveTri => {
                let x = self.take(Role::X, Kind::Floats)?.shape();
                let [rows, _] = x.last_axes();
                let fits = x.len() >= 2 && rows <= MAX_EQUATIONS;
                require!(fits, "{x} is not a matrix of at most {MAX_EQUATIONS} rows");
                self.shaped(Role::Weight, Kind::Floats, &x.with_row_len(rows))?;
                Ok(vec![of(F32, x)])
            }
        }
    }

    fn take(&mut self, role: Role, kind: Kind) -> Checked<&'a Operand> {
        let operand = self.left.remove(&role).ok_or_else(|| format!("it has no input {role}"))?;
        let dtype = operand.dtype;
        let (suits, wanted) = match kind {
            Kind::Floats => (dtype.is_float(), "a float type"),
            Kind::Encoded => (dtype != I32, "a float or quantized type"),
            Kind::Ints => (dtype == I32, "I32"),
            Kind::Numbers => (!dtype.is_encoded(), "a float type or I32"),
            Kind::Any => (true, ""),
        };
        require!(suits, "{role} must be {wanted}, not {dtype}");
        Ok(operand)
    }

    fn shaped(&mut self, role: Role, kind: Kind, shape: &[usize]) -> Checked<&'a Operand> {
        let operand = self.take(role, kind)?;
        let (has, wanted) = (operand.shape(), Shape::from(shape));
        require!(*has == wanted, "{role} must be {wanted}, not {has}");
        Ok(operand)
    }

    fn optional(&mut self, role: Role, kind: Kind, shape: &[usize]) -> Checked<()> {
        if self.left.contains_key(&role) {
            self.shaped(role, kind, shape).map(drop)
        } else {
            Ok(())
        }
    }

    fn extents<const RANK: usize>(&mut self, role: Role, kind: Kind) -> Checked<[usize; RANK]> {
        self.take(role, kind)?.extents(&role.to_string())
    }

    fn ids(&mut self) -> Checked<[usize; 2]> {
        self.extents(Role::Ids, Kind::Ints)
    }

    fn rows(&mut self, kind: Kind) -> Checked<&'a Operand> {
        let x = self.take(Role::X, kind)?;
        require!(!x.shape().is_empty(), "a scalar has no rows");
        Ok(x)
    }

    fn map(&mut self) -> Results {
        let ValueType { dtype, shape } = self.declared;
        let mut args_are_ints = Vec::new();
        for role in (0..u8::MAX).map(Role::Arg).take_while(|role| self.node.has(*role)) {
            args_are_ints.push(self.shaped(role, Kind::Any, shape)?.dtype.is_integer());
        }
        let is_int = expr::check(&self.node.expr, &args_are_ints)?;
        require!(is_int == dtype.is_integer(), "its last step must be cast to give {dtype}");
        if !self.node.writes_state() {
            require!(dtype.is_writable(), "{dtype} cannot be written");
            return Ok(vec![self.declared.clone()]);
        }

        let destination = self.take(Role::Destination, Kind::Any)?;
        let (dtype, mut shape) = (destination.dtype, destination.shape().clone());
        require!(dtype.is_writable(), "{dtype} cannot be written");
        // Splitting a write by rows goes by its first argument.
        require!(!args_are_ints.is_empty(), "a write must have an arg0");
        if self.node.has(Role::Rows) {
            let has_rows = shape.len() > usize::from(dtype.is_quantized());
            require!(has_rows, "{} has no rows", destination.describe());
            [shape.0[0]] = self.extents(Role::Rows, Kind::Ints)?;
        }
        Ok(vec![of(dtype, shape)])
    }

    fn concat(&mut self, axis: usize) -> Results {
        let ValueType { dtype, shape } = self.declared;
        require!(axis < shape.len(), "{shape} has no axis {axis}");
        let (mut like, mut total) = (shape.clone(), 0_usize);
        for (number, (role, part)) in (0..).zip(&self.node.inputs) {
            require!(*role == Role::Part(number), "it has no input {}", Role::Part(number));
            require!(part.dtype == *dtype, "{role} must be {dtype}, not {}", part.dtype);
            like.0[axis] = part.shape().get(axis).copied().unwrap_or(1);
            total = total.saturating_add(self.shaped(*role, Kind::Numbers, &like)?.shape()[axis]);
        }
        like.0[axis] = total;
        Ok(vec![of(*dtype, like)])
    }

    fn conv(&mut self, sweeps: &[Sweep; 3]) -> Results {
        let [samples, groups, channels, ..] = self.extents::<6>(Role::X, Kind::Floats)?;
        let filters = self.take(Role::Weight, Kind::Encoded)?;
        let [filter_groups, count, filter_channels, taps @ ..] = filters.extents::<6>("weight")?;
        require!(
            (filter_groups, filter_channels) == (groups, channels) && !filters.dtype.is_quantized(),
            "the filters {} do not fit {groups} groups of {channels} channels",
            filters.describe()
        );
        let shape = &self.declared.shape;
        require!(shape.len() == 6, "its result must have 6 axes, not the shape {shape}");
        for ((sweep, &outputs), taps) in sweeps.iter().zip(&shape[3..]).zip(taps) {
            sweep.check(outputs, taps)?;
        }
        Ok(vec![of(F32, [&[samples, groups, count], &shape[3..]].concat())])
    }

    fn matmul(&mut self) -> Results {
        let x = self.rows(Kind::Floats)?.shape();
        let weight = self.take(Role::Weight, Kind::Encoded)?.shape();
        let misfit = || format!("{x} and the matrix {weight} do not fit");
        let [batch @ .., rows, depth] = &weight[..] else { return Err(misfit()) };
        let (fits, shape) = if self.node.has(Role::Ids) {
            let [tokens, slots] = self.ids()?;
            let has_slots = [1, slots].iter().any(|&slots| x[..] == [tokens, slots, *depth]);
            (has_slots && batch.len() == 1, [tokens, slots, *rows].into())
        } else {
            let has_batch = batch.is_empty() || x.len() == weight.len() && x.starts_with(batch);
            (has_batch && x.row_len() == *depth, x.with_row_len(*rows))
        };
        fits.then(|| vec![of(F32, shape)]).ok_or_else(misfit)
    }

    /// Takes what attention and its gradients share. Returns the shape of attention's result.
    fn attention(&mut self, scoring: Scoring) -> Checked<Shape> {
        let query = self.take(Role::Query, Kind::Floats)?.shape();
        require!(query.len() >= 3, "query must have at least 3 axes, not the shape {query}");
        let (batch, [tokens, heads, depth]) = (&query[..query.len() - 3], query.last_axes());
        scoring.check(heads)?;
        let values = self.left.get(&Role::Values);
        let [cells, groups, value_depth] = values.map_or([1; 3], |it| it.shape().last_axes());
        require!(heads.is_multiple_of(groups), "{groups} key heads cannot serve {heads} heads");
        let batched = |axes: &[usize]| [batch, axes].concat();
        self.shaped(Role::Values, Kind::Encoded, &batched(&[cells, groups, value_depth]))?;
        self.shaped(Role::Keys, Kind::Encoded, &batched(&[cells, groups, depth]))?;
        self.optional(Role::Ranges, Kind::Ints, &batched(&[tokens, 2]))?;
        self.optional(Role::Mask, Kind::Floats, &batched(&[tokens, heads, cells]))?;
        Ok(query.with_row_len(value_depth))
    }

    fn recurrence(&mut self) -> Results {
        let values = self.take(Role::Values, Kind::Floats)?.shape();
        let start = self.take(Role::Start, Kind::Floats)?.shape();
        let rank = values.len();
        let fits = rank >= 3 && start.len() == rank && start[1..rank - 1] == values[2..];
        require!(fits, "the start {start} does not fit the values {values}");
        let keys = values.with_row_len(start.row_len());
        for role in [Role::Query, Role::Keys, Role::Decay] {
            self.shaped(role, Kind::Floats, &keys)?;
        }
        if self.node.has(Role::FeedbackQuery) {
            self.shaped(Role::FeedbackQuery, Kind::Floats, &keys)?;
            self.optional(Role::FeedbackKey, Kind::Floats, &keys)?;
        }
        self.optional(Role::Ids, Kind::Ints, &values[1..2])?;
        let batch = if self.node.has(Role::Ids) { 1 } else { start[0] };
        require!(values[0] == batch, "the values {values} are not a batch of {batch}");
        let snapshots = self.node.outputs.get(1).and_then(|states| states.shape.first());
        Ok(vec![of(F32, values), of(F32, [&[*snapshots.unwrap_or(&1)], &start[..]].concat())])
    }
}

fn computed_as(x: &Operand) -> DType {
    if x.dtype == I32 { I32 } else { F32 }
}

/// The shape of `x (B, n, inner...)`, with another `n`.
fn with_entries(x: &Operand, entries: usize) -> Shape {
    let mut shape = x.shape().clone();
    shape.0[1] = entries;
    shape
}
