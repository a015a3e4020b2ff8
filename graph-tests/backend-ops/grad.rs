//! `backend-ops grad`: compares the gradients of the golden cases with PyTorch's, and with finite
//! differences, on each tier of the device.

use std::sync::Arc;

use vkgraph::{DType, Device, Tensor};

use crate::case::{Case, Set, Suite};
use crate::data::{Fill, Rng};
use crate::golden::Golden;
use crate::scene::{Readback, Scene};
use crate::{Common, Outcome, ops, test};

/// The elements of each variable at which differences are taken.
const PROBES: usize = 12;
/// The step, relative to the element. Rounding grows below it, and curvature above.
const STEP: f64 = 1.0 / 512.0;
/// How far a gradient may be outside its two differences, relative to a typical one.
const SLACK: f64 = 1e-2;

pub fn run(common: &Common, options: &test::Options) -> Outcome {
    let cases = common.select(&[Set::Quick, Set::Full]);
    test::run_cases(common, options, &differentiated(cases))
}

/// For each golden case that has gradients, one whose outputs are those.
fn differentiated(cases: Vec<Case>) -> Vec<Case> {
    let mut suite = Suite::default();
    for Case { op, name, golden, mut tolerance, .. } in cases {
        let Some(forward) = golden.filter(|golden| !golden.gradients.is_empty()) else { continue };
        let source = Arc::clone(&forward);
        let case = suite.case(op, "", move |scene| {
            let inputs = source.declare_inputs(scene);
            let variables: Vec<_> = source.gradients.iter().map(|(at, _)| inputs[*at]).collect();
            let loss = weighted_sum(&(source.build)(&inputs));
            scene.graph.gradients(loss, &variables).into_iter().for_each(|it| scene.output(it));
        });
        // A gradient is a sum, and goes through the stages of the forward pass and back.
        (tolerance.exact, tolerance.sums) = (false, true);
        tolerance.stages = 2 * tolerance.stages.max(1);
        (case.name, case.tolerance, case.differentiates) = (name, tolerance, Some(forward));
    }
    suite.cases
}

/// As in `harness.py`: the weight of an output's element in the sum that is differentiated.
fn cotangent(output: usize, index: usize) -> f32 {
    (((index * 7 + output * 3) % 11) as f32 - 4.5) / 4.0
}

fn weighted_sum<'g>(outputs: &[Tensor<'g>]) -> Tensor<'g> {
    let floats = outputs.iter().enumerate().filter(|(_, y)| y.dtype() != DType::I32);
    let terms = floats.map(|(output, y)| {
        let count = y.shape().elements();
        let weights: Vec<f32> = (0..count).map(|index| cotangent(output, index)).collect();
        (y.reshape([count]) * y.graph().constant(&weights, [count])).sum(0)
    });
    terms.reduce(|sum, term| sum + term).expect("a case with gradients has a float output")
}

/// What the forward pass alone says about one element of a gradient. That lies between the two
/// one-sided differences, also at a kink.
pub struct Bracket {
    variable: usize,
    index: usize,
    low: f64,
    high: f64,
}

