//! `run` with scripted models, and the ways in which text reaches a command.

use std::fs;

use serde_json::{Value as Json, json};

use super::Folder;
use crate::chat::script::Script;
use crate::chat::weather;

const RUN: &str = "run model --device cpu";

pub fn folder(script: &Script) -> Folder {
    let folder = tempfile::tempdir().unwrap();
    script.write(&folder.path().join("model"));
    Folder(folder)
}

/// It answers `Hi`, but refuses a turn that ends in `?` with an error that shows the conversation.
pub fn telltale(says: &[&str]) -> Folder {
    let template = "{{ raise_exception(messages | tojson) if messages[-1].content.endswith('?') }}\
                    {% for m in messages %}[{{ m.content }}]{% endfor %}";
    folder(&Script::new(&[], &[says, &["Hi", "</s>"]].concat()).template(template))
}

/// The conversations that a [`telltale`] has shown.
pub fn told(stderr: &str) -> Vec<Json> {
    let lines = stderr.lines().filter_map(|line| line.split_once("invalid operation: "));
    lines.map(|(_, rest)| rest.rsplit_once(" (in").unwrap().0.parse().unwrap()).collect()
}

pub fn user(content: &str) -> Json {
    json!({"role": "user", "content": content})
}

#[test]
fn content_goes_to_stdout_and_reasoning_to_stderr() {
    let says =
        "<|channel|> analysis <|message|> Hmm. <|end|> <|start|> assistant final Six. <|return|>";
    let folder = folder(&Script::new(&[], &Vec::from_iter(says.split(' '))));
    let (code, stdout, stderr) = folder.run(&format!("{RUN} -p q"), "");
    assert_eq!((code, &*stdout), (0, "Six.\n"));
    assert!(stderr.contains("\nHmm.\n"), "{stderr}");
}

#[test]
fn a_stop_string_may_be_a_control_token() {
    let folder = folder(&Script::new(&[], &["Hi", "<|im_start|>", "user", "</s>"]));
    assert_eq!(folder.stdout(&format!("{RUN} --raw -p x --stop <|im_start|>")), "Hi\n");
}

