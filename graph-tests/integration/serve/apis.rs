//! What each API answers, and what it refuses.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value as Json, json};

use super::harness::{CHAT, Served, agent, greeter, hello, joined};
use crate::chat::script::Script;
use crate::chat::weather;
use crate::llm::tiny::Tiny;
use crate::llm::{assert_close, golden};

#[test]
fn a_chat_has_reasoning_content_and_calls_whether_streamed_or_not() {
    let server = Served::script(&agent(), "");
    let whole = server.post(CHAT, &hello(json!({"tools": [weather()]}))).json();
    let message = &whole["choices"][0]["message"];
    assert_eq!([&message["reasoning_content"], &message["content"]], ["Hmm.", "Hi there"]);
    assert_eq!(message["tool_calls"][1]["function"]["arguments"], r#"{"days":3}"#);
    assert_eq!(whole["choices"][0]["finish_reason"], "tool_calls");
    assert_eq!(whole["usage"]["completion_tokens"], 10);

    let options = json!({"include_usage": true});
    let request = hello(json!({"tools": [weather()], "stream": true, "stream_options": options}));
    let reply = server.post(CHAT, &request);
    assert!(reply.body.ends_with("data: [DONE]\n\n"));
    let events = reply.events();
    assert_eq!(joined(&events, "/choices/0/delta/role"), "assistant");
    assert_eq!(joined(&events, "/choices/0/delta/content"), "Hi there");
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "tool_calls");
    let indices = events.iter().filter_map(|it| it.pointer("/choices/0/delta/tool_calls/0/index"));
    assert_eq!(Vec::from_iter(indices), [0, 1]);
    assert_eq!(events.last().unwrap()["usage"]["total_tokens"], whole["usage"]["total_tokens"]);

    for (key, value, calls) in
        [("parallel_tool_calls", json!(false), 1), ("tool_choice", json!("none"), 0)]
    {
        let answer = server.post(CHAT, &hello(json!({"tools": [weather()], key: value}))).json();
        assert_eq!(
            answer["choices"][0]["message"]["tool_calls"].as_array().map_or(0, Vec::len),
            calls
        );
    }
}

#[test]
fn parameters_shape_the_answer() {
    let server = Served::script(&greeter(), "");
    for (more, content, reason) in [
        (json!({}), "Hi there", "stop"),
        (json!({"separate_reasoning": true, "no_stop_trim": false}), "Hi there", "stop"),
        (json!({"stop": "her"}), "Hi t", "stop"),
        (json!({"max_completion_tokens": 1}), "Hi", "length"),
        (json!({"ignore_eos": true, "max_tokens": 3}), "Hi there", "length"),
        (json!({"logit_bias": {"2": 100}}), "", "stop"),
    ] {
        let choice = &server.post(CHAT, &hello(more.clone())).json()["choices"][0];
        assert_eq!(
            [&choice["message"]["content"], &choice["finish_reason"]],
            [content, reason],
            "{more}"
        );
    }

    let answer = server.post(CHAT, &hello(json!({"logprobs": true, "top_logprobs": 2}))).json();
    let token = &answer["choices"][0]["logprobs"]["content"][1];
    assert_eq!((&token["token"], &token["bytes"]), (&json!(" there"), &json!(b" there")));
    assert!(token["logprob"].as_f64().unwrap() > -1e-3);
    assert!(token["top_logprobs"][1]["logprob"].as_f64().unwrap() < -40.0);

    let draw = |seed: i64| {
        let more = json!({"seed": seed, "n": 2, "temperature": 100, "top_k": 0, "min_p": 0, "top_p": 1, "max_tokens": 8});
        server.post(CHAT, &hello(more)).json()["choices"].take()
    };
    let choices = draw(-1);
    assert_eq!(choices, draw(-1));
    assert_ne!(choices, draw(7));
    assert_ne!(choices[0]["message"], choices[1]["message"]);
}

