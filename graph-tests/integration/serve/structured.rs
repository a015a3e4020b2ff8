//! Reasoning, calls and structured output, in each format and through each API.

use serde_json::{Value as Json, json};

use super::harness::{CHAT, Served, agent, hello, joined};
use crate::chat::formats::FORMATS;
use crate::chat::script::Script;

const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

/// An answer as `[reasoning, content, names, arguments]`, which must be the same when streamed.
#[track_caller]
fn ask(server: &Served, path: &str, mut request: Json) -> [String; 4] {
    request["temperature"] = 0.into();
    let whole = server.post(path, &request).json();
    request["stream"] = true.into();
    let events = server.post(path, &request).events();
    let list = |json: &Json| json.as_array().cloned().unwrap_or_default();
    let of_type = |all: &[Json], kind: &str, pointer| {
        joined(&Vec::from_iter(all.iter().filter(|it| it["type"] == kind).cloned()), pointer)
    };
    let (whole, streamed) = match path {
        CHAT => {
            let keys = [
                "reasoning_content",
                "content",
                "tool_calls/0/function/name",
                "tool_calls/0/function/arguments",
            ];
            let choices = list(&whole["choices"]);
            (
                keys.map(|key| joined(&choices, &format!("/message/{key}"))),
                keys.map(|key| joined(&events, &format!("/choices/0/delta/{key}"))),
            )
        }
        MESSAGES => {
            let blocks = list(&whole["content"]);
            let [reasoning, content, names] =
                ["/thinking", "/text", "/name"].map(|key| joined(&blocks, key));
            let inputs = blocks.iter().filter_map(|block| block.get("input")).map(Json::to_string);
            let keys =
                ["/delta/thinking", "/delta/text", "/content_block/name", "/delta/partial_json"];
            ([reasoning, content, names, inputs.collect()], keys.map(|key| joined(&events, key)))
        }
        _ => {
            let items = list(&whole["output"]);
            let deltas = |kind| of_type(&events, &format!("response.{kind}.delta"), "/delta");
            let text = |kind| of_type(&items, kind, "/content/0/text");
            let names = of_type(&events, "response.output_item.done", "/item/name");
            (
                [
                    text("reasoning"),
                    text("message"),
                    joined(&items, "/name"),
                    joined(&items, "/arguments"),
                ],
                [
                    deltas("reasoning_text"),
                    deltas("output_text"),
                    names,
                    deltas("function_call_arguments"),
                ],
            )
        }
    };
    assert_eq!(whole, streamed, "{path}");
    whole
}

