//! Composite ops on empty tensors: each gives the right shape or a building error.

use vkgraph::DType::{F32, I32};
use vkgraph::Interpolation::{Linear, Nearest};
use vkgraph::nn::Module;
use vkgraph::{Attention, Conv, Graph, GridSample, Limits, Options, Padding, Pairing, Plan, Pool};
use vkgraph::{Recurrence, Result, Rope, Stft, Tensor, Unmasking, UpFirDn};

use crate::devices::cpu;

type Op = for<'g> fn(&[Tensor<'g>]) -> Tensor<'g>;

/// Each row has the operands, the extents that may be 0, and the op. An operand is a word with a
/// letter or a digit for each axis, and with `#` in front it is `I32`.
macro_rules! ops {
    ($($operands:literal, $defined:literal, |$($x:ident),*| $op:expr;)*) => {
        &[$((stringify!($op), $operands, $defined, |operands| {
            let &[$($x),*] = operands else { panic!("{}", $operands) };
            $op
        })),*]
    };
}

const OPS: &[(&str, &str, &str, Op)] = ops! {
    "ab", "ab", |x| x.unsqueeze(1).squeeze(1).flatten(0, 1);
    "ab", "ab", |x| x.chunk::<2>(1)[1];
    "ab", "ab", |x| x.split(1, [0, x.extent(1)])[1];
    "ab", "ab", |x| x.graph().stack(&[x, x], 1);
    "ab", "ab", |x| x.clamp(0, 1).sign().round().leaky_relu(0.1).elu(1.0).hardswish();
    "ab", "ab", |x| x.xielu(1.0, 1.0, 1.0, 0.0).snake(x, x).swiglu_oai(x, 1.0, 7.0);
    "ab", "ab", |x| x.mean(1) + x.var(1, 1) + x.std(1, 0) + x.any(1) + x.all(1);
    "ab", "a", |x| x.min(1);
    "ab", "a", |x| x.argmax() + x.argmin();
    "#ab", "a", |x| x.argmax() + x.argmin();
    "ab", "b", |x| x.argmax_along(0) + x.argmin_along(0);
    "ab", "ab", |x| x.softmax_along(0) + x.log_softmax(0) + x.l2_norm(1e-9);
    "ab a1", "ab", |x, sinks| x.softmax_with_sinks(sinks);
    "ab", "ab", |x| x.sort(0).0 + x.sort_descending(1).0 + x.argsort_along(0);
    "ab", "b", |x| x.top_k_along(0, 2).0;
    "ab", "ab", |x| x.flip([0, 1]).roll([1, 2]).triu(0).tril(1);
    "ab", "ab", |x| x.repeat([2, 3]);
    "ab", "ab", |x| x.repeat([0, 3]);
    "ab", "ab", |x| x.diag_embed();
    "ab", "ab", |x| x.pad([[1, 2], [1, 0]], Padding::Constant(1.0));
    "ab", "a", |x| x.pad([[1, 1]], Padding::Reflect);
    "ab", "a", |x| x.pad([[1, 1]], Padding::Replicate);
    "ab", "a", |x| x.pad([[1, 1]], Padding::Circular);
    "a48", "a", |x| x.flatten(1, 2).quantize_q8_1().1;
    "abc #adc", "acd", |x, ids| x.gather(1, ids);
    "abc #ad2", "adbc", |x, ids| x.gather(2, ids.slice(1, ..0));
    "abc #d", "cd", |x, ids| x.index(&[ids, ids]);
    "ab #cb cb", "bc", |x, ids, values| x.scatter(0, ids, values).scatter_add(0, ids, values);
    "a4 b", "b", |x, values| x.as_strided_scatter(values, [1], 0);
    "ab", "ab", |x| x.nonzero(3).0;
    "ab #a", "a", |x, classes| x.cross_entropy(classes);
    "ab", "a", |x| x.cross_entropy(x);
    "ab", "ab", |x| x.mse_loss(x) + x.bce_with_logits(x, 1.0);
    "a4", "a", |x| x.segmented_cross_entropy(x, &[0, 2, 4]).0;
    "ncw", "nw", |x| x.group_norm(2, 1e-5);
    "ncw c", "ncw", |x, v| x.batch_norm(v, v, v, v, 1e-5);
    "ncw", "c", |x| Module::new(x.graph()).batch_norm(x, 0.1, 1e-5);
    "nchw mc33", "ncm", |x, w| x.conv(w, &Conv::new().padding([1]));
    "119 11k", "", |x, w| x.conv(w, &Conv::new());
    "ncw cmk", "ncm", |x, w| x.conv_transpose(w, &Conv::new().stride([2]));
    "nchw", "nc", |x| x.im2col([2, 2], &Conv::new());
    "ntc", "nc", |x| x.col2im_1d(2, 1, 0);
    "nct ck", "nc", |x, w| x.repeat([2]).ssm_conv(w);
    "nchw", "nc", |x| x.max_pool(&Pool::new([2, 2])).0 + x.avg_pool(&Pool::new([2, 2]));
    "nw", "n", |x| x.repeat([10]).max_pool(&Pool::new([40])).0;
    "nw", "n", |x| x.avg_pool(&Pool::new([2]).padding([1]).counts_padding(false));
    "nchw", "nc", |x| x.adaptive_avg_pool([3, 2]) + x.adaptive_avg_pool([1, 1]);
    "nhw", "n", |x| x.interpolate([3, 5], Nearest);
    "nhw", "n", |x| x.interpolate([3, 5], Linear { align_corners: false });
    "nchw npq2", "ncpq", |x, grid| x.grid_sample(grid, &GridSample::new());
    "n4hd nqh1p2 nqh1p", "nqdh", |x, at, weights| x.ms_deform_attn(&[[2, 2]], at, weights);
    "nchw mc11 n2hw", "nm", |x, w, offsets| x.deform_conv(w, offsets, None, &Conv::new());
    "nchw mc11 nc", "ncm", |x, w, style| x.modulated_conv(w, style, Some(1e-8), &Conv::new());
    "nchw fg", "nc", |x, taps| x.upfirdn(taps, &UpFirDn::new().up([2, 2]));
    "nchw n922hw", "nc", |x, logits| x.convex_upsample(logits);
    "nchw", "nchw", |x| x.pixel_shuffle(2).pixel_unshuffle(2);
    "nchw", "nc", |x| x.window_partition(2).window_reverse(x.extent(2), x.extent(3));
    "nr2hd 7d 3d", "ndh", |x, v, h| x.decomposed_rel_pos_attention(x, x, v, h, 1.0);
    "an2", "an", |x| x.fft().ifft();
    "an", "a", |x| x.rfft().irfft(x.extent(1));
    "an 2", "a", |x, w| x.stft(w, &Stft::new(2, 1));
    "af22 2", "af", |x, w| x.istft(w, &Stft::new(2, 1), 3);
    "ab2", "ab", |x| x.complex_mul(x).complex_abs();
    "ad kd", "ad", |x, words| x.vq_encode(words).0;
    "a2", "a", |x| x.fsq_quantize(&[3, 5]).1;
    "nct ck", "nt", |x, w| {
        let shape = [x.extent(0), x.extent(1), w.extent(1).saturating_sub(1)];
        x.causal_conv_update(w, x.graph().state("history", F32, shape), 1)
    };
    "ab #4", "ab", |x, seed| seed.randn(x.shape()) + seed.randn_truncated(x.shape(), -1.0, 1.0);
    "ab #4", "a", |x, seed| x.sample_logits(seed, 1.0, 2, 0.9);
    "tcv #ct #4", "tc", |x, ids, seed| x.masked_diffusion_scores(ids, seed, &Unmasking::new(0)).1;
    "n #s", "n", |x, offsets| x.segment_softmax_stats(offsets);
    "a", "a", |x| x.timestep_embedding(6, 1e4);
    "bthd #t", "bth", |x, at| x.rope(at, &Rope::new(Pairing::Halves, 2, 1e4).offset(2));
    "bsr", "brs", |x| x.sinkhorn(2, 1e-6);
    "bsd bsr", "bsdr", |x, mixing| x.mix_streams(mixing);
    "bthd bsd bth", "bthsd", |x, keys, weights| x.lightning_indexer(keys, weights);
    "bthp bth hn btgn bhpn", "bhpt", |x, dt, a, b, s| x.ssm_scan(dt, a, b, b, Recurrence::new(s)).0;
    "bthd hd bhdd", "bdht", |x, bonus, s| x.rwkv_wkv6(x, x, x, bonus, Recurrence::new(s)).0;
    "bthd bhdd", "bdht", |x, s| x.rwkv_wkv7(x, x, x, x, x, Recurrence::new(s)).0;
    "bthd bth bhdd", "bdt", |x, beta, s| x.gated_delta_net(x, x, x, beta, 1.0, Recurrence::new(s)).0;
    "tbi hi hh", "tbih", |x, w, u| x.lstm(w.repeat([4, 1]), u.repeat([4, 1]), None, None).2;
    "tbi hi hh", "tbih", |x, w, u| x.gru(w.repeat([3, 1]), u.repeat([3, 1]), None, None).0;
    "ab", "ab", |x| Module::new(x.graph()).linear(x, 3);
    "ab", "ab", |x| Module::new(x.graph()).dropout(x, 0.5);
    "ab", "ab", |x| Module::new(x.graph()).layer_norm(x, 1e-5);
    "#ab", "ab", |x| Module::new(x.graph()).embedding(x, 3, 2);
    "nte nse", "nts", |x, context| Module::new(x.graph()).attention(x, context, 2, Attention::new());
};

