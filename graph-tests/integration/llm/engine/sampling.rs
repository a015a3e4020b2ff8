//! How tokens are chosen, and where an answer ends.

use super::*;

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
fn a_constraint_limits_the_tokens_of_its_own_request() {
    let (engine, mut session) = (engine("llama", |_| ()), session("llama", &exact(cpu()), |_| ()));
    let mut on_device = greedy(&tokens(), 12);
    on_device.sampling.temperature = 1.5;
    let mut on_host = on_device.clone();
    on_host.logprobs = Some(VOCABULARY);
    let expected = by_session(&mut session, &tokens(), &on_device, |logits, answer| {
        let is_banned =
            |token: usize| token >= 32 || !token.is_multiple_of([3, 5][answer.len() % 2]);
        (0..VOCABULARY).filter(|&id| is_banned(id)).for_each(|id| logits[id] = f32::NEG_INFINITY);
    });
    let free = ask(&engine, on_device.clone()).tokens;

    let requests =
        [(&on_device, Some(99)), (&on_device, None), (&on_device, Some(3)), (&on_host, Some(99))];
    let pending = paused(&engine, || {
        requests.map(|(request, panics_at)| {
            let constraint = |panics_at| Box::new(Alternating { count: 0, panics_at }) as _;
            submit_constrained(&engine, request.clone(), panics_at.map(constraint)).unwrap()
        })
    });
    let [first, second, panicked, fourth] = pending.map(|it| it.wait().map(|answer| answer.tokens));
    assert_eq!([first, second, fourth].map(Result::unwrap), [expected.clone(), free, expected]);
    assert_refused(panicked, "constraint panicked");
}