#[test]
fn a_call_is_printed_as_a_line_of_json() {
    let script =
        Script::new(&["[TOOL_CALLS]"], &["[TOOL_CALLS]", "weather", r#"{"days":2}"#, "</s>"]);
    let folder = folder(&script.template("{{ tools }}"));
    fs::write(folder.0.path().join("tools"), json!([weather()]).to_string()).unwrap();
    let call = folder.json(&format!("{RUN} -p q --tools tools"));
    assert_eq!(call["function"], json!({"name": "weather", "arguments": {"days": 2}}));
}

#[test]
fn an_answer_is_held_to_a_schema_after_its_reasoning() {
    let folder = telltale(&["<think>", "Hmm.", "</think>"]);
    let schema = json!({"type": "array", "items": {"const": 7}, "minItems": 2, "maxItems": 2});
    fs::write(folder.0.path().join("schema"), schema.to_string()).unwrap();
    for (flags, piped, answers, reasons) in [
        (format!("-p q --json-schema {schema}"), "", 1, true),
        ("--json-schema schema".into(), "a\nb\n", 2, true),
        ("--raw -p q --json-schema schema".into(), "", 1, false),
    ] {
        let (code, stdout, stderr) = folder.run(&format!("{RUN} --seed 1 {flags}"), piped);
        let values = serde_json::Deserializer::from_str(&stdout).into_iter().map(Result::unwrap);
        assert_eq!(values.collect::<Vec<Json>>(), vec![json!([7, 7]); answers], "{stderr}");
        assert_eq!((code, stderr.contains("Hmm.")), (0, reasons), "{flags}: {stderr}");
    }
    let (_, _, stderr) = folder.run(&format!("{RUN} --raw -p q -n 2 --json-schema schema"), "");
    assert!(stderr.contains("may be incomplete"), "{stderr}");
}

#[test]
fn a_bad_schema_is_refused_before_the_model_is_loaded() {
    let folder = telltale(&[]);
    for (schema, shown) in [
        ("missing.json", "missing.json: "),
        ("{type}", "--json-schema is not JSON"),
        (r#"{"type":"colour"}"#, "colour"),
    ] {
        let (code, _, stderr) = folder.run(&format!("{RUN} -p q --json-schema {schema}"), "");
        assert!(code == 1 && stderr.contains(shown) && !stderr.contains("memory:"), "{stderr}");
    }
}

#[test]
fn flags_choose_the_template_and_its_thinking() {
    let folder = folder(&Script::new(&[], &["Hi", "</s>"]).template("vicuna"));
    let template = "\u{feff}{{ raise_exception(enable_thinking ~ reasoning_effort) }}";
    fs::write(folder.0.path().join("mine.jinja"), template).unwrap();
    for (flags, expected_code, shown) in [
        ("-n 9", 1, "\"vicuna\" has no Jinja tag"),
        ("--chat-template chatml", 0, "prompt: 51 tokens"),
        ("--chat-template missing.jinja", 1, "missing.jinja: "),
        ("--chat-template mine.jinja --reasoning off --reasoning-effort low", 1, "Falselow"),
        ("--raw --reasoning off", 2, "cannot be used with"),
    ] {
        let (code, _, stderr) = folder.run(&format!("{RUN} -p q {flags}"), "");
        assert!(code == expected_code && stderr.contains(shown), "{flags}: {stderr}");
    }
}

#[test]
fn a_flag_overrides_the_sampling_of_the_file() {
    let folder = folder(&Script::new(&[], &[]).set("general.sampling.top_k", 1));
    let answers =
        |flags| [1, 2].map(|seed| folder.stdout(&format!("{RUN} -p q -n 9 --seed {seed}{flags}")));
    let ([a, b], [c, d]) = (answers(""), answers(" --top-k 40"));
    assert!(a == b && c != d);
}

#[test]
fn piped_text_a_file_and_a_prompt_are_joined() {
    let folder = telltale(&[]);
    fs::write(folder.0.path().join("text"), "\u{feff}file").unwrap();
    let utf16: Vec<u8> = "\u{feff}wide?".encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(folder.0.path().join("utf16"), utf16).unwrap();
    for (flags, piped, expected) in [
        ("-f utf16", "", "wide?"),
        ("-p when?", "tide\n", "tide\nwhen?"),
        ("-f -", "\u{feff}tide?", "tide?"),
        ("-f /dev/stdin -p when?", "tide", "tide\nwhen?"),
        ("-p when? -f text", "", "file\nwhen?"),
        ("-p when? -f text", "tide", "tide\nfile\nwhen?"),
    ] {
        let (_, _, stderr) = folder.run(&format!("{RUN} {flags}"), piped);
        assert_eq!(told(&stderr), [json!([user(expected)])], "{flags}");
    }
    let long = "ab".repeat(8);
    for command in [
        "tokenize model",
        "embed model --device cpu",
        "perplexity model --device cpu -c 8",
        &format!("{RUN} --raw"),
    ] {
        let expected = folder.stdout(&format!("{command} -p {long}\nHi"));
        assert_eq!(folder.run(&format!("{command} -p Hi"), &long).1, expected);
        assert_eq!(folder.run(command, &format!("{long}\nHi")).1, expected);
    }
}

#[test]
fn a_chat_keeps_reasoning_apart_and_outlives_a_line_that_is_too_long() {
    let folder = telltale(&["<think>", "Hmm.", "</think>"]);
    let lines = format!("a\r\n{}\nb?\n/clear\nc?\n/bye\nd\n", "y".repeat(100));
    let (code, stdout, stderr) = folder.run(&format!("{RUN} -c 32"), &lines);
    assert_eq!((code, &*stdout), (0, "Hi\n"));
    assert!(
        stderr.contains("more than the context of 32") && !stderr.contains("oldest"),
        "{stderr}"
    );
    let answer = json!({"role": "assistant", "content": "Hi", "reasoning_content": "Hmm."});
    assert_eq!(told(&stderr), [json!([user("a"), answer, user("b?")]), json!([user("c?")])]);
}

#[test]
fn a_chat_keeps_its_prefix_in_a_context_as_long_as_the_models() {
    let (code, _, stderr) = telltale(&[]).run(RUN, &format!("{}\nb\n", "a".repeat(150)));
    assert_eq!(code, 0);
    assert!(stderr.contains("context: 32768 tokens; memory: up to "), "{stderr}");
    assert!(stderr.contains("prompt: 158 tokens (128 cached) in "), "{stderr}");
}

#[test]
fn an_answer_runs_until_the_cache_is_full() {
    let folder = folder(&Script::new(&[], &["la"]));
    // A token takes 128 bytes.
    let (code, _, stderr) = folder.run(&format!("{RUN} -p q --temp 0 --cache-memory 8K"), "");
    assert!(code == 0 && stderr.contains("context is full; -c sets"), "{stderr}");
    assert!(stderr.contains("answer: 62 tokens at "), "{stderr}");
}

#[test]
fn a_group_holds_a_long_prompt_and_tells_its_shares() {
    let run = format!("run model --device cpu,cpu -n 0 -p {}", "a".repeat(9000));
    let (code, _, stderr) = telltale(&[]).run(&run, "");
    assert!(code == 0 && stderr.contains("cpu holds "), "{stderr}");
}
