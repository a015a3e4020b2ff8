//! The expression language of elementwise work: of `Map` nodes, and of every fused epilogue.

use std::fmt;
use std::ops::Deref;

use super::checked::{Checked, require};
use super::func::Func;
use crate::dtype::{DType, ShortVec};

/// An `f32` that compares and hashes by its bits, so that nodes can be map keys.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Real(u32);

impl Real {
    pub fn new(value: f32) -> Self {
        Self(value.to_bits())
    }

    pub fn get(self) -> f32 {
        f32::from_bits(self.0)
    }
}

impl fmt::Debug for Real {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reduction {
    Sum,
    /// NaN wins.
    Max,
}

/// Fusion stops here: longer expressions save nothing more, and are slow to compile.
pub(crate) const MAX_STEPS: usize = 96;

/// The position of an earlier step.
pub(crate) type StepId = u16;

/// The earlier steps that a step reads: at most four.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Reads {
    len: u8,
    ids: [StepId; 4],
}

impl Reads {
    #[inline]
    pub fn push(&mut self, id: StepId) {
        self.ids[usize::from(self.len)] = id;
        self.len += 1;
    }
}

impl Deref for Reads {
    type Target = [StepId];

    #[inline]
    fn deref(&self) -> &[StepId] {
        &self.ids[..usize::from(self.len)]
    }
}

impl FromIterator<StepId> for Reads {
    #[inline]
    fn from_iter<I: IntoIterator<Item = StepId>>(ids: I) -> Self {
        let mut reads = Self::default();
        ids.into_iter().for_each(|id| reads.push(id));
        reads
    }
}

impl fmt::Debug for Reads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

/// One number for each element: an `f32` or an `i32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Step {
    /// What the node's op computed. Only a gated matmul has a result 1.
    Result(u8),
    /// The element of the operand `Role::Arg(_)` with the same row-major index.
    Arg(u8),
    Float(Real),
    Int(i32),
    /// Rounds to `F32`, `F16` or `BF16`, or to `I32` towards zero with saturation and NaN to 0.
    Cast(DType, StepId),
    Apply(Func, Reads),
    /// Fused: an element of entry `id` of `Role::Table(table)`, or 0 if there is no such entry.
    /// `start` is the row-major index of the same element of entry 0.
    Lookup {
        table: u8,
        id: StepId,
        start: StepId,
    },
    /// Fused, in a `Map`: the floats of step `of`, reduced over the element's row of `len`.
    Total {
        reduction: Reduction,
        len: u32,
        of: StepId,
    },
    /// In lowering: step `of`, which is also stored in `Role::EarlierDestination(destination)`.
    Store {
        destination: u8,
        of: StepId,
    },
}

/// A straight-line program whose last step is its value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Expr {
    pub steps: ShortVec<Step, 3>,
}

impl Expr {
    /// The op's result as it is.
    pub fn result() -> Self {
        Self::of(Step::Result(0))
    }

    /// The first argument as it is.
    pub fn copy() -> Self {
        Self::of(Step::Arg(0))
    }

    /// The same number everywhere.
    pub fn fill(dtype: DType, value: f32) -> Self {
        let is_int = dtype.is_integer();
        let step = if is_int { Step::Int(value as i32) } else { Step::Float(Real::new(value)) };
        Self::of(step)
    }

    fn of(step: Step) -> Self {
        Self { steps: [step].into_iter().collect() }
    }

    #[inline]
    pub fn push(&mut self, step: Step) -> StepId {
        self.steps.push(step);
        self.last()
    }

    pub fn apply<const ARITY: usize>(&mut self, func: Func, args: [StepId; ARITY]) -> StepId {
        self.push(Step::Apply(func, Reads::from_iter(args)))
    }

    pub fn last(&self) -> StepId {
        (self.steps.len() - 1) as StepId
    }

    pub fn step(&self, id: StepId) -> &Step {
        &self.steps[usize::from(id)]
    }

    /// The length of the rows of each `Total`.
    pub fn total_lens(&self) -> impl Iterator<Item = usize> {
        self.steps.iter().filter_map(|step| match step {
            Step::Total { len, .. } => Some(*len as usize),
            _ => None,
        })
    }

    /// Appends `other`, with `leaf` choosing what each `Arg`, `Result` and `Lookup` becomes.
    pub fn inline(
        &mut self,
        other: &Self,
        mut leaf: impl FnMut(&mut Self, &Step) -> StepId,
    ) -> StepId {
        self.steps.reserve(other.steps.len());
        let mut moved = ShortVec::<StepId, MAX_STEPS>::default();
        for step in &other.steps {
            let step = step.renumbered(&moved);
            moved.push(match step {
                Step::Result(_) | Step::Arg(_) | Step::Lookup { .. } => leaf(self, &step),
                _ => self.push(step),
            });
        }
        moved[moved.len() - 1]
    }