#[test]
fn the_three_apis_give_the_template_one_conversation() {
    let server = Served::script(&agent(), "");
    let schema = json!({"type": "object"});
    let chat = json!({
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "messages": [
            {"role": "developer", "content": "S"},
            {"role": "user", "content": [{"type": "text", "text": "U"}]},
            {"role": "assistant", "content": "A", "reasoning_content": "R", "tool_calls": [
                {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{\"x\":1}"}}]},
            {"role": "tool", "tool_call_id": "c", "content": "T"},
            {"role": "user", "content": "?"}]});
    let messages = json!({
        "tools": [{"name": "f", "input_schema": schema}],
        "system": [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": "U"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "R", "signature": ""},
                {"type": "text", "text": "A"},
                {"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1}}]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "c", "content": "T"},
                {"type": "text", "text": "?"}]}]});
    let responses = json!({
        "tools": [{"type": "web_search"}, {"type": "function", "name": "f", "parameters": schema}],
        "input": [
            {"role": "developer", "content": "S"},
            {"role": "user", "content": [{"type": "input_text", "text": "U"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "R"}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "A"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{\"x\":1}"},
            {"type": "function_call_output", "call_id": "c", "output": "T"},
            {"role": "user", "content": "?"}]});
    let expected = r#"({"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}})[system||S][user||U][assistant|R|A|{"name": "f", "arguments": {"x": 1}}][tool||T][user||?]"#;
    for (path, request) in [(CHAT, chat), ("/v1/messages", messages), ("/v1/responses", responses)]
    {
        let shown = server.post(path, &request).error(400);
        assert!(shown.contains(expected), "{path}: {shown}");
    }
}

#[test]
fn messages_and_responses_stream_their_events_in_order() {
    let server = Served::script(&agent(), "");
    let kinds = |path, request| {
        let events = server.post(path, &request).events();
        let mut kinds = Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap()));
        kinds.dedup();
        kinds.join(" ").replace("response.", "").replace("content_block_", "")
    };
    assert_eq!(
        kinds("/v1/messages", hello(json!({"stream": true, "max_tokens": 5}))),
        "message_start start delta stop start delta stop message_delta message_stop"
    );
    let item = |kind| {
        format!(
            "output_item.added content_part.added {kind}_text.delta {kind}_text.done \
             content_part.done output_item.done"
        )
    };
    assert_eq!(
        kinds("/v1/responses", json!({"input": "q", "stream": true, "max_output_tokens": 5})),
        format!("created in_progress {} {} incomplete", item("reasoning"), item("output"))
    );

    let stopped =
        server.post("/v1/messages", &hello(json!({"stop_sequences": ["re", "the"]}))).json();
    assert_eq!([&stopped["stop_reason"], &stopped["stop_sequence"]], ["stop_sequence", "the"]);
}

#[test]
fn texts_are_completed_and_tokenized() {
    let server = Served::script(&greeter(), "--alias mine -c 64");
    let tokens = server.post("/tokenize", &json!({"content": "ab"})).json()["tokens"].take();
    assert_eq!(tokens, json!([100, 101]));
    let answer = server
        .post("/v1/completions", &json!({"prompt": ["a", tokens], "n": 2, "logprobs": 1}))
        .json();
    assert_eq!(answer["choices"][3]["text"], "Hi there");
    assert_eq!(answer["choices"][3]["logprobs"]["text_offset"], json!([0, 2]));
    assert_eq!((&answer["usage"]["prompt_tokens"], &answer["model"]), (&json!(3), &json!("mine")));
    let events = server.post("/v1/completions", &json!({"prompt": "a", "stream": true})).events();
    assert_eq!(joined(&events, "/choices/0/text"), "Hi there");

    assert_eq!(server.post("/tokenize", &hello(json!({}))).json()["count"], 3);
    assert_eq!(
        server.post("/v1/messages/count_tokens", &hello(json!({}))).json()["input_tokens"],
        3
    );
    assert_eq!(server.send("GET /v1/models", "", "").json()["data"][0]["id"], "mine");
    let long = server.post("/v1/completions", &json!({"prompt": "a".repeat(65), "stream": true}));
    assert!(
        long.error(400).contains("context of 64") && long.body.contains("context_length_exceeded")
    );
}

