//! What goes wrong for one request, and what that leaves alone.

use super::*;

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
