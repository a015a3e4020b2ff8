//! Chunked prompts, rollback, several sequences, cache types and memory.

use vkgraph::llm::{Feed, Logits, Placement, Session};
use vkgraph::{DType, Device};

use super::tiny::{Tiny, VOCABULARY};
use super::{PEER_TOLERANCE, assert_close, cpu, devices, golden, options, session, tokens, vulkan};

fn on_each_device(names: [&str; 2]) -> impl Iterator<Item = (&str, Device)> {
    devices().into_iter().flat_map(move |device| names.map(|name| (name, device.clone())))
}

fn row(logits: &[f32], position: usize) -> &[f32] {
    &logits[position * VOCABULARY..][..VOCABULARY]
}

#[test]
fn a_prompt_may_take_several_padded_steps() {
    let (tokens, expected) = (tokens(), golden("qwen3moe"));
    for device in devices() {
        let mut session = session("qwen3moe", &device, |options| options.batch = 8);
        let last = session.feed(&tokens, Logits::Last).unwrap();
        assert_close(last, row(&expected, 20), PEER_TOLERANCE, "the last row");
        session.truncate(0, 0).unwrap();
        assert!(session.feed(&tokens[..5], Logits::None).unwrap().is_empty());
        let rest = session.feed(&tokens[5..], Logits::All).unwrap();
        assert_close(rest, &expected[5 * VOCABULARY..], PEER_TOLERANCE, "the other rows");
    }
}

#[test]
fn a_shared_prefix_is_kept_and_the_rest_leaves_no_trace() {
    for (name, device) in on_each_device(["gemma2", "qwen35"]) {
        let (tokens, expected) = (tokens(), golden(name));
        let mut session = session(name, &device, |_| ());
        session.feed(&[&tokens[..17], &[39; 12]].concat(), Logits::None).unwrap();
        for kept in [17, 20] {
            let rest = session.reuse_prefix(0, &tokens).unwrap();
            assert_eq!(rest, &tokens[kept..]);
            let last = session.feed(rest, Logits::Last).unwrap();
            assert_close(last, row(&expected, 20), PEER_TOLERANCE, "after a rollback");
            assert_eq!(session.tokens(0).unwrap(), tokens);
        }
    }
}

#[test]
fn sequences_join_and_leave_and_get_the_logits_that_they_would_alone() {
    for (name, device) in on_each_device(["gpt-oss", "mamba2"]) {
        let (tokens, expected) = (tokens(), golden(name));
        let mut session = session(name, &device, |options| {
            (options.sequences, options.context) = (6, Some(tokens.len()));
        });
        let mut held = [0; 6];
        // The second step has fewer tokens than there are sequences.
        let steps = [
            [9, 0, 3, 0, 0, 0],
            [0, 0, 2, 0, 0, 1],
            [1, 4, 1, 2, 1, 0],
            [11, 1, 0, 1, 1, 2],
            [2, 1, 1, 1, 1, 1],
        ];
        for lens in steps {
            if held[0] == tokens.len() {
                session.truncate(0, 0).unwrap();
                held[0] = 0;
            }
            let active: Vec<usize> = (0..6).rev().filter(|&i| lens[i] > 0).collect();
            let feed = |&i: &usize| Feed::new(i, &tokens[held[i]..][..lens[i]], Logits::Last);
            let logits = session.feed_batch(&active.iter().map(feed).collect::<Vec<_>>()).unwrap();
            assert_eq!(logits.len(), active.len() * VOCABULARY);
            for (index, &i) in active.iter().enumerate() {
                held[i] += lens[i];
                let alone = row(&expected, held[i] - 1);
                assert_close(row(logits, index), alone, PEER_TOLERANCE, &format!("sequence {i}"));
            }
        }
    }
}

#[test]
fn a_quantized_cache_is_as_close_as_its_bits_allow() {
    let expected = golden("qwen3");
    for device in devices() {
        let mut session = session("qwen3", &device, |_| ());
        // Each limit is four times the type's relative rounding error, on logits of about 1.6.
        for (dtype, limit) in [(DType::F32, 0.005), (DType::Q8_0, 0.035), (DType::Q4_0, 0.55)] {
            session = session.reconfigure(&options(|options| options.cache_type = dtype)).unwrap();
            let logits = session.feed(&tokens(), Logits::All).unwrap();
            let squares: f32 = logits.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (squares / expected.len() as f32).sqrt();
            assert!(error < limit, "{dtype} on {}: {error}", device.info().id);
        }
    }
}

#[test]
fn the_default_context_fits_and_the_error_names_one_that_does() {
    let model = Tiny::named("qwen3").set("context_length", 100_000_u32).open().unwrap();
    let place = |device, change: fn(&mut _)| Placement::new(&model, device, &options(change));
    let roomy = cpu();
    assert_eq!(place(&roomy, |_| ()).unwrap().context(), 8192);
    assert_eq!(place(&roomy, |options| options.expected_tokens = 9000).unwrap().context(), 9000);

    // Devices of its own, whose budget no other test draws on.
    for device in [cpu(), vulkan()] {
        let small = device.with_limits("memory_bytes=5000000").unwrap();
        let placement = Placement::new(&model, &small, &options(|_| ())).unwrap();
        let context = placement.context();
        assert!((256..8192).contains(&context) && placement.memory().needed() <= 5_000_000);

        let asked = options(|options| options.context = Some(8192));
        let refusal = Session::new(&model, &small, &asked).unwrap_err().to_string();
        assert!(refusal.contains(&format!("a context of {context} would fit")), "{refusal}");
        assert!(refusal.contains("needed") && refusal.contains("free"), "{refusal}");
        placement.load().unwrap().feed(&[3; 400], Logits::Last).unwrap();
    }

    let refusal = place(&roomy.with_limits("memory_bytes=1000").unwrap(), |_| ()).unwrap_err();
    assert!(refusal.to_string().contains("no context would fit"), "{refusal}");
}

#[test]
fn suppressed_tokens_cannot_be_predicted_but_are_still_scored() {
    let mut tiny = Tiny::named("llama");
    tiny.metadata.insert("tokenizer.ggml.suppress_tokens", vec![0, 7, -1, 40]);
    let mut session = Session::new(&tiny.open().unwrap(), &cpu(), &options(|_| ())).unwrap();
    let all = session.feed(&tokens(), Logits::All).unwrap();
    assert_close(all, &golden("llama"), PEER_TOLERANCE, "every row");
    let last = session.feed(&[1], Logits::Last).unwrap();
    assert_eq!(Vec::from_iter((0..VOCABULARY).filter(|&id| last[id] == f32::NEG_INFINITY)), [0, 7]);
}