    /// For each step, whether it is an integer. `leaf_is_int` answers for those that read.
    pub fn integer_steps(&self, leaf_is_int: impl Fn(&Step) -> bool) -> Vec<bool> {
        let mut is_int: Vec<bool> = Vec::with_capacity(self.steps.len());
        for step in &self.steps {
            is_int.push(match step {
                Step::Result(_) | Step::Arg(_) | Step::Lookup { .. } => leaf_is_int(step),
                Step::Float(_) | Step::Total { .. } => false,
                Step::Int(_) => true,
                Step::Store { of, .. } => is_int[usize::from(*of)],
                Step::Cast(dtype, _) => *dtype == DType::I32,
                Step::Apply(_, args) => is_int[usize::from(args[0])],
            });
        }
        is_int
    }

    /// Checks that each step reads earlier ones of the types that it needs, and says whether the
    /// value is an integer. `leaf_is_int` checks the steps that read something else, and answers
    /// for them.
    pub fn check(&self, mut leaf_is_int: impl FnMut(&Step) -> Checked<bool>) -> Checked<bool> {
        let mut is_int = ShortVec::<bool, 16>::default();
        for (id, step) in self.steps.iter().enumerate() {
            let (reads, mut ints) = (step.operands(), 0);
            for &earlier in reads.iter() {
                require!(usize::from(earlier) < id, "there is no step {earlier} before step {id}");
                ints += usize::from(is_int[usize::from(earlier)]);
            }
            let mut leaf = || leaf_is_int(step).map_err(|message| format!("step {id}: {message}"));
            is_int.push(match step {
                Step::Result(_) | Step::Arg(_) | Step::Store { .. } => leaf()?,
                Step::Lookup { .. } | Step::Total { .. } => {
                    let wanted = if matches!(step, Step::Lookup { .. }) { reads.len() } else { 0 };
                    require!(ints == wanted, "step {id} has the wrong types");
                    leaf()?
                }
                Step::Float(_) => false,
                Step::Int(_) => true,
                Step::Cast(to, _) => {
                    require!(to.is_float() || *to == DType::I32, "step {id} casts to {to}");
                    *to == DType::I32
                }
                Step::Apply(func, _) => {
                    let (name, arity) = (|| func.name(), func.arity());
                    require!(reads.len() == arity, "step {id}: {} takes {arity} operands", name());
                    let on_ints = ints > 0;
                    require!(!on_ints || ints == arity, "step {id} mixes integers and floats");
                    match on_ints {
                        true => func.on_ints().map(drop).ok_or("floats"),
                        false => func.on_floats().map(drop).ok_or("integers"),
                    }
                    .map_err(|wanted| format!("step {id}: {} takes {wanted}", name()))?;
                    on_ints
                }
            });
        }
        is_int.last().copied().ok_or_else(|| "it has no steps".to_owned())
    }
}

impl Step {
    /// The earlier steps that it reads.
    #[inline]
    pub fn operands(&self) -> Reads {
        match *self {
            Self::Result(_) | Self::Arg(_) | Self::Float(_) | Self::Int(_) => Reads::default(),
            Self::Cast(_, of) | Self::Total { of, .. } | Self::Store { of, .. } => {
                Reads::from_iter([of])
            }
            Self::Lookup { id, start, .. } => Reads::from_iter([id, start]),
            Self::Apply(_, reads) => reads,
        }
    }

    /// The same, reading step `moved[id]` in place of each step `id`.
    #[inline]
    fn renumbered(mut self, moved: &[StepId]) -> Self {
        let renumber = |id: &mut StepId| *id = moved[usize::from(*id)];
        match &mut self {
            Self::Result(_) | Self::Arg(_) | Self::Float(_) | Self::Int(_) => {}
            Self::Cast(_, of) | Self::Total { of, .. } | Self::Store { of, .. } => renumber(of),
            Self::Lookup { id, start, .. } => [id, start].into_iter().for_each(renumber),
            Self::Apply(_, Reads { len, ids }) => {
                ids[..usize::from(*len)].iter_mut().for_each(renumber)
            }
        }
        self
    }
}

impl Default for Step {
    fn default() -> Self {
        Self::Result(0)
    }
}

impl fmt::Display for Expr {
    /// Names the functions only: a label for plans and profiles.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |step: &Step| match step {
            Step::Apply(func, _) => Some(format!("{func:?}").to_lowercase()),
            Step::Cast(dtype, _) => Some(dtype.to_string().to_lowercase()),
            Step::Lookup { .. } => Some("lookup".to_owned()),
            Step::Store { .. } => Some("store".to_owned()),
            Step::Total { reduction, .. } => Some(format!("row_{reduction:?}").to_lowercase()),
            _ => None,
        };
        f.write_str(&self.steps.iter().filter_map(name).collect::<Vec<_>>().join("+"))
    }
}
