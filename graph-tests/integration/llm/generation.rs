//! Generating text, and each way in which it ends.

use vkgraph::llm::{Ending, GenerateOptions, Session};
use vkgraph::tokenizer::Tokenizer;

use super::tiny::{Tiny, VOCABULARY};
use super::{cpu, golden, options, session, tokens};

fn greedy(
    session: &mut Session,
    prompt: &[u32],
    change: impl FnOnce(&mut GenerateOptions),
) -> (String, Vec<u32>, Ending) {
    let tokenizer = Tokenizer::from_gguf(session.model().file()).unwrap();
    let mut options = GenerateOptions::default();
    options.sampling.temperature = 0.0;
    options.max_tokens = Some(8);
    change(&mut options);
    let mut generation = session.generate(&tokenizer, prompt, &options).unwrap();
    let text: String = generation.by_ref().map(Result::unwrap).collect();
    (text, generation.tokens().to_vec(), generation.ending().unwrap())
}

#[test]
fn greedy_decoding_takes_the_token_that_llama_cpp_ranks_first() {
    let mut session = session("llama", &cpu(), |options| options.batch = 4);
    for (position, row) in golden("llama").chunks(VOCABULARY).enumerate().step_by(5) {
        let (_, generated, _) = greedy(&mut session, &tokens()[..=position], |_| ());
        let best = (0..VOCABULARY).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap();
        assert_eq!(generated[0] as usize, best);
    }
}

#[test]
fn each_ending_is_reached() {
    let (mut session, prompt) = (session("llama", &cpu(), |_| ()), tokens());
    let (text, generated, ending) = greedy(&mut session, &prompt, |_| ());
    assert_eq!((generated.len(), ending), (8, Ending::MaxTokens));
    assert_eq!(greedy(&mut session, &prompt, |options| options.max_tokens = Some(0)).0, "");

    let stop = &text[3..5];
    let (before, _, ending) =
        greedy(&mut session, &prompt, |options| options.stop = vec![stop.into()]);
    assert_eq!((&before[..], ending), (&text[..text.find(stop).unwrap()], Ending::StopString));
    // What was held back as the start of a stop string is not lost at the end.
    let unmet = format!("{}!", &text[5..]);
    assert_eq!(greedy(&mut session, &prompt, |options| options.stop = vec![unmet]).0, text);

    let mut cramped =
        session.reconfigure(&options(|o| o.context = Some(prompt.len() + 2))).unwrap();
    let (_, cut, ending) = greedy(&mut cramped, &prompt, |_| ());
    assert_eq!((&cut[..], ending), (&generated[..3], Ending::ContextFull));

    let mut tiny = Tiny::named("llama");
    tiny.metadata.insert("tokenizer.ggml.eot_token_id", generated[0]);
    let mut session = Session::new(&tiny.open().unwrap(), &cpu(), &options(|_| ())).unwrap();
    let ended = (String::new(), vec![generated[0]], Ending::EndToken);
    assert_eq!(greedy(&mut session, &prompt, |_| ()), ended);
}
