//! Optimizers, as state writes in the graph of the forward pass.

use super::module::{Kind, Module};
use crate::dtype::{DType, TensorInfo};
use crate::graph::{Checked, Graph, IntoTensor, Tensor, require};

/// Gradients are joined up to about this many elements to take their norm, which costs each of them
/// one dispatch. They are summed in rows of `NORM_ROW`.
const NORM_BATCH: usize = 1 << 22;
const NORM_ROW: usize = 1024;

/// A rule that updates a module's parameters, as PyTorch's optimizers do.
///
/// What it remembers is state, so a checkpoint has it: `NAME.exp_avg` and `NAME.exp_avg_sq`,
/// `NAME.momentum_buffer` and `NAME.accumulated` for a parameter, and the module's `I32` count of
/// runs, `optimizer_runs`.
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
    /// [`parameters`](Module::parameters). Returns the gradients' norm before clipping.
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

            let step = Step::new(module, self.accumulated_runs, rate.reshape([]));
            let pairs = parameters.iter().zip(gradients);
            let gradients: Vec<_> = pairs
                .map(|((name, _), gradient)| step.accumulated(name, gradient.to(DType::F32)))
                .collect();
            let norm = norm(graph, &gradients);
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
            let buffer = step.buffer(name, suffix, new);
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
                let square =
                    remembered("exp_avg_sq", betas[1] as f32, gradient * gradient * square_share);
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

/// What the updates of all parameters have in common.
struct Step<'a, 'g> {
    module: &'a Module<'g>,
    rate: Tensor<'g>,
    /// Counts updates, from 1.
    number: Tensor<'g>,
    period: i32,
    /// This run's place among those that are accumulated, if there are several.
    phase: Option<Tensor<'g>>,
}

impl<'a, 'g> Step<'a, 'g> {
    fn new(module: &'a Module<'g>, accumulated_runs: u32, rate: Tensor<'g>) -> Self {
        let info = TensorInfo::new(module.full_name("optimizer_runs"), DType::I32, []);
        let (runs, period) = (module.declare(info, Kind::Progress), accumulated_runs as i32);
        let updates = runs.floor_div(period);
        let phase = (period > 1).then(|| runs - updates * period);
        runs.assign(runs + 1);
        Self { module, rate, number: updates + 1.0, period, phase }
    }

    fn buffer(&self, name: &str, suffix: &str, like: Tensor<'g>) -> Tensor<'g> {
        let info = TensorInfo::new(format!("{name}.{suffix}"), DType::F32, like.shape());
        self.module.declare(info, Kind::Progress)
    }

    fn accumulated(&self, name: &str, gradient: Tensor<'g>) -> Tensor<'g> {
        let Some(phase) = self.phase else { return gradient };
        let sum = self.buffer(name, "accumulated", gradient);
        sum.assign(phase.select(sum, 0.0) + gradient / self.period);
        sum
    }

    /// Assigns, if this run is one that updates.
    fn write(&self, state: Tensor<'g>, new: Tensor<'g>) {
        state.assign(
            self.phase.map_or(new, |phase| phase.equals(self.period - 1).select(new, state)),
        );
    }
}

/// The L2 norm of all the tensors together.
fn norm<'g>(graph: &'g Graph, tensors: &[Tensor<'g>]) -> Tensor<'g> {
    let (mut sums, mut batch, mut len) = (Vec::new(), Vec::new(), 0);
    for (index, tensor) in tensors.iter().enumerate() {
        batch.push(tensor.reshape([tensor.shape().elements()]));
        len += tensor.shape().elements();
        if len >= NORM_BATCH || index + 1 == tensors.len() {
            let rows = len / NORM_ROW + 1;
            batch.push(graph.constant(&[0.0_f32], []).broadcast_to([rows * NORM_ROW - len]));
            let joined = graph.concat(&batch, 0).reshape([rows, NORM_ROW]);
            sums.push((joined * joined).sum(1));
            (batch, len) = (Vec::new(), 0);
        }
    }
    graph.concat(&sums, 0).sum_all().sqrt()
}