/// Takes finite differences on the reference device, with `F32` inputs.
pub fn brackets(op: &str, forward: &Golden, reference: &Device) -> Outcome<Vec<Bracket>> {
    if ops::has_surrogate_gradient(op) {
        return Ok(Vec::new());
    }
    let scene = Scene::new(op, false);
    let declare = |Readback { info, values }: &Readback| {
        let dtype = if info.dtype.is_float() { DType::F32 } else { info.dtype };
        scene.input(dtype, &info.shape, Fill::cycle(values))
    };
    let inputs: Vec<_> = forward.inputs.iter().map(declare).collect();
    (forward.build)(&inputs).into_iter().for_each(|y| scene.output(y));
    let data = scene.data()?;
    let mut program = data.compile(&scene.graph, reference)?;
    let center = data.run(&mut program)?;

    let mut brackets = Vec::new();
    for (variable, (position, wanted)) in forward.gradients.iter().enumerate() {
        let counts: Vec<_> = (0..center.len()).map(|it| flows(forward, it, *position)).collect();
        let name = program.inputs()[*position].name.clone();
        let mut x: Vec<f32> = forward.inputs[*position].values.iter().map(|&x| x as f32).collect();
        let finite = wanted.values.iter().filter(|it| it.is_finite());
        let typical = (finite.map(|it| it * it).sum::<f64>() / x.len() as f64).sqrt();
        for index in Rng::new(op).shuffled(x.len()).into_iter().take(PROBES) {
            let original = x[index];
            let mut slopes = Vec::new();
            for direction in [-STEP, STEP] {
                x[index] += (direction * f64::from(original.abs().max(0.25))) as f32;
                let step = f64::from(x[index] - original);
                program.set(&name, &x)?;
                program.compute()?;
                let (rise, noise) = rise(&center, &data.read(&mut program)?, &counts);
                let slack = noise / step.abs() + SLACK * typical.max(wanted.values[index].abs());
                slopes.extend([rise / step - slack, rise / step + slack]);
                x[index] = original;
            }
            // A step may leave the function's domain.
            if slopes.iter().all(|slope| slope.is_finite()) {
                slopes.sort_by(f64::total_cmp);
                brackets.push(Bracket { variable, index, low: slopes[0], high: slopes[3] });
            }
        }
        program.set(&name, &x)?;
    }
    if brackets.is_empty() {
        return Err("no finite difference could be taken".into());
    }
    Ok(brackets)
}

/// Whether an output has a gradient for an input. An integer or a detached statistic has none.
fn flows(forward: &Golden, output: usize, input: usize) -> bool {
    let scene = Scene::new("", false);
    let inputs = forward.declare_inputs(&scene);
    let y = (forward.build)(&inputs)[output];
    scene.graph.gradients(y.reshape([y.shape().elements()]).sum(0), &[inputs[input]]);
    scene.graph.check().is_ok()
}

/// The change in the weighted sum of the outputs that count, and how much of it may be rounding.
fn rise(before: &[Readback], after: &[Readback], counts: &[bool]) -> (f64, f64) {
    let (mut rise, mut noise) = (0.0, 0.0);
    for (output, (before, after)) in before.iter().zip(after).enumerate() {
        let precision = match before.info.dtype {
            _ if !counts[output] => continue,
            DType::F16 => 1.0 / 1024.0,
            DType::BF16 => 1.0 / 128.0,
            _ => f64::from(f32::EPSILON),
        };
        for (index, (old, new)) in before.values.iter().zip(&after.values).enumerate() {
            if old.is_finite() {
                let weight = f64::from(cotangent(output, index));
                rise += weight * (new - old);
                noise += (weight * old * precision).powi(2);
            }
        }
    }
    (rise, 2.0 * f64::sqrt(noise))
}

impl Bracket {
    pub fn check(&self, gradients: &[Readback]) -> Result<(), String> {
        let Self { variable, index, low, high } = *self;
        let Readback { info, values } = &gradients[variable];
        let got = values[index];
        let message = || {
            format!("{info}: element {index} is {got}, but finite differences give {low} to {high}")
        };
        (low..=high).contains(&got).then_some(()).ok_or_else(message)
    }
}

#[cfg(test)]
mod tests {
    use vkgraph::DeviceId;

    use super::*;
    use crate::cases;

    #[test]
    fn every_differentiable_op_has_a_case() {
        let cases = differentiated(cases::all());
        let lacks_case = |op: &&str| cases.iter().all(|case| ops::parse(op) != Ok(case.op));
        assert_eq!(ops::DIFFERENTIABLE.split(' ').filter(lacks_case).collect::<Vec<_>>(), [""; 0]);
    }

    #[test]
    fn finite_differences_catch_a_gradient_that_is_five_percent_off() {
        let case = differentiated(cases::all()).into_iter().find(|it| it.op == "mse_loss").unwrap();
        let forward = case.differentiates.unwrap();
        let brackets = brackets(case.op, &forward, &Device::open(DeviceId::Cpu).unwrap()).unwrap();
        let passes = |factor: f64| {
            let mut gradients = forward.expected_gradients();
            gradients[0].values.iter_mut().for_each(|it| *it *= factor);
            brackets.iter().all(|bracket| bracket.check(&gradients).is_ok())
        };
        assert!(passes(1.0) && !passes(1.05));
    }
}
