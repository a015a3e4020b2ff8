//! Losses, optimizers, and the ops that are steps of a backward pass.

use vkgraph::nn::{Init, Module, Optimizer};
use vkgraph::{DType, Pairing, Rope, Tensor};

use crate::case::Suite;
use crate::golden::{Goldens, golden};

pub fn add(suite: &mut Suite) {
    let mut golden = golden!(suite, "training");
    losses(&mut golden);
    optimizers(&mut golden);
    backward(&mut golden);
}

fn losses(golden: &mut Goldens<'_>) {
    for name in ["", "classes"] {
        golden.case("cross_entropy_loss", name, |[x, t]| vec![x.cross_entropy(t)]).sums();
    }
    golden
        .case("softmax_xent", "", |[x, targets, mask]| {
            let logits = mask.select(x, f32::NEG_INFINITY);
            let (loss, probabilities) = logits.segmented_cross_entropy(targets, &[0, 3, 4, 8]);
            vec![loss, probabilities]
        })
        .sums();
    golden.case("mse_loss", "", |[x, t]| vec![x.mse_loss(t)]).sums();
    golden.case("half_squared_error", "", |[x, t]| vec![(x - t) * (x - t) * 0.5]);
    golden
        .case("bce_with_logits", "", |[x, t, mask]| {
            vec![mask.select(x.bce_with_logits(t, 2.5), 0.0).sum(-1)]
        })
        .sums();
}

fn optimizers(golden: &mut Goldens<'_>) {
    let moments: &[&str] = &["w.exp_avg", "w.exp_avg_sq"];
    let tuned = Optimizer::adamw_with([0.0, 0.9], 0.1).weight_decay(0.3);
    for (op, name, optimizer, buffers) in [
        ("opt_step_adamw", "", Optimizer::adamw(), moments),
        ("opt_step_adamw", "all options", tuned, moments),
        ("opt_step_sgd", "", Optimizer::sgd(0.0).weight_decay(0.1), &[]),
        ("opt_step_sgd_momentum", "", Optimizer::sgd(0.9), &["w.momentum_buffer"]),
    ] {
        let case = golden.case(op, name, move |[start, gradients, rates]| {
            // A case runs more than once, so it starts by resetting its state.
            let (graph, module) = (start.graph(), Module::new(start.graph()));
            let zero = graph.full([], 0.0);
            graph.state("optimizer_runs", DType::I32, []).assign(zero);
            buffers.iter().for_each(|it| graph.state(it, DType::F32, start.shape()).assign(zero));
            let w = module.parameter("w", start.shape(), Init::Constant(0.0));
            w.assign(start);
            for step in 0..3 {
                let gradient = gradients.slice(0, step..=step).reshape(start.shape());
                let _norm = optimizer.apply(&module, &[gradient], rates.slice(0, step..=step));
            }
            vec![w]
        });
        case.sums();
    }
}

/// The gradient of `x`, where that of `y` is `dy`.
pub fn back<'g>(dy: Tensor<'g>, y: Tensor<'g>, x: Tensor<'g>) -> Vec<Tensor<'g>> {
    x.graph().gradients((dy * y).reshape([y.shape().elements()]).sum(0), &[x])
}

fn backward(golden: &mut Goldens<'_>) {
    golden.case("repeat_back", "", |[dy, x]| back(dy, x.repeat([2, 3]), x)).sums();
    golden.case("silu_back", "", |[dy, x]| back(dy, x.silu(), x));
    golden.case("rms_norm_back", "", |[dy, x]| back(dy, x.rms_norm(0.01), x)).sums();
    golden.case("soft_max_back", "", |[dy, x]| back(dy, (x * 0.5).softmax(), x)).sums();
    let rope = Rope::new(Pairing::Halves, 8, 100.0).magnitude(1.2);
    golden.case("rope_back", "", move |[dy, x, at]| back(dy, x.rope(at, &rope), x)).sums();
    golden.case("cross_entropy_loss_back", "", |[dy, x, t]| back(dy, x.cross_entropy(t), x)).sums();
}
