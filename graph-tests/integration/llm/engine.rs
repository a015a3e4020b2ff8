//! The engine answers as a session does, whatever else it is doing.

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use vkgraph::llm::{
    Ending, Engine, EngineOptions, Event, Logits, Model, Request, Sampler, Session, Ticket,
};
use vkgraph::{DType, Device, Error, Precision};

use super::refusals::assert_refused;
use super::tiny::{Tiny, VOCABULARY};
use super::{PEER_TOLERANCE, assert_close, golden, options, session, tokens};
use crate::devices::{cpu, vulkan};

#[derive(Debug, Default)]
struct Answer {
    cached: Option<usize>,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
    top: Vec<Vec<(u32, f32)>>,
    embedding: Vec<f32>,
    ending: Option<Ending>,
}

struct Pending(Ticket, Receiver<Event>);

impl Pending {
    fn wait(self) -> vkgraph::Result<Answer> {
        let (Self(_ticket, events), mut answer) = (self, Answer::default());
        while answer.ending.is_none() {
            match events.recv_timeout(Duration::from_secs(600)).unwrap() {
                Event::Started { cached_tokens } => {
                    assert_eq!(answer.cached.replace(cached_tokens), None)
                }
                Event::Token { id, logprob, top } => {
                    answer.tokens.push(id);
                    answer.logprobs.extend(logprob);
                    answer.top.push(top);
                }
                Event::Embedding(vector) => answer.embedding = vector,
                Event::Finished(ending) => answer.ending = Some(ending),
                Event::Failed(error) => return Err(error),
                other => panic!("{other:?}"),
            }
        }
        Ok(answer)
    }
}

fn submit(engine: &Engine, request: Request) -> vkgraph::Result<Pending> {
    let (sender, events) = mpsc::channel();
    Ok(Pending(engine.submit(request, move |event| drop(sender.send(event)))?, events))
}

fn ask(engine: &Engine, request: Request) -> Answer {
    submit(engine, request).unwrap().wait().unwrap()
}

/// Holds the engine's thread in a listener while `work` runs, so that timing decides nothing.
fn paused<T>(engine: &Engine, work: impl FnOnce() -> T) -> T {
    let ((arrive, arrived), (open, gate)) = (mpsc::channel(), mpsc::channel::<()>());
    let listener = move |_| {
        arrive.send(()).ok();
        gate.recv().ok();
    };
    let request =
        if engine.model().is_encoder() { Request::embed(vec![1]) } else { greedy(&[1], 0) };
    let _ticket = engine.submit(request, listener).unwrap();
    arrived.recv().unwrap();
    let result = work();
    drop(open);
    result
}

fn crowd(engine: &Engine, requests: &[Request]) -> Vec<vkgraph::Result<Answer>> {
    let submit = |request: &Request| submit(engine, request.clone()).unwrap();
    let pending: Vec<_> = paused(engine, || requests.iter().map(submit).collect());
    pending.into_iter().map(Pending::wait).collect()
}

fn greedy(prompt: &[u32], max_tokens: usize) -> Request {
    let mut request = Request::generate(prompt.to_vec());
    (request.sampling.temperature, request.max_tokens) = (0.0, Some(max_tokens));
    request
}

fn exact(device: Device) -> Device {
    let mut options = device.options().clone();
    options.precision = Precision::Exact;
    device.with_options(options)
}

fn try_engine(
    model: &Model,
    device: &Device,
    change: impl FnOnce(&mut EngineOptions),
) -> vkgraph::Result<Engine> {
    let mut options = EngineOptions::default();
    (options.parallel, options.batch) = (4, 32);
    change(&mut options);
    Engine::new(model, device, &options)
}

fn engine(name: &str, change: impl FnOnce(&mut EngineOptions)) -> Engine {
    try_engine(&Tiny::named(name).open().unwrap(), &exact(cpu()), change).unwrap()
}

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

struct Random(u64);

impl Random {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % end
    }

    fn text(&mut self, len: usize) -> Vec<u32> {
        (0..len).map(|_| self.below(VOCABULARY) as u32).collect()
    }
}

