//! Optimizers, as state writes in the graph of the forward pass.

use super::module::Module;
use super::progress::{Progress, Step, buffer};
use crate::dtype::DType;
use crate::graph::{Checked, Graph, IntoTensor, Tensor, require};

/// A gradient with so many elements is summed where it lies, row by row, to take its norm. Smaller
/// ones are joined first, which costs each of them only one dispatch.
const LARGE_GRADIENT: usize = 1 << 16;

/// A rule that updates a module's parameters, as PyTorch's optimizers do.
///
/// What it remembers is state, so a checkpoint has it: `NAME.exp_avg` and `NAME.exp_avg_sq`,
/// `NAME.momentum_buffer` and `NAME.accumulated` for a parameter, and the module's `I32` counts
/// `optimizer_runs`, `optimizer_skips`, `optimizer_waits` and `optimizer_pending`.
///
/// An update whose gradients or learning rate are not finite is skipped: the parameters and the
/// moments stay as they were, and `optimizer_skips` goes up by one.
///
/// ```
/// use vkgraph::nn::{Module, Optimizer};
/// use vkgraph::{DType, Graph};
///
/// let g = Graph::new();
/// let net = Module::new(&g);
/// let logits = net.at("head").linear(g.input("x", DType::F32, [8, 32]), 10);
/// let loss = logits.cross_entropy(g.input("classes", DType::I32, [8]));
/// g.output("norm", Optimizer::adamw().clip_norm(1.0).minimize(&net, loss, 1e-3));
/// # g.check().unwrap();
/// ```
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
    /// A parameter that the loss does not depend on is left untouched, as in PyTorch.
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
            let gradients = module.graph().gradients_where_used(loss, &parameters);
            Ok(self.apply(module, &gradients, learning_rate))
        })
    }

    /// Like [`minimize`](Self::minimize), with gradients in the order of the module's parameters.
    /// They are tensors, or `Option`s of tensors, where `None` leaves the parameter as it is.
    #[track_caller]
    pub fn apply<'g>(
        &self,
        module: &Module<'g>,
        gradients: &[impl Copy + Into<Option<Tensor<'g>>>],
        learning_rate: impl IntoTensor<'g>,
    ) -> Tensor<'g> {
        let graph = module.graph();
        graph.composite("optimizer", || {
            self.check()?;
            let parameters = module.parameters();
            require!(!parameters.is_empty(), "the module has no trainable parameter");
            let (given, count) = (gradients.len(), parameters.len());
            require!(given == count, "there are {given} gradients for {count} parameters");
            let pairs = parameters.into_iter().zip(gradients);
            let (parameters, gradients): (Vec<_>, Vec<_>) =
                pairs.filter_map(|(it, &gradient)| Some((it, gradient.into()?))).unzip();
            require!(!gradients.is_empty(), "the loss depends on none of the {count} parameters");
            for ((name, parameter), gradient) in parameters.iter().zip(&gradients) {
                let (shape, given) = (parameter.shape(), gradient.checked_shape()?);
                require!(shape == given, "{name:?} is {shape}, but its gradient {given}");
            }
            let rate = graph.full([], 1.0) * learning_rate;
            require!(rate.shape().elements() == 1, "the learning rate is {}", rate.shape());

            let progress = Progress::new(module, self.accumulated_runs as i32);
            let pairs = parameters.iter().zip(gradients);
            let gradients: Vec<_> = pairs
                .map(|((name, _), gradient)| progress.mean_gradient(name, gradient.to(DType::F32)))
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
        let decayed_sum = |suffix: &str, keep: f32, new: Tensor<'g>| {
            let buffer = buffer(step.module, name, suffix, new);
            step.write(buffer, buffer * keep + new);
            buffer
        };
        let updated = match self.rule {
            Rule::AdamW { betas, eps } => {
                // 1 - beta^t, without the cancellation.
                let [correction, square_correction] =
                    betas.map(|beta| -(step.number * beta.ln().max(-50.0) as f32).expm1());
                // These come first, so that the three writes follow each other and share a dispatch.
                let (kept, step_size) =
                    (1.0 - step.rate * self.weight_decay, step.rate / correction);
                let [share, square_share] = betas.map(|beta| (1.0 - beta) as f32);
                let mean = decayed_sum("exp_avg", betas[0] as f32, gradient * share);
                // Not `gradient * gradient`, which would be merged with the norm's and stored.
                let square = gradient * (gradient * square_share);
                let square = decayed_sum("exp_avg_sq", betas[1] as f32, square);
                w * kept - mean / ((square / square_correction).sqrt() + eps) * step_size
            }
            Rule::Sgd { momentum } => {
                let slope = gradient + w * self.weight_decay;
                let is_plain = momentum == 0.0;
                w - step.rate
                    * if is_plain { slope } else { decayed_sum("momentum_buffer", momentum, slope) }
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

/// The L2 norm of all the tensors together.
fn norm<'g>(graph: &'g Graph, tensors: &[Tensor<'g>]) -> Tensor<'g> {
    let flat = |x: Tensor<'g>| x.flatten(0, -1);
    let (large, small): (Vec<_>, Vec<_>) =
        tensors.iter().copied().partition(|x| x.shape().elements() >= LARGE_GRADIENT);
    let small: Vec<_> = small.into_iter().map(flat).collect();
    let joined = (!small.is_empty()).then(|| graph.concat(&small, 0));
    let sums: Vec<_> = large.into_iter().chain(joined).map(|x| flat((x * x).sum(-1))).collect();
    graph.concat(&sums, 0).sum_all().sqrt()
}
