//! Pages: sharing, preemption, growth and windows.

use vkgraph::TensorInfo;

use super::*;
use crate::llm::tiny::FAMILIES;

/// An engine whose cache has four pages, which is one context.
fn cramped(model: &Model, device: &Device, batch: usize) -> Engine {
    let with = |device, context, cache_memory| {
        let setup = |it: &mut EngineOptions| {
            (it.cache_type, it.batch) = (DType::F32, batch);
            (it.context, it.cache_memory) = (Some(context), cache_memory);
        };
        try_engine(model, device, setup).unwrap()
    };
    // Four requests of one page, and less than a page for another device's alignment.
    let host = cpu();
    with(device, 256, Some(with(&host, 64, None).memory().cache + 8192))
}

/// Compares log-probabilities too, because a tiny model's likeliest token says little of its cache.
fn assert_same_answers(tiny: &Tiny, device: &Device, seed: u64, batch: usize) {
    let (model, mut random) = (tiny.open().unwrap(), Random(seed));
    let common = random.text(70);
    let prompts = [0, 1, 1, 0].map(|is_common| {
        // All end a little before a page does, so that their answers need another.
        let len = 58 + 64 * is_common + random.below(6);
        [&common[..70 * is_common], &random.text(len - 70 * is_common)].concat()
    });
    let mut requests = prompts.each_ref().map(|prompt| {
        let mut request = greedy(prompt, 11 + random.below(4));
        request.logprobs = Some(0);
        request
    });
    // It is still running when the second needs a third page.
    requests[0].max_tokens = Some(32);
    let wide = options(|options| options.cache_type = DType::F32);
    let mut session = Session::new(&model, &exact(cpu()), &wide).unwrap();
    let expected: Vec<_> = (prompts.iter().zip(&requests))
        .map(|(prompt, request)| {
            let logprobs = std::cell::RefCell::new(Vec::new());
            let tokens = by_session(&mut session, prompt, request, |logits, _| {
                let best = logits.iter().copied().fold(f32::MIN, f32::max);
                logprobs
                    .borrow_mut()
                    .push(-logits.iter().map(|x| (x - best).exp()).sum::<f32>().ln());
            });
            (tokens, logprobs.take())
        })
        .collect();
    let check = |index: usize, answer: &Answer, what: &str| {
        let what = format!("request {index} {what}, with seed {seed}");
        assert_eq!(answer.tokens, expected[index].0, "{what}");
        assert_close(&answer.logprobs, &expected[index].1, 1e-3, &what);
    };

    let engine = cramped(&model, device, batch);
    let pipelines = device.pipelines_built();
    let mut request = requests[1].clone();
    request.tenant = 1;
    for (what, cached) in [("alone", 0), ("from the cache", 64)] {
        let answer = ask(&engine, request.clone());
        check(1, &answer, what);
        assert_eq!(answer.cached, Some(cached));
    }
    for (index, answer) in crowd(&engine, &requests).into_iter().enumerate() {
        check(index, &answer.unwrap(), "in a crowd");
    }
    ask(&engine, Request::embed(vec![1, 2]));
    assert_eq!(device.pipelines_built(), pipelines);
    let stats = engine.stats();
    assert_eq!((stats.running, stats.waiting, stats.used_cache_tokens), (0, 0, 0));
    // A model without attention has pages of no size, and never runs out.
    assert!(stats.preemptions > 0 || stats.cache_tokens == 4 * 256, "{stats:?}");
}

#[test]
fn an_answer_is_the_same_alone_in_a_crowd_from_the_cache_and_after_preemption() {
    // Its factors change in the middle of the shorter answers.
    let long_rope = Tiny::named("phi3-long").set("rope.scaling.original_context_length", 66_u32);
    let models = ["llama", "gemma2", "mixtral", "qwen35", "mamba2"].map(Tiny::named);
    for (seed, tiny) in (1..).zip(models.into_iter().chain([long_rope])) {
        assert_same_answers(&tiny, &exact(cpu()), seed, [24, 256][seed as usize % 2]);
    }
}

#[test]
fn other_kinds_of_cache_are_paged_too() {
    let chunked = Tiny::named("llama4").set("attention.sliding_window", 24_u32);
    let models = ["gemma4", "deepseek2", "lfm2", "qwen4exp", "deepseek4"].map(Tiny::named);
    for (seed, tiny) in (1..).zip(models.into_iter().chain([chunked])) {
        assert_same_answers(&tiny, &exact(cpu()), seed, [24, 256][seed as usize % 2]);
    }
}