/// For each API, a request that offers `weather`, and may force a call of it.
fn with_tool(schema: &Json, is_forced: bool) -> [(&'static str, Json); 3] {
    let function = json!({"name": "weather", "parameters": schema});
    let flat = json!({"type": "function", "name": "weather", "parameters": schema});
    let named = json!({"type": "function", "function": {"name": "weather"}});
    [
        (CHAT, hello(json!({"tools": [{"type": "function", "function": function}]})), named),
        (
            MESSAGES,
            hello(json!({"tools": [{"name": "weather", "input_schema": schema}]})),
            json!({"type": "tool", "name": "weather"}),
        ),
        (
            RESPONSES,
            json!({"input": "q", "tools": [flat]}),
            json!({"type": "function", "name": "weather"}),
        ),
    ]
    .map(|(path, mut request, choice)| {
        // Off its script, the model would write white space and commas wherever it may.
        request["logit_bias"] = json!({"12": -9, "13": -9, "35": -9, "47": -9});
        if is_forced {
            request["tool_choice"] = choice;
            request["chat_template_kwargs"] = json!({"enable_thinking": false});
        }
        (path, request)
    })
}

fn only_days(days: u32) -> Json {
    let properties = json!({"days": {"const": days}});
    json!({"type": "object", "properties": properties, "required": ["days"], "additionalProperties": false})
}

#[test]
fn each_format_has_its_reasoning_and_calls_parsed_and_forced() {
    let loose = json!({"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}});
    for format in FORMATS {
        let server = Served::script(&format.script(), "-c 1024 --parallel 1");
        for (path, request) in with_tool(&loose, false) {
            let expected = [format.reasoning(), "", "weather", r#"{"city":"Ulm","days":2}"#];
            assert_eq!(ask(&server, path, request), expected, "{}", format.name);
        }
        let [(path, request), ..] = with_tool(&only_days(7), true);
        assert_eq!(
            ask(&server, path, request),
            ["", "", "weather", r#"{"days":7}"#],
            "{}",
            format.name
        );
    }
}

#[test]
fn each_api_forces_calls_and_holds_strict_ones() {
    let server = Served::script(&agent(), "-c 1024");
    let call = ["", "", "weather", r#"{"days":7}"#];
    for (path, mut request) in with_tool(&only_days(7), true) {
        assert_eq!(ask(&server, path, request.clone()), call);
        if path == MESSAGES {
            request["tool_choice"] = json!({"type": "any", "disable_parallel_tool_use": true});
        } else {
            request["tool_choice"] = "required".into();
            request["parallel_tool_calls"] = false.into();
        }
        assert_eq!(ask(&server, path, request), call);
    }
    for (path, mut request) in with_tool(&only_days(7), false) {
        let tool = &mut request["tools"][0];
        (if path == CHAT { &mut tool["function"] } else { tool })["strict"] = true.into();
        assert_eq!(ask(&server, path, request), ["Hmm.", "Hi there", call[2], call[3]]);
    }
    let [(path, mut request), ..] = with_tool(&only_days(7), true);
    let other = json!({"type": "function", "function": {"name": "other"}});
    request["tools"].as_array_mut().unwrap().push(other.clone());
    let allowed = json!({"mode": "required", "tools": [other]});
    request["tool_choice"] = json!({"type": "allowed_tools", "allowed_tools": allowed});
    assert_eq!(ask(&server, path, request), ["", "", "other", "{}"]);
}

#[test]
fn each_api_holds_the_content_to_a_format_after_the_reasoning() {
    let (server, schema) = (Served::script(&agent(), "-c 1024"), only_days(7));
    let flat = json!({"type": "json_schema", "name": "a", "schema": schema});
    let nested = json!({"type": "json_schema", "json_schema": {"name": "a", "schema": schema}});
    for (path, request) in [
        (CHAT, hello(json!({"response_format": nested}))),
        (MESSAGES, hello(json!({"output_config": {"format": flat}}))),
        (RESPONSES, json!({"input": "q", "text": {"format": flat}})),
    ] {
        let [reasoning, content, ..] = ask(&server, path, request);
        assert_eq!((&*reasoning, content.parse::<Json>().unwrap()), ("Hmm.", json!({"days": 7})));
    }
    assert_eq!(ask(&server, CHAT, hello(json!({"regex": "Hi y{2}"}))), ["Hmm.", "Hi yy", "", ""]);

    // The bias is for `}`, which ends the object as soon as it may.
    let object = hello(json!({
        "response_format": {"type": "json_object"}, "n": 2, "temperature": 0,
        "logit_bias": {"128": 100}, "reasoning_effort": "none",
    }));
    for choice in server.post(CHAT, &object).json()["choices"].as_array().unwrap() {
        let content = choice["message"]["content"].as_str().unwrap();
        assert!(content.parse::<Json>().unwrap().is_object(), "{content}");
    }
    let completed = server.post("/v1/completions", &json!({"prompt": "a", "regex": "x{3}"})).json();
    assert_eq!(
        [&completed["choices"][0]["text"], &completed["choices"][0]["finish_reason"]],
        ["xxx", "stop"]
    );
}

#[test]
fn a_budget_closes_the_thinking_and_the_answer_follows() {
    let says = ["<think>", "One.", "Two.", "</think>", "Hi", "</s>"];
    let server = Served::script(&Script::new(&["<think>", "</think>"], &says), "");
    let thinking = json!({"thinking": {"type": "enabled", "budget_tokens": 1}, "max_tokens": 9});
    assert_eq!(ask(&server, MESSAGES, hello(thinking)), ["One.", "Hi", "", ""]);
    assert_eq!(
        ask(&server, CHAT, hello(json!({"thinking_token_budget": 2}))),
        ["One.Two.", "Hi", "", ""]
    );
}