#[test]
fn embeddings_are_llama_cpps_in_both_encodings() {
    let server =
        Served::start(|path| Tiny::named("bert").write(path), "--parallel 1 --max-queue 1");
    let text = "t h e 3 q u i c k";
    let floats = server.post("/v1/embeddings", &json!({"input": ["a", "b", "c", text]})).json();
    let vector: Vec<f32> = serde_json::from_value(floats["data"][3]["embedding"].clone()).unwrap();
    assert_close(&vector, &golden("bert"), 5e-4, "floats");
    let packed =
        server.post("/v1/embeddings", &json!({"input": text, "encoding_format": "base64"})).json();
    let bytes = BASE64_STANDARD.decode(packed["data"][0]["embedding"].as_str().unwrap()).unwrap();
    let vector = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes));
    assert_close(&vector, &golden("bert"), 5e-4, "base64");
    let short = server.post("/v1/embeddings", &json!({"input": text, "dimensions": 2})).json();
    let short: Vec<f32> = serde_json::from_value(short["data"][0]["embedding"].clone()).unwrap();
    let length = vector[0].hypot(vector[1]);
    assert_close(&short, &[vector[0] / length, vector[1] / length], 1e-5, "shortened");
    let refusal = server.post("/v1/completions", &json!({"prompt": "a"})).error(400);
    assert!(refusal.contains("embedding model"), "{refusal}");
}

#[test]
fn what_is_not_obeyed_is_refused() {
    let server = Served::script(&greeter(), "-c 64");
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    let format =
        |schema| json!({"type": "json_schema", "json_schema": {"name": "a", "schema": schema}});
    let edits = json!({"edits": [{"type": "compact_20260112"}]});
    for (path, request, shown) in [
        (
            CHAT,
            hello(json!({"response_format": format(json!({"uniqueItems": true}))})),
            "uniqueItems",
        ),
        (CHAT, hello(json!({"response_format": format(Json::Null)})), "json_schema.schema`"),
        (CHAT, hello(json!({"response_format": {"type": "yaml"}})), "`response_format.type`"),
        (CHAT, hello(json!({"regex": "(", "stream": true})), "regex"),
        (CHAT, hello(json!({"tool_choice": "required"})), "no tools"),
        (CHAT, hello(json!({"tool_choice": 7})), "`tool_choice`"),
        (CHAT, hello(json!({"grammar": "x"})), "`grammar` is not supported"),
        (CHAT, hello(json!({"no_stop_trim": true})), "only as false"),
        (CHAT, hello(json!({"n": 17})), "from 1 to 16"),
        (CHAT, hello(json!({"temperature": "hot"})), "`temperature` is wrong"),
        (CHAT, hello(json!({"logit_bias": {"9999": 1}})), "9999"),
        (CHAT, json!({"messages": image}), "is not of the form data:"),
        (CHAT, json!({"messages": []}), "no message"),
        ("/v1/completions", json!({"prompt": "a", "echo": true}), "`echo`"),
        ("/v1/completions", json!({"prompt": [9999]}), "9999"),
        ("/v1/embeddings", json!({"input": "a", "dimensions": 33}), "`dimensions`"),
        ("/v1/messages", hello(json!({"tool_choice": {"type": "tool"}})), "`tool_choice.name`"),
        ("/v1/messages", hello(json!({"context_management": edits})), "edits[0].type`"),
        ("/v1/messages", hello(json!({"system": "a".repeat(99)})), "prompt is too long"),
        ("/v1/responses", json!({"input": "a".repeat(99), "truncation": "auto"}), "`truncation`"),
        (
            "/v1/responses",
            json!({"input": "a", "previous_response_id": "r"}),
            "`previous_response_id`",
        ),
    ] {
        let reply = server.post(path, &request);
        assert!(reply.error(400).contains(shown), "{request}: {}", reply.body);
        assert_eq!(reply.body.starts_with(r#"{"type":"error""#), path == "/v1/messages");
    }
}

#[test]
fn the_template_gets_the_requests_variables() {
    let template = "{{ raise_exception(enable_thinking ~ reasoning_effort ~ mood) }}";
    let script = Script::new(&[], &["</s>"]).template(template);
    let server = Served::script(&script, "--reasoning on --reasoning-effort low");
    assert!(server.post(CHAT, &hello(json!({}))).error(400).contains("Truelow"));
    let variables = json!({"enable_thinking": false, "mood": "calm"});
    let request = hello(json!({"chat_template_kwargs": variables, "reasoning_effort": "high"}));
    assert!(server.post(CHAT, &request).error(400).contains("Falsehighcalm"));
}
