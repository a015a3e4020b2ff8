//! Drafts change how many steps an answer takes, and nothing else.

use vkgraph::gguf::{Gguf, Writer};

use super::*;

/// A draft model that is often right, but not always.
fn blurred(tiny: &Tiny) -> Option<Model> {
    tiny.clone().multiplied("blk.1.ffn_down", 0.7).open().ok()
}

fn drafting(tiny: &Tiny, device: &Device, change: impl FnOnce(&mut EngineOptions)) -> Engine {
    let setup = |it: &mut EngineOptions| {
        (it.cache_type, it.max_drafts, it.always_drafts, it.uses_lookup) =
            (DType::F32, 3, true, false);
        change(it);
    };
    try_engine(&tiny.open().unwrap(), &exact(device.clone()), setup).unwrap()
}

/// A greedy one, sampled ones on the device and on the host, and one with penalties.
fn requests() -> [Request; 4] {
    let mut random = Random(1);
    let mut requests = [50, 120, 9, 70].map(|len| greedy(&random.text(len), 24));
    for (seed, request) in (0..).zip(&mut requests) {
        (request.logprobs, request.sampling.seed) = (Some(0), seed);
        request.sampling.temperature = 0.5 * seed as f32;
    }
    requests[2].sampling.mirostat = 2;
    requests[3].frequency_penalty = 0.5;
    requests
}

/// Returns the accepted and the drafted tokens.
fn assert_same_as_without(tiny: &Tiny, engine: &Engine) -> (u64, u64) {
    let (plain, requests) = (drafting(tiny, &cpu(), |it| it.max_drafts = 0), requests());
    let expected = crowd(&plain, &requests);
    let together = crowd(engine, &requests).into_iter().map(Result::unwrap);
    // This time the longer prompts come from the cache.
    let alone = requests.iter().map(|request| ask(engine, request.clone()));
    for (answer, expected) in together.chain(alone).zip(expected.iter().flatten().cycle()) {
        assert_eq!(answer.tokens, expected.tokens);
        assert_close(&answer.logprobs, &expected.logprobs, 1e-3, "with drafts");
    }
    (engine.stats().accepted_tokens, engine.stats().drafted_tokens)
}

#[test]
fn a_draft_model_leaves_answers_as_they_were() {
    let long_rope = Tiny::named("phi3-long").set("rope.scaling.original_context_length", 60_u32);
    for tiny in ["llama", "gemma2", "qwen35"].map(Tiny::named).into_iter().chain([long_rope]) {
        let engine = drafting(&tiny, &cpu(), |it| it.draft_model = blurred(&tiny));
        let (accepted, drafted) = assert_same_as_without(&tiny, &engine);
        assert!((drafted / 5..drafted * 9 / 10).contains(&accepted), "{accepted} of {drafted}");
    }
}

/// So the drafter's cache and state are right after drafts, restores, preemption and growth.
#[test]
fn a_model_accepts_all_of_its_own_drafts() {
    for (name, bytes) in [("llama", Some(270_000)), ("qwen35", None)] {
        let tiny = Tiny::named(name);
        let engine = drafting(&tiny, &cpu(), |it| {
            (it.draft_model, it.batch, it.context) = (tiny.open().ok(), 16, Some(256));
            it.cache_memory = bytes;
        });
        let mut requests = requests();
        (requests[2].sampling.mirostat, requests[3].frequency_penalty) = (0, 0.0);
        for _ in 0..2 {
            assert!(crowd(&engine, &requests).iter().all(Result::is_ok));
        }
        let stats = engine.stats();
        assert!(
            stats.accepted_tokens == stats.drafted_tokens && stats.drafted_tokens > 100,
            "{stats:?}"
        );
    }
}

#[test]
fn an_mtp_layer_or_a_lookup_leaves_answers_as_they_were() {
    for tiny in ["llama", "qwen35"].map(Tiny::named) {
        let by_layer = drafting(&tiny.clone().with_mtp(), &cpu(), |_| ());
        assert!(assert_same_as_without(&tiny, &by_layer).1 > 100);
        let by_lookup = drafting(&tiny, &cpu(), |it| it.uses_lookup = true);
        let mut request = greedy(&[1, 2, 3], 150);
        request.logit_bias = (3..40).map(|token| (token, f32::NEG_INFINITY)).collect();
        let expected = ask(&drafting(&tiny, &cpu(), |_| ()), request.clone()).tokens;
        assert_eq!(ask(&by_lookup, request).tokens, expected);
        let stats = by_lookup.stats();
        assert!(
            stats.accepted_tokens > 30 && stats.steps + stats.accepted_tokens == 150,
            "{stats:?}"
        );
    }
}