#[test]
fn every_family_answers_as_a_session_does() {
    let prompts = [11, 3].map(|len| Random(len as u64).text(len));
    let requests = prompts.each_ref().map(|prompt| greedy(prompt, 3));
    for name in FAMILIES {
        let engine = engine(name, |it| (it.parallel, it.batch) = (2, 8));
        let mut session = session(name, &exact(cpu()), |_| ());
        for (prompt, answer) in prompts.iter().zip(crowd(&engine, &requests)) {
            let expected = by_session(&mut session, prompt, &requests[0], |_, _| ());
            assert_eq!(answer.unwrap().tokens, expected, "{name}");
        }
    }
}

#[test]
fn a_conversation_keeps_its_prefix_within_its_tenant() {
    for name in ["llama", "qwen35", "gemma2"] {
        let (engine, mut text) = (engine(name, |_| ()), Random(3).text(124));
        text.extend(ask(&engine, greedy(&text, 8)).tokens);
        let mut next_turn = greedy(&text, 2);
        next_turn.logprobs = Some(0);
        let known = ask(&engine, next_turn.clone());
        assert_eq!(ask(&engine, greedy(&text[..70], 1)).cached, Some(64));
        next_turn.tenant = 7;
        let foreign = ask(&engine, next_turn);
        assert_eq!((known.cached, foreign.cached), (Some(128), Some(0)));
        assert_close(&known.logprobs, &foreign.logprobs, 1e-3, name);
        let stats = engine.stats();
        assert_eq!(
            (stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens),
            (458, 192, 13)
        );
    }
}

#[test]
fn a_group_of_devices_restores_a_snapshot() {
    // Beside the scratch memory, the first member has room for about one layer of the two.
    let group = Device::group(&[cpu().with_limits("memory_bytes=750000").unwrap(), cpu()]).unwrap();
    let engine =
        try_engine(&Tiny::named("mamba2").open().unwrap(), &group, |it| it.batch = 8).unwrap();

    let [first, second] = [(); 2].map(|()| ask(&engine, greedy(&Random(5).text(66), 4)));
    assert_eq!((second.cached, second.tokens), (Some(64), first.tokens));
}

#[test]
fn vulkan_gives_the_same_answers_and_builds_no_pipeline_for_them() {
    assert_same_answers(&Tiny::named("qwen35"), &exact(vulkan()), 1, 8);
}

#[test]
fn vulkan_decodes_beside_the_tiles_of_a_prompt_in_both_pools() {
    assert_same_answers(&Tiny::named("gemma2"), &exact(vulkan()), 2, 128);
}

#[test]
fn the_cache_takes_memory_as_it_is_needed() {
    let engine = engine("llama", |options| options.batch = 8);
    let allocated = |len| {
        ask(&engine, greedy(&Random(len as u64).text(len), 1));
        engine.stats().allocated_cache_tokens
    };
    assert_eq!([10, 100, 250, 251, 252, 253].map(allocated), [64, 128, 512, 512, 1024, 1024]);
    assert_eq!(engine.stats().cache_tokens, 1024);
    // Its first page was filled before the cache had last grown.
    assert_eq!(ask(&engine, greedy(&Random(251).text(70), 1)).cached, Some(64));
}

#[test]
fn requests_make_do_while_another_program_has_the_memory() {
    let (model, text) = (Tiny::named("llama").open().unwrap(), Random(7).text(250));
    let device = exact(cpu().with_limits("memory_bytes=4000000").unwrap());
    let engine = try_engine(&model, &device, |options| options.batch = 8).unwrap();
    let requests = [greedy(&text[..40], 20), greedy(&text[40..90], 10), greedy(&text, 1)];
    let expected = ask(&engine, requests[0].clone()).tokens;

    let rest = TensorInfo::new("rest", DType::U8, [device.free_memory() as usize - 4096]);
    let other = device.state(&[rest]).unwrap();
    let [first, second, long] = crowd(&engine, &requests).try_into().unwrap();
    assert_eq!((first.unwrap().tokens, second.unwrap().tokens.len()), (expected, 10));
    assert_refused(long, "the cache cannot grow beyond 64 tokens");
    drop(other);
    assert_eq!(ask(&engine, requests[2].clone()).tokens.len(), 1);
}

#[test]
fn layers_with_a_window_hold_little_more_than_that() {
    let cache_bytes = |name| {
        let model = Tiny::named(name).set("context_length", 16_384_u32).open().unwrap();
        let setup =
            |it: &mut EngineOptions| (it.context, it.compiles_ahead) = (Some(16_384), false);
        try_engine(&model, &cpu(), setup).unwrap().memory().cache
    };
    // Both have the same heads. Of the seven layers of `gemma3`, one sees everything.
    let (two_layers, windowed) = (cache_bytes("qwen3"), cache_bytes("gemma3"));
    assert!((two_layers / 2..two_layers * 6 / 10).contains(&windowed), "{windowed} bytes");
}
