//! Optimizers, as state writes in the graph of the forward pass.

use super::module::{Kind, Module};
use crate::dtype::{DType, TensorInfo};
use crate::graph::{Checked, Graph, IntoTensor, Tensor, require};

/// A gradient with so many elements is summed where it lies, row by row, to take its norm. Smaller
/// ones are joined first, which costs each of them only one dispatch.
const LARGE_GRADIENT: usize = 1 << 16;

/// A rule that updates a module's parameters, as PyTorch's optimizers do.
///
/// What it remembers is state, so a checkpoint has it: `NAME.exp_avg` and `NAME.exp_avg_sq`,
/// `NAME.momentum_buffer` and `NAME.accumulated` for a parameter, and the module's `I32` counts
/// `optimizer_runs` and `optimizer_skips`.
///
/// An update whose gradients or learning rate are not finite is skipped: the parameters and the
/// moments stay as they were, and `optimizer_skips` goes up by one.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Optimizer {
    rule: Rule,
    weight_decay: f32,
    max_norm: Option<f32>,
    accumulated_runs: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    AdamW { betas: [f64; 2], eps: f32 },
    Sgd { momentum: f32 },
}

impl Optimizer {
    /// AdamW with betas of 0.9 and 0.999, an eps of 1e-8 and a weight decay of 0.01.
    pub fn adamw() -> Self {
        Self::adamw_with([0.9, 0.999], 1e-8)
    }

    /// AdamW with a weight decay of 0.01.
    pub fn adamw_with(betas: [f64; 2], eps: f32) -> Self {
        Self { rule: Rule::AdamW { betas, eps }, weight_decay: 0.01, ..Self::sgd(0.0) }
    }

    /// Stochastic gradient descent without weight decay. With no momentum it keeps no buffers.
    pub fn sgd(momentum: f32) -> Self {
        Self {
            rule: Rule::Sgd { momentum },
            weight_decay: 0.0,
            max_norm: None,
            accumulated_runs: 1,
        }
    }

    /// AdamW shrinks parameters by this times the learning rate. SGD adds this times a parameter to
    /// its gradient.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }

    /// Scales the gradients down, all by one factor, where their joint L2 norm is above this.
    pub fn clip_norm(self, max_norm: f32) -> Self {
        Self { max_norm: Some(max_norm), ..self }
    }

    /// Updates only in every `runs`th run, with the mean of those runs' gradients.
    pub fn accumulate(self, runs: u32) -> Self {
        Self { accumulated_runs: runs, ..self }
    }

    /// Adds the backward pass of `loss`, and the update of the module's
    /// [`parameters`](Module::parameters). Returns the gradients' norm before clipping, which is
    /// not finite if they made it skip the update.
    ///
    /// The learning rate is a number or a tensor of one element. Make it an input to change it from
    /// run to run.
    #[track_caller]
    pub fn minimize<'g>(
        &self,
        module: &Module<'g>,
        loss: Tensor<'g>,
        learning_rate: impl IntoTensor<'g>,
    ) -> Tensor<'g> {
        module.graph().composite("minimize", || {
            let parameters: Vec<_> = module.parameters().into_iter().map(|(_, it)| it).collect();
            Ok(self.apply(module, &module.graph().gradients(loss, &parameters), learning_rate))
        })
    }

    /// Like [`minimize`](Self::minimize), with gradients in the order of the module's parameters.
    #[track_caller]
    pub fn apply<'g>(
        &self,
        module: &Module<'g>,
        gradients: &[Tensor<'g>],
        learning_rate: impl IntoTensor<'g>,
    ) -> Tensor<'g> {
        let graph = module.graph();
        graph.composite("optimizer", || {
            self.check()?;
            let parameters = module.parameters();
            require!(!parameters.is_empty(), "the module has no trainable parameter");
            let (given, count) = (gradients.len(), parameters.len());
            require!(given == count, "there are {given} gradients for {count} parameters");
            for ((name, parameter), gradient) in parameters.iter().zip(gradients) {
                let (shape, given) = (parameter.shape(), gradient.checked_shape()?);
                require!(shape == given, "{name:?} is {shape}, but its gradient {given}");
            }
            let rate = graph.full([], 1.0) * learning_rate;
            require!(rate.shape().elements() == 1, "the learning rate is {}", rate.shape());

            let progress = Progress::new(module, self.accumulated_runs);
            let pairs = parameters.iter().zip(gradients);
            let gradients: Vec<_> = pairs
                .map(|((name, _), gradient)| progress.accumulated(name, gradient.to(DType::F32)))
                .collect();
            let norm = norm(graph, &gradients);
            let step = progress.step(rate.reshape([]), norm);
            let scale = self.max_norm.map(|most| (most / (norm + 1e-6)).minimum(1.0));
            for ((name, parameter), gradient) in parameters.iter().zip(gradients) {
                let gradient = scale.map_or(gradient, |scale| gradient * scale);
                self.update(&step, name, *parameter, gradient);
            }
            Ok(norm)
        })
    }

    fn update<'g>(&self, step: &Step<'_, 'g>, name: &str, w: Tensor<'g>, gradient: Tensor<'g>) {
        let remembered = |suffix: &str, keep: f32, new: Tensor<'g>| {
            let buffer = buffer(step.module, name, suffix, new);
            step.write(buffer, buffer * keep + new);
            buffer
        };
        let updated = match self.rule {
            Rule::AdamW { betas, eps } => {
                // 1 - beta^t, without the cancellation.
                let [filled, square_filled] =
                    betas.map(|beta| -(step.number * beta.ln().max(-50.0) as f32).expm1());
                // These come first, so that the three writes follow each other and share a dispatch.
                let (kept, pace) = (1.0 - step.rate * self.weight_decay, step.rate / filled);
                let [share, square_share] = betas.map(|beta| (1.0 - beta) as f32);
                let mean = remembered("exp_avg", betas[0] as f32, gradient * share);
                // The norm has the plain square, and sharing that would have it stored.
                let square = gradient * (gradient * square_share);
                let square = remembered("exp_avg_sq", betas[1] as f32, square);
                w * kept - mean / ((square / square_filled).sqrt() + eps) * pace
            }
            Rule::Sgd { momentum } => {
                let slope = gradient + w * self.weight_decay;
                let is_plain = momentum == 0.0;
                w - step.rate
                    * if is_plain { slope } else { remembered("momentum_buffer", momentum, slope) }
            }
        };
        step.write(w, updated);
    }

    fn check(&self) -> Checked<()> {
        let Self { rule, weight_decay, max_norm, accumulated_runs } = *self;
        let is_size = |value: f32| value.is_finite() && value >= 0.0;
        match rule {
            Rule::AdamW { betas, eps } => {
                let are_fractions = betas.iter().all(|beta| (0.0..1.0).contains(beta));
                require!(are_fractions, "the betas {betas:?} are not in 0..1");
                require!(is_size(eps), "eps is {eps}");
            }
            Rule::Sgd { momentum } => {
                require!(is_size(momentum), "the momentum is {momentum}");
            }
        }
        require!(is_size(weight_decay), "the weight decay is {weight_decay}");
        require!(max_norm.is_none_or(is_size), "cannot clip to a norm of {max_norm:?}");
        require!(
            (1..1 << 31).contains(&accumulated_runs),
            "cannot accumulate {accumulated_runs} runs"
        );
        Ok(())
    }
}

