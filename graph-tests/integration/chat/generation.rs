//! Whole answers of scripted models, and the sampling that a file asks for.

use serde_json::{Value as Json, from_value, json};
use vkgraph::gguf::{Metadata, Value};
use vkgraph::llm::{Ending, GenerateOptions, Sampler, Sampling, Session, SessionOptions, Stage};
use vkgraph::tokenizer::{ChatOptions, Message};

use super::script::Script;
use super::{GOLDEN, weather};
use crate::devices::{cpu, vulkan};

#[test]
fn an_answer_has_its_parts_on_each_device() {
    let call = r#"{"name":"weather","arguments":{"days":2}}"#;
    let says =
        ["<think>", "Hmm.", "</think>", "Wait.", "<tool_call>", call, "</tool_call>", "</s>"];
    let script = Script::new(&["<tool_call>"], &says).template("{{ tools }}");
    let (tokenizer, chat) = (script.tokenizer(), ChatOptions::default().tools([weather()]));
    for device in [cpu(), vulkan()] {
        let mut session =
            Session::new(&script.open(), &device, &SessionOptions::default()).unwrap();
        let mut options = GenerateOptions::default();
        let mut answer = session.chat(&tokenizer, &[Message::user("Q")], &chat, &options).unwrap();
        assert_eq!(answer.by_ref().map(Result::unwrap).collect::<String>(), "Wait.");
        let message = answer.message();
        assert_eq!((&*message.reasoning, answer.ending()), ("Hmm.", Some(Ending::EndToken)));
        assert_eq!(message.tool_calls[0].arguments, json!({"days": 2}));

        (options.continues_text, options.stop) = (true, vec!["</tool_call>".into()]);
        let text = session.generate(&tokenizer, &[1], &options).unwrap().map(Result::unwrap);
        assert_eq!(text.collect::<String>(), says[..6].concat());
    }
}

#[test]
fn the_file_gives_the_settings_that_the_caller_does_not() {
    // With nothing to say, the model finds all tokens equally likely.
    let script = Script::new(&[], &[]).set("general.sampling.top_k", 1);
    let mut session = Session::new(&script.open(), &cpu(), &SessionOptions::default()).unwrap();
    let tokenizer = script.tokenizer();
    let mut tokens = |options: &GenerateOptions| {
        let mut answer = session.generate(&tokenizer, &[1], options).unwrap();
        answer.by_ref().take(4).for_each(|piece| drop(piece.unwrap()));
        answer.tokens().to_vec()
    };
    let mut options = GenerateOptions::default();
    assert_eq!(tokens(&options), [0; 4]);
    assert_eq!((options.sampling.top_k, options.sampling.temperature), (40, 0.8));
    options.sampling.top_k = 39;
    assert_ne!(tokens(&options), [0; 4]);
    options.sampling = Sampling::default();
    assert_ne!(tokens(&options), [0; 4]);
}

fn file(settings: impl IntoIterator<Item = (&'static str, Value)>) -> Metadata {
    let mut metadata = Metadata::new();
    for (name, value) in settings {
        metadata.insert(format!("general.sampling.{name}"), value);
    }
    metadata
}

#[test]
fn a_files_settings_give_the_probabilities_that_llama_cpp_does() {
    const DRAWS: u64 = 5000;
    let logits: Vec<f32> = from_value(GOLDEN["logits"].clone()).unwrap();
    let recent: Vec<u32> = from_value(GOLDEN["recent"].clone()).unwrap();
    for case in GOLDEN["sampling"].as_array().unwrap() {
        let value = |json: &Json| match (json.as_str(), json.as_i64()) {
            (Some(text), _) => Value::from(text),
            (_, Some(integer)) => integer.into(),
            _ => json.as_f64().unwrap().into(),
        };
        let keys = case[0].as_object().unwrap().iter().map(|(key, json)| (&**key, value(json)));
        let (mut sampling, mut counts) =
            (Sampling::default().or_from(&file(keys)).unwrap(), [0.0; 12]);
        for seed in 0..DRAWS {
            sampling.seed = seed;
            counts[Sampler::new(&sampling).unwrap().sample(&logits, &recent).unwrap() as usize] +=
                1.0;
        }
        for (count, probability) in counts.into_iter().zip(case[1].as_array().unwrap()) {
            let expected = DRAWS as f64 * probability.as_f64().unwrap();
            assert!((count - expected).abs() <= 4.0 * expected.sqrt(), "{case}: {counts:?}");
        }
    }
}

#[test]
fn every_key_of_sampling_is_read() {
    let numbers = ["temp", "top_p", "min_p", "xtc_probability", "xtc_threshold", "penalty_repeat"];
    let numbers = numbers.into_iter().chain(["mirostat_tau", "mirostat_eta"]).zip(1..);
    let numbers = numbers.map(|(name, n)| (name, Value::from(n as f32 / 16.0)));
    let metadata = file(numbers.chain([("top_k", 7.into()), ("penalty_last_n", 9.into())]));
    let s = Sampling::default().or_from(&metadata).unwrap();
    let read =
        [s.temperature, s.top_p, s.min_p, s.xtc_probability, s.xtc_threshold, s.repeat_penalty];
    let read: Vec<_> =
        read.iter().chain(&[s.mirostat_tau, s.mirostat_eta]).map(|n| n * 16.0).collect();
    assert_eq!((read, s.top_k, s.repeat_window), ((1..=8).map(|n| n as f32).collect(), 7, 9));

    // llama.cpp's ways to say "off" and "all".
    let metadata =
        file([("top_k", (-1).into()), ("penalty_last_n", (-1).into()), ("temp", (-1).into())]);
    let s = Sampling::default().or_from(&metadata).unwrap();
    assert_eq!((s.top_k, s.repeat_window, s.temperature, s.top_p), (0, usize::MAX, 0.0, 0.95));
}

#[test]
fn a_stage_that_the_file_leaves_out_runs_only_if_the_caller_sets_it() {
    let mut given = Sampling::default();
    given.top_p = 0.5;
    let s =
        given.or_from(&file([("sequence", "dry;Temp;min-p".into()), ("top_k", 5.into())])).unwrap();
    assert_eq!((s.top_k, s.top_p, s.min_p, s.temperature), (0, 0.5, 0.05, 0.8));
    assert_eq!(s.stages.unwrap()[1..3], [Stage::Temperature, Stage::MinP]);
    let s = given.or_from(&file([("mirostat", 2.into())])).unwrap();
    assert_eq!((s.mirostat, s.top_k, s.top_p, s.min_p), (2, 0, 0.5, 0.0));
}

#[test]
fn a_key_that_cannot_be_obeyed_is_named_unless_it_is_overridden() {
    let mut overriding = Sampling::default();
    overriding.stages = Some(Vec::new());
    (overriding.mirostat, overriding.top_k) = (1, 7);
    (overriding.temperature, overriding.repeat_penalty) = (0.5, 1.1);
    for (name, value) in [
        ("sequence", Value::from("top_k;adaptive_p")),
        ("mirostat", 3.into()),
        ("temp", f32::NAN.into()),
        ("penalty_repeat", 0.into()),
        ("top_k", "many".into()),
    ] {
        let metadata = file([(name, value)]);
        let error = Sampling::default().or_from(&metadata).unwrap_err().to_string();
        assert!(error.contains(&format!("general.sampling.{name}")), "{error}");
        assert_eq!(overriding.or_from(&metadata).unwrap().top_k, 7);
    }
}
