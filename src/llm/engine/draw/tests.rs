use super::*;
use crate::llm::{Sampler, Sampling};
use crate::{Device, DeviceId};

const ROWS: usize = 8;
const VOCABULARY: usize = 5003;

fn logit(seed: usize, token: usize) -> f32 {
    let hashed = ((seed * VOCABULARY + token) as u32).wrapping_mul(0x9e37_79b1).rotate_left(9);
    let uniform = (f64::from(hashed.wrapping_mul(0x85eb_ca6b)) + 1.0) / 2_f64.powi(32);
    -uniform.ln() as f32 - 6.0
}

/// Row by row: the settings, and whether the device must settle every draw.
fn samplings(seed: u64) -> [(Sampling, bool); ROWS] {
    let usual = Sampling { seed, ..Sampling::default() };
    let open = Sampling { top_k: 0, min_p: 0.0, top_p: 1.0, ..usual.clone() };
    [
        (usual.clone(), true),
        (Sampling { temperature: 0.0, repeat_penalty: 3.0, ..usual.clone() }, true),
        (Sampling { top_k: 128, min_p: 0.0, temperature: 3.0, ..usual.clone() }, true),
        (Sampling { temperature: 1.3, ..open.clone() }, true),
        (Sampling { min_p: 0.001, temperature: 2.0, repeat_penalty: 1.5, ..open.clone() }, true),
        (Sampling { top_p: 0.3, ..open.clone() }, true),
        (Sampling { top_p: 0.999, ..open }, false),
        (Sampling { top_k: 129, ..usual }, false),
    ]
}

fn assert_draws_as_the_host(device: &Device) {
    let info = TensorInfo::new("logits", DType::F32, [2 * ROWS, VOCABULARY]);
    let state = device.state(std::slice::from_ref(&info)).unwrap();
    let draw = Draw { rows: ROWS, vocabulary: VOCABULARY, is_full: true };
    let mut program = device.compile_with(&draw.graph(&info), &[], &state).unwrap();
    for seed in 1..7 {
        let raw: Vec<f32> = (0..VOCABULARY).map(|token| logit(seed, token)).collect();
        state.set("logits", &raw.repeat(2 * ROWS)).unwrap();
        let ranked = crate::llm::sampler::ranked(&raw, 3).unwrap();
        // The mask is shorter than the vocabulary, and the likeliest token is a recent one.
        let mask = (seed % 2 == 1).then(|| vec![0x7fff_fff6_u32; 150]);
        let (history, (biased, bias)) = ([ranked[0]], (ranked[1], -2.0));
        let mut adjusted = raw.clone();
        adjusted[biased as usize] += bias;
        for (token, logit) in adjusted.iter_mut().enumerate() {
            let word = mask.as_ref().map_or(!0, |mask| mask.get(token / 32).copied().unwrap_or(0));
            *logit += if word >> (token % 32) & 1 == 1 { 0.0 } else { f32::NEG_INFINITY };
        }

        let samplings = samplings(seed as u64);
        let mut orders = samplings.each_ref().map(|(sampling, _)| {
            let edits = vec![
                Edit { token: biased, bias, penalty: 1.0 },
                Edit { token: history[0], bias: 0.0, penalty: sampling.repeat_penalty },
            ];
            let chain = Sampler::new(sampling).unwrap().chain(0)?;
            Some(Order { chain, edits, mask: mask.clone(), logprobs: Some(3) })
        });
        draw.set(&mut program, &mut orders).unwrap();
        program.submit().unwrap();
        let total = raw.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        for (drawn, (sampling, settles)) in
            draw.get(&mut program, &orders).unwrap().into_iter().zip(samplings)
        {
            assert_eq!(drawn.is_some(), settles, "{sampling:?}");
            let Some(Drawn { token, logprob, top }) = drawn else { continue };
            let expected = Sampler::new(&sampling).unwrap().sample(&adjusted, &history).unwrap();
            assert_eq!(token, expected, "{sampling:?}");
            assert!(top.iter().map(|it| it.0).eq(ranked.iter().copied()));
            for (token, logprob) in top.into_iter().chain([(token, logprob.unwrap())]) {
                assert!((logprob - (raw[token as usize] - total)).abs() < 1e-4);
            }
        }
    }

    for bad in [f32::NAN, f32::INFINITY] {
        let mut logits = vec![0.0; 2 * ROWS * VOCABULARY];
        logits.iter_mut().skip(4000).step_by(VOCABULARY).for_each(|logit| *logit = bad);
        state.set("logits", &logits).unwrap();
        let mut orders = samplings(0).map(|(sampling, _)| {
            let chain = Sampler::new(&sampling).unwrap().chain(0)?;
            Some(Order { chain, edits: Vec::new(), mask: None, logprobs: None })
        });
        draw.set(&mut program, &mut orders).unwrap();
        program.submit().unwrap();
        assert!(draw.get(&mut program, &orders).unwrap().iter().all(Option::is_none));
    }
}

#[test]
fn the_cpu_draws_what_the_sampler_would() {
    assert_draws_as_the_host(&Device::open(DeviceId::Cpu).unwrap());
}

#[test]
fn vulkan_draws_what_the_sampler_would() {
    assert_draws_as_the_host(&Device::open(DeviceId::Vulkan(0)).unwrap());
}