#[test]
fn mtp_layers_with_experts_or_latent_attention_draft() {
    for name in ["deepseek2", "glm4moe", "qwen3next"] {
        let (tiny, request) = (Tiny::named(name), greedy(&[1, 2, 3], 6));
        let expected = ask(&drafting(&tiny, &cpu(), |_| ()), request.clone()).tokens;
        let engine = drafting(&tiny.with_mtp(), &cpu(), |_| ());
        assert_eq!(ask(&engine, request).tokens, expected, "{name}");
        assert!(engine.stats().drafted_tokens > 0, "{name}");
    }
}

#[test]
fn mtp_layers_between_hyper_connections_leave_answers_as_they_were() {
    let sparse = Tiny::qwen4exp_with_mtp().set("attention.indexer.top_k", 8_u32);
    for tiny in [sparse, Tiny::deepseek4_with_mtp()] {
        assert!(assert_same_as_without(&tiny, &drafting(&tiny, &cpu(), |_| ())).1 > 100);
    }
}

#[test]
fn drafts_keep_to_a_constraint() {
    let (tiny, request) = (Tiny::named("llama"), greedy(&tokens(), 40));
    let [plain, with_drafts] =
        [None, blurred(&tiny)].map(|draft| drafting(&tiny, &cpu(), |it| it.draft_model = draft));
    let [expected, answer] = [&plain, &with_drafts].map(|engine| {
        let constraint = Box::new(Alternating { count: 0, panics_at: 99 });
        submit_constrained(engine, request.clone(), Some(constraint))
            .unwrap()
            .wait()
            .unwrap()
            .tokens
    });
    assert_eq!(answer, expected);
    assert!(with_drafts.stats().accepted_tokens > 0);
}

#[test]
fn sampled_tokens_have_the_distribution_of_the_model() {
    const DRAWS: usize = 400;
    let (tiny, mut session) = (Tiny::named("llama"), session("llama", &exact(cpu()), |_| ()));
    let poor =
        tiny.clone().multiplied("output.weight", 3.0).multiplied("ffn_down", 0.3).open().ok();
    let engine = drafting(&tiny, &cpu(), |it| (it.draft_model, it.max_drafts) = (poor, 1));
    let mut chances = |text: &[u32]| -> Vec<f32> {
        session.truncate(0, 0).unwrap();
        let weights: Vec<_> =
            session.feed(text, Logits::Last).unwrap().iter().map(|x| x.exp()).collect();
        weights.iter().map(|weight| weight / weights.iter().sum::<f32>()).collect()
    };
    // The second token is the one that has a draft.
    let mut expected = [0.0; VOCABULARY];
    for (first, chance) in (0..).zip(chances(&[1])) {
        let add = |(sum, next): (&mut f32, f32)| *sum += DRAWS as f32 * chance * next;
        expected.iter_mut().zip(chances(&[1, first])).for_each(add);
    }
    let requests = (0..DRAWS as u64).map(|seed| {
        let mut request = greedy(&[1], 3);
        let sampling = &mut request.sampling;
        (sampling.temperature, sampling.seed) = (1.0, seed);
        (sampling.top_k, sampling.top_p, sampling.min_p) = (0, 1.0, 0.0);
        request
    });
    let mut counts = [0.0; VOCABULARY];
    for answer in crowd(&engine, &Vec::from_iter(requests)) {
        counts[answer.unwrap().tokens[1] as usize] += 1.0;
    }
    let chi_square: f32 =
        counts.iter().zip(expected).map(|(n, mean)| (n - mean).powi(2) / mean).sum();
    // With 39 degrees of freedom, chance exceeds this once in a thousand times.
    assert!(chi_square < 72.1, "{chi_square}");
    let stats = engine.stats();
    assert!(
        stats.drafted_tokens == DRAWS as u64 && (40..300).contains(&stats.accepted_tokens),
        "{stats:?}"
    );
}

#[test]
fn a_draft_model_with_another_vocabulary_is_refused() {
    let mut other = Tiny::named("llama");
    other
        .metadata
        .insert("tokenizer.ggml.tokens", Vec::from_iter((0..40).map(|id| id.to_string())));
    for (draft, cause) in
        [(other, "ids stand for different ones"), (Tiny::named("bert"), "embedding model")]
    {
        let setup =
            |it: &mut EngineOptions| (it.draft_model, it.max_drafts) = (draft.open().ok(), 2);
        assert_refused(try_engine(&Tiny::named("llama").open().unwrap(), &cpu(), setup), cause);
    }
}