/// The name of the count of skipped updates.
pub(super) const SKIPS: &str = "optimizer_skips";

fn counter<'g>(module: &Module<'g>, name: &str) -> Tensor<'g> {
    module.declare(TensorInfo::new(module.full_name(name), DType::I32, []), Kind::Progress)
}

fn buffer<'g>(module: &Module<'g>, name: &str, suffix: &str, like: Tensor<'g>) -> Tensor<'g> {
    let info = TensorInfo::new(format!("{name}.{suffix}"), DType::F32, like.shape());
    module.declare(info, Kind::Progress)
}

/// Where this run stands among all runs.
struct Progress<'a, 'g> {
    module: &'a Module<'g>,
    /// The runs whose gradients make one update.
    period: i32,
    earlier_periods: Tensor<'g>,
    /// This run's place in its period, if that has several.
    phase: Option<Tensor<'g>>,
}

impl<'a, 'g> Progress<'a, 'g> {
    fn new(module: &'a Module<'g>, accumulated_runs: u32) -> Self {
        let (runs, period) = (counter(module, "optimizer_runs"), accumulated_runs as i32);
        let earlier_periods = runs.floor_div(period);
        let phase = (period > 1).then(|| runs - earlier_periods * period);
        runs.assign(runs + 1);
        Self { module, period, earlier_periods, phase }
    }

    fn accumulated(&self, name: &str, gradient: Tensor<'g>) -> Tensor<'g> {
        let Some(phase) = self.phase else { return gradient };
        let sum = buffer(self.module, name, "accumulated", gradient);
        sum.assign(phase.select(sum, 0.0) + gradient / self.period);
        sum
    }

    fn step(self, rate: Tensor<'g>, norm: Tensor<'g>) -> Step<'a, 'g> {
        let (skips, is_sound) = (counter(self.module, SKIPS), norm.is_finite() & rate.is_finite());
        let is_due = self.phase.map(|phase| phase.equals(self.period - 1));
        let [updates, is_skipped] =
            [is_sound, !is_sound].map(|it| is_due.map_or(it, |due| due & it));
        let number = self.earlier_periods - skips + 1.0;
        skips.assign(skips + is_skipped.cast(DType::I32));
        Step { module: self.module, rate, number, updates }
    }
}

/// What the updates of all parameters have in common.
struct Step<'a, 'g> {
    module: &'a Module<'g>,
    rate: Tensor<'g>,
    /// Counts the updates that were not skipped, from 1.
    number: Tensor<'g>,
    /// Whether this run makes one.
    updates: Tensor<'g>,
}

impl<'g> Step<'_, 'g> {
    fn write(&self, state: Tensor<'g>, new: Tensor<'g>) {
        state.assign(self.updates.select(new, state));
    }
}

/// The L2 norm of all the tensors together.
fn norm<'g>(graph: &'g Graph, tensors: &[Tensor<'g>]) -> Tensor<'g> {
    let flat = |x: Tensor<'g>| x.reshape([x.shape().elements()]);
    let (large, small): (Vec<_>, Vec<_>) =
        tensors.iter().copied().partition(|x| x.shape().elements() >= LARGE_GRADIENT);
    let small: Vec<_> = small.into_iter().map(flat).collect();
    let joined = (!small.is_empty()).then(|| graph.concat(&small, 0));
    let sums: Vec<_> = large.into_iter().chain(joined).map(|x| flat((x * x).sum(-1))).collect();
    graph.concat(&sums, 0).sum_all().sqrt()
}
