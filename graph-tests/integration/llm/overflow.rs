//! Results that are not finite are an error that names the cause, unless they can be avoided.

use vkgraph::DType;
use vkgraph::llm::{Feed, Logits, Session, SessionOptions};

use super::refusals::assert_refused;
use super::tiny::{Tiny, VOCABULARY};
use super::{PEER_TOLERANCE, assert_close, devices, golden, options, tokens};

pub const OVERFLOW: &str = "overflow the F16 KV cache; use an F32 cache";

/// A power of two, so that a model computes the same with it, but for the cache's range.
const LARGE: f32 = 131_072.0;

pub fn with_large_values(name: &str) -> Tiny {
    Tiny::named(name).multiplied("attn_v.", LARGE).multiplied("attn_output.weight", 1.0 / LARGE)
}

/// Only a few keys overflow, so a softmax or a soft cap could hide them.
fn with_large_keys(name: &str) -> Tiny {
    Tiny::named(name).multiplied("0.attn_k.", LARGE / 4.0).multiplied("0.attn_q.", 4.0 / LARGE)
}

fn sessions(tiny: &Tiny, change: fn(&mut SessionOptions)) -> Vec<Session> {
    let model = tiny.open().unwrap();
    devices().iter().map(|device| Session::new(&model, device, &options(change)).unwrap()).collect()
}

#[test]
fn an_overflow_of_the_cache_is_named_with_a_remedy_that_works() {
    for name in ["llama", "gemma2"] {
        for tiny in [with_large_values(name), with_large_keys(name)] {
            for mut session in sessions(&tiny, |_| ()) {
                assert_refused(session.feed(&tokens(), Logits::All), OVERFLOW);
                assert_refused(session.feed(&[1], Logits::Last), OVERFLOW);
                let wide = options(|options| options.cache_type = DType::F32);
                let mut session = session.reconfigure(&wide).unwrap();
                let logits = session.feed(&tokens(), Logits::All).unwrap();
                assert_close(logits, &golden(name), PEER_TOLERANCE, name);
            }
        }
    }
}

#[test]
fn rounding_the_activations_for_quantized_weights_does_not_hide_it() {
    let tiny = Tiny::named("mixtral").multiplied("attn_v.", LARGE).quantized(DType::Q8_0);
    for mut session in sessions(&tiny, |_| ()) {
        assert_refused(session.feed(&[1], Logits::Last), OVERFLOW);
        assert_refused(session.feed(&tokens(), Logits::Last), OVERFLOW);
    }
}

#[test]
fn an_embedding_needs_no_cache_unless_its_text_takes_several_steps() {
    let text = [1, 24, 12, 9, 34, 21, 25, 13, 7, 15, 2];
    for mut session in sessions(&with_large_values("bert"), |options| options.batch = 4) {
        assert_close(&session.embed(&text).unwrap(), &golden("bert"), 5e-4, "an encoder");
    }
    let expected = sessions(&Tiny::named("llama"), |_| ())[0].embed(&text).unwrap();
    for mut session in sessions(&with_large_values("llama"), |options| options.batch = 16) {
        assert_close(&session.embed(&text).unwrap(), &expected, 5e-4, "a decoder");
        assert_refused(session.embed(&tokens()), OVERFLOW);
    }
}

#[test]
fn other_causes_are_not_blamed_on_the_cache() {
    let damaged = Tiny::named("llama").multiplied("blk.1.ffn_up", f32::NAN);
    for mut session in sessions(&damaged, |_| ()) {
        let cause = "\"blk.1.ffn_up.weight\" holds values that are not finite";
        assert_refused(session.feed(&[1], Logits::Last), cause);
        assert_refused(session.embed(&[1]), cause);
    }
    let huge = Tiny::named("llama").multiplied("ffn_up", 1e30).multiplied("ffn_gate", 1e30);
    for mut session in sessions(&huge, |_| ()) {
        assert_refused(session.feed(&[1], Logits::Last), "activations overflow F32");
    }
}

#[test]
fn a_sequence_that_overflows_does_not_fail_the_others() {
    // The values of only some tokens are too large.
    let tiny = Tiny::named("llama").multiplied("0.attn_v.", 28_000.0);
    for mut session in sessions(&tiny, |options| options.sequences = 2) {
        let mut alone = |token: u32| {
            let logits = session.feed(&[token], Logits::Last).map(<[f32]>::to_vec);
            session.truncate(0, 0).unwrap();
            logits.ok()
        };
        let (healthy, expected) = (0..40).find_map(|id| Some(([id], alone(id)?))).unwrap();
        let sick = [(0..40).find(|&id| alone(id).is_none()).unwrap()];
        let feeds = [Feed::new(0, &healthy, Logits::Last), Feed::new(1, &sick, Logits::Last)];
        assert_close(
            &session.feed_batch(&feeds).unwrap()[..VOCABULARY],
            &expected,
            1e-3,
            "beside it",
        );
        session.check_finite(0).unwrap();
        assert_refused(session.check_finite(1), OVERFLOW);
        assert!(matches!(session.check_finite(1), Err(vkgraph::Error::NotFinite(_))));
    }
}