/// Builds, plans, runs and differentiates an op whose extent `letter` is `len`, and whose other letters are 4.
fn shape_of(op: Op, operands: &str, letter: char, len: usize) -> Result<Vec<usize>> {
    let g = Graph::new();
    let extent =
        |c: char| c.to_digit(10).map_or(if c == letter { len } else { 4 }, |it| it as usize);
    let operand = |word: &str| {
        let zeros =
            g.full(word.trim_start_matches('#').chars().map(extent).collect::<Vec<_>>(), 0.0);
        if word.starts_with('#') { zeros.cast(I32) } else { zeros }
    };
    let mut operands: Vec<_> = operands.split(' ').map(operand).collect();
    let y = op(&operands);
    g.output("y", y);
    g.check()?;
    if len == 0 {
        Plan::new(&g, &Limits::default(), &Options::default())?;
        let mut program = cpu().compile(&g, &Default::default())?;
        for info in program.state().tensors() {
            program.state().set_bytes(&info.name, &vec![0; info.bytes()])?;
        }
        program.compute()?;

        operands.retain(|x| x.dtype() == F32);
        let shape = y.shape().to_vec();
        let _ = g.gradients_where_used(y.cast(F32).flatten(0, -1).sum(0), &operands);
        match g.check() {
            Err(error) if !error.to_string().contains("has no gradient") => panic!("{error}"),
            _ => return Ok(shape),
        }
    }
    Ok(y.shape().to_vec())
}

