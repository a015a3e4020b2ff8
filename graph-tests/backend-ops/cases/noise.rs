//! Random numbers, what is sampled with them, and the quantizers of codecs.

use vkgraph::DType::{BF16, F16, F32, I32};
use vkgraph::Unmasking;

use super::INF;
use super::sources::{in_state, with_strided_twins};
use crate::case::Suite;
use crate::data::Fill;
use crate::golden::golden;

pub fn add(suite: &mut Suite) {
    for family in [distributions, sampling, codecs] {
        with_strided_twins(suite, family);
    }
}

fn distributions(suite: &mut Suite) {
    let mut golden = golden!(suite, "noise");
    golden.case("rand_uniform", "across a carry", |[seed]| vec![seed.rand_uniform([3, 7])]).exact();
    let advanced = golden.case("rand_uniform", "from advanced seeds", |[seed]| {
        let far = seed.advance_seed(u64::MAX - (5 << 32)).advance_seed((5 << 32) + 16);
        let seeds = [seed.advance_seed(0), seed.advance_seed(8), seed.advance_seed(9), far];
        seeds.map(|seed| seed.rand_uniform([5])).into()
    });
    advanced.exact().full();
    golden.case("randn", "", |[seed]| vec![seed.randn([9, 23])]).sums();
    golden.case("rand_bernoulli", "", |[seed]| vec![seed.rand_uniform([3, 7]).lt(0.3)]).exact();
    for (name, low, high) in [("", -0.5, 1.0), ("far out", 2.25, 2.75)] {
        golden
            .case("randn_truncated", name, move |[seed]| {
                vec![seed.randn_truncated([3, 7], low, high)]
            })
            .sums()
            .quick_if(name.is_empty());
    }
    let bound = (6.0_f32 / (3.0 + 7.0)).sqrt();
    golden.case("xavier_init", "", move |[seed]| {
        vec![(seed.rand_uniform([3, 7]) * 2.0 - 1.0) * bound]
    });

    let many =
        suite.case("randn", "100003", |s| s.output(s.ints([4], Fill::Typical).randn([100_003])));
    many.sums().full();
    let passes = suite.case("randn_truncated", "in passes, without an upper bound", |s| {
        s.output(s.ints([4], Fill::Typical).randn_truncated([4099], 2.0, f32::INFINITY));
    });
    passes.full();
}

fn sampling(suite: &mut Suite) {
    let mut golden = golden!(suite, "noise");
    for (name, temperature, top_k, top_p) in [
        ("nucleus", 0.8, 5, 0.75),
        ("of all", 1.5, 0, 1.0),
        ("top k", 1.0, 3, 1.0),
        ("greedy", 0.0, 0, 1.0),
    ] {
        let case = golden.case("sample_logits", name, move |[logits, seed]| {
            vec![logits.sample_logits(seed, temperature, top_k, top_p)]
        });
        case.quick_if(name == "nucleus");
    }
    let plain = Unmasking::new(4).layer_penalty(0.5);
    let noisy = plain.guidance(1.5).class_sampling(3.0, 0.4).position_temperature(2.0);
    for (name, options) in [("", plain), ("noisy", noisy)] {
        let case = golden.case("masked_diffusion_scores", name, move |[logits, tokens, seed]| {
            <[_; 3]>::from(logits.masked_diffusion_scores(tokens, seed, &options)).into()
        });
        case.sums().quick_if(name.is_empty());
    }
    golden.case("masked_diffusion_commit", "", |[tokens, steps, predictions, places, step]| {
        let (tokens, steps) = (in_state("tokens", tokens), in_state("steps", steps));
        tokens.set_rows(places.slice(0, ..4), predictions.get_rows(places.slice(0, ..4)));
        steps.set_rows(places.slice(0, ..4), step);
        vec![tokens, steps]
    });

    for (temperature, top_k, top_p) in [(0.3, 0, 0.9), (1e-40, 5000, 0.0)] {
        let name = format!("long rows at {temperature:e}, with the counter in state");
        let case = suite.case("sample_logits", name, move |s| {
            let logits = s.input(F16, [3, 1031], Fill::bell(4.0).with(-INF, |at| at % 3 == 0));
            let seed = s.state(I32, [4]);
            s.output(logits.sample_logits(seed, temperature, top_k, top_p));
            seed.assign(seed.advance_seed(3));
        });
        case.full();
    }
    let large = suite.case("masked_diffusion_scores", "1025 classes", |s| {
        let options = Unmasking::new(1024).guidance(2.0).class_sampling(1.0, 0.3);
        let tokens = s.ints([3, 7], Fill::cycle(&[1024.0, 5.0, 1024.0, -1.0]));
        let (prediction, score, confidence) = s.floats([14, 3, 1025]).masked_diffusion_scores(
            tokens,
            s.ints([4], Fill::Typical),
            &options,
        );
        [prediction, score, confidence].into_iter().for_each(|y| s.output(y));
    });
    large.sums().full();
}

fn codecs(suite: &mut Suite) {
    let mut golden = golden!(suite, "noise");
    for name in ["", "far from the origin"] {
        let case =
            golden.case("vq_encode", name, |[x, words]| <[_; 2]>::from(x.vq_encode(words)).into());
        case.exact().quick_if(name.is_empty());
    }
    golden.case("fsq_quantize", "", |[x]| <[_; 2]>::from(x.fsq_quantize(&[8, 5, 2])).into());
    let streamed = golden.case("causal_conv_1d_update", "", |[x, w, bias]| {
        let history = in_state("history", x.graph().full([2, 3, 4], 0.0));
        let chunks = [0..1, 1..9].map(|chunk| x.slice(2, chunk).causal_conv_update(w, history, 2));
        vec![x.graph().concat(&chunks, 2) + bias, history]
    });
    streamed.sums();

    let large = suite.case("vq_encode", "1031 f16 codewords", |s| {
        let (words, ids) = s.floats([2, 19, 33]).vq_encode(s.weight(F16, [1031, 33]));
        [words, ids].into_iter().for_each(|y| s.output(y));
    });
    large.exact().full();
    let wide = suite.case("fsq_quantize", "31 bits of infinite and bf16 inputs", |s| {
        let x = Fill::Typical.with(INF, |at| at % 11 == 0).with(-INF, |at| at % 13 == 0);
        let (values, codes) = s.input(BF16, [67, 3], x).fsq_quantize(&[2048, 1024, 1024]);
        [values, codes].into_iter().for_each(|y| s.output(y));
    });
    wide.full();
    let narrow = suite.case("causal_conv_1d_update", "f16 history", |s| {
        let (x, w) = (s.floats([1, 3, 67]).transpose(1, 2), s.weight(F32, [67, 7]));
        s.output(x.causal_conv_update(w, s.state(F16, [1, 67, 18]), 3));
    });
    narrow.sums().full();
}