#[test]
fn vulkan_drafts_with_an_mtp_layer() {
    let tiny = Tiny::named("llama");
    let engine = drafting(&tiny.clone().with_mtp(), &vulkan(), |it| {
        (it.parallel, it.batch, it.compiles_ahead) = (1, 4, false)
    });
    let request = greedy(&[1, 2, 3, 4], 8);
    assert_eq!(
        ask(&engine, request.clone()).tokens,
        ask(&drafting(&tiny, &cpu(), |_| ()), request).tokens
    );
    assert!(engine.stats().drafted_tokens > 0);
}

/// Allows only the tokens of one answer.
struct Forced(std::vec::IntoIter<u32>, [u32; 2]);

impl Constraint for Forced {
    fn allowed(&mut self) -> vkgraph::Result<Option<&[u32]>> {
        let Some(token) = self.0.next() else { return Ok(None) };
        self.1 = [0; 2];
        self.1[token as usize / 32] = 1 << (token % 32);
        Ok(Some(&self.1))
    }

    fn accept(&mut self, _: u32) -> vkgraph::Result<()> {
        Ok(())
    }
}

/// Each line of the golden file has a name, a prompt, the first token of its answer, and three drafts.
fn assert_drafts_of_llama_cpp(name: &str, engine: &Engine) {
    let golden = format!("{}/graph-tests/golden/mtp_drafts.txt", env!("CARGO_MANIFEST_DIR"));
    let golden = std::fs::read_to_string(golden).unwrap();
    for line in golden.lines().filter_map(|line| line.strip_prefix(name)) {
        let mut prompt: Vec<u32> = line.split_whitespace().map(|id| id.parse().unwrap()).collect();
        let forced = Box::new(Forced(prompt.split_off(prompt.len() - 4).into_iter(), [0; 2]));
        submit_constrained(engine, greedy(&prompt, 5), Some(forced)).unwrap().wait().unwrap();
    }
    assert_eq!((engine.stats().accepted_tokens, engine.stats().drafted_tokens), (18, 18), "{name}");
}

#[test]
fn an_mtp_layer_drafts_what_it_does_in_llama_cpp() {
    let models = [
        ("qwen35", Tiny::named("qwen35").with_mtp()),
        ("nemotron", Tiny::nemotron_with_mtp()),
        ("qwen4exp", Tiny::qwen4exp_with_mtp()),
        ("deepseek4", Tiny::deepseek4_with_mtp()),
    ];
    for (name, tiny) in &models {
        tiny.keep_as(&format!("{name}-mtp"));
    }
    for (name, tiny) in &models {
        assert_drafts_of_llama_cpp(name, &drafting(tiny, &cpu(), |it| it.batch = 8));
    }
}

/// The file that llama.cpp's converter writes with `--mtp`. Its table of embeddings is F16, where
/// the model's is F32.
fn mtp_file(whole: &Tiny) -> Gguf {
    let (whole, folder) = (whole.open().unwrap().file().clone(), tempfile::tempdir().unwrap());
    let mut infos = whole.tensors().to_vec();
    infos.retain(|info| !info.name.starts_with("blk.") || info.name.starts_with("blk.2."));
    infos.iter_mut().find(|info| info.name == "token_embd.weight").unwrap().dtype = DType::F16;
    let path = folder.path().join("mtp-tiny.gguf");
    let mut writer = Writer::create(&path, whole.metadata(), &infos).unwrap();
    for info in &infos {
        let values = DType::F32.decode(whole.data(&info.name).unwrap()).unwrap();
        writer.write(&info.dtype.encode(&values).unwrap()).unwrap();
    }
    writer.finish().unwrap();
    Gguf::open(path).unwrap()
}

#[test]
fn an_mtp_layer_in_a_file_of_its_own_drafts_the_same() {
    let tiny = Tiny::named("qwen35");
    let file = mtp_file(&tiny.clone().with_mtp());
    let engine = drafting(&tiny, &cpu(), |it| {
        it.batch = 8;
        it.draft_with(file).unwrap();
    });
    assert_drafts_of_llama_cpp("qwen35", &engine);
}

#[test]
fn an_mtp_file_is_no_model_and_drafts_for_no_other() {
    let file = mtp_file(&Tiny::named("qwen35").with_mtp());
    assert_refused(Model::from_gguf(file.clone()), "only the MTP layer");
    let setup = |it: &mut EngineOptions| (it.mtp_file, it.max_drafts) = (Some(file), 2);
    let engine = try_engine(&Tiny::named("llama").open().unwrap(), &cpu(), setup);
    assert_refused(engine, "is for qwen35 with 2 layers of width 64");
}