#[test]
fn every_extent_of_every_op_can_be_zero_or_is_refused() {
    let mut failures = Vec::new();
    for &(name, operands, defined, op) in OPS {
        for letter in ('a'..='z').filter(|&letter| operands.contains(letter)) {
            let shape = |len| shape_of(op, operands, letter, len);
            let outcome = std::panic::catch_unwind(|| match shape(0) {
                Err(vkgraph::Error::Graph { .. }) if !defined.contains(letter) => Ok(()),
                Err(error) => Err(error.to_string()),
                Ok(got) if !defined.contains(letter) => Err(format!("it gives {got:?}")),
                Ok(got) => {
                    // The result's extents are linear in the operands'.
                    let (once, twice) = (shape(4).unwrap(), shape(8).unwrap());
                    let wanted: Vec<_> = once.iter().zip(twice).map(|(a, b)| 2 * a - b).collect();
                    if got == wanted { Ok(()) } else { Err(format!("{got:?}, not {wanted:?}")) }
                }
            });
            if let Err(why) = outcome.unwrap_or_else(|_| Err("it panicked".to_owned())) {
                failures.push(format!("{name} on {operands} with {letter} = 0: {why}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn empty_operands_can_give_values() {
    let g = Graph::new();
    let (empty, no_ids) = (g.full([1, 0], 0.0), g.arange(0).unsqueeze(0));
    let values = |x: Tensor<'_>| x.cast(F32).evaluate::<f32>().unwrap();
    for undefined in [empty.mean(1), empty.var(1, 0), empty.std(1, 1), empty.mse_loss(empty)] {
        assert!(values(undefined)[0].is_nan());
    }
    assert_eq!([values(empty.any(1)), values(empty.all(1))], [[0.0], [1.0]]);
    assert_eq!(values(empty.pad([[1, 1]], Padding::Constant(7.0))), [7.0, 7.0]);
    assert_eq!(values(g.full([1, 2], 3.0).scatter(1, no_ids, empty)), [3.0, 3.0]);
    let (no_tokens, start) = (g.full([1, 0, 1, 1], 0.0), g.full([1, 1, 1, 1], 5.0));
    let kept =
        no_tokens.gated_linear_attn(no_tokens, no_tokens, no_tokens, 1.0, Recurrence::new(start));
    assert_eq!(values(kept.1), [5.0]);
    let (weight, start) = (g.full([3, 1], 1.0), Some(g.full([1, 1], 5.0)));
    assert_eq!(values(g.full([0, 1, 1], 0.0).gru(weight, weight, None, start).1), [5.0]);
    let (places, count) = empty.nonzero(1);
    assert_eq!((values(places), values(count)), (vec![-1.0, -1.0], vec![0.0]));
}
