//! The engine answers as a session does, whatever else it is doing.

mod cache;
mod failures;
mod images;
mod sampling;
mod speculation;

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use vkgraph::llm::{
    Constraint, Ending, Engine, EngineOptions, Event, Logits, Model, Request, Sampler, Session,
    Ticket,
};
use vkgraph::{DType, Device, Error, Precision};

use super::overflow::{OVERFLOW, with_large_values};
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
    submit_constrained(engine, request, None)
}

fn submit_constrained(
    engine: &Engine,
    request: Request,
    constraint: Option<Box<dyn Constraint>>,
) -> vkgraph::Result<Pending> {
    let (sender, events) = mpsc::channel();
    let listener = move |event| drop(sender.send(event));
    Ok(Pending(engine.submit_constrained(request, constraint, listener)?, events))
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
    (options.parallel, options.batch, options.max_drafts) = (4, 32, 0);
    change(&mut options);
    Engine::new(model, device, &options)
}

fn engine(name: &str, change: impl FnOnce(&mut EngineOptions)) -> Engine {
    try_engine(&Tiny::named(name).open().unwrap(), &exact(cpu()), change).unwrap()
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
fn an_embedding_that_overflows_the_cache_does_without_it_if_it_is_one_step() {
    let large = try_engine(&with_large_values("llama").open().unwrap(), &cpu(), |_| ()).unwrap();
    let [short, long] = [20, 40].map(|len| Request::embed(Random(6).text(len)));
    let expected = ask(&engine("llama", |it| it.cache_type = DType::F32), short.clone());
    let [long, short] = crowd(&large, &[long, short]).try_into().unwrap();
    assert_close(&short.unwrap().embedding, &expected.embedding, 5e-4, "the short text");
    assert_refused(long, OVERFLOW);
}

/// Allows the multiples of 3 and of 5 in turn, and panics at a place of its own choice.
struct Alternating {
    count: usize,
    panics_at: usize,
}

impl Constraint for Alternating {
    fn allowed(&mut self) -> vkgraph::Result<Option<&[u32]>> {
        Ok(Some([&[0x4924_9249], &[0x4210_8421]][self.count % 2]))
    }

    fn accept(&mut self, _: u32) -> vkgraph::Result<()> {
        self.count += 1;
        assert_ne!(self.count, self.panics_at);
        Ok(())
    }
}