/// What a session answers, with `adjust` applied to each row of logits and the answer so far.
fn by_session(
    session: &mut Session,
    prompt: &[u32],
    request: &Request,
    adjust: impl Fn(&mut [f32], &[u32]),
) -> Vec<u32> {
    let (mut sampler, mut text) = (Sampler::new(&request.sampling).unwrap(), prompt.to_vec());
    session.truncate(0, 0).unwrap();
    for _ in 0..request.max_tokens.unwrap() {
        let fed = session.tokens(0).unwrap().len();
        let mut logits = session.feed(&text[fed..], Logits::Last).unwrap().to_vec();
        adjust(&mut logits, &text[prompt.len()..]);
        text.push(sampler.sample(&logits, &text).unwrap());
    }
    text.split_off(prompt.len())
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
fn a_conversation_keeps_its_prefix_within_its_tenant() {
    for name in ["llama", "qwen35"] {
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
fn seeds_penalties_and_biases_apply_to_their_own_request() {
    let (engine, mut session) = (engine("llama", |_| ()), session("llama", &exact(cpu()), |_| ()));
    let settings = [
        (1, 0.0, 0.0, 0.0),
        (2, 0.0, 0.0, 0.0),
        (1, 2.0, 0.0, 0.0),
        (1, 0.0, 0.7, 0.0),
        (1, 0.0, 0.0, 4.0),
    ];
    let requests = settings.map(|(seed, presence, frequency, bias)| {
        let mut request = greedy(&tokens(), 20);
        (request.sampling.temperature, request.sampling.seed) = (0.9, seed);
        (request.presence_penalty, request.frequency_penalty) = (presence, frequency);
        request.logit_bias = vec![(5, bias), (6, f32::NEG_INFINITY)];
        request
    });
    let mut seen = Vec::new();
    for (request, answer) in requests.iter().zip(crowd(&engine, &requests)) {
        let expected = by_session(&mut session, &tokens(), request, |logits, answer| {
            for (token, logit) in (0..).zip(logits) {
                let count = answer.iter().filter(|&&id| id == token).count() as f32;
                *logit +=
                    request.logit_bias.iter().find(|(id, _)| *id == token).map_or(0.0, |it| it.1);
                *logit -=
                    count.min(1.0) * request.presence_penalty + count * request.frequency_penalty;
            }
        });
        assert_eq!(answer.unwrap().tokens, expected);
        assert!(!seen.contains(&expected));
        seen.push(expected);
    }
}

#[test]
fn logprobs_are_those_of_llama_cpp() {
    let mut request = greedy(&tokens(), 1);
    (request.logprobs, request.logit_bias) = (Some(usize::MAX), vec![(3, 100.0)]);
    let answer = ask(&engine("llama", |_| ()), request);
    let logits = golden("llama").split_off(20 * VOCABULARY);
    let total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
    let (ids, logprobs): (Vec<u32>, Vec<f32>) = answer.top[0].iter().copied().unzip();
    let expected: Vec<_> = ids.iter().map(|&id| logits[id as usize] - total).collect();
    assert_close(&logprobs, &expected, PEER_TOLERANCE, "the likeliest");
    assert!(ids.len() == VOCABULARY && logprobs.is_sorted_by(|a, b| a >= b));
    assert_eq!(answer.tokens, [3]);
    assert_close(&answer.logprobs, &[logits[3] - total], PEER_TOLERANCE, "the chosen one");
}

#[test]
fn answers_end_at_an_end_token_a_limit_or_the_context() {
    let engine = engine("llama", |options| options.context = Some(70));
    let mut request = greedy(&tokens(), 0);
    let nothing = ask(&engine, request.clone());
    assert_eq!((nothing.tokens.len(), nothing.ending), (0, Some(Ending::MaxTokens)));
    request.max_tokens = None;
    let whole = ask(&engine, request.clone());
    assert_eq!((whole.tokens.len(), whole.ending), (71 - 21, Some(Ending::ContextFull)));
    request.end_tokens = vec![whole.tokens[0]];
    let ended = ask(&engine, request);
    assert_eq!((&ended.tokens[..], ended.ending), (&whole.tokens[..1], Some(Ending::EndToken)));
}

#[test]
fn embeddings_are_a_sessions() {
    let mean = Tiny::named("llama").set("pooling_type", 1_u32);
    for tiny in ["bert", "llama-bidirectional", "llama", "qwen35"]
        .map(Tiny::named)
        .into_iter()
        .chain([mean])
    {
        let model = tiny.open().unwrap();
        let engine = try_engine(&model, &exact(cpu()), |_| ()).unwrap();
        let mut session = Session::new(&model, &exact(cpu()), &options(|_| ())).unwrap();
        let texts = [5, 70, 1, 33].map(|len| Random(4).text(len));
        let mut requests: Vec<_> = texts.iter().cloned().map(Request::embed).collect();
        if !model.is_encoder() {
            requests.insert(0, greedy(&texts[0], 8));
        }
        let answers = crowd(&engine, &requests);
        for (text, answer) in texts.iter().rev().zip(answers.into_iter().rev()) {
            assert_close(&answer.unwrap().embedding, &session.embed(text).unwrap(), 5e-4, "a text");
        }
    }
}

#[test]
fn bad_requests_and_options_are_refused() {
    let llama = engine("llama", |options| (options.parallel, options.max_queue) = (1, 1));
    let refuse = |change: fn(&mut Request), cause| {
        let mut request = greedy(&[1], 1);
        change(&mut request);
        assert_refused(llama.submit(request, drop), cause);
    };
    refuse(|it| *it = greedy(&[], 1), "the prompt is empty");
    refuse(|it| *it = Request::embed(vec![]), "the text is empty");
    refuse(|it| *it = greedy(&[40], 1), "token id 40");
    refuse(|it| *it = greedy(&[1; 257], 1), "more than the context of 256");
    refuse(|it| it.logit_bias = vec![(41, 1.0)], "token id 41");
    refuse(|it| it.logit_bias = vec![(4, f32::NAN)], "the bias of token 4");
    refuse(|it| it.frequency_penalty = f32::INFINITY, "frequency penalty");
    refuse(|it| it.sampling.temperature = -1.0, "temperature");
    assert_refused(engine("bert", |_| ()).submit(greedy(&[1], 1), drop), "embedding model");

    let [first, second, third] =
        paused(&llama, || [(); 3].map(|()| submit(&llama, greedy(&[1], 2))));
    assert!(matches!(third, Err(Error::QueueFull)));
    assert_eq!(first.unwrap().wait().unwrap().tokens, second.unwrap().wait().unwrap().tokens);

    let with = |change: fn(&mut EngineOptions)| try_engine(llama.model(), &cpu(), change);
    assert_refused(with(|it| it.parallel = 0), "at least 1");
    assert_refused(with(|it| it.cache_memory = Some(1)), "no context would fit");
    // A page takes 16 KiB.
    assert_eq!(with(|it| it.cache_memory = Some(40_000)).unwrap().context(), 128);
    assert_refused(
        with(|it| (it.context, it.cache_memory) = (Some(200), Some(40_000))),
        "a context of 128 would fit",
    );
}

#[test]
fn a_request_that_fails_leaves_the_others_alone() {
    // Position 30 is damaged, so only the longer texts have results that are not finite.
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("damaged.gguf");
    Tiny::named("gpt2").write(&path);
    let table = Model::open(&path).unwrap().file().data("position_embd.weight").unwrap().to_vec();
    let mut bytes = std::fs::read(&path).unwrap();
    let start = bytes.windows(256).position(|row| row == &table[30 * 256..31 * 256]).unwrap();
    bytes[start..start + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    std::fs::write(&path, bytes).unwrap();
    let engine = try_engine(&Model::open(&path).unwrap(), &exact(cpu()), |_| ()).unwrap();

    let (good, mut banned) = (greedy(&[1, 2, 3], 20), greedy(&[1], 5));
    banned.logit_bias = (0..40).map(|token| (token, f32::NEG_INFINITY)).collect();
    let expected = ask(&engine, good.clone()).tokens;
    let _panics = engine.submit(good.clone(), |_| panic!("in a listener")).unwrap();
    let requests = [greedy(&[1; 25], 20), good.clone(), banned, Request::embed(vec![1; 40])];
    let [long, short, banned, text] = crowd(&engine, &requests).try_into().unwrap();
    assert_refused(long, "position_embd.weight");
    assert_refused(text, "position_embd.weight");
    assert_refused(banned, "every token is banned");
    assert_eq!(short.unwrap().tokens, expected);
    // This one takes a page that holds NaN.
    assert_eq!(ask(&engine, good).tokens, expected);
    assert!(engine.failure().is_none());
    assert_eq!((engine.stats().failed, engine.stats().cancelled), (3, 1));
}

#[test]
fn dropping_a_ticket_or_the_engine_ends_a_request() {
    let engine = engine("llama", |options| options.parallel = 1);
    let (sender, events) = mpsc::sync_channel(0);
    let ticket = engine.submit(greedy(&[1], 200), move |event| drop(sender.send(event))).unwrap();
    assert_eq!(events.iter().take(4).count(), 4);
    drop(ticket);
    assert!(events.iter().count() <= 1);
    ask(&engine, greedy(&[1], 1));
    let stats = engine.stats();
    assert!(stats.steps <= 5 && stats.cancelled == 1 && stats.used_cache_tokens == 0, "{stats:?}");

    // The listener is the engine's last owner, so the engine goes while these two are open.
    let engine = std::sync::Arc::new(engine);
    let (owner, pending) = paused(&engine, || {
        let (give, owned) = mpsc::channel::<std::sync::Arc<Engine>>();
        let ticket = engine.submit(greedy(&[1], 0), move |_| drop(owned.recv())).unwrap();
        ((give, ticket), [(); 2].map(|()| submit(&engine, greedy(&[1], 200)).unwrap()))
    });
    owner.0.send(engine).unwrap();
    drop(owner.0);
    for pending in pending {
        assert!(matches!(pending.wait(), Err(Error::Cancelled)));
    }
}

#[test]
fn vulkan_gives_the_same_answers_and_builds_no_pipeline_for_them() {
    assert_same_answers(&Tiny::named("qwen35"), &exact(vulkan()), 1, 8);
}
